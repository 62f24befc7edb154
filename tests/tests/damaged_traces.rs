//! Files that are not whole traces each get their message and exit code, from every command.

use std::fs;

use poolscope_tests::compile;
use poolscope_tests::recording::{Scratch, number};

const COMMANDS: [&str; 7] = [
    "summary",
    "table",
    "plot -o chart.png",
    "top",
    "blocks",
    "why",
    "export --format perfetto -o out",
];

#[test]
fn each_kind_of_bad_trace_is_explained() {
    let scratch = Scratch::default();
    scratch.record("", compile("samples/c/churn.c"), &["200000"]).exits(0);
    let whole = fs::read(&scratch.files()[0]).unwrap();
    let changed = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 2;
        bytes
    };
    for (bytes, code, message) in [
        (Vec::new(), 2, "empty"),
        (vec![0xfe; 5000], 2, "cannot read bad.pscope"),
        (changed(8), 2, "format 3"),
        (whole[..10].to_vec(), 2, "file header"),
        (whole[..whole.len() / 2].to_vec(), 3, "on is missing"),
        (changed(whole.len() / 2), 3, "checksum"),
    ] {
        fs::write(scratch.path().join("bad.pscope"), bytes).unwrap();
        for command in COMMANDS {
            scratch.poolscope(&format!("{command} bad.pscope")).exits(code).remarks(message);
        }
    }
    let events =
        number(&scratch.poolscope("summary --json bad.pscope").json()["traces"][0]["events"]);
    assert!((200_001 - 65_536..200_001).contains(&events));
}
