//! Runs the players, as many at once as the memory allows.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use super::child::{self, Fault, Played};
use super::conf::Conf;
use super::room;
use super::script::Script;
use crate::analysis::process::heap::HeapSurvey;
use crate::scan::Progress;
use crate::units::{MIB, size};
use crate::{Error, Result};

/// What the player and an allocator need before the first block.
const START_BYTES: u64 = 16 * MIB;

/// In a progress bar, all the players together count as this many passes over the events.
pub const PROGRESS_WEIGHT: u64 = 8;

/// A report replays several heaps, which must not all count on the same free memory.
static TURN: Mutex<()> = Mutex::new(());

/// The memory that the replays may take. It is an error if a heap of `heap_bytes` does not fit in that.
pub fn room_bytes(heap_bytes: u64, most_memory_bytes: Option<u64>) -> Result<u64> {
    let need_bytes = heap_bytes.saturating_add(START_BYTES);
    match most_memory_bytes.or_else(room::spare_bytes) {
        Some(room_bytes) if need_bytes <= room_bytes => Ok(room_bytes),
        Some(room_bytes) => Err(Error::usage(
            format!(
                "a replay needs as much memory as the heap had, about {}, and may take only {} here",
                size(need_bytes),
                size(room_bytes)
            ),
            "run `poolscope replay` on a machine with more free memory, or with a higher `--max-memory`",
        )),
        None => Err(Error::usage(
            "cannot tell how much memory is free for a replay",
            "run `poolscope replay` with `--max-memory SIZE`",
        )),
    }
}

/// Returns the memory that the replays had, and what came of each.
pub fn play_all(
    script: &Script,
    survey: &HeapSurvey,
    confs: &[Conf],
    most_memory_bytes: Option<u64>,
    progress: &Progress,
) -> Result<(u64, Vec<std::result::Result<Played, Fault>>)> {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let heap_bytes = survey.most_heap_bytes().max(script.counts.touched_bytes);
    let need_bytes = heap_bytes.saturating_add(u64::from(script.counts.slots) * 8);
    let room_bytes = room_bytes(need_bytes, most_memory_bytes)?;
    // Another allocator can need several times as much.
    let at_once = (room_bytes / need_bytes.saturating_add(START_BYTES) / 3)
        .clamp(1, rayon::current_num_threads().min(confs.len()).max(1) as u64);
    let advance = |events: u64| progress.advance(events * PROGRESS_WEIGHT / confs.len() as u64);
    let next = AtomicUsize::new(0);
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|&at| at < confs.len());
        let play = |index: usize| {
            (index, child::play(script, &confs[index], room_bytes / at_once, &advance))
        };
        indexes.map(play).collect::<Vec<_>>()
    };
    let mut played: Vec<_> =
        confs.iter().map(|_| Err(Fault::Failed("it was not run".to_owned()))).collect();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..at_once).map(|_| scope.spawn(work)).collect();
        for (index, result) in
            workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default())
        {
            played[index] = result;
        }
    });
    for (result, conf) in played.iter_mut().zip(confs) {
        if at_once > 1 && matches!(result, Err(Fault::OverCap)) {
            *result = child::play(script, conf, room_bytes, &|_| {});
        }
    }
    Ok((room_bytes, played))
}
