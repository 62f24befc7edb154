//! A value that changes with each timer tick (1 to 10 ms), for next to nothing.
//!
//! It is the coarse clock. Asking libc for that takes some 40 instructions, all of which only fetch
//! two words from a page that the kernel shares with the process. So a busy process looks for the two
//! words by their value, and from then on reads them itself.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::clock::clock_ns;
use super::errno::preserving_errno;
use super::paths::start_of_mapping;
use super::published::Published;
use super::sandbox::may_call_kernel;

/// Seconds and nanoseconds.
pub type TickWords = [AtomicU64; 2];
const PAGE_WORDS: usize = 512;
/// The search is made at this tick, so that a short process is spared it.
const SEARCH_AT_TICK: u64 = 8;

/// The address of the kernel's page, or 0.
static SHARED_PAGE: AtomicUsize = AtomicUsize::new(0);

pub struct Ticker {
    words: Published<TickWords>,
    ticks: AtomicU64,
}

impl Ticker {
    /// The first call reads `/proc`, which a filter may forbid once the program is under way.
    pub fn new() -> Ticker {
        if cfg!(target_arch = "x86_64") && may_call_kernel() && SHARED_PAGE.load(Relaxed) == 0 {
            let start = preserving_errno(|| start_of_mapping(b" [vvar]"));
            SHARED_PAGE.store(start.unwrap_or(0), Relaxed);
        }
        Ticker { words: Published::empty(), ticks: AtomicU64::new(0) }
    }

    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.words.get().map_or_else(ask_libc, read_tick)
    }

    /// What to give [`read_tick`], once the words have been found.
    pub fn words(&self) -> Option<&'static TickWords> {
        self.words.get()
    }

    /// Call this when the value has changed.
    pub fn count_tick(&self) {
        if self.ticks.fetch_add(1, Relaxed) + 1 == SEARCH_AT_TICK {
            self.words.set(preserving_errno(search));
        }
    }

    /// Call this now and then. It gives the words up if they no longer tell the time, as after a
    /// move to another time namespace.
    pub fn verify(&self) {
        if self.words.get().is_some_and(|words| !(0..3).any(|_| read_tick(words) == ask_libc())) {
            self.words.set(None);
        }
    }
}

#[inline(never)]
fn ask_libc() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC_COARSE)
}

/// A tick between the two loads gives a value that is neither's, which only counts as one more tick.
#[inline(always)]
pub fn read_tick([seconds, nanoseconds]: &TickWords) -> u64 {
    seconds.load(Relaxed).wrapping_mul(1_000_000_000).wrapping_add(nanoseconds.load(Relaxed))
}

fn search() -> Option<&'static TickWords> {
    let start = Some(SHARED_PAGE.load(Relaxed)).filter(|&start| start != 0)?;
    // SAFETY: on x86-64 the first page of this mapping is readable for as long as the process lives,
    // since the kernel's own code for the clocks reads it in user space.
    let page = unsafe { &*std::ptr::with_exposed_provenance::<[AtomicU64; PAGE_WORDS]>(start) };
    (0..3).find_map(|_| {
        let now = ask_libc();
        let is_now = |words: &&TickWords| {
            words.each_ref().map(|word| word.load(Relaxed))
                == [now / 1_000_000_000, now % 1_000_000_000]
        };
        page.windows(2).filter_map(<[_]>::first_chunk).find(is_now)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_words_follow_the_coarse_clock_or_are_given_up() {
        let ticker = Ticker::new();
        (0..SEARCH_AT_TICK).for_each(|_| ticker.count_tick());
        if ticker.words.get().is_none() {
            eprintln!("SKIPPED: this kernel does not show the words of its coarse clock");
        }
        let follows = || (0..100).any(|_| ticker.now() == ask_libc());
        for _ in 0..3 {
            std::thread::sleep(std::time::Duration::from_millis(11));
            assert!(follows());
        }
        static STOPPED: TickWords = [const { AtomicU64::new(1) }; _];
        ticker.words.set(Some(&STOPPED));
        assert!(!follows());
        ticker.verify();
        assert!(follows());
    }
}
