//! Stored traces of each format, which every later release must read as the first one did.
//!
//! Nothing in `tests/format-N` that holds a trace or its expected output may ever change.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use poolscope_tests::viewed::{read, run};
use poolscope_tests::{Outcome, repository, skipped};
use serde_json::Value;

const TRACES: [&str; 4] = ["finished.pscope", "killed", "budgeted.pscope", "stacks.pscope"];
const LATER_TRACES: [&str; 5] =
    ["finished.pscope", "killed", "budgeted.pscope", "light.pscope", "tensors.pscope"];
const EVERYTHING: &str = "--kind allocate,free,failed,segment-reserved \
    --columns pool,kind,seq,size,allocated,reserved,block,address,time,thread,stream,stack";

fn folder(format: u32) -> PathBuf {
    repository().join(format!("tests/format-{format}"))
}

fn rows(format: u32, trace: &str) -> String {
    let table = run(folder(format), &format!("table {trace} {EVERYTHING}")).exits(0).stdout;
    table.split_once('\n').unwrap().1.to_owned()
}

/// `found` without the keys that `expected` lacks, since a later release may add some.
fn cut_to(found: &Value, expected: &Value) -> Value {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => expected
            .iter()
            .filter_map(|(key, value)| Some((key.clone(), cut_to(found.get(key)?, value))))
            .collect(),
        (Value::Array(found), Value::Array(expected)) if found.len() == expected.len() => {
            found.iter().zip(expected).map(|(found, expected)| cut_to(found, expected)).collect()
        }
        _ => found.clone(),
    }
}

#[test]
fn the_reports_keep_their_figures() {
    for format in [1, 2] {
        let reports: Value = serde_json::from_str(&read(folder(format), "expected.json")).unwrap();
        for (command, expected) in reports.as_object().unwrap() {
            let found = run(folder(format), command).exits(0).json();
            assert_eq!(&cut_to(&found, expected), expected, "format {format}: {command}");
        }
    }
}

#[test]
fn the_last_events_keep_every_field() {
    for (format, trace) in
        TRACES.map(|own| (1, own)).into_iter().chain(LATER_TRACES.map(|own| (2, own)))
    {
        let expected =
            fs::read_to_string(folder(format).join(trace).with_extension("tsv")).unwrap();
        let found = rows(format, trace);
        assert_eq!(found[found.len() - expected.len()..], expected, "{trace}");
    }
}

#[test]
fn a_reader_that_goes_by_the_specification_finds_the_same_events() {
    let python = |arguments: &[&str]| {
        let mut python = Command::new("python3");
        python.current_dir(folder(1)).arg("-B").args(arguments);
        python
    };
    if !python(&["-c", "import read"]).output().is_ok_and(|output| output.status.success()) {
        return skipped("Python 3.10 or libzstd is not installed");
    }
    for trace in TRACES.map(|name| name.replace("killed", "killed/example-job-41.pscope")) {
        let found = Outcome::of(&mut python(&["read.py", &trace])).exits(0).stdout;
        let rows = rows(1, &trace);
        let failure = rows.lines().last().unwrap().split('\t').nth(2).unwrap();
        let expected = format!("{rows}mark trained before 14\nmark churned before {failure}\n");
        assert_eq!(found.lines().zip(expected.lines()).find(|(a, b)| a != b), None, "{trace}");
        assert_eq!(found.len(), expected.len(), "{trace}");
    }
}
