//! Keeps the fuzz targets working without libFuzzer.

use std::fs;
use std::path::{Path, PathBuf};

use poolscope_fuzz::COMMANDS;

fn files(folder: &str) -> Vec<PathBuf> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).read_dir();
    let mut paths: Vec<_> = entries.into_iter().flatten().map(|e| e.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Gives `target` its seeds with a few bytes changed, or random bytes if it has none.
fn try_inputs(name: &str, target: fn(&[u8])) {
    let rounds = std::env::var("POOLSCOPE_TEST_FUZZ_ROUNDS").map_or(30, |n| n.parse().unwrap());
    let seeds: Vec<_> = files(&format!("seeds/{name}")).iter().flat_map(fs::read).collect();
    let mut state = rounds as u64;
    let mut random = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize
    };
    let mut failed = Vec::new();
    for round in 0..rounds {
        let mut input = match seeds.len() {
            0 => (0..random() % 1500).map(|_| random() as u8).collect(),
            count => seeds[round % count].clone(),
        };
        for _ in 0..round.checked_div(seeds.len()).map_or(0, |turn| turn % 4) {
            let (at, from) = (random() % input.len(), random() % input.len());
            input[at] = [input[from], input[from], b'9', 0xff, random() as u8][random() % 5];
        }
        if std::panic::catch_unwind(|| target(&input)).is_err() {
            failed.push(round);
        }
    }
    assert!(failed.is_empty(), "these rounds failed: {failed:?}");
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            try_inputs(stringify!($name), poolscope_fuzz::$name);
        }
    )*};
}

targets!(trace, analyses, spool, pickle, json, text, arguments);

#[test]
fn the_seeds_and_the_commands_are_sound() {
    for seed in ["pickle", "json", "text"].iter().flat_map(|name| files(&format!("seeds/{name}"))) {
        let error = poolscope::Reader::open(&seed).err();
        assert!(error.is_none() || seed.ends_with("summary.json"), "{error:?}");
    }
    let empty = tempfile::tempdir().unwrap();
    for command in COMMANDS {
        let outcome = poolscope_tests::poolscope(&empty, command.split(' ').chain(["input"]));
        outcome.remarks("cannot read input");
    }
}
