//! Writes a trace again, whole or filtered.
//!
//! Events keep their ids and their totals. Whatever the copy lacks, by a filter or by damage to the
//! original, it declares as a gap, so it never passes for a whole recording.

mod scrub;
mod survey;

use std::io::{self, Write};
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{
    Block, Checkpoint, CheckpointReason, Ending, Gap, LIMIT_SETTING, Pool, Segment,
};
use poolscope_schema::{Body, Columns, Fact, FactNote, Note, TraceWriter};

pub use self::scrub::Scrubber;
use self::survey::{Cut, Survey, own_summary, takes_whole};
use crate::analysis::state::PoolState;
use crate::scan::{Filter, FilterArgs, Progress};
use crate::trace::{At, State, Trace};
use crate::{Error, Result, units};

pub struct TraceCopy<'a> {
    trace: &'a Trace,
    filter: Filter,
    survey: Survey,
    /// The places at which a note still has events around it.
    places: Range<u64>,
    dropped_spans: HashSet<u64>,
    added: Vec<Note>,
}

impl<'a> TraceCopy<'a> {
    pub fn plan(trace: &'a Trace, filters: &FilterArgs, pool: Option<&str>) -> Result<Self> {
        let filter = filters.resolve(trace, pool)?.with_mappings();
        let survey = Survey::of(trace, &filter);
        let described = filters.describe();
        if survey.kept.is_none() && !filters.is_empty() {
            check_selects_notes(trace, filters, &filter)?;
        }
        let kept = survey.kept.clone().unwrap_or(0..0);
        let places = survey.head.map_or(0, |_| kept.start)
            ..survey.tail.map_or(u64::MAX, |_| kept.end.saturating_add(1));
        let (dropped_spans, added) = Default::default();
        let mut copy = TraceCopy { trace, filter, survey, places, dropped_spans, added };
        copy.drop_outer_spans();
        copy.declare_cuts(&described);
        copy.declare_damage();
        if pool.is_some() && trace.meta().pools.len() > 1 {
            let names = copy.pools().map(|pool| pool.name.clone()).collect::<String>();
            copy.remark(format!("this copy holds only the pool {names}"));
        }
        Ok(copy)
    }

    pub fn add_notes(&mut self, notes: Vec<Note>) {
        self.added.extend(notes);
    }

    /// Returns how many events the copy holds.
    pub fn write(
        mut self,
        scrubber: Option<&Scrubber>,
        out: impl Write,
        progress: &Progress,
    ) -> io::Result<u64> {
        let (trace, added) = (self.trace, std::mem::take(&mut self.added));
        let mut writer = TraceWriter::new(out);
        let pools = self.pools().map(|pool| {
            let opening = self.survey.openings[pool.id.index()].unwrap_or(pool.opening);
            Note::at(0, Body::Pool(Box::new(Pool { opening, ..pool.clone() })))
        });
        let openings = self.pools().flat_map(|pool| self.opening(pool));
        let copied = trace.notes().filter_map(|note| self.copied(note));
        for note in pools.chain(copied).chain(openings).chain(added) {
            let note = match scrubber {
                Some(scrubber) => scrubber.note(note),
                None => Some(note),
            };
            note.map_or(Ok(()), |note| writer.note(&note))?;
        }
        for mut note in self.facts() {
            if let Some(scrubber) = scrubber {
                note.fact.texts_mut().into_iter().for_each(|text| *text = scrubber.text(text));
            }
            writer.fact(&note)?;
        }

        let (mut decoder, mut events) = (ChunkDecoder::default(), 0u64);
        let (pieces, damage_before) = (self.filter.pieces(trace), trace.damage().len());
        progress.expect(pieces.len() as u64);
        for piece in pieces {
            if let Some(batch) = trace.batch(piece, Columns::ALL, &mut decoder) {
                for event in batch.events().filter(|event| self.filter.matches(event)) {
                    writer.event(&event)?;
                    events = events.saturating_add(1);
                }
            } else if piece.is_outline
                && takes_whole(piece, &self.filter)
                && let Some(summary) = own_summary(trace, piece, &self.filter)
            {
                writer.outline(&summary)?;
                events = events.saturating_add(summary.events);
            }
            progress.advance(1);
        }
        // Decoding can find damage that opening did not.
        for seqs in trace.damage().into_iter().skip(damage_before).filter_map(|part| part.seqs) {
            writer.note(&damage_gap(seqs))?;
        }
        writer.finish().map(|_| events)
    }

    fn pools(&self) -> impl Iterator<Item = &'a Pool> {
        self.trace.meta().all_pools().filter(|pool| self.filter.matches_pool(pool.id))
    }

    /// The facts of the copy's pools, and the count of what this build could not carry over.
    fn facts(&self) -> impl Iterator<Item = FactNote> {
        let is_copied = |note: &FactNote| {
            !matches!(note.fact, Fact::NotUnderstood { .. })
                && note.fact.pool().is_none_or(|pool| self.filter.matches_pool(pool))
        };
        let count = self.trace.stepped_over().count();
        let left_out = (count > 0).then(|| FactNote::at(0, Fact::NotUnderstood { count }));
        self.trace.facts().filter(is_copied).chain(left_out)
    }

    fn remark(&mut self, text: String) {
        self.added.push(Note::at(0, Body::Remark { text }));
    }

    /// The note as the copy has it.
    fn copied(&self, mut note: Note) -> Option<Note> {
        let at = At { seq: note.seq, time_us: note.time_us, thread: note.thread };
        let is_kept = match &mut note.body {
            // These are written anew, with the totals at which the copy opens. Only a limit has to
            // stay in its place.
            Body::Pool(pool) => {
                pool.opening = self.survey.openings[pool.id.index()].unwrap_or(pool.opening);
                self.filter.matches_pool(pool.id)
                    && pool.settings.iter().any(|s| s.0 == LIMIT_SETTING)
            }
            Body::Process(process) => {
                process.spool_path.clear();
                true
            }
            Body::Mark { .. } | Body::Sample(_) => self.filter.matches_note(&at),
            Body::SpanBegin { id, .. } | Body::SpanEnd { id } => !self.dropped_spans.contains(id),
            Body::Checkpoint(part) => {
                self.filter.matches_pool(part.pool) && self.places.contains(&at.seq)
            }
            Body::Series { points, .. } => {
                let times = self.filter.time_us();
                points.retain(|p| {
                    times.is_none_or(|all| p.time_us.is_some_and(|t| all.contains(&t)))
                });
                !points.is_empty()
            }
            _ => true,
        };
        is_kept.then_some(note)
    }

    /// A phase with none of its events would show peaks that it never had. One in which the program
    /// failed stays, to name the failure.
    fn drop_outer_spans(&mut self) {
        let Some(kept) = self.survey.kept.clone().filter(|_| self.places != (0..u64::MAX)) else {
            return;
        };
        let errors = &self.trace.meta().errors;
        let mut begins = HashMap::default();
        let mut ends = Vec::new();
        for note in self.trace.notes() {
            match note.body {
                Body::SpanBegin { id, .. } => drop(begins.insert(id, note.seq)),
                Body::SpanEnd { id } => ends.push((id, note.seq)),
                _ => {}
            }
        }
        let is_outside = |&(id, end): &(u64, u64)| {
            let begin = begins.get(&id).copied().unwrap_or(0);
            let is_before = self.survey.head.is_some() && end <= kept.start;
            let is_after = self.survey.tail.is_some() && begin >= kept.end;
            let next_error = errors.get(errors.partition_point(|error| error.at.seq < begin));
            (is_before || is_after) && next_error.is_none_or(|error| error.at.seq > end)
        };
        self.dropped_spans = ends.into_iter().filter(is_outside).map(|(id, _)| id).collect();
    }

    /// What was live where a copy without its head begins.
    fn opening(&self, pool: &Pool) -> Vec<Note> {
        let state = self.survey.head.map(|_| PoolState::at(self.trace, pool.id, self.places.start));
        // There is none inside an outline, or without addresses.
        let Some(Ok(state)) = state else { return Vec::new() };
        let segments = state.segments.into_iter().flatten();
        let mut live = LiveSet::default();
        live.restore(&Checkpoint {
            blocks: state.blocks.into_iter().map(|block| Block { seq: None, ..block }).collect(),
            segments: segments.map(|segment| Segment { seq: None, ..segment }).collect(),
            // An estimate must not be stored as a fact.
            sites: state
                .site_totals
                .iter()
                .map(|site| site.least)
                .filter(|site| site.blocks > 0)
                .collect(),
            ..Default::default()
        });
        // At 0 it is the history's opening. After the gap, it says that the gap hides no block.
        let parts = live.checkpoint(pool.id, CheckpointReason::Opening, |_| true);
        let at =
            |seq| parts.iter().map(move |p| Note::at(seq, Body::Checkpoint(Box::new(p.clone()))));
        at(0).chain(at(self.places.start)).collect()
    }

    fn declare_cuts(&mut self, described: &str) {
        let Survey { head, inner, tail, is_scattered, cut_events, .. } = &self.survey;
        let gap = |cut: &Cut, events, cause| Note {
            time_us: cut.time_us,
            ..Note::at(cut.seq, Body::Gap(Gap { events, cause }))
        };
        let exact = |cut: &Cut| gap(cut, Some(cut.events), "left out by a filter".to_owned());
        self.added.extend(head.iter().chain(tail).map(exact));
        if *is_scattered {
            let cause = "left out by a filter, here and in many later places".to_owned();
            self.added.push(gap(&inner[0], None, cause));
        } else {
            self.added.extend(inner.iter().map(exact));
        }
        if *cut_events > 0 {
            let events = units::counted(*cut_events, "event");
            self.remark(format!("this copy was filtered by {described}, which left out {events}"));
        } else if !described.is_empty() {
            self.remark(format!("this copy was filtered by {described}"));
        }
    }

    /// The copy is a finished, intact file, so it must say in notes what the original showed.
    fn declare_damage(&mut self) {
        for part in self.trace.damage() {
            match part.seqs {
                Some(seqs) => self.added.push(damage_gap(seqs)),
                None => self.remark("the original was damaged: notes may be missing".to_owned()),
            }
        }
        match (self.trace.state(), self.trace.meta().ending) {
            (State::Running, None) => {
                self.remark("this copy was made while the process was running".to_owned());
            }
            (State::Abandoned, None) => {
                let ending = Body::Ending(Ending::Vanished { out_of_memory: false });
                self.added.push(Note::at(self.trace.end_seq(), ending));
            }
            _ => {}
        }
    }
}

fn damage_gap(seqs: Range<u64>) -> Note {
    let events = (seqs.end < u64::MAX).then(|| seqs.end - seqs.start);
    Note::at(seqs.start, Body::Gap(Gap { events, cause: "the original was damaged".to_owned() }))
}

/// A filter that selects no event is of use only to cut a series or samples by time.
fn check_selects_notes(trace: &Trace, filters: &FilterArgs, filter: &Filter) -> Result<()> {
    let meta = trace.meta();
    let by_time = FilterArgs { time: filters.time.clone(), ..Default::default() } == *filters;
    let points = meta.series.iter().flat_map(|series| &series.1).map(|point| point.time_us);
    let mut times = points.chain(meta.samples.iter().map(|(at, _)| at.time_us)).flatten();
    let has_notes = times.any(|time| filter.time_us().is_some_and(|all| all.contains(&time)));
    let help = "it has no events at all; --time cuts samples and series, and --rows a table";
    match trace.whole() {
        None if by_time && has_notes => Ok(()),
        None => {
            Err(Error::lacks(trace.path(), format!("events with {}", filters.describe()), help))
        }
        Some(_) => Err(filters.nothing_selected(trace)),
    }
}
