//! Seeded heaps, as traces: caches that fill at various speeds, churn, and perhaps one leak.

use std::collections::VecDeque;
use std::path::Path;

use poolscope::trace::Trace;
use poolscope_schema::fact::{Contents, Description, FactNote};
use poolscope_schema::note::{Frame, FrameRef, Pool, Sample, Stack, StackMode};
use poolscope_schema::{
    Body, Event, Fact, Kind, Note, PoolId, Shape, StackId, Totals, TraceWriter,
};

use crate::series::Random;

pub const LEAK: &str = "leak";
const REQUESTS: u32 = 3000;
const INTERVAL_BYTES: u64 = 64 << 10;

const LIGHT_INTERVAL_BYTES: u64 = 512 << 10;
const REQUEST_US: u64 = 10_000;
/// RSS is sampled twice a second.
const REQUESTS_TO_A_SAMPLE: u32 = 50;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recording {
    /// Every event. Three in four heaps have sampled stacks.
    Exact,
    Light,
    /// A light heap whose recording begins when the caches have long been in use.
    Attached,
}

#[derive(Clone, Copy)]
struct Block {
    address: u64,
    bytes: u64,
    /// What its events stand for, or 0 if it has none.
    weight_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
enum Policy {
    /// Once it is full, each new entry replaces the oldest.
    Oldest,
    /// Each new entry takes a random slot, and replaces what is there.
    Random,
    /// Each key is stored the first time that it is asked for, and never freed.
    Memo,
    /// Entries last for a random time, as sessions do.
    Expiring,
    /// It is emptied whenever it is full.
    Flushed,
}

struct Cache {
    policy: Policy,
    slots: Vec<Option<Block>>,
    queue: VecDeque<Block>,
    entry_bytes: f64,
}

impl Cache {
    /// Its slots are as many as the requests that it takes to fill, or to get two thirds full.
    fn new(random: &mut Random) -> Cache {
        let (policy, fastest, slowest) = [
            (Policy::Oldest, 0.03, 0.9),
            (Policy::Random, 0.03, 1.5),
            (Policy::Memo, 0.03, 1.0),
            (Policy::Expiring, 0.01, 0.5),
            (Policy::Flushed, 0.03, 0.3),
        ][random.between(0.0, 5.0) as usize];
        let slots = vec![None; (random.scaled(fastest, slowest) * f64::from(REQUESTS)) as usize];
        Cache { policy, slots, queue: VecDeque::new(), entry_bytes: random.scaled(16e3, 256e3) }
    }

    fn put(&mut self, site: u32, heap: &mut Heap) {
        let size = (self.entry_bytes * heap.random.between(0.5, 1.5)) as u64;
        let (room, slot) =
            (self.slots.len(), heap.random.between(0.0, self.slots.len() as f64) as usize);
        match self.policy {
            Policy::Memo if self.slots[slot].is_some() => {}
            Policy::Memo | Policy::Random => {
                self.slots[slot].take().into_iter().for_each(|old| heap.free(old));
                self.slots[slot] = Some(heap.allocate(site, size));
            }
            policy => {
                let gone = match policy {
                    Policy::Oldest => 0..usize::from(self.queue.len() == room),
                    Policy::Flushed if self.queue.len() == room => 0..room,
                    Policy::Expiring if slot < self.queue.len() => slot..slot + 1,
                    _ => 0..0,
                };
                self.queue.drain(gone).for_each(|old| heap.free(old));
                self.queue.push_back(heap.allocate(site, size));
            }
        }
    }
}

struct Heap<'a> {
    writer: TraceWriter<Vec<u8>>,
    random: &'a mut Random,
    is_sampled: bool,
    is_light: bool,
    is_recording: bool,
    live_bytes: u64,
    seq: u64,
    time_us: u64,
    totals: Totals,
}

impl Heap<'_> {
    fn event(&mut self, kind: Kind, block: Block, stack: Option<StackId>) {
        if block.weight_bytes == 0 {
            return;
        }
        let shape =
            Shape { block_bytes: block.weight_bytes, ..Shape::new(PoolId(0), kind, block.bytes) };
        self.totals = self.totals.after(&shape);
        let (seq, totals, address, time_us) =
            (self.seq, self.totals, Some(block.address), Some(self.time_us));
        let event = Event { seq, shape, totals, address, time_us, stack, ..Default::default() };
        self.writer.event(&event).unwrap();
        self.seq += 1;
    }

    fn allocate(&mut self, site: u32, bytes: u64) -> Block {
        let chance = |interval_bytes: u64| 1.0 - (-(bytes as f64) / interval_bytes as f64).exp();
        let weight_bytes = match chance(LIGHT_INTERVAL_BYTES) {
            _ if !self.is_recording => 0,
            _ if !self.is_light || bytes >= LIGHT_INTERVAL_BYTES => bytes,
            chance if self.random.between(0.0, 1.0) < chance => (bytes as f64 / chance) as u64,
            _ => 0,
        };
        let has_stack = !self.is_sampled || self.random.between(0.0, 1.0) < chance(INTERVAL_BYTES);
        let block = Block { address: 16 * (self.seq + 1), bytes, weight_bytes };
        self.event(Kind::Allocate, block, has_stack.then_some(StackId(site)));
        self.live_bytes += bytes;
        block
    }

    fn free(&mut self, block: Block) {
        self.event(Kind::Free, block, None);
        self.live_bytes -= block.bytes;
    }

    fn note(&mut self, body: Body) {
        self.writer
            .note(&Note { time_us: Some(self.time_us), ..Note::at(self.seq, body) })
            .unwrap();
    }

    fn begin_recording(&mut self) {
        (self.is_recording, self.totals.allocated_bytes) = (true, self.live_bytes);
        let stacks = match self.is_sampled {
            true => StackMode::Sampled { interval_bytes: INTERVAL_BYTES },
            false => StackMode::All,
        };
        self.note(Body::Pool(Box::new(Pool {
            name: "heap".into(),
            stacks,
            opening: self.totals,
            ..Default::default()
        })));
        let mut description = Description::default();
        description.contents = Contents::Heap;
        description.sample_interval_bytes = self.is_light.then_some(LIGHT_INTERVAL_BYTES);
        self.writer.fact(&FactNote::at(0, Fact::Description(description))).unwrap();
        for (id, function) in (0..).zip([LEAK, "request", "first", "second", "third"]) {
            let (function, file) = (function.to_owned(), "/src/service.py".to_owned());
            self.note(Body::Frame(Frame { id, function, file, line: Some(id + 1) }));
            self.note(Body::Stack(Stack {
                id: StackId(id),
                frames: vec![FrameRef::Source(id)],
                truncated: false,
            }));
        }
    }
}

/// A heap with one to three caches, and a description of it. It lasts for 30 s.
///
/// The leak is of 2 to 20 MiB, and so is mostly far smaller than the caches. A light heap takes too few
/// samples of that, so its leak is of 10 to 100 MiB. In a third of the
/// heaps that have one, its site also makes the requests' short-lived blocks.
pub fn heap(recording: Recording, has_leak: bool, random: &mut Random) -> (Trace, String) {
    let mut caches: Vec<Cache> =
        (0..random.between(1.0, 4.0) as u32).map(|_| Cache::new(random)).collect();
    let is_light = recording != Recording::Exact;
    let is_sampled = random.between(0.0, 1.0) < 0.75 && !is_light;
    let (leak_bytes, leak_chance) = (
        random.scaled(2.0, 20.0) * if is_light { 5.0 } else { 1.0 } * 1048576.0,
        random.scaled(0.03, 0.5),
    );
    let request_site = u32::from(!has_leak || random.between(0.0, 3.0) >= 1.0);
    let policies: Vec<_> =
        caches.iter().map(|c| (c.policy, c.slots.len(), c.entry_bytes as u64)).collect();
    let description = format!(
        "{policies:?}, sampled {is_sampled}, leak {}",
        u64::from(has_leak) * leak_bytes as u64
    );

    let (writer, totals) = (TraceWriter::new(Vec::new()), Totals::default());
    let mut heap = Heap {
        writer,
        random,
        is_sampled,
        is_light,
        is_recording: false,
        live_bytes: 0,
        seq: 0,
        time_us: 0,
        totals,
    };
    let (mut in_flight, mut rss_bytes) = (VecDeque::new(), 0);
    let earlier = if recording == Recording::Attached { 8 * REQUESTS } else { 0 };
    for request in 0..earlier + REQUESTS {
        heap.time_us = u64::from(request.saturating_sub(earlier)) * REQUEST_US;
        if request == earlier {
            heap.begin_recording();
        }
        // An allocator gives little back.
        rss_bytes = heap.live_bytes.max(rss_bytes);
        if heap.is_recording && is_light && request % REQUESTS_TO_A_SAMPLE == 0 {
            heap.note(Body::Sample(Box::new(Sample {
                rss_bytes: Some(rss_bytes),
                ..Sample::default()
            })));
        }
        let bytes = heap.random.scaled(100.0, 500e3) as u64;
        in_flight.push_back(heap.allocate(request_site, bytes));
        (2..).zip(&mut caches).for_each(|(site, cache)| cache.put(site, &mut heap));
        if has_leak && heap.random.between(0.0, 1.0) < leak_chance {
            heap.allocate(0, (leak_bytes / leak_chance / f64::from(REQUESTS)) as u64);
        }
        while in_flight.len() as f64 > heap.random.between(0.0, 30.0) {
            in_flight.pop_front().into_iter().for_each(|block| heap.free(block));
        }
    }
    (
        Trace::from_bytes(Path::new("heap.pscope"), heap.writer.finish().unwrap()).unwrap(),
        description,
    )
}
