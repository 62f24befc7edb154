//! A cut or damaged trace gives everything that is intact, and names the rest.

use std::path::Path;

use poolscope::schema::record::{self, FILE_HEADER_BYTES, RecordKind};
use poolscope::schema::{Body, Columns, Event, Kind, Note, PoolId, Shape, Totals, TraceWriter};
use poolscope::trace::{State, Trace};

const CHUNK_EVENTS: usize = 10;

fn sample() -> (Vec<u8>, Vec<Event>) {
    let mut writer = TraceWriter::new(Vec::new()).with_chunk_events(CHUNK_EVENTS);
    let mut totals = Totals::default();
    let event = |seq| {
        let shape = Shape::new(PoolId(0), Kind::Allocate, 100 + seq);
        totals = totals.after(&shape);
        let event =
            Event { seq, shape, totals, address: Some(4096 * (seq + 1)), ..Default::default() };
        writer.note(&Note::at(seq, Body::Mark { name: format!("mark {seq}") })).unwrap();
        writer.event(&event).unwrap();
        event
    };
    let events = (0..4 * CHUNK_EVENTS as u64).map(event).collect();
    (writer.finish().unwrap(), events)
}

fn read(bytes: &[u8]) -> (Trace, Vec<Event>) {
    let (trace, mut events) =
        (Trace::from_bytes(Path::new("sample"), bytes.to_vec()).unwrap(), Vec::new());
    trace.for_each_event(0..u64::MAX, Columns::ALL, |event| events.push(*event));
    (trace, events)
}

#[test]
fn a_trace_cut_at_any_byte_keeps_its_whole_chunks() {
    let (bytes, all) = sample();
    let mut kept = 0;
    for length in 0..bytes.len() {
        if length < FILE_HEADER_BYTES {
            assert!(Trace::from_bytes(Path::new("sample"), bytes[..length].to_vec()).is_err());
            continue;
        }
        let (trace, events) = read(&bytes[..length]);
        assert!(events.len() == kept || events.len() == kept + CHUNK_EVENTS);
        kept = events.len();
        assert_eq!((&events[..], trace.state()), (&all[..kept], State::CutShort));
        assert_eq!(
            trace.damage().into_iter().map(|damage| damage.seqs).collect::<Vec<_>>(),
            [Some(kept as u64..u64::MAX)]
        );
    }
    assert_eq!(kept, all.len());
}

#[test]
fn any_changed_byte_costs_one_record_and_is_named() {
    let (bytes, all) = sample();
    for at in FILE_HEADER_BYTES..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 0x5a;
        let (trace, events) = read(&changed);
        let [damage] = &trace.damage()[..] else { panic!("byte {at}: {:?}", trace.damage()) };
        assert!(damage.bytes.contains(&(at as u64)) && events.len() >= all.len() - CHUNK_EVENTS);
        let is_spared =
            |event: &&Event| !damage.seqs.as_ref().is_some_and(|seqs| seqs.contains(&event.seq));
        assert!(events.iter().eq(all.iter().filter(is_spared)), "byte {at}");
    }
}

#[test]
fn records_and_notes_of_later_versions_are_stepped_over() {
    let (bytes, all) = sample();
    let mut extended = bytes[..FILE_HEADER_BYTES].to_vec();
    record::append(&mut extended, RecordKind(200), |out| out.extend(b"from the future"));
    // A note of kind 99, then a remark with a further field behind its text.
    record::append(&mut extended, RecordKind::NOTES, |out| {
        out.extend(b"\x05\0\0\0\0\0\0\x63x\x08\0\0\0\0\0\0\x0a\x02hi\x07")
    });
    extended.extend(&bytes[FILE_HEADER_BYTES..]);
    let (trace, events) = read(&extended);
    assert_eq!(
        (events, trace.damage(), &trace.meta().remarks),
        (all, vec![], &vec!["hi".to_owned()])
    );
}

#[test]
fn notes_that_unpack_out_of_all_proportion_are_left_out() {
    let mut writer = TraceWriter::new(Vec::new());
    for _ in 0..5 {
        writer.note(&Note::at(0, Body::Remark { text: "a".repeat(10 << 20) })).unwrap();
    }
    let (trace, _) = read(&writer.finish().unwrap());
    assert_eq!((trace.meta().remarks.len(), trace.damage().len()), (3, 2));
    assert!(trace.damage()[0].cause.contains("500 times"));
}
