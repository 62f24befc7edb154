//! `poolscope trend`: the verdict on each call site, and what is not growth.

use std::fs;

use poolscope_schema::note::{Process, Sample};
use poolscope_schema::{Body, Kind};
use poolscope_tests::job::{Job, MIB};
use poolscope_tests::viewed::{SUCCESS, Script, run};
use poolscope_tests::{compile, poolscope};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

fn recorded(source: &str, arguments: &[&str]) -> (TempDir, Value) {
    let (dir, program) = (tempdir().unwrap(), compile(source));
    // Which blocks are sampled differs from run to run. The seeded study covers that.
    let record = ["record", "-o", "run", "--stacks", "all", "--", program.to_str().unwrap()];
    poolscope(&dir, [&record, arguments].concat()).exits(0);
    // This is what `auto` takes for so short a run, unless the machine stalls it.
    let trend = run(&dir, "trend run --pool heap --by events --json").exits(0).json();
    (dir, trend)
}

/// Each site's function and course.
fn courses(trend: &Value) -> Vec<(&str, &str)> {
    let sites = trend["sites"].as_array().unwrap().iter();
    let function = |site: &'_ Value| site["name"].as_str().unwrap().find(' ').unwrap_or(0);
    sites
        .map(|site| {
            (&site["name"].as_str().unwrap()[..function(site)], site["course"].as_str().unwrap())
        })
        .collect()
}

#[test]
fn a_leak_comes_before_a_far_larger_cache_whether_that_is_full_or_filling() {
    for (arguments, cache) in [(["15000", "5", "0"], "levelled"), (["40000", "5", "1"], "unclear")]
    {
        let (dir, trend) = recorded("trend_cache.c", &arguments);
        assert_eq!(trend["verdict"], "MONOTONIC_GROWTH", "{}", trend["reason"]);
        assert_eq!(courses(&trend), [("log_error", "growing"), ("cache_put", cache)]);
        // It leaks 12,000 blocks of 808 bytes. The slope is that of the late windows, which hold a
        // twentieth fewer requests once a filling cache frees blocks too.
        let points = trend["metrics"]["points"].as_f64().unwrap();
        let leaked = trend["growth_bytes_per_point"].as_f64().unwrap() * points;
        assert!((0.94..1.03).contains(&(leaked / (12_000.0 * 808.0))), "{leaked}");

        let command = trend["command"].as_str().unwrap().strip_prefix("poolscope ").unwrap();
        let shown = poolscope(&dir, shlex::split(command).unwrap()).exits(0).stdout;
        assert!(shown.contains("> log_error") && !shown.contains("cache_put"), "{shown}");
        run(&dir, "check run --pool heap --max-growth 1MiB").exits(1);
    }
}

#[test]
fn a_cache_alone_is_not_accused_even_while_it_fills() {
    for slots in ["8000", "40000"] {
        let (_, trend) = recorded("trend_cache.c", &[slots, "0", "1"]);
        assert_ne!(trend["verdict"], "MONOTONIC_GROWTH", "{}", trend["reason"]);
        let courses = courses(&trend);
        assert!(matches!(courses[..], [("cache_put", "levelled" | "unclear")]), "{courses:?}");
    }
}

#[test]
fn a_sawtooth_whose_period_is_no_whole_number_is_a_plateau() {
    for scale in ["1", "1000"] {
        let (_, trend) = recorded("trend_sawtooth.c", &[scale]);
        assert_eq!(trend["verdict"], "STABLE_PLATEAU", "{}", trend["reason"]);
    }
    let row = |row: u32| {
        let noise = f64::from(row.wrapping_mul(row).wrapping_mul(2_654_435_761) >> 24) / 800.0;
        format!("{},{:.2}\n", 10 * row, 16.0 + 3.64 * ((f64::from(row) + 7.1) % 16.99) + noise)
    };
    let (dir, rows) = (tempdir().unwrap(), (0..360).map(row).collect::<String>());
    fs::write(dir.path().join("s.csv"), format!("time_s,rss_mib\n{rows}")).unwrap();
    assert!(run(&dir, "trend s.csv").exits(0).stdout.starts_with("STABLE_PLATEAU\n"));
    run(&dir, "check s.csv --max-growth 0").exits(0);
}

#[test]
fn a_few_bytes_a_step_are_not_growth_but_their_site_is_named() {
    let dir = tempdir().unwrap();
    Job { leak_bytes: 4, ..Job::default() }.write(dir.path().join("job.pscope"));
    let trend = run(&dir, "trend job.pscope --json").exits(0).json();
    assert_eq!(trend["verdict"], "STABLE_PLATEAU");
    assert_eq!(courses(&trend), [("remember", "unclear")]);
    assert!(
        trend["advice"].to_string().contains("remember (train.py:40) keeps 89 blocks"),
        "{}",
        trend["advice"]
    );
}

/// A level heap whose RSS grows by `rise_bytes` with each step of 3,000 events.
fn level_heap(rise_bytes: u64, steps_to_a_sample: u64) -> Value {
    let mut script = Script::new(&["heap"], Process { trace_id: 1, ..Process::default() });
    for step in 0..60 {
        script.begin(1, "step", Some(step));
        for _ in 0..1500 {
            script.event(0, Kind::Allocate, 64).event(0, Kind::Free, 64);
        }
        if step % steps_to_a_sample == 0 {
            let rss_bytes = Some(3 * MIB + step * rise_bytes);
            script.note(Body::Sample(Box::new(Sample { rss_bytes, ..Sample::default() })));
        }
        script.end(1);
    }
    let dir = tempdir().unwrap();
    script.save(SUCCESS, dir.path().join("t.pscope"));
    run(&dir, "trend t.pscope --json").exits(0).json()
}

#[test]
fn the_recorders_own_ring_is_not_the_programs_growth() {
    // Each event takes 16 bytes of the ring.
    let ring = level_heap(3000 * 16, 1);
    assert_eq!(ring["verdict"], "STABLE_PLATEAU", "{}", ring["reason"]);
    assert!(ring["advice"].to_string().contains("No leak was seen"));
    assert_eq!(level_heap(3000 * 16 * 3, 1)["verdict"], "POSSIBLE_ALLOCATOR_RETENTION");
}

#[test]
fn too_few_samples_of_rss_give_no_all_clear() {
    let trend = level_heap(MIB, 20);
    assert!(
        trend["reason"].as_str().unwrap().contains("RSS has too few samples ("),
        "{}",
        trend["reason"]
    );
    assert!(!trend.to_string().contains("No leak"));
}

#[test]
fn the_screen_leads_with_the_line_and_keeps_statistics_for_details() {
    let dir = tempdir().unwrap();
    Job { leak_bytes: MIB, ..Job::default() }.write(dir.path().join("job.pscope"));
    let text = run(&dir, "trend job.pscope").exits(0).stdout;
    let lead = "MONOTONIC_GROWTH\nLive bytes are still growing, by 1.00 MiB a step, at remember (train.py:40).";
    assert!(text.starts_with(lead) && !text.contains("R²") && text.lines().count() < 20, "{text}");
    assert!(!run(&dir, "trend job.pscope --by 50ms").exits(0).stdout.contains("window"));
    assert!(run(&dir, "trend job.pscope --details").exits(0).stdout.contains("R²"));
}

#[test]
fn a_leak_beside_a_backlog_that_drains_gets_no_all_clear() {
    let (dir, trend) = recorded("trend_shapes.c", &["drain"]);
    assert_eq!(trend["verdict"], "INSUFFICIENT_EVIDENCE", "{}", trend["reason"]);
    assert!(trend["reason"].as_str().unwrap().contains("but lose "), "{}", trend["reason"]);
    let check = run(&dir, "check run --pool heap --max-growth 1MiB --json").exits(1).json();
    assert_eq!(check["checks"][0]["outcome"], "unknown");
}

#[test]
fn a_buffer_that_realloc_keeps_growing_is_named() {
    let (_, trend) = recorded("trend_shapes.c", &["buffer"]);
    assert_eq!(courses(&trend)[0], ("remember", "growing"));
}

#[test]
fn a_buffer_that_fills_slowly_is_named_and_is_no_retention() {
    let (_, trend) = recorded("trend_shapes.c", &["fill"]);
    assert_eq!(trend["verdict"], "INSUFFICIENT_EVIDENCE", "{}", trend["reason"]);
    let filling = &trend["filling"];
    assert!(filling["site"].as_str().unwrap().starts_with("reserve_buffer "), "{filling}");
    // It writes 120 MB of the buffer's 400 MiB.
    let untouched_bytes = filling["untouched_bytes"].as_u64().unwrap();
    assert!(untouched_bytes.abs_diff((400 << 20) - 120_000_000) < 16 << 20, "{filling}");
}

#[test]
fn a_leak_that_began_late_has_added_only_what_it_holds() {
    let (dir, trend) = recorded("trend_shapes.c", &["late"]);
    assert_eq!(courses(&trend)[0], ("lose", "growing"));
    // It leaks 200 blocks of 200,000 bytes, which is 38 MiB.
    run(&dir, "check run --pool heap --max-growth 30MiB").exits(1);
    run(&dir, "check run --pool heap --max-growth 45MiB").exits(0);
}
