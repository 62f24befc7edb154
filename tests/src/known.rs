//! Files with known answers. The project's own are in `tests/data`, and were made by PyTorch's real
//! allocator. The public ones are an extra, where `POOLSCOPE_TEST_DATA` names their folder.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::repository;

pub struct Known {
    pub path: String,
    /// Its entry in `expected.json`.
    pub answers: Value,
}

pub fn own_data() -> PathBuf {
    repository().join("tests/data")
}

/// The path of one of the project's own snapshots, such as `train`.
pub fn own_snapshot(name: &str) -> String {
    own_data().join(format!("snapshots/{name}.pickle.gz")).display().to_string()
}

/// The project's own folder, and the public one if it is here.
pub fn folders() -> impl Iterator<Item = PathBuf> {
    [own_data()].into_iter().chain(std::env::var_os("POOLSCOPE_TEST_DATA").map(PathBuf::from))
}

/// The files whose names contain `part`. There is at least one.
pub fn known(part: &str) -> Vec<Known> {
    let listed = |folder: &Path| {
        let text = std::fs::read(folder.join("expected.json")).unwrap();
        let files: Map<String, Value> = serde_json::from_slice(&text).unwrap();
        let files = files.into_iter().filter(|(name, _)| name.contains(part));
        let path = |name| folder.join(name).display().to_string();
        files.map(|(name, answers)| Known { path: path(name), answers }).collect::<Vec<_>>()
    };
    let files: Vec<Known> = folders().flat_map(|folder| listed(&folder)).collect();
    assert!(!files.is_empty(), "no file has {part:?} in its name");
    files
}
