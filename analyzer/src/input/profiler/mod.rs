//! Chrome traces of `torch.profiler` and of Paddle's profiler.
//!
//! Their events are not in order of time, and the files reach gigabytes. One pass streams the JSON
//! and [`gather`]s small records, which are sorted on disk. A second pass follows the open
//! [`ranges`] of each thread, which give every memory event its phase and its stack.

mod fields;
mod gather;
mod ledger;
mod names;
mod ranges;
mod record;

use std::io::Read;

use foldhash::HashMap;
use poolscope_schema::Event;
use poolscope_schema::note::{Pool, Process};

use self::fields::integer;
use self::gather::{Device, Gathered, Place, duration_bits};
use self::ledger::Ledger;
use self::ranges::{Calls, Phases};
use self::record::{Record, WORDS, What};
use super::fault::{Fault, Result};
use super::json::{Json, JsonType};
use super::sink::{Sink, clipped};
use super::sorter::Sorter;
use crate::limits;
use crate::units;

/// A time of at least this counts from the epoch: it would be 31 years.
const EPOCH_NS: i64 = 1_000_000_000_000_000_000;
const MAX_DEVICES: usize = 1024;

pub struct Profile {
    gathered: Gathered,
    records: Sorter<WORDS>,
    has_event_list: bool,
    base_ns: Option<i64>,
    process: Process,
    capacities: HashMap<u64, u64>,
}

impl Profile {
    pub fn new() -> Profile {
        Profile {
            gathered: Gathered::default(),
            records: Sorter::new(),
            has_event_list: false,
            base_ns: None,
            process: Process::default(),
            capacities: HashMap::default(),
        }
    }

    /// Reads the array of events that comes next.
    pub fn read_events(&mut self, json: &mut Json<impl Read>) -> Result<()> {
        self.gathered.read(json, &mut self.records)
    }

    /// Reads the value of a key at the top level, if a profiler trace has such a key.
    pub fn read_key(&mut self, key: &[u8], json: &mut Json<impl Read>) -> Result<bool> {
        let mut text = Vec::new();
        match (key, json.shape()?) {
            (b"traceEvents", JsonType::Array) => {
                self.has_event_list = true;
                self.read_events(json)?;
            }
            (b"baseTimeNanoseconds", JsonType::Scalar) => {
                json.scalar(&mut text)?;
                self.base_ns = integer(&text).and_then(|base| base.try_into().ok());
            }
            (b"host_name", JsonType::Scalar) => {
                json.scalar(&mut text)?;
                self.process.host = clipped(&String::from_utf8_lossy(&text));
            }
            (b"distributedInfo", JsonType::Object) => {
                let [rank] = numbers(json, [b"rank"])?;
                self.process.rank = rank.and_then(|rank| rank.try_into().ok());
            }
            (b"deviceProperties", JsonType::Array) => {
                json.enter()?;
                while json.next_member(&mut text)? {
                    if let [Some(id), Some(bytes)] = numbers(json, [b"id", b"totalGlobalMem"])?
                        && self.capacities.len() < MAX_DEVICES
                    {
                        self.capacities.insert(id, bytes);
                    }
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn is_found(&self) -> bool {
        self.has_event_list || self.gathered.has_elements || !self.gathered.devices.is_empty()
    }

    pub fn write(self, sink: &mut Sink) -> Result<()> {
        let Profile { mut gathered, records, base_ns, process, capacities, .. } = self;
        let Some(pid) = gathered.devices.first().map(|device| device.pid) else {
            return Err(Fault::NoMemoryEvents);
        };
        if gathered.endless_ranges > 0 {
            let ranges = units::counted(gathered.endless_ranges, "range");
            sink.remark(format!("left out {ranges} without a duration"))?;
        }
        let shortest_phase_bits = thin_out(&gathered.phases_by_duration, sink)?;
        // The phases of the thread that drives the run apply to all: backward runs on another.
        let main_thread = gathered.longest_phase.map(|(_, thread)| thread);

        let mut calls: Vec<Calls> = gathered.threads.iter().map(|_| Calls::default()).collect();
        let mut ledgers: Vec<Option<Ledger>> = gathered.devices.iter().map(|_| None).collect();
        let mut phases = Phases::default();
        let mut start_ns = None;
        let since = |start_ns: i64, time_ns: i64| Some(time_ns.abs_diff(start_ns) / 1000);
        records.drain(|packed| {
            let Record { time_ns, thread, what, .. } = Record::unpack(packed);
            let start_ns = *start_ns.get_or_insert(time_ns);
            let (time_us, tid) = (since(start_ns, time_ns), gathered.threads[thread as usize].1);
            // A memory event at a phase's very end is still inside it.
            let over_by = time_ns.saturating_sub(matches!(what, What::Memory(_)).into());
            while let Some((end_ns, span)) = phases.pop_ended(over_by) {
                sink.end_span(span, since(start_ns, end_ns))?;
            }
            match what {
                What::Range(range) if !range.is_phase => {
                    calls[thread as usize].begin(time_ns, range)
                }
                What::Range(range) if duration_bits(range.duration_ns) < shortest_phase_bits => {}
                What::Range(range) => {
                    let only_for = tid.filter(|_| Some(thread) != main_thread);
                    let span =
                        sink.begin_span(&gathered.names.text(range.name), time_us, only_for)?;
                    phases.add(time_ns.saturating_add_unsigned(range.duration_ns), span);
                }
                What::Memory(memory) => {
                    let device = &gathered.devices[usize::from(memory.device)];
                    let ledger = match &mut ledgers[usize::from(memory.device)] {
                        Some(ledger) => ledger,
                        unopened => {
                            let pool = pool_of(device, pid, gathered.is_paddle, &capacities);
                            unopened.insert(Ledger::open(pool, &device.place, &memory, sink)?)
                        }
                    };
                    let stack =
                        calls[thread as usize].stack_at(time_ns, &mut gathered.names, sink)?;
                    sink.event(Event { time_us, thread: tid, stack, ..ledger.enter(&memory) })?;
                }
            }
            Ok(())
        })?;
        let start_ns = start_ns.unwrap_or(0);
        while let Some((end_ns, span)) = phases.pop_ended(i64::MAX) {
            sink.end_span(span, since(start_ns, end_ns))?;
        }
        ledgers.into_iter().flatten().try_for_each(|ledger| ledger.close(sink))?;

        let unix_ns = start_ns.checked_add(base_ns.unwrap_or(0)).filter(|&ns| ns >= EPOCH_NS);
        let start_unix_us = unix_ns.map(|ns| ns as u64 / 1000);
        let source = if gathered.is_paddle { "paddle-profiler" } else { "pytorch-profiler" };
        sink.process(source, Process { pid, start_unix_us, ..process })
    }
}

/// The numbers under `keys` in the object that comes next.
fn numbers<const N: usize>(
    json: &mut Json<impl Read>,
    keys: [&[u8]; N],
) -> Result<[Option<u64>; N]> {
    let mut found = [None; N];
    let (mut key, mut value) = (Vec::new(), Vec::new());
    if json.shape()? != JsonType::Object {
        return json.skip().map(|()| found);
    }
    json.enter()?;
    while json.next_member(&mut key)? {
        match keys.iter().position(|wanted| *wanted == key) {
            Some(index) => {
                json.scalar(&mut value)?;
                found[index] = integer(&value).and_then(|number| number.try_into().ok());
            }
            None => json.skip()?,
        }
    }
    Ok(found)
}

/// The least [`duration_bits`] that keep the number of phases within its limit.
fn thin_out(phases_by_duration: &[u64], sink: &mut Sink) -> Result<usize> {
    let from = |bits: usize| phases_by_duration[bits..].iter().sum::<u64>();
    let bits = (0..=phases_by_duration.len()).find(|&bits| from(bits) <= limits::PROFILER_PHASES);
    let bits = bits.unwrap_or(0);
    if bits > 0 {
        sink.remark(format!(
            "of {}, only the {} longest are kept as phases",
            units::counted(from(0), "range"),
            units::count(from(bits))
        ))?;
    }
    Ok(bits)
}

fn pool_of(
    device: &Device,
    first_pid: Option<u32>,
    is_paddle: bool,
    capacities: &HashMap<u64, u64>,
) -> Pool {
    let (mut name, allocator, capacity_bytes) = match device.place {
        Place::Cpu => ("cpu".to_owned(), "", None),
        Place::Named(ref name) => (name.clone(), "", None),
        Place::Gpu { index, is_caching } => {
            let allocator = if is_caching { "pytorch-caching" } else { "" };
            (format!("gpu:{index}"), allocator, capacities.get(&index).copied())
        }
    };
    // Traces of several ranks are sometimes merged into one file.
    if let Some(pid) = device.pid.filter(|_| device.pid != first_pid) {
        name = format!("{name}@{pid}");
    }
    let allocator = if is_paddle { "paddle" } else { allocator }.to_owned();
    Pool { name, allocator, capacity_bytes, ..Default::default() }
}
