//! `poolscope trend`, on a public series, on made-up jobs and on recorded programs.

use std::fs;
use std::path::Path;

use poolscope_schema::note::{DeviceSample, Process, Sample};
use poolscope_schema::{Body, Kind};
use poolscope_tests::job::{Job, MIB, STEP_US};
use poolscope_tests::viewed::{SUCCESS, Script, read, run};
use poolscope_tests::{compile, poolscope, public_data};
use serde_json::{Value, json};
use tempfile::tempdir;

fn trend_of(job: Job, options: &[&str]) -> Value {
    let dir = tempdir().unwrap();
    job.write(dir.path().join("job.pscope"));
    poolscope(&dir, [&["trend", "job.pscope", "--json"], options].concat()).exits(0).json()
}

fn write_series(path: &Path, bytes: impl Iterator<Item = u64>) {
    let rows: String = bytes.enumerate().map(|(step, bytes)| format!("{step},{bytes}\n")).collect();
    fs::write(path, format!("step,peak_bytes\n{rows}")).unwrap();
}

#[test]
fn the_public_series_gets_its_known_metrics_and_verdict() {
    let Some(data) = public_data() else { return };
    let input = ["trend", "series/memory_by_shard.csv", "--rows", "split=train", "--json"];
    for rule in ["thresholds", "default"] {
        let trend = poolscope(&data, [&input[..], &["--rule", rule]].concat()).exits(0).json();
        assert_eq!(trend["verdict"], "POSSIBLE_ALLOCATOR_RETENTION");
        for (name, expected) in [
            ("points", "406.00"),
            ("first_window_mean_mib", "892.29"),
            ("last_window_mean_mib", "1031.22"),
            ("growth_mib", "138.93"),
            ("slope_mib_per_step", "0.36"),
            ("r_squared", "0.82"),
            ("last_window_deviation_mib", "10.47"),
            ("last_window_range_mib", "46.42"),
            ("last_window_rising_share", "0.48"),
            ("highest_mib", "1058.64"),
            ("lowest_mib", "769.37"),
        ] {
            assert_eq!(format!("{:.2}", trend["metrics"][name].as_f64().unwrap()), expected);
        }
    }
}

#[test]
fn a_few_iterations_of_healthy_training_are_not_called_growth() {
    let Some(data) = public_data() else { return };
    let verdict =
        |name: &str| poolscope(&data, ["trend", name, "--json"]).exits(0).json()["verdict"].clone();
    for name in ["complete-train", "complete-windows", "npu-complete", "midrun-train-usermeta"] {
        assert_ne!(verdict(&format!("snapshots/{name}.pickle")), "MONOTONIC_GROWTH", "{name}");
    }
    assert_eq!(verdict("profiler/cpu-only.json"), "MONOTONIC_GROWTH");
}

#[test]
fn a_leak_gets_its_slope_its_site_and_the_time_to_the_limit() {
    let trend = trend_of(Job { leak_bytes: MIB, ..Job::default() }, &["--limit", "1000MiB"]);
    assert_eq!(trend["verdict"], "MONOTONIC_GROWTH");
    assert_eq!(trend["shape"]["slope_bytes_per_point"].as_f64().unwrap().round(), MIB as f64);
    assert_eq!(trend["sites"].as_array().unwrap().len(), 1);
    assert_eq!(trend["sites"][0]["name"], "remember (train.py:40)");
    let grown = 80 * MIB as i64;
    assert_eq!(
        trend["split"],
        json!({"live_bytes": grown, "idle_bytes": -grown, "outside_bytes": 0})
    );
    // The device has 900 MiB in use, and 330 MiB of that is idle in the allocator.
    let left = trend["limit"]["points_left"].as_u64().unwrap();
    assert!((429..=430).contains(&left), "{}", trend["limit"]);
    assert!(trend["limit"]["time_left_us"].as_u64().unwrap().abs_diff(430 * STEP_US) < STEP_US);
}

#[test]
fn a_run_that_ran_out_is_not_told_how_long_it_has() {
    let trend = trend_of(Job { leak_bytes: MIB, fails: true, ..Job::default() }, &[]);
    assert!(trend["verdict"] == "MONOTONIC_GROWTH" && trend["limit"]["points_left"].is_null());
    assert!(trend["advice"].to_string().contains("ran out of memory"), "{}", trend["advice"]);
}

#[test]
fn growth_where_python_keeps_small_objects_is_named_and_passes_no_gate() {
    let dir = tempdir().unwrap();
    let job = Job { pool: "heap", outside_bytes: 8 * MIB, ..Job::default() };
    Job { executable: "/usr/bin/python3", ..job.clone() }.write(dir.path().join("py.pscope"));
    job.write(dir.path().join("c.pscope"));
    for (name, is_python) in [("py.pscope", true), ("c.pscope", false)] {
        let text = poolscope(&dir, ["trend", name]).exits(0).stdout;
        assert_eq!(text.contains("PYTHONMALLOC=malloc"), is_python, "{text}");
        assert!(
            text.replace("\n  ", " ").contains("at 8.00 MiB a step RSS then reaches"),
            "{text}"
        );
        poolscope(&dir, ["check", name, "--max-growth", "0"]).exits(1);
        poolscope(&dir, ["check", name, "--max-growth", "0", "--pool", "heap"])
            .exits(is_python.into());
    }
}

#[test]
fn a_leak_that_noisy_peaks_hide_shows_in_the_troughs() {
    let trend = trend_of(Job { leak_bytes: 512, jitter_bytes: 200 * MIB, ..Job::default() }, &[]);
    assert_eq!(trend["verdict"], "MONOTONIC_GROWTH");
    assert_eq!(trend["growth_in_floors"], true);
    assert_eq!(trend["sites"][0]["name"], "remember (train.py:40)");
}

#[test]
fn growth_without_live_data_is_placed_in_the_allocator_or_outside_it() {
    let idle = trend_of(Job { idle_bytes: 2 * MIB, ..Job::default() }, &[]);
    assert_eq!(idle["verdict"], "POSSIBLE_ALLOCATOR_RETENTION");
    assert_eq!(
        idle["split"],
        json!({"live_bytes": 0, "idle_bytes": 160 * MIB, "outside_bytes": 0})
    );
    assert_eq!(idle["limit"]["limit_bytes"], 4096 * MIB);

    let outside = trend_of(Job { outside_bytes: 2 * MIB, ..Job::default() }, &[]);
    assert_eq!(outside["verdict"], "POSSIBLE_ALLOCATOR_RETENTION");
    assert_eq!(outside["footprint"]["measure"], "device memory");
    assert_eq!(outside["split"]["outside_bytes"], 160 * MIB);
}

#[test]
fn peaks_are_taken_by_step_phase_or_time_and_within_filters() {
    let job = Job { jitter_bytes: MIB, ..Job::default() };
    for (options, points, least_mib) in [
        (&[][..], 100, 170),
        (&["--by", "phase:forward"], 100, 150),
        (&["--phase", "forward", "--step", "20..59"], 40, 150),
        (&["--by", "200ms"], 50, 170),
        (&["--measure", "reserved"], 100, 600),
        (&["--measure", "rss"], 100, 900),
    ] {
        let trend = trend_of(job.clone(), options);
        assert_eq!(trend["metrics"]["points"], points, "{options:?}");
        assert_eq!(
            trend["metrics"]["lowest_bytes"].as_u64().unwrap() / MIB,
            least_mib,
            "{options:?}"
        );
    }
    assert_eq!(trend_of(job, &[])["verdict"], "STABLE_PLATEAU");
}

#[test]
fn too_few_points_give_no_verdict_and_a_gap_is_named() {
    let trend = trend_of(Job { steps: 12, leak_bytes: MIB, has_gap: true, ..Job::default() }, &[]);
    assert_eq!(trend["verdict"], "INSUFFICIENT_EVIDENCE");
    assert_eq!(trend["shape"], Value::Null);
    assert!(trend["remarks"][0].as_str().unwrap().contains("1 gap"));
}

#[test]
fn the_default_rule_sees_the_noisy_leak_that_thresholds_call_retention() {
    let dir = tempdir().unwrap();
    let noise = |step: u64| ((step * step * 2654435761) >> 7) % (35 * MIB);
    write_series(&dir.path().join("s.csv"), (0..300).map(|step| (800 + step) * MIB + noise(step)));
    let run = |rule| poolscope(&dir, ["trend", "s.csv", "--json", "--rule", rule]).exits(0).json();
    assert_eq!(run("thresholds")["verdict"], "POSSIBLE_ALLOCATOR_RETENTION");
    assert_eq!(run("default")["verdict"], "MONOTONIC_GROWTH");
}

#[test]
fn a_directory_gets_the_page_the_plot_the_peaks_and_the_json() {
    let dir = tempdir().unwrap();
    write_series(&dir.path().join("s.csv"), (0..40).map(|step| (100 + step) * MIB));
    let args = ["trend", "s.csv", "-o", "out/", "-o", "plot.svg", "--limit", "200MiB"];
    assert!(poolscope(&dir, args).exits(0).stdout.starts_with("MONOTONIC_GROWTH\n"));
    let read = |name: &str| fs::read(dir.path().join(name)).unwrap();
    let text = |name: &str| String::from_utf8(read(name)).unwrap();
    assert!(read("out/trend.png").starts_with(b"\x89PNG"));
    assert!(text("plot.svg").contains("Limit: 200 MiB"));
    assert!(text("out/trend.csv").ends_with(&format!(
        "39,{},139.000,{}\n",
        139 * MIB,
        249 * MIB / 2
    )));
    let page = text("out/trend.md");
    assert!(page.contains("**MONOTONIC_GROWTH**") && page.contains("| 10 | 110.000 |"), "{page}");
    assert!(!page.contains("| 9 | 109.000 |"));
    assert_eq!(
        serde_json::from_str::<Value>(&text("out/trend.json")).unwrap()["metrics"]["points"],
        40
    );

    poolscope(&dir, ["trend", "s.csv", "-o", "s.csv"]).exits(2).remarks("will not replace");
    poolscope(&dir, ["trend", "s.csv", "-o", "a.docx"]).exits(2).remarks(".md, .png");
    poolscope(&dir, ["trend", "s.csv", "--by", "step"]).exits(2).remarks("leave out --by");
}
fn recorded(source: &str, arguments: &[&str]) -> Value {
    let (dir, program) = (tempdir().unwrap(), compile(source));
    let record = ["record", "-o", "run", "--", program.to_str().unwrap()];
    poolscope(&dir, [&record, arguments].concat()).exits(0);
    // This is what `auto` takes for so short a run, unless the machine stalls it.
    poolscope(&dir, ["trend", "run", "--by", "events", "--json"]).exits(0).json()
}

#[test]
fn a_recorded_leak_is_growth_even_if_it_is_freed_at_exit() {
    for arguments in [&[][..], &["free"]] {
        let trend = recorded("trend_leak.c", arguments);
        assert_eq!(trend["verdict"], "MONOTONIC_GROWTH", "{}", trend["reason"]);
        assert!(
            trend["sites"][0]["name"].as_str().unwrap().starts_with("open_session (trend_leak.c:")
        );
    }
}

#[test]
fn a_recorded_pinned_heap_is_retention() {
    let trend = recorded("trend_pinned.c", &[]);
    assert_eq!(trend["verdict"], "POSSIBLE_ALLOCATOR_RETENTION", "{}", trend["reason"]);
    assert!(trend["split"]["idle_bytes"].as_u64().unwrap() > MIB, "{}", trend["split"]);
}

#[test]
fn a_heap_that_a_burst_left_pinned_is_retention() {
    let trend = recorded("trend_burst.c", &[]);
    assert_eq!(trend["verdict"], "POSSIBLE_ALLOCATOR_RETENTION", "{}", trend["reason"]);
    assert!(
        trend["footprint"]["growth_bytes"].as_u64().unwrap() > 25 * MIB,
        "{}",
        trend["footprint"]
    );
}

#[test]
fn a_recorded_healthy_program_is_a_plateau() {
    let trend = recorded("trend_healthy.c", &[]);
    assert_eq!(trend["verdict"], "STABLE_PLATEAU", "{}", trend["reason"]);
}

#[test]
fn a_pool_is_set_beside_the_samples_of_the_gpu_that_it_was_shown() {
    let variables = [("CUDA_VISIBLE_DEVICES", "2,0"), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID")];
    let environment = variables.map(|(name, value)| (name.into(), value.into())).to_vec();
    let mut script = Script::new(&["gpu:0"], Process { environment, ..Process::default() });
    let device = |index: u32| {
        let (used_bytes, total_bytes) =
            (u64::from(100 + index) * MIB, u64::from(200 + index) * MIB);
        DeviceSample { index, used_bytes, total_bytes }
    };
    for step in 0..3 {
        let sample = Sample { devices: (0..3).map(device).collect(), ..Sample::default() };
        script.begin(1, "step", Some(step)).note(Body::Sample(Box::new(sample)));
        script.event(0, Kind::Allocate, MIB).end(1);
    }
    let directory = tempfile::tempdir().unwrap();
    script.save(SUCCESS, directory.path().join("t.pscope"));
    let ask = |command| run(&directory, &format!("{command} t.pscope --json")).exits(0).json();
    assert_eq!(ask("trend")["series"]["rows"][0]["system_bytes"], 102 * MIB);
    assert_eq!(ask("why")["peak"]["parts"]["total_bytes"], 202 * MIB);
    assert_eq!(ask("blocks")["physical"]["total_bytes"], 202 * MIB);
    run(&directory, "plot t.pscope --samples=device -o t.svg").exits(0);
    assert!(read(&directory, "t.svg").contains("Device 2 used"));
}

#[test]
fn a_leak_beside_a_larger_flat_pool_is_named() {
    let mut script = Script::new(&["cpu-shared", "cpu"], Process::default());
    script.event(0, Kind::Allocate, 500 * MIB);
    for step in 0..60 {
        script.begin(1, "step", Some(step)).event(1, Kind::Allocate, MIB).end(1);
    }
    let directory = tempdir().unwrap();
    script.save(SUCCESS, directory.path().join("t.pscope"));
    let ask = |options| run(&directory, &format!("trend t.pscope {options}")).exits(0);

    let worst = ask("--json").json();
    assert_eq!(worst["reason"], "In pool cpu: Live bytes are still growing, by 1.00 MiB a step.");
    let other = &worst["others"][0];
    assert_eq!([&other["subject"], &other["verdict"]], ["pool cpu-shared", "STABLE_PLATEAU"]);
    assert_eq!(ask("--pool cpu-shared --json").json()["verdict"], "STABLE_PLATEAU");
    run(&directory, "check t.pscope --max-growth 10MiB").exits(1);

    // The slope is exact, so its interval has nothing to add.
    let text = ask("--pool cpu --limit 1000.5MiB --details").stdout;
    let row = |name| text.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(!row("Lasting slope").contains('(') && !row("Until the limit").contains('('), "{text}");
}
