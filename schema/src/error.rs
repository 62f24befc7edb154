//! The ways in which bytes fail to be a trace.

/// Why some bytes could not be decoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it does not start like a poolscope trace")]
    NotATrace,
    #[error("it uses format {found}, but this build reads formats 1 to {supported}")]
    UnsupportedFormat { found: u32, supported: u32 },
    #[error("it ends in the middle of {what}")]
    Truncated { what: &'static str },
    #[error("its checksum is {computed:08x}, but {stored:08x} was stored")]
    ChecksumMismatch { stored: u32, computed: u32 },
    #[error("{what} takes {bytes} bytes, over the limit of {limit}")]
    TooLarge { what: &'static str, bytes: u64, limit: u64 },
    #[error("{what} is malformed")]
    Malformed { what: &'static str },
}
