//! The error for which a program asked to exit.

use serde::{Deserialize, Serialize};

/// Python's `sys.exit` only raises an exception, which the program may catch. So this counts as the
/// program's error only if the process then does end with `code`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitError {
    pub code: u8,
    pub type_name: String,
    pub message: String,
    /// As for [`Body::Error`](crate::Body::Error).
    pub span: Option<u64>,
}
