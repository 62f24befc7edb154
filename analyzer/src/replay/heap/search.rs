//! The settings that are worth trying, the simplest first.

use serde::Serialize;

use super::conf::Conf;
use super::library::{Family, NotInstalled};

/// An allocator that the search would have tried.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Missing {
    pub library: &'static str,
    /// Its package in Debian and Ubuntu.
    pub package: &'static str,
    pub help: String,
}

struct Candidate {
    family: Family,
    variables: &'static [(&'static str, &'static str)],
    /// It can only matter with at least this many threads at once.
    threads: u32,
    is_quick: bool,
}

const fn candidate(
    family: Family,
    variables: &'static [(&'static str, &'static str)],
    threads: u32,
    is_quick: bool,
) -> Candidate {
    Candidate { family, variables, threads, is_quick }
}

/// Setting either threshold also stops glibc from raising both as it sees large blocks freed.
/// A freed block in a fast bin or in a thread's cache pins the heap as a live one does.
/// mimalloc renamed its delay in version 2.1, so only the name that it knows is kept.
const CANDIDATES: [Candidate; 16] = [
    candidate(Family::Glibc, &[], 1, true),
    candidate(Family::Glibc, &[("MALLOC_ARENA_MAX", "4")], 9, false),
    candidate(Family::Glibc, &[("MALLOC_ARENA_MAX", "2")], 3, false),
    candidate(Family::Glibc, &[("MALLOC_ARENA_MAX", "1")], 2, true),
    candidate(Family::Glibc, &[("MALLOC_TRIM_THRESHOLD_", "131072")], 1, true),
    candidate(Family::Glibc, &[("MALLOC_MMAP_THRESHOLD_", "32768")], 1, false),
    candidate(
        Family::Glibc,
        &[("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_THRESHOLD_", "131072")],
        2,
        false,
    ),
    candidate(
        Family::Glibc,
        &[("GLIBC_TUNABLES", "glibc.malloc.mxfast=0:glibc.malloc.tcache_count=0")],
        1,
        false,
    ),
    candidate(Family::Jemalloc, &[], 1, true),
    candidate(
        Family::Jemalloc,
        &[("MALLOC_CONF", "background_thread:true,dirty_decay_ms:1000")],
        1,
        false,
    ),
    candidate(Family::Jemalloc, &[("MALLOC_CONF", "narenas:1")], 2, false),
    candidate(Family::Jemalloc, &[("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0")], 1, true),
    candidate(Family::Tcmalloc, &[], 1, true),
    candidate(Family::Tcmalloc, &[("TCMALLOC_AGGRESSIVE_DECOMMIT", "true")], 1, false),
    candidate(Family::Mimalloc, &[], 1, true),
    candidate(
        Family::Mimalloc,
        &[("MIMALLOC_PURGE_DELAY", "0"), ("MIMALLOC_DECOMMIT_DELAY", "0")],
        1,
        false,
    ),
];

/// Those of the recorded allocator are changes to the recorded settings, and come first.
pub fn candidates(
    recorded: &Conf,
    threads: u32,
    duration_us: u64,
    is_quick: bool,
) -> (Vec<Conf>, Vec<Missing>) {
    let absent: Vec<NotInstalled> =
        Family::PRELOADED.iter().filter_map(|own| own.find().err()).collect();
    let base = |family| if family == recorded.family { recorded.clone() } else { Conf::of(family) };
    let mut confs = Vec::new();
    for own in &CANDIDATES {
        let is_wanted = own.threads <= threads && (own.is_quick || !is_quick);
        if is_wanted && absent.iter().all(|absent| absent.0 != own.family) {
            let mut conf =
                if own.variables.is_empty() { Conf::of(own.family) } else { base(own.family) };
            for (name, value) in own.variables {
                let mut changed = conf.clone();
                changed.set(name, value);
                if !changed.unknown_variables().contains(name) {
                    conf = changed;
                }
            }
            if conf != *recorded && !confs.contains(&conf) {
                confs.push(conf);
            }
        }
    }
    let every_us = if duration_us < 20_000_000 { 100_000 } else { 1_000_000 };
    confs.push(Conf { trim_every_us: Some(every_us), ..base(Family::Glibc) });
    confs.sort_by_key(|conf| conf.family != recorded.family);
    let missing = |own: NotInstalled| Missing {
        library: own.0.name(),
        package: own.0.packages().0,
        help: own.help(),
    };
    (confs, absent.into_iter().map(missing).collect())
}
