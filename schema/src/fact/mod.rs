//! Facts: the notes that format 2 added. They are a type of their own because [`Body`](crate::Body)
//! cannot grow without breaking the programs that match on it.
//!
//! The order of variants and fields is the format. Add variants at the end, and keep
//! `docs/format.md` in step.

mod census;
mod description;
mod exit_error;
mod heap_use;
mod identity;
mod member;
mod sampling;
mod site_levels;
mod tensors;
mod unseen;

use serde::{Deserialize, Serialize};

pub use census::{Census, HighWater, Occasion, PageRuns, Pages, Region, RegionKind, Sharing};
pub use description::{Allocator, Contents, Description, HEAP_UNTIL_TENSORS, Space};
pub use exit_error::ExitError;
pub use heap_use::HeapUse;
pub use identity::{Detail, Gpu};
pub use member::Member;
pub use sampling::{STACK_INTERVAL_BYTES, Sampling};
pub use site_levels::SiteLevels;
pub use tensors::{Role, Tensor, TensorList};
pub use unseen::{Cause, Folded, Unseen};

use crate::{PoolId, StackId};

/// A fact, and the place in the trace at which it holds.
#[derive(Debug, Clone, PartialEq)]
pub struct FactNote {
    /// The sequence id of the next event: the fact stands just before it.
    pub seq: u64,
    /// Microseconds since the start of the trace.
    pub time_us: Option<u64>,
    pub thread: Option<u32>,
    pub fact: Fact,
}

impl FactNote {
    /// A fact with no time and no thread.
    pub fn at(seq: u64, fact: Fact) -> FactNote {
        FactNote { seq, time_us: None, thread: None, fact }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fact {
    /// Says what a pool is. A later one for the same pool replaces it.
    Description(Description),
    /// A disk budget dropped some marks, phases or steps.
    HistoryThinned,
    /// The process imported PyTorch, whether or not it went on to make a tensor.
    ImportedPytorch,
    /// The program that sealed or copied the trace was older than the one that recorded it, and
    /// left out this many items that it did not know.
    NotUnderstood {
        count: u64,
    },
    Unseen(Unseen),
    Folded(Folded),
    Census(Census),
    Pages(Pages),
    HighWater(HighWater),
    ExitError(ExitError),
    Tensors(TensorList),
    /// What has this stack is allocated inside a call of the model's module with this path.
    StackModule {
        stack: StackId,
        path: String,
    },
    Member(Member),
    HeapUse(HeapUse),
    SiteLevels(SiteLevels),
    Detail(Detail),
    Gpu(Gpu),
}

impl Fact {
    /// The one pool that the fact is about. A copy without that pool leaves the fact out.
    pub fn pool(&self) -> Option<PoolId> {
        match self {
            Fact::Description(description) => Some(description.pool),
            Fact::SiteLevels(levels) => Some(levels.pool),
            _ => None,
        }
    }

    /// True for facts that can be large, which a reader leaves in the file until they are needed.
    pub fn is_bulky(&self) -> bool {
        matches!(self, Fact::Pages(_))
    }

    /// Every text that could name a person or a machine, for a copy that is to be shared.
    pub fn texts_mut(&mut self) -> Vec<&mut String> {
        // There is no catch-all, so that a new kind of fact has to be looked at here.
        match self {
            Fact::Unseen(unseen) => vec![&mut unseen.subject, &mut unseen.reason],
            Fact::Folded(folded) => folded.programs.iter_mut().map(|own| &mut own.0).collect(),
            Fact::Pages(pages) => pages.regions.iter_mut().map(|own| &mut own.name).collect(),
            Fact::Census(_) | Fact::HighWater(_) | Fact::HeapUse(_) => Vec::new(),
            Fact::ExitError(error) => vec![&mut error.type_name, &mut error.message],
            Fact::Tensors(list) => (list.tensors.iter_mut())
                .flat_map(|tensor| tensor.module.iter_mut().chain([&mut tensor.name]))
                .collect(),
            Fact::StackModule { path, .. } => vec![path],
            Fact::Detail(detail) => detail.texts_mut(),
            Fact::Gpu(_) => Vec::new(),
            Fact::Member(member) => vec![&mut member.series],
            Fact::Description(_)
            | Fact::SiteLevels(_)
            | Fact::HistoryThinned
            | Fact::ImportedPytorch
            | Fact::NotUnderstood { .. } => Vec::new(),
        }
    }
}
