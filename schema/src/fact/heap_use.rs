//! What a program did to its heap besides allocating and freeing. A replay needs it.

use serde::{Deserialize, Serialize};

/// Each has the time and the thread of its call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum HeapUse {
    /// A call of `malloc_trim`.
    Trim { pad_bytes: u64 },
    /// A call of `mallopt`.
    Tune { parameter: i32, value: i32 },
    /// The thread is ending. Its last destructors may still free some blocks.
    ThreadEnd,
    /// The first request for this alignment. Events only say that they had one, with
    /// [`Flags::ALIGNED`](crate::Flags::ALIGNED).
    Alignment { bytes: u64 },
    /// How many processors the process may run on. Allocators limit their arenas by that.
    Processors { count: u32 },
}
