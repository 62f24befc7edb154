//! `poolscope summary`, of one trace and of many.

use poolscope_schema::note::{Ending, Gap, Process, Sample};
use poolscope_schema::{Body, Kind};
use poolscope_tests::viewed::*;
use serde_json::json;

#[test]
fn counts_peaks_phases_and_sizes_are_reported() {
    let directory = directory();
    let report = run(&directory, "summary t.pscope --json --lifetimes").exits(0).json();
    let (trace, gpu) = (&report["traces"][0], &report["traces"][0]["pools"][1]);
    assert_eq!(
        [&trace["status"], &trace["events"], &trace["lost_events"]],
        [&json!("ok"), &json!(7), &json!(0)]
    );
    assert_eq!(trace["labels"], json!({"model": "=small"}));
    let keys = [
        "allocations",
        "frees",
        "ooms",
        "peak_allocated_bytes",
        "final_allocated_bytes",
        "peak_seq",
    ];
    assert_eq!(keys.map(|key| gpu[key].as_u64().unwrap()), [4, 2, 0, 7 * MIB, 3 * MIB, 5]);
    let phases = gpu["phases"].as_array().unwrap().iter();
    let peaks: Vec<_> =
        phases.map(|phase| json!([phase["path"], phase["peak_allocated_bytes"]])).collect();
    assert_eq!(peaks, [json!(["forward", 7 * MIB]), json!(["backward", 3 * MIB])]);
    let largest =
        json!({"from_bytes": 4 * MIB, "below_bytes": 8 * MIB, "count": 2, "total_bytes": 8 * MIB});
    assert_eq!(gpu["request_sizes"][2], largest);
    assert_eq!(
        [&gpu["lifetimes"]["by_time"][0]["count"], &gpu["lifetimes"]["never_freed"]],
        [2, 2]
    );

    let text = run(&directory, "summary t.pscope").exits(0).stdout;
    assert_holds(
        &text,
        &[
            r"train.py --name 'it'\''s big'",
            "7.00 MiB allocated at event 5",
            "phase forward, step 1",
        ],
    );
}

#[test]
fn filters_select_events_and_leave_their_totals_alone() {
    let directory = directory();
    for (filters, events, peak_mib) in [
        ("--step 0", 3, 5),
        ("--phase backward", 2, 3),
        ("--phase step/forward --step 1", 2, 7),
        ("--seq 3..4", 2, 3),
        ("--time 1ms..2ms", 2, 5),
        ("--kind free --thread 7", 2, 3),
        ("--size ..2M", 2, 3),
    ] {
        let report = run(&directory, &format!("summary t.pscope --json --pool gpu:0 {filters}"))
            .exits(0)
            .json();
        let trace = &report["traces"][0];
        assert_eq!(
            [&trace["events"], &trace["pools"][0]["peak_allocated_bytes"]],
            [events, peak_mib * MIB],
            "{filters}"
        );
    }
}

#[test]
fn the_ending_gives_status_error_and_phase() {
    let directory = tempfile::tempdir().unwrap();
    let error =
        |name: &str| Some(Body::Error { type_name: name.into(), message: "no".into(), span: None });
    let signal = |signal, out_of_memory| Some(Ending::Signalled { signal, out_of_memory });
    let failure = Some(Ending::Exited { code: 1 });
    for (ending, error, refused, expected) in [
        (SUCCESS, None, true, json!(["ok", null, null])),
        (None, None, false, json!(["unknown", null, null])),
        (None, None, true, json!(["oom", "OutOfMemory", "backward"])),
        (failure, None, false, json!(["failed", null, "backward"])),
        (failure, error("ValueError"), true, json!(["failed", "ValueError", "backward"])),
        (
            failure,
            error("torch.OutOfMemoryError"),
            false,
            json!(["oom", "torch.OutOfMemoryError", "backward"]),
        ),
        (signal(9, false), None, false, json!(["killed", "SIGKILL", "backward"])),
        (signal(9, true), None, false, json!(["oom", "OOMKilled", "backward"])),
        (signal(11, false), None, false, json!(["failed", "SIGSEGV", "backward"])),
    ] {
        let mut script = training(None, 1);
        if refused {
            script.event(1, Kind::Failed, 99 * MIB);
        }
        if let Some(error) = error {
            script.note(error);
        }
        script.save(ending, directory.path().join("t.pscope"));
        let outcome = run(&directory, "summary t.pscope --json").exits(0);
        let trace = &outcome.json()["traces"][0];
        assert_eq!(json!([trace["status"], trace["error_type"], trace["failed_phase"]]), expected);
        assert_eq!(
            outcome.stderr.contains("was killed"),
            matches!(ending, Some(Ending::Signalled { signal: 9, .. }))
        );
    }
}

#[test]
fn a_gap_is_counted_and_said() {
    let directory = tempfile::tempdir().unwrap();
    let mut script = training(None, 1);
    script.note(Body::Gap(Gap { events: Some(30), cause: "the ring was full".into() })).seq += 30;
    script.event(1, Kind::Allocate, 1);
    script.save(SUCCESS, directory.path().join("t.pscope"));
    let outcome = run(&directory, "summary t.pscope --json")
        .exits(0)
        .remarks("30 events lost (the ring was full)");
    assert_eq!(outcome.json()["traces"][0]["lost_events"], 30);
    assert_holds(&run(&directory, "summary t.pscope").stdout, &["Missing   30 events (1 gap)"]);
    run(&directory, "plot t.pscope -o t.svg").exits(0).remarks("gap");
    assert_holds(&read(&directory, "t.svg"), &["gap: 30 events lost"]);
}

#[test]
fn rss_far_beyond_the_pools_is_warned_of() {
    let directory = tempfile::tempdir().unwrap();
    // PyTorch's libraries are resident without being allocated.
    for (has_pytorch, rss_mib, warned) in
        [(false, 150, false), (false, 900, true), (true, 900, false), (true, 2000, true)]
    {
        let mut script = Script::new(&["heap"], Process::default());
        if has_pytorch {
            script.fact(poolscope_schema::Fact::ImportedPytorch);
        }
        for rss_mib in [10, rss_mib] {
            script.note(Body::Sample(Box::new(Sample {
                rss_bytes: Some(rss_mib * MIB),
                ..Sample::default()
            })));
            script.event(0, Kind::Allocate, MIB);
        }
        script.save(SUCCESS, directory.path().join("t.pscope"));
        let stderr = run(&directory, "summary t.pscope").exits(0).stderr;
        assert_eq!(stderr.contains("RSS grew by"), warned, "{stderr}");
        assert_eq!(stderr.contains("890 MiB"), warned && rss_mib == 900, "{stderr}");
        assert_eq!(stderr.is_empty(), !warned);
    }
}

/// Four ranks, of which rank 2 holds the most and rank 1 failed.
fn job() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    for rank in 0..4 {
        let ending = Some(Ending::Exited { code: i32::from(rank == 1) });
        let path = directory.path().join(format!("job/r{rank}.pscope"));
        training(Some(rank), if rank == 2 { 3 } else { 1 }).save(ending, path);
    }
    directory
}

#[test]
fn many_inputs_make_the_table_of_runs() {
    let directory = job();
    let csv = run(&directory, "summary job missing --format csv")
        .exits(3)
        .remarks("Rank 2 stands out")
        .stdout;
    let rows: Vec<&str> = csv.lines().collect();
    assert_eq!(rows.len(), 6);
    let header = "path,model,rank,status,error_type,failed_phase,failed_step,pool,peak_allocated_bytes,\
                  peak_active_bytes,peak_reserved_bytes,note,command,peak_rss_bytes,start_unix_us";
    assert_eq!(rows[0], header);
    let command = r"python train.py --name 'it'\''s big'";
    assert_eq!(
        rows[2],
        format!(
            "job/r1.pscope,'=small,1,failed,,backward,1,gpu:0,7340032,7340032,67108864,,{command},,"
        )
    );
    assert_holds(rows[3], &["15728640", "outlier"]);
    assert_holds(rows[5], &["missing,,,unreadable", "No such file"]);

    run(&directory, "summary job -o runs.md").exits(0);
    assert_holds(
        &read(&directory, "runs.md"),
        &["| job/r2.pscope | =small | 2 | ok |", "8.00 MiB above the median of 4"],
    );
    let report = run(&directory, "summary job missing --json").exits(3).json();
    assert_eq!(report["outliers"][0]["rank"], 2);
    assert_eq!(report["traces"][4]["events"], json!(null));
    run(&directory, "summary missing absent").exits(2).remarks("absent").remarks("missing");
}

#[test]
fn the_failed_trace_is_chosen_then_the_highest_unless_one_is_named() {
    let directory = job();
    let sizes = |options: &str| {
        run(&directory, &format!("table job --seq 2 --columns size{options}")).exits(0)
    };
    sizes("").remarks("using job/r1.pscope, the one that failed");
    for process in ["rank:2", "2", "102", "r2.pscope"] {
        assert_eq!(sizes(&format!(" --process {process}")).stdout, "Req_Size\n12582912\n");
    }
    run(&directory, "table job --process rank:9").exits(2).remarks("has no process `rank:9`");
    std::fs::remove_file(directory.path().join("job/r1.pscope")).unwrap();
    sizes("").remarks("using job/r2.pscope, the one with the highest peak");
}

#[test]
fn ranks_are_overlaid_with_their_outlier() {
    let directory = job();
    run(&directory, "plot job --ranks -o ranks.svg").exits(0);
    assert_holds(
        &read(&directory, "ranks.svg"),
        &["4 ranks", "rank 2 (peak 15.0 MiB, outlier)", "rank 1 (peak 7.00 MiB, failed at ×)"],
    );
}

#[test]
fn one_ranking_picks_among_pools_traces_and_a_ranks_processes() {
    let directory = tempfile::tempdir().unwrap();
    let save = |name: &str, rank, pools: &[(&str, u64)]| {
        let names: Vec<&str> = pools.iter().map(|pool| pool.0).collect();
        let mut script = Script::new(&names, Process { rank, ..Process::default() });
        for (id, &(_, mib)) in (0..).zip(pools).filter(|(_, pool)| pool.1 > 0) {
            script.event(id, Kind::Allocate, mib * MIB);
        }
        script.save(SUCCESS, directory.path().join(format!("run/{name}.pscope")));
    };
    let picks = |name: &str, pool: &str| {
        let found = run(&directory, "blocks run --json").exits(0);
        assert_eq!(found.remarks(&format!("using run/{name}.pscope")).json()["pool"], pool);
    };
    save("idle", None, &[("gpu:0", 0)]);
    save("launcher", None, &[("heap", 900)]);
    picks("launcher", "heap");
    save("loader", Some(0), &[("cpu", 500)]);
    picks("loader", "cpu");
    save("both", None, &[("heap", 600), ("cpu", 1), ("gpu:0", 0)]);
    picks("both", "heap");
    for rank in 0..3 {
        save(
            &format!("worker{rank}"),
            Some(rank),
            &[("cpu", 700), ("gpu:0", 100 + u64::from(rank))],
        );
    }
    picks("worker2", "gpu:0");
    // Rank 0 is its GPU, not its loader.
    assert_eq!(run(&directory, "summary run --json").exits(0).json()["outliers"], json!([]));
}

#[test]
fn times_run_from_the_traces_start() {
    let directory = directory();
    let report = run(&directory, "summary t.pscope --step 1 --json").exits(0).json();
    let keys = ["first_event_us", "last_event_us", "duration_us"];
    assert_eq!(keys.map(|key| report["traces"][0][key].as_u64().unwrap()), [4000, 6000, 7000]);
    let text = run(&directory, "summary t.pscope --step 1").exits(0).stdout;
    assert_holds(&text, &["Duration  7.00 ms", "3 from 4.00 ms to 6.00 ms, 2 steps"]);
}
