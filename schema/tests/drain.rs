//! Compact slots, which the sealer reads on a fast path, against the same events written in full.

use std::ops::Range;

use poolscope_schema::spool::{Control, Drain, RawEvent, Slot, Source, Stop, word};
use poolscope_schema::{Event, Flags, Kind, PoolId, Shape, StackId};
use proptest::prelude::*;

const FIRST: u64 = 1 << 18;

/// One lap of a ring.
struct Written(Vec<Slot>);

impl Source for Written {
    fn word(&self, index: usize) -> u64 {
        match index {
            word::SLOTS | word::SEALED => FIRST,
            word::HEAD => FIRST + self.0.len() as u64,
            _ => 0,
        }
    }

    fn slot(&self, position: u64) -> Option<Slot> {
        self.0.get((position - FIRST) as usize).copied()
    }

    /// Stops short now and then, as a ring does at the end of a lap.
    fn slots(&self, positions: Range<u64>) -> impl Iterator<Item = Slot> {
        let end = positions.end.min((positions.start + 1).next_multiple_of(701));
        (positions.start..end).map_while(|position| self.slot(position))
    }
}

fn drained(records: &[(RawEvent, Option<Control>)], is_compact: bool) -> Vec<Event> {
    let mut slots = Vec::new();
    for (event, control) in records {
        slots.extend(control.map(Slot::control));
        if is_compact {
            slots.extend(event.stack.map(|stack| Slot::control(Control::Stack(stack))));
            slots.push(Slot::compact(&event.shape, event.address, event.thread).unwrap());
        } else {
            let mut buffer = [0; _];
            let bytes = event.encode(&mut buffer);
            slots.push(Slot::control(Control::Event { bytes: bytes.len() }));
            slots.extend(Slot::continuations(bytes));
        }
    }
    let source = Written(slots);
    let mut drain = Drain::new(&source, None);
    let mut events = Vec::new();
    loop {
        let stop = drain.read(&source, false);
        events.extend(drain.batch().events());
        drain.clear();
        match stop {
            Stop::Full => {}
            Stop::CaughtUp => return events,
            Stop::Unwritten => panic!("every slot is written"),
        }
    }
}

fn record() -> impl Strategy<Value = (RawEvent, Option<Control>)> {
    let control = prop_oneof![
        30 => Just(None),
        1 => (0..9999u64).prop_map(|time_us| Some(Control::Tick { time_us })),
        1 => Just(Some(Control::Void)),
    ];
    let rarely = || prop::bool::weighted(0.1);
    let stack = prop::option::weighted(0.3, 0..3u32);
    (any::<bool>(), 1..900u64, rarely(), rarely(), stack, control).prop_map(
        |(is_free, units, other_pool, other_thread, stack, control)| {
            let kind = if is_free { Kind::Free } else { Kind::Allocate };
            let event = RawEvent {
                shape: Shape::new(PoolId(other_pool.into()), kind, 16 * units),
                address: 4096 * units,
                thread: 7 + u32::from(other_thread),
                stack: stack.map(StackId),
                ..Default::default()
            };
            (event, control)
        },
    )
}

#[test]
fn long_stretches_of_one_pool_fill_several_batches() {
    let record = |index: u64| {
        let random = (index * index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        // Each way of having threads and stacks lasts for a while, and the last lasts past a batch.
        let (threads, stacks) = [(1, u64::MAX), (3, 30), (1, 2), (2, 1)][index as usize / 8400 % 4];
        let flags = [Flags::NONE, Flags::ZEROED, Flags::ALIGNED][(random >> 16) as usize % 3];
        let kind = if index % 3 == 2 { Kind::Free } else { Kind::Allocate };
        let event = RawEvent {
            shape: Shape { flags, ..Shape::new(PoolId(0), kind, 1 + random % 9000) },
            address: random,
            thread: (random % threads) as u32,
            stack: (random >> 8).is_multiple_of(stacks).then_some(StackId(random as u32 % 5)),
            ..Default::default()
        };
        (event, None)
    };
    let records: Vec<_> = (0..140_000).map(record).collect();
    let events = drained(&records, true);
    assert_eq!(events.len(), records.len());
    assert!(events == drained(&records, false));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(3), ..Default::default() })]

    #[test]
    fn compact_events_read_as_full_ones(records in prop::collection::vec(record(), 0..1000)) {
        let events = drained(&records, true);
        prop_assert_eq!(events.len(), records.len());
        prop_assert_eq!(events, drained(&records, false));
    }
}
