//! `--max-size` bounds the disk, and keeps the peak and what is live.

use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use poolscope_tests::compile;
use poolscope_tests::recording::{Scratch, number, pool};
use serde_json::Value;

/// Records, and fails if the run is ever seen to take more than `limit_mib` of disk.
fn record_within(limit_mib: u64, options: &str, command: &[&str]) -> Scratch {
    let scratch = Scratch::default();
    let mut recorder = scratch.recorder(&format!("--max-size {limit_mib}MiB {options}"));
    let mut record =
        recorder.args(command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while record.try_wait().unwrap().is_none() {
        let bytes: u64 = scratch
            .files()
            .iter()
            .filter_map(|path| path.metadata().ok())
            .map(|found| found.blocks() * 512)
            .sum();
        assert!(bytes <= limit_mib << 20, "{bytes} bytes");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(record.wait().unwrap().success());
    scratch
}

fn sites(scratch: &Scratch, moment: &str) -> Vec<(Value, Value, Value)> {
    let top = scratch.poolscope(&format!("top run --json --at {moment}")).exits(0).json();
    let site = |site: &Value| {
        (site["frames"][0]["function"].clone(), site["bytes"].clone(), site["blocks"].clone())
    };
    top["sites"].as_array().unwrap().iter().map(site).collect()
}

#[test]
fn a_budgeted_run_has_the_same_counts_peak_and_holders() {
    let program = compile("holders.c");
    let command = [program.to_str().unwrap(), "1500000"];
    let (whole, budgeted) =
        (record_within(1000, "--stacks all", &command), record_within(3, "--stacks all", &command));
    let [full, cut] = [&whole, &budgeted].map(Scratch::trace);
    assert!(
        number(&cut["detail_begins_seq"]) > number(&pool(&cut, "heap")["peak_seq"])
            && full["detail_begins_seq"].is_null()
    );
    for key in [
        "allocations",
        "frees",
        "peak_allocated_bytes",
        "peak_seq",
        "final_allocated_bytes",
        "request_sizes",
    ] {
        assert_eq!(pool(&cut, "heap")[key], pool(&full, "heap")[key], "{key}");
    }
    assert_eq!(cut["lost_events"], 0);
    for moment in ["end", "peak"] {
        assert_eq!(sites(&budgeted, moment), sites(&whole, moment), "at {moment}");
    }
    let tail = format!("run --seq {}..", cut["detail_begins_seq"]);
    let columns = "--columns seq,kind,size,allocated";
    assert_eq!(
        budgeted.rows(&format!("{tail} {columns}")),
        whole.rows(&format!("{tail} {columns}"))
    );
    budgeted.poolscope("plot run -o chart.png").exits(0);
}

#[test]
fn live_blocks_that_do_not_fit_are_kept_as_totals_by_site() {
    let program = compile("holders.c");
    let top = |limit_mib| {
        let command = [program.to_str().unwrap(), "1500000", "300000"];
        let scratch = record_within(limit_mib, "--stacks all", &command);
        let top = scratch.poolscope("top run --at end --json").exits(0);
        let top = top.remarks("only as totals by call site").json();
        let all: u64 = top["sites"].as_array().unwrap().iter().map(|s| number(&s["bytes"])).sum();
        assert_eq!(all, number(&top["allocated_bytes"]));
        assert_eq!(top["sites"][0]["frames"][0]["function"], "keep_small");
        top
    };
    // With room for the youngest blocks, every free finds its own.
    let roomy = top(4);
    assert!(roomy["sites"][0]["blocks"] == 300_000 && roomy["estimated"] == false, "{roomy}");
    // Without, the churn's frees of that size might be keep_small's.
    let tight = top(1);
    let (bytes, error) = (number(&tight["sites"][0]["bytes"]), &tight["sites"][0]["error_bytes"]);
    // There is none if the last rewrite left no events.
    let error = error.as_u64().unwrap_or(0);
    assert!(bytes.abs_diff(number(&roomy["sites"][0]["bytes"])) <= error && error < bytes / 100);
    assert_eq!(tight["estimated"], error > 0);
}

#[test]
fn frees_of_blocks_kept_as_totals_are_charged_to_their_site() {
    let program = compile("cache.c");
    let command = [program.to_str().unwrap(), "600000"];
    let [whole, budgeted] = [1000, 1].map(|mib| record_within(mib, "--stacks all", &command));
    assert_eq!(sites(&budgeted, "end"), sites(&whole, "end"));
    budgeted.poolscope("top run --at end").exits(0).remarks("only as totals by call site");

    let filtered = budgeted.poolscope("top run --at end --size 100..100").exits(0);
    assert!(filtered.remarks("filter cannot be applied").stdout.contains("At least "));
    let trend = budgeted.poolscope("trend run -o trend.svg --json").exits(0).json();
    let early = format!("run --at {}us", trend["series"]["rows"][0]["time_us"]);
    budgeted.poolscope(&format!("blocks {early}")).exits(2).remarks("only an outline");
    let top = budgeted.poolscope(&format!("top {early}")).exits(0).stdout;
    assert!(top.contains("the kept instant nearest to"), "{top}");
    let picture = std::fs::read_to_string(budgeted.path().join("trend.svg")).unwrap();
    assert!(picture.contains("Only an outline was kept"));
}

#[test]
fn many_processes_share_one_budget() {
    let churn = compile("samples/c/churn.c");
    let script = "for i in 1 2 3 4 5 6; do (\"$0\" 300000; \"$0\" 300000) & done; wait";
    let scratch = record_within(4, "", &["sh", "-c", script, churn.to_str().unwrap()]);
    let traces = scratch.traces();
    assert_eq!(traces.iter().filter(|trace| trace["events"] == 300_001).count(), 12);
}

#[test]
fn what_a_budget_took_of_steps_and_failures_is_not_passed_off_as_the_whole() {
    let program = compile("steps.c");
    let scratch = record_within(1, "--stacks off", &[program.to_str().unwrap(), "30000"]);
    let trace = scratch.trace();
    assert!(trace["history_is_incomplete"] == true && number(&trace["steps"]) < 30_000, "{trace}");
    assert_eq!(pool(&trace, "heap")["phases"][0]["incomplete"], true);
    let text = scratch.poolscope("summary run").exits(0).stdout;
    assert!(text.contains(", at least "), "{text}");

    let gate = |filters| scratch.poolscope(&format!("check run --max-peak 4MiB {filters}"));
    gate("--phase work").exits(1);
    assert!(gate("--step 29999").exits(1).stdout.contains("UNKNOWN"));

    let blocks = |moment| scratch.poolscope(&format!("blocks run --json --at {moment}"));
    let seq = |moment| number(&blocks(moment).exits(0).json()["at"]["next_seq"]);
    assert!(seq("oom:2") < 100 && seq("oom:11") == seq("oom") && seq("oom") > 1_000_000);
    blocks("oom:3").exits(2).remarks("the disk budget took it");
}
