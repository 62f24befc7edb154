//! What keeps a pool's state from being the whole truth.

use std::fmt;

use poolscope_schema::PoolId;
use poolscope_schema::note::Basis;

use super::held::{Census, Held};
use super::{PoolState, overlap, sum};
use crate::trace::Trace;
use crate::units::{count, counted, round_size, size};
use crate::{Error, Result};

/// Its `Display` is a sentence for the user.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Caveat {
    /// The heap is light.
    Sampled {
        interval_bytes: u64,
    },
    /// The site history left out the stacks that held up to this much.
    SmallStacks {
        bytes: u64,
    },
    /// Events are missing between the last checkpoint and this instant.
    Gap {
        events: Option<u64>,
    },
    /// The totals include memory that no known block accounts for.
    Unlisted {
        bytes: u64,
    },
    /// The listed blocks add up to more than the totals.
    Overlisted {
        bytes: u64,
    },
    /// The totals leave out whatever was allocated before recording began.
    SinceStart,
    /// A checkpoint gave some blocks only as totals, of which `freed_bytes` have gone since.
    SiteTotals {
        blocks: u64,
        bytes: u64,
        freed_bytes: u64,
        /// It is not known at which sites.
        is_shared: bool,
    },
    Unaddressed {
        allocations: u64,
    },
    InferredSizes {
        blocks: u64,
    },
    /// The known segments do not add up to the reserved total.
    Segments {
        listed_bytes: u64,
        reserved_bytes: u64,
    },
}

impl Caveat {
    /// True if memory that looks free may be in use, or the other way round.
    pub fn blurs_free_blocks(&self) -> bool {
        !matches!(self, Caveat::InferredSizes { .. })
    }
}

impl fmt::Display for Caveat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Caveat::Sampled { interval_bytes } => write!(
                f,
                "the heap is light: its figures are estimates from about one block for each {}",
                round_size(interval_bytes),
            ),
            Caveat::SmallStacks { bytes } => write!(
                f,
                "the size budget did not keep the smallest stacks, each of which held at most {}",
                size(bytes),
            ),
            Caveat::Gap { events } => write!(
                f,
                "{} events are missing before this moment: blocks allocated in the gap are not \
                 listed, and blocks freed in it may still be",
                events.map_or("some".to_owned(), count),
            ),
            Caveat::Unlisted { bytes } => write!(
                f,
                "{} is in blocks whose allocation the trace does not hold (inherited, older than \
                 the recording, lost or filtered out), so they are not listed",
                size(bytes),
            ),
            Caveat::Overlisted { bytes } => write!(
                f,
                "the listed blocks exceed the pool's total by {}: the trace lacks some frees",
                size(bytes),
            ),
            Caveat::SinceStart => {
                write!(f, "blocks allocated before recording began are neither listed nor counted")
            }
            Caveat::SiteTotals { blocks, bytes, freed_bytes, is_shared } => {
                write!(
                    f,
                    "the size budget kept {} ({}) only as totals by call site",
                    counted(blocks, "block"),
                    size(bytes),
                )?;
                if freed_bytes > 0 {
                    let freed = size(freed_bytes);
                    write!(f, "; {freed} of that has since been freed")?;
                }
                if is_shared {
                    write!(f, ", by estimate: more than one owner has blocks of those sizes")?;
                }
                Ok(())
            }
            Caveat::Unaddressed { allocations } => {
                write!(f, "left out for lack of an address: {}", counted(allocations, "allocation"))
            }
            Caveat::InferredSizes { blocks } => {
                write!(
                    f,
                    "the size is inferred, not reported, for {}",
                    counted(blocks, "live block")
                )
            }
            Caveat::Segments { listed_bytes, reserved_bytes } => write!(
                f,
                "the known segments cover {}, but the pool has reserved {}",
                size(listed_bytes),
                size(reserved_bytes),
            ),
        }
    }
}

/// Refuses a light heap, which does not know `what`.
pub fn needs_exact_heap(trace: &Trace, pool: PoolId, what: &str) -> Result<()> {
    if trace.meta().sampling(pool).is_none() {
        return Ok(());
    }
    let needed = format!("record of {what}, because its heap is light and holds only a sample");
    Err(Error::lacks(trace.path(), needed, "this needs `poolscope record --heap exact`"))
}

/// Sets the state's caveats and its unlisted bytes.
pub(super) fn account(trace: &Trace, held: &Held, census: Census, state: &mut PoolState) {
    let caveats = &mut state.caveats;
    let sampling = trace.meta().sampling(state.pool);
    caveats.extend(sampling.map(|own| Caveat::Sampled { interval_bytes: own.interval_bytes }));
    let cutoff_bytes = held.levels.map(|own| own.1).filter(|&bytes| bytes > 0);
    caveats.extend(cutoff_bytes.map(|bytes| Caveat::SmallStacks { bytes }));
    // The end lies beyond whatever was lost after the last event, unless a checkpoint stands there.
    let at_end = held.seq >= trace.end_seq() && held.from_seq < held.seq;
    let followed = held.from_seq..if at_end { u64::MAX } else { held.seq };
    let gaps = trace.meta().gaps.iter().filter(|(at, _)| followed.contains(&at.seq));
    let damage = trace.damage().into_iter().filter_map(|damage| damage.seqs);
    let damage = damage.filter(|seqs| overlap(seqs, &followed));
    let missing = gaps
        .map(|(_, gap)| gap.events)
        .chain(damage.map(|seqs| (seqs.end < u64::MAX).then(|| seqs.end - seqs.start)))
        .reduce(|a, b| a.zip(b).map(|(a, b)| a.saturating_add(b)));
    caveats.extend(missing.map(|events| Caveat::Gap { events }));

    let mut listed_bytes = census.bytes;
    if !held.site_totals.is_empty() {
        let bytes = sum(held.site_totals.iter().map(|site| site.block_bytes));
        let blocks = sum(held.site_totals.iter().map(|site| site.blocks));
        let left_bytes = super::remainder::bytes_left(&state.site_totals);
        listed_bytes = listed_bytes.saturating_add(left_bytes);
        let is_shared = state.site_totals.iter().any(|site| site.doubt_bytes > 0);
        let freed_bytes = bytes.saturating_sub(left_bytes);
        caveats.push(Caveat::SiteTotals { blocks, bytes, freed_bytes, is_shared });
    }

    let basis = trace.meta().pool(state.pool).map(|pool| pool.basis);
    if basis == Some(Basis::SinceStart) {
        caveats.push(Caveat::SinceStart);
    }
    // Paddle's totals are not those after the event, so they cannot be held against the blocks.
    if trace.meta().description(state.pool).allocator.reports_current_totals() {
        let active_bytes = state.totals.active_bytes();
        state.unlisted_bytes = active_bytes.saturating_sub(listed_bytes);
        if state.unlisted_bytes > 0 {
            caveats.push(Caveat::Unlisted { bytes: state.unlisted_bytes });
        } else if listed_bytes > active_bytes {
            caveats.push(Caveat::Overlisted { bytes: listed_bytes - active_bytes });
        }
    }

    if held.unaddressed > 0 {
        caveats.push(Caveat::Unaddressed { allocations: held.unaddressed });
    }
    if census.inferred_blocks > 0 {
        caveats.push(Caveat::InferredSizes { blocks: census.inferred_blocks });
    }
    if let (Some(segments), Some(reserved_bytes)) = (&state.segments, state.totals.reserved_bytes) {
        let listed_bytes = sum(segments.iter().map(|segment| segment.size_bytes));
        if listed_bytes != reserved_bytes {
            caveats.push(Caveat::Segments { listed_bytes, reserved_bytes });
        }
    }
}
