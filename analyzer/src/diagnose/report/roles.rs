//! What a training job's tensors are for: over the run, and at its failure or its peak.

use super::Detail;
use crate::analysis::chart::{RoleChart, XAxis};
use crate::analysis::moment::Moment;
use crate::analysis::roles::{Breakdown, Grouping, Roles};
use crate::analysis::state::Selection;
use crate::scan::Filter;
use crate::trace::Trace;
use poolscope_schema::PoolId;

const MOST_COLUMNS: u32 = 1_000;
const MOST_MODULES: usize = 100;

#[derive(Debug, Clone)]
pub struct RolesView {
    pub chart: Option<RoleChart>,
    pub by_role: Breakdown,
    /// `None` if the trace does not name its modules.
    pub by_module: Option<Breakdown>,
}

impl RolesView {
    /// `None` unless the pool holds a model whose roles are known, and quick to find.
    pub(super) fn of(trace: &Trace, pool: PoolId, at: &Moment, detail: Detail) -> Option<Self> {
        let roles = Roles::are_quick(trace, pool).then(|| Roles::of(trace, pool).ok())??;
        let (at, rows) = (at.resolve(trace, pool).ok()?, detail.rows.min(MOST_MODULES));
        let by = |grouping| {
            Breakdown::of(&roles, grouping, (None, at.clone()), &Selection::default(), rows).ok()
        };
        let columns = detail.columns.min(MOST_COLUMNS);
        Some(RolesView {
            by_role: by(Grouping::Role).filter(|own| own.roles.is_telling())?,
            by_module: by(Grouping::Module { depth: Grouping::USUAL_DEPTH, joins_layers: true }),
            chart: RoleChart::of(&roles, &Filter::default(), XAxis::Seq, columns).ok().flatten(),
        })
    }
}
