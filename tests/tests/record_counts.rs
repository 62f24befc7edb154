//! Recorded counts and totals equal those of an independent count.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use poolscope_tests::recording::{Scratch, installed, number, pool, words};
use poolscope_tests::{Outcome, binary, compile, compile_with, skipped};

/// Records `program` with `counter.c` in front of the recorder, and compares the two.
fn compare_with_counter(program: &Path, arguments: &[&str], is_serial: bool) -> Scratch {
    let (scratch, counter) =
        (Scratch::default(), compile_with("counter.c", ".so", &["-shared", "-fPIC"]));
    let script = format!("LD_PRELOAD={}:$LD_PRELOAD exec \"$0\" \"$@\"", counter.display());
    let mut recorder = scratch.recorder("");
    recorder.args(["sh", "-c", &script]).arg(program).args(arguments);
    recorder
        .envs([("COUNTER_FILE", "counts"), ("PYTHONMALLOC", "malloc")])
        .envs(is_serial.then_some(("COUNTER_SERIAL", "1")));
    let recorded = Outcome::of(&mut recorder).exits(0);
    assert_eq!(recorded.stdout, Outcome::of(Command::new(program).args(arguments)).stdout);

    let trace = scratch.traces().pop().unwrap();
    let (heap, counted) = (pool(&trace, "heap"), words(&scratch.path().join("counts")));
    let keys = [
        "allocations",
        "frees",
        "requested_bytes",
        "final_allocated_bytes",
        "peak_allocated_bytes",
    ];
    let compared = if is_serial { 5 } else { 4 };
    assert!(counted[0] > 10_000);
    assert_eq!(keys.map(|key| number(&heap[key]))[..compared], counted[..compared]);
    assert_eq!((&trace["status"], number(&trace["lost_events"])), (&"ok".into(), 0));
    check_table(&scratch, trace["path"].as_str().unwrap(), counted[0] + counted[1]);
    scratch
}

/// Follows the table's rows as a plain allocator would: ids rise, no address is live
/// twice, each free returns its block, and each total is the sum of the live blocks.
fn check_table(scratch: &Scratch, trace: &str, events: u64) {
    let rows = scratch.rows(&format!("{trace} --columns seq,kind,address,block,allocated"));
    assert_eq!(rows.len() as u64, events);
    // The events of mappings have ids too, but no rows unless their pool is named.
    assert!(rows.iter().map(|row| row[0].parse::<u64>().unwrap()).is_sorted_by(|a, b| a < b));
    let (mut live, mut total) = (HashMap::new(), 0);
    for row in &rows {
        let block: u64 = row[3].parse().unwrap();
        if row[1] == "Allocate" {
            assert_eq!(live.insert(&row[2], block), None, "{row:?}");
            total += block;
        } else {
            assert_eq!(live.remove(&row[2]), Some(block), "{row:?}");
            total -= block;
        }
        assert_eq!(row[4].parse(), Ok(total));
    }
}

#[test]
fn threads_that_free_each_other_s_blocks_are_counted_exactly() {
    let program = compile("exchange.c");
    for (threads, is_serial) in [("1", true), ("2", false), ("16", false), ("16", true)] {
        compare_with_counter(&program, &[threads, "160000"], is_serial);
    }
}

#[test]
fn sqlite_is_counted_exactly() {
    let Some(sqlite) = installed("sqlite3") else { return };
    let script = "create table t as with recursive n(i) as (select 1 union all select i + 1 from n where i < 20000) \
                  select i, printf('row %d', i * i % 977) s from n; create index x on t(s); select count(distinct s) from t;";
    compare_with_counter(&sqlite, &[":memory:", script], true);
}

#[test]
fn python_is_counted_exactly() {
    let Some(python) = installed("python3") else { return };
    let script = "import json; print(len(json.loads(json.dumps([{'n': n} for n in range(5000)]))))";
    compare_with_counter(&python, &["-c", script], true);
}

#[test]
fn reserved_equals_glibc_s_own_figure_at_quiet_moments() {
    let program = compile("reserved.c");
    for threads in ["1", "2", "16"] {
        let scratch = Scratch::default();
        let stated = scratch.record("--stacks off", &program, &[threads]).exits(0).stdout;
        let recorded =
            scratch.rows("run --kind allocate --size 12345..12345 --columns reserved").concat();
        assert_eq!(recorded, stated.lines().collect::<Vec<_>>(), "on {threads} threads");
    }
}

#[test]
fn a_wrapped_rust_program_gives_one_trace_with_each_allocation_once() {
    let program = binary("word-index");
    let in_index = |scratch: &Scratch| {
        assert_eq!(scratch.trace()["pools"].as_array().unwrap().len(), 1);
        // Each word is copied once, and no other request is this small.
        number(
            &scratch.poolscope("summary run --json --phase index --size 2..2").json()["traces"][0]
                ["pools"][0]["allocations"],
        )
    };
    let (preloaded, by_call, by_variable, both) = <(Scratch, Scratch, Scratch, Scratch)>::default();
    preloaded.record("", &program, &["2000"]).exits(0);
    both.record("", &program, &["2000", "elsewhere"]).exits(0);
    Outcome::of(Command::new(&program).args(["2000", "run"]).current_dir(by_call.path())).exits(0);
    Outcome::of(
        Command::new(&program)
            .arg("2000")
            .env("POOLSCOPE_DIR", "run")
            .current_dir(by_variable.path()),
    )
    .exits(0);

    let expected = in_index(&by_variable);
    assert!(expected >= 2000);
    assert_eq!([&preloaded, &by_call, &both].map(in_index), [expected; 3]);
    assert!(!both.path().join("elsewhere").exists());
    check_table(&by_variable, "run", number(&by_variable.trace()["events"]));
    // A recording that starts late cannot know what was live before it, and says so.
    assert!(
        pool(&by_variable.trace(), "heap")["caveat"].is_null()
            && pool(&by_call.trace(), "heap")["caveat"].is_string()
    );
}

#[test]
fn a_pool_is_the_same_under_record_and_on_its_own() {
    let (preloaded, alone) = <(Scratch, Scratch)>::default();
    preloaded.record("", binary("training"), &["4", "700"]).exits(1);
    Outcome::of(
        Command::new(binary("training"))
            .args(["4", "700"])
            .env("POOLSCOPE_DIR", "run")
            .current_dir(alone.path()),
    )
    .exits(1);
    let [first, second] = [&preloaded, &alone].map(|scratch| {
        let trace = scratch.trace();
        assert_eq!(
            (&trace["status"], &trace["error_type"], &trace["exit_code"]),
            (&"oom".into(), &"OutOfMemory".into(), &1.into())
        );
        assert_eq!(pool(&trace, "gpu:0")["ooms"], 1);
        scratch.rows("run --pool gpu:0 --columns kind,size,block,allocated,phase,step")
    });
    assert!(first.len() > 100);
    assert_eq!(first, second);
}

#[test]
fn jemalloc_is_recorded_preloaded_or_linked() {
    let library = format!("/usr/lib/{}-linux-gnu/libjemalloc.so.2", std::env::consts::ARCH);
    if !Path::new(&library).exists() {
        return skipped("jemalloc is not installed");
    }
    let linked = compile_with("exchange.c", "-jemalloc", &["-Wl,--no-as-needed", &library]);
    for (program, preload) in [(compile("exchange.c"), library.as_str()), (linked, "")] {
        let scratch = Scratch::default();
        Outcome::of(
            scratch.recorder("").arg(program).args(["4", "40000"]).env("LD_PRELOAD", preload),
        )
        .exits(0);
        let trace = scratch.trace();
        let heap = pool(&trace, "heap");
        assert!(heap["allocator"] == "libjemalloc.so.2" && heap["peak_reserved_bytes"].is_null());
        assert!(number(&heap["allocations"]) > 30_000);
        check_table(&scratch, "run", number(&trace["events"]));
    }
}

#[test]
fn the_c_api_works_from_c_and_cxx_and_does_nothing_unrecorded() {
    let mut programs = vec![compile_with("api.c", "", &["-std=c99"])];
    programs.extend(installed("c++").map(|_| compile_with("api_cxx.cpp", "", &["-std=c++11"])));
    for program in programs {
        assert_eq!(Outcome::of(&mut Command::new(&program)).exits(1).stdout, "0\n");
        let scratch = Scratch::default();
        assert_eq!(scratch.record("", &program, &[]).exits(1).stdout, "1\n");
        let rows = |pool: &str| {
            scratch
                .rows(&format!("run --pool {pool} --columns kind,size,allocated,reserved,step"))
                .concat()
                .join(" ")
        };
        assert_eq!(
            rows("arena"),
            "Allocate 1000 1000 4096 7 Allocate 24 1024 4096 7 Free 1000 24 4096 7"
        );
        assert_eq!(rows("gpu:1"), "Allocate 500 9512 20000 7");
        let trace = scratch.trace();
        let found = [&trace["error_type"], &trace["failed_phase"], &trace["labels"]["model"]];
        assert_eq!(found, ["NoRoom", "load", "tiny"]);
        assert_eq!([&trace["marks"], &pool(&trace, "gpu:1")["ooms"]], [1, 1]);
    }
}
