//! PyTorch memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them.
//!
//! The pickle is read once, into packed [`entries`]. Each [`device`]'s history is then undone to
//! find its opening state ([`rewind`]), and played forward to make events ([`playback`]).

mod build;
mod catalog;
mod device;
mod entries;
mod phases;
mod playback;
mod ranges;
mod rewind;
mod sizing;

use std::io::Read;

use poolscope_schema::note::{Pool, Process, StackMode};
use poolscope_schema::{Body, Event};

pub use self::build::is_windows_path;
use self::catalog::{Catalog, Origin};
use self::device::{History, Place};
use self::entries::{Action, Records, word};
use self::phases::Phases;
use self::playback::Playback;
use self::sizing::Sizing;
use super::fault::{Fault, Result, SNAPSHOT_HELP};
use super::pickle::{self, Heap, Value};
use super::sink::{Sink, clipped};

/// The first pickle in a file of `torch.save`'s older format.
const TORCH_SAVE_MAGIC: i128 = 0x1950a86a20f9469cfc6c;
/// More settings than this, or more parts of one, are left out.
const MAX_SETTINGS: usize = 256;

pub fn import(reader: impl Read, sink: &mut Sink) -> Result<()> {
    let mut records = Records::default();
    let pickle = pickle::read(reader, &mut records)?;
    let heap = &pickle.heap;
    if heap.integer(pickle.root) == Some(TORCH_SAVE_MAGIC) {
        return Err(Fault::OtherFormat { what: "a file from torch.save", help: SNAPSHOT_HELP });
    }
    let field = |key| heap.dict(pickle.root).map_or(Value::NONE, |top| top.get(key));
    let settings = settings(heap, field(word::ALLOCATOR_SETTINGS));

    let mut catalog = Catalog::new(heap);
    let devices = device::devices(&pickle, &records, &mut catalog, sink)?;
    let origins = records.contexts.iter().map(|context| catalog.origin(context, sink));
    let origins = origins.collect::<Result<Vec<Origin>>>()?;

    let mut playbacks = Vec::new();
    for (place, device) in &devices {
        let history = History { entries: device.entries, records: &records, origins: &origins };
        let (name, sizing, settings) = match place {
            Place::Gpu(index) => (
                format!("gpu:{index}"),
                Sizing::of_gpu(&settings, device, history),
                settings.clone(),
            ),
            Place::PinnedHost => ("pinned".to_owned(), Sizing::Pinned, Vec::new()),
        };
        let has_stacks = device.blocks.iter().any(|block| block.stack.is_some())
            || history.iter().any(|(_, entry)| history.origin(entry).stack.is_some());
        let stacks = if has_stacks { StackMode::All } else { StackMode::Off };
        let pool = Pool { name, has_request_sizes: true, stacks, settings, ..Default::default() };
        let has_private_pools = catalog.has_private_pools();
        playbacks.push(Playback::begin(pool, device, history, sizing, has_private_pools, sink)?);
    }

    let first_times = playbacks.iter().filter_map(|playback| Some(playback.peek()?.time_us));
    let start_unix_us = first_times.filter(|&time_us| time_us > 0).min();
    let has_annotations = field(word::EXTERNAL_ANNOTATIONS) != Value::NONE;
    let versions = build::versions(&settings, has_annotations, &records, heap);
    sink.process("pytorch-snapshot", Process { start_unix_us, versions, ..Default::default() })?;
    let annotations =
        heap.list(field(word::EXTERNAL_ANNOTATIONS)).filter(|_| start_unix_us.is_some());
    let annotations = annotations.into_iter().flatten().filter_map(|&a| records.annotation(a));
    let phases = Phases::new(annotations.collect(), heap, start_unix_us.unwrap_or(0));
    merge(&mut playbacks, &origins, phases, start_unix_us, sink)?;
    playbacks.into_iter().try_for_each(|playback| playback.finish(sink))?;

    if devices.is_empty() {
        sink.remark("the snapshot is empty: no device memory was in use when it was taken")?;
    }
    match pickle.trailing_bytes {
        0 => Ok(()),
        bytes => sink.remark(format!("{bytes} bytes follow the snapshot's end, and were not read")),
    }
}

/// Writes the events of all devices in order of time, with the phases among them.
fn merge(
    playbacks: &mut [Playback],
    origins: &[Origin],
    mut phases: Phases,
    start_unix_us: Option<u64>,
    sink: &mut Sink,
) -> Result<()> {
    let mut now_us = start_unix_us.unwrap_or(0);
    // Allocations in a row with the same `user_metadata` make a phase of that name.
    let (mut metadata, mut metadata_span) = ("", None);
    let mut unknown_entries = 0u64;
    loop {
        let heads = playbacks.iter_mut().filter_map(|playback| Some((playback.peek()?, playback)));
        let Some((entry, playback)) = heads.min_by_key(|(entry, _)| entry.time_us) else { break };
        // The order of entries is the truth, so time never runs backward.
        now_us = now_us.max(entry.time_us);
        let time_us = start_unix_us.map(|start_us| now_us - start_us);
        phases.advance(now_us, sink)?;
        let own_metadata = origins[entry.context as usize].user_metadata;
        match entry.action {
            Action::Alloc | Action::Oom if own_metadata != metadata => {
                metadata = own_metadata;
                if let Some(id) = metadata_span.take() {
                    sink.end_span(id, time_us)?;
                }
                if !metadata.is_empty() {
                    metadata_span = Some(sink.begin_span(metadata, time_us, None)?);
                }
            }
            Action::Snapshot => {
                sink.timed_note(time_us, None, Body::Mark { name: "snapshot".to_owned() })?;
            }
            Action::Annotate if !own_metadata.is_empty() => {
                sink.timed_note(time_us, None, Body::Mark { name: clipped(own_metadata) })?;
            }
            Action::Unknown | Action::Workspace => unknown_entries += 1,
            _ => {}
        }
        if let Some(event) = playback.play(entry) {
            sink.event(Event { time_us, ..event })?;
        }
    }
    phases.advance(u64::MAX, sink)?;
    match unknown_entries {
        0 => Ok(()),
        count => sink.remark(format!("history entries of unknown kinds were left out: {count}")),
    }
}

/// The allocator's settings as Python would print them, and a dict as `KEY:VALUE,KEY:VALUE`.
fn settings(heap: &Heap, settings: Value) -> Vec<(String, String)> {
    let plain = |value: Value| match value {
        Value::TRUE => Some("True".to_owned()),
        Value::FALSE => Some("False".to_owned()),
        _ => (heap.text(value).map(clipped))
            .or_else(|| heap.integer(value).map(|integer| integer.to_string()))
            .or_else(|| heap.float(value).map(|float| format!("{float:?}"))),
    };
    let pairs =
        |dict: Value| heap.dict(dict).into_iter().flat_map(|d| d.pairs()).take(MAX_SETTINGS);
    let nested = |dict: Value| {
        let parts = pairs(dict).filter_map(|(k, v)| Some(format!("{}:{}", plain(k)?, plain(v)?)));
        heap.dict(dict).map(|_| clipped(&parts.collect::<Vec<_>>().join(",")))
    };
    let setting = |(key, value)| Some((plain(key)?, plain(value).or_else(|| nested(value))?));
    pairs(settings).filter_map(setting).collect()
}
