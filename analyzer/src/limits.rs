//! What an input may ask of us. Each limit is far above real use, and listed in `docs/limits.md`.

/// Containers inside containers, in a pickle or in JSON.
pub const NESTING: usize = 128;
/// One string in a pickle, one value in JSON that we keep, one line of text.
pub const TEXT_BYTES: usize = 1 << 20;
/// Names and paths are cut to this length on their way into a trace.
pub const NAME_BYTES: usize = 4 << 10;
/// Deeper stacks lose their outer frames, and say so.
pub const STACK_FRAMES: usize = 1024;
/// Compression inside compression.
pub const COMPRESSION_LAYERS: usize = 2;
/// Past [`EXPANSION_GRACE_BYTES`], how many times its own size a compressed input may grow. It
/// holds for the packed notes of a trace too, since those are kept in memory.
pub const EXPANSION_RATIO: u64 = 500;
pub const EXPANSION_GRACE_BYTES: u64 = 32 << 20;
/// The most that a compressed input may grow to.
pub const EXPANDED_BYTES: u64 = 128 << 30;
/// Past [`PICKLE_GRACE_BYTES`], the memory that a pickle's objects may take for each byte read.
pub const PICKLE_BYTES_PER_BYTE: u64 = 4;
pub const PICKLE_GRACE_BYTES: u64 = 64 << 20;
/// The values of all the series in one input.
pub const SERIES_POINTS: usize = 2_000_000;
/// The GPUs, containers or processes of one log.
pub const SERIES: usize = 10_000;
/// How far a text of no known format is searched for a size or a report of a failure.
pub const SEARCHED_TEXT_BYTES: u64 = 256 << 20;
/// The distinct names of operators, functions and ranges in a profiler trace, together.
pub const PROFILER_NAMES_BYTES: usize = 64 << 20;
/// Beyond this, a profiler trace's shortest ranges do not become phases, and a remark says so.
pub const PROFILER_PHASES: u64 = 100_000;
