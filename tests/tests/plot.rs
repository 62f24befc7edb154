//! `poolscope plot` and `record --report`. The analyzer's own tests check a chart's numbers.

use std::path::Path;

use poolscope_schema::note::{Process, Sample};
use poolscope_schema::{Body, Kind};
use poolscope_tests::viewed::*;
use poolscope_tests::{compile, poolscope};

#[track_caller]
fn assert_is_full_size_png(path: &Path) {
    let png = std::fs::read(path).unwrap();
    assert_eq!(&png[1..4], b"PNG");
    assert_eq!(png[16..24], [1920u32, 1200].map(u32::to_be_bytes).concat());
}

#[test]
fn the_chart_has_axes_and_points_things_out() {
    let directory = tempfile::tempdir().unwrap();
    let mut script = training(None, 1);
    script.note(Body::Mark { name: "a <b> & c".into() });
    script.note(Body::Sample(Box::new(Sample { rss_bytes: Some(9 * MIB), ..Sample::default() })));
    script.event(1, Kind::Free, MIB).event(1, Kind::Free, 2 * MIB).event(1, Kind::Failed, 6 * MIB);
    script.save(None, directory.path().join("t.pscope"));

    run(&directory, "plot t.pscope").exits(0).remarks("using pool gpu:0").remarks("wrote t.png");
    assert_is_full_size_png(&directory.path().join("t.png"));
    run(&directory, "plot t.pscope -o t.svg").exits(0);
    let svg = read(&directory, "t.svg");
    assert_holds(
        &svg,
        &["Event (sequence id)", "\n20 MiB\n", "forward", "step 1", "a &lt;b&gt; &amp; c"],
    );
    assert_holds(&svg, &["Peak 7.00 MiB at event 5, step 1, in forward", "Failed: 6.00 MiB"]);
    assert_eq!(
        svg.lines().filter(|line| line.starts_with("<circle") && line.contains("#2CA02C")).count(),
        4 + 1
    );

    run(&directory, "plot t.pscope --samples --x time --log -o t.svg").exits(0);
    assert_holds(
        &read(&directory, "t.svg"),
        &["Time since the start", "RSS", "log scale", "at 5.00 ms"],
    );
}

#[test]
fn marks_at_one_instant_or_close_together_keep_their_names() {
    let directory = tempfile::tempdir().unwrap();
    let names =
        ["the tokenizer has been loaded from its cache", "model built", "moved", "compiled"];
    let rows = format!(
        "0,1,\n1,2,{}\n1,2,{}\n2,3,{}\n3,3,{}\n400,1,\n",
        names[0], names[1], names[2], names[3]
    );
    std::fs::write(directory.path().join("s.csv"), format!("time_s,used_gb,marker\n{rows}"))
        .unwrap();
    run(&directory, "plot s.csv -o s.svg").exits(0);
    assert_holds(&read(&directory, "s.svg"), &names);
}

#[test]
fn ranks_whose_tensors_begin_at_different_events_share_the_whole_width() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("run")).unwrap();
    for (rank, heap_events) in [(0, 10), (1, 3_000)] {
        let process = Process { rank: Some(rank), ..Process::default() };
        let mut script = Script::new(&["heap", "gpu:0"], process);
        for event in 0..heap_events + 50 {
            script.event(u8::from(event >= heap_events), Kind::Allocate, MIB);
        }
        script.save(None, directory.path().join(format!("run/{rank}.pscope")));
    }
    run(&directory, "plot run --ranks -o run.svg").exits(0);
    let svg = read(&directory, "run.svg");
    assert_holds(&svg, &["Events since the first of each line", "\n40\n"]);
    assert!(!svg.contains("3,000"));
}

#[test]
fn a_phase_has_the_same_colour_in_every_chart() {
    let directory = tempfile::tempdir().unwrap();
    let mut script = Script::new(&["heap"], Process::default());
    for (id, name) in (1..).zip(["load", "index", "query"]) {
        script.begin(id, name, None);
        (0..10).for_each(|_| _ = script.event(0, Kind::Allocate, MIB));
        script.end(id);
    }
    script.save(None, directory.path().join("t.pscope"));
    let colour = |filter: &str, phase: &str| {
        run(&directory, &format!("plot t.pscope -o t.svg{filter}")).exits(0);
        let svg = read(&directory, "t.svg");
        let band =
            svg[..svg.find(&format!("\n{phase}\n")).unwrap()].rsplit("<rect").next().unwrap();
        band.split("fill=").nth(1).unwrap()[..8].to_owned()
    };
    assert_eq!(colour("", "query"), colour(" --seq 21..29", "query"));
    assert_ne!(colour("", "query"), colour("", "load"));
}

#[test]
fn every_command_chooses_the_process_that_ran_out_first() {
    let directory = tempfile::tempdir().unwrap();
    for (rank, scale, start_unix_us) in [(0, 9, 2_000_000), (1, 1, 1_000_000)] {
        let process =
            Process { rank: Some(rank), start_unix_us: Some(start_unix_us), ..Process::default() };
        let mut script = Script::new(&["gpu:0"], process);
        script.event(0, Kind::Allocate, scale * MIB).event(0, Kind::Failed, 90 * MIB);
        script.save(None, directory.path().join(format!("run/{rank}.pscope")));
    }
    for command in ["why run", "top run", "blocks run", "plot run -o run.svg"] {
        run(&directory, command).exits(0).remarks("using run/1.pscope");
    }
}

#[test]
fn a_trace_without_events_is_still_drawn_and_listed() {
    let directory = tempfile::tempdir().unwrap();
    for pools in [&[][..], &["heap"]] {
        Script::new(pools, Default::default()).save(SUCCESS, directory.path().join("t.pscope"));
        run(&directory, "plot t.pscope -o t.svg").exits(0).remarks("no events");
        assert_holds(&read(&directory, "t.svg"), &["No events were recorded"]);
        assert_eq!(
            run(&directory, "summary t.pscope --json").exits(0).json()["traces"][0]["events"],
            0
        );
        assert_eq!(run(&directory, "table t.pscope").exits(0).stdout.lines().count(), 1);
    }
}

/// Records the churn program, and returns its trace's path without the extension.
fn record(directory: &Path, options: &str, events: &str) -> String {
    let churn = compile("samples/c/churn.c");
    let words = ["record", "-o", "run"].into_iter().chain(options.split(' '));
    poolscope(directory, words.chain(["--", churn.to_str().unwrap(), events])).exits(0);
    let report = run(directory, "summary run --json").exits(0).json();
    report["traces"][0]["path"].as_str().unwrap().strip_suffix(".pscope").unwrap().to_owned()
}

#[test]
fn a_long_runs_report_lists_the_stretch_around_the_peak() {
    let directory = tempfile::tempdir().unwrap();
    let stem = record(directory.path(), "--report --stacks off", "1300000");
    assert_is_full_size_png(&directory.path().join(format!("{stem}.png")));
    assert_holds(&read(&directory, &format!("{stem}.txt")), &["1,000,000 rows", "around the peak"]);
    let table = read(&directory, &format!("{stem}.tsv"));
    assert_eq!(table.lines().count(), 1 + 1_000_000);
    let pool = &run(&directory, "summary run --json").json()["traces"][0]["pools"][0];
    let peak = table
        .lines()
        .find(|row| row.starts_with(&format!("heap\tAllocate\t{}\t", pool["peak_seq"])));
    assert_eq!(peak.unwrap().split('\t').nth(4).unwrap(), pool["peak_allocated_bytes"].to_string());
}

#[test]
fn a_budgeted_chart_shows_where_detail_begins() {
    let directory = tempfile::tempdir().unwrap();
    record(directory.path(), "--max-size 6MiB --stacks off", "2000000");
    run(&directory, "plot run -o run.svg").exits(0).remarks("detail begins at event");
    assert_holds(
        &read(&directory, "run.svg"),
        &["detail begins", "kept only an outline", "data:image/png"],
    );
    assert_holds(&run(&directory, "summary run").exits(0).stdout, &["Detail    begins at event"]);
    run(&directory, "summary run --size 1K..").exits(0).remarks("cannot look into the outline");
}
