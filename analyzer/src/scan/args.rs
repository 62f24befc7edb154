//! The filters as the user gives them, and their translation into one trace's terms.

use std::path::Path;

use poolscope_schema::{Columns, Kind, PoolId};

use super::windows::Windows;
use super::{Filter, Interval};
use crate::trace::{Meta, Span, Trace};
use crate::{Error, Result, units};

/// A path is looked for among this many of the spans around a phase.
const MAX_PATH_DEPTH: usize = 256;

/// Every filter but the pool, which commands also use to choose.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FilterArgs {
    pub seq: Option<Interval>,
    pub time: Option<Interval>,
    pub phase: Vec<String>,
    pub step: Option<Interval>,
    pub kind: Vec<Kind>,
    pub size: Option<Interval>,
    pub thread: Vec<u32>,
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
        let all = Filter::shown(trace);
        Ok(Filter {
            pool: pool.map(|name| find_pool(trace, name)).transpose()?,
            hidden: all.hidden,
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
    let pools: Vec<_> = trace.meta().all_pools().collect();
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
