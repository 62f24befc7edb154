//! Files that are not whole traces each get their message and exit code, from every command.

use std::fs::{self, File};
use std::io::{self, Read};
use std::process::{Command, Stdio};

use poolscope_tests::recording::{Scratch, number};
use poolscope_tests::{binary, compile};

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
        bytes[at] ^= 4;
        bytes
    };
    for (bytes, code, message) in [
        (Vec::new(), 2, "empty"),
        (vec![0xfe; 5000], 2, "cannot read bad.pscope"),
        (changed(8), 2, "format 6"),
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

#[test]
fn a_trace_that_shrinks_while_it_is_read_ends_in_a_message() {
    let scratch = Scratch::default();
    scratch.record("--stacks off", compile("samples/c/churn.c"), &["1000000"]).exits(0);
    let whole = fs::read(&scratch.files()[0]).unwrap();
    let path = scratch.path().join("shrinking.pscope");
    // The last cut takes no whole page, and so raises no signal.
    for (command, kept) in
        [("table", 0), ("convert -o -", 5000), ("table --seq ..9999", whole.len() - 3)]
    {
        fs::write(&path, &whole).unwrap();
        let mut poolscope = Command::new(binary("poolscope"));
        poolscope.args(command.split(' ')).arg(&path).env("RAYON_NUM_THREADS", "2");
        let mut child = poolscope.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // Once it has begun to write, the full pipe holds it up.
        let mut results = child.stdout.take().unwrap();
        results.read_exact(&mut [0]).unwrap();
        File::options().write(true).open(&path).unwrap().set_len(kept as u64).unwrap();
        io::copy(&mut results, &mut io::sink()).unwrap();
        let output = child.wait_with_output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{command}: {}: {message}", output.status);
        assert!(message.contains("shrinking.pscope: the file shrank"), "{message}");
    }
}
