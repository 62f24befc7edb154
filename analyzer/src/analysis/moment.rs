//! Moments: the words for a place in a trace, and the sequence ids that they stand for.

use std::fmt;
use std::str::FromStr;

use poolscope_schema::chunk::{ChunkDecoder, Peak, PoolSummary};
use poolscope_schema::note::CheckpointReason;
use poolscope_schema::{Columns, Event, Kind, PoolId};
use serde::Serialize;

use super::when::When;
use crate::trace::{At, Span, Trace};
use crate::units::{self, ParseError};
use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Moment {
    /// Before the first event.
    Start,
    /// Just after the pool first reached its highest allocated total.
    Peak,
    /// Likewise for the reserved total.
    PeakReserved,
    End,
    /// At the pool's last failed allocation, or at the one of this number, from 1.
    Oom(Option<u64>),
    /// Just after the event with this id.
    Seq(u64),
    /// Just before the first event that is later than this.
    TimeUs(u64),
    /// The same by the clock, or counted back from the end. A mark of that very name comes first.
    When(When),
    /// At the end of this step.
    Step(u64),
    /// At the end of the last phase of this name.
    Phase(String),
    /// At the last mark of this name.
    Mark(String),
}

/// A moment, found in a trace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Position {
    /// The events with ids below this have happened, and no others.
    pub next_seq: u64,
    /// The moment in words, such as `the peak (after event 1,204)`.
    pub description: String,
}

impl FromStr for Moment {
    type Err = ParseError;

    fn from_str(text: &str) -> std::result::Result<Moment, ParseError> {
        let (word, rest) = text.split_once([':', '=']).unzip();
        Ok(match (word.unwrap_or(text).to_lowercase().as_str(), rest) {
            ("", None) => {
                let expected = "peak, end, oom, a sequence id, a time, step:N or a mark's name";
                return Err(ParseError { expected });
            }
            ("start", None) => Moment::Start,
            ("peak", None) => Moment::Peak,
            ("peak-reserved", None) => Moment::PeakReserved,
            ("end", None) => Moment::End,
            ("oom", number) => Moment::Oom(number.map(units::parse_count).transpose()?),
            ("seq", Some(id)) => Moment::Seq(units::parse_count(id)?),
            ("time", Some(time)) => Moment::TimeUs(units::parse_duration_us(time)?),
            ("step", Some(step)) => Moment::Step(units::parse_count(step)?),
            ("phase", Some(name)) => Moment::Phase(name.to_owned()),
            ("mark", Some(name)) => Moment::Mark(name.to_owned()),
            _ => units::parse_count(text)
                .map(Moment::Seq)
                .or_else(|_| units::parse_duration_us(text).map(Moment::TimeUs))
                .unwrap_or_else(|_| {
                    When::parse(text).map_or_else(|| Moment::Mark(text.to_owned()), Moment::When)
                }),
        })
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Moment::Start => write!(f, "the start"),
            Moment::Peak => write!(f, "the peak"),
            Moment::PeakReserved => write!(f, "the peak of reserved"),
            Moment::End => write!(f, "the end"),
            Moment::Oom(None) => write!(f, "the last failed allocation"),
            Moment::Oom(Some(number)) => write!(f, "failed allocation {number}"),
            Moment::Seq(seq) => write!(f, "event {}", units::count(*seq)),
            Moment::TimeUs(time_us) => write!(f, "{}", units::duration(*time_us)),
            Moment::When(when) => write!(f, "{when}"),
            Moment::Step(step) => write!(f, "the end of step {step}"),
            Moment::Phase(name) => write!(f, "the end of phase `{name}`"),
            Moment::Mark(name) => write!(f, "mark `{name}`"),
        }
    }
}

impl Moment {
    /// Finds this moment. `pool` is the one whose peak or failure is meant.
    pub fn resolve(&self, trace: &Trace, pool: PoolId) -> Result<Position> {
        let next_seq = self.next_seq(trace, pool)?;
        let name = self.name_in(trace);
        let description = match (self, next_seq.checked_sub(1)) {
            (Moment::Seq(_) | Moment::Start, _) => name,
            (_, None) => format!("{name} (before any event)"),
            (_, Some(seq)) => format!("{name} (after event {})", units::count(seq)),
        };
        Ok(Position { next_seq, description })
    }

    /// The moment in words. A time by the clock gets the date that it has in this trace.
    pub fn name_in(&self, trace: &Trace) -> String {
        match (self, self.mark(trace)) {
            (Moment::When(when), Some(_)) => Moment::Mark(when.to_string()).to_string(),
            (Moment::When(when), None) => when.describe(trace),
            _ => self.to_string(),
        }
    }

    /// The time since the start that a time or a mark states. `None` for a moment that names an event.
    pub fn time_us(&self, trace: &Trace) -> Result<Option<u64>> {
        match (self, self.mark(trace)) {
            (_, Some(at)) => Ok(at.time_us),
            (Moment::TimeUs(time_us), _) => Ok(Some(*time_us)),
            (Moment::When(when), _) => when.time_us(trace).map(Some),
            _ => Ok(None),
        }
    }

    /// Where the mark stands that this names, if it names one.
    fn mark(&self, trace: &Trace) -> Option<At> {
        let name = match self {
            Moment::Mark(name) => name.clone(),
            Moment::When(when) => when.to_string(),
            _ => return None,
        };
        trace.meta().marks.iter().rfind(|mark| mark.1 == name).map(|mark| mark.0)
    }

    fn next_seq(&self, trace: &Trace, pool: PoolId) -> Result<u64> {
        const OTHERS: &str = "a moment is peak, end, oom, a sequence id, a time such as 1.5s, -10min \
                              or 05:50, step:N, phase:NAME or a mark's name";
        if let Some(at) = self.mark(trace) {
            return Ok(at.seq);
        }
        let (meta, end) = (trace.meta(), trace.end_seq());
        let lacks = |what: String, help: &str| Error::lacks(trace.path(), what, help);
        let summary = trace.pool_summary(pool);
        // A history that begins mid-run may never again be as high as it was at its start.
        let after = |peak: Peak, opening: u64| {
            if opening > peak.bytes { 0 } else { peak.seq.saturating_add(1) }
        };
        let end_of = |span: &Span| span.end.map_or(end, |at| at.seq);
        match self {
            Moment::Start => Ok(0),
            Moment::End => Ok(end),
            Moment::Peak => {
                Ok(summary.map_or(end, |s| after(s.peak_allocated, s.opening.allocated_bytes)))
            }
            Moment::PeakReserved => summary
                .map_or(Some(end), |s| {
                    Some(after(s.peak_reserved?, s.opening.reserved_bytes.unwrap_or(0)))
                })
                .ok_or_else(|| lacks("reserved totals".into(), "use the moment `peak`")),
            Moment::Oom(number) => after_failure(trace, pool, *number),
            Moment::Seq(seq) if *seq < end => Ok(seq + 1),
            Moment::Seq(_) => {
                let help = format!("its sequence ids are below {end}; `end` names the last");
                Err(lacks(self.to_string(), &help))
            }
            Moment::TimeUs(_) | Moment::When(_) if !trace.has(Columns::TIME) => {
                Err(lacks("times".into(), OTHERS))
            }
            Moment::TimeUs(_) | Moment::When(_) => {
                let time_us = self.time_us(trace)?.unwrap_or(0);
                let outlines = trace.pieces().iter().filter(|piece| piece.is_outline);
                match outlines
                    .filter_map(|piece| piece.time_us)
                    .any(|(from, to)| (from..to).contains(&time_us))
                {
                    true => Err(only_outline(trace, pool, &format!("at {self}"))),
                    false => Ok(first_seq_after(trace, time_us)),
                }
            }
            Moment::Step(step) => {
                let span = meta.spans.iter().rfind(|span| span.step == Some(*step));
                let steps = || meta.spans.iter().filter_map(|span| span.step);
                span.map(end_of).ok_or_else(|| {
                    let range = steps().min().zip(steps().max());
                    let help = range.map(|(a, b)| format!("its steps run from {a} to {b}"));
                    lacks(format!("step {step}"), help.as_deref().unwrap_or(OTHERS))
                })
            }
            Moment::Phase(name) => {
                let span = meta.spans.iter().rfind(|span| span.name == *name);
                let help = "`poolscope summary` lists its phases";
                span.map(end_of).ok_or_else(|| lacks(format!("phase `{name}`"), help))
            }
            Moment::Mark(_) => Err(lacks(self.to_string(), OTHERS)),
        }
    }
}

/// The id of the first event later than `time_us`, or the trace's end. Inside an outline, it is
/// the outline's first id.
pub fn first_seq_after(trace: &Trace, time_us: u64) -> u64 {
    let mut decoder = ChunkDecoder::default();
    let candidates = trace.pieces().iter().filter(|piece| {
        piece.columns.contains(Columns::TIME) && piece.time_us.is_none_or(|(_, to)| to > time_us)
    });
    for piece in candidates {
        let Some(batch) = trace.batch(piece, Columns::TIME, &mut decoder) else {
            return piece.seqs.start;
        };
        let mut runs = batch.time_us.spans(0..batch.len());
        if let Some((run, _)) = runs.find(|(_, time)| *time > Some(time_us)) {
            return batch.seq(run.start);
        }
    }
    trace.end_seq()
}

/// The error for a moment whose events a budget has dropped. `when` is such as `before event 12`.
pub fn only_outline(trace: &Trace, pool: PoolId, when: &str) -> Error {
    let kept = |reason| trace.checkpoints().iter().any(|c| (c.pool, c.reason) == (pool, reason));
    let mut moments = String::new();
    for (reason, name) in
        [(CheckpointReason::Peak, "`--at peak`, "), (CheckpointReason::Failure, "`--at oom`, ")]
    {
        moments += if kept(reason) { name } else { "" };
    }
    let detail = trace.detail_begins().unwrap_or(0);
    let time = trace.time_of(detail).map(|us| format!(" (after {})", units::duration(us)));
    Error::lacks(
        trace.path(),
        format!("list of the blocks {when}: its size budget kept only an outline"),
        format!(
            "use {moments}a moment from event {detail} on{}, or record with a larger --max-size",
            time.unwrap_or_default()
        ),
    )
}

/// A pool's failed allocations, in order, from the pieces that still hold their events.
pub fn failures(trace: &Trace, pool: PoolId) -> impl DoubleEndedIterator<Item = Event> {
    let fails = move |summary: &poolscope_schema::Summary| {
        summary.pool(pool).is_some_and(|own| own.count(Kind::Failed) > 0)
    };
    let pieces = if trace.whole().is_some_and(fails) { trace.pieces() } else { &[] };
    pieces.iter().filter(move |piece| fails(&trace.summary(piece))).flat_map(move |piece| {
        let mut decoder = ChunkDecoder::default();
        let batch = trace.batch(piece, Columns::ALL, &mut decoder);
        let events = batch.into_iter().flat_map(|batch| batch.events());
        events.filter(|e| e.shape.kind == Kind::Failed && e.shape.pool == pool).collect::<Vec<_>>()
    })
}

/// The ids of the failed allocations whose events a budget took, as far as checkpoints keep them.
pub fn outlined_failures(trace: &Trace, pool: PoolId) -> impl DoubleEndedIterator<Item = u64> {
    let outline = 1..=trace.detail_begins().unwrap_or(0);
    let kept = trace.checkpoints().iter().filter(move |checkpoint| {
        (checkpoint.pool, checkpoint.reason) == (pool, CheckpointReason::Failure)
            && outline.contains(&checkpoint.seq)
    });
    kept.map(|checkpoint| checkpoint.seq - 1)
}

fn after_failure(trace: &Trace, pool: PoolId, number: Option<u64>) -> Result<u64> {
    let count = |own: Option<&PoolSummary>| own.map_or(0, |own| own.count(Kind::Failed));
    let outlines = trace.pieces().iter().filter(|piece| piece.is_outline);
    let outlined =
        outlines.map(|piece| count(trace.summary(piece).pool(pool))).fold(0, u64::saturating_add);
    let (all, mut detailed) = (count(trace.pool_summary(pool)), failures(trace, pool));
    let wanted = number.unwrap_or(all);
    let found = match wanted {
        0 => None,
        // A budget keeps the states of the earliest.
        _ if wanted <= outlined => outlined_failures(trace, pool).nth(wanted as usize - 1),
        _ if wanted == all => detailed.next_back().map(|event| event.seq),
        _ => detailed.nth((wanted - outlined - 1) as usize).map(|event| event.seq),
    };
    found.map(|seq| seq.saturating_add(1)).ok_or_else(|| {
        let name = trace.meta().pool(pool).map_or("", |pool| &pool.name);
        let (what, help) = match number {
            _ if (1..=outlined).contains(&wanted) => (
                format!("record of failed allocation {wanted}"),
                "the disk budget took it; `oom:1` names the first, and a larger --max-size keeps more",
            ),
            None => ("failed allocation".to_owned(), "try the moment `peak` or `end`"),
            Some(_) => (
                format!("failed allocation number {wanted}"),
                "they count from 1, and `oom` names the last",
            ),
        };
        Error::lacks(trace.path(), format!("{what} in pool {name}"), help)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_moment_is_read() {
        for (text, moment) in [
            ("Peak", Moment::Peak),
            ("oom", Moment::Oom(None)),
            ("oom:2", Moment::Oom(Some(2))),
            ("1,204", Moment::Seq(1204)),
            ("1.5s", Moment::TimeUs(1_500_000)),
            ("step:7", Moment::Step(7)),
            ("mark:end", Moment::Mark("end".into())),
            ("epoch: 3", Moment::Mark("epoch: 3".into())),
        ] {
            assert_eq!(text.parse(), Ok(moment));
        }
        assert!("step:last".parse::<Moment>().is_err());
    }
}
