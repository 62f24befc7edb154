//! A made-up program on the model allocator, recorded as PyTorch would record it.

use std::path::Path;

use poolscope::diagnose::why::{Parts, Request as Query, Why};
use poolscope::replay::caching::{Caching, DriverCall, MIB, TieBreak};
use poolscope::replay::policy::{Device, Lane, Policy, Request};
use poolscope::replay::{Comparison, Question};
use poolscope::scan::Progress;
use poolscope::schema::live::LiveSet;
use poolscope::schema::note::{CheckpointReason, Frame, FrameRef, Pool, Stack, StackMode};
use poolscope::schema::{
    Body, Event, Flags, Kind, Note, PoolId, Shape, StackId, Totals, TraceWriter,
};
use poolscope::trace::Trace;

pub struct Job {
    model: Caching,
    conf: String,
    pub variable: &'static str,
    device: Device,
    lanes: Vec<Lane>,
    /// Where requests go from now on.
    pub lane: Lane,
    /// The line that makes requests from now on.
    pub line: u32,
    /// Each request's event, by slot.
    requests: Vec<Event>,
    pending: Vec<u32>,
    totals: Totals,
    pub events: Vec<Event>,
    pub failures: u64,
    history_begins: usize,
}

/// What a recording keeps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    Snapshot,
    /// Addresses, block sizes and totals alone.
    Profiler,
}

impl Job {
    pub fn new(conf: &str, capacity_mib: u64, tie_break: TieBreak) -> Job {
        let mut job = Job {
            model: Caching::new(conf.parse().unwrap(), tie_break),
            conf: conf.to_owned(),
            variable: "PYTORCH_CUDA_ALLOC_CONF",
            device: Device::of(capacity_mib * MIB),
            lanes: Vec::new(),
            lane: Lane::default(),
            line: 1,
            requests: Vec::new(),
            pending: Vec::new(),
            totals: Totals { reserved_bytes: Some(0), ..Default::default() },
            events: Vec::new(),
            failures: 0,
            history_begins: 0,
        };
        job.model.take_journal();
        job.set_device(|_| ());
        job
    }

    pub fn run(conf: &str, capacity_mib: u64, program: impl FnOnce(&mut Job)) -> Job {
        let mut job = Job::new(conf, capacity_mib, TieBreak::default());
        program(&mut job);
        job
    }

    /// As recent versions do for a `MemPool`.
    pub fn let_pool_flush(&mut self, private_pool: u32) {
        self.model.flushing_pools.insert(private_pool);
    }

    pub fn set_device(&mut self, change: impl FnOnce(&mut Device)) {
        change(&mut self.device);
        self.model.set_device(self.device, 0);
    }

    /// Leaves what has happened so far out of the recording.
    pub fn begin_history(&mut self) {
        self.history_begins = self.events.len();
    }

    pub fn take(&mut self, mib: u64) -> u32 {
        self.take_bytes(mib * MIB)
    }

    pub fn take_bytes(&mut self, size_bytes: u64) -> u32 {
        if !self.lanes.contains(&self.lane) {
            self.lanes.push(self.lane);
            self.model.add_lane(self.lane);
        }
        let lane = self.lanes.iter().position(|&lane| lane == self.lane).unwrap() as u16;
        let slot = self.requests.len() as u32;
        self.model.allocate(slot, Request { size_bytes, lane });
        self.note_side_effects();
        let rounded = Shape::new(PoolId(0), Kind::Failed, self.model.settings().round(size_bytes));
        let mut event = Event { stack: Some(StackId(self.line)), ..event(rounded, self.lane) };
        if let Some((address, block_bytes)) = self.model.block(slot) {
            event.shape = Shape { kind: Kind::Allocate, size_bytes, block_bytes, ..rounded };
            event.address = Some(address);
        } else {
            event.device_free_bytes =
                Some(self.device.capacity_bytes - self.model.usage().reserved_bytes);
            self.failures += 1;
        }
        self.requests.push(event);
        self.push(event);
        slot
    }

    /// Also completes a deferred free.
    pub fn free(&mut self, slot: u32) {
        if self.model.block(slot).is_some() {
            let was_pending = self.pending.contains(&slot);
            self.pending.retain(|&other| other != slot);
            self.push_free(
                slot,
                if was_pending { Kind::FreeCompleted } else { Kind::Free },
                Flags::NONE,
            );
            self.model.free(slot);
        }
    }

    pub fn defer(&mut self, slot: u32) {
        if self.model.block(slot).is_some() && !self.pending.contains(&slot) {
            self.push_free(slot, Kind::Free, Flags::PENDING);
            self.pending.push(slot);
            self.model.defer(slot);
        }
    }

    pub fn empty_cache(&mut self) {
        self.model.empty_cache();
        self.note_side_effects();
    }

    pub fn last_request_failed(&self) -> bool {
        self.requests.last().unwrap().shape.kind == Kind::Failed
    }

    pub fn peak_reserved_bytes(&self) -> u64 {
        let requests = self
            .events
            .iter()
            .filter(|event| matches!(event.shape.kind, Kind::Allocate | Kind::Failed));
        requests.filter_map(|event| event.totals.reserved_bytes).max().unwrap()
    }

    pub fn trace(&self, form: Form) -> Trace {
        let bare = form == Form::Profiler;
        let (before, history) = self.events.split_at(self.history_begins);
        let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(500);
        let mut note = |body| writer.note(&Note::at(0, body)).unwrap();
        let empty = Totals { reserved_bytes: Some(0), ..Default::default() };
        let settings = [(self.variable.to_owned(), self.conf.clone())];
        note(Body::Pool(Box::new(Pool {
            name: "gpu:0".into(),
            allocator: "pytorch-caching".into(),
            opening: before.last().map_or(empty, |event| event.totals),
            has_request_sizes: !bare,
            stacks: StackMode::All,
            settings: settings.into_iter().filter(|_| !bare).collect(),
            ..Default::default()
        })));
        for id in 1..10 {
            note(Body::Frame(Frame {
                id,
                function: "step".into(),
                file: "train.py".into(),
                line: Some(id),
            }));
            note(Body::Stack(Stack {
                id: StackId(id),
                frames: vec![FrameRef::Source(id)],
                truncated: false,
            }));
            note(Body::PrivatePool { id, name: format!("({id}, 0)") });
        }
        if !bare && !before.is_empty() {
            let mut live = LiveSet::default();
            for event in before {
                live.apply(event);
            }
            for mut part in live.checkpoint(PoolId(0), CheckpointReason::Opening, |_| true) {
                part.blocks.iter_mut().for_each(|block| block.seq = None);
                part.segments.iter_mut().for_each(|segment| segment.seq = None);
                note(Body::Checkpoint(Box::new(part)));
            }
        }
        let kept = |event: &&Event| {
            !bare || matches!(event.shape.kind, Kind::Allocate | Kind::Free | Kind::Failed)
        };
        for (seq, event) in (0..).zip(history.iter().filter(kept)) {
            let mut event = Event { seq, time_us: Some(seq * 100), ..*event };
            if bare {
                event.shape = Shape::new(PoolId(0), event.shape.kind, event.shape.block_bytes);
                event.totals.pending_bytes = 0;
                event =
                    Event { stream: None, private_pool: None, device_free_bytes: None, ..event };
            }
            writer.event(&event).unwrap();
        }
        Trace::from_bytes(Path::new("made"), writer.finish().unwrap()).unwrap()
    }

    fn note_side_effects(&mut self) {
        for slot in self.pending.clone() {
            if self.model.block(slot).is_none() {
                self.pending.retain(|&other| other != slot);
                self.push_free(slot, Kind::FreeCompleted, Flags::NONE);
            }
        }
        for call in self.model.take_journal() {
            let (kind, extent) = match call {
                DriverCall::Reserve(extent) => (Kind::SegmentReserved, extent),
                DriverCall::Release(extent) => (Kind::SegmentReleased, extent),
            };
            let flags = Flags::NONE
                .with(Flags::SMALL, extent.small)
                .with(Flags::EXPANDABLE, extent.expandable);
            let shape = Shape { flags, ..Shape::new(PoolId(0), kind, extent.size_bytes) };
            self.push(Event {
                address: Some(extent.address),
                ..event(shape, self.lanes[usize::from(extent.lane)])
            });
        }
    }

    fn push_free(&mut self, slot: u32, kind: Kind, flags: Flags) {
        let born = self.requests[slot as usize];
        self.push(Event {
            shape: Shape { flags, ..Shape::new(PoolId(0), kind, born.shape.block_bytes) },
            ..born
        });
    }

    fn push(&mut self, event: Event) {
        self.totals = self.totals.after(&event.shape);
        self.events.push(Event { totals: self.totals, ..event });
    }
}

fn event(shape: Shape, lane: Lane) -> Event {
    Event {
        shape,
        stream: Some(lane.stream),
        private_pool: lane.private_pool,
        ..Default::default()
    }
}

/// The report and its text. Every account in it is checked to add up.
pub fn why(trace: &Trace, query: &Query) -> (Why, String) {
    let why = Why::of(trace, query, &Progress::default()).unwrap();
    let text = poolscope::render::why::text(&why);
    println!("{text}\n{:?}", why.remarks);
    for account in why.ooms.iter().map(|oom| &oom.account).chain(&why.peak) {
        let parts: &Parts = &account.parts;
        let known = [parts.rounding_bytes, parts.outside_pool_bytes, parts.free_bytes];
        let rest = parts.idle_bytes() + parts.beyond_cap_bytes + parts.outside_or_free_bytes;
        assert_eq!(
            parts.live_bytes + parts.pending_bytes + known.iter().flatten().sum::<u64>() + rest,
            parts.total_bytes
        );
    }
    (why, text.split_whitespace().collect::<Vec<_>>().join(" "))
}

pub fn compare(
    trace: &Trace,
    confs: &[&str],
    capacity_bytes: Option<u64>,
    quick: bool,
) -> Comparison {
    let confs = confs.iter().map(|conf| (conf.to_string(), conf.parse().unwrap())).collect();
    let question = Question { confs, capacity_bytes, quick, curves: false };
    Comparison::of(trace, &trace.meta().pools[0], &question, &Progress::default()).unwrap()
}
