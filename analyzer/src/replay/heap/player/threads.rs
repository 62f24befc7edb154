//! One real thread for each recorded one. They take turns, so the calls keep their order.

use std::ffi::c_void;
use std::io;
use std::ptr;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::super::protocol::MAX_SEATS;
use super::{Pause, Stage, shared_memory};

const SEATS: usize = MAX_SEATS as usize;
const STACK_BYTES: usize = 512 << 10;

struct Turns {
    stage: Option<Stage>,
    /// The seat whose thread plays, and one whose thread is to end.
    playing: usize,
    ending: Option<usize>,
    /// The address of all the seats' stacks.
    stacks: usize,
    seats: usize,
    /// As numbers, and 0 for a vacant seat.
    handles: [usize; SEATS],
}

static TURNS: Mutex<Turns> = Mutex::new(Turns {
    stage: None,
    playing: 0,
    ending: None,
    stacks: 0,
    seats: 0,
    handles: [0; SEATS],
});
static BELLS: [Condvar; SEATS] = [const { Condvar::new() }; SEATS];

fn lock() -> MutexGuard<'static, Turns> {
    TURNS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Plays the whole script, with the calling thread in seat 0.
pub fn perform(stage: Stage, seats: u32) -> io::Result<Stage> {
    let seats = (seats as usize).min(SEATS);
    let stacks = shared_memory(seats * STACK_BYTES)?.expose_provenance();
    let mut turns = lock();
    (turns.stage, turns.stacks, turns.seats) = (Some(stage), stacks, seats);
    drop(turns);
    sit(0)?;
    lock().stage.take().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Plays in each of this seat's turns, until its thread is to end or the script has.
fn sit(seat: usize) -> io::Result<()> {
    loop {
        let is_idle = |turns: &mut Turns| turns.playing != seat && turns.ending != Some(seat);
        let mut turns =
            BELLS[seat].wait_while(lock(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let is_playing = turns.playing == seat;
        let Some(stage) = turns.stage.as_mut().filter(|_| is_playing) else { return Ok(()) };
        match stage.play()? {
            Pause::Finished => return Ok(()),
            Pause::Switch(next) => {
                let next = next as usize;
                if next != 0 && turns.handles[next] == 0 {
                    turns.handles[next] = start(&turns, next)?;
                }
                turns.playing = next;
                drop(turns);
                BELLS[next].notify_one();
            }
            Pause::End(other) => {
                let other = other as usize;
                let handle = std::mem::take(&mut turns.handles[other]);
                turns.ending = Some(other);
                drop(turns);
                BELLS[other].notify_one();
                if handle != 0 {
                    // The allocator cleans up after the thread before the next call is made.
                    // SAFETY: the handle is of a thread that nobody has joined.
                    unsafe { libc::pthread_join(handle as libc::pthread_t, ptr::null_mut()) };
                }
                lock().ending = None;
            }
        }
    }
}

/// The standard library's threads would allocate, and their stacks would count as anonymous memory.
fn start(turns: &Turns, seat: usize) -> io::Result<usize> {
    extern "C" fn run(seat: *mut c_void) -> *mut c_void {
        if let Err(error) = sit(seat.addr()) {
            super::give_up(&error);
        }
        ptr::null_mut()
    }
    if seat >= turns.seats {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let stack = ptr::with_exposed_provenance_mut(turns.stacks + seat * STACK_BYTES);
    // SAFETY: zeroes are a valid start for both values. The seat's stack is mapped, and any earlier
    // thread on it has been joined.
    unsafe {
        let (mut attributes, mut handle): (libc::pthread_attr_t, libc::pthread_t) =
            std::mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstack(&mut attributes, stack, STACK_BYTES);
        match libc::pthread_create(&mut handle, &attributes, run, ptr::without_provenance_mut(seat))
        {
            0 => Ok(handle as usize),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}
