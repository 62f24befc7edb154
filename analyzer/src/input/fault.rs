//! Why an input could not be translated, and what to try instead.

use std::io;
use std::path::Path;

use crate::Error;

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    #[error("{0}")]
    Read(io::Error),
    #[error("its temporary translation cannot be written: {0}")]
    Temporary(io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is not in a format that poolscope reads")]
    Unrecognised,
    #[error(
        "it is not in a format that poolscope reads: it is binary, or text in UTF-32, or in UTF-16 \
         without a byte-order mark"
    )]
    NotText,
    /// A file that people mistake for one of our inputs.
    #[error("it is {what}")]
    OtherFormat { what: &'static str, help: &'static str },
    #[error("its {format} data is damaged or cut short ({cause})")]
    Compression { format: &'static str, cause: String },
    #[error("it expands to over {limit}, which is the limit for compressed input")]
    Expansion { limit: String },
    #[error("the {format} is cut short: it ends at byte {offset}")]
    Truncated { format: &'static str, offset: u64 },
    #[error("the {format} is damaged at byte {offset}: {cause}")]
    Corrupt { format: &'static str, offset: u64, cause: String },
    #[error("{what} is over the limit of {limit}")]
    OverLimit { what: String, limit: String },
    #[error("the pickle names the Python global {name}, and poolscope never imports or runs code")]
    NamesGlobal { name: String },
    #[error("it is a pickle, but not a PyTorch memory snapshot: {cause}")]
    NotASnapshot { cause: String },
    #[error("this profiler trace has no memory events")]
    NoMemoryEvents,
    #[error("line {line}: {cause}")]
    Line { line: u64, cause: String, help: String },
    /// Well-formed input that does not hold what was asked for.
    #[error("{cause}")]
    Content { cause: String, help: String },
}

impl Fault {
    pub(super) fn over_limit(what: impl Into<String>, limit: impl ToString) -> Fault {
        Fault::OverLimit { what: what.into(), limit: limit.to_string() }
    }

    fn help(&self) -> &str {
        match self {
            Fault::Read(_) => "check the path and its permissions",
            Fault::Temporary(_) => "set TMPDIR to a writable directory that has room",
            Fault::Empty => "check that the program that wrote it finished",
            Fault::Unrecognised => {
                "give a poolscope trace, a PyTorch memory snapshot, a profiler trace, an event \
                 table, a monitor's log, a table of sizes, or a log whose lines have a size of memory"
            }
            Fault::NotText => "if it is text, save it as UTF-8",
            Fault::Expansion { .. } => "if you trust the file, decompress it first",
            Fault::Compression { .. } | Fault::Truncated { .. } | Fault::Corrupt { .. } => {
                "copy the file again, in binary mode, and check that its writer finished"
            }
            Fault::OverLimit { .. } => "no real recording comes near this: check the file's origin",
            Fault::NamesGlobal { .. } | Fault::NotASnapshot { .. } => SNAPSHOT_HELP,
            Fault::NoMemoryEvents => {
                "profile again with profile_memory=True, an option of both torch.profiler.profile \
                 and paddle.profiler.Profiler"
            }
            Fault::OtherFormat { help, .. } => help,
            Fault::Line { help, .. } | Fault::Content { help, .. } => help,
        }
    }

    pub(super) fn about(self, path: &Path) -> Error {
        match self {
            Fault::Read(cause) => Error::read(path, cause),
            fault => Error::Import {
                path: path.to_owned(),
                help: fault.help().to_owned(),
                cause: Box::new(fault),
            },
        }
    }
}

pub(super) const SNAPSHOT_HELP: &str = "a model checkpoint is the usual mistake: a memory snapshot \
    holds only plain data, and is written by torch.cuda.memory._dump_snapshot()";

/// A fault can travel through a reader inside an [`io::Error`], and comes out as it went in.
impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        error.downcast().unwrap_or_else(Fault::Read)
    }
}

/// A piece of the input, short and without control characters, for a message.
pub(super) fn quoted(text: &str) -> String {
    const SHOWN: usize = 60;
    let mut shown = String::new();
    for character in text.chars().take(SHOWN) {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    format!("`{shown}{}`", if text.chars().nth(SHOWN).is_some() { "…" } else { "" })
}
