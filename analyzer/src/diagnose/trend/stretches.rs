//! Cuts a trace into the stretches that each give one point: steps, repeats of a phase, or windows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;

use poolscope_schema::Columns;
use rayon::prelude::*;

use super::shape::LEAST_POINTS;
use crate::analysis::moment::first_seq_after;
use crate::scan::{Coverage, Filter};
use crate::trace::{Span, Trace};
use crate::units::{self, ParseError};
use crate::{Error, Result};

/// How many windows a run is cut into, unless the user gives their length.
pub(super) const WINDOWS: u64 = 300;
pub(super) const MOST_WINDOWS: u64 = 100_000;
/// A heap's clock ticks about once a millisecond, so shorter windows would be ragged.
const SHORTEST_WINDOW_US: u64 = 5_000;
const LEAST_TIMED_RUN_US: u64 = WINDOWS / 3 * SHORTEST_WINDOW_US;
/// In longer windows than this, the scheduler's stalls no longer show.
const STEADY_WINDOW_US: u64 = 100_000;
/// With fewer events, a window's peak is only its latest event.
const FEWEST_WINDOW_EVENTS: u64 = 8;

/// What each point is the peak of.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum By {
    /// Steps, if there are any; else the most repeated outermost phase; else windows.
    #[default]
    Auto,
    Step,
    Phase(String),
    /// Windows of this many microseconds, or of a length that suits the run.
    Time(Option<u64>),
    Events,
}

impl FromStr for By {
    type Err = ParseError;

    fn from_str(text: &str) -> std::result::Result<By, ParseError> {
        let wrong =
            ParseError { expected: "step, phase:NAME, time, events, or a duration such as 10s" };
        Ok(match text {
            "auto" => By::Auto,
            "step" => By::Step,
            "time" => By::Time(None),
            "events" => By::Events,
            _ => match text.strip_prefix("phase:") {
                Some(name) => By::Phase(name.to_owned()),
                None => {
                    let length_us = units::parse_duration_us(text).ok().filter(|&us| us > 0);
                    By::Time(Some(length_us.ok_or(wrong)?))
                }
            },
        })
    }
}

#[derive(Debug, Clone)]
pub struct Stretch {
    pub label: String,
    pub seqs: Range<u64>,
    pub time_us: Option<Range<u64>>,
}

/// Stretches in order, without overlap.
#[derive(Debug, Clone)]
pub struct Stretches {
    /// What one is called: `step`, `repeat` or `window`.
    pub noun: &'static str,
    /// As in "peak of each ...".
    pub description: String,
    pub all: Vec<Stretch>,
}

impl Stretches {
    pub fn of(trace: &Trace, by: &By, filter: &Filter) -> Result<Stretches> {
        Stretches::of_pool(trace, by, filter, false)
    }

    /// A pool that `is_light` may have too few events to be cut by them.
    pub fn of_pool(trace: &Trace, by: &By, filter: &Filter, is_light: bool) -> Result<Stretches> {
        let lacks = |needed: &str, help: &str| Error::lacks(trace.path(), needed, help);
        match by {
            By::Auto => {
                let steps = trace.meta().step_count();
                let by = match repeated_phase(trace) {
                    _ if steps >= 2 => By::Step,
                    Some(name) => By::Phase(name.to_owned()),
                    None => match time_range(trace, filter) {
                        Some(times)
                            if is_light && times.end - times.start >= LEAST_TIMED_RUN_US =>
                        {
                            By::Time(None)
                        }
                        Some(times) if suits_time(trace, &times) => By::Time(None),
                        _ => By::Events,
                    },
                };
                Stretches::of(trace, &by, filter)
            }
            By::Step => of_spans(trace, "step", "step".to_owned(), |span| span.step.is_some())
                .ok_or_else(|| lacks("steps", "mark them in the program, or use `--by time`")),
            By::Phase(name) => {
                of_spans(trace, "repeat", format!("repeat of {name}"), |span| span.name == *name)
                    .ok_or_else(|| {
                        lacks(&format!("phase `{name}`"), "`poolscope summary` lists its phases")
                    })
            }
            By::Time(length_us) => {
                let times = time_range(trace, filter);
                of_times(
                    trace,
                    times.ok_or_else(|| lacks("times", "use `--by events`"))?,
                    *length_us,
                )
            }
            By::Events => Ok(of_events(trace, filter)),
        }
    }

    /// What follows the last step or repeat, if that is several times as long as any of them.
    pub fn sequel(&self, trace: &Trace) -> Option<Range<u64>> {
        let seqs = self.all.last().filter(|_| self.noun != "window")?.seqs.end..trace.end_seq();
        let length = |seqs: &Range<u64>| seqs.end.saturating_sub(seqs.start);
        self.all.iter().all(|one| length(&one.seqs) < length(&seqs) / 3).then_some(seqs)
    }
}

/// Windows of events are the same however busy the machine was, which matters in a short run. But
/// they would all but skip a stretch in which the program allocates little.
fn suits_time(trace: &Trace, times: &Range<u64>) -> bool {
    let whole_us = times.end - times.start;
    // An outline has times but no events to cut at.
    let lacks_events = trace.whole().is_none() || trace.detail_begins().is_some();
    if lacks_events || whole_us >= WINDOWS * STEADY_WINDOW_US {
        return true;
    }
    let cuts = [0, 1, 2, 3, 4, 5].map(|fifth| seq_after(trace, times.start + whole_us * fifth / 5));
    let fewest = cuts.windows(2).map(|cut| cut[1].saturating_sub(cut[0])).min().unwrap_or(0);
    whole_us >= LEAST_TIMED_RUN_US && fewest <= cuts[5].saturating_sub(cuts[0]) / 25
}

fn repeated_phase(trace: &Trace) -> Option<&str> {
    let (meta, mut repeats) = (trace.meta(), BTreeMap::new());
    for span in meta.spans.iter().filter(|span| span.thread.is_none()) {
        let depth = meta.ancestry(span.parent).take(8).count();
        *repeats.entry((depth, span.name.as_str())).or_insert(0) += 1;
    }
    let often = repeats.into_iter().filter(|&(_, count)| count >= 3 * LEAST_POINTS);
    often.min_by_key(|&((depth, _), count)| (depth, usize::MAX - count)).map(|((_, name), _)| name)
}

/// Spans that overlap, as those of several threads may, make one stretch.
fn of_spans(
    trace: &Trace,
    noun: &'static str,
    description: String,
    wanted: impl Fn(&Span) -> bool,
) -> Option<Stretches> {
    let mut all: Vec<Stretch> = Vec::new();
    let spans: Vec<&Span> = trace.meta().spans.iter().filter(|span| wanted(span)).collect();
    // One that never ended may not have reached its peak.
    let any_ended = spans.iter().any(|span| span.end.is_some());
    for span in spans.into_iter().filter(|span| span.end.is_some() || !any_ended) {
        let seqs = span.seqs();
        let end_us = span.end.and_then(|end| end.time_us).map(|end| end.saturating_add(1));
        let time_us = span.begin.time_us.zip(end_us).map(|(from, to)| from..to.max(from));
        match all.last_mut() {
            Some(last) if seqs.start < last.seqs.end => last.seqs.end = last.seqs.end.max(seqs.end),
            Some(last) if span.step.is_some_and(|step| step.to_string() == last.label) => {
                last.seqs.end = seqs.end;
                last.time_us =
                    last.time_us.take().zip(time_us).map(|(first, own)| first.start..own.end);
            }
            _ => {
                let label = span.step.unwrap_or(all.len() as u64).to_string();
                all.push(Stretch { label, seqs, time_us });
            }
        }
    }
    (!all.is_empty()).then_some(Stretches { noun, description, all })
}

/// The times of the selected pieces, or in a trace without events those of the samples.
fn time_range(trace: &Trace, filter: &Filter) -> Option<Range<u64>> {
    let (from, to) = match trace.whole() {
        Some(_) if !trace.has(Columns::TIME) => return None,
        Some(_) => {
            let pieces = filter.pieces(trace).iter();
            let pieces = pieces.filter(|piece| filter.coverage(piece) != Coverage::Nothing);
            let times = pieces.filter_map(|piece| piece.time_us);
            let (from, to) = times.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
            // A process may live on long after its last event.
            let meta = trace.meta();
            let notes =
                [meta.ending.map(|ending| ending.0), meta.samples.last().map(|last| last.0)];
            let notes = notes.into_iter().flatten().filter(|at| filter.matches_note(at));
            (from, notes.filter_map(|at| at.time_us).fold(to, u64::max))
        }
        None => {
            let times = || trace.meta().samples.iter().filter_map(|(at, _)| at.time_us);
            (times().min()?, times().max()?)
        }
    };
    let (from, to) =
        filter.time_us().map_or((from, to), |t| (from.max(*t.start()), to.min(*t.end())));
    Some(from..to.saturating_add(1).max(from))
}

fn of_times(trace: &Trace, times: Range<u64>, length_us: Option<u64>) -> Result<Stretches> {
    let whole_us = times.end - times.start;
    let length_us = length_us.unwrap_or((whole_us / WINDOWS).max(SHORTEST_WINDOW_US));
    // A last window that is cut short may not have reached its peak.
    let windows = (whole_us / length_us).max(1);
    if windows > MOST_WINDOWS {
        return Err(Error::usage(
            format!("windows of {} would cut the run into {windows}", units::duration(length_us)),
            format!("choose longer ones: the limit is {} windows", units::count(MOST_WINDOWS)),
        ));
    }
    let time_of = |window: u64| times.start.saturating_add(window.saturating_mul(length_us));
    let seq_of = |window| time_of(window).checked_sub(1).map_or(0, |t| seq_after(trace, t));
    let mut cuts: Vec<u64> = (0..=windows).into_par_iter().map(seq_of).collect();
    (1..cuts.len()).for_each(|index| cuts[index] = cuts[index].max(cuts[index - 1]));
    let stretch = |(window, cut): (u64, &[u64])| Stretch {
        label: window.to_string(),
        seqs: cut[0]..cut[1],
        time_us: Some(time_of(window)..time_of(window + 1)),
    };
    let all = (0..).zip(cuts.windows(2)).map(stretch).collect();
    let description = format!("window of {}", units::duration(length_us));
    Ok(Stretches { noun: "window", description, all })
}

/// Inside an outline, events are taken to be evenly spread over its time.
fn seq_after(trace: &Trace, time_us: u64) -> u64 {
    let outlines = trace.pieces().iter().take_while(|piece| piece.is_outline);
    let mut timed = outlines.filter_map(|piece| Some((&piece.seqs, piece.time_us?)));
    match timed.find(|(_, (from, to))| (*from..*to).contains(&time_us)) {
        Some((seqs, (from, to))) => {
            let ids = u128::from(seqs.end - seqs.start) * u128::from(time_us - from);
            seqs.start + (ids / u128::from(to - from)) as u64
        }
        None => first_seq_after(trace, time_us),
    }
}

fn of_events(trace: &Trace, filter: &Filter) -> Stretches {
    let pieces = filter.pieces(trace);
    let from = pieces.first().map_or(0, |piece| piece.seqs.start).max(filter.seqs().start);
    let to = pieces.last().map_or(0, |piece| piece.seqs.end).min(filter.seqs().end).max(from);
    let length = ((to - from) / WINDOWS).max(FEWEST_WINDOW_EVENTS);
    let stretch = |window: u64| Stretch {
        label: window.to_string(),
        seqs: from + window * length..(from + window * length).saturating_add(length),
        time_us: None,
    };
    let mut all: Vec<Stretch> = (0..((to - from) / length).max(1)).map(stretch).collect();
    let time_of = |seq: u64| trace.time_of(seq.min(to.saturating_sub(1)));
    if trace.has(Columns::TIME) {
        let cuts = all.iter().map(|stretch| stretch.seqs.start).chain([to]).collect::<Vec<_>>();
        let times: Vec<Option<u64>> = cuts.into_par_iter().map(time_of).collect();
        for (stretch, times) in all.iter_mut().zip(times.windows(2)) {
            stretch.time_us = times[0].zip(times[1]).map(|(from, to)| from..to.max(from));
        }
    }
    let description = format!("window of {} events", units::count(length));
    Stretches { noun: "window", description, all }
}
