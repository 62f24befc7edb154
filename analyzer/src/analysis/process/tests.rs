//! Accounts of made-up processes, held against a count of every byte.

use std::collections::BTreeMap;
use std::path::Path;

use poolscope_schema::fact::{
    Census, HighWater, Occasion, PageRuns, Pages, Region, RegionKind, Sharing,
};
use poolscope_schema::note::{Frame, FrameRef, Pool, Stack, StackMode};
use poolscope_schema::{
    Body, Event, Fact, FactNote, Kind, Note, PoolId, Shape, StackId, Totals, TraceWriter,
};

use super::book::Detail;
use super::{Account, Footprint, Holder, Point, Stacked, history, run_peak};
use crate::analysis::moment::Moment;
use crate::analysis::sites::Grouping;
use crate::scan::testing::Random;
use crate::trace::Trace;

const PAGE: u64 = 4096;
const KIB: u64 = 1024;
/// The innermost first. Each pool's blocks have the stack of its own number and name.
const POOLS: [&str; 3] = ["cpu", "heap", "mapped"];
const HEAP: u8 = 1;
const MAPPED: u8 = 2;

struct Made {
    writer: TraceWriter<Vec<u8>>,
    totals: [Totals; 3],
    time_us: u64,
}

impl Made {
    fn new() -> Made {
        Made::with_chunk_events(7)
    }

    fn with_chunk_events(events: usize) -> Made {
        let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(events);
        let mut note = |body| writer.note(&Note::at(0, body)).unwrap();
        note(Body::Process(Box::default()));
        for (id, name) in (0..).zip(POOLS) {
            let allocator = if id == MAPPED { "kernel" } else { "glibc-like" }.to_owned();
            note(Body::Pool(Box::new(Pool {
                id: PoolId(id),
                name: name.to_owned(),
                allocator,
                stacks: StackMode::All,
                ..Default::default()
            })));
            note(Body::Frame(Frame {
                id: id.into(),
                function: name.to_owned(),
                ..Default::default()
            }));
            note(Body::Stack(Stack {
                id: StackId(id.into()),
                frames: vec![FrameRef::Source(id.into())],
                truncated: false,
            }));
        }
        Made { writer, totals: Default::default(), time_us: 0 }
    }

    fn event(&mut self, pool: u8, kind: Kind, address: u64, bytes: u64) {
        let (shape, totals) =
            (Shape::new(PoolId(pool), kind, bytes), &mut self.totals[usize::from(pool)]);
        (*totals, self.time_us) = (totals.after(&shape), self.time_us + 20_000);
        let (address, time_us, stack) =
            (Some(address), Some(self.time_us), Some(StackId(pool.into())));
        let event = Event {
            seq: self.writer.next_seq(),
            shape,
            totals: *totals,
            address,
            time_us,
            stack,
            ..Default::default()
        };
        self.writer.event(&event).unwrap();
    }

    fn fact(&mut self, fact: Fact) {
        self.writer
            .fact(&FactNote {
                time_us: Some(self.time_us),
                ..FactNote::at(self.writer.next_seq(), fact)
            })
            .unwrap();
    }

    /// A census of one anonymous region, in which these pages are resident.
    fn census(
        &mut self,
        pages: impl Iterator<Item = u64> + Clone,
        change: impl FnOnce(&mut Census),
    ) {
        let mut census = Census::default();
        (census.rss_bytes, self.time_us) = (pages.clone().count() as u64 * PAGE, self.time_us + 1);
        change(&mut census);
        let resident = PageRuns::new(0, PAGE, pages.map(|page| page * PAGE..(page + 1) * PAGE));
        let region = Region {
            size_bytes: 1 << 30,
            kind: RegionKind::Anonymous,
            resident,
            ..Default::default()
        };
        self.fact(Fact::Census(census));
        self.fact(Fact::Pages(Pages { page_bytes: PAGE, regions: vec![region] }));
    }

    fn trace(self) -> Trace {
        Trace::from_bytes(Path::new("made"), self.writer.finish().unwrap()).unwrap()
    }
}

fn bytes_of(account: &Account, name: &str) -> u64 {
    account
        .holders
        .iter()
        .filter(|own| own.site.name.starts_with(name))
        .map(|own| own.site.bytes)
        .sum()
}

#[test]
fn each_resident_byte_goes_to_the_innermost_pool_that_holds_it() {
    for seed in 1..20u64 {
        let mut numbers = Random(seed);
        let mut random = |bound: u64| numbers.below(bound);
        // In units of 1 KiB, each pool's live blocks by their start.
        let (mut made, mut live, mut expected) = (
            Made::with_chunk_events(seed.pow(2) as usize),
            [(); 3].map(|()| BTreeMap::new()),
            Vec::new(),
        );
        for _ in 0..4 {
            for _ in 0..40 {
                let (pool, start, units) = (random(3) as u8, 1 + random(1900), 8 + random(90));
                let blocks = &mut live[usize::from(pool)];
                let overlapped = blocks
                    .range(..start + units)
                    .next_back()
                    .filter(|(from, size)| *from + *size > start);
                if let Some((&from, &size)) = overlapped {
                    blocks.remove(&from);
                    made.event(pool, Kind::Free, from * KIB, size * KIB);
                } else {
                    blocks.insert(start, units);
                    made.event(pool, Kind::Allocate, start * KIB, units * KIB);
                }
            }
            let pages: Vec<u64> = (0..500).filter(|_| random(3) > 0).collect();
            made.census(pages.iter().copied(), |_| ());
            let mut held = [0; 4];
            for unit in pages.iter().flat_map(|page| page * 4..page * 4 + 4) {
                let holds = |blocks: &BTreeMap<u64, u64>| {
                    blocks.iter().any(|(&from, size)| (from..from + size).contains(&unit))
                };
                held[live.iter().position(holds).unwrap_or(3)] += KIB;
            }
            expected.push((made.time_us, held));
        }
        let trace = made.trace();
        let (points, stacked) = (history(&trace), Stacked::of(&trace, 2));
        assert_eq!((points.len(), &stacked.points), (4, &points));
        for (index, (time_us, held)) in expected.into_iter().enumerate() {
            let account = Account::at(&trace, &Moment::TimeUs(time_us)).unwrap();
            assert_eq!(
                ["cpu", "heap", "mapped", "(anonymous"].map(|name| bytes_of(&account, name)),
                held,
                "seed {seed}"
            );
            assert_eq!(
                (account.parts, account.parts.live_bytes),
                (points[index].parts, held[0] + held[1])
            );
            let shown: u64 = stacked.holders.iter().map(|own| own.1[index]).sum();
            assert_eq!(shown + stacked.other_bytes[index], account.rss_bytes);
        }
    }
}

/// A chunk of one event has no pair to strike out, so the ledger then applies every event.
#[test]
fn blocks_that_come_and_go_between_two_stops_change_no_account() {
    let accounts = |seed: u64, chunk_events: usize| {
        let (mut random, mut made) = (Random(seed), Made::with_chunk_events(chunk_events));
        let mut live = BTreeMap::new();
        for _ in 0..600 {
            let (pool, address) = (random.below(3) as u8, (1 + random.below(12)) * 64 * KIB);
            match live.remove(&(pool, address)) {
                Some(bytes) => made.event(pool, Kind::Free, address, bytes),
                None => {
                    let bytes = KIB << random.below(6);
                    live.insert((pool, address), bytes);
                    made.event(pool, Kind::Allocate, address, bytes);
                }
            }
            if random.one_in(90) {
                made.census(0..220, |_| ());
            }
        }
        let trace = made.trace();
        let points = history(&trace);
        let at = |point: &Point| Account::at(&trace, &Moment::TimeUs(point.time_us)).unwrap();
        let accounts: Vec<Account> = points.iter().map(at).collect();
        for (point, whole) in points.iter().zip(&accounts) {
            let (moment, detail) = (Moment::TimeUs(point.time_us), Detail::Outside(PoolId(HEAP)));
            let quick =
                Account::in_detail(&trace, &moment, Grouping::OwnLine, None, detail).unwrap();
            let outside = |own: &Account| {
                let is_outside = |own: &&Holder| own.pool.as_deref() != Some("heap");
                (own.parts, Vec::from_iter(own.holders.iter().filter(is_outside).cloned()))
            };
            assert_eq!(outside(&quick), outside(whole), "seed {seed}");
        }
        (accounts, points)
    };
    for seed in 0..12 {
        let plain = accounts(seed, 1);
        assert!(!plain.1.is_empty());
        assert_eq!(accounts(seed, 40 + 50 * seed as usize), plain, "seed {seed}");
    }
}

#[test]
fn a_spike_between_censuses_goes_to_its_block_and_not_to_a_reservation() {
    let mut made = Made::new();
    made.event(HEAP, Kind::Allocate, 100 * PAGE, 50 * PAGE);
    made.census(100..150, |_| ());
    let after_us = made.time_us;
    made.event(MAPPED, Kind::Allocate, 10_000 * PAGE, 90_000 * PAGE);
    made.event(HEAP, Kind::Allocate, 1000 * PAGE, 800 * PAGE);
    made.event(HEAP, Kind::Free, 1000 * PAGE, 800 * PAGE);
    made.fact(Fact::HighWater(HighWater {
        bytes: 760 * PAGE,
        after_us,
        by_us: made.time_us,
        is_final: true,
    }));
    made.census((100..150).chain(10_000..10_010), |_| ());

    let account = Account::at(&made.trace(), &Moment::Peak).unwrap();
    assert_eq!((account.rss_bytes, account.estimated_bytes), (760 * PAGE, 710 * PAGE));
    assert_eq!(["heap", "mapped"].map(|name| bytes_of(&account, name)), [750 * PAGE, 10 * PAGE]);
    assert!(account.nearness().contains("estimated"));
}

#[test]
fn a_run_counts_a_shared_page_once() {
    let worker = || {
        let mut made = Made::new();
        let sharing = Some(Sharing { shared_bytes: 90 * PAGE, proportional_bytes: 40 * PAGE });
        made.census(0..100, |census| census.sharing = sharing);
        made.census(0..100, |census| (census.sharing, census.occasion) = (sharing, Occasion::Exit));
        Footprint::of(&made.trace())
    };
    assert_eq!(run_peak(&[worker(), worker(), worker()]), Some(120 * PAGE));
    assert_eq!(run_peak(&[]), None);
}

#[test]
fn wild_figures_still_add_up() {
    let mut made = Made::new();
    for pool in 0..3 {
        made.event(pool, Kind::Allocate, u64::MAX - 5, u64::MAX / 2);
        made.event(pool, Kind::Allocate, 1, u64::MAX / 2);
        made.event(pool, Kind::Free, 7, 3);
    }
    made.census(0..9, |census| census.rss_bytes = u64::MAX / 2);
    made.fact(Fact::HighWater(HighWater {
        bytes: u64::MAX,
        after_us: u64::MAX,
        by_us: u64::MAX,
        is_final: false,
    }));
    let trace = made.trace();
    for moment in [Moment::Peak, Moment::End, Moment::Start] {
        let account = Account::at(&trace, &moment).unwrap();
        assert_eq!(bytes_of(&account, ""), account.rss_bytes);
    }
}
