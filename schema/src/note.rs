//! The notes of format 1. The order of their variants and fields is the format, and programs rely on
//! these types as they are, so anything new is a [`Fact`](crate::Fact).

use serde::{Deserialize, Serialize};

use crate::{Flags, PoolId, StackId, Totals};

/// The key of a pool's setting that names the `ulimit` which its capacity is.
pub const LIMIT_SETTING: &str = "limit";

/// The remarks that come with [`Fact::HistoryThinned`](crate::Fact::HistoryThinned). In format 1
/// they stand in its place.
pub const LOST_HISTORY: &str =
    "to stay within its budget, the trace gave up its oldest marks and finished phases";
pub const LOST_IN_USE: &str = "to stay within its budget, the trace gave up some stacks, phases and labels that were still in use";

/// Something that is not an event, and its place in the trace.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Note {
    /// The sequence id of the next event: the note stands just before it.
    pub seq: u64,
    /// Microseconds since the start of the trace.
    pub time_us: Option<u64>,
    pub thread: Option<u32>,
    pub body: Body,
}

impl Note {
    /// A note with no time and no thread.
    pub fn at(seq: u64, body: Body) -> Note {
        Note { seq, time_us: None, thread: None, body }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Process(Box<Process>),
    /// Declares a pool, before its first event. A later note with the same id replaces it.
    Pool(Box<Pool>),
    Mark {
        name: String,
    },
    /// Opens a phase, or with `step` a step. It is process-wide unless `thread_only`.
    SpanBegin {
        id: u64,
        name: String,
        step: Option<u64>,
        thread_only: bool,
    },
    SpanEnd {
        id: u64,
    },
    Sample(Box<Sample>),
    Gap(Gap),
    Ending(Ending),
    /// An error that the program reported.
    Error {
        type_name: String,
        message: String,
        /// The span in which it arose, which may have ended since. `None` is the one that is open.
        span: Option<u64>,
    },
    Label {
        key: String,
        value: String,
    },
    /// Something that whoever reads the trace should be told.
    Remark {
        text: String,
    },
    Module(Module),
    Frame(Frame),
    Stack(Stack),
    /// The source frames of one place in a module, innermost (inlined) first.
    Symbol {
        module: u32,
        offset: u64,
        frames: Vec<u32>,
    },
    Checkpoint(Box<Checkpoint>),
    PrivatePool {
        id: u32,
        name: String,
    },
    /// Part of an imported series of sizes. Readers join the parts of one name, in order.
    Series {
        name: String,
        points: Vec<Point>,
    },
}

/// One value of a series. Empty text means none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    /// The step, shard or window that the value belongs to.
    pub label: String,
    pub time_us: Option<u64>,
    pub bytes: u64,
    pub marker: String,
}

/// Who made the trace. Empty text and `None` mean unknown.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// A random number that ties the trace to its spool; 0 for an import.
    pub trace_id: u64,
    /// Shared by the traces of one run.
    pub run_id: String,
    /// `preload`, `library`, `attach`, `sampler`, or the format that was imported.
    pub source: String,
    pub command: Vec<String>,
    pub executable: String,
    pub working_directory: String,
    pub host: String,
    pub pid: Option<u32>,
    pub parent_pid: Option<u32>,
    /// The file name of the trace that this process was forked from.
    pub forked_from: String,
    pub rank: Option<u32>,
    /// The zero of every `time_us`.
    pub start_unix_us: Option<u64>,
    pub labels: Vec<(String, String)>,
    pub environment: Vec<(String, String)>,
    pub versions: Vec<(String, String)>,
    /// Where the spool is while the process runs: relative to the trace's directory, or absolute.
    pub spool_path: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub id: PoolId,
    pub name: String,
    /// The allocator behind the pool, such as `glibc` or `pytorch-caching`; empty if unknown.
    pub allocator: String,
    pub basis: Basis,
    /// The totals before the first event.
    pub opening: Totals,
    /// False where allocations carry only their block size.
    pub has_request_sizes: bool,
    pub stacks: StackMode,
    pub capacity_bytes: Option<u64>,
    /// The allocator's settings, in its own words.
    pub settings: Vec<(String, String)>,
}

/// What a pool's totals mean.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Basis {
    /// Summed from the events, from a known opening.
    #[default]
    Summed,
    /// Reported by the pool itself.
    Reported,
    /// Summed from the events of a pool that was in use before: its older blocks are left out.
    SinceStart,
    /// Paddle's: allocated is read before an allocation, and reserved is the peak so far.
    Paddle,
    /// Summed, for a heap that was recorded only until a framework's tensors appeared.
    UntilTensors,
}

/// Which allocations carry a stack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StackMode {
    #[default]
    Off,
    /// A block of `n` bytes carries one with probability `1 - exp(-n / interval_bytes)`.
    Sampled {
        interval_bytes: u64,
    },
    All,
}

/// The system's view of memory at an instant.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub rss_bytes: Option<u64>,
    pub cgroup_used_bytes: Option<u64>,
    pub cgroup_limit_bytes: Option<u64>,
    pub machine_used_bytes: Option<u64>,
    pub machine_available_bytes: Option<u64>,
    pub machine_total_bytes: Option<u64>,
    pub devices: Vec<DeviceSample>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceSample {
    pub index: u32,
    pub used_bytes: u64,
    pub total_bytes: u64,
}

/// Events that are known to be missing. Where their number is known, their ids are skipped: they
/// run from the note's `seq`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub events: Option<u64>,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited {
        code: i32,
    },
    /// `out_of_memory` is true where the kernel's OOM killer is known to have sent the signal.
    Signalled {
        signal: i32,
        out_of_memory: bool,
    },
    /// The process went on as another program, through `exec`.
    Replaced,
    /// The program ended the recording and went on.
    Stopped,
    /// The process ended without exiting, and nobody saw by which signal.
    Vanished {
        out_of_memory: bool,
    },
}

/// The path of the [`Module`] that stands for all code which a runtime compiled while it ran. Its
/// offsets are addresses.
pub const COMPILED_CODE: &str = "[compiled]";

/// A loaded executable or shared library.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub id: u32,
    pub path: String,
    pub build_id: Vec<u8>,
}

/// A place in source code.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub id: u32,
    pub function: String,
    pub file: String,
    pub line: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    pub id: StackId,
    /// Innermost first.
    pub frames: Vec<FrameRef>,
    /// Outer frames are missing.
    pub truncated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FrameRef {
    /// The id of a [`Frame`].
    Source(u32),
    /// An address inside a call instruction, as the module's own file counts addresses.
    Code { module: u32, offset: u64 },
}

/// What one pool held just before the note's `seq`. A large state takes several notes with the
/// same pool, reason and `seq`; readers join them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub pool: PoolId,
    pub reason: CheckpointReason,
    pub blocks: Vec<Block>,
    pub segments: Vec<Segment>,
    /// Blocks that there was no room to list one by one.
    pub sites: Vec<SiteTotal>,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum CheckpointReason {
    /// The state when the history begins.
    #[default]
    Opening,
    /// The state where a budgeted trace's events begin.
    Budget,
    /// The state at the peak, whose events a budget took.
    Peak,
    /// The state at a failed allocation.
    Failure,
    /// The state as the allocator itself listed it.
    Snapshot,
}

/// A live block.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub address: u64,
    pub size_bytes: u64,
    pub block_bytes: u64,
    /// [`Flags::PENDING`] once its free has begun, and [`Flags::INFERRED`].
    pub flags: Flags,
    /// The event that allocated it; `None` if it is older than the history.
    pub seq: Option<u64>,
    pub thread: Option<u32>,
    pub stream: Option<u64>,
    pub stack: Option<StackId>,
}

/// A range that the pool holds from the system.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub address: u64,
    pub size_bytes: u64,
    /// [`Flags::EXPANDABLE`], [`Flags::SMALL`] and [`Flags::INFERRED`].
    pub flags: Flags,
    /// The event that reserved it; `None` if it is older than the history.
    pub seq: Option<u64>,
    pub stream: Option<u64>,
    pub private_pool: Option<u32>,
}

/// The allocated blocks of one call site and [class of size](SiteTotal::size_class), summed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SiteTotal {
    pub stack: Option<StackId>,
    pub blocks: u64,
    pub block_bytes: u64,
}

impl SiteTotal {
    pub const SIZE_CLASSES: usize = 64;

    /// The power of two that its blocks' sizes reach. A checkpoint keeps the classes apart, so that
    /// a later free can be traced to few sites.
    pub fn size_class(&self) -> usize {
        (self.block_bytes / self.blocks.max(1)).max(1).ilog2() as usize
    }

    pub fn add(&mut self, more: SiteTotal) {
        self.blocks = self.blocks.saturating_add(more.blocks);
        self.block_bytes = self.block_bytes.saturating_add(more.block_bytes);
    }
}
