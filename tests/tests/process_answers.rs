//! What `why`, `summary`, `check`, `plot` and `diff` say of a whole process, held against the
//! kernel's figures and against what the program is known to do.

#![cfg(target_os = "linux")]

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::LazyLock;

use poolscope_tests::recording::{Scratch, installed, number, signal, wait_until};
use poolscope_tests::story::MIB;
use poolscope_tests::{compile, repository, skipped};
use serde_json::Value;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("footprint.c"));

/// A recording, and the kernel's peak RSS as the program itself read it.
fn record(arguments: &[&str]) -> (Scratch, u64) {
    let scratch = Scratch::default();
    let printed = scratch.record("", &*PROGRAM, arguments).exits(0).stdout;
    (scratch, printed.trim().parse().unwrap())
}

#[track_caller]
fn assert_near(value: &Value, bytes: u64, share: f64) {
    let error = number(value).abs_diff(bytes) as f64 / bytes as f64;
    assert!(error <= share, "{value} is not within {share} of {bytes}");
}

/// `why`'s JSON, once its parts are seen to add up.
#[track_caller]
fn why(scratch: &Scratch) -> Value {
    let why = scratch.poolscope("why run --json").exits(0).json();
    let parts = why["process"]["parts"].as_object().unwrap_or_else(|| panic!("{why}"));
    assert_eq!(parts.len(), 7);
    assert_eq!(parts.values().map(number).sum::<u64>(), number(&why["process"]["rss_bytes"]));
    why
}

fn first_holder(why: &Value) -> &str {
    why["process"]["holders"][0]["name"].as_str().unwrap_or_else(|| panic!("{why}"))
}

fn in_one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn why_leads_with_the_process_when_the_heap_is_not_the_story() {
    let (scratch, peak_bytes) = record(&["mapped", "96"]);
    let why = why(&scratch);
    assert_near(&why["process"]["rss_bytes"], peak_bytes, 0.05);
    assert_near(&why["process"]["parts"]["mapped_bytes"], 96 * MIB, 0.05);
    assert!(first_holder(&why).starts_with("map_table"), "{why}");
    assert_eq!(why["process"]["fixes"], serde_json::json!([]));

    let text = scratch.poolscope("why run").exits(0).stdout;
    assert!(text.starts_with("The process peaked at "), "{text}");
    assert!(in_one_line(&text).contains("of the kernel's peak"), "{text}");
    let advised = text.lines().find_map(|line| line.trim().strip_prefix("poolscope ")).unwrap();
    assert!(scratch.poolscope(advised).exits(0).stdout.contains("map_table"));
    let of_heap = scratch.poolscope("why run --pool heap").exits(0).stdout;
    assert!(of_heap.starts_with("No allocation failed. This is heap"), "{of_heap}");
}

#[test]
fn why_keeps_to_the_heap_unless_most_of_it_was_never_touched() {
    let text = record(&["heap", "64"]).0.poolscope("why run").exits(0).stdout;
    assert!(text.starts_with("No allocation failed. This is heap"), "{text}");
    assert!(text.contains("at the peak of RSS"), "{text}");

    let (scratch, _) = record(&["untouched", "512"]);
    assert_near(&why(&scratch)["process"]["parts"]["live_bytes"], 32 * MIB, 0.1);
    let text = scratch.poolscope("why run").exits(0).stdout;
    assert!(text.starts_with("The process peaked") && text.contains("never touched"), "{text}");
}

#[test]
fn tiny_helpers_that_fail_are_not_listed_beside_the_job() {
    let scratch = Scratch::default();
    let script = r#"/bin/false; /bin/false; "$0" climb 1000 & sleep 1; kill -KILL $!; wait"#;
    scratch.record("", "sh", &["-c", script, PROGRAM.to_str().unwrap()]);
    assert_eq!(why(&scratch)["failed_processes"].as_array().unwrap().len(), 3);
    let told = scratch.poolscope("why run").remarks("the one that was killed");
    assert!(!told.stdout.contains("processes failed"), "{}", told.stdout);
}

#[test]
fn a_job_killed_along_with_its_wrapper_is_the_one_explained() {
    let Some(timeout) = installed("timeout") else { return };
    let scratch = Scratch::default();
    let mut command = scratch.recorder("");
    command.arg(timeout).args(["-s", "KILL", "100"]).arg(&*PROGRAM).args(["hog", "80"]);
    let mut recorder = command.process_group(0).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| scratch.path().join("filled").exists());
    // This tells `timeout` that the time is up. It then kills its job, and itself.
    signal(number(&scratch.traces()[0]["pid"]) as i32, libc::SIGALRM);
    recorder.wait().unwrap();
    scratch.await_sealer();

    let why = why(&scratch);
    assert!(why["path"].as_str().unwrap().contains("footprint"), "{why}");
    assert!(first_holder(&why).starts_with("fill_cache"), "{why}");
    assert_near(&why["process"]["parts"]["live_bytes"], 80 * MIB, 0.05);
    assert!(scratch.poolscope("top run").exits(0).stdout.contains("fill_cache"));
}

/// Checks the account of `footprint climb`, which was killed when it held about `bytes`.
fn assert_kill_is_explained(scratch: &Scratch, bytes: u64) -> Value {
    let why = why(scratch);
    let process = &why["process"];
    assert_eq!(process["is_at_end"], true);
    assert_near(&process["rss_bytes"], bytes, 0.1);
    assert_near(&process["parts"]["live_bytes"], 8 * MIB, 0.1);
    assert!(number(&process["parts"]["mapped_bytes"]) > bytes / 4 * 3, "{why}");
    assert!(first_holder(&why).starts_with("map_table"), "{why}");
    let text = in_one_line(&scratch.poolscope("why run").exits(0).stdout);
    assert!(
        text.starts_with("The process was killed") && text.contains("Start at map_table"),
        "{text}"
    );
    why
}

#[test]
fn a_job_that_a_watcher_kills_at_a_set_size_is_explained_by_its_last_census() {
    let scratch = Scratch::default();
    let mut command = scratch.recorder("");
    let command = command.arg(&*PROGRAM).args(["climb", "1000"]).stderr(Stdio::null());
    let mut recorder = command.spawn().unwrap();
    let mut pid = None;
    wait_until(|| {
        let summary = scratch.poolscope("summary run --json");
        pid = (summary.code == Some(0))
            .then(|| summary.json()["traces"][0]["pid"].as_i64())
            .flatten();
        pid.is_some()
    });
    let mut rss_bytes = 0;
    wait_until(|| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", pid.unwrap())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
        rss_bytes = 1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
        rss_bytes > 150 * MIB
    });
    signal(pid.unwrap() as i32, libc::SIGKILL);
    recorder.wait().unwrap();
    assert_kill_is_explained(&scratch, rss_bytes);
    let text = in_one_line(&scratch.poolscope("why run").stdout);
    assert!(text.contains("at its largest and still growing"), "{text}");
}

/// A memory cgroup below this process's own, which is removed again.
struct Cgroup(PathBuf);

impl Cgroup {
    fn with_limit(bytes: u64) -> Option<Cgroup> {
        let own = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let version_1 = own.lines().find_map(|line| line.split_once(":memory:/"));
        let (parent, limit, swap) = match version_1 {
            Some((_, path)) => {
                (Path::new("memory").join(path), "memory.limit_in_bytes", "memory.swappiness")
            }
            None => {
                let path = own.lines().find_map(|line| line.strip_prefix("0::/"))?;
                (path.into(), "memory.max", "memory.swap.max")
            }
        };
        let name = format!("poolscope-test-{}", std::process::id());
        let path = Path::new("/sys/fs/cgroup").join(parent).join(name);
        std::fs::create_dir(&path).ok()?;
        let cgroup = Cgroup(path);
        // A kernel without swap has no such setting.
        let _ = std::fs::write(cgroup.0.join(swap), "0");
        cgroup.0.join(limit).exists().then_some(())?;
        std::fs::write(cgroup.0.join(limit), bytes.to_string()).ok().map(|()| cgroup)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

#[test]
fn a_job_that_its_cgroup_kills_is_explained_by_its_last_census() {
    let Some(cgroup) = Cgroup::with_limit(150 * MIB) else {
        return skipped("this user cannot make a memory cgroup");
    };
    let scratch = Scratch::default();
    let script = r#"echo $$ > "$0/cgroup.procs" && exec "$1" climb 400"#;
    let [cgroup_path, program] = [&cgroup.0, &*PROGRAM].map(|path| path.to_str().unwrap());
    scratch.record("", "sh", &["-c", script, cgroup_path, program]);
    let why = assert_kill_is_explained(&scratch, 150 * MIB);
    assert_eq!([&why["status"], &why["kill"]["cause"]], ["oom", "outside_pool"]);
    assert_eq!(why["kill"]["limit_bytes"], 150 * MIB);
}

#[test]
fn max_rss_gates_what_max_peak_only_warns_of() {
    let (scratch, peak_bytes) = record(&["mapped", "96"]);
    let check = |gates: &str| scratch.poolscope(&format!("check run {gates}"));
    let failed = check("--max-rss 50MiB --json").exits(1).json();
    assert_eq!(
        [&failed["checks"][0]["gate"], &failed["checks"][0]["outcome"]],
        ["peak_rss", "failed"]
    );
    assert_near(&failed["checks"][0]["value"], peak_bytes, 0.01);
    check("--max-rss 110MiB --pool process").exits(0);
    check("--max-peak 50MiB").exits(0).remarks("use --max-rss 50MiB");
    assert!(!check("--max-peak 50MiB --max-rss 1GiB").exits(0).stderr.contains("warning"));
    check("--max-peak 50MiB --pool process").exits(2).remarks("--max-rss");

    let in_heap = record(&["heap", "64"]).0.poolscope("check run --max-peak 1GiB").exits(0);
    assert!(!in_heap.stderr.contains("--max-rss"), "{}", in_heap.stderr);
}

#[test]
fn a_trace_without_a_census_says_what_it_lacks() {
    let folder = repository().join("tests/format-1");
    let run = |line: &str| poolscope_tests::poolscope(&folder, line.split(' '));
    for command in ["why", "plot -o -"] {
        run(&format!("{command} finished.pscope --pool process")).exits(2).remarks("census");
    }
    let check = run("check finished.pscope --max-rss 1TiB --json").exits(1).json();
    assert_eq!(check["checks"][0]["outcome"], "unknown");
}

#[test]
fn the_table_of_runs_has_each_peak_and_a_total_that_counts_shared_pages_once() {
    let (scratch, peak_bytes) = record(&["workers", "64"]);
    let traces = scratch.traces();
    assert_eq!(traces.len(), 4);
    assert_near(&traces[0]["system"]["peak_rss_bytes"], peak_bytes, 0.01);
    assert!(traces.iter().all(|trace| number(&trace["system"]["peak_rss_bytes"]) > 64 * MIB));
    let total = &scratch.poolscope("summary run --json").json()["totals"][0];
    assert_eq!(total["processes"], 4);
    assert!((64 * MIB..100 * MIB).contains(&number(&total["peak_resident_bytes"])), "{total}");

    let text = scratch.poolscope("summary run").exits(0).stdout;
    assert!(
        ["Peak RSS", "Started (UTC)", "Together, the 4"].iter().all(|w| text.contains(w)),
        "{text}"
    );
    let table = scratch.poolscope("summary run --format tsv").exits(0).stdout;
    let ending =
        format!("\t{}\t{}", traces[0]["system"]["peak_rss_bytes"], traces[0]["start_unix_us"]);
    assert!(table.lines().any(|row| row.ends_with(&ending)), "{table}");
}

#[test]
fn the_largest_process_is_chosen_unless_the_latest_is_asked_for() {
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &["mapped", "96"]).exits(0);
    scratch.record("", &*PROGRAM, &["heap", "24"]).exits(0);
    assert!(first_holder(&why(&scratch)).starts_with("map_table"));
    let latest = scratch.poolscope("why run --process latest --json").exits(0).json();
    assert!(first_holder(&latest).starts_with("fill_cache"), "{latest}");
    scratch.poolscope("check run --max-rss 50MiB").exits(1);
    scratch.poolscope("check run --max-rss 50MiB --process latest").exits(0);
    let summary = scratch.poolscope("summary run --process latest --json").exits(0).json();
    assert_eq!(summary["traces"].as_array().unwrap().len(), 1);
    assert_eq!(summary["traces"][0]["path"], latest["path"]);
}

#[test]
fn diff_and_plot_show_the_same_account() {
    let (scratch, _) = record(&["mapped", "32"]);
    std::fs::rename(scratch.path().join("run"), scratch.path().join("before")).unwrap();
    scratch.record("", &*PROGRAM, &["mapped", "96"]).exits(0);
    let diff = scratch.poolscope("diff before run --pool process --json -n 0").exits(0).json();
    assert!(diff["sites"][0]["name"].as_str().unwrap().starts_with("map_table"), "{diff}");
    assert_near(&diff["sites"][0]["change_bytes"], 64 * MIB, 0.05);
    let sum = |list: &Value, key: &str| -> i64 {
        list.as_array().unwrap().iter().map(|row| row[key].as_i64().unwrap()).sum()
    };
    assert_eq!(sum(&diff["sites"], "change_bytes"), diff["live_bytes"]["change"]);
    assert_eq!(sum(&diff["process"]["parts"], "change"), diff["live_bytes"]["change"]);
    assert_eq!(diff["live_bytes"]["after"], why(&scratch)["process"]["rss_bytes"]);
    let text = scratch.poolscope("diff before run").exits(0).stdout;
    assert!(text.contains("peak RSS") && text.contains("map_table"), "{text}");

    scratch.poolscope("plot run --pool process -o chart.svg").exits(0);
    let picture = std::fs::read_to_string(scratch.path().join("chart.svg")).unwrap();
    assert!(picture.contains("(up to 96.0 MiB)") && picture.contains("Resident memory"));
    scratch.poolscope("blocks run --pool process").exits(2).remarks("pool of events");
}

#[test]
fn the_peak_is_when_its_pages_were_in_use_and_not_after_they_were_freed() {
    let (scratch, peak_bytes) = record(&["tidy", "96"]);
    let why = why(&scratch);
    assert_near(&why["process"]["rss_bytes"], peak_bytes, 0.02);
    assert_near(&why["process"]["parts"]["live_bytes"], 96 * MIB, 0.05);
    assert!(first_holder(&why).starts_with("fill_and_free"), "{why}");
}
