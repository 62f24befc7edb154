//! Makes the summaries and notes of a trace's old part fit their room.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::io;

use poolscope_schema::note::{FrameRef, LOST_HISTORY, LOST_IN_USE};
use poolscope_schema::{Body, Fact, FactNote, Note, NoteEncoder, StackId, Summary};

/// More outlines than a chart has columns would show nothing more.
const MAX_OUTLINES: u64 = 4096;

/// This many of the stacks with the most bytes outlast all the others.
const LAST_STACKS: usize = 8;

/// The stacks that a trace still refers to, each with the bytes of its blocks.
#[derive(Clone, Default)]
pub struct StackWeights(HashMap<StackId, u64>);

impl StackWeights {
    pub fn add(&mut self, stack: Option<StackId>, bytes: u64) {
        if let Some(weight) = stack.map(|id| self.0.entry(id).or_default()) {
            *weight = weight.saturating_add(bytes);
        }
    }
}

pub fn encode(notes: impl IntoIterator<Item = impl Borrow<Note>>) -> io::Result<Vec<u8>> {
    let (mut encoder, mut records) = (NoteEncoder::default(), Vec::new());
    notes.into_iter().try_for_each(|note| encoder.push(note.borrow(), &mut records))?;
    encoder.flush(&mut records)?;
    Ok(records)
}

pub fn encode_facts(facts: &[FactNote]) -> io::Result<Vec<u8>> {
    let (mut encoder, mut records) = (NoteEncoder::default(), Vec::new());
    facts.iter().try_for_each(|fact| encoder.push_fact(fact, &mut records))?;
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
    /// Those that nothing kept refers to, and their frames.
    Stacks,
    /// Whatever else a trace can be read without. It goes only when nothing else can.
    Rest,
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
            Bulk::Stacks => matches!(note.body, Body::Stack(_) | Body::Frame(_)),
            Bulk::Rest => {
                Bulk::Stacks.covers(note)
                    || Bulk::History.covers(note)
                    || matches!(
                        note.body,
                        Body::Module(_) | Body::Label { .. } | Body::PrivatePool { .. }
                    )
            }
        }
    }

    fn remark(self) -> &'static str {
        match self {
            Bulk::Samples => {
                "to stay within its budget, the trace keeps only the highest of its early samples"
            }
            Bulk::History => LOST_HISTORY,
            Bulk::Stacks => {
                "to stay within its budget, the trace gave up stacks that were not in use: later allocations from them have no frames"
            }
            Bulk::Rest => LOST_IN_USE,
        }
    }
}

/// The notes as records. While they do not fit, the bulkiest kind is thinned and a remark says so.
/// `used_stacks` reads events, so it is asked once, and only if stacks have to go.
pub fn notes(
    mut notes: Vec<Note>,
    room_bytes: u64,
    used_stacks: &dyn Fn() -> io::Result<StackWeights>,
) -> io::Result<Vec<u8>> {
    let mut thinnable = vec![Bulk::Samples, Bulk::History, Bulk::Stacks];
    let mut facts = Vec::new();
    let (mut unasked, mut used) = (Some(used_stacks), StackWeights::default());
    loop {
        let records = [encode(&notes)?, encode_facts(&facts)?].concat();
        let size = |bulk: &Bulk| {
            encode(notes.iter().filter(|note| bulk.covers(note))).map_or(0, |records| records.len())
        };
        if records.len() as u64 <= room_bytes {
            return Ok(records);
        }
        thinnable.sort_by_cached_key(size);
        let (bulk, before) = (thinnable.pop().unwrap_or(Bulk::Rest), notes.len());
        if let Some(ask) = unasked.take_if(|_| matches!(bulk, Bulk::Stacks | Bulk::Rest)) {
            used = ask()?;
        }
        match bulk {
            Bulk::Samples => halve_samples(&mut notes),
            Bulk::History => halve_history(&mut notes),
            Bulk::Stacks => halve_unused_stacks(&mut notes, &used),
            Bulk::Rest if drop_lighter_stacks(&mut notes, &used) => {}
            Bulk::Rest if !drop_older_half(&mut notes, |note| bulk.covers(note)) => {
                return Ok(records);
            }
            Bulk::Rest => {}
        }
        if notes.len() < before {
            thinnable.extend(Some(bulk).filter(|bulk| !matches!(bulk, Bulk::Rest)));
            let remark = Note::at(0, Body::Remark { text: bulk.remark().to_owned() });
            if !notes.contains(&remark) {
                notes.push(remark);
                let is_history = matches!(bulk, Bulk::History | Bulk::Rest);
                facts.extend(is_history.then(|| FactNote::at(0, Fact::HistoryThinned)));
            }
        }
    }
}

/// False if there were none.
fn drop_older_half(notes: &mut Vec<Note>, can_go: impl Fn(&Note) -> bool) -> bool {
    let half = notes.iter().filter(|note| can_go(note)).count().div_ceil(2);
    notes.extract_if(.., |note| can_go(note)).take(half).count() > 0
}

/// The oldest go first: a program's start leaves many that it never uses again.
fn halve_unused_stacks(notes: &mut Vec<Note>, used: &StackWeights) {
    drop_older_half(
        notes,
        |note| matches!(&note.body, Body::Stack(stack) if !used.0.contains_key(&stack.id)),
    );
    let is_unused = is_unused_frame(notes);
    drop_older_half(notes, is_unused);
}

/// Drops the third of the stacks that has the fewest bytes. False if too few are left for that.
fn drop_lighter_stacks(notes: &mut Vec<Note>, weights: &StackWeights) -> bool {
    let weight = |note: &Note| match &note.body {
        Body::Stack(stack) => Some((weights.0.get(&stack.id).copied(), stack.id.0)),
        _ => None,
    };
    let mut all: Vec<_> = notes.iter().filter_map(weight).collect();
    let third = all.len() / 3;
    if all.len() <= LAST_STACKS {
        return false;
    }
    let most = *all.select_nth_unstable(third).1;
    notes.retain(|note| weight(note).is_none_or(|own| own > most));
    let is_unused = is_unused_frame(notes);
    notes.retain(|note| !is_unused(note));
    true
}

fn is_unused_frame(notes: &[Note]) -> impl Fn(&Note) -> bool + use<> {
    let frames = |note: &Note| match &note.body {
        Body::Stack(stack) => stack.frames.clone(),
        _ => Vec::new(),
    };
    let named: HashSet<FrameRef> = notes.iter().flat_map(frames).collect();
    move |note| matches!(&note.body, Body::Frame(frame) if !named.contains(&FrameRef::Source(frame.id)))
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

    fn first_notes(records: &[u8]) -> Vec<Note> {
        let header = Header::parse(records).unwrap();
        let payload = &records[RECORD_HEADER_BYTES..][..header.payload_bytes];
        poolscope_schema::decode_notes(header.kind, payload).unwrap()
    }

    #[test]
    fn notes_of_every_bulky_kind_are_made_to_fit() {
        use poolscope_schema::note::{Frame, Stack};
        let noise = |n: u32| format!("{:x}", crate::sys::mix(n.into()));
        let all = (0..3000).flat_map(|id| {
            let frame = Frame { id, function: noise(id), ..Default::default() };
            let stack =
                Stack { id: StackId(id), frames: vec![FrameRef::Source(id)], truncated: false };
            [
                Body::Frame(frame),
                Body::Stack(stack),
                Body::Label { key: noise(!id), value: String::new() },
            ]
        });
        let all: Vec<Note> = all.map(|body| Note::at(0, body)).collect();
        for used in [0, 3000] {
            let weights = StackWeights((0..used).map(|id| (StackId(id), 1)).collect());
            let records = notes(all.clone(), 2000, &|| Ok(weights.clone())).unwrap();
            assert!((500..=2000).contains(&records.len()), "{}", records.len());
        }

        // The oldest stack holds the most, so it stays with its frame.
        let stacks = all.iter().filter(|note| Bulk::Stacks.covers(note)).cloned().collect();
        let weights = StackWeights((0..3000).map(|id| (StackId(id), (9000 - id).into())).collect());
        let kept = first_notes(&notes(stacks, 2000, &|| Ok(weights.clone())).unwrap());
        assert!(kept.len() < 500 && kept.starts_with(&all[..2]));
    }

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
        let records = notes(all.clone(), 4000, &|| Ok(StackWeights::default())).unwrap();
        assert!(records.len() <= 4000);
        let kept = first_notes(&records);
        for wanted in [&all[0], &all[1 + 776 * 3], &all[all.len() - 2], &all[all.len() - 1]] {
            assert!(kept.contains(wanted), "{wanted:?}");
        }
        assert_eq!(kept.iter().filter(|note| matches!(note.body, Body::Remark { .. })).count(), 2);
    }
}
