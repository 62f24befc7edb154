//! The parallel scan against a plain walk over the events.

use std::path::Path;

use poolscope_schema::{Columns, Event, Kind, PoolId, Shape, Totals, TraceWriter};
use proptest::prelude::*;

use super::levels::levels;
use crate::scan::{FilterArgs, Progress};
use crate::trace::Trace;

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn levels_are_the_extremes_of_the_selected_events(
        events in prop::collection::vec((0..2u8, any::<bool>(), 0..50u64, 0..3u64, 1..3u64), 1..120),
        mut cuts in prop::collection::vec(0..200u64, 2..12),
        chunk_events in 1..40usize,
        from in 0..30u64,
        only_allocations: bool,
    ) {
        let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(chunk_events);
        let mut seq = 0;
        for (pool, allocates, allocated_bytes, reserved, advance) in events {
            let kind = if allocates { Kind::Allocate } else { Kind::Free };
            let totals = Totals { allocated_bytes, pending_bytes: 0, reserved_bytes: Some(reserved) };
            let shape = Shape::new(PoolId(pool), kind, 8);
            writer.event(&Event { seq, shape, totals, ..Default::default() }).unwrap();
            seq += advance;
        }
        let trace = Trace::from_bytes(Path::new("t"), writer.finish().unwrap()).unwrap();
        let kind = if only_allocations { vec![Kind::Allocate] } else { vec![] };
        let args = FilterArgs { seq: Some(from..=u64::MAX), kind, ..Default::default() };
        let filter = args.resolve(&trace, None).unwrap().only_pool(PoolId(0));
        cuts.sort_unstable();

        let found = levels(&trace, PoolId(0), &filter, &cuts, &Progress::default());
        for (cut, level) in cuts.windows(2).zip(found) {
            let mut totals = Vec::new();
            trace.for_each_event(cut[0]..cut[1], Columns::NONE, |event| {
                totals.extend(filter.matches(event).then_some(event.totals));
            });
            let allocated = || totals.iter().map(|totals| totals.allocated_bytes);
            prop_assert_eq!(level.map(|level| level.peak.bytes), allocated().max());
            prop_assert_eq!(level.map(|level| level.floor.bytes), allocated().min());
            prop_assert_eq!(level.map(|level| level.closing), totals.last().copied());
            let reserved = totals.iter().map(|totals| totals.reserved_bytes).max();
            prop_assert_eq!(level.map(|level| level.peak_reserved_bytes), reserved);
        }
    }
}
