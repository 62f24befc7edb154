//! What a program asked of its allocator, in the form that is quickest to run again and again.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use super::policy::{Lane, LaneId, Layout, Request, Slot};

const REEL_STEPS: usize = 1 << 14;
const STEP_BYTES: usize = 23;
/// Reels beyond these go to a temporary file, so a long trace takes no more memory.
const REELS_IN_MEMORY: usize = if cfg!(test) { 1 } else { 128 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    /// A request that failed in the recording, where it therefore has no free.
    Attempt,
    Defer,
    /// `value` is the address of the next request's new segment.
    Hint,
    EmptyCache,
    Retire,
    /// `value` is the reserved memory that no known segment accounts for.
    Unseen,
}

impl Action {
    /// In the order of their numbers.
    const ALL: [Action; 8] = [
        Action::Allocate,
        Action::Free,
        Action::Attempt,
        Action::Defer,
        Action::Hint,
        Action::EmptyCache,
        Action::Retire,
        Action::Unseen,
    ];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Step {
    pub seq: u64,
    /// A request's size, unless the action says otherwise.
    pub value: u64,
    pub slot: Slot,
    pub lane: LaneId,
    pub action: Action,
}

impl Step {
    pub fn new(seq: u64, action: Action) -> Step {
        Step { seq, action, value: 0, slot: 0, lane: 0 }
    }

    pub fn request(&self) -> Request {
        Request { size_bytes: self.value, lane: self.lane }
    }

    fn append(&self, out: &mut Vec<u8>) {
        out.extend(self.seq.to_le_bytes());
        out.extend(self.value.to_le_bytes());
        out.extend(self.slot.to_le_bytes());
        out.extend(self.lane.to_le_bytes());
        out.push(self.action as u8);
    }

    fn read(bytes: &[u8; STEP_BYTES]) -> Step {
        fn field<const N: usize>(bytes: &[u8; STEP_BYTES], at: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[at + index])
        }
        Step {
            seq: u64::from_le_bytes(field(bytes, 0)),
            value: u64::from_le_bytes(field(bytes, 8)),
            slot: u32::from_le_bytes(field(bytes, 16)),
            lane: u16::from_le_bytes(field(bytes, 20)),
            action: Action::ALL[usize::from(bytes[22]) % Action::ALL.len()],
        }
    }
}

#[derive(Default)]
pub struct Script {
    pub lanes: Vec<Lane>,
    pub opening: Layout,
    /// Reserved at the opening, besides its extents.
    pub unseen_bytes: u64,
    first_reels: Vec<Vec<Step>>,
    spill: Option<Mutex<File>>,
    spilled_reels: usize,
    last_reel: Vec<Step>,
}

impl Script {
    #[inline]
    pub fn push(&mut self, step: Step) -> io::Result<()> {
        self.last_reel.push(step);
        if self.last_reel.len() == REEL_STEPS { self.shelve() } else { Ok(()) }
    }

    /// Hands the steps to `visit` a stretch at a time, until it returns false.
    pub fn read(&self, mut visit: impl FnMut(&[Step]) -> bool) -> io::Result<()> {
        if !self.first_reels.iter().all(|reel| visit(reel)) {
            return Ok(());
        }
        if let Some(spill) = &self.spill {
            let (mut bytes, mut reel) = (vec![0; REEL_STEPS * STEP_BYTES], Vec::new());
            for index in 0..self.spilled_reels {
                let mut file = spill.lock().unwrap_or_else(PoisonError::into_inner);
                file.seek(SeekFrom::Start((index * bytes.len()) as u64))?;
                file.read_exact(&mut bytes)?;
                drop(file);
                reel.clear();
                reel.extend(bytes.as_chunks().0.iter().map(Step::read));
                if !visit(&reel) {
                    return Ok(());
                }
            }
        }
        visit(&self.last_reel);
        Ok(())
    }

    #[cold]
    fn shelve(&mut self) -> io::Result<()> {
        let reel = std::mem::replace(&mut self.last_reel, Vec::with_capacity(REEL_STEPS));
        if self.first_reels.len() < REELS_IN_MEMORY {
            self.first_reels.push(reel);
            return Ok(());
        }
        let spill = match &mut self.spill {
            Some(spill) => spill,
            none => none.insert(Mutex::new(tempfile::tempfile()?)),
        };
        let mut bytes = Vec::with_capacity(REEL_STEPS * STEP_BYTES);
        reel.iter().for_each(|step| step.append(&mut bytes));
        spill.get_mut().unwrap_or_else(PoisonError::into_inner).write_all(&bytes)?;
        self.spilled_reels += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spilled_steps_come_back_in_order() {
        let step = |n: u64| Step {
            seq: n,
            value: !n,
            slot: n as u32 * 977,
            lane: n as u16,
            action: Action::ALL[n as usize % 8],
        };
        let steps: Vec<Step> = (0..3 * REEL_STEPS as u64 + 5).map(step).collect();
        let mut script = Script::default();
        steps.iter().for_each(|&step| script.push(step).unwrap());
        assert_eq!(script.spilled_reels, 2);
        let mut read = Vec::new();
        let gather = |reel: &[Step]| {
            read.extend_from_slice(reel);
            true
        };
        script.read(gather).unwrap();
        assert_eq!(read, steps);
    }
}
