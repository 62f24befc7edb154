//! `poolscope check`.

use std::fs;

use poolscope_tests::job::{Job, MIB};
use poolscope_tests::{Outcome, poolscope};
use tempfile::{TempDir, tempdir};

fn recorded(jobs: &[(&str, Job)]) -> TempDir {
    let dir = tempdir().unwrap();
    jobs.iter().for_each(|(name, job)| job.write(dir.path().join(name)));
    dir
}

fn check(dir: &TempDir, arguments: &str) -> Outcome {
    poolscope(dir, ["check"].into_iter().chain(arguments.split(' ')))
}

#[test]
fn each_gate_passes_at_its_limit_and_fails_a_byte_below() {
    let dir = recorded(&[
        ("a.pscope", Job::default()),
        ("oom.pscope", Job { fails: true, ..Job::default() }),
    ]);
    for (input, gate, value) in [
        ("a.pscope", "--max-peak", 170 * MIB),
        ("a.pscope --phase forward", "--max-peak", 150 * MIB),
        ("a.pscope", "--max-reserved", 600 * MIB),
        ("a.pscope", "--max-leaked", 100 * MIB),
        ("oom.pscope", "--max-failures", 1),
    ] {
        check(&dir, &format!("{input} {gate} {value}")).exits(0);
        let failed = check(&dir, &format!("{input} {gate} {} --json", value - 1)).exits(1).json();
        assert_eq!(failed["passed"], false);
        assert_eq!(failed["checks"][0]["value"], value, "{gate}");
    }
    let text = check(&dir, &format!("a.pscope --max-peak {}", 170 * MIB - 1)).stdout;
    assert!(text.contains("178,257,920 B") && text.contains("178,257,919 B"), "{text}");
    check(&dir, "a.pscope --max-leaked 0 --step 10..20").exits(0);
    check(&dir, "a.pscope").exits(2).remarks("nothing to check");
}

#[test]
fn growth_fails_and_too_short_a_run_cannot_pass() {
    let leak = Job { leak_bytes: MIB, ..Job::default() };
    let short = Job { steps: 5, ..Job::default() };
    let dir = recorded(&[
        ("run/a.pscope", Job::default()),
        ("leak.pscope", leak),
        ("run/short.pscope", short),
    ]);
    check(&dir, "run --max-growth 0").exits(0);
    check(&dir, "leak.pscope --max-growth 99MiB").exits(1);
    check(&dir, "leak.pscope --max-growth 101MiB").exits(0);
    assert!(check(&dir, "run/short.pscope --max-growth 0").exits(1).stdout.contains("UNKNOWN"));
}

#[test]
fn one_rank_over_the_limit_fails_the_run() {
    let large = Job { activations_bytes: 90 * MIB, rank: Some(1), ..Job::default() };
    let dir = recorded(&[
        ("run/0.pscope", Job { rank: Some(0), ..Job::default() }),
        ("run/1.pscope", large),
    ]);
    let text = check(&dir, "run --max-peak 200MiB").exits(1).stdout;
    assert!(text.contains("1.pscope") && !text.contains("0.pscope"), "{text}");
    check(&dir, "run --max-peak 200MiB --process rank:0").exits(0);
    check(&dir, "run --max-peak 200MiB --pool heap").exits(2).remarks("gpu:0");
}

#[test]
fn a_baseline_is_a_run_or_its_saved_summary() {
    let larger = Job { activations_bytes: 67 * MIB, pool: "gpu:1", ..Job::default() };
    let heap = Job { pool: "heap", ..Job::default() };
    let dir =
        recorded(&[("main/a.pscope", Job::default()), ("b.pscope", larger), ("heap.pscope", heap)]);
    let saved = poolscope(&dir, ["summary", "main", "--json"]).exits(0).stdout;
    fs::write(dir.path().join("saved.json"), &saved).unwrap();
    for baseline in ["main", "saved.json"] {
        for (allowed, code) in [("5%", 1), ("9.9%", 1), ("10%", 0), ("16MiB", 1), ("17MiB", 0)] {
            check(&dir, &format!("b.pscope --baseline {baseline} --max-regression {allowed}"))
                .exits(code);
        }
        check(&dir, &format!("main --baseline {baseline} --max-regression 0")).exits(0);
        check(&dir, &format!("heap.pscope --baseline {baseline}")).exits(1);
    }
    check(&dir, "b.pscope --baseline main --max-regression 5").exits(2).remarks("with its unit");
    check(&dir, "b.pscope --baseline saved.json --step 3")
        .exits(2)
        .remarks("saved with no filters");
    fs::write(dir.path().join("cut.json"), &saved[..saved.len() / 2]).unwrap();
    check(&dir, "b.pscope --baseline cut.json").exits(2).remarks("summary RUN --json");
}

#[test]
fn what_the_record_cannot_show_does_not_pass() {
    let dir = recorded(&[
        ("gap.pscope", Job { has_gap: true, ..Job::default() }),
        ("run/a.pscope", Job::default()),
    ]);
    let whole = fs::read(dir.path().join("run/a.pscope")).unwrap();
    fs::write(dir.path().join("cut.pscope"), &whole[..whole.len() / 2]).unwrap();
    fs::write(dir.path().join("run/b.pscope"), b"\0\0\0\0").unwrap();
    for input in ["gap.pscope", "cut.pscope", "run"] {
        for gate in ["--max-peak 1GiB", "--max-leaked 1GiB", "--max-failures 0", "--max-growth 0"] {
            let found = check(&dir, &format!("{input} {gate} --json")).exits(1).json();
            assert_eq!(found["checks"][0]["outcome"], "unknown", "{input} {gate}");
        }
    }
    let seen = check(&dir, "gap.pscope --max-peak 1MiB --json").exits(1).json();
    assert_eq!(seen["checks"][0]["outcome"], "failed");
    check(&dir, "run/b.pscope --max-peak 1GiB").exits(2);

    fs::write(dir.path().join("s.csv"), "step,peak_bytes\n0,5\n1,6\n").unwrap();
    check(&dir, "s.csv --max-peak 1GiB").exits(1);
}
