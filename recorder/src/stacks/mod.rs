//! Native call stacks: which allocations get one, and giving each distinct stack a number.
//!
//! A stack is written to the trace once, as places in modules. Names are resolved offline.

#[cfg(target_arch = "x86_64")]
mod cfi;
mod modules;
mod unwind;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use poolscope_schema::note::{FrameRef, Stack, StackMode};
use poolscope_schema::{Body, StackId};

use crate::Stacks;
use crate::sys::thread::Entered;
use crate::sys::{self, Mapping};
use unwind::Frames;

/// The mean number of bytes allocated between sampled stacks.
const INTERVAL_BYTES: u64 = 64 << 10;
/// The table costs 8 bytes an entry, as they are used.
const ENTRY_BITS: u32 = 19;
const MAX_STACKS: u32 = 3 << (ENTRY_BITS - 2);
const ID_BITS: u32 = 20;

/// The stacks of one trace.
pub struct StackTable {
    mode: Stacks,
    /// Open addressing. An entry is the top of a stack's hash, and its id plus one.
    entries: Option<Mapping>,
    count: AtomicU32,
    /// Which modules the trace has been told of.
    announced: Box<[AtomicBool]>,
}

impl StackTable {
    pub fn new(mode: Stacks) -> StackTable {
        let entries =
            (mode != Stacks::Off).then(|| Mapping::private(1 << ENTRY_BITS).ok()).flatten();
        if entries.is_some() {
            modules::prepare();
        }
        StackTable {
            mode: if entries.is_some() { mode } else { Stacks::Off },
            entries,
            count: AtomicU32::new(0),
            announced: (0..modules::MAX_MODULES).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    pub fn mode(&self) -> StackMode {
        match self.mode {
            Stacks::Off => StackMode::Off,
            Stacks::Sampled => StackMode::Sampled { interval_bytes: INTERVAL_BYTES },
            Stacks::All => StackMode::All,
        }
    }

    pub fn is_on(&self) -> bool {
        self.mode != Stacks::Off
    }

    /// Starts a thread's countdown.
    #[cold]
    pub fn seed(&self, thread: &Entered) {
        thread.random.set(sys::random());
        self.rewind(thread);
    }

    /// Counts a block down to the next stack. Gaps are drawn from an exponential distribution, so
    /// each byte is equally likely to be chosen, whatever the pattern of sizes.
    #[inline(always)]
    pub fn is_due(&self, thread: &Entered, block_bytes: u64) -> bool {
        let left = thread.bytes_until_stack.get().saturating_sub_unsigned(block_bytes);
        thread.bytes_until_stack.set(left);
        left < 0 && {
            self.rewind(thread);
            self.is_on()
        }
    }

    fn rewind(&self, thread: &Entered) {
        thread.bytes_until_stack.set(match self.mode {
            Stacks::Off => i64::MAX,
            Stacks::All => -1,
            Stacks::Sampled => {
                thread.random.set(thread.random.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
                (exponential(sys::mix(sys::mix(thread.random.get()))) * INTERVAL_BYTES as f64)
                    as i64
            }
        });
    }

    /// The caller's stack. A new one is first handed to `write`, which says whether it was kept.
    #[inline(never)]
    pub fn capture(&self, thread: &Entered, write: &dyn Fn(Body) -> bool) -> Option<StackId> {
        let entries = self.entries.as_ref()?.words();
        let mut frames = Frames::new();
        frames.capture(thread);
        let hash = frames.hash();
        let (mut index, mut own) = (hash as usize, None);
        loop {
            let entry = &entries[index % entries.len()];
            // Acquire pairs with the exchange: the stack's note is ahead of the event that uses it.
            match entry.load(Acquire) {
                0 => {
                    let id = if let Some(id) = own {
                        id
                    } else {
                        *own.insert(self.introduce(&frames, write)?)
                    };
                    let filled = hash >> ID_BITS << ID_BITS | u64::from(id.0 + 1);
                    if entry.compare_exchange(0, filled, Release, Relaxed).is_ok() {
                        return Some(id);
                    }
                }
                found if found >> ID_BITS == hash >> ID_BITS => {
                    return Some(StackId((found as u32 & ((1 << ID_BITS) - 1)) - 1));
                }
                _ => index = index.wrapping_add(1),
            }
        }
    }

    #[cold]
    fn introduce(&self, frames: &Frames, write: &dyn Fn(Body) -> bool) -> Option<StackId> {
        let id = self
            .count
            .fetch_update(Relaxed, Relaxed, |count| (count <= MAX_STACKS).then_some(count + 1))
            .ok()?;
        sys::unnoticed(|| {
            if id == MAX_STACKS {
                write(Body::Remark {
                    text: format!(
                        "after {MAX_STACKS} distinct stacks, allocations from new ones carry none"
                    ),
                });
                return None;
            }
            let mut places = Vec::new();
            for (module, address) in frames.iter() {
                let announced = &self.announced[module.note.id as usize];
                if !announced.load(Acquire) && write(Body::Module(module.note.clone())) {
                    announced.store(true, Release);
                }
                places.push(FrameRef::Code {
                    module: module.note.id,
                    offset: address.wrapping_sub(module.bias) as u64,
                });
            }
            let kept = write(Body::Stack(Stack {
                id: StackId(id),
                frames: places,
                truncated: frames.truncated,
            }));
            if !kept {
                // Otherwise a long gap would use up every number.
                let _ = self.count.compare_exchange(id + 1, id, Relaxed, Relaxed);
            }
            kept.then_some(StackId(id))
        })
    }
}

/// Maps uniform bits to an exponential distribution with mean 1. `f64::ln` would load libm into
/// every recorded process.
fn exponential(bits: u64) -> f64 {
    let bits = bits | 1;
    let mantissa = (bits << bits.leading_zeros()) as f64 / (1u64 << 63) as f64;
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series =
        [9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * ratio * ratio + 1.0 / odd);
    f64::from(bits.leading_zeros() + 1) * std::f64::consts::LN_2 - 2.0 * ratio * series
}

#[cfg(test)]
mod tests {
    #[test]
    fn gaps_follow_the_logarithm() {
        for bits in (1..10_000u64).map(|n| crate::sys::mix(n) >> (n % 40)) {
            let exact = -((bits | 1) as f64 / 2f64.powi(64)).ln();
            assert!((super::exponential(bits) - exact).abs() < 1e-5, "{bits}");
        }
    }
}
