//! `poolscope diff`.

use poolscope_tests::imported::gzip;
use poolscope_tests::job::{Job, MIB};
use poolscope_tests::known::own_data;
use poolscope_tests::viewed::run;
use poolscope_tests::{Outcome, poolscope};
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
fn a_saved_summary_stands_for_its_run_in_all_but_call_sites() {
    let dir = tempdir().unwrap();
    for (name, rank, mib) in
        [("main/a", 0, 50), ("main/b", 1, 60), ("main/c", 2, 40), ("new", 0, 80)]
    {
        let job = Job { rank: Some(rank), activations_bytes: mib * MIB, ..Job::default() };
        job.write(dir.path().join(name).with_extension("pscope"));
    }
    let saved = run(&dir, "summary main --json").exits(0);
    let utf16 = format!("\u{feff}{}", saved.stdout);
    let forms = [
        ("saved.json", saved.stdout.clone().into_bytes()),
        ("sorted.json.gz", gzip(saved.json().to_string().as_bytes())),
        ("utf16.json", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ];
    for (name, bytes) in forms {
        std::fs::write(dir.path().join(name), bytes).unwrap();
        for line in ["diff @ new.pscope", "diff new.pscope @ --pool cuda:0", "diff @ @ --process 2"]
        {
            let ask = |input| run(&dir, &format!("{} --json", line.replace('@', input))).exits(0);
            let (whole, found) = (ask("main").json(), ask(name).remarks("saved summary").json());
            for key in ["before", "after", "pools", "peak_rss_bytes"] {
                assert_eq!(found[key], whole[key], "{line} {name} {key}");
            }
            assert!(found["sites"].is_null() && whole["sites"].is_array());
        }
        run(&dir, &format!("check main --baseline {name} --max-regression 0")).exits(0);
        run(&dir, &format!("top {name}")).exits(2).remarks("give the run that it was made from");
    }
    run(&dir, "summary main --phase forward -o forward.json").exits(0);
    run(&dir, "diff forward.json new.pscope --phase forward").exits(0);
    run(&dir, "diff forward.json new.pscope").exits(2).remarks("saved with phase forward");
}

#[test]
fn the_sites_of_real_snapshots_add_up() {
    let args = ["diff", "train.pickle.gz", "oom-fragmented.pickle.gz", "--json", "-n", "9999"];
    let found = poolscope(own_data().join("snapshots"), args).exits(0).json();
    let changes =
        found["sites"].as_array().unwrap().iter().map(|s| s["change_bytes"].as_i64().unwrap());
    assert_eq!(changes.sum::<i64>(), 590_149_632 - 380_233_728);
}
