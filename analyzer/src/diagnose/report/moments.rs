//! The holders and the blocks at single moments.

use poolscope_schema::PoolId;
use serde::Serialize;

use super::holders::Holders;
use super::owners::Owners;
use super::stacked::Stacker;
use super::{Detail, OwnedMap, Stacked};
use crate::Result;
use crate::analysis::blocks::{self, Blocks};
use crate::analysis::moment::{Moment, Position};
use crate::analysis::sites::Weights;
use crate::analysis::state::States;
use crate::analysis::state::bounded::BoundedState;
use crate::analysis::top::{self, Top};
use crate::trace::Trace;

/// Free blocks and pins are listed to this share of a table's rows.
const LIST_DIVISOR: usize = 3;

#[derive(Debug, Clone, Serialize)]
pub struct MomentView {
    /// As it is typed after `--at`, such as `oom:2`.
    pub at: String,
    /// Such as `the peak`.
    pub name: String,
    /// Of the event just before it.
    pub time_us: Option<u64>,
    pub is_failure: bool,
    #[serde(flatten)]
    pub holders: Holders,
    pub blocks: Blocks,
    /// The short name of the call site of each block of [`Blocks::pins`].
    pub pin_sites: Vec<Vec<String>>,
    pub map: Option<OwnedMap>,
}

impl MomentView {
    pub fn of(trace: &Trace, pool: PoolId, moment: &Moment, detail: Detail) -> Result<MomentView> {
        let at = moment.resolve(trace, pool)?;
        let state = States::new(trace, pool).bounded_at(at.next_seq)?;
        MomentView::of_state(trace, moment, at, &state, &Owners::of(trace), detail)
    }

    pub(super) fn of_state(
        trace: &Trace,
        moment: &Moment,
        at: Position,
        bounded: &BoundedState,
        owners: &Owners,
        detail: Detail,
    ) -> Result<MomentView> {
        let state = &bounded.state;
        let request = top::Request { at: moment.clone(), limit: detail.rows, ..Default::default() };
        let top = Top::of(trace, state.pool, &request)?;
        let options = blocks::Options { limit: detail.rows / LIST_DIVISOR, ..Default::default() };
        let time_us = at.next_seq.checked_sub(1).and_then(|seq| trace.time_of(seq));
        let blocks = Blocks::of_bounded(trace, bounded, at, &options);
        let name =
            |row: &blocks::Row| row.site.as_ref().map_or("(no stack)".into(), ToString::to_string);
        let pins = blocks.pins.iter().flatten();
        Ok(MomentView {
            at: as_typed(moment, state.seq),
            name: moment.to_string(),
            time_us,
            is_failure: matches!(moment, Moment::Oom(_)),
            holders: Holders::of(trace, top, &Weights::live(trace, state), &owners.stacks, detail),
            pin_sites: pins.map(|pin| pin.blocks.iter().map(name).collect()).collect(),
            blocks,
            map: OwnedMap::of(trace, state, owners, detail.cells),
        })
    }
}

fn as_typed(moment: &Moment, next_seq: u64) -> String {
    match moment {
        Moment::Peak => "peak".to_owned(),
        Moment::End => "end".to_owned(),
        Moment::Oom(Some(number)) => format!("oom:{number}"),
        _ => next_seq.checked_sub(1).map_or("start".to_owned(), |seq| format!("seq:{seq}")),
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
        let Some((moment, at)) = named else {
            stacker.visit(&mut states, seq);
            continue;
        };
        let viewed = states.bounded_at(seq).and_then(|bounded| {
            stacker.add(&bounded);
            MomentView::of_state(trace, moment, at, &bounded, owners, detail)
        });
        match viewed {
            Ok(view) => moments.push(view),
            Err(error) if omissions.last() == Some(&format!("{error}.")) => {}
            Err(error) => omissions.push(format!("{error}.")),
        }
    }
    (moments, stacker.finish())
}
