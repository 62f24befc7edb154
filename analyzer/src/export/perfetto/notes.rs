//! Phases and steps as slices; samples and series as counters; marks, errors and gaps as instants.

use std::collections::BTreeMap;
use std::io;

use super::packet::{self, Annotation, TrackEvent};
use super::{Lane, Timeline, named};
use crate::scan::Filter;
use crate::trace::{At, Span};

/// How many of a thread's tracks are tried for a span before it gets a new one.
const MOST_TRIED_LANES: usize = 64;

pub fn write(timeline: &mut Timeline, filter: &Filter) -> io::Result<()> {
    spans(timeline, filter)?;
    instants(timeline, filter)?;
    samples(timeline, filter)
}

/// The slices of one track must nest, so a span that outlasts the one around it moves to another.
struct Nest {
    lane: Lane,
    /// When the open slices end, outermost first.
    ends_us: Vec<u64>,
}

impl Nest {
    fn close_until(&mut self, timeline: &mut Timeline, time_us: u64) -> io::Result<()> {
        while let Some(end_us) = self.ends_us.pop_if(|end_us| *end_us <= time_us) {
            let end = TrackEvent { kind: packet::SLICE_END, ..Default::default() };
            timeline.emit(&mut self.lane, end_us, end)?;
        }
        Ok(())
    }
}

fn spans(timeline: &mut Timeline, filter: &Filter) -> io::Result<()> {
    let (trace, meta) = (timeline.trace, timeline.trace.meta());
    let end = At { seq: trace.end_seq(), ..Default::default() };
    let last_us = [Some(end), meta.ending.map(|e| e.0), meta.samples.last().map(|s| s.0)];
    let last_us = last_us.iter().flatten().map(|at| timeline.time_us(at)).max().unwrap_or(0);
    let is_selected = |span: &&Span| {
        let seqs = span.seqs();
        let inside = filter.seqs().start.max(seqs.start);
        let time_us = span.begin.time_us.max(filter.time_us().map(|times| *times.start()));
        let ended = span.end.is_some_and(|end| end.time_us.is_some_and(|end| Some(end) < time_us));
        inside <= seqs.end
            && !ended
            && filter.matches_note(&At { seq: inside, time_us, thread: None })
    };
    let mut threads: BTreeMap<Option<u32>, Vec<Nest>> = BTreeMap::new();
    for span in meta.spans.iter().filter(is_selected) {
        let from_us = timeline.time_us(&span.begin);
        let to_us = span.end.map_or(last_us, |end| timeline.time_us(&end)).max(from_us);
        let (nests, mut fitting) = (threads.entry(span.thread).or_default(), None);
        for (index, nest) in nests.iter_mut().enumerate().take(MOST_TRIED_LANES) {
            nest.close_until(timeline, from_us)?;
            if nest.ends_us.last().is_none_or(|&end_us| end_us >= to_us) {
                fitting = Some(index);
                break;
            }
        }
        let index = fitting.unwrap_or_else(|| {
            let name = span.thread.map_or("Phases".into(), |id| format!("Phases of thread {id}"));
            nests.push(Nest { lane: Lane::new(name), ends_us: Vec::new() });
            nests.len() - 1
        });
        let name = span.step.map_or(span.name.clone(), |step| format!("{} {step}", span.name));
        let numbers = [("step", span.step), ("seq", Some(span.begin.seq))];
        timeline.emit(
            &mut nests[index].lane,
            from_us,
            named(packet::SLICE_BEGIN, name, &numbers),
        )?;
        nests[index].ends_us.push(to_us);
    }
    threads.values_mut().flatten().try_for_each(|nest| nest.close_until(timeline, u64::MAX))
}

fn instants(timeline: &mut Timeline, filter: &Filter) -> io::Result<()> {
    let (trace, meta) = (timeline.trace, timeline.trace.meta());
    let instant = |name: &str, detail: Option<(&str, &str)>, events: Option<u64>| {
        let mut event = named(packet::INSTANT, name, &[("lost_events", events)]);
        let text = |(name, text): (&str, &str)| Annotation {
            name: name.into(),
            text: Some(text.into()),
            number: None,
        };
        event.annotations.extend(detail.map(text));
        event
    };
    let marks = meta.marks.iter().map(|(at, name)| (*at, instant(name, None, None)));
    let errors = meta.errors.iter();
    let errors = errors.map(|e| (e.at, instant(&e.type_name, Some(("message", &e.message)), None)));
    let gaps =
        meta.gaps.iter().map(|(at, g)| (*at, instant("gap", Some(("cause", &g.cause)), g.events)));
    let damage = trace.damage().into_iter().filter_map(|part| {
        let at = At { seq: part.seqs.as_ref()?.start, ..Default::default() };
        Some((at, instant("damage", Some(("cause", &part.to_string())), None)))
    });
    let lanes: [(&str, Vec<(At, TrackEvent)>); 3] = [
        ("Marks", marks.collect()),
        ("Errors", errors.collect()),
        ("Gaps in the record", gaps.chain(damage).collect()),
    ];
    for (name, mut events) in lanes {
        events.retain(|(at, _)| filter.matches_note(at));
        events.sort_by_key(|(at, _)| timeline.time_us(at));
        let mut lane = Lane::new(name);
        for (at, event) in events {
            timeline.emit(&mut lane, timeline.time_us(&at), event)?;
        }
    }
    Ok(())
}

fn samples(timeline: &mut Timeline, filter: &Filter) -> io::Result<()> {
    let meta = timeline.trace.meta();
    let mut lanes: BTreeMap<String, Lane> = BTreeMap::new();
    for (at, sample) in meta.samples.iter().filter(|(at, _)| filter.matches_note(at)) {
        let host = [
            ("RSS", sample.rss_bytes),
            ("cgroup used", sample.cgroup_used_bytes),
            ("machine used", sample.machine_used_bytes),
        ];
        let host = host.into_iter().filter_map(|(name, bytes)| Some((name.to_owned(), bytes?)));
        let devices =
            sample.devices.iter().map(|d| (format!("device {} used", d.index), d.used_bytes));
        for (name, bytes) in host.chain(devices) {
            let lane = lanes.entry(name).or_insert_with_key(|name| Lane::counter(name, None));
            timeline.count(lane, timeline.time_us(at), bytes)?;
        }
    }
    for (name, points) in &meta.series {
        let mut lane = Lane::counter(name, None);
        for (seq, point) in (0..).zip(points) {
            if filter.matches_note(&At { seq, time_us: point.time_us, thread: None }) {
                timeline.count(&mut lane, point.time_us.unwrap_or(seq), point.bytes)?;
            }
        }
    }
    Ok(())
}
