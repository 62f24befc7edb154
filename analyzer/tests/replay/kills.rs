//! Processes that ran out of the host's memory.

use std::path::Path;
use std::process::Command;

use poolscope::diagnose::why::{Cause, Request};
use poolscope::replay::caching::MIB;
use poolscope::schema::note::{Ending, Frame, FrameRef, Pool, Process, Sample, Stack, StackMode};
use poolscope::schema::{Body, Event, Kind, Note, PoolId, Shape, StackId, Totals, TraceWriter};
use poolscope::trace::Trace;

use crate::job::why;

const OOM_KILL: Ending = Ending::Signalled { signal: 9, out_of_memory: true };

/// What a process gains each second, in MiB.
#[derive(Clone, Copy, Default)]
struct Growth {
    live: u64,
    idle: u64,
    mapped: u64,
    neighbours: u64,
}

/// A process that grows under a limit of 1,000 MiB. Its first block is from line 1, the others from 2.
fn process(
    rank: u32,
    growth: Growth,
    seconds: u64,
    refused_mib: Option<u64>,
    ending: Ending,
) -> Vec<u8> {
    let mut writer = TraceWriter::new(Vec::new());
    let mut totals = Totals { reserved_bytes: Some(0), ..Default::default() };
    let heap = Pool {
        name: "heap".into(),
        allocator: "glibc".into(),
        opening: totals,
        stacks: StackMode::All,
        ..Default::default()
    };
    let process = Process { rank: Some(rank), start_unix_us: Some(1 << 50), ..Default::default() };
    let mut bodies = vec![Body::Process(Box::new(process)), Body::Pool(Box::new(heap))];
    for id in [1, 2] {
        bodies.push(Body::Frame(Frame {
            id,
            function: "load".into(),
            file: "cache.c".into(),
            line: Some(id),
        }));
        bodies.push(Body::Stack(Stack {
            id: StackId(id),
            frames: vec![FrameRef::Source(id)],
            truncated: false,
        }));
    }
    bodies.into_iter().for_each(|body| writer.note(&Note::at(0, body)).unwrap());
    let at =
        |seq, second: u64, body| Note { time_us: Some(second * 1_000_000), ..Note::at(seq, body) };
    for seq in 0..seconds {
        let shape = Shape::new(
            PoolId(0),
            Kind::Allocate,
            if seq == 0 { 40 * MIB } else { growth.live * MIB + 16 },
        );
        totals = totals.after(&shape);
        let reserved_bytes = totals.allocated_bytes + seq * growth.idle * MIB;
        totals.reserved_bytes = Some(reserved_bytes);
        let (address, stack) = (Some((seq + 1) << 32), Some(StackId(1 + u32::from(seq > 0))));
        writer
            .event(&Event {
                seq,
                shape,
                totals,
                address,
                stack,
                time_us: Some(seq * 1_000_000),
                ..Default::default()
            })
            .unwrap();
        let rss_bytes = reserved_bytes + seq * growth.mapped * MIB;
        let sample = Sample {
            rss_bytes: Some(rss_bytes),
            cgroup_used_bytes: Some(rss_bytes + seq * growth.neighbours * MIB),
            cgroup_limit_bytes: Some(1000 * MIB),
            machine_total_bytes: Some(64_000 * MIB),
            ..Default::default()
        };
        writer.note(&at(seq + 1, seq, Body::Sample(Box::new(sample)))).unwrap();
    }
    if let Some(mib) = refused_mib {
        let shape = Shape::new(PoolId(0), Kind::Failed, mib * MIB);
        writer
            .event(&Event {
                seq: seconds,
                shape,
                totals,
                time_us: Some(seconds * 1_000_000),
                ..Default::default()
            })
            .unwrap();
    }
    writer.note(&at(writer.next_seq(), seconds, Body::Ending(ending))).unwrap();
    writer.finish().unwrap()
}

fn open(bytes: Vec<u8>) -> Trace {
    Trace::from_bytes(Path::new("made"), bytes).unwrap()
}

#[test]
fn a_kill_is_put_down_to_what_took_the_memory() {
    let none = Growth::default();
    for (growth, cause, words) in [
        (Growth { live: 32, ..none }, Cause::Exhausted, "live blocks in heap"),
        (Growth { live: 2, idle: 30, ..none }, Cause::Fragmented, "not given back"),
        (Growth { live: 2, mapped: 30, ..none }, Cause::OutsidePool, "was not in heap"),
        (Growth { live: 2, neighbours: 30, ..none }, Cause::OutsidePool, "others held"),
        (Growth { live: 2, ..none }, Cause::Unknown, "far below the limit"),
    ] {
        let (report, text) =
            why(&open(process(0, growth, 30, None, OOM_KILL)), &Request::default());
        let kill = report.kill.unwrap();
        assert_eq!(
            (kill.cause, kill.limit_bytes, kill.limit_is_cgroup),
            (cause, Some(1000 * MIB), true)
        );
        assert_eq!(
            (kill.grew[0].name.as_str(), kill.grew[0].blocks, kill.grew.len()),
            ("load (cache.c:2)", 10, 1)
        );
        assert!(text.contains(words) && text.contains("OOM killer"));
    }
}

#[test]
fn a_kill_far_from_the_limit_is_not_blamed_on_memory() {
    let ending = Ending::Signalled { signal: 15, out_of_memory: false };
    let (report, text) =
        why(&open(process(0, Growth::default(), 5, None, ending)), &Request::default());
    assert_eq!(report.kill.unwrap().cause, Cause::Unknown);
    assert!(text.contains("SIGTERM") && text.contains("Nothing shows that memory ran out"));
}

#[test]
fn a_refused_malloc_is_judged_against_the_limit() {
    for (mib, cause) in [(5000, Cause::Exhausted), (50, Cause::Unknown)] {
        let trace = open(process(0, Growth::default(), 3, Some(mib), Ending::Exited { code: 1 }));
        let (report, text) = why(&trace, &Request::default());
        assert_eq!(report.ooms[0].verdict.cause, cause);
        assert!(text.contains("No settings were tried"));
        let (told, _) =
            why(&trace, &Request { device_bytes: Some(2000 * MIB), ..Default::default() });
        assert_eq!(told.ooms[0].verdict.cause, cause);
    }
}

#[test]
fn a_run_is_explained_by_the_process_that_failed_first() {
    let run = tempfile::tempdir().unwrap();
    let term = Ending::Signalled { signal: 15, out_of_memory: false };
    for (rank, live, seconds, ending) in [
        (0, 30, 29, OOM_KILL),
        (1, 30, 31, term),
        (2, 20, 25, OOM_KILL),
        (3, 1, 2, Ending::Exited { code: 0 }),
    ] {
        let bytes = process(rank, Growth { live, ..Default::default() }, seconds, None, ending);
        std::fs::write(run.path().join(format!("rank{rank}.pscope")), bytes).unwrap();
    }
    let ask = |more: &[&str]| {
        let output = Command::new(env!("CARGO_BIN_EXE_poolscope"))
            .arg("why")
            .arg(run.path())
            .args(more)
            .output()
            .unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    let report: serde_json::Value = serde_json::from_str(&ask(&["--json"])).unwrap();
    assert!(report["path"].as_str().unwrap().ends_with("rank2.pscope"));
    let ranks: Vec<_> = report["failed_processes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|p| p["rank"].as_u64().unwrap())
        .collect();
    assert_eq!(ranks, [2, 0, 1]);
    println!("{}", ask(&[]));
    assert!(
        ask(&[]).contains("3 processes failed")
            && ask(&["--process", "rank:1"]).contains("SIGTERM")
    );
}
