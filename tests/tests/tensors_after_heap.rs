//! Traces in which a long heap record, such as that of `import torch`, ends where tensors begin.

use poolscope_schema::note::{Basis, Ending, Pool, Process, Sample};
use poolscope_schema::{Body, Kind, PoolId};
use poolscope_tests::viewed::*;

const HEAP_EVENTS: u64 = 3_000;

/// The heap reaches 3,000 MiB. Then `cpu` takes 1 MiB in each of 400 events, and the process is
/// killed in a phase that follows `train`, inside a step that began in `train`.
fn directory() -> tempfile::TempDir {
    let mut script = Script::new(&["heap", "cpu"], Process::default());
    let heap =
        Pool { id: PoolId(0), name: "heap".into(), basis: Basis::UntilTensors, ..Pool::default() };
    script.note(Body::Pool(Box::new(heap)));
    let sample =
        |mib| Body::Sample(Box::new(Sample { rss_bytes: Some(mib * MIB), ..Sample::default() }));
    script.note(sample(1));
    (0..HEAP_EVENTS).for_each(|_| _ = script.event(0, Kind::Allocate, MIB));
    script.begin(1, "train", None).begin(2, "step", Some(0));
    (0..399).for_each(|_| _ = script.event(1, Kind::Allocate, MIB));
    script.end(1).begin(3, "evaluate", None).event(1, Kind::Allocate, MIB).note(sample(20_000));
    let directory = tempfile::tempdir().unwrap();
    let killed = Ending::Signalled { signal: 9, out_of_memory: true };
    script.save(Some(killed), directory.path().join("t.pscope"));
    directory
}

#[test]
fn charts_and_windows_span_their_own_pool() {
    let directory = directory();
    for (pool, shown, hidden) in
        [("cpu", "\n3,200\n", "\n1,000\n"), ("heap", "\n1,000\n", "evaluate")]
    {
        run(&directory, &format!("plot t.pscope --pool {pool} -o t.svg")).exits(0);
        let svg = read(&directory, "t.svg");
        assert!(svg.contains(shown) && !svg.contains(hidden), "{pool}");
    }
    let trend = run(&directory, "trend t.pscope --by events --json").exits(0).json();
    let rows = trend["series"]["rows"].as_array().unwrap();
    assert_eq!((rows.len(), rows[0]["peak_bytes"].as_u64()), (50, Some(8 * MIB)));
}

#[test]
fn the_heap_is_judged_only_by_name() {
    let directory = directory();
    run(&directory, "check t.pscope --max-peak 500MiB").exits(0);
    run(&directory, "check t.pscope --max-peak 500MiB --pool heap").exits(1);
    for (options, pool) in [("", "cpu"), (" --pool heap", "heap")] {
        let diff =
            run(&directory, &format!("diff t.pscope t.pscope --json{options}")).exits(0).json();
        let pools = diff["pools"].as_array().unwrap();
        assert_eq!((pools.len(), pools[0]["name"].as_str()), (1, Some(pool)));
        let why = run(&directory, &format!("why t.pscope --json{options}")).exits(0).json();
        assert_eq!(why["kill"]["pool"], pool);
    }
    let summary = run(&directory, "summary t.pscope").exits(0);
    assert_eq!(summary.stdout.matches("\nRequests ").count(), 1);
    assert!(!summary.stderr.contains("RSS grew"), "{}", summary.stderr);
}

#[test]
fn a_phase_that_has_ended_is_not_around_a_later_one() {
    let directory = directory();
    let summary = run(&directory, "summary t.pscope --json").exits(0).json();
    assert_eq!(summary["traces"][0]["failed_phase_path"], "evaluate");
}
