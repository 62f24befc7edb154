//! Shows an allocator the recording's time, so that its timers fire as they would have in the run
//! although the player never waits.
//!
//! The library's links to libc's clocks are pointed at the functions here. So are its waits, which
//! lets a background thread sleep until a time of the recording.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use libc::{clockid_t, pthread_cond_t, pthread_mutex_t, timespec, timeval};

use super::symbol;

/// The longest that the player waits for a background thread's work.
const PATIENCE: Duration = Duration::from_secs(5);
/// The deadlines of a thread that is at work, and of one that sleeps until it is signalled.
const AWAKE: u64 = 0;
const NEVER: u64 = u64::MAX;

/// What each clock showed at the recording's start, by its id. It is 0 for those that are not faked.
static ORIGINS_NS: [AtomicU64; 8] = [const { AtomicU64::new(0) }; _];
static ELAPSED_NS: AtomicU64 = AtomicU64::new(0);
static SLEEPERS: Mutex<[Sleeper; 256]> =
    Mutex::new([Sleeper { condition: 0, deadline_ns: 0, is_deaf: false }; _]);

/// The thread that waits on one condition variable.
#[derive(Clone, Copy)]
struct Sleeper {
    condition: usize,
    deadline_ns: u64,
    /// It once did not go back to sleep, and is no longer waited for.
    is_deaf: bool,
}

fn real_ns(clock: clockid_t) -> u64 {
    // SAFETY: zeroes are a valid time, and it is writable.
    let time = unsafe {
        let mut time: timespec = std::mem::zeroed();
        libc::clock_gettime(clock, &mut time);
        time
    };
    nanoseconds(&time)
}

fn nanoseconds(time: &timespec) -> u64 {
    (time.tv_sec as u64).saturating_mul(1_000_000_000).saturating_add(time.tv_nsec as u64)
}

pub fn thread_cpu_ns() -> u64 {
    real_ns(libc::CLOCK_THREAD_CPUTIME_ID)
}

fn shown_ns(clock: clockid_t) -> Option<u64> {
    let origin = ORIGINS_NS.get(usize::try_from(clock).ok()?)?.load(Relaxed);
    (origin != 0).then(|| origin.saturating_add(ELAPSED_NS.load(Relaxed)))
}

/// The time by the clock that deadlines are given in.
fn wall_ns() -> u64 {
    shown_ns(libc::CLOCK_REALTIME).unwrap_or(0)
}

/// Takes over the clocks of the library that holds `address`. False if it reads none through libc.
pub fn take_over(address: *mut c_void) -> bool {
    use libc::{CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID};
    for (clock, origin) in (0..).zip(&ORIGINS_NS) {
        if ![CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID].contains(&clock) {
            origin.store(real_ns(clock), Relaxed);
        }
    }
    let mut search = Search { address: address.addr(), links: 0 };
    // SAFETY: `visit` takes this pointer for a `Search`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.links > 0
}

struct Search {
    address: usize,
    /// How many links to `clock_gettime` were changed.
    links: usize,
}

/// The parent has had every link bound at the start, so each is a word with its function's address.
unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    let hooks: [(&CStr, *const ()); 5] = [
        (c"clock_gettime", clock_gettime as _),
        (c"gettimeofday", gettimeofday as _),
        (c"pthread_cond_wait", wait as _),
        (c"pthread_cond_timedwait", timed_wait as _),
        (c"pthread_cond_signal", signal as _),
    ];
    // SAFETY: the loader describes a loaded module, whose writable segments are mapped. A word that
    // holds a function's address gets that of a function of the same type.
    unsafe {
        let (info, search) = (&*info, &mut *search.cast::<Search>());
        let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
            let start = (info.dlpi_addr + header.p_vaddr) as usize;
            (start..start + header.p_filesz as usize, header.p_flags & libc::PF_W != 0)
        });
        if !loaded.clone().any(|(range, _)| range.contains(&search.address)) {
            return 0;
        }
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let real = hooks.map(|(name, _)| symbol(name).addr());
        const WORD: usize = size_of::<usize>();
        for (range, _) in loaded.filter(|(_, is_writable)| *is_writable) {
            for at in (range.start.next_multiple_of(WORD)..range.end / WORD * WORD).step_by(WORD) {
                let link = std::ptr::with_exposed_provenance_mut::<usize>(at);
                let target = link.read_volatile();
                let Some(index) = real.iter().position(|&own| own != 0 && own == target) else {
                    continue;
                };
                let access = libc::PROT_READ | libc::PROT_WRITE;
                if libc::mprotect(link.with_addr(at / page * page).cast(), page, access) == 0 {
                    link.write_volatile(hooks[index].1.addr());
                    search.links += usize::from(index == 0);
                }
            }
        }
    }
    1
}

/// Moves the clock, and lets each background thread whose time has come do its work.
pub fn set(time_us: u64) {
    ELAPSED_NS.store(time_us.saturating_mul(1000), Relaxed);
    let mut since = None;
    loop {
        let (mut all, now_ns, mut is_quiet) = (sleepers(), wall_ns(), true);
        let known = all.iter_mut().take_while(|own| own.condition != 0);
        for own in known.filter(|own| own.deadline_ns <= now_ns && !own.is_deaf) {
            own.is_deaf = since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
            is_quiet = false;
            // SAFETY: an allocator's condition variables last as long as the process.
            unsafe {
                libc::pthread_cond_broadcast(std::ptr::with_exposed_provenance_mut(own.condition))
            };
        }
        drop(all);
        if is_quiet {
            return;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}

fn sleepers() -> MutexGuard<'static, [Sleeper; 256]> {
    SLEEPERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn note(condition: *mut pthread_cond_t, deadline_ns: u64) {
    let (mut all, condition) = (sleepers(), condition.expose_provenance());
    if let Some(own) = all.iter_mut().find(|own| [0, condition].contains(&own.condition)) {
        (own.condition, own.deadline_ns) = (condition, deadline_ns);
    }
}

// Each of these has the contract of its namesake in libc, which its `unsafe` block relies on.

unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    // SAFETY: see above.
    unsafe {
        let Some(ns) = shown_ns(clock) else { return libc::clock_gettime(clock, time) };
        ((*time).tv_sec, (*time).tv_nsec) = ((ns / 1_000_000_000) as _, (ns % 1_000_000_000) as _);
    }
    0
}

unsafe extern "C" fn gettimeofday(time: *mut timeval, _zone: *mut c_void) -> c_int {
    let us = wall_ns() / 1000;
    // SAFETY: see above.
    if let Some(time) = unsafe { time.as_mut() } {
        (time.tv_sec, time.tv_usec) = ((us / 1_000_000) as _, (us % 1_000_000) as _);
    }
    0
}

unsafe extern "C" fn wait(condition: *mut pthread_cond_t, mutex: *mut pthread_mutex_t) -> c_int {
    // SAFETY: see above.
    unsafe { wait_until(condition, mutex, NEVER) }
}

unsafe extern "C" fn timed_wait(
    condition: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    deadline: *const timespec,
) -> c_int {
    // SAFETY: see above.
    unsafe { wait_until(condition, mutex, nanoseconds(&*deadline)) }
}

/// [`set`] goes on waking the thread until it has gone back to sleep, so no wake is lost.
unsafe fn wait_until(
    condition: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    deadline_ns: u64,
) -> c_int {
    note(condition, deadline_ns);
    // SAFETY: see above.
    let code = unsafe { libc::pthread_cond_wait(condition, mutex) };
    note(condition, AWAKE);
    if code == 0 && wall_ns() >= deadline_ns { libc::ETIMEDOUT } else { code }
}

unsafe extern "C" fn signal(condition: *mut pthread_cond_t) -> c_int {
    note(condition, AWAKE);
    // SAFETY: see above.
    unsafe { libc::pthread_cond_signal(condition) }
}
