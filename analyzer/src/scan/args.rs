//! The filters as the user gives them, and their translation into one trace's terms.

use std::ops::RangeInclusive;
use std::path::Path;

use poolscope_schema::{Columns, Kind, PoolId};

use super::Filter;
use super::windows::Windows;
use crate::trace::{Meta, Span, Trace};
use crate::units::{self, ParseError};
use crate::{Error, Result};

/// A path is looked for among this many of the spans around a phase.
const MAX_PATH_DEPTH: usize = 256;

/// A range that includes both of its ends.
pub type Interval = RangeInclusive<u64>;

/// Every filter but the pool, which commands also use to choose.
#[derive(Debug, Clone, Default, PartialEq, Eq, clap::Args)]
#[group(id = "filters")]
pub struct FilterArgs {
    /// Only these sequence ids: 100..200, 100.. or ..200 (ranges include both ends)
    #[arg(long, value_name = "RANGE", value_parser = counts, help_heading = "Filters")]
    pub seq: Option<Interval>,
    /// Only this time since the start: 1.5s..2min
    #[arg(long, value_name = "RANGE", value_parser = times, help_heading = "Filters")]
    pub time: Option<Interval>,
    /// Only inside this phase: a name, or a path such as train/forward (repeatable)
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    pub phase: Vec<String>,
    /// Only inside these steps: 7 or 10..20
    #[arg(long, value_name = "RANGE", value_parser = counts, help_heading = "Filters")]
    pub step: Option<Interval>,
    /// Only these kinds: allocate, free, failed, free-completed, segment-reserved, segment-released
    #[arg(long, value_parser = kind, value_delimiter = ',', help_heading = "Filters")]
    pub kind: Vec<Kind>,
    /// Only these sizes: 1MiB.. or 512..4K
    #[arg(long, value_name = "RANGE", value_parser = sizes, help_heading = "Filters")]
    pub size: Option<Interval>,
    /// Only these threads
    #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = "Filters")]
    pub thread: Vec<u32>,
    /// Only these streams
    #[arg(long, value_name = "ID", value_parser = units::parse_count)]
    #[arg(value_delimiter = ',', help_heading = "Filters")]
    pub stream: Vec<u64>,
}

impl FilterArgs {
    /// True if no filter was given.
    pub fn is_empty(&self) -> bool {
        *self == FilterArgs::default()
    }

    /// The filter for `trace`, and for the pool of that name if one is given. It is an error to
    /// ask for something that the trace does not record.
    pub fn resolve(&self, trace: &Trace, pool: Option<&str>) -> Result<Filter> {
        for (asked, column, needed, help) in [
            (self.time.is_some(), Columns::TIME, "times", "select with --seq instead of --time"),
            (!self.thread.is_empty(), Columns::THREAD, "thread ids", "leave out --thread"),
            (!self.stream.is_empty(), Columns::STREAM, "streams", "leave out --stream"),
        ] {
            if asked && trace.whole().is_some() && !trace.has(column) {
                return Err(Error::lacks(trace.path(), needed, help));
            }
        }
        let phases = (!self.phase.is_empty()).then(|| phase_windows(trace, &self.phase));
        let steps = self.step.as_ref().map(|steps| step_windows(trace, steps));
        let all = Filter::default();
        Ok(Filter {
            pool: pool.map(|name| find_pool(trace, name)).transpose()?,
            kinds: Kind::ALL.map(|kind| self.kind.is_empty() || self.kind.contains(&kind)),
            sizes: self.size.clone().unwrap_or(all.sizes),
            seqs: self.seq.as_ref().map_or(all.seqs, |s| *s.start()..s.end().saturating_add(1)),
            time_us: self.time.clone(),
            windows: phases.into_iter().chain(steps).collect::<Result<_>>()?,
            threads: self.thread.clone(),
            streams: self.stream.clone(),
            misses_spans: self.misses_spans(trace.meta()),
        })
    }

    /// Step numbers may start again with each epoch, so any of them may be among those dropped.
    fn misses_spans(&self, meta: &Meta) -> bool {
        meta.history_was_thinned() && (self.step.is_some() || !self.phase.is_empty())
    }

    /// The error for filters that select none of `trace`'s events.
    pub fn nothing_selected(&self, trace: &Trace) -> Error {
        let mut help = "widen the filters, or leave them out".to_owned();
        if let Some(whole) = trace.whole() {
            help += &format!("; its ids run from {} to {}", whole.first_seq, whole.end_seq - 1);
            if let Some((from, to)) = whole.time_us {
                help += &format!(
                    ", its times from {} to {}",
                    units::duration(from),
                    units::duration(to)
                );
            }
        }
        if let Some(seq) = trace.detail_begins() {
            help += &format!("; single events are kept only from {seq} on");
        }
        Error::lacks(
            trace.path(),
            format!("event that the filters select ({})", self.describe()),
            help,
        )
    }

    /// The filters in words, such as `phase forward, size 1 MiB..`. Empty if there are none.
    pub fn describe(&self) -> String {
        fn list<T>(items: &[T], show: impl Fn(&T) -> String) -> Option<String> {
            (!items.is_empty()).then(|| items.iter().map(show).collect::<Vec<_>>().join(" or "))
        }
        let range = |range: &Option<Interval>, show| Some(show_interval(range.as_ref()?, show));
        let parts = [
            ("seq", range(&self.seq, units::count as fn(u64) -> String)),
            ("time", range(&self.time, units::duration)),
            ("phase", list(&self.phase, String::clone)),
            ("step", range(&self.step, units::count)),
            ("kind", list(&self.kind, |&kind| kind_name(kind).to_owned())),
            ("size", range(&self.size, units::round_size)),
            ("thread", list(&self.thread, u32::to_string)),
            ("stream", list(&self.stream, u64::to_string)),
        ];
        let given =
            parts.into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?)));
        given.collect::<Vec<_>>().join(", ")
    }

    /// The same, or `None` without filters.
    pub fn described(&self) -> Option<String> {
        (!self.is_empty()).then(|| self.describe())
    }
}

/// The pool of this name. `cuda:0` stands for `gpu:0`.
pub fn find_pool(trace: &Trace, name: &str) -> Result<PoolId> {
    let pools = &trace.meta().pools;
    let names: Vec<&str> = pools.iter().map(|pool| pool.name.as_str()).collect();
    Ok(pools[find_pool_among(trace.path(), &names, name)?].id)
}

/// The same among the `names` of the pools of `input`.
pub fn find_pool_among(input: &Path, names: &[&str], name: &str) -> Result<usize> {
    let usual = name.to_lowercase().replace("cuda:", "gpu:");
    let named = |name: &str| names.iter().position(|&own| own == name);
    named(name).or_else(|| named(&usual)).ok_or_else(|| {
        let help = choices("pools", "--pool", names.iter().copied());
        Error::lacks(input, format!("pool `{name}`"), help)
    })
}

/// The word for a kind in filters and JSON.
pub fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Allocate => "allocate",
        Kind::Free => "free",
        Kind::Failed => "failed",
        Kind::FreeCompleted => "free-completed",
        Kind::SegmentReserved => "segment-reserved",
        Kind::SegmentReleased => "segment-released",
    }
}

fn phase_windows(trace: &Trace, names: &[String]) -> Result<Windows> {
    let meta = trace.meta();
    if let Some(name) =
        names.iter().find(|name| !meta.spans.iter().any(|s| is_named(meta, s, name)))
    {
        let known = choices("phases", "--phase", meta.spans.iter().map(|span| span.name.as_str()));
        return Err(Error::lacks(trace.path(), format!("phase `{name}`"), known));
    }
    let wanted = |span: &&Span| names.iter().any(|name| is_named(meta, span, name));
    Ok(Windows::of(meta.spans.iter().filter(wanted)))
}

/// True if `path` is the span's name, after any of the names around it.
fn is_named(meta: &Meta, span: &Span, path: &str) -> bool {
    let Some(mut outer) = path.strip_suffix(&span.name) else { return false };
    for around in meta.ancestry(span.parent).take(MAX_PATH_DEPTH) {
        let Some(rest) = outer.strip_suffix('/') else { break };
        outer = rest.strip_suffix(&around.name).unwrap_or(outer);
    }
    outer.is_empty()
}

fn step_windows(trace: &Trace, steps: &Interval) -> Result<Windows> {
    let spans = &trace.meta().spans;
    let wanted = |span: &&Span| span.step.is_some_and(|step| steps.contains(&step));
    if spans.iter().any(|span| wanted(&span)) {
        return Ok(Windows::of(spans.iter().filter(wanted)));
    }
    let known = || spans.iter().filter_map(|span| span.step);
    let help = match known().min().zip(known().max()) {
        Some((first, last)) => format!("its steps run from {first} to {last}"),
        None => "it has no steps at all: leave out --step".to_owned(),
    };
    Err(Error::lacks(trace.path(), format!("step {}", show_interval(steps, units::count)), help))
}

fn choices<'a>(what: &str, option: &str, names: impl Iterator<Item = &'a str>) -> String {
    const SHOWN: usize = 12;
    let mut distinct = Vec::new();
    for name in names {
        if distinct.len() <= SHOWN && !distinct.contains(&name) {
            distinct.push(if distinct.len() == SHOWN { "..." } else { name });
        }
    }
    if distinct.is_empty() {
        return format!("it has no {what} at all: leave out {option}");
    }
    format!("its {what} are: {}", distinct.join(", "))
}

fn show_interval(interval: &Interval, show: fn(u64) -> String) -> String {
    match (*interval.start(), *interval.end()) {
        (from, to) if from == to => show(from),
        (from, u64::MAX) => format!("from {}", show(from)),
        (0, to) => format!("up to {}", show(to)),
        (from, to) => format!("{} to {}", show(from), show(to)),
    }
}

type Parsed<T> = std::result::Result<T, ParseError>;

fn interval(text: &str, value: fn(&str) -> Parsed<u64>) -> Parsed<Interval> {
    let Some((from, to)) = ["..=", "..", "-"].iter().find_map(|dots| text.split_once(dots)) else {
        return value(text).map(|only| only..=only);
    };
    let end = |text: &str, open| if text.trim().is_empty() { Ok(open) } else { value(text) };
    let interval = end(from, 0)?..=end(to, u64::MAX)?;
    if interval.is_empty() || text.starts_with('-') {
        return Err(ParseError { expected: "a range FROM..TO with the lower end first" });
    }
    Ok(interval)
}

fn counts(text: &str) -> Parsed<Interval> {
    interval(text, units::parse_count)
}

fn times(text: &str) -> Parsed<Interval> {
    interval(text, units::parse_duration_us)
}

fn sizes(text: &str) -> Parsed<Interval> {
    interval(text, units::parse_size)
}

fn kind(text: &str) -> Parsed<Kind> {
    let name = match text.trim().to_lowercase().replace('_', "-").as_str() {
        "alloc" | "allocation" => "allocate".to_owned(),
        "oom" | "failure" => "failed".to_owned(),
        name => name.to_owned(),
    };
    Kind::ALL.into_iter().find(|&kind| kind_name(kind) == name).ok_or(ParseError {
        expected: "allocate, free, failed, free-completed, segment-reserved or segment-released",
    })
}
