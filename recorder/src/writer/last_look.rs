//! What a process does so that its peak RSS and its last census are known when it ends. The kernel
//! forgets both before any other process hears of the end.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use poolscope_schema::note::Ending;
use poolscope_schema::spool::{ExitCensus, word};

use super::session::Session;
use crate::spool::Counter;
use crate::sys::{self, Status};

/// A child that is younger and smaller than this does not wait for the sealer. A build may start
/// thousands.
const WORTH_A_WAIT_US: u64 = 50_000;
const WORTH_A_CENSUS_BYTES: u64 = 16 << 20;
/// Enough for a census of about 100 GiB. It is also all that a missing sealer costs.
const LONGEST_WAIT_US: u64 = 500_000;

/// Call this before the process image ends, and with `None` if it goes on after all.
///
/// The sealer reads the peak where it can, because the process may be under a seccomp filter that no
/// hook saw, and which would kill it for opening a file. So if the sealer has stalled, the peak stays
/// unknown.
pub fn take(session: &Session, ending: Option<Ending>) {
    let (words, now_us) = (session.spool.words(), session.now_us());
    let peak = &words[word::FINAL_PEAK_BYTES];
    words[word::FINAL_PEAK_TIME_US].store(now_us, Relaxed);
    peak.store(0, Release);
    let has_sealer = !sys::is_marked_dead(&words[word::ATTACHER]);
    let Some(ending) = ending.filter(|_| has_sealer) else { return };

    let may_wait = ending != Ending::Replaced;
    if may_wait && words[word::DROPPING].load(Relaxed) != 0 {
        return;
    }
    let is_command = session.spool_dir.get(Counter::CommandPid) == u64::from(session.pid);
    let is_notable = is_command || ending == Ending::Stopped || now_us >= WORTH_A_WAIT_US;
    if may_wait && (is_notable || !sys::may_call_kernel()) {
        await_sealer(session);
    }
    let is_unanswered = words[word::EXIT_CENSUS].load(Acquire) == ExitCensus::Asked as u64;
    if peak.load(Acquire) == 0
        && !is_unanswered
        && sys::may_call_kernel()
        && let Some(status) = Status::read("/proc/self/status")
    {
        peak.store(status.peak_rss_bytes, Release);
        if may_wait && status.peak_rss_bytes >= WORTH_A_CENSUS_BYTES {
            await_sealer(session);
        }
    }
}

/// Asks for the last census, unless that was done before, and waits for it.
pub fn await_sealer(session: &Session) {
    let (request, asked) = (&session.spool.words()[word::EXIT_CENSUS], ExitCensus::Asked as u64);
    if request.compare_exchange(0, asked, Release, Relaxed).is_err() {
        return;
    }
    session.spool_dir.ring_doorbell();
    let deadline_us = sys::monotonic_us() + LONGEST_WAIT_US;
    while request.load(Acquire) == asked
        && let Some(left_us) = deadline_us.checked_sub(sys::monotonic_us())
    {
        sys::futex_wait(request, asked, Duration::from_micros(left_us));
    }
}
