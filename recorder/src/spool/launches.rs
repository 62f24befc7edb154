//! The programs that are about to start, in a table behind the counters of the control file.
//!
//! A launcher enters the program, and the program takes the entry out once it has its trace. An
//! entry that stays tells the sealer of a process that runs unrecorded. Entries are written just
//! before an `exec`, perhaps in a `vfork` child, so writing one takes no lock and no allocation.
//!
//! | Word | |
//! | --- | --- |
//! | 0 | [`FREE`], [`BUSY`], or the time of the launch |
//! | 1 | The process's id |
//! | 2, 3 | The [`Outlook`] |
//! | 4 to 15 | The end of the program's path |

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::counter::Counter;
use super::directory::SpoolDir;
use crate::sys;
use crate::sys::program::Obstacle;

const ENTRY_WORDS: usize = 16;
const NAME_WORD: usize = 4;
const NAME_BYTES: usize = (ENTRY_WORDS - NAME_WORD) * 8;
const FREE: u64 = 0;
const BUSY: u64 = 1;

/// What the launcher knows of a program's chance to be recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    /// Nothing is known to stand in the way.
    Good,
    Obstacle(Obstacle),
    /// The recording's variables are gone, and were not put back.
    Cleared,
    /// The launcher has a seccomp filter, which the program inherits.
    Sandboxed,
    /// The program could not read the preload library.
    NoLibrary,
    /// The process has tried to get its trace, and met this `errno`.
    Failed(i32),
}

impl Outlook {
    const PLAIN: [Outlook; 7] = [
        Outlook::Good,
        Outlook::Obstacle(Obstacle::Static),
        Outlook::Obstacle(Obstacle::Privileged),
        Outlook::Obstacle(Obstacle::OtherLibc),
        Outlook::Cleared,
        Outlook::Sandboxed,
        Outlook::NoLibrary,
    ];

    pub fn failed(cause: &io::Error) -> Outlook {
        Outlook::Failed(cause.raw_os_error().unwrap_or(libc::EIO))
    }

    fn encode(self) -> [u64; 2] {
        let plain = Outlook::PLAIN.iter().position(|&other| other == self);
        let errno = if let Outlook::Failed(errno) = self { errno } else { 0 };
        [plain.unwrap_or(Outlook::PLAIN.len()) as u64, errno as u64]
    }

    fn decode([number, errno]: [u64; 2]) -> Outlook {
        Outlook::PLAIN.get(number as usize).copied().unwrap_or(Outlook::Failed(errno as i32))
    }

    /// True if the program goes unrecorded even where a later image of its process has a trace.
    pub fn is_final(self) -> bool {
        matches!(
            self,
            Outlook::Obstacle(Obstacle::Static | Obstacle::OtherLibc) | Outlook::Failed(_)
        )
    }
}

/// One use of one entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket {
    index: usize,
    /// `CLOCK_MONOTONIC` before the launch.
    pub time_us: u64,
}

pub struct Launch {
    pub ticket: Ticket,
    /// 0 where the launcher does not learn it.
    pub pid: u64,
    pub outlook: Outlook,
    pub program: String,
}

impl SpoolDir {
    fn entries(&self) -> &[[AtomicU64; ENTRY_WORDS]] {
        self.launch_words().as_chunks().0
    }

    /// Says that process `pid` runs `program` from `time_us` on. A full table only counts that.
    pub fn expect(
        &self,
        pid: u32,
        time_us: u64,
        program: &[u8],
        outlook: Outlook,
    ) -> Option<Ticket> {
        let take =
            |entry: &[AtomicU64; _]| entry[0].compare_exchange(FREE, BUSY, SeqCst, SeqCst).is_ok();
        let Some(index) = self.entries().iter().position(take) else {
            self.add(Counter::UnwatchedLaunches, 1);
            return None;
        };
        let (entry, mut name) = (&self.entries()[index], [0; NAME_BYTES]);
        let end = &program[program.len().saturating_sub(NAME_BYTES)..];
        name[..end.len()].copy_from_slice(end);
        let name = name.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        let values = [pid.into()].into_iter().chain(outlook.encode()).chain(name);
        entry[1..].iter().zip(values).for_each(|(word, value)| word.store(value, SeqCst));
        let ticket = Ticket { index, time_us: time_us.max(BUSY + 1) };
        entry[0].store(ticket.time_us, SeqCst);
        // The sealer sleeps between rounds, and a burst of launches must not fill the table.
        if index >= self.entries().len() / 4 {
            self.ring_doorbell();
        }
        Some(ticket)
    }

    /// Takes an entry out. False if it was gone already.
    pub fn strike(&self, ticket: Ticket) -> bool {
        self.entries()[ticket.index][0]
            .compare_exchange(ticket.time_us, FREE, SeqCst, SeqCst)
            .is_ok()
    }

    /// Takes out the entry that announced this process's program.
    pub fn strike_own(&self) {
        let is_own =
            |launch: &Launch| launch.pid == sys::process_id().into() && !launch.outlook.is_final();
        self.launches().filter(is_own).for_each(|launch| _ = self.strike(launch.ticket));
    }

    pub fn launches(&self) -> impl Iterator<Item = Launch> {
        self.entries().iter().enumerate().filter_map(|(index, entry)| {
            let time_us = Some(entry[0].load(SeqCst)).filter(|&state| state > BUSY)?;
            let words = entry.each_ref().map(|word| word.load(SeqCst));
            let name = words[NAME_WORD..].iter().flat_map(|word| word.to_le_bytes());
            let name: Vec<u8> = name.take_while(|&byte| byte != 0).collect();
            // The entry may have been struck and used again while it was read.
            (entry[0].load(SeqCst) == time_us).then(|| Launch {
                ticket: Ticket { index, time_us },
                pid: words[1],
                outlook: Outlook::decode([words[2], words[3]]),
                program: String::from_utf8_lossy(&name).into_owned(),
            })
        })
    }

    /// Tells the sealer that this process goes without a trace.
    pub fn report_unrecorded(&self, program: &str, outlook: Outlook) {
        self.strike_own();
        self.expect(sys::process_id(), sys::monotonic_us(), program.as_bytes(), outlook);
        self.ring_doorbell();
    }
}
