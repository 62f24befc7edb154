//! Makes the summaries and notes of a trace's old part fit their room.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::io;

use poolscope_schema::{Body, Note, NoteEncoder, StackId, Summary};

/// More outlines than a chart has columns would show nothing more.
const MAX_OUTLINES: u64 = 4096;

pub fn encode(notes: impl IntoIterator<Item = impl Borrow<Note>>) -> io::Result<Vec<u8>> {
    let (mut encoder, mut records) = (NoteEncoder::default(), Vec::new());
    notes.into_iter().try_for_each(|note| encoder.push(note.borrow(), &mut records))?;
    encoder.flush(&mut records)?;
    Ok(records)
}

/// The summaries as outlines. Neighbours merge, keeping their extremes, until they fit. Those that
/// cover the fewest events merge first, so old and new stretches end up equally sharp.
pub fn outlines(mut summaries: Vec<Summary>, room_bytes: u64) -> Vec<u8> {
    let mut most_events =
        summaries.iter().map(|summary| summary.events).sum::<u64>() / MAX_OUTLINES * 2;
    loop {
        summaries.dedup_by(|later, earlier| {
            let merges = earlier.events + later.events <= most_events;
            if merges {
                earlier.merge(later);
            }
            merges
        });
        let mut records = Vec::new();
        summaries.iter().for_each(|summary| summary.append_outline(&mut records));
        if records.len() as u64 <= room_bytes || summaries.len() < 2 {
            return records;
        }
        most_events += most_events / 2 + 1;
    }
}

#[derive(Clone, Copy)]
enum Bulk {
    Samples,
    /// Marks, finished spans and errors.
    History,
    Stacks,
}

impl Bulk {
    fn covers(self, note: &Note) -> bool {
        match self {
            Bulk::Samples => matches!(note.body, Body::Sample(_)),
            Bulk::History => matches!(
                note.body,
                Body::Mark { .. }
                    | Body::SpanBegin { .. }
                    | Body::SpanEnd { .. }
                    | Body::Error { .. }
            ),
            Bulk::Stacks => matches!(note.body, Body::Stack(_)),
        }
    }

    fn remark(self) -> &'static str {
        match self {
            Bulk::Samples => {
                "to stay within its budget, the trace keeps only the highest of its early samples"
            }
            Bulk::History => {
                "to stay within its budget, the trace gave up its oldest marks and finished phases"
            }
            Bulk::Stacks => {
                "to stay within its budget, the trace gave up stacks that were not in use: later allocations from them have no frames"
            }
        }
    }
}

/// The notes as records. While they do not fit, the bulkiest kind is thinned and a remark says so.
/// `used_stacks` is asked for only if stacks have to go.
pub fn notes(
    mut notes: Vec<Note>,
    room_bytes: u64,
    used_stacks: &dyn Fn() -> io::Result<HashSet<StackId>>,
) -> io::Result<Vec<u8>> {
    let mut thinnable = vec![Bulk::Samples, Bulk::History, Bulk::Stacks];
    loop {
        let records = encode(&notes)?;
        let size = |bulk: &Bulk| {
            encode(notes.iter().filter(|note| bulk.covers(note))).map_or(0, |records| records.len())
        };
        if records.len() as u64 <= room_bytes {
            return Ok(records);
        }
        thinnable.sort_by_cached_key(size);
        let (Some(bulk), before) = (thinnable.pop(), notes.len()) else { return Ok(records) };
        match bulk {
            Bulk::Samples => halve_samples(&mut notes),
            Bulk::History => halve_history(&mut notes),
            Bulk::Stacks => {
                let used = used_stacks()?;
                notes.retain(
                    |note| !matches!(&note.body, Body::Stack(stack) if !used.contains(&stack.id)),
                );
            }
        }
        if notes.len() < before {
            thinnable.push(bulk);
            let remark = Note::at(0, Body::Remark { text: bulk.remark().to_owned() });
            if !notes.contains(&remark) {
                notes.push(remark);
            }
        }
    }
}

/// Cuts the samples' time into half as many stretches as there are samples, and keeps from each the
/// one with the highest RSS.
fn halve_samples(notes: &mut Vec<Note>) {
    let mut samples: Vec<Note> = notes.extract_if(.., |note| Bulk::Samples.covers(note)).collect();
    let time = |note: &Note| note.time_us.unwrap_or(0);
    let stretch_us =
        samples.iter().map(time).max().unwrap_or(0) / (samples.len() as u64 / 2).max(1) + 1;
    let rss =
        |note: &Note| if let Body::Sample(sample) = &note.body { sample.rss_bytes } else { None };
    samples.dedup_by(|later, kept| {
        let is_same_stretch = time(later) / stretch_us == time(kept) / stretch_us;
        if is_same_stretch && rss(later) > rss(kept) {
            std::mem::swap(later, kept);
        }
        is_same_stretch
    });
    notes.extend(samples);
}

/// Drops the older half of the marks, errors and finished spans. Open spans stay.
fn halve_history(notes: &mut Vec<Note>) {
    let finishes =
        |note: &Note| Bulk::History.covers(note) && !matches!(note.body, Body::SpanBegin { .. });
    let mut to_drop = notes.iter().filter(|note| finishes(note)).count() / 2;
    let mut finished = HashSet::new();
    notes.retain(|note| {
        let drops = to_drop > 0 && finishes(note);
        to_drop -= usize::from(drops);
        if let (true, Body::SpanEnd { id }) = (drops, &note.body) {
            finished.insert(*id);
        }
        !drops
    });
    notes.retain(|note| !matches!(&note.body, Body::SpanBegin { id, .. } if finished.contains(id)));
}

#[cfg(test)]
mod tests {
    use poolscope_schema::note::Sample;
    use poolscope_schema::record::{Header, RECORD_HEADER_BYTES};

    use super::*;

    #[test]
    fn thinning_keeps_the_highest_sample_and_open_phases() {
        let begin =
            |id| Body::SpanBegin { id, name: "phase".to_owned(), step: None, thread_only: false };
        let mut all = vec![Note::at(0, begin(0))];
        for n in 1..5000 {
            let rss_bytes = Some(if n == 777 { u64::MAX } else { crate::sys::mix(n) >> 20 });
            let sample = Body::Sample(Box::new(Sample { rss_bytes, ..Default::default() }));
            all.extend(
                [sample, begin(n), Body::SpanEnd { id: n }]
                    .map(|body| Note { time_us: Some(n * 500), ..Note::at(n, body) }),
            );
        }
        let records = notes(all.clone(), 4000, &|| Ok(HashSet::new())).unwrap();
        assert!(records.len() <= 4000);
        let kept = poolscope_schema::decode_notes(
            Header::parse(&records).unwrap().kind,
            &records[RECORD_HEADER_BYTES..],
        )
        .unwrap();
        for wanted in [&all[0], &all[1 + 776 * 3], &all[all.len() - 2], &all[all.len() - 1]] {
            assert!(kept.contains(wanted), "{wanted:?}");
        }
        assert_eq!(kept.iter().filter(|note| matches!(note.body, Body::Remark { .. })).count(), 2);
    }
}
