//! Explaining a job takes little memory, and a report that fails does not change how `record` ends.

use std::process::{Command, Stdio};

use poolscope_tests::recording::{Scratch, installed, number};
use poolscope_tests::{Outcome, binary, compile};

/// Runs `poolscope` with these words, and returns its peak RSS in MiB.
fn peak_mib(scratch: &Scratch, line: &str) -> i64 {
    let mut command = Command::new(binary("poolscope"));
    command.args(line.split(' ')).current_dir(scratch.path()).env("RAYON_NUM_THREADS", "2");
    let child = command.stdout(Stdio::null()).spawn().unwrap().id() as i32;
    // SAFETY: zeroes are a valid `rusage`, and both results are writable.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: as above.
    assert_eq!(unsafe { libc::wait4(child, &mut status, 0, &mut usage) }, child);
    assert_eq!(status, 0, "{line}");
    usage.ru_maxrss >> 10
}

fn drafts(scratch: &Scratch) -> usize {
    let is_draft =
        |path: &&std::path::PathBuf| path.file_name().unwrap().to_string_lossy().starts_with('.');
    scratch.files().iter().filter(is_draft).count()
}

#[test]
fn a_million_blocks_are_explained_without_listing_them() {
    let scratch = Scratch::default();
    scratch.record("", compile("many_blocks.c"), &["1000000"]).exits(0);
    // `blocks` lists every block, and so is the slow and obvious witness.
    let listed = scratch.poolscope("blocks run --at peak --json").exits(0).json();
    let why = scratch.poolscope("why run --pool heap --json").exits(0).json();
    assert_eq!(why["peak"]["parts"]["live_bytes"], listed["requested_bytes"]);
    assert!(number(&why["peak"]["parts"]["rounding_bytes"]) > 4_000_000);
    let listing_mib = peak_mib(&scratch, "blocks run --at peak");
    let explaining_mib = peak_mib(&scratch, "why run");
    assert!(explaining_mib < listing_mib / 2, "{explaining_mib} against {listing_mib} MiB");
    let reporting_mib = peak_mib(&scratch, "report run -o page.html");
    assert!(reporting_mib < listing_mib, "{reporting_mib} against {listing_mib} MiB");
}

#[test]
fn record_ends_as_its_command_did_when_the_report_is_killed() {
    let (scratch, Some(prlimit)) = (Scratch::default(), installed("prlimit")) else { return };
    // The report inherits this limit from `record`, and its first file goes past it.
    let script = format!("{} --pid $PPID --fsize=1000 --core=0; exit 7", prlimit.display());
    scratch.record("--report", "sh", &["-c", &script]).exits(7).remarks("could not be finished");
    assert_eq!(drafts(&scratch), 0);
}

#[test]
fn record_ends_as_its_command_did_when_the_report_lacks_memory() {
    let scratch = Scratch::default();
    let script = r#"ulimit -c 0 -v 150000; "$0" record --report -o run -- "$1" 500000 2>/dev/null"#;
    let mut shell = Command::new("bash");
    shell.args(["-c", script]).arg(binary("poolscope")).arg(compile("many_blocks.c"));
    Outcome::of(shell.current_dir(scratch.path())).exits(0);
    assert_eq!((scratch.allocations_of(9), drafts(&scratch)), (250_000, 0));
}
