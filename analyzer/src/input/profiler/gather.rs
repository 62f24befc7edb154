//! The first pass: picks the memory events and the ranges out of `traceEvents`.

use std::io::Read;

use foldhash::HashMap;
use poolscope_schema::{Kind, PoolId};

use super::fields::{Fields, integer, nanoseconds};
use super::names::{Names, make_stable};
use super::record::{Memory, Range, Record, WORDS, What};
use crate::input::fault::{Fault, Result};
use crate::input::json::{Json, JsonType};
use crate::input::sorter::Sorter;

const MAX_THREADS: usize = 1 << 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    pub pid: Option<u32>,
    pub place: Place,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Place {
    Cpu,
    /// `is_caching` for CUDA and ROCm, whose memory comes from PyTorch's caching allocator.
    Gpu {
        index: u64,
        is_caching: bool,
    },
    Named(String),
}

#[derive(Default)]
pub struct Gathered {
    pub names: Names,
    /// The process's and the thread's id.
    pub threads: Vec<(Option<u32>, Option<u32>)>,
    pub devices: Vec<Device>,
    pub is_paddle: bool,
    /// True once an element looked like one of a Chrome trace.
    pub has_elements: bool,
    pub endless_ranges: u64,
    /// How many phases there are, by the number of bits in their duration.
    pub phases_by_duration: Vec<u64>,
    /// The duration and the thread of the longest phase.
    pub longest_phase: Option<(u64, u32)>,
    thread_indices: HashMap<(Option<u32>, Option<u32>), u32>,
}

impl Gathered {
    /// Reads the array that comes next.
    pub fn read(&mut self, json: &mut Json<impl Read>, records: &mut Sorter<WORDS>) -> Result<()> {
        let (mut fields, mut no_key) = (Fields::default(), Vec::new());
        let mut position = 0;
        json.enter()?;
        while json.next_member(&mut no_key)? {
            if json.shape()? != JsonType::Object {
                json.skip()?;
                continue;
            }
            fields.read(json)?;
            self.has_elements |= !fields.ph.is_empty();
            let what = match (&fields.ph[..], &fields.name[..]) {
                (_, b"[memory]" | b"[OutOfMemory]") => self.memory(&fields, json)?,
                (b"X", _) => self.range(&mut fields)?,
                _ => None,
            };
            let Some(what) = what else { continue };
            let Some(time_ns) = nanoseconds(&fields.ts) else {
                return Err(json.corrupt("the event before it has no time in `ts`"));
            };
            let thread = self.thread(&fields)?;
            if let What::Range(Range { is_phase: true, duration_ns, .. }) = what {
                let bits = duration_bits(duration_ns);
                self.phases_by_duration.resize(self.phases_by_duration.len().max(bits + 1), 0);
                self.phases_by_duration[bits] += 1;
                self.longest_phase = self.longest_phase.max(Some((duration_ns, thread)));
            }
            position += 1;
            records.push(Record { time_ns, position, thread, what }.pack())?;
        }
        Ok(())
    }

    fn range(&mut self, fields: &mut Fields) -> Result<Option<What>> {
        let is_phase = match &fields.cat[..] {
            b"user_annotation" => true,
            // Older versions do not tell ranges from operators, but PyTorch's own have a `#`.
            b"cpu_op" | b"Operator" => fields.name.contains(&b'#'),
            b"python_function" | b"PythonOp" => false,
            b"ProfileStep" | b"Dataloader" | b"Forward" | b"Backward" | b"Optimization"
            | b"PythonUserDefined" => true,
            b"UserDefined" if fields.tid.ends_with(b"(Python)") => true,
            _ => return Ok(None),
        };
        let duration_ns = nanoseconds(&fields.dur).and_then(|ns| u64::try_from(ns).ok());
        let Some(duration_ns) = duration_ns else {
            self.endless_ranges += 1;
            return Ok(None);
        };
        make_stable(&mut fields.name);
        let call_stack =
            (!fields.call_stack.is_empty()).then(|| self.names.add(&fields.call_stack));
        let (name, call_stack) = (self.names.add(&fields.name)?, call_stack.transpose()?);
        Ok(Some(What::Range(Range { is_phase, duration_ns, name, call_stack })))
    }

    fn memory(&mut self, fields: &Fields, json: &Json<impl Read>) -> Result<Option<What>> {
        let bytes = integer(&fields.bytes).and_then(|bytes| i64::try_from(bytes).ok());
        let bytes = bytes.ok_or_else(|| json.corrupt("the memory event before it has no size"))?;
        let kind = match (&fields.name[..], &fields.cat[..], bytes) {
            (b"[OutOfMemory]", ..) => Kind::Failed,
            // Paddle also reports what its allocator reserves. The next event has the new total.
            (_, b"ReservedAllocate" | b"ReservedFree", _) | (_, _, 0) => return Ok(None),
            (_, _, 1..) => Kind::Allocate,
            _ => Kind::Free,
        };
        self.is_paddle |= !fields.place.is_empty();
        let device = Device { pid: id(&fields.pid), place: place(fields) };
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        let count = |field| integer(field).and_then(|number| u64::try_from(number).ok());
        Ok(Some(What::Memory(Memory {
            kind,
            device: u8::try_from(index)
                .map_err(|_| Fault::over_limit("the number of pools", PoolId::COUNT))?,
            event_index: count(&fields.event_index).unwrap_or(0),
            size_bytes: bytes.unsigned_abs(),
            address: integer(&fields.address).map(|address| address as u64).filter(|&a| a != 0),
            allocated_bytes: count(&fields.allocated),
            reserved_bytes: count(&fields.reserved),
        })))
    }

    fn thread(&mut self, fields: &Fields) -> Result<u32> {
        let key = (id(&fields.pid), id(&fields.tid));
        let index = *self.thread_indices.entry(key).or_insert_with(|| {
            self.threads.push(key);
            (self.threads.len() - 1) as u32
        });
        if self.threads.len() > MAX_THREADS {
            return Err(Fault::over_limit("the number of threads", MAX_THREADS));
        }
        Ok(index)
    }
}

pub fn duration_bits(duration_ns: u64) -> usize {
    (u64::BITS - duration_ns.leading_zeros()) as usize
}

/// An id may be a number or a string. Paddle writes one thread as `7(Python)` and as `7(C++)`.
fn id(field: &[u8]) -> Option<u32> {
    integer(field.split(|&byte| byte == b'(').next()?).map(|id| id as u32)
}

fn place(fields: &Fields) -> Place {
    if !fields.place.is_empty() {
        let text = String::from_utf8_lossy(&fields.place);
        let name = text.strip_prefix("Place(").and_then(|n| n.strip_suffix(')')).unwrap_or(&text);
        return match name.split_once(':').map(|(_, index)| index.parse()) {
            _ if name == "cpu" => Place::Cpu,
            _ if name.contains("pinned") => Place::Named("pinned".to_owned()),
            Some(Ok(index)) => Place::Gpu { index, is_caching: false },
            _ => Place::Named(name.chars().take(64).collect()),
        };
    }
    let index = integer(&fields.device_id).and_then(|id| id.try_into().ok()).unwrap_or(0);
    // The numbers are those of `c10::DeviceType`.
    match integer(&fields.device_type) {
        None if integer(&fields.device_id) >= Some(0) => Place::Gpu { index, is_caching: false },
        None | Some(0 | 2 | 5) => Place::Cpu,
        Some(14) => Place::Named("meta".to_owned()),
        Some(kind) => Place::Gpu { index, is_caching: kind == 1 || kind == 6 },
    }
}
