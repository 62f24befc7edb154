//! Random programs: a replay of their recording must say what running them again does.

use poolscope::replay::Trust;
use poolscope::replay::caching::{MIB, TieBreak};
use poolscope::replay::policy::Lane;
use poolscope::schema::{Event, Flags, Kind};

use crate::job::{Form, Job, compare};

const CONFS: [&str; 6] = [
    "default",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "expandable_segments:True,max_split_size_mb:64",
    "roundup_power2_divisions:4",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
];

#[derive(Clone, Copy, Default)]
struct Mix {
    /// Streams, a private pool and delayed frees.
    lanes: bool,
    flushes: bool,
    mid_run: bool,
}

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % bound
    }
}

fn program(job: &mut Job, seed: u64, mix: Mix) {
    let (mut dice, mut live) = (Dice(seed), Vec::new());
    for turn in 0..800 {
        if mix.mid_run && turn == 300 {
            job.begin_history();
        }
        match dice.below(100) {
            0 if mix.flushes => job.empty_cache(),
            1..5 if mix.lanes && !live.is_empty() => {
                job.defer(live[dice.below(live.len() as u64) as usize])
            }
            _ if dice.below(80) < live.len() as u64 => {
                job.free(live.swap_remove(dice.below(live.len() as u64) as usize))
            }
            _ => {
                if mix.lanes {
                    job.lane = Lane {
                        stream: 16 * dice.below(2),
                        private_pool: (dice.below(30) == 0).then_some(1),
                    };
                }
                let scale = [4096, MIB / 4, 2 * MIB, 12 * MIB][dice.below(4) as usize];
                live.push(job.take_bytes(scale * (1 + dice.below(6)) - dice.below(2) * 700));
            }
        }
    }
}

#[test]
fn whole_histories_replay_exactly_under_their_own_settings() {
    let mut failures = 0;
    for (seed, conf) in (0..).zip(CONFS) {
        for tie_break in TieBreak::ALL {
            let mut job = Job::new(conf, 900, tie_break);
            program(&mut job, seed, Mix { lanes: true, flushes: true, mid_run: false });
            let found = compare(&job.trace(Form::Snapshot), &[conf], None, true);
            let (fidelity, context) = (&found.fidelity, format!("{conf}, {tie_break:?}"));
            assert_eq!(fidelity.matched, fidelity.allocations, "{context}");
            assert_ne!(fidelity.trust, Trust::Low, "{context}: {:?}", fidelity.caveats);
            assert_eq!(
                found.results[0].peak_reserved_bytes,
                job.peak_reserved_bytes(),
                "{context}"
            );
            assert_eq!(found.results[0].fits, job.failures == 0, "{context}");
            failures += job.failures;
        }
    }
    assert!(failures > 20, "the programs no longer run out of memory");
}

#[test]
fn the_tie_break_is_found() {
    for tie_break in TieBreak::ALL {
        let mut job = Job::new("default", 9000, tie_break);
        program(&mut job, 7, Mix::default());
        assert_eq!(
            compare(&job.trace(Form::Snapshot), &["default"], None, true).fidelity.tie_break,
            tie_break
        );
    }
}

#[test]
fn other_settings_replay_as_they_would_have_run() {
    let program = |job: &mut Job| program(job, 11, Mix { lanes: true, ..Default::default() });
    let trace = Job::run("default", 9000, program).trace(Form::Snapshot);
    for trial in compare(&trace, &CONFS, Some(9000 * MIB), false).results {
        assert_eq!(
            trial.peak_reserved_bytes,
            Job::run(&trial.conf, 9000, program).peak_reserved_bytes()
        );
        let smallest_mib = trial.smallest_capacity_bytes.unwrap() / MIB;
        assert_eq!(Job::run(&trial.conf, smallest_mib, program).failures, 0, "{}", trial.conf);
        assert_ne!(Job::run(&trial.conf, smallest_mib - 2, program).failures, 0, "{}", trial.conf);
    }
}

#[test]
fn what_the_allocator_released_by_itself_is_not_repeated_under_other_settings() {
    let mut releases = 0;
    for (seed, conf) in (0..8).zip([CONFS[0], CONFS[2], CONFS[5], CONFS[5]].iter().cycle()) {
        let program = |job: &mut Job| {
            job.let_pool_flush(1);
            program(job, seed, Mix { lanes: true, ..Default::default() });
            // This reveals the capacity, and fails under any settings.
            job.lane = Lane::default();
            job.take(100_000);
        };
        let job = Job::run(conf, 1100, program);
        if job.failures > 1 {
            continue;
        }
        releases += job.events.iter().filter(|e| e.shape.kind == Kind::SegmentReleased).count();
        let found = compare(&job.trace(Form::Snapshot), &["default"], Some(9000 * MIB), true);
        let (replayed, rerun) = (&found.results[0], Job::run("default", 9000, program));
        assert_eq!(
            replayed.peak_reserved_bytes,
            rerun.peak_reserved_bytes(),
            "{conf}, seed {seed}"
        );
    }
    assert!(releases > 100, "{releases}");
}

#[test]
fn a_private_pool_flushes_the_cache_if_it_did_in_the_recording() {
    let program = |job: &mut Job| {
        job.let_pool_flush(1);
        let cached = job.take(400);
        job.free(cached);
        job.lane.private_pool = Some(1);
        [300, 300].into_iter().for_each(|mib| _ = job.take(mib));
    };
    let trace = Job::run("default", 500, program).trace(Form::Snapshot);
    assert_eq!(compare(&trace, &["default"], None, true).fidelity.trust, Trust::High);
    let roomy = &compare(&trace, &["default"], Some(2000 * MIB), true).results[0];
    assert_eq!(roomy.peak_reserved_bytes, 1000 * MIB);
}

#[test]
fn histories_that_begin_mid_run_reproduce_their_failures() {
    for seed in 0..12 {
        let conf = CONFS[seed as usize % 3];
        let job = Job::run(conf, 900, |job| {
            program(job, seed, Mix { lanes: true, flushes: true, mid_run: true })
        });
        let fidelity = compare(&job.trace(Form::Snapshot), &[conf], None, true).fidelity;
        assert!(fidelity.share().unwrap() > 0.95, "{conf}, seed {seed}: {fidelity:?}");
        assert!(
            fidelity.caveats.iter().all(|caveat| !caveat.contains("Under the recorded")),
            "{conf}, seed {seed}: {fidelity:?}"
        );
    }
}

#[test]
fn segments_and_settings_are_inferred_from_addresses_and_totals() {
    for (seed, conf) in (0..6).zip(CONFS[..2].iter().cycle()) {
        let job = Job::run(conf, 900, |job| {
            program(job, seed, Mix { flushes: true, ..Default::default() })
        });
        let found = compare(&job.trace(Form::Profiler), &[conf], None, true);
        assert_eq!(&found.recorded_conf, conf);
        assert!(
            found.fidelity.share().unwrap() > 0.99,
            "{conf}, seed {seed}: {:?}",
            found.fidelity
        );
        assert_eq!(
            found.baseline.peak_reserved_bytes,
            job.peak_reserved_bytes(),
            "{conf}, seed {seed}"
        );
        assert_ne!(found.fidelity.trust, Trust::High);
    }
}

#[test]
fn hidden_streams_show_as_poor_fidelity() {
    let job = Job::run("default", 9000, |job| {
        program(job, 3, Mix { lanes: true, mid_run: true, flushes: false })
    });
    let fidelity = compare(&job.trace(Form::Profiler), &["default"], None, true).fidelity;
    assert!(fidelity.share().unwrap() < 0.9 && fidelity.trust == Trust::Low, "{fidelity:?}");
}

#[test]
fn nonsense_in_a_trace_is_survived() {
    for seed in 0..24 {
        let mix = Mix { lanes: true, flushes: true, mid_run: seed % 3 == 0 };
        let mut job = Job::run(CONFS[seed as usize % 2], 700, |job| program(job, seed, mix));
        let mut dice = Dice(seed);
        job.events.truncate(500 + job.events.len() / 4);
        for _ in 0..60 {
            let other = job.events[dice.below(job.events.len() as u64) as usize];
            let index = dice.below(job.events.len() as u64) as usize;
            let event: &mut Event = &mut job.events[index];
            let odd = [0, 1, 777, 1 << 40, 1 << 62, u64::MAX - 5, u64::MAX][dice.below(7) as usize];
            match dice.below(9) {
                0 => event.address = Some(odd),
                1 => {
                    event.address =
                        other.address.map(|address| address.wrapping_add(dice.below(2) << 20))
                }
                2 => event.shape.size_bytes = odd,
                3 => event.shape.block_bytes = odd,
                4 => event.shape.kind = Kind::ALL[dice.below(6) as usize],
                5 => event.shape.flags = Flags(dice.below(64) as u8),
                6 => event.totals.reserved_bytes = Some(odd),
                7 => event.totals.allocated_bytes = odd,
                _ => (event.shape.kind, event.device_free_bytes) = (Kind::Failed, Some(odd)),
            }
        }
        let trace = job.trace(if seed % 4 < 2 { Form::Snapshot } else { Form::Profiler });
        let found = compare(&trace, &CONFS[..3], None, seed % 8 != 0);
        assert!(
            found.fidelity.matched <= found.fidelity.allocations
                && found.fidelity.trust < Trust::High
        );
        poolscope::render::replay::text(&found);
        let why =
            poolscope::diagnose::why::Why::of(&trace, &Default::default(), &Default::default())
                .unwrap();
        poolscope::render::why::text(&why);
    }
}
