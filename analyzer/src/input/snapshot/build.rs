//! What a snapshot shows of the PyTorch that wrote it. It states neither version nor platform.

use super::entries::{Records, word};
use crate::input::pickle::{Heap, Value};

/// Every version that lists its settings has this one.
const USUAL_SETTING: &str = "pinned_num_register_threads";
/// The platform shows in any stack, so only this many frames are looked at.
const MOST_FRAMES: usize = 10_000;

/// As a trace's list of versions. Each key of a snapshot came with a certain version, so the
/// newest of them gives the oldest version that could have written it.
pub fn versions(
    settings: &[(String, String)],
    has_annotations: bool,
    records: &Records,
    heap: &Heap,
) -> Vec<(String, String)> {
    let has = |key: &str| settings.iter().any(|(own, _)| own == key);
    if !settings.is_empty() && !has(USUAL_SETTING) {
        // Another program wrote this file, and may have taken its stacks from elsewhere.
        return Vec::new();
    }
    let contexts = || records.contexts.iter();
    let signs = [
        ("2.13", has("max_round_threshold")),
        ("2.12", contexts().any(|own| own.pool_id != Value::NONE)),
        ("2.10", contexts().any(|own| own.user_metadata != Value::NONE)),
        ("2.9", has("graph_capture_record_stream_reuse")),
        ("2.5", has_annotations),
        ("2.3", has(USUAL_SETTING)),
    ];
    let version = signs.into_iter().find(|sign| sign.1).map(|sign| format!(">={}", sign.0));
    let frames = contexts().filter_map(|own| heap.list(own.frames)).flatten();
    let files = frames.filter_map(|&frame| heap.text(heap.dict(frame)?.get(word::FILENAME)));
    let system = files.take(MOST_FRAMES).any(is_windows_path).then(|| "Windows".to_owned());
    let named = [("pytorch", version), ("os", system)].into_iter();
    named.filter_map(|(name, version)| Some((name.to_owned(), version?))).collect()
}

/// True for a path such as `C:\train.py`.
pub fn is_windows_path(path: &str) -> bool {
    matches!(path.as_bytes(), [drive, b':', b'\\' | b'/', ..] if drive.is_ascii_alphabetic())
}
