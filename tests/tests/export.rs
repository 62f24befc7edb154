//! `poolscope export`. Each format is read back by its real consumer, which
//! `tests/setup/consumers` installs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use poolscope_tests::job::{Job, MIB};
use poolscope_tests::known::{Known, known, own_snapshot};
use poolscope_tests::{Outcome, binary, poolscope, repository, skipped};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

fn tools() -> PathBuf {
    binary("poolscope").ancestors().nth(2).unwrap().join("tools")
}

/// Python with `package`, if that is installed.
fn python_with(package: &str) -> Option<Command> {
    let python = tools().join("consumers/bin/python");
    let probe = format!("import importlib.util as u; assert u.find_spec('{package}')");
    if !Command::new(&python).args(["-c", &probe]).output().is_ok_and(|o| o.status.success()) {
        skipped(&format!("{package} is not installed: run tests/setup/consumers"));
        return None;
    }
    let mut command = Command::new(python);
    command.arg("-B");
    Some(command)
}

fn read_with(package: &str, path: &Path) -> Option<Value> {
    let script = repository().join(format!("tests/consumers/read_{package}.py"));
    Some(Outcome::of(python_with(package)?.arg(script).arg(path)).exits(0).json())
}

fn run(dir: impl AsRef<Path>, arguments: &str) -> Outcome {
    poolscope(dir, arguments.split(' '))
}

/// Three ranks on two hosts. The last leaks, and fails.
fn fleet() -> TempDir {
    let dir = tempdir().unwrap();
    for (rank, host) in [(0, "node-a"), (1, "node-a"), (2, "rack 1/b")] {
        let (leak_bytes, fails) = if rank == 2 { (MIB, true) } else { (0, false) };
        let job = Job { rank: Some(rank), host, leak_bytes, fails, ..Job::default() };
        job.write(dir.path().join(format!("run/rank{rank}.pscope")));
    }
    dir
}

fn assert_fleet(dir: &TempDir, runs: &Value, top_sites: &Value) {
    let ours = run(dir, "summary run --json").exits(0).json();
    assert_eq!(runs.as_array().unwrap().len(), 3);
    for (row, trace) in runs.as_array().unwrap().iter().zip(ours["traces"].as_array().unwrap()) {
        for key in ["host", "rank", "status", "error_type", "failed_phase", "lost_events"] {
            assert_eq!(row[key], trace[key], "{key}");
        }
        for key in ["peak_allocated_bytes", "peak_active_bytes", "peak_reserved_bytes"] {
            assert_eq!(row[key], trace["pools"][0][key], "{key}");
        }
        assert_eq!([&row["run"], &row["labels"]], ["007", r#"{"model":"small"}"#]);
        assert_eq!(row["command"], "python train.py --name 'a b'");
    }
    assert_eq!(runs[2]["failed_phase"], "backward");
    assert_eq!(runs[2]["times_median"], 1.59);
    let sites: Vec<_> =
        top_sites.as_array().unwrap().iter().map(|s| json!([s["site"], s["bytes"]])).collect();
    let expected =
        [("build", 10, 300), ("forward", 20, 150), ("remember", 40, 100), ("backward", 30, 60)];
    assert_eq!(
        sites,
        expected.map(|(name, line, mib)| json!([format!("{name} (train.py:{line})"), mib * MIB]))
    );
}

fn assert_totals(totals: &Value, pool: &Value) {
    let peaks = ["peak_allocated_bytes", "peak_active_bytes", "peak_reserved_bytes"];
    for key in ["allocations", "frees", "ooms", "final_allocated_bytes"].iter().chain(&peaks) {
        assert_eq!(totals[key], pool[key], "{key}");
    }
}

#[test]
fn duckdb_reads_our_totals_however_often_each_node_exports() {
    let dir = fleet();
    for input in ["run/rank0.pscope", "run/rank1.pscope run/rank2.pscope", "run"] {
        run(&dir, &format!("export {input} --format parquet -o out")).exits(0);
    }
    assert!(dir.path().join("out/events/run=007/host=rack%201%2Fb/rank=2").is_dir());
    let Some(found) = read_with("duckdb", &dir.path().join("out")) else { return };
    assert_fleet(&dir, &found["runs"], &found["top_sites"]);
    let ours = run(&dir, "summary run --json").json();
    for rank in 0..3 {
        let (totals, trace) = (&found["totals"][rank], &ours["traces"][rank]);
        assert_totals(totals, &trace["pools"][0]);
        assert_eq!(totals["events"], trace["events"]);
        assert_eq!([&totals["peak_phase"], &totals["last_step"]], [&json!("backward"), &json!(99)]);
    }
    assert_eq!(found["samples"], json!([{"samples": 300, "peak_rss": 900 * MIB + 99}]));
}

#[test]
fn spark_gives_the_table_of_runs_and_the_top_sites() {
    let Some(mut python) = python_with("pyspark") else { return };
    if Command::new("java").arg("-version").output().is_err() {
        return skipped("Spark needs Java");
    }
    let dir = fleet();
    run(&dir, "export run --format parquet -o out").exits(0);
    let local = "--master local[1] --conf spark.ui.enabled=false --conf spark.sql.shuffle.partitions=1 \
                 --conf spark.driver.host=127.0.0.1 --driver-java-options -XX:TieredStopAtLevel=1 pyspark-shell";
    python.env("PYSPARK_SUBMIT_ARGS", local).env("SPARK_LOCAL_IP", "127.0.0.1").current_dir(&dir);
    let snappy = tools().join("snappy/org/xerial/snappy/native/Linux").join(std::env::consts::ARCH);
    python.env("JAVA_TOOL_OPTIONS", format!("-Dorg.xerial.snappy.lib.path={}", snappy.display()));
    python
        .arg(repository().join("samples/fleet/spark_job.py"))
        .args(["out", "--output", "results"]);
    Outcome::of(&mut python).exits(0);
    let result = |name: &str| -> Value {
        let files =
            dir.path().join("results").join(name).read_dir().unwrap().map(|e| e.unwrap().path());
        let parts = files.filter(|path| path.extension().is_some_and(|e| e == "json"));
        let text: String = parts.map(|path| fs::read_to_string(path).unwrap()).collect();
        text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
    };
    assert_fleet(&dir, &result("runs"), &result("top_sites"));
}

#[test]
fn duckdb_agrees_with_summary_and_top_on_a_real_snapshot() {
    let dir = tempdir().unwrap();
    fs::copy(own_snapshot("train"), dir.path().join("s.pickle")).unwrap();
    run(&dir, "export s.pickle --format parquet -o out").exits(0);
    let Some(found) = read_with("duckdb", &dir.path().join("out")) else { return };
    assert_totals(
        &found["totals"][0],
        &run(&dir, "summary s.pickle --json").json()["traces"][0]["pools"][0],
    );
    assert_eq!([&found["runs"][0]["host"], &found["runs"][0]["rank"]], [&Value::Null; 2]);
    let (ours, theirs) =
        (&run(&dir, "top s.pickle --json").json()["sites"][0], &found["top_sites"][0]);
    assert_eq!([&ours["name"], &ours["bytes"]], [&theirs["site"], &theirs["bytes"]]);
}

#[test]
fn pprof_reads_live_blocks_and_all_allocations() {
    if !tools().join("pprof").exists() {
        return skipped("pprof is not installed: run tests/setup/consumers");
    }
    let dir = fleet();
    // Each line of pprof's table, as its first and last columns.
    let top = |export: &str, options: &str| -> Vec<String> {
        run(&dir, &format!("export run --format pprof -o p.pb.gz {export}")).exits(0);
        let mut pprof = Command::new(tools().join("pprof"));
        pprof.current_dir(&dir).args(["-top", "-lines", "-nodefraction=0", options, "p.pb.gz"]);
        let text = Outcome::of(&mut pprof).exits(0).stdout;
        let rows = text.lines().skip_while(|line| !line.contains("flat%")).skip(1);
        let cells = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
        cells
            .map(|cells| format!("{} of {} {}", cells[0], cells[3], cells[5..].join(" ")))
            .collect()
    };
    let peak = top("--at peak", "-unit=B");
    assert!(peak.contains(&format!("{0}B of {0}B forward /src/train.py:20", 50 * MIB)), "{peak:?}");
    assert!(peak.contains(&format!("0 of {}B main /src/train.py:90", 270 * MIB)), "{peak:?}");
    let all = top("--allocations", "-sample_index=alloc_objects");
    assert!(all.contains(&"0 of 301 main /src/train.py:90".to_owned()), "{all:?}");
}

#[test]
fn folded_stacks_sum_to_our_totals() {
    let dir = fleet();
    let folded = |options: &str| {
        run(&dir, &format!("export {options} --format folded -o -")).exits(0).stdout
    };
    let end = format!("main (train.py:90);build (train.py:10) {}\n", 100 * MIB);
    assert_eq!(folded("run --process 0 --at end"), end);
    let forward = format!("main (train.py:90);forward (train.py:20) {}\n", 500 * MIB);
    assert_eq!(folded("run/rank0.pscope --allocations --phase forward --step 0..9"), forward);
    assert!(folded("run/rank0.pscope run/rank1.pscope").starts_with("rank0.pscope;main"));

    let (data, input) = (tempdir().unwrap(), "snapshot");
    for Known { path, .. } in known("snapshots/") {
        fs::write(data.path().join(input), fs::read(path).unwrap()).unwrap();
        let lines = run(&data, &format!("export {input} --format folded -o -")).exits(0).stdout;
        let bytes =
            lines.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
        assert_eq!(
            run(&data, &format!("top {input} --json")).json()["allocated_bytes"],
            bytes.sum::<u64>()
        );
    }
}

#[test]
fn perfetto_reads_counters_phases_and_failures_and_thinning_keeps_the_peak() {
    let dir = fleet();
    for (most, points) in [(100_000, 499..=499), (30, 10..=33)] {
        run(&dir, &format!("export run --format perfetto -o t.pftrace --max-points {most}"))
            .exits(0);
        let Some(found) = read_with("perfetto", &dir.path().join("t.pftrace")) else { return };
        assert_ne!(found[0]["pid"], found[2]["pid"]);
        assert_eq!(found[2]["name"], "rank 2: rank2.pscope");
        let tracks = &found[2]["tracks"];
        let values = tracks["gpu:0 allocated"].as_array().unwrap().iter();
        let values: Vec<u64> = values.map(|value| value.as_u64().unwrap()).collect();
        assert_eq!(values.iter().max(), Some(&(270 * MIB)));
        assert!(points.contains(&(values.len() - 1)), "{}", values.len());
        assert_eq!(
            found[0]["tracks"]["gpu:0 allocated"].as_array().unwrap().last().unwrap(),
            100 * MIB
        );
        assert_eq!(tracks["gpu:0 reserved"], json!([600 * MIB]));
        assert_eq!(tracks["RSS"].as_array().unwrap().len(), 100);
        assert_eq!(tracks["Phases"].as_array().unwrap().len(), 300);
        let forward =
            json!({"name": "forward", "us": 100_000, "end_us": 102_000, "depth": 1, "seq": 1});
        assert_eq!(tracks["Phases"][1], forward);
        assert_eq!(tracks["Failed allocations"][0]["request_bytes"], 1024 * MIB);
        assert_eq!(
            [&tracks["Marks"][0]["name"], &tracks["Errors"][0]["name"]],
            ["built", "OutOfMemoryError"]
        );
    }
}

#[test]
fn one_unreadable_trace_spares_the_others_and_wrong_usage_writes_nothing() {
    let dir = fleet();
    fs::write(dir.path().join("run/bad.pscope"), b"\0\0\0\0").unwrap();
    for format in ["parquet", "perfetto"] {
        let export =
            |input: &str| run(&dir, &format!("export {input} --format {format} -o {format}"));
        export("run/bad.pscope").exits(2);
        export("run/rank0.pscope --pool heap").exits(2).remarks("gpu:0");
        export("run --at peak").exits(2).remarks("only for pprof");
        assert!(!dir.path().join(format).exists());
        export("run").exits(3).remarks("bad.pscope").remarks("wrote 3 traces");
    }
    run(&dir, "export run --format folded -o run/rank0.pscope")
        .exits(2)
        .remarks("will not replace");
}
