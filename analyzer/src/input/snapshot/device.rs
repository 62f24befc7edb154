//! One device's part of a snapshot: the state at the end, and the history that led there.

use std::collections::BTreeMap;

use foldhash::HashSet;
use poolscope_schema::Flags;
use poolscope_schema::note::{Block, Segment};

use super::catalog::{Catalog, Origin};
use super::entries::{Action, Entry, Records, count, pointer, word};
use crate::input::fault::{Fault, Result};
use crate::input::pickle::{Dict, Heap, Pickle, Value};
use crate::input::sink::Sink;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Gpu(u64),
    PinnedHost,
}

#[derive(Default)]
pub struct Device<'a> {
    pub segments: Vec<Segment>,
    /// Allocated and pending blocks.
    pub blocks: Vec<Block>,
    /// Each of these is an entry.
    pub entries: &'a [Value],
    /// Of the segments, those of Ascend's workspaces.
    pub workspace_bytes: u64,
}

/// A device's entries, oldest first.
#[derive(Clone, Copy)]
pub struct History<'a> {
    pub entries: &'a [Value],
    pub records: &'a Records,
    /// By [`Entry::context`].
    pub origins: &'a [Origin<'a>],
}

impl<'a> History<'a> {
    pub fn len(self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<&'a Entry> {
        self.records.entry(*self.entries.get(index)?)
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = (usize, &'a Entry)> {
        (0..self.len()).filter_map(move |index| Some((index, self.get(index)?)))
    }

    #[inline]
    pub fn origin(self, entry: &Entry) -> &'a Origin<'a> {
        &self.origins[entry.context as usize]
    }
}

fn refuse(cause: impl Into<String>) -> Fault {
    Fault::NotASnapshot { cause: cause.into() }
}

/// The devices that have segments or a history.
pub fn devices<'a>(
    pickle: &'a Pickle,
    records: &Records,
    catalog: &mut Catalog,
    sink: &mut Sink,
) -> Result<BTreeMap<Place, Device<'a>>> {
    let heap = &pickle.heap;
    let top = heap.dict(pickle.root);
    let list = |key: Value| match top.map_or(Value::NONE, |top| top.get(key)) {
        Value::NONE => Ok(None),
        value => heap.list(value).map(Some).ok_or_else(|| {
            refuse(format!("its `{}` is not a list", heap.text(key).unwrap_or_default()))
        }),
    };
    // `torch.cuda.memory_snapshot()` gives the list of segments alone.
    let (segments, traces) =
        (heap.list(pickle.root).or(list(word::SEGMENTS)?), list(word::DEVICE_TRACES)?);
    if segments.is_none() && traces.is_none() {
        return Err(refuse("it has neither `segments` nor `device_traces`"));
    }

    let mut reader = Reader { heap, catalog, sink, items_left: pickle.size_bytes };
    let mut devices = BTreeMap::<Place, Device>::new();
    let on_gpus = segments.into_iter().flatten().map(|segment| (segment, false));
    let on_host = list(word::HOST_SEGMENTS)?.into_iter().flatten().map(|segment| (segment, true));
    for (&segment, is_host) in on_gpus.chain(on_host) {
        let segment = heap.dict(segment).ok_or_else(|| refuse("a segment is not a dict"))?;
        let place = match heap.integer(segment.get(word::DEVICE)).unwrap_or(0).try_into() {
            Ok(index) if !is_host => Place::Gpu(index),
            _ => Place::PinnedHost,
        };
        reader.segment(segment, devices.entry(place).or_default())?;
    }

    let on_gpus = (0..).map(Place::Gpu).zip(traces.into_iter().flatten().map(|&t| heap.list(t)));
    let on_host = list(word::HOST_TRACES)?.map(|entries| (Place::PinnedHost, Some(entries)));
    for (place, entries) in on_gpus.chain(on_host) {
        let entries = entries.ok_or_else(|| refuse("a device's history is not a list"))?;
        reader.spend(entries.len())?;
        let is_incomplete =
            |&entry| records.entry(entry).is_none_or(|e| e.action == Action::Incomplete);
        if let Some(index) = entries.iter().position(is_incomplete) {
            return Err(refuse(format!("history entry {index} lacks its action, address or size")));
        }
        // Each earlier snapshot leaves an entry on every device, also on those that are not used.
        let is_work = |&entry| records.entry(entry).is_some_and(|e| e.action != Action::Snapshot);
        if entries.iter().any(is_work) || devices.contains_key(&place) {
            let device = devices.entry(place).or_default();
            device.entries = entries;
            reader.set_workspaces_apart(device, records)?;
        }
    }
    Ok(devices)
}

struct Reader<'a, 'b> {
    heap: &'a Heap,
    catalog: &'a mut Catalog<'b>,
    sink: &'a mut Sink,
    /// A list can be shared many times over. No honest file has more items than bytes.
    items_left: u64,
}

impl Reader<'_, '_> {
    fn spend(&mut self, items: usize) -> Result<()> {
        self.items_left = self.items_left.checked_sub(items as u64).ok_or_else(|| {
            Fault::over_limit("the number of blocks and entries", "one for each byte of the pickle")
        })?;
        Ok(())
    }

    /// Ascend lists another allocator's workspaces among the segments, and puts three entries for
    /// each ahead of the history. They never happened: the block is not freed, yet listed as free.
    fn set_workspaces_apart(&mut self, device: &mut Device, records: &Records) -> Result<()> {
        const MADE_UP: [Action; 3] = [Action::Workspace, Action::SegmentAlloc, Action::Alloc];
        let mut addresses = HashSet::default();
        while let Some((first, rest)) = device.entries.split_first_chunk::<3>()
            && let [Some(a), Some(b), Some(c)] = first.map(|entry| records.entry(entry))
            && [a.action, b.action, c.action] == MADE_UP
        {
            addresses.insert(a.address);
            device.entries = rest;
        }
        for segment in device.segments.iter_mut().filter(|own| addresses.contains(&own.address)) {
            segment.private_pool = Some(self.catalog.workspace_pool(self.sink)?);
            device.workspace_bytes = device.workspace_bytes.saturating_add(segment.size_bytes);
        }
        Ok(())
    }

    fn segment(&mut self, fields: Dict, device: &mut Device) -> Result<()> {
        let heap = self.heap;
        let extent =
            pointer(heap, fields.get(word::ADDRESS)).zip(count(heap, fields.get(word::TOTAL_SIZE)));
        let (address, size_bytes) =
            extent.ok_or_else(|| refuse("a segment lacks its `address` or `total_size`"))?;
        let stream = pointer(heap, fields.get(word::STREAM));
        device.segments.push(Segment {
            address,
            size_bytes,
            flags: Flags::NONE
                .with(Flags::SMALL, fields.get(word::SEGMENT_TYPE) == word::SMALL)
                .with(Flags::EXPANDABLE, fields.get(word::IS_EXPANDABLE) == Value::TRUE),
            seq: None,
            stream,
            private_pool: self
                .catalog
                .private_pool(fields.get(word::SEGMENT_POOL_ID), self.sink)?,
        });

        let blocks = heap.list(fields.get(word::BLOCKS)).unwrap_or_default();
        self.spend(blocks.len())?;
        let mut next_address = address;
        for &block in blocks {
            let sized = heap.dict(block).and_then(|b| Some((b, count(heap, b.get(word::SIZE))?)));
            let (block, block_bytes) = sized.ok_or_else(|| refuse("a block lacks its `size`"))?;
            let address = pointer(heap, block.get(word::ADDRESS)).unwrap_or(next_address);
            next_address = address.saturating_add(block_bytes);
            let is_pending = match block.get(word::STATE) {
                word::INACTIVE => continue,
                state => [word::ACTIVE_PENDING_FREE, word::ACTIVE_AWAITING_FREE].contains(&state),
            };
            // PyTorch 2.0 keeps the request and its stack in a list, of which the first is current.
            let past = heap.list(block.get(word::HISTORY)).and_then(|all| heap.dict(*all.first()?));
            let either = |own, in_past| match (block.get(own), past) {
                (Value::NONE, Some(past)) => past.get(in_past),
                (value, _) => value,
            };
            let requested = count(heap, either(word::REQUESTED_SIZE, word::REAL_SIZE));
            device.blocks.push(Block {
                address,
                size_bytes: requested.filter(|&bytes| bytes > 0).unwrap_or(block_bytes),
                block_bytes,
                flags: Flags::NONE.with(Flags::PENDING, is_pending),
                stream,
                stack: self.catalog.stack(either(word::FRAMES, word::FRAMES), self.sink)?,
                ..Default::default()
            });
        }
        Ok(())
    }
}
