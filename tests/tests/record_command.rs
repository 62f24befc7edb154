//! `record`, `env` and `mark` as their user meets them.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use poolscope_tests::recording::{Scratch, installed, number};
use poolscope_tests::{Outcome, binary, compile, compile_with, skipped};
use serde_json::json;

#[test]
fn record_ends_as_its_command_did_and_says_how() {
    let scratch = Scratch::default();
    let mut recorder = scratch.recorder("--label model=big,v2");
    recorder.args([
        "sh",
        "-c",
        "echo out; echo err >&2; exit 7",
        "--hf-token",
        "abc123",
        "--tokenizer",
        "gpt2",
    ]);
    let outcome = Outcome::of(recorder.envs([
        ("RANK", "3"),
        ("API_SECRET", "abc123"),
        ("MALLOC_ARENA_MAX", "2"),
    ]))
    .exits(7);
    assert!(outcome.stdout == "out\n" && outcome.stderr.starts_with("err\n"));

    let trace = scratch.trace();
    assert_eq!(
        (&trace["status"], &trace["exit_code"], &trace["rank"]),
        (&json!("failed"), &json!(7), &json!(3))
    );
    assert_eq!(
        trace["command"].as_array().unwrap()[3..],
        ["--hf-token", "[redacted]", "--tokenizer", "gpt2"]
    );
    assert_eq!(
        (&trace["labels"], &trace["environment"]["MALLOC_ARENA_MAX"]),
        (&json!({"model": "big,v2"}), &json!("2"))
    );
    let file = &scratch.files()[0];
    assert!(file.ends_with(format!(
        "{}-sh-{}-rank3.pscope",
        trace["host"].as_str().unwrap(),
        trace["pid"]
    )));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains("abc123"));
}

#[test]
fn what_cannot_be_run_or_written_gets_its_message() {
    let scratch = Scratch::default();
    scratch.record("", "no-such-command", &[]).exits(127).remarks("command not found");
    std::fs::write(scratch.path().join("text"), "words").unwrap();
    scratch.record("", "./text", &[]).exits(126).remarks("Permission denied");
    assert!(!scratch.path().join("run").exists());
    scratch.poolscope("record -o text/run -- true").exits(2).remarks("cannot write text/run");
    scratch.record("--max-size 10K", "true", &[]).exits(2).remarks("at least 1 MiB");
    scratch.record("--label nothing", "true", &[]).exits(2).remarks("KEY=VALUE");
}

#[test]
fn a_static_program_runs_and_is_told_why_it_has_no_trace() {
    let (scratch, program) =
        (Scratch::default(), compile_with("samples/c/churn.c", "-static", &["-static"]));
    assert_eq!(
        scratch
            .record("", &program, &["100"])
            .exits(0)
            .remarks("nothing was recorded")
            .remarks("statically linked")
            .stdout,
        "100 events\n"
    );
}

#[test]
fn a_setuid_program_is_told_why_it_has_no_trace() {
    let scratch = Scratch::default();
    let program = scratch.path().join("setuid");
    Outcome::of(Command::new("cp").arg(compile("samples/c/churn.c")).arg(&program)).exits(0);
    if std::os::unix::fs::chown(&program, Some(65534), None).is_err() {
        return skipped("only root can make a file of another user's");
    }
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o4755)).unwrap();
    scratch.record("", &program, &["100"]).exits(0).remarks("setuid or setgid");
}

#[test]
fn python_gets_a_hint_about_its_small_objects() {
    let (scratch, Some(python)) = (Scratch::default(), installed("python3")) else { return };
    scratch.record("", &python, &["-c", "pass"]).exits(0).remarks("PYTHONMALLOC=malloc");
    let informed = Outcome::of(
        scratch.recorder("").arg(python).args(["-c", "pass"]).env("PYTHONMALLOC", "malloc"),
    );
    assert!(!informed.exits(0).stderr.contains("PYTHONMALLOC"));
}

#[test]
fn report_leaves_a_chart_a_table_and_a_summary() {
    let scratch = Scratch::default();
    scratch
        .record("--report", compile("samples/c/churn.c"), &["1200000"])
        .exits(0)
        .remarks("around the peak");
    let read = |extension: &str| {
        let path = scratch
            .files()
            .into_iter()
            .find(|path| path.extension().is_some_and(|own| own == extension));
        std::fs::read(path.unwrap_or_else(|| panic!("no .{extension}"))).unwrap()
    };
    assert!(read("png").starts_with(b"\x89PNG"));
    assert_eq!(read("tsv").iter().filter(|&&byte| byte == b'\n').count(), 1_000_001);
    assert!(String::from_utf8(read("txt")).unwrap().contains("1,200,001"));
}

#[test]
fn workers_are_recorded_through_the_variables_of_env() {
    let scratch = Scratch::default();
    let variables = scratch.poolscope("env -o run --label job=7 --json").exits(0).json();
    let variables =
        variables.as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap()));
    // The second program checks that starting a sealer leaves it no child and no changed signal.
    for (program, argument) in
        [("samples/c/churn.c", "1000000"), ("tests/programs/hazards/signals.c", "")]
    {
        let outcome =
            Outcome::of(Command::new(compile(program)).arg(argument).envs(variables.clone()))
                .exits(0);
        assert_eq!(outcome.stderr, "");
        scratch.await_sealer();
    }
    let traces = scratch.traces();
    assert_eq!(
        [&traces[0]["events"], &traces[1]["events"], &traces[0]["exit_code"]],
        [1_000_001, 600_000, 0]
    );
    assert_eq!(traces[1]["labels"]["job"], "7");
}

#[test]
fn a_child_that_outlives_the_command_is_still_recorded() {
    let (scratch, churn) = (Scratch::default(), compile("samples/c/churn.c"));
    let script = "(while [ ! -e go ] && [ -d run ]; do sleep 0.05; done; exec \"$0\" 1000000) >/dev/null 2>&1 & sleep 0.1";
    scratch
        .record("", "sh", &["-c", script, churn.to_str().unwrap()])
        .exits(0)
        .remarks("still recording");
    std::fs::write(scratch.path().join("go"), "").unwrap();
    scratch.await_sealer();
    assert!(
        scratch
            .traces()
            .iter()
            .any(|trace| trace["events"] == 1_000_001 && trace["status"] == "ok")
    );
}

#[test]
fn samples_and_marks_need_no_preload() {
    let scratch = Scratch::default();
    std::fs::copy(
        compile_with("fake_nvml.c", ".so", &["-shared", "-fPIC"]),
        scratch.path().join("libnvidia-ml.so.1"),
    )
    .unwrap();
    let script = "test -z \"$LD_PRELOAD\" && sleep 0.7 && \"$0\" mark warm && echo cool >> \"$POOLSCOPE_MARKS\" && sleep 0.7";
    let mut recorder = scratch.recorder("--pools none");
    Outcome::of(
        recorder
            .args(["sh", "-c", script])
            .arg(binary("poolscope"))
            .env("LD_LIBRARY_PATH", scratch.path()),
    )
    .exits(0);

    let trace = scratch.trace();
    assert_eq!([&trace["events"], &trace["marks"], &trace["exit_code"]], [0, 2, 0]);
    assert!(number(&trace["system"]["peak_rss_bytes"]) > 100_000);
    let device = trace["system"]["devices"][0].to_string();
    assert!(device.contains("3000") && device.contains("8000"), "{device}");
    let markers: Vec<String> = scratch
        .rows("run --samples")
        .into_iter()
        .map(|row| row[4].clone())
        .filter(|marker| !marker.is_empty())
        .collect();
    assert_eq!(markers.join(";"), "warm;cool");
}

#[test]
fn a_thousand_short_processes_leave_small_files() {
    let scratch = Scratch::default();
    scratch
        .record("", "sh", &["-c", "i=0; while [ $i -lt 1000 ]; do /bin/true; i=$((i + 1)); done"])
        .exits(0);
    let mut sizes: Vec<u64> =
        scratch.files().iter().map(|path| path.metadata().unwrap().len()).collect();
    sizes.sort_unstable();
    assert!(sizes.len() >= 1001 && sizes[sizes.len() - 2] < 4096, "{sizes:?}");
    assert!(scratch.traces().iter().all(|trace| trace["status"] == "ok"));
}
