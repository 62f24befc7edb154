//! What `summary`, `plot` and `table` do with input and output that are not as they should be.

use std::fs;
use std::process::{Command, Stdio};

use poolscope_schema::note::{Gap, Process, Sample};
use poolscope_schema::{Body, Kind};
use poolscope_tests::binary;
use poolscope_tests::viewed::*;

const COMMANDS: [&str; 3] = ["summary", "table", "plot -o out.svg"];

#[test]
fn unusable_input_gets_its_cause_and_a_next_step() {
    let directory = directory();
    let mut newer = fs::read(directory.path().join("t.pscope")).unwrap();
    newer[8] += 1;
    fs::write(directory.path().join("newer.pscope"), newer).unwrap();
    fs::write(directory.path().join("empty.pscope"), "").unwrap();
    fs::write(directory.path().join("noise.bin"), [0, 159, 3, 250].repeat(50)).unwrap();
    fs::create_dir(directory.path().join("bare")).unwrap();
    for command in COMMANDS {
        for (arguments, cause) in [
            ("absent.pscope", "cannot read absent.pscope"),
            ("empty.pscope", "empty"),
            ("noise.bin", "cannot read noise.bin"),
            ("newer.pscope", "upgrade"),
            ("bare", "bare has no traces"),
            ("t.pscope --pool gpu:1", "its pools are: heap, gpu:0"),
            ("t.pscope --phase nap", "forward, backward"),
            ("t.pscope --step 5", "its steps run from 0 to 1"),
            ("t.pscope --stream 1", "has no streams"),
            ("t.pscope --size 1GiB..", "no event that the filters select (size from 1 GiB)"),
            ("t.pscope --seq 100..", "its ids run from 0 to 6"),
        ] {
            let outcome = run(&directory, &format!("{command} {arguments}"))
                .exits(2)
                .remarks(cause)
                .remarks("help: ");
            assert_eq!(outcome.stdout, "");
        }
        run(&directory, &format!("{command} t.pscope --seq 9..1"))
            .exits(2)
            .remarks("lower end first");
    }
    assert!(!directory.path().join("out.svg").exists());
}

#[test]
fn a_cut_or_damaged_trace_gives_what_is_intact() {
    let directory = directory();
    let whole = fs::read(directory.path().join("t.pscope")).unwrap();
    let rows = run(&directory, "table t.pscope").exits(0).stdout;
    let mut row_counts = std::collections::BTreeSet::new();
    for at in (24..whole.len()).step_by(41) {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x55;
        for broken in [&whole[..at], &flipped] {
            fs::write(directory.path().join("b.pscope"), broken).unwrap();
            let [_, table, _] = COMMANDS.map(|command| {
                run(&directory, &format!("{command} b.pscope"))
                    .exits(3)
                    .remarks("b.pscope is damaged")
            });
            // The pools' names may have been lost with the notes.
            let rest = |row: &str| row.split_once('\t').unwrap().1.to_owned();
            assert!(table.stdout.lines().all(|row| rows.contains(&rest(row))), "{}", table.stdout);
            row_counts.insert(table.stdout.lines().count() - 1);
        }
    }
    assert!(row_counts.is_superset(&[0, 3, 4, 7].into()), "{row_counts:?}");
}

#[test]
fn outputs_never_replace_an_input_or_a_trace_and_leave_nothing_half_done() {
    let directory = directory();
    run(&directory, "table t.pscope -o t.tsv").exits(0);
    fs::copy(directory.path().join("t.pscope"), directory.path().join("renamed")).unwrap();
    let before = read(&directory, "t.tsv");
    for command in ["summary", "table"] {
        run(&directory, &format!("{command} t.tsv -o ./t.tsv")).exits(2).remarks("it is an input");
        run(&directory, &format!("{command} t.tsv -o renamed"))
            .exits(2)
            .remarks("it is an existing trace");
        run(&directory, &format!("{command} t.pscope --size 9G -o t.tsv")).exits(2);
        run(&directory, &format!("{command} t.pscope -o no/such.tsv"))
            .exits(2)
            .remarks("cannot write no/such.tsv");
    }
    run(&directory, "plot t.pscope -o no/such.png").exits(2).remarks("cannot write no/such.png");
    run(&directory, "plot t.pscope -o t.jpg").exits(2).remarks("PNG or SVG");
    assert_eq!(read(&directory, "t.tsv"), before);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 3);
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let directory = directory();
    for command in ["summary", "summary --json", "table"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut poolscope = Command::new(binary("poolscope"));
        poolscope.current_dir(&directory).args(command.split(' ')).arg("t.pscope");
        let output = poolscope.stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    }
}

#[test]
fn odd_text_stays_text_and_odd_numbers_do_no_harm() {
    let directory = tempfile::tempdir().unwrap();
    let odd = "=1+1\t\x1b[2J\n\u{9b}<script>|".to_owned();
    let labels = vec![(odd.clone(), odd.clone())];
    let mut script =
        Script::new(&[&odd], Process { command: vec![odd.clone()], labels, ..Process::default() });
    script
        .begin(1, &odd, None)
        .begin(2, "step", Some(u64::MAX))
        .note(Body::Mark { name: odd.clone() });
    script.note(Body::Remark { text: odd.clone() });
    script.note(Body::Sample(Box::new(Sample { rss_bytes: Some(u64::MAX), ..Sample::default() })));
    for kind in Kind::ALL {
        script.event(0, kind, u64::MAX).event(0, kind, 0).event(0, kind, 1 << 63);
    }
    script.note(Body::Gap(Gap { events: Some(u64::MAX), cause: odd.clone() })).seq = u64::MAX - 1;
    script.event(0, Kind::Allocate, 1).note(Body::Error {
        type_name: odd.clone(),
        message: odd,
        span: None,
    });
    script.save(None, directory.path().join("t.pscope"));

    for command in [
        "summary --lifetimes",
        "summary --json",
        "summary --format markdown",
        "summary --format tsv --size 1..",
        "table --columns all",
        "table --samples",
        "plot -o out.png",
        "plot --ranks -o ranks.svg",
        "plot --samples --log -o out.svg",
    ] {
        let outcome = run(&directory, &format!("{command} t.pscope")).exits(0);
        assert!(!(outcome.stderr + &outcome.stdout).contains(['\x1b', '\u{9b}']), "{command}");
    }
    let table = run(&directory, "table t.pscope").stdout;
    assert!(
        table.lines().skip(1).all(|row| row.starts_with("'=1+1") && row.split('\t').count() == 6)
    );
    let svg = read(&directory, "out.svg");
    assert!(svg.contains("&lt;script&gt;") && !svg.contains("<script") && !svg.contains('\x1b'));
}
