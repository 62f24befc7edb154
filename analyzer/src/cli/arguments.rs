//! What several commands read from their arguments in the same way.

use std::path::Path;

/// The most rows that `--limit` allows, where 0 stands for all.
pub fn most_rows(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

/// The extension by which an output chooses its format, in lower case.
pub fn extension(output: &Path) -> Option<String> {
    output.extension().map(|name| name.to_string_lossy().to_lowercase())
}
