//! One pool's memory by stack: what pprof and folded stacks are written from.

use poolscope_schema::note::Block;
use poolscope_schema::{Columns, Kind, PoolId, StackId};

use crate::Result;
use crate::analysis::moment::Moment;
use crate::analysis::sites::{Frame, Sort, StackCalls, Stacks, Weight, Weights};
use crate::analysis::state::{PoolState, Selection};
use crate::scan::{Coverage, FilterArgs, Progress, Scratch, fold_pieces};
use crate::trace::{Piece, Trace};

/// Which blocks a profile counts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Extent {
    LiveAt(Moment),
    /// Every allocation, freed or not.
    Allocations,
    /// The calls, or those whose blocks were freed at once. Folded stacks then give their number.
    Calls(Sort),
}

#[derive(Debug)]
pub struct Profile {
    /// The trace's file name.
    pub trace: String,
    pub pool: String,
    /// What is counted, in words.
    pub description: String,
    pub remarks: Vec<String>,
    stacks: Stacks,
    weights: Weights,
    /// Live bytes whose blocks the trace does not list.
    unlisted_bytes: u64,
    pub(super) counts_calls: bool,
}

impl Profile {
    pub fn of(
        trace: &Trace,
        pool: PoolId,
        extent: &Extent,
        filters: &FilterArgs,
        progress: &Progress,
    ) -> Result<Profile> {
        let (mut remarks, mut unlisted_bytes) = (Vec::new(), 0);
        let (weights, description) = match extent {
            Extent::LiveAt(moment) => {
                let (selection, at) =
                    (Selection::new(trace, filters)?, moment.resolve(trace, pool)?);
                let mut state = PoolState::at(trace, pool, at.next_seq)?;
                remarks.extend(state.caveats.iter().map(ToString::to_string));
                if filters.is_empty() {
                    unlisted_bytes = state.unlisted_bytes;
                } else {
                    state.blocks.retain(|block| selection.takes(block));
                    state.site_totals.clear();
                }
                (Weights::live(trace, &state), format!("live at {}", at.description))
            }
            Extent::Allocations => {
                (allocations(trace, pool, filters, progress)?, "all allocations".to_owned())
            }
            Extent::Calls(sort) => {
                sort.check(trace, pool)?;
                let calls = StackCalls::of(
                    trace,
                    pool,
                    0..trace.end_seq(),
                    &Selection::new(trace, filters)?,
                );
                let is_estimated = Weights::new(trace, pool).is_estimated();
                remarks.extend(
                    is_estimated
                        .then(|| "stacks were sampled, so the counts are estimates".to_owned()),
                );
                let which = if *sort == Sort::Temporary { "temporary" } else { "all" };
                (calls.blocks(*sort), format!("{which} allocations"))
            }
        };
        if !matches!(extent, Extent::LiveAt(_)) && trace.detail_begins().is_some() {
            remarks.push("allocations whose events a disk budget took are left out".into());
        }
        if weights.is_estimated() {
            let cause = match () {
                _ if weights.is_light() => "blocks were sampled",
                _ if weights.is_sampled() => "stacks were sampled",
                _ => "sites share frees",
            };
            remarks.push(format!("{cause}, so the figures are estimates"));
        } else if weights.stack_ids().next().is_none() && !weights.largest_first().is_empty() {
            remarks.push("these blocks have no call stacks, so the profile is one total".into());
        }
        let stacks = Stacks::resolve(trace, weights.stack_ids());
        remarks.extend_from_slice(stacks.remarks());
        Ok(Profile {
            trace: crate::render::text::file_name(trace.path()),
            pool: trace.meta().pool(pool).map(|pool| pool.name.clone()).unwrap_or_default(),
            description,
            remarks,
            stacks,
            weights,
            unlisted_bytes,
            counts_calls: matches!(extent, Extent::Calls(_)),
        })
    }

    /// Each stack's frames, innermost first and never none, with its weight. Largest first.
    pub(super) fn entries(&self) -> impl Iterator<Item = (Vec<Frame>, Weight)> {
        let named = |name: &str| Frame { function: Some(name.to_owned()), ..Default::default() };
        let entry = move |(stack, weight): (Option<StackId>, Weight)| {
            let mut frames: Vec<Frame> = self.stacks.frames(stack).cloned().collect();
            if self.stacks.is_truncated(stack) {
                frames.push(named("(truncated)"));
            } else if frames.is_empty() {
                frames.push(named("(no stack)"));
            }
            (frames, weight)
        };
        let unlisted = (vec![named("(not recorded)")], Weight::exact(0, self.unlisted_bytes));
        let entries = self.weights.largest_first().into_iter().map(entry);
        entries.chain((self.unlisted_bytes > 0).then_some(unlisted))
    }
}

fn allocations(
    trace: &Trace,
    pool: PoolId,
    filters: &FilterArgs,
    progress: &Progress,
) -> Result<Weights> {
    let filter = filters.resolve(trace, None)?.only_pool(pool).only_kinds(&[Kind::Allocate]);
    let add = |weights: &mut Weights, piece: &Piece, scratch: &mut Scratch| {
        if filter.coverage(piece) == Coverage::Nothing {
            return;
        }
        let columns = filter.columns() | Columns::STACK;
        let Some(batch) = trace.batch(piece, columns, &mut scratch.decoder) else { return };
        for (run, stack) in filter.places(batch).into_iter().flat_map(|at| batch.stack.spans(at)) {
            let stack = stack.map(|id| StackId(id as u32));
            for shape in run.map(|index| batch.shape(index)).filter(|s| filter.matches_shape(s)) {
                let (size_bytes, block_bytes) = (shape.size_bytes, shape.block_bytes);
                weights.add_block(&Block { size_bytes, block_bytes, stack, ..Default::default() });
            }
        }
    };
    let empty = || Weights::new(trace, pool);
    Ok(fold_pieces(filter.pieces(trace), progress, empty, add, |all, more| all.merge(&more)))
}
