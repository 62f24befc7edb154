//! States, checked against a plain [`LiveSet`] and against small stories with known ends.

use std::path::Path;

use poolscope_schema::chunk::BatchBuilder;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::SiteTotal;
use poolscope_schema::note::{Checkpoint, Gap, Pool};
use poolscope_schema::{Body, Event, Note, Shape, StackId, Summary, TraceWriter};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const POOL: PoolId = PoolId(0);
const MIB: u64 = 1 << 20;

fn event(kind: Kind, address: u64, bytes: u64) -> Event {
    Event { shape: Shape::new(POOL, kind, bytes), address: Some(address), ..Default::default() }
}

fn block(address: u64, bytes: u64) -> Block {
    Block { address, size_bytes: bytes, block_bytes: bytes, ..Default::default() }
}

fn segment(address: u64, size_bytes: u64) -> Segment {
    Segment { address, size_bytes, ..Default::default() }
}

fn checkpoint(seq: u64, reason: CheckpointReason, rest: Checkpoint) -> Note {
    Note::at(seq, Body::Checkpoint(Box::new(Checkpoint { reason, ..rest })))
}

/// Numbers the events and gives them their totals.
fn numbered(opening: Totals, mut events: Vec<Event>) -> Vec<Event> {
    let mut totals = [opening; 2];
    for (seq, event) in (0..).zip(&mut events) {
        let totals = &mut totals[event.shape.pool.index()];
        *totals = totals.after(&event.shape);
        (event.seq, event.totals) = (seq, *totals);
    }
    events
}

/// A trace whose first `outlined` events are left as an outline.
fn trace(opening: Totals, events: &[Event], notes: &[Note], outlined: usize) -> Trace {
    let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(7);
    let pool = Pool { name: "heap".into(), opening, ..Default::default() };
    writer.note(&Note::at(0, Body::Pool(Box::new(pool)))).unwrap();
    if outlined > 0 {
        let mut builder = BatchBuilder::default();
        events[..outlined].iter().for_each(|event| builder.push(event));
        writer.outline(&Summary::of(builder.batch())).unwrap();
    }
    events[outlined..].iter().for_each(|event| writer.event(event).unwrap());
    notes.iter().for_each(|note| writer.note(note).unwrap());
    Trace::from_bytes(Path::new("test.pscope"), writer.finish().unwrap()).unwrap()
}

fn plain(events: Vec<Event>, notes: &[Note]) -> Trace {
    trace(Totals::default(), &numbered(Totals::default(), events), notes, 0)
}

/// Events in no sensible order: double frees, overwritten blocks, overlapping segments.
fn any_event() -> impl Strategy<Value = Event> {
    let kinds = [&Kind::ALL[..], &[Kind::Allocate; 4], &[Kind::Free; 2]].concat();
    let stack = prop::option::of(0..5u32);
    (prop::sample::select(kinds), 0..64u8, 0..24u64, 1..100u64, 0..8u8, stack, 0..3u32).prop_map(
        |(kind, flags, slot, bytes, pool, stack, thread)| Event {
            shape: Shape {
                pool: PoolId(pool / 7),
                kind,
                flags: Flags(flags),
                size_bytes: bytes / 2,
                block_bytes: bytes,
            },
            address: (slot > 0).then_some(slot * slot * 32),
            stack: stack.map(StackId),
            thread: Some(thread),
            stream: Some(u64::from(thread % 2)),
            private_pool: (thread == 2).then_some(1),
            ..Default::default()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn following_equals_the_plain_live_set(
        events in prop::collection::vec(any_event(), 1..400),
        mut stops in prop::collection::vec(0..420u64, 1..5),
    ) {
        let events = numbered(Totals::default(), events);
        let trace = trace(Totals::default(), &events, &[], 0);
        stops.sort_unstable();
        let mut held = Held::default();
        for stop in stops {
            let (mut live, mut totals) = (LiveSet::default(), Totals::default());
            for event in events.iter().filter(|e| e.seq < stop && e.shape.pool == POOL) {
                live.apply(event);
                totals = event.totals;
            }
            let mut blocks: Vec<Block> = live.blocks().copied().collect();
            blocks.sort_by_key(|block| block.address);

            held.follow(&trace, POOL, stop);
            prop_assert_eq!(&held.blocks, &blocks);
            prop_assert!(held.segments.segments().eq(live.segments()));
            prop_assert_eq!(held.unmatched_frees.total(), live.unmatched_frees());
            prop_assert_eq!(totals_before(&trace, POOL, stop), Some(totals));

            let segments: Vec<Segment> = live.segments().copied().collect();
            let layout = Layout::new(&segments, &blocks);
            for SegmentLayout { segment, extents } in &layout.segments {
                prop_assert_eq!(sum(extents.iter().map(|e| e.size_bytes)), segment.size_bytes);
                prop_assert!(extents.windows(2).all(|pair| pair[0].end() == pair[1].address));
            }
            let pending = sum(layout.segments.iter().map(|own| own.bytes(BlockState::Pending)));
            let pinned = sum(layout.pins().iter().map(|pin| pin.idle_bytes));
            prop_assert!(pinned <= layout.free_bytes() + pending);
        }
    }

    #[test]
    fn a_reused_or_folded_state_equals_a_fresh_one(
        events in prop::collection::vec(any_event(), 1..100),
        stops in prop::collection::vec(0..100u64, 2..6),
        snapshot_seq in 0..100u64,
    ) {
        let listed = Checkpoint { blocks: vec![block(32, 8), block(128, 9)], ..Default::default() };
        let trace = plain(events, &[checkpoint(snapshot_seq, CheckpointReason::Snapshot, listed)]);
        let mut states = States::new(&trace, POOL);
        for stop in stops {
            let fresh = PoolState::at(&trace, POOL, stop).ok();
            prop_assert_eq!(&states.at(stop).ok(), &fresh);

            let push = |all: &mut Vec<Block>, block: &Block| all.push(*block);
            let folded = States::new(&trace, POOL).fold(stop, Vec::new, push, |a, b| [a, b].concat());
            let folded = folded.ok().map(|(state, mut blocks)| {
                blocks.sort_by_key(|block| block.address);
                PoolState { blocks, ..state }
            });
            prop_assert_eq!(folded, fresh);
        }
    }
}

#[test]
fn inherited_blocks_are_counted_and_not_listed() {
    let opening = Totals { allocated_bytes: 1000, ..Default::default() };
    let events = vec![event(Kind::Free, 16, 300), event(Kind::Allocate, 32, 50)];
    let state =
        PoolState::at(&trace(opening, &numbered(opening, events), &[], 0), POOL, 2).unwrap();
    assert_eq!((state.blocks.len(), state.unlisted_bytes), (1, 700));
    assert_eq!(state.caveats, [Caveat::Unlisted { bytes: 700 }]);
    assert_eq!(state.segments, None);
}

#[test]
fn a_gap_taints_only_the_states_after_it() {
    let gap = Note::at(1, Body::Gap(Gap { events: None, cause: "a full disk".into() }));
    let trace = plain(vec![event(Kind::Allocate, 16, 8), event(Kind::Allocate, 32, 8)], &[gap]);
    assert_eq!(PoolState::at(&trace, POOL, 1).unwrap().caveats, []);
    assert_eq!(PoolState::at(&trace, POOL, 2).unwrap().caveats, [Caveat::Gap { events: None }]);

    let last = Note::at(1, Body::Gap(Gap { events: Some(9), cause: "a full disk".into() }));
    let trace = plain(vec![event(Kind::Allocate, 16, 8)], &[last]);
    assert_eq!(PoolState::at(&trace, POOL, 1).unwrap().caveats, [Caveat::Gap { events: Some(9) }]);
}

#[test]
fn an_outline_answers_only_at_its_checkpoints() {
    let events = vec![
        event(Kind::Allocate, 16, 10),
        event(Kind::Allocate, 32, 20),
        event(Kind::Allocate, 64, 40),
        event(Kind::Free, 64, 40),
        event(Kind::Free, 16, 10),
    ];
    let peak = Checkpoint {
        blocks: vec![block(16, 10), block(32, 20), block(64, 40)],
        ..Default::default()
    };
    let budget = Checkpoint {
        blocks: vec![block(32, 20)],
        sites: vec![SiteTotal { stack: None, blocks: 1, block_bytes: 10 }],
        ..Default::default()
    };
    let notes = [
        checkpoint(3, CheckpointReason::Peak, peak),
        checkpoint(4, CheckpointReason::Budget, budget),
    ];
    let trace = trace(Totals::default(), &numbered(Totals::default(), events), &notes, 4);

    let refusal = PoolState::at(&trace, POOL, 2).unwrap_err();
    assert!(refusal.help().contains("`--at peak`, a moment from event 4 on"), "{refusal:?}");
    let at_peak = PoolState::at(&trace, POOL, 3).unwrap();
    assert_eq!((at_peak.totals.allocated_bytes, at_peak.caveats), (70, vec![]));
    let at_end = PoolState::at(&trace, POOL, 5).unwrap();
    assert_eq!(
        at_end.caveats,
        [Caveat::SiteTotals { blocks: 1, bytes: 10, freed_bytes: 10, is_shared: false }]
    );
    assert_eq!(at_end.blocks, [block(32, 20)]);
    // Blocks without a place would pass for free ones.
    let [before, after] = [PoolState::at(&trace, POOL, 4).unwrap(), at_end]
        .map(|state| PoolState { segments: Some(vec![segment(16, 100)]), ..state }.layout());
    assert!(before.is_none() && after.is_some());
}

#[test]
fn a_snapshot_gives_the_blocks_and_the_events_their_origins() {
    let listed = Checkpoint {
        blocks: vec![block(16, 8), block(48, 8)],
        segments: vec![segment(16, 100)],
        ..Default::default()
    };
    let events = vec![Event { stack: Some(StackId(7)), ..event(Kind::Allocate, 16, 8) }];
    let trace = plain(events, &[checkpoint(1, CheckpointReason::Snapshot, listed)]);
    let state = PoolState::at(&trace, POOL, 1).unwrap();
    let origins: Vec<_> = state.blocks.iter().map(|block| (block.seq, block.stack)).collect();
    assert_eq!(origins, [(Some(0), Some(StackId(7))), (None, None)]);
    assert_eq!(state.layout().unwrap().largest_free_bytes(), 60);
}

#[test]
fn a_snapshots_block_gets_the_only_site_that_a_budget_kept_for_its_size() {
    let total = |id, bytes| SiteTotal { stack: Some(StackId(id)), blocks: 1, block_bytes: bytes };
    let sites = vec![total(1, 8), total(2, 64), total(3, 64)];
    let blocks = vec![block(16, 8), block(64, 64), block(128, 64)];
    let notes = [
        checkpoint(0, CheckpointReason::Budget, Checkpoint { sites, ..Default::default() }),
        checkpoint(1, CheckpointReason::Snapshot, Checkpoint { blocks, ..Default::default() }),
    ];
    let state = PoolState::at(&plain(vec![event(Kind::Failed, 0, 8)], &notes), POOL, 1).unwrap();
    let stacks: Vec<_> = state.blocks.iter().map(|block| block.stack).collect();
    assert_eq!(stacks, [Some(StackId(1)), None, None]);
}

#[test]
fn a_pool_without_addresses_is_refused() {
    let trace = plain(vec![Event { address: None, ..event(Kind::Allocate, 0, 8) }], &[]);
    let refusal = PoolState::at(&trace, POOL, 1).unwrap_err();
    assert!(refusal.to_string().contains("no block addresses"), "{refusal}");
}

#[test]
fn small_blocks_pin_their_segment_or_their_pages() {
    let expandable = Segment { flags: Flags::EXPANDABLE, ..segment(1000 * MIB, 100 * MIB) };
    let segments = [segment(0, 20 * MIB), segment(20 * MIB, 200 * MIB), expandable];
    let blocks = [
        Block { flags: Flags::PENDING, ..block(0, MIB) },
        block(30 * MIB, 2 * MIB),
        block(90 * MIB, 3 * MIB),
        block(1019 * MIB, 2 * MIB),
        block(1080 * MIB, 19 * MIB),
    ];
    let pins = Layout::new(&segments, &blocks).pins();
    let found: Vec<_> = pins.iter().map(|pin| (pin.blocks.len(), pin.idle_bytes / MIB)).collect();
    assert_eq!(found, [(2, 195), (1, 38)]);
}
