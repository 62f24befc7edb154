//! Holds a chart's numbers against the events, one by one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::Event;

use super::*;
use crate::scan::testing::{Case, for_each_case, plain_stats};

fn random_options(case: &mut Case) -> Options {
    let timed = !case.events.is_empty() && case.events.iter().all(|event| event.time_us.is_some());
    Options {
        axis: if timed && case.random.one_in(2) { XAxis::Time } else { XAxis::Seq },
        log_sizes: case.random.one_in(2),
        columns: [7, 40, 1680][case.random.below(3) as usize],
        rows: [3, 160][case.random.below(2) as usize],
        most_decoded_events: if case.random.one_in(2) { 0 } else { u64::MAX },
        ..Options::default()
    }
}

fn chart(trace: &Trace, case: &Case, options: &Options) -> (Chart, poolscope_schema::PoolId) {
    let pool = trace.meta().pool(case.pool.unwrap_or_default()).unwrap();
    (Chart::of(trace, pool, &case.filter, options, &Progress::default()).unwrap(), pool.id)
}

fn x_of(event: &Event, axis: XAxis) -> u64 {
    if axis == XAxis::Seq { event.seq } else { event.time_us.unwrap() }
}

#[test]
fn each_slice_keeps_the_extremes_of_its_events_and_no_event_is_lost() {
    let with_events = AtomicUsize::new(0);
    for_each_case(400, |case| {
        let options = random_options(case);
        let (chart, pool) = chart(&case.trace, case, &options);
        let own = || case.events.iter().filter(|event| event.shape.pool == pool);
        for slice in &chart.slices {
            let inside = own().filter(|event| slice.seqs.contains(&event.seq));
            let plain = plain_stats(inside.clone());
            let Level { least_bytes, most_bytes, last_bytes } = slice.allocated;
            assert_eq!(Some(least_bytes), plain.least_allocated_bytes);
            assert_eq!(most_bytes, plain.peak_allocated.unwrap().bytes);
            assert_eq!(last_bytes, plain.closing.unwrap().allocated_bytes);
            assert_eq!(slice.reserved.map(|level| level.least_bytes), plain.least_reserved_bytes);
            assert_eq!(slice.reserved.map(|level| level.most_bytes), plain.peak_reserved_bytes);
            let last_known =
                inside.clone().filter_map(|event| event.totals.reserved_bytes).next_back();
            assert_eq!(slice.reserved.map(|level| level.last_bytes), last_known);
            if options.axis == XAxis::Seq {
                assert!(inside.clone().all(|event| (slice.x.0..=slice.x.1).contains(&event.seq)));
                let width = chart.timeline.column(slice.x.1) - chart.timeline.column(slice.x.0);
                assert!(
                    width
                        <= if options.most_decoded_events == 0 { Density::CELL_COLUMNS } else { 0 }
                );
            }
        }
        let selected: Vec<Event> =
            case.selected().into_iter().filter(|e| e.shape.pool == pool).collect();
        let Some((first, last)) = selected.first().zip(selected.last()) else { return };
        with_events.fetch_add(1, Relaxed);
        for event in own().filter(|event| (first.seq..=last.seq).contains(&event.seq)) {
            assert_eq!(
                chart.slices.iter().filter(|slice| slice.seqs.contains(&event.seq)).count(),
                1
            );
        }
        let shown = own().filter(|event| chart.slices.iter().any(|s| s.seqs.contains(&event.seq)));
        let (peak, plain) =
            (chart.peak.clone().unwrap(), plain_stats(shown).peak_allocated.unwrap());
        match peak.seq {
            Some(seq) => assert_eq!((peak.bytes, seq), (plain.bytes, plain.seq)),
            None => assert!(
                peak.bytes == chart.opening.unwrap().allocated_bytes && peak.bytes > plain.bytes
            ),
        }
    });
    let with_events = with_events.into_inner();
    assert!(with_events >= 100, "only {with_events} cases selected any event");
}

#[test]
fn the_dots_and_failures_are_the_selected_ones() {
    for_each_case(300, |case| {
        let options = random_options(case);
        let (chart, pool) = chart(&case.trace, case, &options);
        let of_kind = |kind: Kind| -> Vec<(u64, u64)> {
            let events = case
                .selected()
                .into_iter()
                .filter(|e| (e.shape.pool, e.shape.kind) == (pool, kind));
            events.map(|event| (x_of(&event, options.axis), event.shape.size_bytes)).collect()
        };
        assert_eq!(chart.requests, Requests::Dots(of_kind(Kind::Allocate)));
        let failures = of_kind(Kind::Failed);
        let marked: Vec<_> =
            chart.failures.iter().map(|f| (f.x, f.request_bytes.unwrap())).collect();
        assert!(marked.iter().all(|failure| failures.contains(failure)));
        assert_eq!(marked.last(), failures.last());
    });
}

#[test]
fn a_density_counts_every_request_and_keeps_the_extremes() {
    let densities = AtomicUsize::new(0);
    for_each_case(300, |case| {
        // One outlined event is enough to turn the dots into a density.
        let Some(first) = case.events.first().copied() else { return };
        let (trace, options) = (case.budgeted(1), random_options(case));
        let (chart, pool) = chart(&trace, case, &options);
        let Requests::Density(found) = &chart.requests else { return };
        densities.fetch_add(found.counts.iter().any(|&count| count > 0).into(), Relaxed);
        let mut plain = Density { counts: vec![0; found.counts.len()], ..found.clone() };
        let outline_is_known =
            Tally::of(&trace, &case.filter, &Progress::default()).undecided_events == 0;
        for event in
            case.selected().iter().filter(|event| event.seq != first.seq || outline_is_known)
        {
            if (event.shape.pool, event.shape.kind) == (pool, Kind::Allocate) {
                let column = chart.timeline.column(x_of(event, options.axis));
                plain.add(column, found.row(event.shape.size_bytes), 1);
            }
        }
        if options.most_decoded_events > 0 {
            return assert_eq!(found, &plain);
        }
        let outline = |density: &Density| {
            let filled = density.counts.iter().enumerate().filter(|(_, count)| **count > 0);
            let rows = filled.map(|(index, _)| index % density.rows);
            (density.counts.iter().sum::<u32>(), rows.clone().min(), rows.max())
        };
        assert_eq!(outline(found), outline(&plain));
    });
    let densities = densities.into_inner();
    assert!(densities >= 30, "only {densities} cases drew a density with requests in it");
}

#[test]
fn a_line_keeps_each_columns_lowest_and_highest() {
    let timeline = Timeline { axis: XAxis::Time, from: 0, to: 9_999, columns: 10 };
    let size = |x| match x {
        4_321 => 900,
        4_500 => 1,
        _ => 50,
    };
    let line = timeline.line("RSS", (0..10_000).map(|x| (x, size(x)))).unwrap();
    assert!(line.points.len() <= 40);
    assert!(line.points.contains(&(4_321, 900)) && line.points.contains(&(4_500, 1)));
}
