//! Holds the parallel and summary-based answers against plain ones.

use poolscope_schema::{Event, PoolId};

use super::*;
use crate::scan::testing::{for_each_case, plain_stats};

const POOLS: [PoolId; 2] = [PoolId(0), PoolId(1)];

fn of_pool(events: &[Event], pool: PoolId) -> impl Iterator<Item = &Event> + Clone {
    events.iter().filter(move |event| event.shape.pool == pool)
}

#[test]
fn a_filter_matches_what_its_arguments_say() {
    for_each_case(200, |case| {
        let matched: Vec<Event> =
            case.events.iter().filter(|e| case.filter.matches(e)).copied().collect();
        assert_eq!(matched, case.selected());
    });
}

#[test]
fn a_tally_equals_a_plain_count() {
    for_each_case(400, |case| {
        let (tally, selected) =
            (Tally::of(&case.trace, &case.filter, &Progress::default()), case.selected());
        assert_eq!(tally.events(), selected.len() as u64);
        for pool in POOLS {
            let own = tally.pools.get(&pool).cloned().unwrap_or_default();
            assert_eq!(own.stats, plain_stats(of_pool(&selected, pool)));
            let requests =
                of_pool(&selected, pool).filter(|event| event.shape.kind == Kind::Allocate);
            let sizes: Vec<u64> = requests.map(|event| event.shape.size_bytes).collect();
            for bucket in own.sizes.values() {
                let range = bucket.smallest_bytes..=bucket.largest_bytes;
                let inside = || sizes.iter().filter(|size| range.contains(size));
                assert_eq!(
                    (bucket.count, bucket.total_bytes),
                    (inside().count() as u64, inside().sum())
                );
                assert!(sizes.contains(range.start()) && sizes.contains(range.end()));
            }
            assert_eq!(own.requests().map_or(0, |all| all.count), sizes.len() as u64);
        }
        if case.pool.is_none() {
            let times = || selected.iter().filter_map(|event| event.time_us);
            assert_eq!(tally.time_us, times().min().zip(times().max()));
            assert_eq!(
                tally.seqs,
                selected.first().zip(selected.last()).map(|(a, b)| a.seq..b.seq + 1)
            );
        }
    });
}

#[test]
fn each_span_has_the_extremes_of_its_own_events() {
    for_each_case(300, |case| {
        let (selected, pool) = (case.selected(), POOLS[case.random.below(2) as usize]);
        let found =
            spans::filtered_span_stats(&case.trace, pool, &case.filter, &Progress::default());
        for (span, found) in case.trace.meta().spans.iter().zip(found) {
            let inside = of_pool(&selected, pool).filter(|event| {
                span.seqs().contains(&event.seq)
                    && span.thread.is_none_or(|t| event.thread == Some(t))
            });
            assert_eq!(found, plain_stats(inside).into(), "{span:?}");
        }
    });
}

#[test]
fn the_innermost_span_is_the_last_one_open() {
    for_each_case(60, |case| {
        let (spans, index) = (&case.trace.meta().spans, SpanIndex::new(case.trace.meta()));
        for event in &case.events {
            let plain = spans.iter().rposition(|span| {
                span.seqs().contains(&event.seq)
                    && span.thread.is_none_or(|t| event.thread == Some(t))
            });
            assert_eq!(index.at(event.seq, event.thread), plain);
        }
    });
}

#[test]
fn a_budget_keeps_totals_exact_and_owns_up_to_the_rest() {
    for_each_case(150, |case| {
        let (budgeted, progress) = (case.budgeted(case.events.len() * 2 / 3), &Progress::default());
        let tally = |trace, filter| Tally::of(trace, filter, progress);
        let all = Filter::default();
        assert_eq!(tally(&budgeted, &all).pools, tally(&case.trace, &all).pools);

        let (found, selected) = (tally(&budgeted, &case.filter), case.selected().len() as u64);
        assert!((found.events()..=found.events() + found.undecided_events).contains(&selected));

        let span_stats = |trace, pool| {
            spans::filtered_span_stats(trace, pool, &Filter::default(), &Progress::default())
        };
        let truths = span_stats(&case.trace, POOLS[0]);
        for (found, truth) in span_stats(&budgeted, POOLS[0]).into_iter().zip(truths) {
            assert!(found.incomplete || found == truth, "{found:?} {truth:?}");
            assert!(found.peak_allocated_bytes <= truth.peak_allocated_bytes);
        }
    });
}

#[test]
fn lifetimes_run_from_each_selected_allocation_to_its_free() {
    for_each_case(100, |case| {
        let pool = &case.trace.meta().pools[0];
        let Some(found) = Lifetimes::of(&case.trace, pool, &case.filter, &Progress::default())
        else {
            return assert!(case.events.is_empty());
        };
        let (mut lived, mut never_freed, mut unknown) = (Vec::new(), 0, 0);
        for born in of_pool(&case.selected(), pool.id).filter(|e| e.shape.kind == Kind::Allocate) {
            let next = of_pool(&case.events, pool.id).find(|event| {
                event.seq > born.seq
                    && event.address == born.address
                    && event.shape.kind <= Kind::Free
            });
            match next {
                Some(event) if event.shape.kind == Kind::Free => lived.push(event.seq - born.seq),
                Some(_) => unknown += 1,
                None => never_freed += 1,
            }
        }
        assert_eq!((found.never_freed, found.unknown), (never_freed, unknown));
        assert_eq!(found.by_events.iter().map(|bin| bin.count).sum::<u64>(), lived.len() as u64);
        for bin in found.by_events {
            let range = bin.from_events..bin.below_events.unwrap();
            assert_eq!(bin.count, lived.iter().filter(|n| range.contains(n)).count() as u64);
        }
    });
}
