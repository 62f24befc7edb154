//! What is kept of an element of `traceEvents`, and how it is packed to sort by time.

use poolscope_schema::Kind;

pub const WORDS: usize = 8;

pub struct Record {
    pub time_ns: i64,
    /// The element's place in the file.
    pub position: u64,
    /// An index into the trace's threads.
    pub thread: u32,
    pub what: What,
}

pub enum What {
    Range(Range),
    Memory(Memory),
}

#[derive(Clone, Copy)]
pub struct Range {
    pub is_phase: bool,
    pub duration_ns: u64,
    /// These two are indices into the trace's names.
    pub name: u32,
    pub call_stack: Option<u32>,
}

pub struct Memory {
    pub kind: Kind,
    /// An index into the trace's devices.
    pub device: u8,
    /// Orders the events of one instant.
    pub event_index: u64,
    pub size_bytes: u64,
    pub address: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
}

const HIGH_BIT: u64 = 1 << 63;
const ABSENT: u64 = u64::MAX;

impl Record {
    /// At one instant, ranges come first, the longest of them first, and then memory events.
    pub fn pack(&self) -> [u64; WORDS] {
        let (time, thread) = (self.time_ns as u64 ^ HIGH_BIT, u64::from(self.thread) << 32);
        let word = |value: Option<u64>| value.unwrap_or(ABSENT);
        match &self.what {
            What::Range(range) => {
                let order = !range.duration_ns & !HIGH_BIT;
                let (name, stack) = (range.name.into(), word(range.call_stack.map(u64::from)));
                [time, order, self.position, thread | u64::from(range.is_phase), name, stack, 0, 0]
            }
            What::Memory(memory) => [
                time,
                memory.event_index | HIGH_BIT,
                self.position,
                thread | u64::from(memory.device) << 8 | memory.kind as u64,
                memory.size_bytes,
                word(memory.address),
                word(memory.allocated_bytes),
                word(memory.reserved_bytes),
            ],
        }
    }

    pub fn unpack([time, order, position, small, a, b, c, d]: [u64; WORDS]) -> Record {
        let known = |word: u64| (word != ABSENT).then_some(word);
        let what = if order & HIGH_BIT == 0 {
            What::Range(Range {
                is_phase: small & 1 == 1,
                duration_ns: !order & !HIGH_BIT,
                name: a as u32,
                call_stack: known(b).map(|name| name as u32),
            })
        } else {
            What::Memory(Memory {
                kind: Kind::ALL[usize::from(small as u8)],
                device: (small >> 8) as u8,
                event_index: order & !HIGH_BIT,
                size_bytes: a,
                address: known(b),
                allocated_bytes: known(c),
                reserved_bytes: known(d),
            })
        };
        Record { time_ns: (time ^ HIGH_BIT) as i64, position, thread: (small >> 32) as u32, what }
    }
}
