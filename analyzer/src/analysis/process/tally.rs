//! Bytes by owner, before the owners have names.

use std::collections::BTreeMap;

use poolscope_schema::fact::RegionKind;
use poolscope_schema::{PoolId, StackId};

use super::book::Sum;
use super::parts::{Part, Parts};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    Blocks {
        pool: PoolId,
        stack: Option<StackId>,
        part: Part,
    },
    Idle,
    /// Heap that is no longer recorded, and that a tensor has had.
    FreedTensors,
    /// Any other heap that is not recorded.
    UnrecordedHeap,
    /// Heap that is idle, or holds blocks from before the recording, whose total is not known.
    OlderHeap,
    /// A file, a stack or the like, which no pool holds.
    Region {
        kind: RegionKind,
        name: String,
    },
    /// Anonymous memory whose mapping no hook saw.
    Unknown,
    /// What the kernel counted, and the census did not find.
    Uncounted,
}

impl Owner {
    pub fn part(&self) -> Part {
        match self {
            Owner::Blocks { part, .. } => *part,
            Owner::Idle | Owner::FreedTensors => Part::Idle,
            Owner::Region { kind, .. } => match kind {
                RegionKind::Module | RegionKind::StaticData | RegionKind::File => Part::Files,
                RegionKind::MainStack | RegionKind::ThreadStack => Part::Stacks,
                RegionKind::Recorder => Part::Recorder,
                _ => Part::Mapped,
            },
            Owner::UnrecordedHeap | Owner::OlderHeap | Owner::Unknown | Owner::Uncounted => {
                Part::Unexplained
            }
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Amounts {
    pub resident: u64,
    /// Not resident at the census, but at the next.
    pub later: u64,
    /// Seen by no census, in blocks that were made since this one and freed before the next.
    pub fresh: u64,
    /// The same in older blocks.
    pub older: u64,
    /// In live blocks, and neither resident nor swapped out.
    pub untouched: u64,
    /// The blocks themselves, resident or not.
    pub sum: Sum,
}

#[derive(Debug, Default)]
pub(super) struct Tally(pub BTreeMap<Owner, Amounts>);

impl Tally {
    pub fn of(&mut self, owner: Owner) -> &mut Amounts {
        self.0.entry(owner).or_default()
    }

    pub fn resident(&self, owner: &Owner) -> u64 {
        self.0.get(owner).map_or(0, |amounts| amounts.resident)
    }

    pub fn parts(&self) -> Parts {
        self.0.iter().map(|(owner, amounts)| (owner.part(), amounts.resident)).collect()
    }

    /// Makes the resident bytes add up to at least `rss_bytes`.
    pub fn top_up(&mut self, rss_bytes: u64) {
        let missing_bytes = rss_bytes.saturating_sub(self.parts().total());
        self.of(Owner::Uncounted).resident += missing_bytes;
    }
}

/// Splits `bytes` in proportion to `weights`, so that the shares add up exactly. All are 0 if the
/// weights are.
pub(super) fn shares(bytes: u64, weights: &[f64]) -> Vec<u64> {
    let (total, mut so_far, mut given) = (weights.iter().sum::<f64>(), 0.0, 0);
    let share = |weight: &f64| {
        so_far += weight;
        let upto = if so_far >= total { bytes } else { (bytes as f64 * (so_far / total)) as u64 };
        let upto = upto.clamp(given, bytes);
        upto - std::mem::replace(&mut given, upto)
    };
    if total > 0.0 { weights.iter().map(share).collect() } else { vec![0; weights.len()] }
}
