//! What the tensors were for, at the moment that `why` tells of.

use super::{Request, Why};
use crate::analysis::moment::Moment;
use crate::analysis::outcome::Weight;
use crate::analysis::roles::Roles;
use crate::diagnose::role_advice::Usage;
use crate::trace::Trace;

impl Why {
    /// That moment is the featured failure, or else the kill, or else the peak.
    pub(super) fn add_roles(&mut self, trace: &Trace, request: &Request) -> Option<()> {
        let featured = self.featured.and_then(|index| self.ooms.get(index));
        let failed = featured.filter(|_| !self.outcome.oom_killed).map(|oom| &oom.account);
        let pools = trace.meta().pools_where(|own| own.holds_tensors()).filter(|pool| {
            let is_on_host = !trace.meta().description(pool.id).is_on_device();
            request.pool.is_none_or(|id| id == pool.id)
                && failed
                    .map_or(is_on_host || !self.outcome.oom_killed, |own| own.pool == pool.name)
        });
        let pool = pools.max_by_key(|pool| Weight::of(trace, pool))?;
        let moment = match failed {
            Some(account) => Moment::Seq(account.seq?),
            None if self.kill.is_some() => Moment::End,
            None => Moment::Peak,
        };
        if !Roles::are_quick(trace, pool.id) {
            self.remarks.push("for what the tensors are for, run `poolscope top --by role`".into());
            return None;
        }
        self.roles = Some(Usage::at(&Roles::of(trace, pool.id).ok()?, &moment)?);
        Some(())
    }
}
