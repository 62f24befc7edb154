//! `poolscope diff`.

use poolscope_tests::job::{Job, MIB};
use poolscope_tests::{Outcome, poolscope, public_data};
use serde_json::json;
use tempfile::tempdir;

fn diff(before: Job, after: Job, options: &[&str]) -> Outcome {
    let dir = tempdir().unwrap();
    before.write(dir.path().join("a.pscope"));
    after.write(dir.path().join("b.pscope"));
    poolscope(&dir, [&["diff", "a.pscope", "b.pscope"], options].concat())
}

/// Another checkout, in which `forward` has moved to the line that `backward` had.
fn rebuilt() -> Job {
    Job { directory: "/build/7", line_shift: 10, ..Job::default() }
}

#[test]
fn a_rebuild_alone_changes_nothing() {
    let found = diff(Job::default(), rebuilt(), &["--json"]).exits(0).json();
    assert_eq!((&found["sites"], &found["unchanged_sites"]), (&json!([]), &json!(3)));
    assert!(diff(Job::default(), rebuilt(), &[]).stdout.contains("No call site changed."));
}

#[test]
fn the_sites_explain_the_change_of_the_peak() {
    let after = Job { activations_bytes: 80 * MIB, leak_bytes: 1024, ..rebuilt() };
    let found = diff(Job::default(), after.clone(), &["--json"]).exits(0).json();
    let (pool, change) = (&found["pools"][0], 30 * MIB + 100 * 1024);
    let expected = json!({"before": 170 * MIB, "after": 170 * MIB + change, "change": change});
    assert_eq!(pool["peak_allocated_bytes"], expected);
    assert_eq!(pool["phases"][0]["path"], "forward");
    assert_eq!(pool["phases"][0]["peak_allocated_bytes"]["before"], 150 * MIB);
    let sites = found["sites"].as_array().unwrap().iter();
    let sites: Vec<_> =
        sites.map(|s| json!([s["name"], s["before_name"], s["change_bytes"]])).collect();
    let forward = json!(["forward (train.py:30)", "forward (train.py:20)", 30 * MIB]);
    assert_eq!(sites, [forward, json!(["remember (train.py:50)", null, 100 * 1024])]);

    let at_end = diff(after.clone(), Job::default(), &["--json", "--at", "end"]).exits(0).json();
    assert_eq!(at_end["sites"][0]["change_bytes"], -100 * 1024);
    let limited = diff(Job::default(), after, &["--markdown", "-n", "1"]).exits(0).stdout;
    assert!(limited.contains("| 1 other site |  |  | +100 KiB |"), "{limited}");
}

#[test]
fn another_gpu_is_compared_and_a_gap_is_named() {
    let after = Job { pool: "gpu:3", has_gap: true, ..Job::default() };
    let outcome = diff(Job::default(), after, &["--json"]).exits(0).remarks("peaks may be too low");
    assert_eq!(outcome.json()["pools"][0]["name"], "gpu:0 → gpu:3");
    assert_eq!(outcome.json()["pools"][0]["peak_allocated_bytes"]["change"], 0);
}

#[test]
fn a_moment_or_a_pool_that_a_run_lacks_is_refused() {
    diff(Job::default(), Job::default(), &["--at", "oom"]).exits(2).remarks("a.pscope");
    diff(Job::default(), Job::default(), &["--pool", "heap"]).exits(2).remarks("gpu:0");
}

#[test]
fn the_sites_of_real_snapshots_add_up() {
    let Some(data) = public_data() else { return };
    let args = ["diff", "complete-train.pickle", "complete-windows.pickle", "--json", "-n", "9999"];
    let found = poolscope(data.join("snapshots"), args).exits(0).json();
    let changes =
        found["sites"].as_array().unwrap().iter().map(|s| s["change_bytes"].as_i64().unwrap());
    assert_eq!(changes.sum::<i64>(), 1_790_894_592 - 695_675_904);
}
