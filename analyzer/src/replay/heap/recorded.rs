//! The allocator and the settings that a recording ran under.
//!
//! A trace may come from anyone. So the allocator is one of those installed here, chosen by its
//! kind, and only plain values of known settings are passed on: some others name files to write.

use poolscope_schema::fact::{Allocator, HeapUse};
use poolscope_schema::{Fact, PoolId};

use super::conf::{Conf, GLIBC_VARIABLES, check_number, check_tunable};
use super::library::Family;
use super::room;
use crate::trace::Trace;

const JEMALLOC_OPTIONS: [&str; 15] = [
    "background_thread",
    "cache_oblivious",
    "dirty_decay_ms",
    "dss",
    "lg_extent_max_active_fit",
    "lg_tcache_max",
    "max_background_threads",
    "metadata_thp",
    "muzzy_decay_ms",
    "narenas",
    "oversize_threshold",
    "percpu_arena",
    "retain",
    "tcache",
    "tcache_max",
];
const OTHER_VARIABLES: [&str; 16] = [
    "MIMALLOC_ABANDONED_PAGE_PURGE",
    "MIMALLOC_ABANDONED_PAGE_RESET",
    "MIMALLOC_ALLOW_DECOMMIT",
    "MIMALLOC_ARENA_EAGER_COMMIT",
    "MIMALLOC_ARENA_PURGE_MULT",
    "MIMALLOC_DECOMMIT_DELAY",
    "MIMALLOC_EAGER_COMMIT",
    "MIMALLOC_EAGER_COMMIT_DELAY",
    "MIMALLOC_PAGE_RESET",
    "MIMALLOC_PURGE_DECOMMITS",
    "MIMALLOC_PURGE_DELAY",
    "MIMALLOC_RESET_DELAY",
    "TCMALLOC_AGGRESSIVE_DECOMMIT",
    "TCMALLOC_MAX_TOTAL_THREAD_CACHE_BYTES",
    "TCMALLOC_RELEASE_RATE",
    "TCMALLOC_TRANSFER_NUM_OBJ",
];

pub struct Recorded {
    pub conf: Conf,
    /// The allocator is not one that is known here, so glibc stands in for it.
    pub is_guess: bool,
    /// The names of the allocator's settings that are not passed on.
    pub left_out: Vec<String>,
    /// How many processors the run had, if that is not how many a replay has here.
    pub other_processors: Option<u32>,
}

fn is_plain(value: &str) -> bool {
    (1..=24).contains(&value.len())
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

impl Recorded {
    pub fn of(trace: &Trace, pool: PoolId) -> Recorded {
        let family = match trace.meta().description(pool).allocator {
            Allocator::Glibc => Some(Family::Glibc),
            Allocator::Jemalloc => Some(Family::Jemalloc),
            Allocator::Mimalloc => Some(Family::Mimalloc),
            Allocator::Tcmalloc => Some(Family::Tcmalloc),
            _ => None,
        };
        let conf = Conf::of(family.unwrap_or_default());
        let processors = trace.meta().facts.iter().find_map(|(_, fact)| match fact {
            Fact::HeapUse(HeapUse::Processors { count }) => Some(*count),
            _ => None,
        });
        let other_processors = processors.filter(|_| processors != room::processors());
        let mut recorded =
            Recorded { conf, is_guess: family.is_none(), left_out: Vec::new(), other_processors };
        for (name, value) in &trace.meta().process.environment {
            if Family::of_variable(name) == Some(recorded.conf.family) {
                recorded.take(name, value);
            }
        }
        recorded
    }

    /// What to start the player with, so that `conf` acts as on the recording's machine.
    pub fn staged(&self, conf: &Conf) -> Conf {
        self.other_processors.map_or_else(|| conf.clone(), |count| conf.as_on(count))
    }

    fn take(&mut self, name: &str, value: &str) {
        let items: Vec<(&str, &str, bool)> = match name {
            "GLIBC_TUNABLES" => (value.split(':').filter(|item| item.starts_with("glibc.malloc.")))
                .map(|item| {
                    // Huge pages of hugetlbfs would be taken from the machine, and counted in no RSS.
                    let takes_pool = item.contains("hugetlb") && !item.ends_with("=1");
                    (item, item, check_tunable(item).is_ok() && !takes_pool)
                })
                .collect(),
            "MALLOC_CONF" => (value
                .split(',')
                .filter_map(|item| Some((item, item.split_once(':')?))))
            .map(|(item, (key, own))| (key, item, JEMALLOC_OPTIONS.contains(&key) && is_plain(own)))
            .collect(),
            _ if GLIBC_VARIABLES.contains(&name) => {
                vec![(name, value, check_number(name, value).is_ok())]
            }
            // glibc ignores any other, as it does a misspelled one.
            _ if name.starts_with("MALLOC_") => Vec::new(),
            _ => vec![(name, value, OTHER_VARIABLES.contains(&name) && is_plain(value))],
        };
        for (label, item, is_safe) in items {
            if is_safe { self.conf.set(name, item) } else { self.left_out.push(label.to_owned()) }
        }
    }
}
