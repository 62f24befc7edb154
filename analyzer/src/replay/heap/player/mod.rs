//! The child process that makes a script's calls of the allocator that it was started with.
//!
//! It measures its anonymous resident memory, and keeps its own out of that: the script is a mapped
//! file, and its table of blocks and its threads' stacks are shared mappings. Until the script has
//! ended it allocates nothing.

#![allow(unsafe_code)]

mod clock;
mod gauge;
mod threads;

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::ptr;

use super::op::{Call, Op};
use super::protocol::{Orders, Report};
use gauge::Gauge;

const PAGE_BYTES: usize = 4096;
/// A `realloc` of at least this much may hold both copies for longer than a look would miss.
const WATCHED_REALLOC_BYTES: usize = 1 << 20;

/// All that the thread whose turn it is works on.
struct Stage {
    script: &'static [u8],
    /// The address of each slot's block, or 0.
    slots: &'static mut [usize],
    gauge: Gauge,
    out: ManuallyDrop<File>,
    trim: Option<unsafe extern "C" fn(usize) -> c_int>,
    tune: Option<unsafe extern "C" fn(c_int, c_int) -> c_int>,
    trim_every_us: Option<u64>,
    trimmed_us: u64,
    refused: u64,
    cpu_ns: u64,
}

/// Why a thread stops playing.
enum Pause {
    Switch(u32),
    End(u32),
    Finished,
}

pub fn main(orders: &Orders) -> ! {
    match play(orders) {
        Ok(()) => std::process::exit(0),
        Err(error) => give_up(&error),
    }
}

fn give_up(error: &io::Error) -> ! {
    eprintln!("{error}");
    std::process::exit(1)
}

/// Plays the script on standard input. Standard output gets two words for each mark, and a [`Report`].
fn play(orders: &Orders) -> io::Result<()> {
    // SAFETY: this takes plain numbers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    // If the machine runs short after all, this process goes first. Not every system allows it.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let malloc = symbol(c"malloc");
    let is_preloaded = module_of(malloc) != module_of(symbol(c"getpid"));
    if orders.has_library && !is_preloaded {
        return Err(io::Error::other("the library could not be loaded, or has no malloc"));
    }
    let follows_clock = is_preloaded && clock::take_over(malloc);

    // SAFETY: standard input is the parent's finished script, which nothing writes to any more.
    let script = ManuallyDrop::new(unsafe { memmap2::Mmap::map(libc::STDIN_FILENO)? });
    let slots = shared_memory(orders.slots as usize * size_of::<usize>())?;
    // SAFETY: both mappings stay until the process ends, and nothing else refers to the zeroed slots.
    // Standard output is never closed, and the two functions have the types of their C namesakes.
    let stage = unsafe {
        Stage {
            script: std::slice::from_raw_parts(script.as_ptr(), script.len()),
            slots: std::slice::from_raw_parts_mut(slots.cast(), orders.slots as usize),
            gauge: Gauge::new()?,
            out: ManuallyDrop::new(File::from_raw_fd(libc::STDOUT_FILENO)),
            trim: std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(usize) -> c_int>>(
                symbol(c"malloc_trim"),
            ),
            tune: std::mem::transmute::<
                *mut c_void,
                Option<unsafe extern "C" fn(c_int, c_int) -> c_int>,
            >(symbol(c"mallopt")),
            trim_every_us: orders.trim_every_us,
            trimmed_us: 0,
            refused: 0,
            cpu_ns: 0,
        }
    };
    let mut stage = threads::perform(stage, orders.seats)?;
    let report = Report {
        cpu_us: stage.cpu_ns.saturating_sub(stage.gauge.spent_ns) / 1000,
        refused: stage.refused,
        follows_clock,
        libraries: gauge::libraries()?,
    };
    stage.out.write_all(&serde_json::to_vec(&report)?)
}

/// The definition that the program's own calls would reach, or null.
fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Where the library that holds `address` begins.
fn module_of(address: *mut c_void) -> usize {
    // SAFETY: zeroes are a valid `Dl_info`, and `dladdr` takes any address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fbase.addr()
    }
}

/// Zeroed memory that the kernel does not count as anonymous. It is never unmapped.
fn shared_memory(bytes: usize) -> io::Result<*mut c_void> {
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes.max(1), access, flags, -1, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start) }
}

impl Stage {
    /// Makes calls on this thread, until the script needs something of another.
    fn play(&mut self) -> io::Result<Pause> {
        let start_ns = clock::thread_cpu_ns();
        let pause = loop {
            let Some(op) = Op::decode(&mut self.script) else { break Pause::Finished };
            match op {
                Op::Ask { call, slot, bytes, touches } => {
                    let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
                    self.ask(call, slot as usize, bytes);
                    self.touch(slot as usize, 0, if touches { bytes } else { 0 }, true);
                }
                Op::Free { slot } => {
                    let block = std::mem::take(&mut self.slots[slot as usize]);
                    // SAFETY: a slot holds null or a live block.
                    unsafe { libc::free(ptr::with_exposed_provenance_mut(block)) };
                }
                Op::Touch { slot, offset, bytes, ends_block } => {
                    self.touch(slot as usize, offset as usize, bytes as usize, ends_block);
                }
                Op::Switch { seat } => break Pause::Switch(seat),
                Op::End { seat } => break Pause::End(seat),
                Op::Time { time_us } => {
                    clock::set(time_us);
                    let since_us = time_us.saturating_sub(self.trimmed_us);
                    if self.trim_every_us.is_some_and(|every_us| since_us >= every_us) {
                        self.trimmed_us = time_us;
                        self.trim(0);
                    }
                }
                Op::Mark => {
                    self.out.write_all(self.gauge.report().map(u64::to_ne_bytes).as_flattened())?
                }
                Op::Trim { pad_bytes } => self.trim(pad_bytes as usize),
                Op::Tune { parameter, value } => {
                    // SAFETY: `mallopt` takes any two numbers.
                    _ = self.tune.map(|tune| unsafe { tune(parameter, value) })
                }
            }
        };
        self.cpu_ns += clock::thread_cpu_ns() - start_ns;
        Ok(pause)
    }

    #[inline(always)]
    fn ask(&mut self, call: Call, slot: usize, bytes: usize) {
        let old = ptr::with_exposed_provenance_mut(self.slots[slot]);
        // SAFETY: these take any size, and a slot holds null or a live block.
        let block = unsafe {
            match call {
                Call::Malloc => libc::malloc(bytes),
                Call::Calloc => libc::calloc(1, bytes),
                Call::Realloc if bytes < WATCHED_REALLOC_BYTES => libc::realloc(old, bytes),
                Call::Realloc => self.gauge.during(|| libc::realloc(old, bytes)),
                Call::Aligned(power) => {
                    let mut block = ptr::null_mut();
                    libc::posix_memalign(&mut block, 1 << power, bytes);
                    block
                }
            }
        };
        // The old block of a failed `realloc` is too small for what follows, and is left behind.
        self.slots[slot] = block.expose_provenance();
        self.refused += u64::from(block.is_null() && bytes > 0);
        if call == Call::Calloc && bytes >= PAGE_BYTES {
            // Some allocators write the zeroes.
            self.gauge.grew(bytes);
        }
    }

    #[inline(always)]
    fn touch(&mut self, slot: usize, offset: usize, bytes: usize, ends_block: bool) {
        let block = ptr::with_exposed_provenance_mut::<u8>(self.slots[slot]);
        if block.is_null() || bytes == 0 {
            return;
        }
        let (mut at, end) = (offset, offset + bytes);
        // SAFETY: a script touches only what its block was asked to hold.
        unsafe {
            while at < end {
                block.add(at).write_volatile(1);
                at += PAGE_BYTES;
            }
            if ends_block {
                block.add(end - 1).write_volatile(1);
            }
        }
        self.gauge.grew(bytes);
    }

    fn trim(&mut self, pad_bytes: usize) {
        if let Some(trim) = self.trim {
            // SAFETY: `malloc_trim` takes any number.
            unsafe { trim(pad_bytes) };
        }
    }
}
