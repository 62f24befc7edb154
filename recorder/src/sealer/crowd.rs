//! Keeps room for new processes, by folding the traces of finished ones into the trace of the others.
//!
//! Trivial traces go first, the oldest of them first. Any other goes only when the run is about to
//! have no place for a new process, and then the least interesting.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::budget::{Store, TraceId};
use super::others::Digest;
use crate::options::Options;
use crate::spool::{Counter, SpoolDir};

/// Trivial traces are folded once a run has this many traces, or half of what its budget allows.
const CROWD: u64 = 2048;
/// A trivial process's pools and RSS rise by less than this, and its trace is small.
const TRIVIAL_RISE_BYTES: u64 = 8 << 20;
const TRIVIAL_TRACE_BYTES: u64 = 64 << 10;
/// Reading a trace holds up the sealer, so a round reads no more than this.
const ROUND_BYTES: u64 = 4 << 20;

/// Whether a trace is notable, then its class of size (0 if it is trivial), then its turn.
type Rank = (bool, u32, u64);

#[derive(Default)]
pub struct Crowd {
    ranked: BTreeMap<Rank, (TraceId, PathBuf)>,
    turns: u64,
}

impl Crowd {
    pub fn tend(&mut self, spool_dir: &SpoolDir, store: &mut Store, options: &Options) {
        let (traces, most) = (spool_dir.get(Counter::Traces), spool_dir.most_traces());
        let crowd = CROWD.min(most / 2);
        // A trace that is being rewritten would come back.
        if traces <= crowd || !store.is_idle() {
            return;
        }
        self.rank_finished(store);
        let is_full = traces >= most - most / 8;
        let may_go = |rank: &&Rank| is_full || matches!(rank, (false, 0, _));
        let wanted = if is_full { most / 16 + 1 } else { traces - crowd + crowd / 8 };
        let going: Vec<Rank> =
            self.ranked.keys().take_while(may_go).take(wanted.min(512) as usize).copied().collect();
        let (mut all, mut folded) = (Digest::default(), Vec::new());
        for (id, path) in going.iter().filter_map(|rank| self.ranked.remove(rank)) {
            if let Ok(digest) = Digest::read(&path) {
                all.add(digest);
                folded.push(id);
                spool_dir.add(Counter::Steps, 1);
            }
        }
        // The counts are safe before their traces go.
        if !folded.is_empty() && all.add_to_file(options).is_ok() {
            folded.into_iter().for_each(|id| store.remove(id));
        }
    }

    fn rank_finished(&mut self, store: &mut Store) {
        let mut read_bytes = 0;
        while read_bytes < ROUND_BYTES
            && let Some((id, path, bytes)) = store.next_finished()
        {
            read_bytes += bytes;
            if let Some(digest) = Digest::read(&path).ok().filter(|digest| !digest.is_of_many) {
                let is_trivial =
                    digest.rise_bytes < TRIVIAL_RISE_BYTES && bytes < TRIVIAL_TRACE_BYTES;
                let class = if is_trivial { 0 } else { digest.rise_bytes.max(2).ilog2() };
                self.turns += 1;
                self.ranked.insert((digest.is_notable, class, self.turns), (id, path));
            }
        }
    }
}
