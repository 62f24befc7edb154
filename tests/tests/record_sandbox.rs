//! A program that confines itself with seccomp is never killed for a system call of the recorder's.

#![cfg(target_arch = "x86_64")]

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use poolscope_tests::recording::{Scratch, pool, sealer_in, signal};
use poolscope_tests::{Outcome, compile, compile_with};

fn sandbox() -> &'static str {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| compile("tests/programs/hazards/sandbox.c")).to_str().unwrap()
}

/// Runs `sandbox.c` alone and then recorded. Both times it must get to its end.
#[track_caller]
fn survives(stacks: &str, arguments: &[&str]) -> (Scratch, Outcome) {
    static PLUGIN: OnceLock<PathBuf> = OnceLock::new();
    let flags = ["-shared", "-fPIC", "-DNAME=in_plugin"];
    let plugin =
        PLUGIN.get_or_init(|| compile_with("tests/programs/hazards/plugin.c", "-confined", &flags));
    let scratch = Scratch::default();
    std::fs::copy(plugin, scratch.path().join("plugin.so")).unwrap();
    let alone = Outcome::of(Command::new(sandbox()).args(arguments).current_dir(scratch.path()));
    assert_eq!(alone.exits(0).stdout, "done\n");
    let recorded = scratch.record(&format!("--stacks {stacks}"), sandbox(), arguments).exits(0);
    assert_eq!(recorded.stdout, "done\n");
    (scratch, recorded)
}

/// A hook that makes one more kind of call fails this test. So does a longer list in the manual.
#[test]
fn hooks_make_only_the_documented_system_calls() {
    for stacks in ["sampled", "all"] {
        let (scratch, _) = survives(stacks, &["unnoticed", "documented"]);
        assert_eq!(scratch.allocations_of(7001), 200_000);
    }
    let manual = include_str!("../../docs/coverage.md").replace('\n', " ");
    let list =
        "only `futex`, `clock_gettime`, `gettid`, `getpid`, `rt_sigprocmask`, `mmap` and `munmap`.";
    assert!(manual.contains(list));
}

/// The process must not read its own peak in the sealer's place.
#[test]
fn a_stalled_sealer_makes_no_hook_open_a_file_at_the_exit() {
    let (scratch, _) = survives("sampled", &["none", "-"]);
    std::fs::remove_dir_all(scratch.path().join("run")).unwrap();
    let script = r#"echo ready; read go; exec "$0" unnoticed documented"#;
    let mut recorder = scratch.recorder("");
    recorder.args(["sh", "-c", script, sandbox()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut record = recorder.spawn().unwrap();
    let mut lines = BufReader::new(record.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().as_deref(), Some("ready"));
    let sealer = sealer_in(&scratch.path().join("run"));
    signal(sealer, libc::SIGSTOP);
    drop(record.stdin.take());
    let last = lines.next();
    // This outlasts the program's wait for its last census.
    std::thread::sleep(std::time::Duration::from_secs(1));
    signal(sealer, libc::SIGCONT);
    assert_eq!((last.as_deref(), record.wait().unwrap().code()), (Some("done"), Some(0)));
}

#[test]
fn under_a_filter_that_allows_none_of_our_calls_every_event_and_stack_is_kept() {
    for how in [["prctl", "least"], ["prctl", "errors"], ["syscall", "least"], ["strict", "least"]]
    {
        let (scratch, _) = survives("all", &how);
        let trace = &scratch.traces()[0];
        assert_eq!(scratch.allocations_of(7001), 200_000, "{how:?}");
        assert_eq!((&trace["exit_code"], &pool(trace, "heap")["ooms"]), (&0.into(), &1.into()));
        let line =
            format!("top run --process {} --at end --size 9001 --by stack --json", trace["pid"]);
        let frames = scratch.poolscope(&line).exits(0).json()["sites"][0]["frames"].to_string();
        assert!(frames.contains("in_plugin") && frames.contains("\"main\""), "{how:?}: {frames}");
    }
}

#[test]
fn a_child_that_may_not_open_files_is_counted() {
    let (_, recorded) = survives("sampled", &["prctl", "least"]);
    recorded.remarks("was not recorded in full");
}

#[test]
fn a_program_that_forbids_itself_the_processors_clock_is_recorded() {
    assert_eq!(survives("all", &["clockless", "-"]).0.allocations_of(7001), 200_005);
}

#[test]
fn a_filter_that_forbids_other_calls_costs_nothing() {
    assert_eq!(survives("sampled", &["prctl", "most"]).0.allocations_of(7001), 200_005);
    let launched = survives("sampled", &["prctl", "most", sandbox(), "none", "-"]);
    assert_eq!(launched.0.allocations_of(7001), 5);
}
