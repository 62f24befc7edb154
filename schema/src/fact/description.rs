//! What a pool is. Analyses ask this, and never the pool's name.

use serde::{Deserialize, Serialize};

use super::Sampling;
use crate::PoolId;
use crate::note::{Basis, Pool};

/// The name that an exact heap takes when a light one succeeds it.
pub const HEAP_UNTIL_TENSORS: &str = "heap-until-tensors";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    pub pool: PoolId,
    pub space: Space,
    pub contents: Contents,
    /// The pool from which this one takes its memory, and whose totals therefore include it.
    pub draws_from: Option<PoolId>,
    pub allocator: Allocator,
    /// `None` if every event is recorded. Otherwise only sampled blocks are, about one for each
    /// this many bytes.
    pub sample_interval_bytes: Option<u64>,
    /// A light heap that is recorded beside a framework's tensors without having been asked for.
    pub is_beside_tensors: bool,
}

/// Where a pool's memory is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Space {
    #[default]
    Host,
    /// An accelerator, with the number by which the program knows it.
    Device { index: Option<u32> },
}

/// What a pool's blocks are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Contents {
    /// Whatever the pool's owner keeps in it.
    #[default]
    Other,
    /// Everything that the program asks of its general allocator, such as malloc.
    Heap,
    /// A framework's tensors.
    Tensors,
    /// Address space that the program took from the system itself.
    Mappings,
    /// Address space that the heap's allocator took from the system.
    HeapMappings,
}

/// The allocator behind a pool, as far as its rules matter to an analysis.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Allocator {
    #[default]
    Unknown,
    Glibc,
    Jemalloc,
    Tcmalloc,
    Mimalloc,
    PytorchCaching,
    /// The caching allocator of Ascend's NPUs, which pads each request.
    PytorchCachingAscend,
    /// Paddle's allocator, as its event tables report it.
    PaddleEventTable,
}

impl Description {
    /// What the note that declares `pool` implies, by the names that poolscope gives to pools and
    /// allocators. This holds unless the trace stores a description, which format 1 never does.
    /// `others` are the pools of the same trace.
    pub fn implied(pool: &Pool, others: &[Pool]) -> Description {
        let heap = others.iter().find(|other| other.name == "heap").map(|heap| heap.id);
        let device = pool.name.strip_prefix("gpu:").map(|index| index.parse().ok());
        let (space, contents, draws_from) = match (pool.name.as_str(), device) {
            (_, Some(index)) => (Space::Device { index }, Contents::Tensors, None),
            ("cpu", _) => (Space::Host, Contents::Tensors, heap),
            ("heap" | HEAP_UNTIL_TENSORS, _) => (Space::Host, Contents::Heap, None),
            ("mapped", _) if pool.allocator == "kernel" => (Space::Host, Contents::Mappings, None),
            ("heap-mapped", _) if pool.allocator == "kernel" => {
                (Space::Host, Contents::HeapMappings, None)
            }
            _ => (Space::Host, Contents::Other, None),
        };
        let allocator = match pool.allocator.as_str() {
            _ if pool.basis == Basis::Paddle => Allocator::PaddleEventTable,
            "glibc" => Allocator::Glibc,
            "pytorch-caching" => Allocator::PytorchCaching,
            "pytorch-caching-npu" => Allocator::PytorchCachingAscend,
            library if library.contains("jemalloc") => Allocator::Jemalloc,
            library if library.contains("tcmalloc") => Allocator::Tcmalloc,
            library if library.contains("mimalloc") => Allocator::Mimalloc,
            _ => Allocator::Unknown,
        };
        Description { pool: pool.id, space, contents, draws_from, allocator, ..Default::default() }
    }

    /// What the events stand for, if this is a light heap.
    pub fn sampling(&self) -> Option<Sampling> {
        Some(Sampling::new(self.sample_interval_bytes?, self.is_beside_tensors))
    }

    pub fn is_on_device(&self) -> bool {
        self.space != Space::Host
    }

    pub fn holds_tensors(&self) -> bool {
        self.contents == Contents::Tensors
    }

    /// True for a pool of address space, which a command shows only when it is named.
    pub fn is_mappings(&self) -> bool {
        matches!(self.contents, Contents::Mappings | Contents::HeapMappings)
    }

    pub fn is_heap(&self) -> bool {
        self.contents == Contents::Heap
    }
}

impl Allocator {
    /// True for every variant of PyTorch's caching allocator.
    pub fn is_pytorch_caching(self) -> bool {
        matches!(self, Allocator::PytorchCaching | Allocator::PytorchCachingAscend)
    }

    /// False where the totals are not those after each event: in Paddle's tables, allocated is read
    /// before an allocation, and reserved is the peak so far.
    pub fn reports_current_totals(self) -> bool {
        self != Allocator::PaddleEventTable
    }

    /// True where an allocation and its free are tied by the source's id, and not by an address.
    pub fn pairs_events_by_source_id(self) -> bool {
        self == Allocator::PaddleEventTable
    }
}
