//! Which of the player's threads stands for each recorded one. Seat 0 is the main thread's.

use foldhash::HashMap;

use crate::replay::heap::protocol::MAX_SEATS;

/// For this long after its end, a thread's id is still that of its last destructors.
const LAST_CALLS_US: u64 = 1_000_000;

#[derive(Default)]
pub struct Seats {
    taken: HashMap<u32, u32>,
    vacant: Vec<u32>,
    ended_us: HashMap<u32, u64>,
    /// For each seat, the slot of a block that its thread has begun to resize.
    pub resizing: Vec<Option<u32>>,
    /// How many threads there have been.
    pub threads: u64,
    /// Some threads have had to share a seat.
    pub is_crowded: bool,
}

impl Seats {
    pub fn new(main_thread: Option<u32>) -> Seats {
        let taken = main_thread.map(|thread| (thread, 0)).into_iter().collect();
        Seats { taken, resizing: vec![None], threads: 1, ..Seats::default() }
    }

    /// The thread's seat, which it is given now if it has none.
    pub fn take(&mut self, thread: u32, time_us: u64) -> u32 {
        if let Some(&seat) = self.taken.get(&thread) {
            return seat;
        }
        let is_recent = |us: &u64| time_us.saturating_sub(*us) < LAST_CALLS_US;
        if self.ended_us.get(&thread).is_some_and(is_recent) {
            return 0;
        }
        let seat = match self.vacant.pop() {
            Some(seat) => seat,
            None if self.taken.is_empty() => 0,
            None if self.resizing.len() < MAX_SEATS as usize => {
                self.resizing.push(None);
                self.resizing.len() as u32 - 1
            }
            None => {
                self.is_crowded = true;
                thread % MAX_SEATS
            }
        };
        self.threads += u64::from(seat != 0);
        self.taken.insert(thread, seat);
        seat
    }

    /// Frees the seat of a thread that has ended. A seat that several threads may share stays taken.
    pub fn vacate(&mut self, thread: u32, time_us: u64) -> Option<u32> {
        let seat =
            self.taken.get(&thread).copied().filter(|&seat| seat != 0 && !self.is_crowded)?;
        self.taken.remove(&thread);
        self.ended_us.insert(thread, time_us);
        self.vacant.push(seat);
        Some(seat)
    }
}
