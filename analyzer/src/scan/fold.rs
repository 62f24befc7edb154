//! Parallel work over pieces, with results in sequence order and memory that does not grow with
//! the trace or the machine.

use std::sync::mpsc;

use poolscope_schema::chunk::{ChunkDecoder, Curve};
use rayon::prelude::*;

use super::Progress;
use crate::trace::Piece;

/// Each worker holds some megabytes, so their number is bounded on machines of many cores.
const MAX_WORKERS: usize = 16;

/// One worker's buffers.
#[derive(Default)]
pub struct Scratch {
    pub decoder: ChunkDecoder,
    pub curve: Curve,
}

/// Folds consecutive runs of `pieces` in parallel, and merges each run's value with the later
/// ones'. `merge` must be associative.
pub fn fold_pieces<T: Send>(
    pieces: &[Piece],
    progress: &Progress,
    empty: impl Fn() -> T + Sync,
    add: impl Fn(&mut T, &Piece, &mut Scratch) + Sync,
    merge: impl Fn(&mut T, T) + Sync,
) -> T {
    progress.expect(pieces.len() as u64);
    let runs = (8 * rayon::current_num_threads()).min(MAX_WORKERS);
    let fold = |run: &[Piece]| {
        let (mut value, mut scratch) = (empty(), Scratch::default());
        for piece in run {
            add(&mut value, piece, &mut scratch);
            progress.advance(1);
        }
        value
    };
    // Left alone, rayon joins several runs into one task, which an idle core cannot share.
    let values = pieces.par_chunks(pieces.len().div_ceil(runs).max(1)).with_max_len(1).map(fold);
    let merged = values.reduce_with(|mut earlier, later| {
        merge(&mut earlier, later);
        earlier
    });
    merged.unwrap_or_else(empty)
}

/// Has workers `fill` a buffer for each item, and passes the buffers to `take` in the items' order.
/// Each worker has two buffers, which come back to it as `take` left them. Stops at the first error.
pub fn map_in_order<I: Sync, B: Default + Send, E>(
    items: &[I],
    most_workers: usize,
    fill: impl Fn(&I, &mut Scratch, &mut B) + Sync,
    mut take: impl FnMut(&mut B) -> Result<(), E>,
) -> Result<(), E> {
    let workers = rayon::current_num_threads().min(most_workers).min(items.len()).max(1);
    // These workers wait for the consumer, which tasks of the shared pool must not do.
    std::thread::scope(|scope| {
        let start = |worker: usize| {
            let (send_full, full) = mpsc::channel();
            let (send_used, used) = mpsc::channel();
            let fill = &fill;
            scope.spawn(move || {
                let mut scratch = Scratch::default();
                let buffers = [B::default(), B::default()].into_iter().chain(used);
                for (item, mut buffer) in items.iter().skip(worker).step_by(workers).zip(buffers) {
                    fill(item, &mut scratch, &mut buffer);
                    if send_full.send(buffer).is_err() {
                        break;
                    }
                }
            });
            (full, send_used)
        };
        let lanes: Vec<_> = (0..workers).map(start).collect();
        for (full, send_used) in lanes.iter().cycle().take(items.len()) {
            // A worker hangs up early only by panicking, which the scope passes on.
            let Ok(mut buffer) = full.recv() else { break };
            take(&mut buffer)?;
            // A worker that has done its last item is gone.
            let _ = send_used.send(buffer);
        }
        Ok(())
    })
}
