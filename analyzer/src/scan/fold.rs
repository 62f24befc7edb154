//! Parallel work over pieces, with results in sequence order and memory that does not grow with
//! the trace or the machine.

use std::ops::ControlFlow;
use std::sync::Mutex;
use std::sync::mpsc::{self, TryRecvError};

use poolscope_schema::chunk::{ChunkDecoder, Curve};
use rayon::prelude::*;

use super::Progress;
use crate::trace::Piece;

/// Each worker holds some megabytes, so their number is bounded on machines of many cores.
const MAX_WORKERS: usize = 16;
/// A worker looks for its turn this often before it sleeps. Waking takes longer than most turns.
const POLLS: usize = 2000;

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
    let fold = |(number, run): (usize, &[Piece])| {
        let (mut value, mut scratch) = (empty(), Scratch::default());
        for piece in run {
            add(&mut value, piece, &mut scratch);
            progress.advance(1);
        }
        (number, value)
    };
    // The bridge hands out one run at a time. A slice's iterator would give a core several.
    let runs = shrinking_runs(pieces, rayon::current_num_threads()).enumerate();
    let mut values: Vec<(usize, T)> = runs.par_bridge().map(fold).collect();
    values.sort_unstable_by_key(|value| value.0);
    let merged = values.into_par_iter().map(|value| value.1).reduce_with(|mut earlier, later| {
        merge(&mut earlier, later);
        earlier
    });
    merged.unwrap_or_else(empty)
}

/// Cuts `items` into runs that grow shorter, so that the cores finish at nearly the same time.
fn shrinking_runs<I>(mut items: &[I], cores: usize) -> impl Iterator<Item = &[I]> {
    (1..=MAX_WORKERS.min(8 * cores)).rev().map_while(move |runs_left| {
        let length = items.len().div_ceil(runs_left.min(2 * cores));
        items.split_off(..length).filter(|run| !run.is_empty())
    })
}

/// Has up to `most_workers` call `work`, each with the next item that nobody has and with
/// buffers of its own. They work side by side except in their [`Turn`] at `shared`, which comes in the
/// items' order.
///
/// Unlike [`map_in_order`], this leaves an item's data with one core, and needs no further thread.
/// `work` must not use rayon, which could start a later item inside an earlier one.
pub fn take_turns<I, B: Default, S: Send>(
    items: impl ExactSizeIterator<Item = I> + Send,
    most_workers: usize,
    shared: S,
    work: impl Fn(I, &mut B, Turn<S>) -> ControlFlow<()> + Sync,
) {
    let workers = rayon::current_num_threads().min(most_workers).min(items.len());
    let (start, mut last) = mpsc::channel();
    let _ = start.send(shared);
    let queue = Mutex::new(items.map(move |item| {
        let (to, next) = mpsc::channel();
        (item, Turn { from: std::mem::replace(&mut last, next), to })
    }));
    (0..workers).into_par_iter().for_each(|_| {
        let mut buffers = B::default();
        let mut turns = std::iter::from_fn(|| queue.lock().ok()?.next());
        let _ = turns.try_for_each(|(item, turn)| work(item, &mut buffers, turn));
    });
}

/// One item's turn at what all share. If it is not passed on, as in a panic, no later one comes.
pub struct Turn<S> {
    from: mpsc::Receiver<S>,
    to: mpsc::Sender<S>,
}

impl<S> Turn<S> {
    /// Waits for the turn, and passes it on unless `act` breaks. Breaks if the turn never comes.
    pub fn take<T>(self, act: impl FnOnce(&mut S) -> ControlFlow<(), T>) -> ControlFlow<(), T> {
        let poll = |_| match self.from.try_recv() {
            Err(TryRecvError::Empty) => {
                std::thread::yield_now();
                None
            }
            answer => Some(answer.ok()),
        };
        let shared = (0..POLLS).find_map(poll).unwrap_or_else(|| self.from.recv().ok());
        let Some(mut shared) = shared else { return ControlFlow::Break(()) };
        let value = act(&mut shared)?;
        let _ = self.to.send(shared);
        ControlFlow::Continue(value)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_hold_every_item_once_and_are_few() {
        let items: Vec<usize> = (0..300).collect();
        for (length, cores) in (0..300).flat_map(|n| [1, 2, 5, 64].map(|cores| (n, cores))) {
            let runs: Vec<_> = shrinking_runs(&items[..length], cores).collect();
            assert_eq!(runs.concat(), items[..length]);
            assert!(runs.len() <= MAX_WORKERS && runs.is_sorted_by(|a, b| a.len() >= b.len()));
        }
    }

    /// The items that had their turn, on a pool of 5 threads, if `last` breaks or panics in its own.
    fn turns_until(last: usize, panics: bool) -> Vec<usize> {
        let (pool, mut seen) = (rayon::ThreadPoolBuilder::new().num_threads(5).build(), Vec::new());
        let all = || {
            take_turns(0..500, 4, &mut seen, |item, (), turn| {
                turn.take(|seen| {
                    seen.push(item);
                    assert!(item != last || !panics);
                    if item == last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                })
            });
        };
        let run = std::panic::AssertUnwindSafe(|| pool.unwrap().install(all));
        assert_eq!(std::panic::catch_unwind(run).is_err(), panics);
        seen
    }

    #[test]
    fn turns_come_in_order_until_one_breaks_or_panics() {
        assert_eq!(turns_until(500, false), Vec::from_iter(0..500));
        assert_eq!(turns_until(200, false), Vec::from_iter(0..=200));
        assert_eq!(turns_until(200, true), Vec::from_iter(0..=200));
    }
}
