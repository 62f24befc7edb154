//! The roles of two runs, side by side.

use poolscope_schema::PoolId;
use poolscope_schema::fact::Role;
use serde::Serialize;

use super::classifier::Roles;
use super::split::{ByRole, Split};
use crate::analysis::moment::Moment;
use crate::trace::Trace;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Comparison {
    pub before: ByRole,
    pub after: ByRole,
    /// In one run or both, the roles rest on stacks and lifetimes alone.
    pub inferred: bool,
}

impl Comparison {
    /// `None` unless both pools hold a model whose roles are known, and quick to find.
    pub fn of(sides: [(&Trace, PoolId); 2], at: &Moment) -> Option<Comparison> {
        let split = |(trace, pool): (&Trace, PoolId)| {
            let roles = Roles::are_quick(trace, pool).then(|| Roles::of(trace, pool).ok())??;
            Split::at(&roles, at.resolve(trace, pool).ok()?.next_seq).ok().filter(Split::is_telling)
        };
        let (before, after) = (split(sides[0])?, split(sides[1])?);
        let inferred = before.inferred || after.inferred;
        Some(Comparison { before: before.bytes, after: after.bytes, inferred })
    }

    /// Each role that either run has, with its bytes before and after.
    pub fn rows(&self) -> impl Iterator<Item = (Role, u64, u64)> {
        let rows = Role::ALL.into_iter().map(|role| (role, self.before[role], self.after[role]));
        rows.filter(|&(_, before, after)| before.max(after) > 0)
    }
}
