//! `poolscope trend` and `check --max-growth` on a whole process, a whole run, and a whole log.

#![cfg(target_os = "linux")]

use std::path::PathBuf;
use std::sync::LazyLock;

use poolscope_tests::compile;
use poolscope_tests::recording::{Scratch, number};
use poolscope_tests::story::MIB;
use serde_json::Value;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("trend_process.c"));

fn recorded(way: &str) -> Scratch {
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &[way]).exits(0);
    scratch
}

fn trend(scratch: &Scratch, arguments: &str) -> Value {
    scratch.poolscope(&format!("trend --json {arguments}")).exits(0).json()
}

#[track_caller]
fn assert_leaks(trend: &Value, function: &str) {
    assert_eq!(trend["verdict"], "MONOTONIC_GROWTH", "{}", trend["reason"]);
    let site = &trend["sites"][0];
    assert!(site["name"].as_str().unwrap().starts_with(function), "{site}");
    assert_eq!(site["course"], "growing");
}

#[test]
fn mappings_that_pile_up_are_a_leak_with_a_line() {
    let scratch = recorded("mappings");
    for options in ["", "--pool process"] {
        let trend = trend(&scratch, &format!("run {options}"));
        assert_leaks(&trend, "map_piece");
        // It maps 50 MiB.
        let points = trend["metrics"]["points"].as_f64().unwrap();
        let grown = trend["growth_bytes_per_point"].as_f64().unwrap() * points / MIB as f64;
        assert!((35.0..65.0).contains(&grown), "{grown}");
        assert_eq!(scratch.ruling(&format!("run --max-growth 20MiB {options}")), "failed");
    }
    assert_eq!(scratch.ruling("run --max-growth 0 --pool heap"), "passed");
}

#[test]
fn address_space_is_growth_only_as_far_as_it_is_touched() {
    let (untouched, reserve) = std::thread::scope(|scope| {
        let other = scope.spawn(|| recorded("reserve"));
        (recorded("untouched"), other.join().unwrap())
    });
    assert_eq!(trend(&untouched, "run")["verdict"], "STABLE_PLATEAU");
    assert_leaks(&trend(&untouched, "run --pool mapped"), "map_piece");
    assert_leaks(&trend(&reserve, "run"), "map_piece");
}

#[test]
fn idle_heap_is_retention_only_while_it_is_resident() {
    let (kept, trimmed) = std::thread::scope(|scope| {
        let other = scope.spawn(|| recorded("trimmed"));
        (recorded("arenas"), other.join().unwrap())
    });
    let idle = trend(&kept, "run --by time");
    assert_eq!(idle["verdict"], "POSSIBLE_ALLOCATOR_RETENTION", "{}", idle["reason"]);
    assert_eq!(idle["footprint"]["part"], "idle");
    assert!(idle["advice"].to_string().contains("Allow for the peak RSS"), "{}", idle["advice"]);

    let given_back = trend(&trimmed, "run --by time");
    assert_eq!(given_back["verdict"], "STABLE_PLATEAU", "{}", given_back["reason"]);
    assert!(given_back["remarks"].to_string().contains("not resident"));
    let limit = &given_back["limit"];
    assert!(limit["points_left"].is_null() && number(&limit["used_bytes"]) < 20 * MIB, "{limit}");
}

#[test]
fn a_worker_that_leaks_leads_although_its_parent_is_larger() {
    let scratch = recorded("worker");
    let [parent, worker] = [0, 1].map(|at| number(&scratch.traces()[at]["pid"]));
    let worst = trend(&scratch, "run");
    assert_leaks(&worst, "keep_reply");
    assert!(worst["reason"].as_str().unwrap().contains(&format!("(pid {worker})")));
    assert_eq!(trend(&scratch, &format!("run --process {parent}"))["verdict"], "STABLE_PLATEAU");
}

#[test]
fn each_member_of_a_log_is_judged_and_the_first_to_fill_up_leads() {
    let scratch = Scratch::default();
    let mut log = "timestamp, index, memory.used [MiB], memory.total [MiB]\n".to_owned();
    for tick in 0..50 {
        let gpus = [(9000, 80_000), (1000 + 100 * tick, 80_000), (15_000 + 10 * tick, 16_000)];
        for (index, (used, total)) in gpus.into_iter().enumerate() {
            log += &format!("2026/03/02 10:{tick:02}:00.000, {index}, {used} MiB, {total} MiB\n");
        }
    }
    std::fs::write(scratch.path().join("gpus.csv"), log).unwrap();
    let worst = trend(&scratch, "gpus.csv");
    assert_eq!(worst["reason"], "GPU 2 is still growing, by 10.0 MiB a minute.");
    assert_eq!(worst["limit"]["limit_bytes"], 16_000 * MIB);
    assert!(worst["advice"].to_string().contains("Also growing: GPU 1, by 100 MiB a minute."));
    assert_eq!(worst["others"][1]["verdict"], "STABLE_PLATEAU");

    let gate = scratch.poolscope("check gpus.csv --max-growth 1GiB --json").exits(1).json();
    let findings = gate["checks"].as_array().unwrap().iter();
    let failed: Vec<_> = findings.filter(|own| own["outcome"] == "failed").collect();
    assert!(failed.len() == 1 && failed[0]["pool"] == "GPU 1", "{gate}");
}
