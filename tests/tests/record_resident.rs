//! The resident memory of recorded programs, held against what they touched and the kernel counted.
#![cfg(target_os = "linux")]

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use poolscope_tests::recording::{Scratch, installed, number, pool, signal, wait_until};
use poolscope_tests::{Outcome, binary, compile, compile_with, skipped};
use serde_json::Value;

const MIB: u64 = 1 << 20;

static PROGRAM: LazyLock<std::path::PathBuf> = LazyLock::new(|| compile("resident.c"));

/// The peak RSS and the last RSS, as the program read them from the kernel.
fn kernel_figures(outcome: Outcome) -> [u64; 2] {
    let stdout = outcome.exits(0).stdout;
    let mut words = stdout.split_whitespace().map(|word| word.parse().unwrap());
    [words.next().unwrap(), words.next().unwrap()]
}

/// `top --pool process`, whose rows and whose parts must both add up.
#[track_caller]
fn account(scratch: &Scratch, arguments: &str) -> Value {
    let top = scratch.poolscope(&format!("top {arguments} --pool process --json")).exits(0).json();
    let rows: u64 = top["sites"].as_array().unwrap().iter().map(|row| number(&row["bytes"])).sum();
    let parts: u64 = top["parts"].as_object().unwrap().values().map(number).sum();
    assert_eq!((rows, parts), (number(&top["rss_bytes"]), rows), "{top:#}");
    top
}

#[track_caller]
fn row<'a>(top: &'a Value, name: &str) -> &'a Value {
    let mut rows = top["sites"].as_array().unwrap().iter();
    rows.find(|row| row["name"].as_str().unwrap().contains(name))
        .unwrap_or_else(|| panic!("no {name} in {top:#}"))
}

#[track_caller]
fn assert_near(value: &Value, bytes: u64, slack_bytes: u64) {
    assert!(number(value).abs_diff(bytes) <= slack_bytes, "{value} is not {bytes} ± {slack_bytes}");
}

#[test]
fn every_kind_of_memory_goes_to_its_holder_once() {
    let scratch = Scratch::default();
    let [peak, rss] = kernel_figures(scratch.record("", &*PROGRAM, &["every-kind"]));
    let top = account(&scratch, "run --at end");
    assert_near(&top["rss_bytes"], rss, rss / 100);
    assert_near(&top["peak_rss_bytes"], peak, peak / 100);
    assert_near(&top["parts"]["unexplained_bytes"], 0, MIB / 2);
    for (name, part, mib) in [
        ("half_touched", "live", 24),
        ("mapping (", "mapped", 12),
        ("commit", "mapped", 8),
        ("regrow", "mapped", 7),
        ("global variables of resident", "files", 6),
        ("share (", "mapped", 5),
        ("map_file", "files", 4),
        ("threads' stacks", "stacks", 4),
        ("extend_break", "mapped", 3),
        ("attach", "mapped", 2),
    ] {
        assert_eq!(row(&top, name)["part"], part, "{name}");
        assert_near(&row(&top, name)["bytes"], mib * MIB, MIB / 4);
    }
    assert_near(&row(&top, "small_block")["bytes"], 20_000 * 1008, MIB);
    assert_near(&row(&top, "half_touched")["untouched_bytes"], 40 * MIB, MIB / 4);
    assert_eq!(number(&row(&top, "reservation")["untouched_bytes"]), 1016 * MIB);
    assert!(number(&row(&top, "recorder")["bytes"]) > 0);

    let text = scratch.poolscope("top run --pool process --at end").exits(0).stdout;
    assert!(text.contains("40.0 MiB more that was never touched"), "{text}");
    let plain = scratch.poolscope("top run").exits(0).stdout;
    assert!(plain.starts_with("Pool heap") && plain.contains("never touched"), "{plain}");
}

#[test]
fn mappings_are_shown_only_when_named_and_survive_a_copy() {
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &["leak", "64"]).exits(0);
    let trace = scratch.trace();
    let heap = pool(&trace, "heap");
    assert_eq!(trace["pools"].as_array().unwrap().len(), 1);
    assert_eq!(number(&trace["events"]), number(&heap["allocations"]) + number(&heap["frees"]));
    assert!(scratch.rows("run").iter().all(|row| row[0] == "heap"));
    assert!(scratch.rows("run --pool mapped").iter().map(|row| &row[0]).eq(["mapped"; 64]));

    let plain = scratch.poolscope("top run").exits(0).stdout;
    assert!(plain.contains("largest holders outside it") && plain.contains("mapping ("), "{plain}");
    let mapped = scratch.poolscope("top run --pool mapped --json").exits(0).json();
    assert_eq!(number(&row(&mapped, "mapping (")["bytes"]), 64 * MIB);

    let grown = scratch.poolscope("top run --pool process --since start --json").exits(0).json();
    let leak = &grown["sites"][0];
    assert_eq!(number(&leak["after_bytes"]), 64 * MIB, "{grown:#}");
    assert_eq!(number(&leak["bytes"]), 64 * MIB - number(&leak["before_bytes"]));

    scratch.poolscope("convert run -o copy.pscope").exits(0);
    assert_eq!(account(&scratch, "copy.pscope")["parts"], account(&scratch, "run")["parts"]);
    scratch.poolscope("top run --pool process --by thread").exits(2).remarks("by site or by stack");
}

#[test]
fn threads_that_cut_mappings_at_once_lose_none() {
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &["race", "3000"]).exits(0);
    let summary = scratch.poolscope("summary run --pool mapped --json").exits(0).json();
    let mapped = pool(&summary["traces"][0], "mapped");
    let counts = ["allocations", "frees", "final_allocated_bytes"].map(|key| number(&mapped[key]));
    assert_eq!(counts, [4 * 3000 * 3, 4 * 3000 * 3, 0]);
}

#[test]
fn a_short_spike_has_the_kernel_s_peak_and_its_holder() {
    let scratch = Scratch::default();
    let [peak, _] = kernel_figures(scratch.record("", &*PROGRAM, &["spike", "96"]));
    let top = account(&scratch, "run");
    assert_near(&top["peak_rss_bytes"], peak, peak / 100);
    assert_near(&top["rss_bytes"], peak, peak / 40);
    assert_near(&row(&top, "spike")["bytes"], 96 * MIB, 4 * MIB);
    assert_near(&row(&top, "mapping (")["bytes"], 8 * MIB, MIB);
    assert!(number(&top["census_rss_bytes"]) + number(&top["estimated_bytes"]) > peak / 10 * 9);
}

#[test]
fn a_brief_child_has_its_exact_peak() {
    let scratch = Scratch::default();
    let line = format!("{} spike 2; true", PROGRAM.display());
    let [peak, _] = kernel_figures(scratch.record("", "sh", &["-c", &line]));
    let summary = scratch.poolscope("summary run --process resident --json").exits(0).json();
    // The kernel counts by processor, and is itself unsure of the last few pages.
    assert_near(&summary["traces"][0]["system"]["peak_rss_bytes"], peak, MIB / 2);
}

#[test]
fn idle_heap_is_resident_pages_and_is_gone_after_a_trim() {
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &["idle"]).exits(0);
    assert_near(&account(&scratch, "run --at end")["parts"]["idle_bytes"], 39 * MIB, MIB);
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &["trim"]).exits(0);
    assert_near(&account(&scratch, "run --at end")["parts"]["idle_bytes"], 0, 4 * MIB);
}

#[test]
fn other_allocators_idle_pages_are_idle_heap() {
    for library in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let path = format!("/usr/lib/{}-linux-gnu/{library}", std::env::consts::ARCH);
        if !std::path::Path::new(&path).exists() {
            skipped(&format!("{library} is not installed"));
            continue;
        }
        let scratch = Scratch::default();
        let mut recorder = scratch.recorder("");
        recorder.env("LD_PRELOAD", &path).env("MALLOC_CONF", "dirty_decay_ms:-1");
        let [_, rss] = kernel_figures(Outcome::of(recorder.arg(&*PROGRAM).arg("idle-here")));
        let parts = &account(&scratch, "run --at end")["parts"];
        assert!(
            number(&parts["idle_bytes"]) + 14 * MIB > rss.max(30 * MIB),
            "{library}: {parts} of {rss}"
        );
        assert_near(&parts["live_bytes"], 400 * 1024, MIB / 4);
        assert!(
            number(&parts["unexplained_bytes"]) + number(&parts["mapped_bytes"]) < MIB,
            "{library}: {parts}"
        );
    }
}

#[test]
fn a_process_that_is_killed_at_a_limit_is_explained() {
    let scratch = Scratch::default();
    let script = format!("echo $$ > pid; exec {} leak 2000", PROGRAM.display());
    let mut recorder =
        scratch.recorder("").args(["sh", "-c", &script]).stderr(Stdio::null()).spawn().unwrap();
    let pid =
        || std::fs::read_to_string(scratch.path().join("pid")).ok()?.trim().parse::<i32>().ok();
    let pages = || {
        std::fs::read_to_string(format!("/proc/{}/statm", pid()?))
            .ok()?
            .split(' ')
            .nth(1)?
            .parse::<u64>()
            .ok()
    };
    wait_until(|| pages().is_some_and(|pages| pages * 4096 > 150 * MIB));
    signal(pid().unwrap(), libc::SIGKILL);
    recorder.wait().unwrap();

    let top = account(&scratch, "run --process resident --at end");
    let leaked =
        scratch.poolscope("top run --process resident --pool mapped --json").exits(0).json();
    assert!(number(&top["rss_bytes"]) > 146 * MIB, "{top:#}");
    assert_eq!(row(&top, "mapping (")["name"], top["sites"][0]["name"]);
    assert_near(
        &top["sites"][0]["bytes"],
        number(&leaked["live_bytes"]),
        number(&top["rss_bytes"]) / 20,
    );
}

#[test]
fn forked_workers_know_what_they_share() {
    let scratch = Scratch::default();
    scratch.record("", &*PROGRAM, &["fork"]).exits(0);
    let traces = scratch.traces();
    assert_eq!(traces.len(), 4);
    let top = account(&scratch, &format!("run --process {} --at end", traces[1]["pid"]));
    assert_near(&top["shared_bytes"], 49 * MIB, 2 * MIB);
    assert_near(&row(&top, "spike")["bytes"], 8 * MIB, MIB / 4);
    assert_near(&row(&top, "inherited")["bytes"], 48 * MIB, MIB / 4);
}

#[test]
fn a_budget_keeps_the_peak_s_census_and_its_holders() {
    let scratch = Scratch::default();
    let [peak, _] =
        kernel_figures(scratch.record("--max-size 1MiB", &*PROGRAM, &["early-peak", "300000"]));
    assert!(scratch.trace()["detail_begins_seq"].is_u64());
    let top = account(&scratch, "run");
    assert_near(&top["rss_bytes"], peak, peak / 40);
    assert_near(&row(&top, "mapping (")["bytes"], 48 * MIB, 2 * MIB);
    assert_near(&row(&top, "spike")["bytes"], 32 * MIB, 2 * MIB);
}

/// Node's executable has over 2 MiB of these tables.
#[test]
fn the_tables_that_stacks_are_unwound_from_count_as_the_recorder_s() {
    let Some(node) = installed("node") else { return };
    let files_bytes = |options: &str| {
        let scratch = Scratch::default();
        scratch.record(options, &node, &["-e", "0"]).exits(0);
        account(&scratch, "run --at end")["parts"]["files_bytes"].clone()
    };
    assert_near(&files_bytes("--stacks all"), number(&files_bytes("--stacks off")), MIB);
}

#[test]
fn a_static_program_is_counted_by_mapping() {
    let (scratch, program) =
        (Scratch::default(), compile_with("resident.c", "-static", &["-static"]));
    let [peak, _] = kernel_figures(scratch.record("--pools none", program, &["hold", "64", "1"]));
    let top = account(&scratch, "run");
    assert_near(&top["peak_rss_bytes"], peak, peak / 100);
    assert_near(&row(&top, "anonymous mappings")["bytes"], 64 * MIB, MIB);
}

#[test]
fn closed_pages_are_named_and_the_peak_is_still_known() {
    let Some(setpriv) = installed("setpriv") else { return };
    let scratch = Scratch::default();
    // Only a process that may trace any other can read the pages of one that is not dumpable.
    let mut command = Command::new(setpriv);
    if Outcome::of(Command::new("id").arg("-u")).stdout.trim() == "0" {
        command.args(["--bounding-set=-all", "--inh-caps=-all"]);
    }
    command
        .arg(binary("poolscope"))
        .args(["record", "-o", "run", "--"])
        .arg(&*PROGRAM)
        .arg("closed");
    let [peak, _] = kernel_figures(Outcome::of(command.current_dir(scratch.path())));
    assert_near(&scratch.trace()["system"]["peak_rss_bytes"], peak, peak / 100);
    scratch.poolscope("top run --pool process").remarks("Permission denied");
}

#[test]
fn python_s_first_row_is_the_line_that_builds_the_dicts() {
    let Some(python) = installed("python3") else { return };
    let scratch = Scratch::default();
    let script =
        "import os\nrows = [{'id': n, 'name': str(n)} for n in range(300_000)]\nos._exit(0)\n";
    std::fs::write(scratch.path().join("job.py"), script).unwrap();
    Outcome::of(scratch.recorder("").env_remove("PYTHONMALLOC").arg(python).arg("job.py")).exits(0);
    let top = account(&scratch, "run");
    let (first, rss) = (&top["sites"][0], number(&top["rss_bytes"]));
    assert!(first["name"].as_str().unwrap().ends_with("(job.py:2)"), "{first}");
    assert!(
        number(&first["bytes"]) > rss / 4 * 3
            && number(&top["parts"]["unexplained_bytes"]) < rss / 20,
        "{top:#}"
    );
}
