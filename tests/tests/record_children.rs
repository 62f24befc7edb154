//! Children stay recorded however they are launched, and those that cannot be are counted.
#![cfg(target_arch = "x86_64")]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use poolscope_tests::launching::*;
use poolscope_tests::recording::{Scratch, installed, number, pool, wait_until};
use poolscope_tests::{Outcome, repository};

const GATE: &str = "run --max-peak 10MiB";

/// Expects every one of the blocks of `hog 20`, and nothing unseen.
#[track_caller]
fn is_followed(scratch: &Scratch, line: &str) {
    let stderr = scratch.record_line("", line).stderr;
    assert!(!stderr.contains("warning") && !stderr.contains("ERROR"), "{line}: {stderr}");
    assert_eq!(scratch.allocations_of(65536), 320, "{line}");
}

#[track_caller]
fn is_counted(scratch: &Scratch, options: &str, line: &str, cause: &str) -> Outcome {
    let outcome = scratch.record_line(options, line).remarks("ran unrecorded");
    assert_eq!(scratch.unseen_causes(), [cause], "{line}");
    assert_eq!(scratch.ruling(GATE), "unknown", "{line}");
    outcome
}

#[test]
fn a_child_is_followed_past_a_cleared_environment() {
    let scratch = workshop();
    is_followed(&scratch, "env -i ./hog 20; true");
    assert_eq!(scratch.ruling(GATE), "failed");
    for way in WAYS {
        is_followed(&scratch, &format!("./launcher {way} ./hog 20"));
        let kept =
            scratch.record_line("", &format!("./launcher {way} /usr/bin/printenv KEPT || true"));
        assert_eq!(kept.stdout, if way == "null" { "" } else { "1\n" }, "{way}");
    }
    if let Some(python) = installed("python3") {
        let script = "import subprocess; subprocess.run(['./hog', '20'], env={})";
        scratch.record_line("", &format!("{} -I -S -c \"{script}\"", python.display()));
        assert_eq!((scratch.ruling(GATE), scratch.unseen()), ("failed".to_owned(), vec![]));
    }
}

#[test]
fn a_child_is_followed_past_a_replaced_or_reordered_preload_and_keeps_its_allocator() {
    let (scratch, Some(jemalloc)) = (workshop(), library("libjemalloc.so.2")) else { return };
    for rest in ["", ":$LD_PRELOAD"] {
        is_followed(&scratch, &format!("LD_PRELOAD={jemalloc}{rest} exec ./hog 20"));
        assert_eq!(pool(&scratch.traces()[1], "heap")["allocator"], "libjemalloc.so.2");
    }
    scratch
        .record_line("--no-follow", &format!("LD_PRELOAD={jemalloc}:$LD_PRELOAD ./hog 20"))
        .remarks("libjemalloc");
    assert_eq!(
        (scratch.ruling(GATE), scratch.unseen_causes()),
        ("unknown".to_owned(), vec!["own_malloc".to_owned()])
    );
}

#[test]
fn no_follow_leaves_the_environment_alone_and_counts_the_child() {
    let scratch = workshop();
    assert_eq!(
        is_counted(&scratch, "--no-follow", "env -i /usr/bin/env", "cleared_environment").stdout,
        ""
    );
    for way in ["posix_spawn", "system"] {
        is_counted(
            &scratch,
            "--no-follow",
            &format!("./launcher {way} ./hog 20"),
            "cleared_environment",
        );
    }
}

#[test]
fn a_setuid_program_gets_none_of_the_variables() {
    let scratch = workshop();
    if !is_root() {
        return;
    }
    install(&scratch, "/usr/bin/env".as_ref());
    std::os::unix::fs::chown(scratch.path().join("env"), Some(65534), None).unwrap();
    fs::set_permissions(scratch.path().join("env"), Permissions::from_mode(0o4755)).unwrap();
    assert_eq!(is_counted(&scratch, "", "env -i ./env", "privileged_program").stdout, "");
}

#[test]
fn a_worker_of_another_user_is_recorded_in_files_that_it_cannot_open() {
    let scratch = workshop();
    if !is_root() {
        return;
    }
    install(&scratch, &build("drop", "", &[]));
    for when in ["worker", "master", "daemon"] {
        let stderr = scratch.record_line("", &format!("./drop {when}")).stderr;
        scratch.await_sealer();
        assert_eq!(
            (scratch.allocations_of(65536), scratch.unseen()),
            (960, vec![]),
            "{when}: {stderr}"
        );
        assert!(scratch.traces().iter().all(|trace| trace["status"] == "ok"), "{when}");
    }
    is_followed(&scratch, &format!("{AS_NOBODY} sh -c 'env -i ./hog 20; true'"));
    if let Some(runuser) = installed("runuser") {
        is_followed(&scratch, &format!("{} -u nobody -- ./hog 20", runuser.display()));
    }
    // Without the run's key, the sealer makes no files for it.
    is_counted(
        &scratch,
        "",
        &format!("{AS_NOBODY} env POOLSCOPE_KEY=0-1 ./hog 20 | cat"),
        "not_preloaded",
    );
}

#[test]
fn a_limit_on_file_size_does_not_hide_a_child() {
    let scratch = workshop();
    for blocks in [0, 1, 64] {
        is_followed(&scratch, &format!("ulimit -f {blocks}; exec ./hog 20"));
    }
    scratch.record_line("", "ulimit -n 4; exec ./hog 20");
    assert_ne!(scratch.ruling(GATE), "passed");
}

#[test]
fn under_the_loader_s_own_command_the_program_keeps_its_names() {
    let scratch = workshop();
    let recorded = scratch.record("--stacks all", LOADER, &["./hog", "40"]).exits(0);
    let top = scratch.poolscope("top run --json").exits(0);
    let site = &top.json()["sites"][0];
    assert_eq!(
        (&site["frames"][0]["function"], number(&site["bytes"]) >> 20),
        (&"fill_cache".into(), 40)
    );
    assert!(
        !recorded.stderr.contains("warning") && !top.stderr.contains("build"),
        "{}",
        top.stderr
    );
}

#[test]
fn a_static_child_is_counted_and_its_own_children_are_recorded() {
    let scratch = workshop();
    is_counted(&scratch, "", "./hog-static 20; ./hog-static 20", "static_program");
    assert_eq!(scratch.unseen()[0]["count"], 2);
    assert!(scratch.traces().iter().all(|trace| trace["status"] == "ok"));
    assert_eq!(scratch.ruling("run --max-peak 10MiB --pool heap"), "unknown");
    assert_eq!(scratch.ruling("run --max-peak 10MiB --process sh"), "passed");
    assert_eq!(scratch.ruling("run --max-peak 10MiB --allow-unseen hog-static"), "passed");
    scratch.poolscope("top run").remarks("hog-static ran unrecorded (2 processes)");

    scratch.record_line("", "./launcher-static vfork ./hog 20");
    assert_eq!(scratch.ruling(GATE), "unknown");
}

#[test]
fn a_child_that_no_hook_sees_launched_is_found() {
    let scratch = workshop();
    let mut recorder = scratch
        .recorder("")
        .args(["./launcher", "raw", "/bin/cat", "-"])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    wait_until(|| scratch.poolscope("summary run").stderr.contains("cat ran unrecorded"));
    drop(recorder.stdin.take());
    assert!(recorder.wait().unwrap().success());
    assert_eq!(scratch.unseen_causes(), ["not_preloaded"]);
}

#[test]
fn a_child_on_musl_runs_unharmed_and_is_counted() {
    let (scratch, Some(compiler)) = (workshop(), installed("musl-gcc")) else { return };
    let source = repository().join("tests/programs/unseen/hog.c");
    Outcome::of(Command::new(compiler).arg(source).arg("-o").arg(scratch.path().join("musl")))
        .exits(0);
    assert!(!is_counted(&scratch, "", "./musl 20", "other_libc").stderr.contains("Error"));
    fs::remove_dir_all(scratch.path().join("run")).unwrap();
    scratch.record("", "./musl", &["20"]).exits(0).remarks("built for musl");
}

/// The loader is this machine's, but the libc beside it offers no version after 2.17.
#[test]
fn a_child_on_too_old_a_glibc_gets_no_library_and_is_counted() {
    let scratch = workshop();
    install(&scratch, LOADER.as_ref());
    let line = "./ld-linux-x86-64.so.2 /usr/bin/printenv LD_PRELOAD || true";
    fs::write(scratch.path().join("libc.so.6"), "GLIBC_2.2.5\0GLIBC_2.17\0").unwrap();
    assert_eq!(is_counted(&scratch, "", line, "other_libc").stdout, "");
    fs::write(scratch.path().join("libc.so.6"), "GLIBC_2.17\0GLIBC_2.99\0").unwrap();
    assert!(scratch.record_line("", line).stdout.contains("libpoolscope"));
}

/// A budget of 2 MiB has places for 51 traces.
#[test]
fn trivial_children_are_folded_and_never_crowd_out_a_later_process() {
    let scratch = workshop();
    let count: u64 =
        std::env::var("POOLSCOPE_TEST_CHILDREN").map_or(300, |text| text.parse().unwrap());
    let line = format!(
        "./hog 20; i=0; while [ $i -lt {count} ]; do ./hog 1; i=$((i + 1)); done; ./hog 30; :"
    );
    scratch.record_line("--max-size 2MiB", &line);
    let traces = scratch.traces();
    assert!(traces.len() < 40 && scratch.unseen().is_empty(), "{} traces", traces.len());
    let allocations = |trace| number(&pool(trace, "heap")["allocations"]);
    let is_shell = |trace: &&serde_json::Value| trace["command"][0] == "sh";
    assert_eq!(
        traces.iter().filter(|own| !is_shell(own)).map(allocations).sum::<u64>(),
        (count + 50) * 16
    );
    for size in ["20", "30"] {
        assert!(traces.iter().any(|trace| trace["command"][1] == size));
    }
    assert_eq!(scratch.ruling(GATE), "failed");
    assert_eq!(scratch.ruling("run --max-peak 31MiB --max-leaked 1MiB --max-failures 0"), "passed");
    assert_eq!(
        ["1MiB", "64MiB"]
            .map(|limit| scratch.ruling(&format!("run --process others --max-rss {limit}"))),
        ["failed", "passed"]
    );
    assert_eq!(scratch.ruling("run --max-peak 1000KiB --process others"), "failed");
    scratch.poolscope("report run -o page.html").exits(0);
}

#[test]
fn a_crowd_of_larger_children_gives_way_too_and_the_gate_still_sees_them() {
    let scratch = workshop();
    scratch.record_line("--max-size 1MiB", "for i in $(seq 60); do ./hog 12; done; ./hog 100; :");
    assert!(
        scratch.traces().iter().any(|trace| trace["command"][1] == "100")
            && scratch.unseen().is_empty()
    );
    assert_eq!(scratch.ruling("run --max-peak 10MiB --process others"), "failed");
}
