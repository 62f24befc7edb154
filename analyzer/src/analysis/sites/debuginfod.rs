//! Fetches debug files from the servers in `DEBUGINFOD_URLS`. Without that variable it does nothing.
//!
//! The files go into the cache that gdb and other debuginfod clients share. `curl` does the
//! transfer, so the user's proxies and certificates apply.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

pub(super) const URLS_VARIABLE: &str = "DEBUGINFOD_URLS";
/// A transfer ends after this many seconds without progress, unless `DEBUGINFOD_TIMEOUT` is set.
const PATIENCE_SECONDS: u32 = 30;
const MOST_BYTES: u64 = 8 << 30;
/// What `curl` ends with when the server answers with an error, such as 404.
const NOT_SERVED: i32 = 22;

/// The servers that did not answer, and the build ids that none has, each with the reason. A
/// command asks for neither twice.
static FAILURES: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

fn servers() -> Vec<String> {
    let urls = std::env::var(URLS_VARIABLE).unwrap_or_default();
    // The list can also hold options, such as `ima:enforcing`.
    let urls = urls.split_whitespace().filter(|url| url.contains("://"));
    urls.map(|url| url.trim_end_matches('/').to_owned()).collect()
}

pub(super) fn hex(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Why no server gave this build's debug file, if any was asked.
pub(super) fn failure(build_id: &[u8]) -> Option<String> {
    FAILURES.lock().unwrap_or_else(PoisonError::into_inner).get(&hex(build_id)).cloned()
}

/// The debug file of a build. `is_right` checks that a file is that.
pub(super) fn fetch(build_id: &[u8], is_right: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let (servers, id) = (servers(), hex(build_id));
    if servers.is_empty() || build_id.is_empty() || failure(build_id).is_some() {
        return None;
    }
    let failures = || FAILURES.lock().unwrap_or_else(PoisonError::into_inner);
    let path = cache().join(&id).join("debuginfo");
    if is_right(&path) {
        return Some(path);
    }
    let mut reasons = Vec::new();
    for server in servers {
        let known = failures().get(&server).cloned();
        match known.map_or_else(|| download(&server, &id, &path, &is_right), Err) {
            Ok(None) => return Some(path),
            Ok(Some(reason)) => reasons.push(reason.to_owned()),
            Err(reason) => {
                failures().insert(server, reason.clone());
                reasons.push(reason);
            }
        }
    }
    reasons.dedup();
    failures().insert(id, reasons.join(", and "));
    None
}

fn cache() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let usual = caches.unwrap_or_else(std::env::temp_dir).join("debuginfod_client");
    variable("DEBUGINFOD_CACHE_PATH").unwrap_or(usual)
}

/// Gives the reason if the server answers without the file, and fails if it cannot be asked.
fn download(
    server: &str,
    id: &str,
    path: &Path,
    is_right: impl Fn(&Path) -> bool,
) -> Result<Option<&'static str>, String> {
    let directory = path.parent().unwrap_or(path);
    let cache = directory.parent().unwrap_or(directory);
    let unwritable = |cause| format!("cannot write to {}: {cause}", cache.display());
    std::fs::create_dir_all(cache).map_err(unwritable)?;
    let draft = tempfile::NamedTempFile::new_in(cache).map_err(unwritable)?;
    let patience = std::env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.parse().ok());
    let patience = patience.unwrap_or(PATIENCE_SECONDS).to_string();
    let output = Command::new("curl")
        .args(["--silent", "--show-error", "--fail", "--location", "--globoff"])
        .args(["--connect-timeout", &patience, "--speed-time", &patience, "--speed-limit", "1000"])
        .args(["--max-filesize", &MOST_BYTES.to_string(), "--output"])
        .arg(draft.path())
        .args(["--url", &format!("{server}/buildid/{id}/debuginfo")])
        .stdin(Stdio::null())
        .output()
        .map_err(|cause| format!("fetching needs curl, which cannot be run: {cause}"))?;
    match output.status.code() {
        Some(0) if is_right(draft.path()) => {
            std::fs::create_dir_all(directory).map_err(unwritable)?;
            draft.persist(path).map_err(|error| unwritable(error.error))?;
            Ok(None)
        }
        Some(0) => Ok(Some("the server sent another file")),
        Some(NOT_SERVED) => Ok(Some("the server does not have it")),
        _ => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
    }
}
