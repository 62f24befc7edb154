//! The two things that a snapshot has by the million, history entries and annotations, packed as
//! the pickle reader completes them.

use foldhash::HashMap;

use crate::input::pickle::{Collector, Dict, Heap, Value};

macro_rules! words {
    ($($name:ident = $text:literal,)*) => {
        const WORDS: &[&str] = &[$($text),*];

        /// The strings that mean something in a snapshot.
        pub mod word {
            use super::Value;

            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Index { $($name),* }
            $(pub const $name: Value = Value::word(Index::$name as usize);)*
        }
    };
}

words! {
    SEGMENTS = "segments", DEVICE_TRACES = "device_traces", HOST_SEGMENTS = "host_segments",
    HOST_TRACES = "host_traces", ALLOCATOR_SETTINGS = "allocator_settings",
    EXTERNAL_ANNOTATIONS = "external_annotations",
    DEVICE = "device", ADDRESS = "address", TOTAL_SIZE = "total_size", STREAM = "stream",
    SEGMENT_TYPE = "segment_type", SMALL = "small", SEGMENT_POOL_ID = "segment_pool_id",
    IS_EXPANDABLE = "is_expandable", BLOCKS = "blocks",
    SIZE = "size", REQUESTED_SIZE = "requested_size", STATE = "state", HISTORY = "history",
    REAL_SIZE = "real_size", INACTIVE = "inactive", ACTIVE_PENDING_FREE = "active_pending_free",
    ACTIVE_AWAITING_FREE = "active_awaiting_free",
    FRAMES = "frames", FILENAME = "filename", LINE = "line", NAME = "name",
    ACTION = "action", ADDR = "addr", DEVICE_FREE = "device_free", TIME_US = "time_us",
    POOL_ID = "pool_id", USER_METADATA = "user_metadata", STAGE = "stage", START = "START",
    ALLOC = "alloc", FREE = "free", FREE_REQUESTED = "free_requested",
    FREE_COMPLETED = "free_completed", SEGMENT_ALLOC = "segment_alloc",
    SEGMENT_FREE = "segment_free", SEGMENT_MAP = "segment_map", SEGMENT_UNMAP = "segment_unmap",
    OOM = "oom", SNAPSHOT = "snapshot", ANNOTATE = "annotate",
    WORKSPACE_SNAPSHOT = "workspace_snapshot",
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Oom,
    Snapshot,
    Annotate,
    /// Ascend's: announces a workspace, with a made-up `segment_alloc` and `alloc` behind it.
    Workspace,
    /// An action of a later version or a fork.
    Unknown,
    /// A known action without its address or its size.
    Incomplete,
}

#[derive(Clone, Copy)]
pub struct Entry {
    /// For [`Action::Oom`], the device's free bytes, or `u64::MAX`.
    pub address: u64,
    pub size_bytes: u64,
    /// Since the epoch; 0 if the file does not say.
    pub time_us: u64,
    /// An index into [`Records::contexts`].
    pub context: u32,
    pub action: Action,
}

/// The parts of an entry that repeat.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Context {
    pub frames: Value,
    pub stream: Value,
    pub pool_id: Value,
    pub user_metadata: Value,
}

pub struct Annotation {
    pub name: Value,
    pub device: Value,
    pub is_start: bool,
    pub time_us: u64,
}

/// Entries have even record numbers, and annotations odd ones.
#[derive(Default)]
pub struct Records {
    entries: Vec<Entry>,
    annotations: Vec<Annotation>,
    pub contexts: Vec<Context>,
    context_indices: HashMap<Context, u32>,
}

impl Records {
    #[inline]
    pub fn entry(&self, value: Value) -> Option<&Entry> {
        self.entries.get(value.record().filter(|number| number % 2 == 0)? / 2)
    }

    pub fn annotation(&self, value: Value) -> Option<&Annotation> {
        self.annotations.get(value.record().filter(|number| number % 2 == 1)? / 2)
    }
}

impl Collector for Records {
    const WORDS: &[&str] = WORDS;

    fn take(&mut self, dict: Dict, heap: &Heap) -> Option<usize> {
        let [mut action, mut stage, mut address, mut size, mut time] = [Value::NONE; 5];
        let [mut frames, mut stream, mut pool_id, mut user_metadata] = [Value::NONE; 4];
        let mut device_free = Value::NONE;
        for (key, value) in dict.pairs() {
            match key {
                word::ACTION => action = value,
                word::STAGE => stage = value,
                word::ADDR => address = value,
                word::DEVICE_FREE => device_free = value,
                word::SIZE => size = value,
                word::TIME_US => time = value,
                word::FRAMES => frames = value,
                word::STREAM => stream = value,
                word::POOL_ID => pool_id = value,
                word::USER_METADATA => user_metadata = value,
                _ => {}
            }
        }
        let time_us = count(heap, time).unwrap_or(0);
        if action == Value::NONE {
            if stage == Value::NONE || time == Value::NONE {
                return None;
            }
            let (name, device) = (dict.get(word::NAME), dict.get(word::DEVICE));
            let is_start = stage == word::START;
            self.annotations.push(Annotation { name, device, is_start, time_us });
            return Some(self.annotations.len() * 2 - 1);
        }

        let context = Context { frames, stream, pool_id, user_metadata };
        let context = *self.context_indices.entry(context).or_insert_with(|| {
            self.contexts.push(context);
            (self.contexts.len() - 1) as u32
        });
        let (action, address, size_bytes) =
            match (action_named(action), pointer(heap, address), count(heap, size)) {
                (Action::Oom, _, Some(size)) => {
                    (Action::Oom, count(heap, device_free).unwrap_or(u64::MAX), size)
                }
                (action @ (Action::Unknown | Action::Snapshot | Action::Annotate), ..) => {
                    (action, 0, 0)
                }
                (action, Some(address), Some(size)) => (action, address, size),
                _ => (Action::Incomplete, 0, 0),
            };
        self.entries.push(Entry { address, size_bytes, time_us, context, action });
        Some(self.entries.len() * 2 - 2)
    }

    fn held_bytes(&self) -> usize {
        size_of_val(&*self.entries)
            + size_of_val(&*self.annotations)
            + 3 * size_of_val(&*self.contexts)
    }
}

fn action_named(name: Value) -> Action {
    match name {
        word::ALLOC => Action::Alloc,
        word::FREE_REQUESTED | word::FREE => Action::FreeRequested,
        word::FREE_COMPLETED => Action::FreeCompleted,
        word::SEGMENT_ALLOC => Action::SegmentAlloc,
        word::SEGMENT_FREE => Action::SegmentFree,
        word::SEGMENT_MAP => Action::SegmentMap,
        word::SEGMENT_UNMAP => Action::SegmentUnmap,
        word::OOM => Action::Oom,
        word::SNAPSHOT => Action::Snapshot,
        word::ANNOTATE => Action::Annotate,
        word::WORKSPACE_SNAPSHOT => Action::Workspace,
        _ => Action::Unknown,
    }
}

/// An integer that cannot be negative.
#[inline]
pub fn count(heap: &Heap, value: Value) -> Option<u64> {
    heap.integer(value)?.try_into().ok()
}

/// An address or a handle, which some writers give as a signed number.
#[inline]
pub fn pointer(heap: &Heap, value: Value) -> Option<u64> {
    heap.integer(value).map(|integer| integer as u64)
}
