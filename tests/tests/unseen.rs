//! What passes malloc's hooks by is recorded after all, or is said, and no conclusion rests on it.
#![cfg(target_arch = "x86_64")]

use std::process::Command;

use poolscope_tests::launching::{build, install, library, workshop};
use poolscope_tests::recording::{Scratch, number, pool, signal, wait_until};
use poolscope_tests::{Outcome, binary, skipped};

fn final_bytes(scratch: &Scratch) -> u64 {
    number(&pool(&scratch.trace(), "heap")["final_allocated_bytes"])
}

fn verdict(scratch: &Scratch, arguments: &str) -> String {
    scratch.poolscope(&format!("trend run --json {arguments}")).exits(0).json()["verdict"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn a_library_opened_with_deepbind_is_recorded() {
    let plugin = build("deepbind", ".so", &["-DPLUGIN", "-shared", "-fPIC"]);
    let scratch = Scratch::default();
    scratch.record("", build("deepbind", "", &["-rdynamic"]), &[plugin.to_str().unwrap()]).exits(0);
    assert_eq!((scratch.allocations_of(7001), scratch.unseen()), (1, vec![]));
    assert_eq!(scratch.ruling("run --max-peak 64KiB --max-leaked 16KiB"), "passed");
    assert_eq!(verdict(&scratch, "--by events"), "STABLE_PLATEAU");
}

#[test]
fn an_allocator_s_own_names_and_its_bulk_frees_are_recorded() {
    let program = build("own_functions", "", &[]);
    for file in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let (scratch, Some(path)) = (Scratch::default(), library(file)) else { continue };
        let count =
            Outcome::of(scratch.recorder("").arg(&program).arg(file).env("LD_PRELOAD", path))
                .exits(0)
                .stdout;
        let mut live = std::collections::HashMap::new();
        let mut made = 0;
        for row in scratch.rows("run --columns kind,address,size") {
            let size: u64 = row[2].parse().unwrap();
            if row[0] == "Free" {
                live.remove(&row[1]);
            } else if (7001..=7099).contains(&size) {
                made += 1;
                live.insert(row[1].clone(), size);
            }
        }
        assert_eq!((made.to_string(), live.into_values().collect()), (count, vec![7099]), "{file}");
        assert_eq!(scratch.unseen(), [0; 0], "{file}");
    }
}

#[test]
fn a_program_s_own_malloc_leaves_the_gate_unknown_unless_it_passes_calls_on() {
    let scratch = Scratch::default();
    scratch.record("", build("own_malloc", "", &[]), &[]).exits(0).remarks("has its own malloc");
    assert_eq!(scratch.unseen_causes(), ["own_malloc"]);
    for gate in
        ["--max-peak 10MiB", "--max-leaked 0", "--max-failures 0", "--max-peak 10MiB --pool heap"]
    {
        assert_eq!(scratch.ruling(&format!("run {gate}")), "unknown", "{gate}");
    }
    let scratch = Scratch::default();
    scratch.record("", build("own_malloc", "-forwards", &["-DFORWARDS"]), &[]).exits(0);
    assert_eq!(
        (scratch.ruling("run --max-peak 10MiB"), scratch.unseen()),
        ("failed".to_owned(), vec![])
    );
}

#[test]
fn unmatched_frees_are_counted_and_cancel_no_growth() {
    let scratch = Scratch::default();
    scratch.record("", build("mismatched", "", &[]), &["frees"]).exits(0);
    scratch.poolscope("summary run").exits(0).remarks("300 frees (14.3 MiB) matched no allocation");
    assert_eq!(final_bytes(&scratch) >> 16, 20 << 4);
    let rulings =
        ["19MiB", "21MiB", "64MiB"].map(|limit| scratch.ruling(&format!("run --max-peak {limit}")));
    assert_eq!(rulings, ["failed", "unknown", "passed"]);
    scratch.poolscope("convert run -o copy.pscope").exits(0);
    scratch.poolscope("top copy.pscope").exits(0).remarks("300 frees");
}

#[test]
fn missing_frees_are_no_leak() {
    let scratch = Scratch::default();
    scratch.record("", build("mismatched", "", &[]), &["allocations"]).exits(0);
    assert_eq!(
        (&scratch.unseen()[0]["cause"], &scratch.unseen()[0]["count"]),
        (&"missing_frees".into(), &5999.into())
    );
    assert_eq!(verdict(&scratch, "--by events"), "INSUFFICIENT_EVIDENCE");
    assert_eq!(scratch.ruling("run --max-leaked 30MiB"), "unknown");
}

#[test]
fn trend_gives_no_all_clear_beside_an_unrecorded_child() {
    let scratch = workshop();
    scratch.record_line("", &format!("{}; ./hog-static 20", build("steady", "", &[]).display()));
    assert_eq!(verdict(&scratch, "--process steady --by events"), "STABLE_PLATEAU");
    assert_eq!(verdict(&scratch, "--by events"), "INSUFFICIENT_EVIDENCE");
    scratch.poolscope("report run -o page.html").exits(0).remarks("hog-static ran unrecorded");
}

#[test]
fn a_killed_process_and_a_cut_trace_have_not_leaked() {
    let (scratch, program) = (Scratch::default(), build("steady", "", &[]));
    scratch.record("", &program, &[]).exits(0);
    assert_eq!(scratch.ruling("run --max-leaked 0"), "passed");
    let whole = std::fs::read(&scratch.files()[0]).unwrap();
    std::fs::write(scratch.path().join("cut.pscope"), &whole[..whole.len() * 2 / 3]).unwrap();
    assert_eq!(scratch.ruling("cut.pscope --max-leaked 1MiB"), "unknown");
    assert_eq!(scratch.ruling("cut.pscope --max-peak 1MiB"), "failed");

    let scratch = Scratch::default();
    scratch.record("", &program, &["die"]);
    for limit in ["1MiB", "1GiB"] {
        assert_eq!(scratch.ruling(&format!("run --max-leaked {limit}")), "unknown");
    }
    assert_eq!(scratch.ruling("run --max-leaked 1MiB --seq 0..100"), "failed");
}

/// A copy of a live run is what is left when a container is killed. The process is killed afterwards,
/// so that the copy's reader does not find it running.
#[test]
fn a_process_that_dies_with_its_sealer_does_not_pass_max_failures() {
    let scratch = workshop();
    let mut recorder = scratch.recorder("").args(["./hog", "20", "600000"]).spawn().unwrap();
    let is_full = || {
        scratch
            .poolscope("summary run --json --size 65536..65536")
            .stdout
            .contains("\"allocations\": 320")
    };
    wait_until(is_full);
    Outcome::of(Command::new("cp").args(["-r", "run", "left"]).current_dir(scratch.path()))
        .exits(0);
    signal(number(&scratch.trace()["pid"]) as i32, libc::SIGKILL);
    recorder.wait().unwrap();
    assert_eq!(scratch.ruling("left --max-failures 0"), "unknown");
    assert_eq!(scratch.ruling("left --max-peak 21MiB"), "passed");
    scratch.poolscope("summary left").exits(0).remarks("died together with the sealer");
}

#[test]
fn a_mapping_that_the_kernel_refuses_is_a_failed_allocation() {
    let scratch = Scratch::default();
    scratch.record("", build("toucher", "", &[]), &["900", "refused"]).exits(1);
    assert_eq!(scratch.trace()["status"], "oom");
    assert_eq!(scratch.ruling("run --max-failures 0"), "failed");
    let why = scratch.poolscope("why run").exits(0).stdout;
    assert!(why.contains("was refused a mapping") && why.contains("900 MiB"), "{why}");
}

#[test]
fn a_process_whose_first_thread_has_ended_still_gets_its_censuses() {
    let scratch = Scratch::default();
    scratch.record("", build("toucher", "", &[]), &["60", "alone"]).exits(0);
    let top = scratch.poolscope("top run --pool process --json").exits(0).json();
    assert!(top["sites"][0]["name"].as_str().unwrap().starts_with("fill_table"), "{top}");
    assert_eq!((number(&top["sites"][0]["bytes"]), scratch.unseen()), (60 << 20, vec![]));
}

#[test]
fn a_brief_worker_that_no_hook_saw_passes_no_gate() {
    let scratch = workshop();
    install(&scratch, &build("toucher", "-static", &["-static"]));
    for line in ["./toucher-static 60; true", "./launcher-static system ./toucher-static 60; true"]
    {
        scratch.record_line("", line);
        assert_ne!(scratch.ruling("run --max-rss 40MiB"), "passed", "{line}");
    }
}

/// In the inner namespace the worker has the id that the bystander has in the outer one. Both
/// namespaces are the test's own.
#[test]
fn an_id_from_another_pid_namespace_never_leads_to_a_stranger() {
    let unshare = "unshare --map-root-user --pid --fork --kill-child --mount-proc";
    let scratch = workshop();
    let isolated = |line: &str| {
        let mut shell = Command::new("sh");
        Outcome::of(
            shell.args(["-c", &format!("{unshare} sh -c '{line}'")]).current_dir(scratch.path()),
        )
    };
    if !isolated(&format!("{unshare} echo nested")).stdout.contains("nested") {
        return skipped("namespaces cannot be made here");
    }
    let inner = "unshare --pid --fork sh -c \"./hog-static 10 800; true\"";
    let poolscope = binary("poolscope");
    isolated(&format!("sleep 60 & {} record -o run -- {inner}; sleep 1", poolscope.display()))
        .exits(0);
    let summary = scratch.poolscope("summary run --json").exits(0).stdout;
    assert!(summary.contains("hog-static") && !summary.contains("sleep\""), "{summary}");
}
