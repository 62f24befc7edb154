//! What a recording should have held and does not.

use serde::{Deserialize, Serialize};

/// Readers add up those that differ only in `count` and `bytes`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unseen {
    pub cause: Cause,
    /// What it is about, such as a program or a library.
    pub subject: String,
    /// More about the cause, such as the system's error. It may be empty.
    pub reason: String,
    /// How many processes, frees or allocations.
    pub count: u64,
    /// The sizes of those frees or allocations, summed.
    pub bytes: u64,
}

/// The order of the variants is the format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// A program has no loader to preload anything.
    StaticProgram,
    /// A program is setuid or setgid, or has capabilities.
    PrivilegedProgram,
    /// A program runs on musl, on too old a glibc, or on another kind of processor.
    OtherLibc,
    /// A program was started without the recording's variables, and they were not put back.
    ClearedEnvironment,
    /// A program did not load the preload library, for a reason that is not known.
    NotPreloaded,
    /// A process could not get its trace.
    NoTrace,
    /// A seccomp filter stopped or prevented a process's recording.
    Sandbox,
    /// The program has a malloc that the hooks do not see.
    OwnMalloc,
    /// Blocks were freed that were not seen to be allocated.
    UnmatchedFrees,
    /// Addresses were allocated again with no free between.
    MissingFrees,
    /// A table of the recorder's was full, so events or processes went unrecorded.
    Cap,
    /// The table of stacks was full, so allocations lack theirs.
    StackLimit,
    /// The process's resident pages could not be read.
    NoCensus,
    /// The process died together with its sealer, so nobody saw how.
    Ending,
    /// `attach` could not load the recorder into a process. The reason's first line says why, and
    /// its second what would permit it.
    NotEntered,
    /// The process that `attach` recorded had children. The reason names the first of them.
    Children,
    /// By the kernel's count, a descendant of the command reached an RSS of `bytes`, and no trace has that.
    HigherPeak,
}

impl Unseen {
    pub fn new(cause: Cause, subject: impl Into<String>) -> Unseen {
        Unseen { cause, subject: subject.into(), reason: String::new(), count: 1, bytes: 0 }
    }

    #[must_use]
    pub fn because(self, reason: impl Into<String>) -> Unseen {
        Unseen { reason: reason.into(), ..self }
    }

    #[must_use]
    pub fn counting(self, count: u64, bytes: u64) -> Unseen {
        Unseen { count, bytes, ..self }
    }

    /// Adds this to a list in which no two differ only in their amounts.
    pub fn add_to(self, list: &mut Vec<Unseen>) {
        fn key(unseen: &Unseen) -> (Cause, &str, &str) {
            (unseen.cause, &unseen.subject, &unseen.reason)
        }
        match list.binary_search_by(|other| key(other).cmp(&key(&self))) {
            Ok(at) => {
                list[at].count = list[at].count.saturating_add(self.count);
                list[at].bytes = list[at].bytes.saturating_add(self.bytes);
            }
            Err(at) => list.insert(at, self),
        }
    }
}

/// The small, finished processes whose traces were folded into this one. Its pools hold their counts,
/// their highest peaks, and as the final total the most that any of them left allocated.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Folded {
    pub processes: u64,
    /// Those that did not end with exit code 0.
    pub failed: u64,
    /// The names of the first programs, each with its number of processes.
    pub programs: Vec<(String, u64)>,
}
