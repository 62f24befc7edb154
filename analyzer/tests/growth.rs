//! The format can grow, and so can a trace: this build reads what it knows of a newer trace, and
//! reads a running one further without starting over.

use std::fs;
use std::path::Path;
use std::process::Command;

use poolscope::schema::fact::{Contents, Description};
use poolscope::schema::note::{Basis, Pool};
use poolscope::schema::record::{self, FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};
use poolscope::schema::spool::{Progress, encode_note};
use poolscope::schema::{
    Body, Columns, Event, Fact, FactNote, Kind, Note, PoolId, Shape, Summary, Totals, TraceWriter,
};
use poolscope::trace::{SteppedOver, Trace};

fn pool(id: u8, name: &str, basis: Basis) -> Note {
    let pool = Pool { id: PoolId(id), name: name.to_owned(), basis, ..Pool::default() };
    Note::at(0, Body::Pool(Box::new(pool)))
}

/// Chunks of ten events, in which those that `is_failure` picks are failures and the rest allocate.
fn records(is_failure: impl Fn(u64) -> bool) -> (Vec<(RecordKind, Vec<u8>)>, Vec<Event>) {
    let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(10);
    writer.note(&pool(0, "heap", Basis::Summed)).unwrap();
    let mut totals = Totals::default();
    let event = |seq| {
        let kind = if is_failure(seq) { Kind::Failed } else { Kind::Allocate };
        let shape = Shape::new(PoolId(0), kind, 100 + seq);
        totals = totals.after(&shape);
        let (address, time_us) = (Some(4096 * (seq + 1)), Some(1000 * seq));
        let event = Event { seq, shape, totals, address, time_us, ..Event::default() };
        writer.event(&event).unwrap();
        event
    };
    let events = (0..40).map(event).collect();
    let file = writer.finish().unwrap();
    let (mut rest, mut records) = (&file[FILE_HEADER_BYTES..], Vec::new());
    while let Ok(header) = Header::parse(rest) {
        let (payload, after) = rest[RECORD_HEADER_BYTES..].split_at(header.payload_bytes);
        records.push((header.kind, payload.to_vec()));
        rest = after;
    }
    (records, events)
}

fn file_of(records: &[(RecordKind, Vec<u8>)]) -> Vec<u8> {
    let mut file = Vec::new();
    record::append_file_header(&mut file);
    records
        .iter()
        .for_each(|(kind, payload)| record::append(&mut file, *kind, |out| out.extend(payload)));
    file
}

fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

fn split_frame(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes[4..].split_at(u32::from_le_bytes(bytes[..4].try_into().unwrap()) as usize)
}

/// The chunk as a later version would write it if its failures were events of kind 9.
fn with_newer_kind(chunk: &[u8]) -> Vec<u8> {
    let mut summary = Summary::decode(chunk).unwrap();
    summary.pools[0].counts[Kind::Failed as usize] = 0;
    let mut outline = Vec::new();
    summary.append_outline(&mut outline);
    let (packed, other_columns) = split_frame(&split_frame(chunk).1[1..]);
    let mut shapes = zstd::decode_all(packed).unwrap();
    let count = usize::from(shapes[0] >> 1);
    let kinds = &mut shapes[1 + count..1 + 2 * count];
    kinds.iter_mut().filter(|kind| **kind == Kind::Failed as u8).for_each(|kind| *kind = 9);
    let shapes = framed(&zstd::bulk::compress(&shapes, 1).unwrap());
    [&outline[RECORD_HEADER_BYTES..], &[0], &shapes, other_columns].concat()
}

/// Every third event is of a newer kind, and so is the whole of the second chunk.
fn newer_trace() -> (Vec<u8>, Vec<Event>) {
    let (mut records, mut events) = records(|seq| seq % 3 == 0 || (10..20).contains(&seq));
    for (_, chunk) in records.iter_mut().filter(|(kind, _)| *kind == RecordKind::CHUNK) {
        *chunk = with_newer_kind(chunk);
    }
    events.retain(|event| event.shape.kind == Kind::Allocate);

    let mut newer_basis = encode_note(&pool(1, "arena", Basis::UntilTensors));
    let basis = newer_basis.iter().position(|&byte| byte == 4).unwrap();
    newer_basis[basis] = 99;
    let (newer_note, newer_fact) = ([0, 0, 0, 200, 7, 7], [0, 0, 0, 18, 200, 7]);
    let notes = [framed(&newer_basis), framed(&newer_note), framed(&newer_fact)].concat();
    records.splice(1..1, [(RecordKind::NOTES, notes), (RecordKind(77), vec![1, 2, 3])]);
    (file_of(&records), events)
}

fn events_of(trace: &Trace) -> Vec<Event> {
    let mut events = Vec::new();
    trace.for_each_event(0..u64::MAX, Columns::ALL, |event| events.push(*event));
    events
}

#[test]
fn a_newer_trace_gives_all_that_is_known_and_counts_the_rest() {
    let (bytes, known) = newer_trace();
    let trace = Trace::from_bytes(Path::new("newer"), bytes).unwrap();
    assert_eq!((events_of(&trace), trace.damage()), (known, Vec::new()));
    assert_eq!(trace.meta().pool(PoolId(1)).unwrap().name, "arena");
    let pools = vec!["arena".to_owned()];
    let expected = SteppedOver { events: 21, notes: 2, records: 1, pools, ..Default::default() };
    assert_eq!(trace.stepped_over(), &expected);
}

#[test]
fn every_command_says_that_it_stepped_over_something_and_so_does_a_copy() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("newer.pscope"), newer_trace().0).unwrap();
    for command in [
        "summary newer.pscope",
        "table newer.pscope",
        "plot newer.pscope -o chart.svg",
        "blocks newer.pscope",
        "top newer.pscope --by size",
        "why newer.pscope",
        "trend newer.pscope",
        "report newer.pscope -o page.html",
        "export newer.pscope --format perfetto -o newer.pftrace",
        "convert newer.pscope -o copy.pscope",
        "summary copy.pscope",
    ] {
        let mut poolscope = Command::new(env!("CARGO_BIN_EXE_poolscope"));
        let output = poolscope.current_dir(&directory).args(command.split(' ')).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains("a newer poolscope"), "{command}: {said}");
    }
}

#[test]
fn a_stored_description_overrides_the_name_and_nested_pools_count_once() {
    let outermost = |heap_basis| {
        let mut writer = TraceWriter::new(Vec::new());
        for (id, name) in (0..).zip(["heap", "cpu", "gpu:0", "gpu:fake", "arena"]) {
            writer.note(&pool(id, name, if id == 0 { heap_basis } else { Basis::Summed })).unwrap();
        }
        let mut on_host = Description::default();
        (on_host.pool, on_host.contents) = (PoolId(3), Contents::Other);
        writer.fact(&FactNote::at(0, Fact::Description(on_host))).unwrap();
        let trace = Trace::from_bytes(Path::new("pools"), writer.finish().unwrap()).unwrap();
        trace.meta().outermost_host_pools().map(|pool| pool.name.clone()).collect::<Vec<_>>()
    };
    assert_eq!(outermost(Basis::Summed), ["heap", "gpu:fake", "arena"]);
    assert_eq!(outermost(Basis::UntilTensors), ["heap", "cpu", "gpu:fake", "arena"]);
}

/// The file as the sealer leaves it after each commit, and its events.
fn commits(is_failure: impl Fn(u64) -> bool) -> (Vec<Vec<u8>>, Vec<Event>) {
    let (records, events) = records(is_failure);
    let (mut file, mut stages) = (file_of(&[]), Vec::new());
    for (kind, payload) in records.into_iter().filter(|(kind, _)| *kind != RecordKind::END) {
        record::append(&mut file, kind, |out| out.extend(payload));
        if kind == RecordKind::CHUNK {
            let next_seq = 10 * (stages.len() as u64 + 1);
            Progress { next_seq, ..Progress::default() }.append(&mut file);
            stages.push(file.clone());
        }
    }
    (stages, events)
}

fn replace(path: &Path, bytes: &[u8]) {
    let draft = path.with_extension("new");
    fs::write(&draft, bytes).unwrap();
    fs::rename(draft, path).unwrap();
}

#[test]
fn reading_further_equals_opening_anew_wherever_the_file_ends() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("growing.pscope");
    let whole = commits(|_| false).0.pop().unwrap();
    replace(&path, &whole[..FILE_HEADER_BYTES]);
    let mut trace = Trace::open(&path).unwrap();
    for length in FILE_HEADER_BYTES..=whole.len() {
        replace(&path, &whole[..length]);
        trace = trace.read_further().unwrap();
        let anew = Trace::open(&path).unwrap();
        assert_eq!((events_of(&trace), trace.damage()), (events_of(&anew), anew.damage()));
    }
    assert_eq!(events_of(&trace).len(), 40);
}

#[test]
fn reading_further_verifies_only_what_is_new_unless_the_file_was_rewritten() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("growing.pscope");
    let (stages, events) = commits(|_| false);
    replace(&path, &stages[2]);
    let earlier = Trace::open(&path).unwrap();

    // A wrong checksum in the first commit shows whether that commit is verified again.
    let mut grown = stages[3].clone();
    grown[stages[0].len() - 1] ^= 1;
    replace(&path, &grown);
    let further = earlier.read_further().unwrap();
    assert_eq!(events_of(&further), events);
    assert_eq!(further.damage().len() + 1, Trace::open(&path).unwrap().damage().len());

    let (other_stages, other_events) = commits(|seq| seq == 2);
    replace(&path, &other_stages[3]);
    assert_eq!(events_of(&earlier.read_further().unwrap()), other_events);
}
