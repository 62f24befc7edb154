//! Writes intact traces of made-up histories: mostly plausible, so that the analyses go deep, with
//! frees of nothing, overlapping blocks and numbers at the edges of their range mixed in.

use poolscope::schema::chunk::BatchBuilder;
use poolscope::schema::note::*;
use poolscope::schema::{Event, Flags, Kind, PoolId, Shape, StackId, Summary, Totals, TraceWriter};

use crate::dice::Dice;

/// One ordinary trace, for targets that fuzz something else.
pub fn plain() -> Vec<u8> {
    let bytes: Vec<u8> = (0..600u32).map(|n| (n * n * 7 / 5 + n * 3) as u8).collect();
    trace(&mut Dice::new(&bytes))
}

pub fn trace(dice: &mut Dice) -> Vec<u8> {
    let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(dice.pick(&[1000, 5, 1]));
    let pools = [pool(dice, 0), pool(dice, 1)];
    let mut totals = pools.each_ref().map(|pool| pool.opening);
    let process = Process { rank: dice.maybe(|d| d.id() as u32), ..Default::default() };
    let process = Process { start_unix_us: dice.maybe(Dice::id), ..process };
    writer.note(&Note::at(0, Body::Process(Box::new(process)))).unwrap();
    for pool in pools {
        writer.note(&Note::at(0, Body::Pool(Box::new(pool)))).unwrap();
    }
    let (mut clock_us, mut live, outlined) = (0u64, Vec::new(), dice.pick(&[0, 0, 0, 6]));
    let (has_times, has_addresses) = (dice.below(8) < 7, dice.below(8) < 7);
    while !dice.is_spent() && writer.next_seq() < u64::MAX {
        let seq = writer.next_seq();
        clock_us = clock_us.saturating_add(dice.below(4) * 300_000);
        let time_us = has_times.then(|| dice.or_wild(clock_us).min(u64::MAX - 1));
        let thread = dice.maybe(|dice| dice.id() as u32);
        if dice.below(3) == 2 {
            let note = Note { seq: dice.or_wild(seq), time_us, thread, body: body(dice) };
            writer.note(&note).unwrap();
            continue;
        }
        let (shape, address) = call(dice, &mut live);
        let own = &mut totals[shape.pool.index()];
        *own = own.after(&shape);
        own.allocated_bytes = dice.or_wild(own.allocated_bytes);
        let event = Event {
            seq: if dice.below(16) == 15 {
                dice.or_wild(seq).clamp(seq, u64::MAX - 1)
            } else {
                seq
            },
            shape,
            totals: *own,
            address: has_addresses.then_some(address),
            time_us,
            thread,
            stream: dice.maybe(Dice::id),
            stack: dice.maybe(stack),
            private_pool: (dice.below(16) == 15).then_some(1),
            source_id: None,
            device_free_bytes: (shape.kind == Kind::Failed).then(|| dice.size()),
        };
        if seq < outlined {
            let mut builder = BatchBuilder::default();
            builder.skip_to(event.seq);
            builder.push(&event);
            writer.outline(&Summary::of(builder.batch())).unwrap();
        } else {
            writer.event(&event).unwrap();
        }
    }
    writer.finish().unwrap()
}

/// A call and its address. Most frees are of something that `live` holds.
pub fn call(dice: &mut Dice, live: &mut Vec<(Shape, u64)>) -> (Shape, u64) {
    use Kind::*;
    let kind =
        dice.pick(&[Allocate, Allocate, Allocate, SegmentReserved, Free, Free, Free, Failed]);
    if kind == Free && !live.is_empty() {
        let (held, address) = live.swap_remove(dice.below(live.len() as u64) as usize);
        let (kind, flags) = match held.kind {
            SegmentReserved => (SegmentReleased, held.flags),
            Free => (FreeCompleted, Flags::NONE),
            _ => (Free, Flags::NONE.with(Flags::PENDING, dice.below(4) == 3)),
        };
        let shape = Shape { kind, flags, size_bytes: held.block_bytes, ..held };
        live.extend(flags.has(Flags::PENDING).then_some((shape, address)));
        return (shape, address);
    }
    let (pool, block_bytes) = (PoolId(dice.pick(&[0, 0, 0, 1])), dice.size());
    let (size_bytes, flags) = (dice.or_wild(block_bytes), flags(dice));
    let kind = if dice.below(16) == 15 { dice.pick(&Kind::ALL) } else { kind };
    let call = (Shape { pool, kind, flags, size_bytes, block_bytes }, dice.address());
    live.extend(matches!(kind, Allocate | SegmentReserved).then_some(call));
    call
}

fn flags(dice: &mut Dice) -> Flags {
    Flags(dice.pick(&[0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 48, 255]))
}

fn stack(dice: &mut Dice) -> StackId {
    StackId(dice.id() as u32)
}

pub fn pool(dice: &mut Dice, id: u8) -> Pool {
    let (name, allocator) = dice.pick(&[("gpu:0", "pytorch-caching"), ("heap", "glibc"), ("", "")]);
    let interval_bytes = dice.size();
    let setting =
        dice.pick(&[("", ""), ("expandable_segments", "True"), ("max_split_size_mb", "0")]);
    let opening = Totals {
        allocated_bytes: dice.or_wild(0),
        pending_bytes: dice.or_wild(0),
        reserved_bytes: dice.maybe(|dice| dice.or_wild(0)),
    };
    Pool {
        id: PoolId(id),
        name: name.to_owned(),
        allocator: allocator.to_owned(),
        basis: dice.pick(&[Basis::Summed, Basis::Reported, Basis::SinceStart, Basis::Paddle]),
        opening,
        has_request_sizes: !dice.flip(),
        stacks: dice.pick(&[StackMode::All, StackMode::Sampled { interval_bytes }, StackMode::Off]),
        capacity_bytes: dice.flip().then(|| dice.size()),
        settings: vec![(setting.0.to_owned(), setting.1.to_owned())],
    }
}

pub fn body(dice: &mut Dice) -> Body {
    let (id, name) = (dice.id(), dice.text());
    match dice.below(20) {
        0..=3 => Body::SpanBegin { id, name, step: dice.maybe(Dice::id), thread_only: dice.flip() },
        4..=6 => Body::SpanEnd { id },
        7..=9 => Body::Sample(Box::new(sample(dice))),
        10 => Body::Mark { name },
        11 => Body::Gap(Gap { events: dice.maybe(Dice::id), cause: name }),
        12 => Body::Ending(dice.pick(&[
            Ending::Vanished { out_of_memory: true },
            Ending::Signalled { signal: id as i32, out_of_memory: false },
            Ending::Exited { code: id as i32 },
        ])),
        13 => Body::Error { type_name: name, message: dice.text(), span: None },
        14 => {
            let line = dice.maybe(|dice| dice.id() as u32);
            Body::Frame(Frame { id: id as u32, function: name, file: dice.text(), line })
        }
        15 => {
            let frames = dice.few(|dice| match dice.flip() {
                false => FrameRef::Source(dice.id() as u32),
                true => FrameRef::Code { module: 0, offset: dice.id() },
            });
            Body::Stack(Stack { id: StackId(id as u32), frames, truncated: dice.flip() })
        }
        16 => Body::Symbol { module: 0, offset: id, frames: dice.few(|dice| dice.id() as u32) },
        17 => {
            let point = |dice: &mut Dice| Point {
                time_us: dice.maybe(Dice::size),
                bytes: dice.size(),
                ..Default::default()
            };
            Body::Series { name, points: dice.few(point) }
        }
        _ => Body::Checkpoint(Box::new(checkpoint(dice))),
    }
}

fn sample(dice: &mut Dice) -> Sample {
    let mut size = || dice.maybe(Dice::size);
    Sample {
        rss_bytes: size(),
        cgroup_used_bytes: size(),
        cgroup_limit_bytes: size(),
        machine_used_bytes: size(),
        machine_available_bytes: size(),
        machine_total_bytes: size(),
        devices: Vec::from_iter(size().zip(size()).map(|(used_bytes, total_bytes)| DeviceSample {
            index: 0,
            used_bytes,
            total_bytes,
        })),
    }
}

fn checkpoint(dice: &mut Dice) -> Checkpoint {
    use CheckpointReason::*;
    Checkpoint {
        pool: PoolId(0),
        reason: dice.pick(&[Opening, Budget, Peak, Failure, Snapshot]),
        blocks: dice.few(|dice| Block {
            address: dice.address(),
            size_bytes: dice.size(),
            block_bytes: dice.size(),
            flags: flags(dice),
            seq: dice.maybe(Dice::id),
            stack: dice.maybe(stack),
            ..Default::default()
        }),
        segments: dice.few(|dice| Segment {
            address: dice.address(),
            size_bytes: dice.size(),
            flags: flags(dice),
            seq: dice.maybe(Dice::id),
            ..Default::default()
        }),
        sites: dice.few(|dice| SiteTotal {
            stack: dice.maybe(stack),
            blocks: dice.id(),
            block_bytes: dice.size(),
        }),
    }
}
