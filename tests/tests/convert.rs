//! `poolscope convert`: whole copies, filtered ones that own up to it, and scrubbed ones.

use poolscope_schema::chunk::BatchBuilder;
use poolscope_schema::note::{
    Block, Checkpoint, CheckpointReason, Frame, FrameRef, Gap, Module, Pool, Process, Stack,
};
use poolscope_schema::{
    Body, Event, Kind, Note, PoolId, Shape, StackId, Summary, Totals, TraceWriter,
};
use poolscope_tests::imported::{Contents, convert, import, refused};
use poolscope_tests::poolscope;

/// Pool 0 allocates 100 bytes at each even id and frees nothing. Pool 1 has the odd ids.
fn events(count: u64) -> Vec<Event> {
    let event = |seq: u64| {
        let (pool, size) = (seq % 2, if seq.is_multiple_of(2) { 100 } else { 7 });
        Event {
            seq,
            shape: Shape::new(PoolId(pool as u8), Kind::Allocate, size),
            totals: Totals { allocated_bytes: (seq / 2 + 1) * size, ..Default::default() },
            address: Some(4096 + seq * 128),
            time_us: Some(seq * 1000),
            thread: Some(1),
            ..Default::default()
        }
    };
    (0..count).map(event).collect()
}

/// The first `outlined` events become an outline.
fn trace(events: &[Event], outlined: usize, notes: &[Note]) -> Vec<u8> {
    let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(8);
    for (id, name) in [(0, "heap"), (1, "arena")] {
        let pool = Pool { id: PoolId(id), name: name.to_owned(), ..Default::default() };
        writer.note(&Note::at(0, Body::Pool(Box::new(pool)))).unwrap();
    }
    notes.iter().for_each(|note| writer.note(note).unwrap());
    if outlined > 0 {
        let mut builder = BatchBuilder::default();
        events[..outlined].iter().for_each(|event| builder.push(event));
        writer.outline(&Summary::of(builder.batch())).unwrap();
    }
    events[outlined..].iter().for_each(|event| writer.event(event).unwrap());
    writer.finish().unwrap()
}

fn span(id: u64, name: &str, from: u64, to: u64) -> [Note; 2] {
    let begin = Body::SpanBegin { id, name: name.to_owned(), step: None, thread_only: false };
    [Note::at(from, begin), Note::at(to, Body::SpanEnd { id })]
}

/// A trace whose budget left an outline of ten events, and which lost events at its end.
fn budgeted() -> Vec<u8> {
    let block = |n: u64| Block { address: 4096 + n * 256, block_bytes: 100, ..Default::default() };
    let blocks = (0..5).map(block).collect();
    let held = Checkpoint { reason: CheckpointReason::Budget, blocks, ..Default::default() };
    let gap = Gap { events: Some(3), cause: "a full disk".to_owned() };
    let notes = [Note::at(10, Body::Checkpoint(Box::new(held))), Note::at(40, Body::Gap(gap))];
    trace(&events(40), 10, &notes)
}

#[test]
fn a_plain_copy_keeps_events_outlines_checkpoints_and_gaps() {
    assert_eq!(import(budgeted(), &[]), Contents::of(&budgeted()));
}

#[test]
fn a_range_opens_with_what_was_live_and_declares_both_cuts() {
    let phases = [span(1, "load", 0, 10), span(2, "train", 10, 30), span(3, "save", 30, 40)];
    let copy = import(trace(&events(40), 0, &phases.concat()), &["--seq", "13..20"]);
    assert_eq!(copy.events, events(40)[13..=20]);
    assert_eq!(copy.gaps(), [(0, Some(13)), (21, Some(19))]);
    assert_eq!(
        copy.pools().iter().map(|p| p.opening.allocated_bytes).collect::<Vec<_>>(),
        [700, 42]
    );
    assert_eq!(copy.checkpoint(CheckpointReason::Opening, 0).blocks().len(), 13);
    assert_eq!(copy.spans(), ["train 10..30"]);
    assert!(copy.remarks().contains("filtered by seq 13 to 20, which left out 32 events"));
}

#[test]
fn the_blocks_of_a_range_are_those_of_the_original() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("a.pscope"), budgeted()).unwrap();
    let run = |args: &str| poolscope(&directory, args.split(' '));
    run("convert a.pscope --seq 20..30 -o b.pscope").exits(0).remarks("with 11 of 40 events");
    let top = |file: &str| run(&format!("top {file} --pool heap --at 26 --json")).exits(0);
    let (original, copy) = (top("a.pscope"), top("b.pscope").remarks("left out by a filter"));
    assert_eq!(original.json()["sites"][0]["bytes"], 1400);
    assert_eq!(copy.json()["sites"], original.json()["sites"]);
    assert!(!copy.stderr.contains("missing before this moment"), "{}", copy.stderr);

    run("convert a.pscope -o b.pscope").exits(2).remarks("an existing trace");
    run("convert a.pscope -o a.pscope").exits(2).remarks("an input");
    run("convert a.pscope --seq 500.. -o c.pscope").exits(2).remarks("seq from 500");
    assert_eq!(directory.path().read_dir().unwrap().count(), 2);
}

#[test]
fn one_pool_is_whole_without_the_others() {
    let copy = import(budgeted(), &["--pool", "arena"]);
    assert!(copy.events.iter().eq(events(40)[10..].iter().filter(|event| event.seq % 2 == 1)));
    assert_eq!((copy.outlines[0].events, copy.outlines[0].pools.len()), (5, 1));
    assert_eq!((copy.pools().len(), copy.gaps()), (1, vec![(40, Some(3))]));
    assert_eq!(copy.checkpoint(CheckpointReason::Budget, 10).blocks().len(), 0);
}

#[test]
fn an_outline_that_a_filter_would_divide_becomes_a_gap() {
    let copy = import(budgeted(), &["--seq", "5.."]);
    assert_eq!((copy.outlines.len(), copy.gaps()), (0, vec![(0, Some(10)), (40, Some(3))]));
    assert_eq!(copy.pools()[0].opening.allocated_bytes, 500);
    assert_eq!(import(budgeted(), &["--seq", "..15"]).outlines.len(), 1);
}

#[test]
fn events_cut_from_the_middle_are_gaps_however_many() {
    let few = import(trace(&events(5), 0, &[]), &["--size", "100"]);
    assert_eq!(
        (few.allocated(), few.gaps()),
        (vec![100, 200, 300], vec![(1, Some(1)), (3, Some(1))])
    );
    let many = import(trace(&events(1001), 0, &[]), &["--size", "100"]);
    assert_eq!((many.events.len(), many.gaps()), (501, vec![(1, None)]));
    assert!(many.remarks().contains("left out 500 events"));
}

#[test]
fn damage_becomes_a_gap_in_the_copy() {
    let whole = trace(&events(40), 0, &[]);
    let output = convert(&whole[..whole.len() - 30], &[]);
    assert_eq!(output.status.code(), Some(3));
    let copy = Contents::of(&output.stdout);
    assert_eq!((copy.events.len(), copy.gaps()), (32, vec![(32, None)]));
}

#[test]
fn a_series_is_cut_by_time() {
    let table = "time_s,rss_bytes\n0,5\n1,6\n2,7\n";
    assert_eq!(import(table, &["--time", "1s.."]).sizes(), [6, 7]);
    refused(table, &["--size", "6.."], "no events at all");
}

#[test]
fn scrubbing_leaves_no_name_anywhere() {
    let pairs = |pairs: &[(&str, &str)]| pairs.iter().map(|p| (p.0.into(), p.1.into())).collect();
    let process = Process {
        command: vec!["python".into(), "--token=s3cret".into()],
        executable: "/opt/mallory/bin/python".into(),
        working_directory: "/home/mallory/hidden".into(),
        host: "tower9.example.org".into(),
        run_id: "tower9-17".into(),
        environment: pairs(&[("API_KEY", "s3cret"), ("LOGNAME", "trent")]),
        labels: pairs(&[("model", "bert"), ("data", "/mnt/hidden/set.bin"), ("owner", "peggy")]),
        pid: Some(17),
        ..Default::default()
    };
    let frame = |id, file: &str| {
        Body::Frame(Frame { id, function: "f".into(), file: file.into(), line: Some(3) })
    };
    let frames = vec![FrameRef::Source(0), FrameRef::Source(1)];
    let bodies = [
        Body::Process(Box::new(process)),
        frame(0, "/scratch/hidden/env/lib/python3.12/site-packages/torch/nn.py"),
        frame(1, "C:\\Users\\Victor\\hidden\\train.py"),
        Body::Stack(Stack { id: StackId(0), frames, truncated: false }),
        Body::Module(Module { id: 0, path: "/srv/hidden/app".into(), build_id: vec![1] }),
        Body::Remark { text: "cannot open /srv/hidden/app on TOWER9".into() },
        Body::Label { key: "hostname".into(), value: "elsewhere".into() },
        Body::Label { key: "note".into(), value: "for trent and victor".into() },
        Body::Mark { name: "saved /home/mallory/hidden/1.pt".into() },
        Body::Error {
            type_name: "OSError".into(),
            message: "peggy may not write".into(),
            span: None,
        },
    ];
    let original = trace(&events(4), 0, &bodies.map(|body| Note::at(0, body)));
    let copy = import(&original, &["--scrub"]);
    let text = |contents: &Contents| format!("{:?}", contents.notes).to_lowercase();
    let (before, after) = (text(&Contents::of(&original)), text(&copy));
    for secret in ["mallory", "hidden", "tower9", "s3cret", "trent", "peggy", "victor", "elsewhere"]
    {
        assert!(before.contains(secret) && !after.contains(secret), "{secret}: {after}");
    }
    let kept = ["f /.../site-packages/torch/nn.py 3", "f /.../train.py 3"];
    assert_eq!(
        (copy.frames(Some(StackId(0))), &copy.events),
        (kept.map(String::from).into(), &events(4))
    );
    assert_eq!(copy.process().labels, pairs(&[("model", "bert"), ("data", "/.../set.bin")]));
    assert_eq!(copy.process().pid, Some(17));
}
