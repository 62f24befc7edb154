//! The holders and the blocks at single moments.

use poolscope_schema::PoolId;
use serde::Serialize;

use super::owners::Owners;
use super::stacked::Stacker;
use super::{Detail, Flame, OwnedMap, Stacked};
use crate::Result;
use crate::analysis::blocks::{self, Blocks};
use crate::analysis::moment::{Moment, Position};
use crate::analysis::sites::Weights;
use crate::analysis::state::{PoolState, States};
use crate::analysis::top::{self, By, Top};
use crate::trace::Trace;

/// Free blocks and pins are listed to this share of a table's rows.
const LIST_DIVISOR: usize = 3;

#[derive(Debug, Clone, Serialize)]
pub struct MomentView {
    /// Such as `the peak`.
    pub name: String,
    pub is_failure: bool,
    pub top: Top,
    pub blocks: Blocks,
    pub flame: Option<Flame>,
    pub map: Option<OwnedMap>,
}

impl MomentView {
    pub fn of(trace: &Trace, pool: PoolId, moment: &Moment, detail: Detail) -> Result<MomentView> {
        let at = moment.resolve(trace, pool)?;
        let state = PoolState::at(trace, pool, at.next_seq)?;
        MomentView::of_state(trace, moment, at, &state, &Owners::of(trace), detail)
    }

    fn of_state(
        trace: &Trace,
        moment: &Moment,
        at: Position,
        state: &PoolState,
        owners: &Owners,
        detail: Detail,
    ) -> Result<MomentView> {
        let request = top::Request { at: moment.clone(), limit: detail.rows, ..Default::default() };
        let top = Top::of(trace, state.pool, &request)?;
        let options = blocks::Options { limit: detail.rows / LIST_DIVISOR, ..Default::default() };
        let flame = || Flame::of(&Weights::live(trace, state), &owners.stacks, detail.rows * 10);
        Ok(MomentView {
            name: moment.to_string(),
            is_failure: matches!(moment, Moment::Oom(_)),
            flame: (top.by == By::Site).then(flame).flatten(),
            top,
            blocks: Blocks::of(trace, state, at, &options),
            map: OwnedMap::of(trace, state, owners, detail.cells),
        })
    }

    pub(super) fn drop_callers(&mut self) {
        for site in self.top.sites.iter_mut().map(|row| &mut row.site) {
            site.frames = site.own().cloned().into_iter().collect();
            site.own_frame = site.own_frame.map(|_| 0);
        }
    }
}

/// Follows the pool's blocks once, stopping at the `wanted` moments and at the instants of the chart
/// of call sites. The moments come back in the order of the trace.
pub(super) fn walk(
    trace: &Trace,
    pool: PoolId,
    wanted: &[Moment],
    owners: &Owners,
    detail: Detail,
    omissions: &mut Vec<String>,
) -> (Vec<MomentView>, Option<Stacked>) {
    let mut stacker = Stacker::new(trace, pool, owners);
    let mut stops: Vec<_> = stacker.instants(detail.instants).map(|seq| (seq, None)).collect();
    for moment in wanted {
        let at = moment.resolve(trace, pool).ok();
        stops.extend(at.map(|at| (at.next_seq, Some((moment, at)))));
    }
    stops.sort_by_key(|(seq, named)| (*seq, named.as_ref().map(|named| *named.0 == Moment::End)));

    let (mut states, mut moments) = (States::new(trace, pool), Vec::new());
    for (seq, named) in stops {
        if named.is_none() && stacker.skips() {
            continue;
        }
        let is_named = named.is_some();
        let viewed = states.at(seq).and_then(|state| {
            stacker.add(&state);
            let view =
                |(moment, at)| MomentView::of_state(trace, moment, at, &state, owners, detail);
            named.map(view).transpose()
        });
        match viewed {
            Ok(view) => moments.extend(view),
            Err(error) if !is_named || omissions.last() == Some(&format!("{error}.")) => {}
            Err(error) => omissions.push(format!("{error}.")),
        }
    }
    (moments, stacker.finish())
}
