//! Replays of a heap, and what `why` and `blocks` say of its idle memory, held against real runs.

#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use poolscope_tests::recording::{Scratch, installed, number};
use poolscope_tests::story::MIB;
use poolscope_tests::{Outcome, binary, compile, poolscope, repository, skipped};
use serde_json::Value;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("idle_heap.c"));

const JEMALLOC: &str = "libjemalloc.so.2";

fn has_allocators() -> bool {
    let directory = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let names = [JEMALLOC, "libmimalloc.so.2", "libtcmalloc_minimal.so.4"];
    let has_all = names.iter().all(|name| Path::new(&directory).join(name).exists());
    if !has_all {
        skipped("jemalloc, mimalloc or tcmalloc is not installed");
    }
    has_all
}

fn record(job: &str, variables: &[(&str, &str)]) -> Scratch {
    let scratch = Scratch::default();
    let mut recorder = scratch.recorder("");
    Outcome::of(recorder.envs(variables.iter().copied()).arg(&*PROGRAM).args(job.split(' ')))
        .exits(0);
    scratch
}

/// The kernel's peak for a run without poolscope, after a shell has run `line`.
fn real_peak_bytes(job: &str, line: &str) -> u64 {
    let script = format!("{line}\nexec \"$0\" {job}");
    let printed =
        Outcome::of(Command::new("sh").args(["-c", &script]).arg(&*PROGRAM)).exits(0).stdout;
    printed.trim().parse::<u64>().unwrap() << 10
}

#[track_caller]
fn replay(scratch: &Scratch, confs: &[&str]) -> Value {
    let confs = confs.iter().flat_map(|conf| ["--conf", conf]);
    poolscope(scratch.path(), ["replay", "run", "--json"].into_iter().chain(confs)).exits(0).json()
}

#[track_caller]
fn assert_predicted(job: &str, confs: &[&str]) {
    let found = replay(&record(job, &[]), confs);
    for (index, conf) in confs.iter().enumerate() {
        let result = &found["results"][index];
        assert_eq!(result["conf"], *conf, "{found}");
        let real_bytes = real_peak_bytes(job, result["line"].as_str().unwrap_or(""));
        let missed_bytes = number(&result["peak_rss_bytes"]).abs_diff(real_bytes);
        assert!(
            missed_bytes <= (real_bytes / 12).max(5 * MIB / 4),
            "{job}: {real_bytes} against {result}"
        );
    }
}

fn in_one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn predicted_peaks_are_those_of_real_runs() {
    if has_allocators() {
        assert_predicted(
            "arenas",
            &["default", "MALLOC_ARENA_MAX=1", "jemalloc", "jemalloc narenas:1"],
        );
        assert_predicted("sparse", &["default", "jemalloc"]);
        assert_predicted("aligned", &["default", "jemalloc", "mimalloc", "tcmalloc"]);
        assert_predicted("grown 16", &["default", "glibc.malloc.mmap_max=0"]);
    }
}

/// Each of these would peak several times higher if the replay left its part out.
#[test]
fn trims_tunings_and_the_ends_of_threads_are_replayed() {
    for job in ["trimmed", "one-arena", "brief"] {
        let found = replay(&record(job, &[]), &["default"]);
        let (bytes, real_bytes) =
            (number(&found["results"][0]["peak_rss_bytes"]), real_peak_bytes(job, ""));
        assert!(bytes.abs_diff(real_bytes) <= real_bytes / 3, "{job}: {bytes} for {real_bytes}");
    }
}

/// The player's script and its table of blocks are each a quarter of this heap.
#[test]
fn the_replays_own_memory_is_not_counted() {
    assert_predicted("tiny", &["default"]);
}

#[test]
fn an_allocators_timers_follow_the_recordings_clock() {
    if !has_allocators() {
        return;
    }
    let decays = |ms| format!("MALLOC_CONF=background_thread:true,dirty_decay_ms:{ms}");
    let found = replay(&record("rests 32", &[]), &[&decays(500), &decays(600_000)]);
    let [soon, late] = [0, 1].map(|index| number(&found["results"][index]["final_rss_bytes"]));
    assert!(soon < 12 * MIB && late > 32 * MIB, "{found}");
}

#[test]
fn arenas_are_limited_as_on_the_recordings_processors() {
    let Some(taskset) = installed("taskset").filter(|_| has_allocators()) else { return };
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skipped("this needs two processors");
    }
    // SAFETY: it takes nothing.
    let processor = unsafe { libc::sched_getcpu() }.to_string();
    let scratch = Scratch::default();
    scratch.record("", taskset, &["-c", &processor, PROGRAM.to_str().unwrap(), "arenas"]).exits(0);
    let found = replay(&scratch, &["jemalloc"]);
    // On one processor, jemalloc gives all eight threads one arena.
    assert_eq!(found["other_processors"], 1);
    assert!(number(&found["results"][0]["peak_rss_bytes"]) < 32 * MIB, "{found}");
}

#[test]
fn why_offers_fixes_that_work_when_pasted() {
    let scratch = record("arenas", &[]);
    let process = &scratch.poolscope("why run --json").exits(0).json()["process"];
    assert_eq!(process["idle"]["pages"]["kind"], "arenas");
    assert_eq!(process["fixes"][0]["line"], "export MALLOC_ARENA_MAX=1", "{process}");
    let before_bytes = real_peak_bytes("arenas", "");
    for fix in process["fixes"].as_array().unwrap() {
        let saved_bytes =
            before_bytes.saturating_sub(real_peak_bytes("arenas", fix["line"].as_str().unwrap()));
        assert!(saved_bytes >= number(&fix["saved_bytes"]) / 2, "{saved_bytes} against {fix}");
    }

    let text = scratch.poolscope("why run --no-replay").exits(0).stdout;
    assert!(in_one_line(&text).contains("per-thread arenas"), "{text}");
    assert!(text.contains("poolscope replay run/") && !text.contains("export"), "{text}");
}

#[test]
fn trend_names_the_arenas_unless_they_were_trimmed() {
    let trend = record("arenas", &[]).poolscope("trend run --json").exits(0).json();
    assert_eq!(trend["idle"]["kind"], "arenas", "{trend}");
    assert!(trend["advice"].to_string().contains("MALLOC_ARENA_MAX"), "{trend}");
    let trimmed = record("trimmed", &[]).poolscope("trend run --json").exits(0).json();
    assert!(trimmed["idle"].is_null(), "{trimmed}");
}

#[test]
fn why_names_each_kind_of_idle_memory() {
    let mut cases = vec![("pinned 16", "", "pinned"), ("top 16", "", "top")];
    cases.extend(has_allocators().then_some(("pinned 16", JEMALLOC, "dirty")));
    for (job, preload, kind) in cases {
        let scratch = record(job, &[("LD_PRELOAD", preload)]);
        let why = scratch.poolscope("why run --json --no-replay").exits(0).json();
        let pages = &why["process"]["idle"]["pages"];
        assert_eq!(pages["kind"], kind, "{why}");
        let bytes = number(&pages["idle"][format!("{kind}_bytes")]);
        assert!((12 * MIB..22 * MIB).contains(&bytes), "{pages}");
    }
}

#[test]
fn why_offers_nothing_where_nothing_lowers_the_peak() {
    let scratch = record("top 16", &[]);
    assert_eq!(
        scratch.poolscope("why run --json").exits(0).json()["process"]["fixes"],
        serde_json::json!([])
    );
    let text = in_one_line(&scratch.poolscope("why run").exits(0).stdout);
    assert!(text.contains("None of the") && text.contains("RSS would end at"), "{text}");
    let why = scratch.poolscope("why run --json --no-replay").exits(0).json();
    assert!(number(&why["process"]["parts"]["unexplained_bytes"]) < 2 * MIB, "{why}");
    let healthy = record("aligned 1", &[]).poolscope("why run --json").exits(0).json();
    assert!(healthy["process"]["idle"].is_null(), "{healthy}");
}

#[test]
fn blocks_names_what_pins_a_heap_and_draws_its_pages() {
    let scratch = record("arenas 16", &[]);
    let found = scratch.poolscope("blocks run --at end --json -o pages.svg").exits(0).json();
    let first = &found["heap"]["pinners"][0];
    assert!(first["name"].as_str().unwrap().starts_with("open_session"), "{found}");
    assert!((120 * MIB..130 * MIB).contains(&number(&first["idle_bytes"])), "{first}");
    assert!(found["fragmentation"].as_f64().unwrap() > 0.9, "{found}");
    let picture = std::fs::read_to_string(scratch.path().join("pages.svg")).unwrap();
    assert_eq!(picture.matches("Arena of thread").count(), 8);
}

#[test]
fn what_a_trace_names_is_not_passed_to_an_allocator() {
    if !has_allocators() {
        return;
    }
    let variables = [("LD_PRELOAD", JEMALLOC), ("MALLOC_CONF", "narenas:1,abort:false")];
    let found = replay(&record("pinned", &variables), &["default"]);
    assert_eq!(found["recorded_conf"], "jemalloc MALLOC_CONF=narenas:1");
    assert!(found["fidelity"]["caveats"].to_string().contains("not replayed: abort"), "{found}");
}

#[test]
fn a_variable_that_the_installed_allocator_does_not_read_is_pointed_out() {
    if has_allocators() {
        let line =
            "replay run --pool process --conf MIMALLOC_NO_SUCH_THING=1,MIMALLOC_EAGER_COMMIT=1";
        let remarks = record("aligned 1", &[])
            .poolscope(line)
            .exits(0)
            .remarks("does not read MIMALLOC_NO_SUCH")
            .stderr;
        assert!(!remarks.contains("EAGER"), "{remarks}");
    }
}

#[test]
fn trust_falls_with_what_the_trace_lacks() {
    let old = poolscope(
        repository(),
        ["replay", "tests/format-1/finished.pscope", "--json", "--conf=default", "--pool=heap"],
    );
    let fidelity = &old.exits(0).json()["fidelity"];
    assert!(
        fidelity["trust"] == "low" && fidelity["caveats"].to_string().contains("no census"),
        "{fidelity}"
    );
    let cut = poolscope(
        repository(),
        ["replay", "tests/format-1/budgeted.pscope", "--json", "--conf=default", "--pool=heap"],
    );
    let fidelity = &cut.exits(0).json()["fidelity"];
    assert!(fidelity["caveats"].to_string().contains("size budget"), "{fidelity}");
}

#[test]
fn what_cannot_be_replayed_is_refused_with_a_next_step() {
    let scratch = record("arenas", &[]);
    scratch
        .poolscope("replay run --max-memory 40MiB")
        .exits(2)
        .remarks("needs as much memory as the heap had");
    scratch
        .poolscope("replay run --conf MALLOC_TRIM_THRESHOLD=1")
        .exits(2)
        .remarks("MALLOC_TRIM_THRESHOLD_");
    std::fs::write(scratch.path().join("text.so"), "no library").unwrap();
    scratch.poolscope("replay run --conf ./text.so").exits(2).remarks("text.so");

    let without_allocators = |words: &[&str]| {
        let mut command = Command::new(binary("poolscope"));
        command.current_dir(scratch.path()).env("POOLSCOPE_ALLOCATOR_PATH", scratch.path());
        Outcome::of(command.args(["replay", "run"]).args(words))
    };
    without_allocators(&["--conf", "jemalloc"]).exits(2).remarks("apt install libjemalloc2");
    assert!(without_allocators(&["--quick"]).exits(0).stdout.contains("jemalloc is missing"));

    let light = Scratch::default();
    light.record("--heap light", &*PROGRAM, &["arenas"]).exits(0);
    light.poolscope("replay run").exits(2).remarks("light heap").remarks("--heap exact");
    let text = in_one_line(&light.poolscope("why run").exits(0).stdout);
    assert!(text.contains("light heap") && text.contains("--heap exact"), "{text}");
}

#[test]
fn a_replay_that_outgrows_its_cap_is_stopped() {
    // Each tiny block gets a page of its own, which makes 256 MiB of this heap of 2 MiB.
    let conf = "MALLOC_MMAP_THRESHOLD_=0,MALLOC_TOP_PAD_=0";
    let line = format!("replay run --json --max-memory 64MiB --conf {conf} --conf default");
    let found =
        record("tiny 2", &[]).poolscope(&line).exits(0).remarks("more than the 64.0 MiB").json();
    assert_eq!([&found["skipped"][0]["conf"], &found["results"][0]["conf"]], [conf, "default"]);
}
