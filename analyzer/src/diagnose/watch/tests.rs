use std::io::Write;
use std::path::Path;

use poolscope_schema::note::{Pool, Process, Sample};
use poolscope_schema::record::{self, FILE_HEADER_BYTES};
use poolscope_schema::spool::Progress;
use poolscope_schema::{Body, Event, Kind, Note, Shape, Totals, TraceWriter};
use proptest::prelude::*;

use super::*;
use crate::trace::Trace;
use crate::units::MIB;

/// A running process that has climbed by `pace` MiB a second for 100 s, to 100 times that. Its
/// cgroup of 1,000 MiB has 700 MiB in use.
fn climbing(run_id: &str, pace: u64) -> Glance {
    let mut writer = TraceWriter::new(Vec::new());
    let process = Process { run_id: run_id.into(), start_unix_us: Some(0), ..Process::default() };
    writer.note(&Note::at(0, Body::Process(Box::new(process)))).unwrap();
    for second in 0..=100 {
        let sample = Sample {
            rss_bytes: Some(second * pace * MIB),
            cgroup_used_bytes: Some(700 * MIB),
            cgroup_limit_bytes: Some(1000 * MIB),
            machine_used_bytes: Some(2000 * MIB),
            machine_total_bytes: Some(4000 * MIB),
            ..Sample::default()
        };
        let note = Note::at(0, Body::Sample(Box::new(sample)));
        writer.note(&Note { time_us: Some(second * 1_000_000), ..note }).unwrap();
    }
    let trace = Trace::from_bytes(Path::new("trace"), writer.finish().unwrap()).unwrap();
    let mut glance = Glance::all(&trace).remove(0);
    glance.status = Status::Running;
    glance
}

#[test]
fn workers_that_share_a_cgroup_fill_it_together_and_the_fastest_leads() {
    let glances = [climbing("a", 1), climbing("a", 0), climbing("b", 1), climbing("a", 2)];
    let watched = glances.iter().map(|own| Watched::new(Path::new(""), own, None, None));
    let view = View::new(watched.collect(), Vec::new(), 100_000_000);
    let row = |own: &Watched| {
        let seconds = own.time_left.as_ref().map(|left| (left.time_us as f64 / 1e6).round() as u64);
        (own.bytes.unwrap() / MIB, seconds)
    };
    let rows: Vec<_> = view.processes.iter().map(row).collect();
    assert_eq!(rows, [(200, Some(100)), (100, Some(100)), (100, Some(300)), (0, None)]);
}

#[test]
fn a_reading_after_the_last_sample_counts_towards_the_cgroup() {
    let mut glance = climbing("a", 1);
    glance.add_reading(105_000_000, 150 * MIB);
    let limit = Limit { kind: LimitKind::Cgroup, bytes: 1000 * MIB, used_bytes: 750 * MIB };
    assert_eq!(glance.limit(None), Some(limit));
}

fn gpu() -> Note {
    let pool = Pool { name: "gpu:0".into(), capacity_bytes: Some(1000 * MIB), ..Pool::default() };
    Note::at(0, Body::Pool(Box::new(pool)))
}

/// Takes one more MiB of the GPU in each of 200 seconds, while RSS only wavers.
fn fill_gpu(mut writer: TraceWriter<Vec<u8>>) -> Vec<u8> {
    let (mut totals, shape) =
        (Totals::default(), Shape::new(Default::default(), Kind::Allocate, MIB));
    for seq in 0..200 {
        let time_us = Some(seq * 1_000_000);
        totals = totals.after(&shape);
        writer.event(&Event { seq, shape, totals, time_us, ..Event::default() }).unwrap();
        let sample = Sample { rss_bytes: Some(50 * MIB + seq % 7), ..Sample::default() };
        writer
            .note(&Note { time_us, ..Note::at(seq + 1, Body::Sample(Box::new(sample))) })
            .unwrap();
    }
    writer.finish().unwrap()
}

#[test]
fn a_pool_that_runs_out_before_the_process_sets_the_time_left() {
    let mut writer = TraceWriter::new(Vec::new());
    writer.note(&gpu()).unwrap();
    let trace = Trace::from_bytes(Path::new("trace"), fill_gpu(writer)).unwrap();
    let (mut glance, (_, findings)) =
        (Glance::all(&trace).remove(0), Findings::all(&trace, &Question::default()).remove(0));
    glance.status = Status::Running;
    let watched = Watched::new(Path::new(""), &glance, Some(&findings), Some(1000 * MIB));
    let view = View::new(vec![watched], Vec::new(), findings.unix_us + 100_000_000);
    let left = view.processes[0].time_left.clone().unwrap();
    assert_eq!(left.subject.as_deref(), Some("pool gpu:0"));
    assert!(left.time_us.abs_diff(700_000_000) < 20_000_000, "{left:?}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn following_a_trace_in_any_pieces_gives_what_reading_it_whole_does(piece in 1..4000usize) {
        let (mut file, mut start) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
        record::append_file_header(&mut start);
        record::append_notes(&mut start, &[gpu()]);
        Progress::default().append(&mut start);
        file.write_all(&start).unwrap();
        let trace = Trace::open(file.path()).unwrap();
        let (mut followed, mut tail) = (Glance::all(&trace).remove(0), trace.tail().unwrap());

        let rest = fill_gpu(TraceWriter::new(Vec::new()).with_chunk_events(7));
        let (last, rest) = rest[FILE_HEADER_BYTES..].split_last().unwrap();
        for bytes in rest.chunks(piece) {
            file.write_all(bytes).unwrap();
            prop_assert_eq!(followed.follow(&mut tail), Some(0));
        }
        file.write_all(&[*last]).unwrap();
        prop_assert_eq!(followed.follow(&mut tail), None);
        let whole = Glance::all(&Trace::open(file.path()).unwrap()).remove(0);
        prop_assert_eq!(whole.pools[0].allocated_bytes, 200 * MIB);
        prop_assert_eq!((followed.readings, followed.pools), (whole.readings, whole.pools));
    }
}
