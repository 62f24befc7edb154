//! `--heap light`: its estimates are held against an exact recording of the same program.
//!
//! The recorder draws its samples at random, so the margins here are five errors wide.

use poolscope_tests::recording::{Scratch, number, pool};
use poolscope_tests::{Outcome, binary, compile, compile_with, skipped};
use serde_json::Value;

const SITES: [&str; 5] =
    ["small_blocks", "middle_blocks", "wide_blocks", "grown_blocks", "large_block"];

fn record(options: &str, mode: &str) -> Scratch {
    let scratch = Scratch::default();
    let recorded = scratch.record(options, compile("sites.c"), &[mode]).exits(0);
    assert!(!recorded.stderr.contains("warning"), "{}", recorded.stderr);
    scratch
}

#[track_caller]
fn site<'a>(top: &'a Value, function: &str) -> &'a Value {
    let mut sites = top["sites"].as_array().unwrap().iter();
    let found = sites.find(|site| site["frames"][0]["function"] == function);
    found.unwrap_or_else(|| panic!("no {function} in {top}"))
}

#[track_caller]
fn assert_near(estimate: &Value, exact: &Value, margin: u64) {
    assert!(number(estimate).abs_diff(number(exact)) <= margin, "{estimate} for {exact}");
}

#[test]
fn totals_and_sites_agree_with_the_exact_heap_within_their_errors() {
    let exact = record("--stacks all", "hold");
    let light = record("--heap light --heap-interval 32KiB", "hold");
    let (all, sampled) = (exact.trace(), light.trace());
    assert!(number(&sampled["events"]) * 50 < number(&all["events"]));
    let (all, sampled) = (pool(&all, "heap"), pool(&sampled, "heap"));
    assert!(sampled["estimated"] == true && all["estimated"] == false);
    let margin = 5 * number(&sampled["peak_error_bytes"]);
    assert_near(&sampled["peak_allocated_bytes"], &all["peak_allocated_bytes"], margin);
    assert_near(&sampled["allocations"], &all["allocations"], number(&all["allocations"]) / 4);

    for view in ["--at end", "--pool process"] {
        let [all, sampled] = [&exact, &light]
            .map(|run| run.poolscope(&format!("top run --json {view}")).exits(0).json());
        for function in SITES {
            let (all, sampled) = (site(&all, function), site(&sampled, function));
            let error_bytes = sampled["error_bytes"].as_u64().unwrap_or(0);
            assert_eq!(error_bytes == 0, ["wide_blocks", "large_block"].contains(&function));
            // Resident bytes also depend on where blocks lie in their pages.
            let slack = if view == "--at end" { 1 << 16 } else { number(&all["bytes"]) / 20 };
            assert_near(&sampled["bytes"], &all["bytes"], 5 * error_bytes + slack);
            assert_near(&sampled["blocks"], &all["blocks"], number(&all["blocks"]) / 4);
        }
    }
}

/// A number that a long study by hand can raise.
fn scale(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |text| text.parse().unwrap())
}

/// The program counts its own bytes. Half of its runs have sizes whose period is the interval.
#[test]
fn large_sites_lie_within_two_stated_errors_93_times_in_100() {
    const FUNCTIONS: [&str; 4] = ["first", "second", "third", "fourth"];
    let (program, runs) = (compile("sites.c"), scale("POOLSCOPE_TEST_LIGHT_RUNS", 6));
    let (mut within, mut ratios) = ([[0; 4]; 2], [0.0; 4]);
    for seed in 0..runs {
        let scratch = Scratch::default();
        let held = scratch.record("--heap light", &program, &["study", &seed.to_string()]).exits(0);
        let top = scratch.poolscope("top run --at end --json").exits(0).json();
        for (index, exact) in held.stdout.split_whitespace().enumerate() {
            let (exact, found): (u64, _) = (exact.parse().unwrap(), site(&top, FUNCTIONS[index]));
            assert!(exact > 10 << 20);
            let is_within =
                number(&found["bytes"]).abs_diff(exact) <= 2 * number(&found["error_bytes"]);
            within[seed as usize % 2][index] += u64::from(is_within);
            ratios[index] += number(&found["bytes"]) as f64 / exact as f64 / runs as f64;
        }
    }
    println!("within two errors, periodic and random: {within:?}; mean ratios: {ratios:.3?}");
    let (count, all) = (within.as_flattened().iter().sum::<u64>() as f64, 4.0 * runs as f64);
    // A few runs may fall short by chance.
    let allowance = if runs < 100 { 5.0 * (0.07 * all).sqrt() } else { 0.0 };
    assert!(count >= 0.93 * all - allowance);
}

/// The leak is `leak`, which loses 200 bytes a round beside a full cache.
#[test]
fn a_leak_that_outlasts_its_budget_is_named_with_its_whole_size() {
    let (program, times) = (compile("sites.c"), scale("POOLSCOPE_TEST_LEAK_TIMES", 1));
    for (options, rounds) in [("", 60_000), ("--heap light --heap-interval 4KiB", 50_000)] {
        let (scratch, rounds) = (Scratch::default(), rounds * times);
        let options = format!("--max-size 1MiB {options}");
        scratch.record(&options, &program, &["leak", &rounds.to_string()]).exits(0);
        let trace = scratch.trace();
        let (events, outlined) = (number(&trace["events"]), number(&trace["detail_begins_seq"]));
        assert!(trace["lost_events"] == 0 && (events - outlined) * 5 < events, "{trace}");
        let leaked = 200 * rounds;
        let assert_whole = |bytes: &Value| assert_near(bytes, &leaked.into(), leaked * 2 / 5);

        let trend = scratch.poolscope("trend run --json").exits(0).json();
        let first = &trend["sites"][0];
        assert_eq!(trend["verdict"], "MONOTONIC_GROWTH", "{}", trend["reason"]);
        assert!(
            first["frames"][0]["function"] == "leak" && first["course"] == "growing",
            "{first}"
        );
        assert_whole(&first["held_bytes"]);
        println!(
            "{options}: {events} events; {leaked} B leaked, and {} named",
            first["held_bytes"]
        );
        scratch.poolscope(&format!("check run --max-growth {}", leaked / 3)).exits(1);

        let early = events / 50;
        let since = scratch.poolscope(&format!("top run --json --since {early} --at end"));
        let first = &since.exits(0).json()["sites"][0];
        assert_eq!(first["frames"][0]["function"], "leak");
        assert_whole(&first["bytes"]);
        let diff = scratch.poolscope(&format!("diff run run --json --at {early}"));
        assert!(!diff.exits(0).json()["sites"].is_null());
    }
}

#[test]
fn each_command_marks_its_estimates_or_asks_for_the_exact_heap() {
    let scratch = record("--heap light", "hold");
    for line in [
        "summary run --lifetimes",
        "top run",
        "top run --by size",
        "top run --sort allocations",
        "top run --pool process",
        "why run",
        "diff run run",
        "table run",
        "export run --format folded -o -",
        "export run --format perfetto -o timeline",
        "export run --format parquet -o tables",
    ] {
        let Outcome { stdout, stderr, .. } = scratch.poolscope(line).exits(0);
        assert!((stdout + &stderr).to_lowercase().contains("estimate"), "{line}");
    }
    for (line, file) in [("plot run -o", "chart.svg"), ("convert run -o", "copy.pscope")] {
        scratch.poolscope(&format!("{line} {file}")).exits(0);
    }
    let chart = std::fs::read_to_string(scratch.path().join("chart.svg")).unwrap();
    assert!(chart.contains("Estimated from a sample"));
    assert_eq!(scratch.poolscope("top copy.pscope --json").json()["estimated"], true);
    scratch.poolscope("report run -o page.html").exits(0);
    for line in ["blocks run", "top run --sort temporary"] {
        scratch.poolscope(line).exits(2).remarks("--heap exact");
    }

    let peak = number(&pool(&scratch.trace(), "heap")["peak_allocated_bytes"]);
    for (limit, outcome) in [
        (peak * 2, "passed"),
        (peak + (1 << 20), "unknown"),
        (peak - (1 << 20), "unknown"),
        (peak / 2, "failed"),
    ] {
        let check = scratch.poolscope(&format!("check run --json --max-peak {limit}"));
        assert!(check.stdout.contains(&format!("\"{outcome}\"")), "{limit}: {}", check.stdout);
        check.exits((outcome != "passed").into());
    }
}

/// Every sample's free must be found, whichever thread or child frees it, and whoever the allocator is.
#[test]
fn what_is_all_freed_comes_to_nothing() {
    let mut programs = vec![compile("sites.c")];
    for library in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        let path = format!("/usr/lib/{}-linux-gnu/{library}", std::env::consts::ARCH);
        match std::path::Path::new(&path).exists() {
            true => programs.push(compile_with("sites.c", library, &[&path])),
            false => skipped(&format!("{library} is not installed")),
        }
    }
    for program in programs {
        let scratch = Scratch::default();
        scratch.record("--heap light --heap-interval 16KiB", program, &["threads"]).exits(0);
        let traces = scratch.traces();
        assert_eq!(traces.len(), 2);
        for trace in &traces {
            let heap = pool(trace, "heap");
            assert!(number(&heap["peak_allocated_bytes"]) > 8 << 20, "{heap}");
            assert!(number(&heap["final_allocated_bytes"]) < 200 << 10, "{heap}");
            assert!(trace["unseen"].as_array().is_none_or(Vec::is_empty), "{trace}");
        }
        assert!(number(&pool(&traces[1], "heap")["opening_allocated_bytes"]) > 8 << 20);
    }
}

#[test]
fn failures_are_always_events_and_leave_the_block_live() {
    let scratch = record("--heap light --heap-interval 1MiB", "fail");
    let trace = scratch.trace();
    assert_eq!(pool(&trace, "heap")["ooms"], 2);
    let top = scratch.poolscope("top run --at oom --json").exits(0).json();
    assert_near(&site(&top, "large_block")["bytes"], &(30 << 20).into(), 8192);
    assert!(number(&pool(&trace, "heap")["final_allocated_bytes"]) < 4 << 20);
}

#[test]
fn the_rust_allocator_is_light_by_the_same_option() {
    let heap = |mode| {
        let scratch = Scratch::default();
        let mut command = std::process::Command::new(binary("word-index"));
        command.arg("20000").env("POOLSCOPE_DIR", scratch.path().join("run"));
        Outcome::of(command.env("POOLSCOPE_HEAP", mode).env("POOLSCOPE_HEAP_INTERVAL", "8192"))
            .exits(0);
        pool(&scratch.trace(), "heap").clone()
    };
    let (exact, light) = (heap("exact"), heap("light"));
    let margin = 5 * number(&light["peak_error_bytes"]);
    assert!(margin * 2 < number(&exact["peak_allocated_bytes"]));
    assert_near(&light["peak_allocated_bytes"], &exact["peak_allocated_bytes"], margin);
    assert_near(&light["final_allocated_bytes"], &exact["final_allocated_bytes"], 100_000);
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    for (options, message) in [
        ("--heap light --pools tensors", "which --pools leaves out"),
        ("--heap exact --heap-interval 1MiB", "an exact heap has no interval"),
        ("--heap light --heap-interval 10", "out of range"),
        ("--heap heavy", "expected auto, exact or light"),
    ] {
        Scratch::default().record(options, "true", &[]).exits(2).remarks(message);
    }
}
