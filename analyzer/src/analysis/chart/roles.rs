//! A training job's tensors over the run, by role.

use poolscope_schema::Columns;
use serde::Serialize;

use super::timeline::{Landmarks, Timeline, XAxis};
use crate::Result;
use crate::analysis::reach::Reach;
use crate::analysis::roles::{Role, Roles, Split};
use crate::analysis::state::sum;
use crate::scan::Filter;

/// From the bottom up. The steadiest come first, so that they do not ride on the others' swings.
const ORDER: [Role; 7] = [
    Role::Parameters,
    Role::Optimizer,
    Role::Other,
    Role::Inputs,
    Role::Gradients,
    Role::Activations,
    Role::Temporaries,
];

/// Each column has the instant at which its total was highest, so no peak is missed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct RoleChart {
    pub timeline: Timeline,
    /// For each instant: where it stands, and the event just before it.
    pub x: Vec<u64>,
    pub seq: Vec<u64>,
    /// From the bottom up, without the roles that never hold anything.
    pub bands: Vec<(Role, Vec<u64>)>,
    /// The parameters outside the pool, which are not drawn.
    pub mapped_bytes: u64,
    pub inferred: bool,
    #[serde(skip)]
    pub landmarks: Landmarks,
}

impl RoleChart {
    /// `None` if `filter` selects none of the pool's events.
    pub fn of(roles: &Roles, filter: &Filter, axis: XAxis, columns: u32) -> Result<Option<Self>> {
        let (trace, filter) = (roles.trace, filter.clone().only_pool(roles.pool));
        let reach = Reach::of(trace, roles.pool).seqs;
        let seqs = filter.seqs().start.max(reach.start)..filter.seqs().end.min(reach.end);
        let for_each = |visit: &mut dyn FnMut(u64, u64, u64)| {
            trace.for_each_event(seqs.clone(), filter.columns() | Columns::TIME, |event| {
                let x = if axis == XAxis::Time { event.time_us } else { Some(event.seq) };
                if let Some(x) = x.filter(|_| filter.matches(event)) {
                    visit(x, event.seq, event.totals.allocated_bytes);
                }
            });
        };
        let (mut from, mut to) = (u64::MAX, 0);
        for_each(&mut |x, _, _| (from, to) = (from.min(x), to.max(x)));
        let timeline = Timeline { axis, from, to, columns };
        let mut instants: Vec<(u64, u64, u64)> = Vec::new();
        for_each(&mut |x, seq, bytes| match instants.last_mut() {
            Some(last) if timeline.column(x) <= timeline.column(last.0) => {
                if bytes > last.2 {
                    *last = (x.max(last.0), seq, bytes);
                }
            }
            _ => instants.push((x, seq, bytes)),
        });
        let Some(&(_, last_seq, _)) = instants.last() else { return Ok(None) };

        let after: Vec<u64> = instants.iter().map(|own| own.1.saturating_add(1)).collect();
        let mut splits = Split::along(roles, &after)?;
        for (split, &(_, _, bytes)) in splits.iter_mut().zip(&instants) {
            split.add(Role::Other, bytes.saturating_sub(split.total()));
        }
        let band = |role| (role, splits.iter().map(|split| split[role]).collect::<Vec<u64>>());
        let bands = ORDER.into_iter().map(band).filter(|own| own.1.iter().any(|&bytes| bytes > 0));
        Ok(Some(RoleChart {
            timeline,
            x: instants.iter().map(|own| own.0).collect(),
            seq: instants.iter().map(|own| own.1).collect(),
            bands: bands.collect(),
            mapped_bytes: sum(roles.mapped_at(last_seq).map(|tensor| tensor.bytes)),
            inferred: roles.are_inferred(),
            landmarks: timeline.landmarks(trace),
        }))
    }

    /// The total at each instant.
    pub fn totals(&self) -> impl Iterator<Item = u64> {
        (0..self.x.len()).map(|at| sum(self.bands.iter().map(|band| band.1[at])))
    }
}
