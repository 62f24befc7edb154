//! Why a request could not be served. Every error names its cause and, through [`Error::help`], a
//! next step.

use std::io;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) const CHANGED: &str = "the file shrank or was overwritten while it was being read";

/// Why a request could not be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system could not read a file.
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// Another program cut a trace short, or wrote over it, after it was opened.
    #[error("cannot read {}: {CHANGED}", path.display())]
    Changed { path: PathBuf },
    /// The system could not write a file.
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    /// A file that is not a trace of ours, or whose header cannot be used.
    #[error("cannot read {}: {cause}", path.display())]
    Format { path: PathBuf, cause: poolscope_schema::Error },
    /// A file of another tool that cannot be translated. `cause` is that importer's own error.
    #[error("cannot read {}: {cause}", path.display())]
    Import { path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync>, help: String },
    /// The trace does not hold what the request needs.
    #[error("{} has no {needed}", path.display())]
    Lacks { path: PathBuf, needed: String, help: String },
    /// The request itself is wrong.
    #[error("{message}")]
    Usage { message: String, help: String },
}

impl Error {
    pub(crate) fn read(path: &Path, cause: io::Error) -> Error {
        Error::Read { path: path.to_owned(), cause }
    }

    pub(crate) fn write(path: &Path, cause: io::Error) -> Error {
        Error::Write { path: path.to_owned(), cause }
    }

    pub(crate) fn lacks(path: &Path, needed: impl Into<String>, help: impl Into<String>) -> Error {
        Error::Lacks { path: path.to_owned(), needed: needed.into(), help: help.into() }
    }

    pub(crate) fn usage(message: impl Into<String>, help: impl Into<String>) -> Error {
        Error::Usage { message: message.into(), help: help.into() }
    }

    /// What to try next.
    pub fn help(&self) -> &str {
        use poolscope_schema::Error::{NotATrace, UnsupportedFormat};
        match self {
            Error::Read { .. } => "check the path and its permissions",
            Error::Changed { .. } => "run this again once nothing else is writing to it",
            Error::Write { .. } => "check that the directory exists, is writable and has room",
            Error::Format { cause: UnsupportedFormat { .. }, .. } => "upgrade poolscope",
            Error::Format { cause: NotATrace, .. } => {
                "make a trace with `poolscope record -- COMMAND`"
            }
            Error::Format { .. } => "nothing in it is intact: copy it again, or record again",
            Error::Import { help, .. } | Error::Lacks { help, .. } | Error::Usage { help, .. } => {
                help
            }
        }
    }
}
