//! Seeded traces and filters for the tests that hold fast answers against plain ones.

use std::path::Path;

use poolscope_schema::chunk::BatchBuilder;
use poolscope_schema::note::{Gap, Pool};
use poolscope_schema::{
    Body, Event, Flags, Kind, Note, PoolId, Shape, Summary, Totals, TraceWriter,
};

use super::{Filter, FilterArgs};
use crate::trace::Trace;

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % bound.max(1)
    }

    pub fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == 0
    }

    fn interval(&mut self, bound: u64) -> super::Interval {
        let from = self.below(bound);
        from..=from + self.below(bound)
    }
}

/// A trace, what went into it, and a filter for it.
pub struct Case {
    pub random: Random,
    pub events: Vec<Event>,
    pub notes: Vec<Note>,
    pub trace: Trace,
    pub args: FilterArgs,
    pub pool: Option<PoolId>,
    pub filter: Filter,
}

/// Checks many cases, on pools of 1, 2 and 7 threads.
pub fn for_each_case(cases: u64, check: impl Fn(&mut Case) + Sync) {
    let pools = [1, 2, 7].map(|n| rayon::ThreadPoolBuilder::new().num_threads(n).build().unwrap());
    for seed in 0..cases {
        println!("seed {seed}");
        pools[seed as usize % 3].install(|| check(&mut Case::new(seed)));
    }
}

impl Case {
    fn new(seed: u64) -> Case {
        let mut random = Random(seed);
        let (events, notes) = history(&mut random);
        let trace = write(&events, &notes, 0, 1 + random.below(90) as usize);
        let end = events.last().map_or(1, |event| event.seq + 1);
        loop {
            let args = filter_args(&mut random, end);
            let pool = random.one_in(3).then(|| PoolId(random.below(2) as u8));
            if let Ok(filter) = args.resolve(&trace, pool.map(|id| ["heap", "gpu:0"][id.index()])) {
                return Case { random, events, notes, trace, args, pool, filter };
            }
        }
    }

    /// The same trace, with its first `outlined` events reduced to outlines.
    pub fn budgeted(&self, outlined: usize) -> Trace {
        write(&self.events, &self.notes, outlined, 40)
    }

    /// The selected events, found from the filter's arguments without any of its code.
    pub fn selected(&self) -> Vec<Event> {
        let args = &self.args;
        let within = |range: &Option<super::Interval>, value: Option<u64>| {
            range.as_ref().is_none_or(|range| value.is_some_and(|value| range.contains(&value)))
        };
        let wanted = |event: &&Event| {
            let mut around = self.trace.meta().spans.iter().filter(|span| {
                span.seqs().contains(&event.seq)
                    && (span.thread.is_none() || span.thread == event.thread)
            });
            self.pool.is_none_or(|pool| pool == event.shape.pool)
                && within(&args.seq, Some(event.seq))
                && within(&args.time, event.time_us)
                && within(&args.size, Some(event.shape.size_bytes))
                && (args.kind.is_empty() || args.kind.contains(&event.shape.kind))
                && (args.thread.is_empty() || args.thread.iter().any(|&t| event.thread == Some(t)))
                && (args.stream.is_empty() || args.stream.iter().any(|&s| event.stream == Some(s)))
                && (args.phase.is_empty() || around.clone().any(|s| args.phase.contains(&s.name)))
                && (args.step.is_none() || around.any(|span| within(&args.step, span.step)))
        };
        self.events.iter().filter(wanted).copied().collect()
    }
}

fn filter_args(random: &mut Random, end: u64) -> FilterArgs {
    FilterArgs {
        seq: random.one_in(4).then(|| random.interval(end)),
        time: random.one_in(5).then(|| random.interval(end)),
        phase: random.one_in(4).then(|| format!("phase{}", random.below(3))).into_iter().collect(),
        step: random.one_in(6).then(|| random.interval(6)),
        kind: if random.one_in(5) {
            vec![Kind::ALL[random.below(6) as usize], Kind::Allocate]
        } else {
            vec![]
        },
        size: random.one_in(5).then(|| random.interval(3000)),
        thread: random.one_in(6).then(|| random.below(3) as u32).into_iter().collect(),
        stream: random.one_in(8).then(|| random.below(2)).into_iter().collect(),
    }
}

/// Two pools, three threads, every kind, spans that nest and overlap, gaps, and times that are
/// missing or run backward.
fn history(random: &mut Random) -> (Vec<Event>, Vec<Note>) {
    let mut totals = [None, Some(1 << 30)].map(|reserved_bytes| Totals {
        allocated_bytes: 1 << 24,
        pending_bytes: 1 << 22,
        reserved_bytes,
    });
    let declare = |(index, name): (usize, &str)| {
        let (id, name, opening) = (PoolId(index as u8), name.to_owned(), totals[index]);
        Note::at(0, Body::Pool(Box::new(Pool { id, name, opening, ..Pool::default() })))
    };
    let mut notes: Vec<Note> = ["heap", "gpu:0"].into_iter().enumerate().map(declare).collect();
    let (mut events, mut open) = (Vec::new(), Vec::new());
    let (mut seq, mut time, mut thread, mut steps) = (0, 5, 0, 0);
    let odd_times = random.one_in(4);
    for _ in 0..random.below(600) {
        thread = if random.one_in(5) { random.below(3) as u32 } else { thread };
        time += random.below(3);
        let mut note =
            |body| notes.push(Note { seq, time_us: Some(time), thread: Some(thread), body });
        if random.one_in(25) {
            let step = random.one_in(3).then(|| (steps, steps += 1).0);
            let (name, thread_only) = (format!("phase{}", random.below(3)), random.one_in(5));
            open.push(seq);
            note(Body::SpanBegin { id: seq, name, step, thread_only });
        }
        if random.one_in(25) && !open.is_empty() {
            note(Body::SpanEnd { id: open.remove(random.below(open.len() as u64) as usize) });
        }
        if random.one_in(200) {
            note(Body::Gap(Gap { events: Some(7), cause: "a full ring".to_owned() }));
            seq += 7;
        }
        let kind =
            Kind::ALL[if random.one_in(8) { random.below(6) } else { random.below(2) } as usize];
        let size_bytes = if random.one_in(2) { 64 << random.below(6) } else { random.below(4000) };
        let shape = Shape {
            flags: Flags::NONE.with(Flags::PENDING, kind == Kind::Free && random.one_in(9)),
            block_bytes: size_bytes.next_multiple_of(16),
            ..Shape::new(PoolId(u8::from(random.one_in(3))), kind, size_bytes)
        };
        let own = &mut totals[shape.pool.index()];
        *own = own.after(&shape);
        if random.one_in(60) {
            own.reserved_bytes = (!random.one_in(4)).then(|| (1 << 30) + random.below(1 << 20));
        }
        let odd = odd_times && random.one_in(30);
        events.push(Event {
            seq,
            shape,
            totals: *own,
            address: Some(4096 + 16 * random.below(40)),
            time_us: if odd { random.one_in(2).then(|| time - 4) } else { Some(time) },
            thread: Some(thread),
            stream: (shape.pool.0 == 1).then(|| random.below(2)),
            ..Event::default()
        });
        seq += 1;
    }
    (events, notes)
}

fn write(events: &[Event], notes: &[Note], outlined: usize, chunk_events: usize) -> Trace {
    let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(chunk_events);
    notes.iter().for_each(|note| writer.note(note).unwrap());
    let mut builder = BatchBuilder::default();
    for stretch in events[..outlined].chunks(chunk_events) {
        for event in stretch {
            builder.skip_to(event.seq);
            builder.push(event);
        }
        writer.outline(&Summary::of(builder.batch())).unwrap();
        builder.clear();
    }
    events[outlined..].iter().for_each(|event| writer.event(event).unwrap());
    Trace::from_bytes(Path::new("random.pscope"), writer.finish().unwrap()).unwrap()
}

/// What `events` amount to, the slow way.
pub fn plain_stats<'a>(events: impl Iterator<Item = &'a Event> + Clone) -> super::Stats {
    let totals = || events.clone().map(|event| event.totals);
    let peak_bytes = totals().map(|totals| totals.allocated_bytes).max();
    let peak = events.clone().find(|event| Some(event.totals.allocated_bytes) == peak_bytes);
    super::Stats {
        counts: Kind::ALL
            .map(|kind| events.clone().filter(|e| e.shape.kind == kind).count() as u64),
        least_allocated_bytes: totals().map(|totals| totals.allocated_bytes).min(),
        least_reserved_bytes: totals().filter_map(|totals| totals.reserved_bytes).min(),
        peak_allocated: peak.map(|event| poolscope_schema::chunk::Peak {
            bytes: event.totals.allocated_bytes,
            seq: event.seq,
            time_us: event.time_us,
        }),
        peak_active_bytes: totals().map(|totals| totals.active_bytes()).max(),
        peak_reserved_bytes: totals().filter_map(|totals| totals.reserved_bytes).max(),
        closing: totals().last(),
    }
}
