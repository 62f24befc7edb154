//! Failures with a known cause. Each fix is checked by running the program again under it.

use poolscope::diagnose::why::{Cause, Oom, Request, Why};
use poolscope::replay::Trust;
use poolscope::replay::caching::MIB;
use poolscope::schema::{Event, Kind, Shape};

use crate::job::{Form, Job, why};

const EXPANDABLE: &str = "expandable_segments:True";

/// Explains the program's last failure, and holds every fix to its promise.
fn explain(conf: &str, capacity_mib: u64, program: impl Fn(&mut Job)) -> (Oom, String) {
    let job = Job::run(conf, capacity_mib, &program);
    assert!(job.last_request_failed());
    let (mut report, text) = why(&job.trace(Form::Snapshot), &Request::default());
    let oom = report.ooms.pop().unwrap();
    for fix in &oom.remedy.fixes {
        assert!(!Job::run(&fix.conf, capacity_mib, &program).last_request_failed(), "{}", fix.conf);
        assert!(text.contains("cannot show that the rest"));
    }
    (oom, text)
}

fn confs(oom: &Oom) -> Vec<&str> {
    oom.remedy.fixes.iter().map(|fix| fix.conf.as_str()).collect()
}

/// Small blocks move into freed large ones, and stay.
fn pin_segments(job: &mut Job, count: usize) {
    let mut fillers = Vec::new();
    for _ in 0..count {
        job.line = 2;
        let large = job.take(100);
        job.free(large);
        job.line = 3;
        job.take(4);
        job.line = 4;
        fillers.push(job.take(96));
    }
    fillers.into_iter().for_each(|slot| job.free(slot));
    job.line = 5;
}

/// Every page keeps a live block, under any settings.
fn checkerboard(job: &mut Job) {
    let slots: Vec<u32> = (0..200).map(|_| job.take(2)).collect();
    slots.into_iter().step_by(2).for_each(|slot| job.free(slot));
    job.line = 5;
}

#[test]
fn pinned_segments_are_named_and_cured() {
    let program = |job: &mut Job| {
        pin_segments(job, 8);
        job.take(300);
    };
    let (oom, text) = explain("default", 1000, program);
    assert_eq!(
        (oom.verdict.cause, oom.account.site.as_deref()),
        (Cause::Fragmented, Some("step (train.py:5)"))
    );
    assert_eq!(oom.account.parts.idle_pinned_bytes, Some(8 * 96 * MIB));
    let pin = &oom.account.pins[0];
    assert_eq!(
        (pin.site.as_deref(), pin.blocks, pin.idle_bytes),
        (Some("step (train.py:3)"), 8, 8 * 96 * MIB)
    );
    assert!(confs(&oom).contains(&EXPANDABLE) && confs(&oom).contains(&"max_split_size_mb:64"));
    assert!(text.contains("export PYTORCH_CUDA_ALLOC_CONF="));
    for fix in &oom.remedy.fixes {
        let spare_mib = fix.headroom_bytes.unwrap() / MIB;
        assert_eq!(Job::run(&fix.conf, 1000 - spare_mib, program).failures, 0);
        assert_ne!(Job::run(&fix.conf, 998 - spare_mib, program).failures, 0);
    }
}

#[test]
fn fragmentation_that_no_setting_cures_gets_a_shortfall() {
    let program = |job: &mut Job| {
        checkerboard(job);
        job.take(200);
    };
    for conf in ["default", EXPANDABLE] {
        let (oom, text) = explain(conf, 500, program);
        assert_eq!((oom.verdict.cause, confs(&oom)), (Cause::Fragmented, vec![]));
        assert_eq!(oom.remedy.shortfall.unwrap().bytes, 100 * MIB);
        assert!(
            text.contains("No allocator setting gets past") && text.contains("100 MiB must go")
        );
    }
}

#[test]
fn exhaustion_says_how_much_must_go() {
    let (oom, text) = explain("default", 500, |job| {
        job.take(400);
        job.line = 2;
        job.take(130);
    });
    assert_eq!(
        (oom.verdict.cause, oom.verdict.must_free_bytes),
        (Cause::Exhausted, Some(30 * MIB))
    );
    assert_eq!(oom.account.holders.as_ref().unwrap()[0].name, "step (train.py:1)");
    assert!(confs(&oom).is_empty() && text.contains("At least 30.0 MiB must go"));
}

#[test]
fn a_setting_that_does_harm_is_taken_away() {
    let (oom, text) = explain("roundup_power2_divisions:2", 1000, |job| {
        (0..3).for_each(|_| _ = job.take(260));
    });
    assert_eq!(oom.account.parts.rounding_bytes, Some(2 * 124 * MIB));
    assert_eq!(confs(&oom)[0], "default");
    assert!(text.contains("unset PYTORCH_CUDA_ALLOC_CONF") && text.contains("of it is rounding"));
}

#[test]
fn idle_memory_on_other_streams_is_told_apart() {
    let (oom, text) = explain("default", 500, |job| {
        job.lane.stream = 16;
        checkerboard(job);
        job.lane.stream = 0;
        job.take(200);
    });
    assert_eq!((oom.verdict.cause, confs(&oom)), (Cause::Fragmented, vec![]));
    assert_eq!(oom.account.parts.idle_other_streams_bytes, Some(200 * MIB));
    assert_eq!(
        (oom.account.largest_free_bytes, oom.account.largest_usable_free_bytes),
        (Some(2 * MIB), Some(0))
    );
    assert!(text.contains("idle on other streams, which alone"));
}

#[test]
fn private_pools_keep_their_idle_memory_under_every_setting() {
    for mid_run in [false, true] {
        let (oom, text) = explain("default", 500, |job| {
            job.lane.private_pool = Some(1);
            let graph = job.take(400);
            job.free(graph);
            job.lane.private_pool = None;
            if mid_run {
                job.begin_history();
            }
            job.take(200);
        });
        assert_eq!((oom.verdict.cause, confs(&oom)), (Cause::Fragmented, vec![]));
        assert_eq!(oom.account.parts.idle_other_pools_bytes, Some(400 * MIB));
        assert!(text.contains("idle in private pools, which keep it"));
    }
}

#[test]
fn a_free_that_completes_too_late_is_the_story() {
    let (oom, text) = explain("default", 500, |job| {
        let large = job.take(400);
        job.free(large);
        job.take(4);
        let shared = job.take(390);
        job.defer(shared);
        job.take(300);
    });
    assert_eq!((oom.verdict.cause, oom.fidelity.unwrap().trust), (Cause::Fragmented, Trust::High));
    assert!(oom.remedy.replay_is_decisive && text.contains("waited for other streams"));
}

#[test]
fn pending_frees_are_a_part_of_their_own() {
    let (oom, text) = explain("default", 500, |job| {
        let shared = job.take(400);
        job.defer(shared);
        job.lane.private_pool = Some(1);
        job.take(300);
    });
    assert_eq!((oom.account.parts.pending_bytes, confs(&oom)), (400 * MIB, vec![]));
    assert!(text.contains("still waiting for other streams"));
}

#[test]
fn memory_outside_the_pool_shows_once_the_device_is_known() {
    let trace =
        Job::run("default", 500, |job| [400, 130].into_iter().for_each(|mib| _ = job.take(mib)))
            .trace(Form::Snapshot);
    let (report, _) =
        why(&trace, &Request { device_bytes: Some(2000 * MIB), ..Default::default() });
    let oom = &report.ooms[0];
    assert_eq!(
        (oom.verdict.cause, oom.account.parts.outside_pool_bytes),
        (Cause::OutsidePool, Some(1500 * MIB))
    );
    // What a CUDA context takes anyway is no cause.
    let (usual, _) = why(&trace, &Request { device_bytes: Some(540 * MIB), ..Default::default() });
    assert_eq!(usual.ooms[0].verdict.cause, Cause::Exhausted);
    let too_small = Request { device_bytes: Some(499 * MIB), ..Default::default() };
    assert!(
        Why::of(&trace, &too_small, &Default::default())
            .unwrap_err()
            .to_string()
            .contains("cannot have had")
    );
}

#[test]
fn room_that_the_pool_once_had_was_taken_outside_it() {
    let (oom, _) = explain("default", 1000, |job| {
        let early = job.take(900);
        job.free(early);
        job.empty_cache();
        job.take(100);
        job.set_device(|device| device.capacity_bytes = 300 * MIB);
        job.take(400);
    });
    assert_eq!((oom.verdict.cause, confs(&oom)), (Cause::OutsidePool, vec![]));
    assert_eq!(
        (oom.account.parts.outside_pool_bytes, oom.fidelity.unwrap().trust),
        (Some(600 * MIB), Trust::High)
    );
}

#[test]
fn a_memory_fraction_is_recognised_whether_stated_or_not() {
    let program = |job: &mut Job| (0..3).for_each(|_| _ = job.take(200));
    let (stated, _) = explain("per_process_memory_fraction:0.5", 1000, program);
    assert_eq!(
        (stated.verdict.cause, stated.verdict.capacity_bytes),
        (Cause::Exhausted, Some(500 * MIB))
    );
    assert_eq!(confs(&stated), ["per_process_memory_fraction:1.0"]);

    let (called, text) = explain("default", 1000, |job| {
        job.set_device(|device| device.limit_bytes = Some(500 * MIB));
        program(job);
    });
    assert_eq!(
        (called.verdict.cause, called.verdict.capped, confs(&called)),
        (Cause::Exhausted, true, vec![])
    );
    assert!(
        called.remedy.fits_without_cap == Some(true)
            && text.contains("set_per_process_memory_fraction")
    );

    // The cap lies between 400 and 700 MiB, and 500 are needed.
    let (open, _) = explain("default", 1000, |job| {
        job.set_device(|device| device.limit_bytes = Some(600 * MIB));
        checkerboard(job);
        job.take(300);
    });
    assert_eq!((open.verdict.cause, open.verdict.cause_is_certain), (Cause::Unknown, false));
}

#[test]
fn each_of_several_failures_gets_its_own_answer() {
    let job = Job::run("default", 1000, |job| {
        pin_segments(job, 8);
        [5000, 300, 50, 960].into_iter().for_each(|mib| _ = job.take(mib));
    });
    let (report, text) =
        why(&job.trace(Form::Snapshot), &Request { failure: Some(2), ..Default::default() });
    let answers: Vec<_> =
        report.ooms.iter().map(|oom| (oom.verdict.cause, confs(oom).is_empty())).collect();
    assert_eq!(
        answers,
        [(Cause::Exhausted, true), (Cause::Fragmented, false), (Cause::Exhausted, true)]
    );
    assert!(text.contains("(failure 2 of 3)") && text.contains("All 3 failures"));
}

#[test]
fn a_re_laid_start_is_not_mistaken_for_a_fix() {
    let (oom, text) = explain("default", 500, |job| {
        checkerboard(job);
        job.begin_history();
        job.take(200);
    });
    assert_eq!(oom.verdict.cause, Cause::Fragmented);
    assert!(!oom.remedy.replay_is_decisive && confs(&oom).is_empty());
    assert_eq!(oom.remedy.unproven_fix.unwrap().conf, EXPANDABLE);
    assert!(text.contains("No setting is shown to help"));
}

#[test]
fn a_fix_that_works_with_the_old_gaps_kept_needs_no_history() {
    let (oom, _) = explain("default", 1000, |job| {
        pin_segments(job, 8);
        job.begin_history();
        job.take(300);
    });
    assert_eq!((oom.remedy.replay_is_decisive, confs(&oom)), (false, vec![EXPANDABLE]));
}

#[test]
fn a_history_that_begins_mid_run_still_finds_a_real_fix() {
    let (oom, _) = explain("default", 1200, |job| {
        job.take(200);
        job.begin_history();
        pin_segments(job, 8);
        job.take(300);
    });
    assert!(oom.remedy.replay_is_decisive && confs(&oom).contains(&EXPANDABLE));
    assert_eq!(oom.fidelity.unwrap().trust, Trust::Fair);
}

#[test]
fn a_replay_that_just_misses_the_failure_still_tells_settings_apart() {
    // A profiler trace hides the second stream, so the model saves that stream's segment.
    let program = |job: &mut Job| {
        job.take(1);
        job.lane.stream = 16;
        job.take(1);
        job.lane.stream = 0;
        let early = job.take(996);
        job.free(early);
        job.empty_cache();
        pin_segments(job, 7);
        job.take(298);
    };
    let job = Job::run("default", 1000, program);
    let (report, text) = why(&job.trace(Form::Profiler), &Request::default());
    let oom = &report.ooms[0];
    assert_eq!(oom.fidelity.as_ref().unwrap().trust, Trust::Low);
    assert!(text.contains("in a replay that is only a rough guide"));
    assert_eq!(confs(oom), ["max_split_size_mb:64", "max_split_size_mb:32"]);
    assert!(confs(oom).iter().all(|conf| Job::run(conf, 1000, program).failures == 0));
}

#[test]
fn a_cache_that_was_not_emptied_is_not_called_pinned() {
    let mut job = Job::run("default", 500, |job| {
        let slots = [200, 200].map(|mib| job.take(mib));
        slots.into_iter().for_each(|slot| job.free(slot));
    });
    let mut failure = *job.events.last().unwrap();
    failure.shape = Shape::new(failure.shape.pool, Kind::Failed, 300 * MIB);
    job.events.push(Event { address: None, device_free_bytes: Some(100 * MIB), ..failure });
    let (report, text) = why(&job.trace(Form::Snapshot), &Request::default());
    assert_eq!(report.ooms[0].account.parts.idle_cached_bytes, Some(400 * MIB));
    assert!(text.contains("400 MiB lay in wholly free segments"));
}

#[test]
fn a_failure_without_a_stream_may_use_any_free_block() {
    let mut job = Job::run("default", 1000, |job| {
        pin_segments(job, 8);
        job.take(300);
    });
    job.events.last_mut().unwrap().stream = None;
    let (report, _) = why(&job.trace(Form::Snapshot), &Request::default());
    assert_eq!(report.ooms[0].account.largest_usable_free_bytes, Some(96 * MIB));
}

#[test]
fn a_trace_without_segments_is_explained_too() {
    let job = Job::run("default", 1000, |job| {
        pin_segments(job, 8);
        job.take(300);
    });
    let (report, text) = why(&job.trace(Form::Profiler), &Request::default());
    let oom = &report.ooms[0];
    assert_eq!(
        (oom.verdict.cause, oom.verdict.capacity_bytes),
        (Cause::Fragmented, Some(800 * MIB))
    );
    assert!(confs(oom).contains(&EXPANDABLE) && text.contains("inferred from addresses"));
}

#[test]
fn a_trace_without_a_failure_gets_the_account_of_its_peak() {
    let job = Job::run("default", 1000, |job| pin_segments(job, 3));
    let (report, text) = why(&job.trace(Form::Snapshot), &Request::default());
    let peak = report.peak.unwrap();
    assert_eq!((peak.allocated_bytes, report.ooms.len()), (300 * MIB, 0));
    assert!(text.starts_with("No allocation failed") && text.contains("step (train.py:4)"));
}

#[test]
fn a_setting_that_may_help_within_the_capacitys_range_is_not_ruled_out() {
    let program = |job: &mut Job| {
        let slots = [150, 150].map(|mib| job.take(mib));
        job.free(slots[0]);
        job.take(30);
        job.free(slots[1]);
        job.take(30);
        job.take(360);
    };
    assert_eq!(Job::run(EXPANDABLE, 500, program).failures, 0);
    let trace = Job::run("default", 500, program).trace(Form::Profiler);
    let (report, text) = why(&trace, &Request::default());
    let oom = &report.ooms[0];
    assert!(confs(oom).is_empty() && !text.contains("No allocator setting gets past"));
    assert_eq!(oom.remedy.unproven_fix.as_ref().unwrap().conf, EXPANDABLE);
}

#[test]
fn a_cap_is_at_least_what_it_once_allowed() {
    let (oom, _) = explain(EXPANDABLE, 1000, |job| {
        job.set_device(|device| device.limit_bytes = Some(500 * MIB));
        // The second maps 20 MiB, but the cap is tested with its whole size.
        [381, 38, 200].into_iter().for_each(|mib| _ = job.take(mib));
    });
    assert_eq!(oom.verdict.capacity_bytes, Some(438 * MIB));
    assert_ne!(oom.fidelity.unwrap().trust, Trust::Low);
}

#[test]
fn a_fix_sets_the_variable_that_the_run_read() {
    let job = Job::run("default", 1000, |job| {
        job.variable = "PYTORCH_HIP_ALLOC_CONF";
        pin_segments(job, 8);
        job.take(300);
    });
    let (_, text) = why(&job.trace(Form::Snapshot), &Request::default());
    assert!(text.contains("export PYTORCH_HIP_ALLOC_CONF=") && !text.contains("CUDA_ALLOC"));
}
