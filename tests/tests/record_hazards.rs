//! Each program of `programs/hazards` does something that has broken other recorders.

use std::process::Command;

use poolscope_tests::recording::{Scratch, number, pool};
use poolscope_tests::{Outcome, compile, compile_with, skipped};

/// Records a program that checks itself, and expects this many of its 7,001-byte blocks.
#[track_caller]
fn survives(name: &str, blocks: u64) -> Scratch {
    let (program, scratch) =
        (compile(&format!("tests/programs/hazards/{name}.c")), Scratch::default());
    Outcome::of(Command::new(&program).current_dir(scratch.path())).exits(0);
    scratch.record("--stacks all", &program, &[]).exits(0);
    assert_eq!(scratch.allocations_of(7001), blocks);
    assert!(
        scratch
            .files()
            .iter()
            .all(|path| path.extension().is_some_and(|extension| extension == "pscope"))
    );
    scratch
}

#[test]
fn allocations_outside_main_are_recorded() {
    survives("early_and_late", 8);
}

#[test]
fn failed_calls_keep_their_results_and_leave_the_block_live() {
    let trace = survives("edge_cases", 1).trace();
    let heap = pool(&trace, "heap");
    assert_eq!(
        [&heap["ooms"], &heap["allocations"], &heap["frees"], &heap["final_allocated_bytes"]],
        [4, 300_001, 300_001, 0]
    );
}

#[test]
fn a_child_starts_from_the_total_that_it_inherits() {
    let traces = survives("fork_inherits", 21 * 3).traces();
    assert_eq!(traces.len(), 22);
    for child in &traces[1..] {
        assert_eq!((&child["parent_pid"], &child["status"]), (&traces[0]["pid"], &"ok".into()));
        let heap = pool(child, "heap");
        assert_eq!(
            number(&heap["opening_allocated_bytes"]) - number(&heap["final_allocated_bytes"]),
            (5 << 20) + 4080
        );
    }
}

#[test]
fn every_process_image_has_its_own_trace() {
    let traces = survives("spawns", 6).traces();
    let pids: Vec<bool> = traces.iter().map(|trace| trace["pid"] == traces[0]["pid"]).collect();
    assert_eq!(pids, [true, false, false, true, true]);
    assert!(traces.iter().all(|trace| trace["status"] == "ok"), "{traces:#?}");
    let exited: Vec<bool> = traces.iter().map(|trace| trace["exit_code"] == 0).collect();
    assert_eq!(exited, [false, true, true, false, true]);
}

#[test]
fn closed_and_reused_descriptors_get_no_trace_bytes() {
    survives("descriptors", 200_000);
}

#[test]
fn signals_are_the_host_s_own() {
    survives("signals", 300_000);
}

#[test]
fn an_exception_from_behind_a_tensor_hook_reaches_its_handler() {
    let source = "tests/programs/hazards/throwing_c10.cpp";
    let library = compile_with(source, "-library", &["-DLIBRARY", "-shared", "-fPIC"]);
    let (program, scratch) =
        (compile_with(source, "", &[library.to_str().unwrap()]), Scratch::default());
    scratch.record("--pools tensors", program, &[]).exits(0);
    assert_eq!(pool(&scratch.trace(), "cpu")["peak_allocated_bytes"], 8000);
}

#[test]
fn stacks_keep_coming_after_more_than_the_table_holds() {
    let scratch = Scratch::default();
    scratch.record("--stacks all", compile("tests/programs/hazards/many_stacks.c"), &[]).exits(0);
    let top = scratch.poolscope("top run --at end --json").exits(0).json();
    assert_eq!(top["sites"][0]["frames"][0]["function"], "keep_late", "{top}");
}

#[test]
fn the_host_gets_no_thread() {
    survives("single_thread", 1);
}

#[test]
fn hooks_take_none_of_libc_s_locks() {
    survives("libc_locks", 200_000);
}

#[test]
fn the_host_s_blocks_land_where_they_do_unrecorded() {
    let program = compile("tests/programs/hazards/heap_layout.c");
    let unrecorded = Outcome::of(&mut Command::new(&program)).exits(0).stdout;
    assert_eq!(unrecorded.lines().count(), 3);
    for options in ["--stacks off", "--stacks sampled", "--stacks all"] {
        let scratch = Scratch::default();
        assert_eq!(scratch.record(options, &program, &[]).exits(0).stdout, unrecorded, "{options}");
        assert_eq!(scratch.traces().len(), 2);
    }
}

#[test]
fn a_host_with_no_memory_left_goes_on_and_its_failures_are_kept() {
    let scratch = survives("no_room", 1);
    let stacks = scratch.rows("run --kind failed --size 7002..7002 --columns stack");
    assert_eq!(stacks.iter().collect::<std::collections::HashSet<_>>().len(), 101);
}

#[test]
fn nothing_is_written_under_a_new_root_and_the_child_is_still_recorded() {
    let scratch = Scratch::default();
    let outcome = scratch.record("", compile("tests/programs/hazards/new_root.c"), &[]);
    if outcome.code == Some(77) {
        return skipped("only root can change its root");
    }
    outcome.exits(0);
    assert_eq!(scratch.path().join("jail").read_dir().unwrap().count(), 0);
    assert_eq!(scratch.allocations_of(7001), 2);
}

#[test]
fn a_hook_takes_under_8_kib_of_the_thread_s_stack() {
    let program = compile("tests/programs/hazards/stack_use.c");
    for (options, most) in [("--stacks all", [8192, 8192]), ("--stacks off", [8192, 1024])] {
        let text = Scratch::default().record(options, &program, &[]).exits(0).stdout;
        let used: Vec<u32> = text.lines().map(|line| line.parse().unwrap()).collect();
        assert!(used[0] < most[0] && used[1] < most[1], "{options}: {used:?}");
    }
}

#[test]
fn unwinding_never_faults() {
    survives("odd_stacks", 3);
}

#[test]
fn a_library_in_an_unloaded_one_s_place_gets_its_own_names() {
    let build = |name: &str| {
        compile_with(
            "tests/programs/hazards/plugin.c",
            &format!("-{name}.so"),
            &["-shared", "-fPIC", &format!("-DNAME={name}")],
        )
    };
    let libraries =
        ["first", "other", "first"].map(|name| build(name).to_str().unwrap().to_owned());
    let scratch = Scratch::default();
    let loader = compile("tests/programs/hazards/plugins.c");
    let addresses = scratch
        .record("--stacks all", loader, &libraries.each_ref().map(String::as_str))
        .exits(0)
        .stdout;
    assert_eq!(
        addresses.lines().collect::<std::collections::HashSet<_>>().len(),
        1,
        "the libraries share one address"
    );

    let top = scratch.poolscope("top run --at end --json").exits(0).json();
    let describe = |site: &serde_json::Value| {
        let names: Vec<_> = (0..3)
            .map(|depth| site["frames"][depth]["function"].as_str().unwrap().to_owned())
            .collect();
        (names.join(" "), number(&site["blocks"]))
    };
    assert_eq!(
        [&top["sites"][0], &top["sites"][1]].map(describe),
        [("first run main".to_owned(), 2), ("other run main".to_owned(), 1)]
    );
}

#[test]
fn a_redeployed_program_and_a_library_at_a_relative_path_keep_their_names() {
    let arguments = ["-shared", "-fPIC", "-DNAME=moved"];
    let plugin = compile_with("tests/programs/hazards/plugin.c", "-moved.so", &arguments);
    let program = compile("tests/programs/hazards/moved_files.c");
    let script = r#"cp "$0" app; cp "$1" plugin.so; exec 3<app; rm app; cp "$0" app
                    exec /proc/self/fd/3 ./plugin.so"#;
    let scratch = Scratch::default();
    let arguments = ["-ec", script, program.to_str().unwrap(), plugin.to_str().unwrap()];
    scratch.record("--stacks all", "sh", &arguments).exits(0);
    let trace = scratch.traces().pop().unwrap();
    let line = format!("top {} --at end --json", trace["path"].as_str().unwrap());
    let frames = &scratch.poolscope(&line).exits(0).json()["sites"][0]["frames"];
    assert_eq!([0, 1, 2].map(|depth| &frames[depth]["function"]), ["moved", "run", "main"]);
}

#[test]
fn a_build_id_far_from_the_first_page_is_found() {
    let far = "-Wl,--build-id,--section-start=.note.gnu.build-id=0x200000";
    let (program, scratch) = (compile_with("holders.c", "-far", &[far]), Scratch::default());
    scratch.record("--stacks all", &program, &["100"]).exits(0);
    let top = scratch.poolscope("top run --json").exits(0);
    assert_eq!(top.json()["sites"][0]["frames"][0]["function"], "spike");
    assert!(!top.stderr.contains("build"), "{}", top.stderr);
}

#[test]
fn sampled_stacks_estimate_each_site_s_bytes() {
    let scratch = Scratch::default();
    scratch.record("", compile("holders.c"), &["0", "250000"]).exits(0);
    let top = scratch.poolscope("top run --at end --json").exits(0).json();
    assert_eq!(top["estimated"], true);
    // About 760 and 78 stacks are drawn, with standard errors of 3.6% and 5.3%. Six are allowed.
    for (site, name, bytes, error) in
        [(0, "keep_small", 250_000.0 * 200.0, 0.22), (1, "keep_large", 100.0 * 100_000.0, 0.32)]
    {
        assert_eq!(top["sites"][site]["frames"][0]["function"], name);
        assert!((number(&top["sites"][site]["bytes"]) as f64 / bytes - 1.0).abs() < error, "{top}");
    }
}

#[test]
fn a_program_under_valgrind_is_unharmed() {
    let Some(valgrind) = poolscope_tests::recording::installed("valgrind") else { return };
    let program = compile("tests/programs/hazards/fork_inherits.c");
    Scratch::default()
        .record("", valgrind, &["-q", "--fair-sched=yes", program.to_str().unwrap()])
        .exits(0);
}

#[test]
fn a_sanitized_program_is_unharmed_and_its_trace_says_what_it_lacks() {
    for name in ["address", "thread", "leak"] {
        let program = compile_with("holders.c", name, &[&format!("-fsanitize={name}")]);
        let run = |command: &mut Command| {
            Outcome::of(command.arg("100").env("LSAN_OPTIONS", "detect_leaks=0"))
        };
        if run(&mut Command::new(&program)).code != Some(0) {
            skipped(&format!("-fsanitize={name} does not work here"));
            continue;
        }
        let scratch = Scratch::default();
        run(scratch.recorder("").arg(&program)).exits(0);
        scratch.poolscope("summary run").exits(0).remarks("whose heap cannot be recorded");
    }
}
