//! The resident memory of a process over time, in parts that stack up to its RSS.

use serde::Serialize;

use super::timeline::{Gauge, Landmarks, Line, Timeline, XAxis};
use crate::analysis::process::{self, Part, Point, Stacked};
use crate::scan::Filter;
use crate::trace::{At, Trace};

/// From the bottom up. The steadiest come first, so that they do not ride on the others' swings.
const ORDER: [Part; 7] = [
    Part::Files,
    Part::Recorder,
    Part::Stacks,
    Part::Mapped,
    Part::Live,
    Part::Idle,
    Part::Unexplained,
];

/// More call sites than this cannot be told apart.
const MOST_SITES: usize = 5;
/// A call site that never held this fraction of the peak is not set apart.
const LEAST_SHARE: u64 = 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ResidentChart {
    pub timeline: Timeline,
    /// Where each census stands.
    pub x: Vec<u64>,
    /// For each of `x`, whether it was filled in from the events.
    pub is_estimate: Vec<bool>,
    /// From the bottom up, without the parts that never hold anything.
    pub bands: Vec<PartBand>,
    /// The samples of RSS, which are more frequent than the censuses.
    pub rss: Option<Line>,
    pub limit: Option<Line>,
    /// Where RSS was highest, and how high.
    pub peak: (u64, u64),
    pub landmarks: Landmarks,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PartBand {
    pub part: Part,
    /// One for each census.
    pub bytes: Vec<u64>,
    /// The part's largest call sites, each with its name and its share of `bytes`.
    pub sites: Vec<(String, Vec<u64>)>,
}

impl ResidentChart {
    /// `None` if `filter` selects no census.
    pub fn of(trace: &Trace, filter: &Filter, axis: XAxis, columns: u32) -> Option<ResidentChart> {
        let at = |point: &Point| At { seq: point.seq, time_us: Some(point.time_us), thread: None };
        let x_of = |at: At| if axis == XAxis::Time { at.time_us.unwrap_or(0) } else { at.seq };
        let stacked = Stacked::of(trace, 4 * MOST_SITES);
        let mut shown = Vec::from_iter(0..stacked.points.len());
        shown.retain(|&index| filter.matches_note(&at(&stacked.points[index])));
        shown.sort_by_key(|&index| x_of(at(&stacked.points[index])));
        let points = Vec::from_iter(shown.iter().map(|&index| stacked.points[index]));
        let highest = points.iter().rev().max_by_key(|point| point.rss_bytes)?;
        let x: Vec<u64> = points.iter().map(|point| x_of(at(point))).collect();
        let sampled = trace.meta().samples.iter().filter(|(at, _)| filter.matches_note(at));
        let all = sampled.map(|(at, _)| x_of(*at)).chain(x.iter().copied());
        let timeline = Timeline { axis, from: all.clone().min()?, to: all.max()?, columns };

        let sites = stacked.holders.iter().filter(|(holder, _)| !holder.site.frames.is_empty());
        let sites = sites
            .map(|(holder, bytes)| (holder, Vec::from_iter(shown.iter().map(|&at| bytes[at]))));
        let is_large =
            |bytes: &[u64]| bytes.iter().any(|&own| own > highest.rss_bytes / LEAST_SHARE);
        let sites = Vec::from_iter(sites.filter(|site| is_large(&site.1)).take(MOST_SITES));
        let band = |part: Part| PartBand {
            part,
            bytes: points.iter().map(|point| point.parts.get(part)).collect(),
            sites: (sites.iter().filter(|site| site.0.part == part))
                .map(|(holder, bytes)| (holder.site.name.clone(), bytes.clone()))
                .collect(),
        };
        let bands = ORDER.into_iter().map(band).filter(|own| own.bytes.iter().any(|&b| b > 0));
        let mut lines = timeline.samples(trace, &[Gauge::Cgroup], None);
        let rss = timeline.samples(trace, &[Gauge::Rss], None).pop();
        let seen = rss.iter().flat_map(|line| line.points.iter().copied());
        let seen = seen.chain([(x_of(at(highest)), highest.rss_bytes)]).max_by_key(|own| own.1)?;
        let peak = match process::peak_rss(trace).filter(|_| filter.takes_any_place()) {
            // Neither a census nor a sample caught this spike.
            Some(peak) if axis == XAxis::Time && peak.bytes - peak.bytes / 20 > seen.1 => {
                (timeline.clamp(peak.time_us.unwrap_or(seen.0)), peak.bytes)
            }
            peak => (seen.0, peak.map_or(seen.1, |peak| peak.bytes)),
        };
        Some(ResidentChart {
            timeline,
            is_estimate: points.iter().map(|point| point.is_estimate).collect(),
            bands: bands.collect(),
            x,
            rss,
            limit: lines.pop().filter(|line| line.is_limit),
            peak,
            landmarks: timeline.landmarks(trace),
        })
    }
}
