//! `poolscope top`.

use std::fs;

use poolscope_schema::note::{Gap, Pool, StackMode};
use poolscope_schema::{Body, Totals};
use poolscope_tests::story::Story;
use poolscope_tests::{Outcome, poolscope, public_data};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const LINEAR: (&str, &str, u32) = ("linear", "/venv/site-packages/torch/nn/functional.py", 5);

fn heap(stacks: StackMode) -> Pool {
    Pool { name: "heap".into(), stacks, ..Default::default() }
}

/// Loads 5,000 bytes of weights, then runs three steps that each leak 100 bytes on thread 2 and
/// use 9,000 for a while. The weights are freed at the end.
fn training() -> TempDir {
    let directory = tempdir().unwrap();
    let mut story = Story::new(&directory.path().join("t.pscope"), heap(StackMode::All));
    story.declare(1, &[("load", "/app/train.py", 3)]);
    story.declare(2, &[LINEAR, ("forward", "/app/model.py", 8), ("step", "/app/train.py", 20)]);
    story.declare(3, &[("log", "/app/train.py", 31), ("step", "/app/train.py", 22)]);
    let begin =
        |id, name: &str, step| Body::SpanBegin { id, name: name.into(), step, thread_only: false };
    (story.stack, story.thread) = (Some(1), Some(1));
    story.allocate(0x1000, 5000);
    story.note(Body::Mark { name: "loaded".into() });
    for step in 1..=3 {
        story.note(begin(1, "step", Some(step)));
        (story.stack, story.thread) = (Some(3), Some(2));
        story.allocate(0x10_0000 * step, 100);
        story.note(begin(2, "forward", None));
        (story.stack, story.thread) = (Some(2), Some(1));
        story.allocate(0x8000, 9000);
        story.note(Body::SpanEnd { id: 2 });
        story.free(0x8000);
        story.note(Body::SpanEnd { id: 1 });
    }
    story.free(0x1000);
    story.finish();
    directory
}

fn top(directory: &TempDir, args: &str) -> Outcome {
    poolscope(directory, ["top", "t.pscope"].into_iter().chain(args.split_whitespace()))
}

fn pairs(rows: &Value) -> Value {
    rows.as_array().unwrap().iter().map(|row| json!([row["name"], row["bytes"]])).collect()
}

fn rows(directory: &TempDir, args: &str) -> Value {
    pairs(&top(directory, &format!("{args} --json")).exits(0).json()["sites"])
}

#[test]
fn the_peak_is_held_by_the_users_own_lines() {
    let directory = training();
    let report = top(&directory, "--json").exits(0).json();
    let expected = json!([
        ["forward (model.py:8)", 9000],
        ["load (train.py:3)", 5000],
        ["log (train.py:31)", 300]
    ]);
    assert_eq!(pairs(&report["sites"]), expected);
    assert_eq!(report["sites"][2]["blocks"], 3);
    let innermost = json!({"function": LINEAR.0, "file": LINEAR.1, "line": LINEAR.2});
    assert_eq!(report["sites"][0]["frames"][0], innermost);

    let text = top(&directory, "-n 1").exits(0).stdout;
    let at = |part| text.find(part).unwrap_or_else(|| panic!("no {part} in {text}"));
    assert!(at("forward (app/model.py:8)") < at("calls linear") && at("from step") < at("2 more"));
}

#[test]
fn the_end_shows_what_was_never_freed_and_since_what_grew() {
    let directory = training();
    assert_eq!(rows(&directory, "--at end"), json!([["log (train.py:31)", 300]]));
    let report = top(&directory, "--since step:1 --json").exits(0).json();
    assert_eq!(pairs(&report["sites"]), json!([["log (train.py:31)", 200]]));
    assert_eq!(report["sites"][0]["before_bytes"], 100);
    assert_eq!(pairs(&report["since"]["shrunk"]), json!([["load (train.py:3)", 5000]]));
    assert_eq!(rows(&directory, "--since loaded --at step:2"), json!([["log (train.py:31)", 200]]));
    top(&directory, "--since start").exits(0).remarks("`--at peak` shows it");
    assert!(!top(&directory, "--since start --at end").stderr.contains("--at peak"));
    top(&directory, "--since end --at loaded").exits(2).remarks("earlier moment");
}

#[test]
fn blocks_group_by_phase_step_thread_and_size() {
    let directory = training();
    assert_eq!(rows(&directory, "--by phase"), json!([["forward", 9000], ["(in no phase)", 5300]]));
    assert_eq!(
        rows(&directory, "--by step -n 2"),
        json!([["step 3", 9100], ["(in no step)", 5000]])
    );
    assert_eq!(rows(&directory, "--by thread"), json!([["thread 1", 14000], ["thread 2", 300]]));
    assert_eq!(rows(&directory, "--by size")[2], json!(["100 B", 300]));
}

#[test]
fn filters_select_blocks_by_their_allocation() {
    let directory = training();
    let leak = |bytes| json!([["log (train.py:31)", bytes]]);
    assert_eq!(rows(&directory, "--thread 2"), leak(300));
    assert_eq!(rows(&directory, "--step 1..2"), leak(200));
    assert_eq!(rows(&directory, "--time 1ms..4ms"), leak(200));
    assert_eq!(rows(&directory, "--time 2ms..6ms"), leak(100));
    assert_eq!(rows(&directory, "--phase forward"), json!([["forward (model.py:8)", 9000]]));
    assert_eq!(top(&directory, "--size ..100 --json").json()["allocated_bytes"], 14300);
    top(&directory, "--kind free").exits(2).remarks("--kind");
}

#[test]
fn sampled_stacks_give_labelled_estimates() {
    let directory = tempdir().unwrap();
    let pool = heap(StackMode::Sampled { interval_bytes: 1000 });
    let mut story = Story::new(&directory.path().join("t.pscope"), pool);
    story.declare(1, &[("grow", "/app/a.py", 1)]);
    // A block of 100 bytes is drawn with probability 0.0952: 2 in 21.
    for n in 0..2100 {
        story.stack = (n % 21 < 2).then_some(1);
        story.allocate(4096 + n * 128, 100);
    }
    story.finish();
    let report = top(&directory, "--json").exits(0).json();
    assert_eq!((&report["estimated"], &report["live_bytes"]), (&json!(true), &json!(210_000)));
    assert_eq!(pairs(&report["sites"]), json!([["grow (a.py:1)", 210_000]]));
    assert_eq!(report["sites"][0]["error_bytes"], 14_124);
    let text = top(&directory, "").exits(0).stdout;
    assert!(text.contains("~205 KiB ±7%") && text.contains("estimate"), "{text}");
    assert_eq!(top(&directory, "--by size --json").json()["estimated"], false);
}

#[test]
fn what_the_trace_lacks_is_said() {
    let directory = tempdir().unwrap();
    let opening = Totals { allocated_bytes: 2048, ..Default::default() };
    let pool = Pool { opening, ..heap(StackMode::Off) };
    let mut story = Story::new(&directory.path().join("t.pscope"), pool);
    story.note(Body::Gap(Gap { events: None, cause: "a full disk".into() }));
    story.allocate(4096, 10);
    story.finish();
    let fallback = top(&directory, "--json").exits(0).remarks("--stacks").remarks("in the gap");
    let report = fallback.remarks("2.00 KiB is in blocks").json();
    assert_eq!((&report["by"], &report["unlisted_bytes"]), (&json!("size"), &json!(2048)));
    top(&directory, "--by site").exits(2).remarks("no call stacks");
    top(&directory, "--by phase").exits(2).remarks("no phases");
    top(&directory, "--by thread").exits(2).remarks("no thread ids");
}

#[test]
fn the_sites_of_public_snapshots_add_up_to_their_peaks() {
    let Some(data) = public_data() else { return };
    let expected: Value =
        serde_json::from_slice(&fs::read(data.join("expected.json")).unwrap()).unwrap();
    for (name, file) in [
        ("complete-train", "linear.py:36"),
        ("complete-windows", "client.py:176"),
        ("npu-complete", "memory_leaks_demo.py:14"),
        ("segments-only-pools", "vllm_rollout_spmd.py:114"),
    ] {
        let path = format!("snapshots/{name}.pickle");
        let report = poolscope(&data, ["top", &path, "--json"]).exits(0).json();
        let sites = report["sites"].as_array().unwrap();
        let total: u64 = sites.iter().map(|site| site["bytes"].as_u64().unwrap()).sum();
        assert_eq!(expected[&path]["pools"]["gpu:0"]["peak_allocated_bytes"], total, "{name}");
        assert!(sites[0]["name"].as_str().unwrap().contains(file), "{}", sites[0]["name"]);
    }
}

/// A job that is one line of the user's, with the work inside a package.
fn trainer(path: &std::path::Path, state_bytes: u64) {
    let mut story = Story::new(path, heap(StackMode::All));
    let (user, package) =
        (("<module>", "/app/job.py", 7), "/venv/site-packages/transformers/trainer.py");
    story.declare(1, &[LINEAR, ("compute_loss", package, 30), ("train", package, 10), user]);
    story.declare(2, &[("create_optimizer", package, 50), ("train", package, 11), user]);
    story.declare(3, &[("<module>", "/app/job.py", 3)]);
    for (stack, bytes) in [(1, 4000), (2, state_bytes), (3, 1000)] {
        story.stack = Some(stack);
        story.allocate(u64::from(stack) << 20, bytes);
    }
    story.finish();
}

#[test]
fn a_site_that_holds_most_is_split_in_top_why_and_diff() {
    let directory = tempdir().unwrap();
    trainer(&directory.path().join("t.pscope"), 3000);
    trainer(&directory.path().join("lean.pscope"), 100);
    let report = top(&directory, "--json").exits(0).json();
    assert_eq!(
        pairs(&report["sites"]),
        json!([["<module> (job.py:7)", 7000], ["<module> (job.py:3)", 1000]])
    );
    let (loss, optimizer) = ("compute_loss (trainer.py:30)", "create_optimizer (trainer.py:50)");
    assert_eq!(
        pairs(&report["rows"]),
        json!([[loss, 4000], [optimizer, 3000], ["<module> (job.py:3)", 1000]])
    );

    // The lean run alone would not be split.
    for line in [&["why", "t.pscope"][..], &["diff", "lean.pscope", "t.pscope"]] {
        let text = poolscope(&directory, line).exits(0).stdout;
        assert!(text.contains(&format!("{optimizer}, under <module> (job.py:7)")), "{text}");
        assert_eq!(text.contains(loss), line[0] == "why", "{text}");
    }
}

#[test]
fn estimates_never_pass_the_total_and_a_change_within_its_error_is_not_ranked() {
    let directory = tempdir().unwrap();
    for (name, drawn) in [("t.pscope", 5), ("other.pscope", 4)] {
        let pool = heap(StackMode::Sampled { interval_bytes: 1000 });
        let mut story = Story::new(&directory.path().join(name), pool);
        story.declare(1, &[("lucky", "/app/a.py", 1)]);
        story.declare(2, &[("plain", "/app/a.py", 2)]);
        // Six samples stand for 6,000 bytes, and only 1,200 are live.
        for n in 0..12 {
            story.stack = (n < 6).then_some(if n < drawn { 1 } else { 2 });
            story.allocate(4096 + n * 128, 100);
        }
        story.finish();
    }
    assert_eq!(rows(&directory, ""), json!([["lucky (a.py:1)", 1000], ["plain (a.py:2)", 200]]));
    let diff =
        poolscope(&directory, ["diff", "t.pscope", "other.pscope", "--json"]).exits(0).json();
    assert_eq!((&diff["rows"], &diff["unclear_rows"]), (&json!([]), &json!(2)));
}
