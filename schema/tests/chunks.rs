//! Chunks give back what went in, and their fast paths agree with plain loops over the events.

use poolscope_schema::chunk::{
    BatchBuilder, ChunkDecoder, ChunkEncoder, Curve, MAX_EVENTS, Peak, PoolSummary, size_class,
};
use poolscope_schema::record::RECORD_HEADER_BYTES;
use poolscope_schema::{Columns, Event, Flags, Kind, PoolId, Shape, StackId, Summary, Totals};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn number() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![4 => 0..4u64, 4 => 0..5000u64, 1 => 0..u64::MAX]
}

prop_compose! {
    fn shape()(pool in 0..3u8, kind in 0..12usize, flags in 0..8u8, size_bytes in number(), block_bytes in number()) -> Shape {
        Shape { pool: PoolId(pool), kind: Kind::ALL[if kind < 6 { kind } else { kind % 2 }], flags: Flags(flags), size_bytes, block_bytes }
    }
}

/// Events whose totals mostly follow from their shapes, and whose ids are mostly consecutive.
fn events() -> impl Strategy<Value = Vec<Event>> {
    let restated = option::weighted(0.1, (number(), number(), option::of(number())));
    let fields = prop::array::uniform8(option::weighted(0.9, number()));
    prop::collection::vec((shape(), restated, option::weighted(0.05, 1..1000u64), fields), 1..400)
        .prop_map(|drawn| {
            let (mut totals, mut seq) = ([Totals::default(); 3], 0);
            let event = |(shape, restated, skipped, fields): (
                Shape,
                Option<_>,
                Option<u64>,
                [Option<u64>; 8],
            )| {
                let totals = &mut totals[shape.pool.index()];
                let restate = |(allocated_bytes, pending_bytes, reserved_bytes)| Totals {
                    allocated_bytes,
                    pending_bytes,
                    reserved_bytes,
                };
                *totals = restated.map_or(totals.after(&shape), restate);
                // One below zero is the value that stands for unknown.
                totals.reserved_bytes = totals.reserved_bytes.filter(|&bytes| bytes != u64::MAX);
                seq += 1 + skipped.unwrap_or(0);
                let [
                    address,
                    time_us,
                    thread,
                    stream,
                    stack,
                    private_pool,
                    source_id,
                    device_free_bytes,
                ] = fields;
                Event {
                    seq,
                    shape,
                    totals: *totals,
                    address: address.filter(|&address| address != 0),
                    time_us,
                    thread: thread.map(|id| id as u32),
                    stream,
                    stack: stack.map(|id| StackId(id as u32)),
                    private_pool: private_pool.map(|id| id as u32),
                    source_id,
                    device_free_bytes,
                }
            };
            drawn.into_iter().map(event).collect()
        })
}

/// The payloads of chunks of at most `length` events.
fn encode(events: &[Event], length: usize) -> Vec<Vec<u8>> {
    let (mut builder, mut encoder) = (BatchBuilder::default(), ChunkEncoder::default());
    let chunk = |events: &[Event]| {
        for event in events {
            builder.skip_to(event.seq);
            builder.push(event);
        }
        let mut record = Vec::new();
        encoder.append(builder.batch(), &mut record).unwrap();
        builder.clear();
        record.split_off(RECORD_HEADER_BYTES)
    };
    events.chunks(length).map(chunk).collect()
}

fn peak_of(events: &[Event], value: impl Fn(&Totals) -> Option<u64>) -> Option<Peak> {
    let bytes = events.iter().filter_map(|event| value(&event.totals)).max()?;
    events.iter().find(|event| value(&event.totals) == Some(bytes)).map(|event| Peak {
        bytes,
        seq: event.seq,
        time_us: event.time_us,
    })
}

fn check_summary(summary: &PoolSummary, own: &[Event]) {
    assert_eq!(
        summary.counts,
        Kind::ALL.map(|kind| own.iter().filter(|event| event.shape.kind == kind).count() as u64)
    );
    assert_eq!(summary.closing, own[own.len() - 1].totals);
    assert_eq!(Some(summary.peak_allocated), peak_of(own, |totals| Some(totals.allocated_bytes)));
    assert_eq!(Some(summary.peak_active), peak_of(own, |totals| Some(totals.active_bytes())));
    assert_eq!(summary.peak_reserved, peak_of(own, |totals| totals.reserved_bytes));
    assert_eq!(
        Some(summary.least_allocated_bytes),
        own.iter().map(|event| event.totals.allocated_bytes).min()
    );
    assert_eq!(
        summary.least_reserved_bytes,
        own.iter().filter_map(|event| event.totals.reserved_bytes).min()
    );

    let mut sizes: Vec<u64> = own
        .iter()
        .filter(|event| event.shape.kind == Kind::Allocate)
        .map(|event| event.shape.size_bytes)
        .collect();
    sizes.sort_unstable();
    let classes = sizes
        .chunk_by(|a, b| size_class(*a) == size_class(*b))
        .map(|class| (class[0], class[class.len() - 1], class.len() as u64));
    assert!(classes.eq(summary.sizes.iter().map(|bucket| (
        bucket.smallest_bytes,
        bucket.largest_bytes,
        bucket.count
    ))));
}

/// Long enough for the columns that count as noise, and for stretches without a correction.
#[test]
fn a_full_chunk_of_noise_comes_back_as_it_went_in() {
    let mut totals = Totals { allocated_bytes: 1 << 40, ..Totals::default() };
    let event = |seq: u64| {
        let noise = (seq * seq).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        let shape = Shape::new(PoolId(0), Kind::ALL[(noise >> 20) as usize % 2], noise % 9000);
        totals = totals.after(&shape);
        Event { seq, shape, totals, address: Some(noise | 1), ..Event::default() }
    };
    let events: Vec<Event> = (0..MAX_EVENTS as u64).map(event).collect();
    let payload = encode(&events, MAX_EVENTS).remove(0);
    let mut decoder = ChunkDecoder::default();
    let batch = decoder.decode(&payload, Columns::ALL).unwrap();
    assert!(batch.events().eq(events.iter().copied()));
    check_summary(&Summary::decode(&payload).unwrap().pools[0], &events);

    let (places, is_small) = ([7..900, 5000..9001], |shape: &Shape| shape.size_bytes < 30);
    let inside = places.iter().flat_map(|place| &events[place.clone()]);
    let small: Vec<Event> = inside.filter(|event| is_small(&event.shape)).copied().collect();
    check_summary(&PoolSummary::of(batch, PoolId(0), &places, is_small).unwrap(), &small);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn events_and_curves_come_back_as_they_went_in(events in events(), length in 1..500usize) {
        let (mut decoder, mut curve) = (ChunkDecoder::default(), Curve::default());
        for (payload, expected) in encode(&events, length).iter().zip(events.chunks(length)) {
            prop_assert_eq!(decoder.decode(payload, Columns::ALL).unwrap().events().collect::<Vec<_>>(), expected);
            let batch = decoder.decode(payload, Columns::NONE).unwrap();
            for &(pool, mut totals) in batch.opening() {
                prop_assert!(batch.curve(pool, &mut curve));
                for (index, event) in expected.iter().enumerate() {
                    totals = if event.shape.pool == pool { event.totals } else { totals };
                    prop_assert_eq!((curve.at(index), batch.index_of(event.seq)), (totals, index));
                }
            }
        }
    }

    #[test]
    fn merged_summaries_equal_a_plain_count(events in events(), length in 1..500usize) {
        let summaries = encode(&events, length).into_iter().map(|payload| Summary::decode(&payload).unwrap());
        let whole = summaries.reduce(|mut whole, later| { whole.merge(&later); whole }).unwrap();
        prop_assert_eq!((whole.events, whole.first_seq, whole.end_seq), (events.len() as u64, events[0].seq, events[events.len() - 1].seq + 1));
        for summary in &whole.pools {
            let own: Vec<Event> = events.iter().filter(|event| event.shape.pool == summary.pool).copied().collect();
            check_summary(summary, &own);
        }
    }

    #[test]
    fn a_selection_sums_up_as_its_events_do(events in events(), cuts in prop::collection::vec(0..400usize, 0..8), least_bytes in number()) {
        let mut cuts: Vec<usize> = cuts.iter().map(|cut| cut * events.len() / 399).collect();
        cuts.sort_unstable();
        let places: Vec<_> = cuts.chunks_exact(2).map(|ends| ends[0]..ends[1]).collect();
        let mut decoder = ChunkDecoder::default();
        let batch = decoder.decode(&encode(&events, events.len())[0], Columns::ALL).unwrap();
        for &(pool, opening) in batch.opening() {
            let is_selected = |shape: &Shape| shape.size_bytes >= least_bytes;
            let inside = places.iter().flat_map(|place| &events[place.clone()]);
            let own: Vec<Event> = inside.filter(|event| event.shape.pool == pool && is_selected(&event.shape)).copied().collect();
            let summary = PoolSummary::of(batch, pool, &places, is_selected);
            prop_assert_eq!(summary.as_ref().map(|summary| summary.opening), own.first().map(|_| opening));
            summary.inspect(|summary| check_summary(summary, &own));
        }
    }

    /// A checksum catches this in a file, unless somebody made it on purpose.
    #[test]
    fn a_changed_chunk_is_refused_or_consistent(events in events(), changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut payload = encode(&events[..events.len().min(8)], 8).remove(0);
        for (place, byte) in changes {
            *place.get_mut(&mut payload) = byte;
        }
        if let Ok(batch) = ChunkDecoder::default().decode(&payload, Columns::ALL) {
            let summary = Summary::decode(&payload).unwrap();
            prop_assert_eq!(batch.events().count() as u64 + summary.unknown_events(), summary.events);
            batch.opening().iter().for_each(|&(pool, _)| assert!(batch.curve(pool, &mut Curve::default())));
        }
    }
}
