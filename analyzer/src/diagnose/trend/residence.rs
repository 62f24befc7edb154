//! What a process's censuses say about a stretch of time: which part of RSS grew, and who holds it.

use std::sync::Arc;

use serde::Serialize;

use super::series::{Row, Series, early_and_late};
use crate::analysis::process::{self, Holder, Part, Point, Stacked};
use crate::analysis::sites::{Amount, SiteHistory};
use crate::trace::Trace;

/// Only this many of the largest holders are followed.
const MOST_HOLDERS: usize = 64;

/// How much one part of RSS changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct PartChange {
    pub part: Part,
    pub change_bytes: i64,
}

/// A call site whose blocks become resident bit by bit, as the program first writes to them.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Filling {
    pub site: String,
    pub growth_bytes: u64,
    /// How much more its blocks can take.
    pub untouched_bytes: u64,
    pub still_growing: bool,
}

pub(super) fn change_of(changes: &[PartChange], parts: &[Part]) -> f64 {
    changes.iter().filter(|own| parts.contains(&own.part)).map(|own| own.change_bytes as f64).sum()
}

/// The censuses of one process, without those of its final cleaning up.
pub(super) struct Residence(Stacked);

impl Residence {
    /// `None` for a trace without censuses. The first call takes a pass over the events.
    pub fn of(trace: &Trace) -> Option<Arc<Residence>> {
        let make = || {
            let mut stacked = Stacked::of(trace, MOST_HOLDERS);
            let end_us = stacked.points.last().map_or(0, |last| last.time_us);
            while let [.., before, last] = stacked.points[..]
                && last.rss_bytes < before.rss_bytes - before.rss_bytes / 10
                && last.time_us >= end_us - end_us / 10
            {
                stacked.points.pop();
            }
            Residence(stacked)
        };
        process::has_census(trace).then(|| trace.derived(make))
    }

    /// A figure of the censuses at any time, on a line between the two nearest.
    fn at(&self, time_us: u64, figure: impl Fn(usize) -> u64) -> f64 {
        let points = &self.0.points;
        let Some(last) = points.len().checked_sub(1) else { return 0.0 };
        let next = points.partition_point(|point| point.time_us < time_us);
        let (from, to) = (next.saturating_sub(1).min(last), next.min(last));
        let (from_us, to_us) = (points[from].time_us as f64, points[to].time_us as f64);
        let share = ((time_us as f64 - from_us) / (to_us - from_us).max(1.0)).clamp(0.0, 1.0);
        figure(from) as f64 * (1.0 - share) + figure(to) as f64 * share
    }

    /// The mean of a figure of the censuses, at the times of `rows`.
    fn mean(&self, rows: &[Row], figure: impl Fn(usize) -> u64) -> f64 {
        let times = || rows.iter().filter_map(|row| row.time_us);
        times().map(|time_us| self.at(time_us, &figure)).sum::<f64>()
            / times().count().max(1) as f64
    }

    /// A figure's change from the tenth of a series after its warm-up to its last tenth.
    fn change(&self, series: &Series, figure: impl Fn(usize) -> u64) -> f64 {
        let (early, late) = early_and_late(&series.rows);
        self.mean(late, &figure) - self.mean(early, &figure)
    }

    fn part(&self, part: Part) -> impl Fn(usize) -> u64 {
        move |index| self.0.points[index].parts.get(part)
    }

    /// What a part held in the last tenth of a series.
    pub fn late_bytes(&self, series: &Series, part: Part) -> u64 {
        self.mean(early_and_late(&series.rows).1, self.part(part)) as u64
    }

    /// Each part's change. What grew most comes first.
    pub fn changes(&self, series: &Series) -> Vec<PartChange> {
        let change = |part| PartChange {
            part,
            change_bytes: self.change(series, self.part(part)).round() as i64,
        };
        let mut changes = Part::ALL.map(change).to_vec();
        changes.sort_by_key(|own| std::cmp::Reverse(own.change_bytes));
        changes
    }

    /// The censuses that were taken during a series.
    pub fn during(&self, series: &Series) -> impl Iterator<Item = &Point> {
        let time_of = |row: Option<&Row>| row.and_then(|row| row.time_us).unwrap_or(0);
        let last_us = series.spacing_us().unwrap_or(0.0) as u64;
        let times =
            time_of(series.rows.first())..=time_of(series.rows.last()).saturating_add(last_us);
        self.0.points.iter().filter(move |point| times.contains(&point.time_us))
    }

    /// How much of what these call sites take from a pool becomes resident, from 0 to 1. Pages of
    /// files do not count, because the kernel can drop them. With no known site, all of them count.
    pub fn touched_share(&self, pool: &str, sites: &[&str]) -> f64 {
        let of_pool = || {
            let holders = self.0.holders.iter().map(|own| &own.0);
            holders.filter(|holder| holder.pool.as_deref() == Some(pool))
        };
        let is_named = |holder: &&Holder| sites.contains(&holder.site.name.as_str());
        let knows_a_site = of_pool().any(|holder| is_named(&holder));
        let (mut touched, mut all) = (0.0, 0.0);
        for holder in of_pool().filter(|holder| is_named(holder) || !knows_a_site) {
            touched += if holder.part == Part::Files { 0.0 } else { holder.site.bytes as f64 };
            all += holder.site.bytes as f64 + holder.untouched_bytes as f64;
        }
        touched / f64::max(all, 1.0)
    }

    /// The holder in a level pool that accounts for most of the growth of RSS, if there is one.
    pub fn filling(
        &self,
        series: &Series,
        rss_growth_bytes: u64,
        still_growing: bool,
    ) -> Option<Filling> {
        let rise = |bytes: &[u64]| self.change(series, |index| bytes[index]) as u64;
        let of_pool = self.0.holders.iter().filter(|own| own.0.pool == series.pool);
        let live = of_pool.filter(|own| own.0.part == Part::Live);
        let (holder, growth_bytes) =
            live.map(|own| (&own.0, rise(&own.1))).max_by_key(|own| own.1)?;
        (growth_bytes > rss_growth_bytes / 2).then(|| Filling {
            site: holder.site.full_name(),
            growth_bytes,
            untouched_bytes: holder.untouched_bytes,
            still_growing,
        })
    }

    /// The holders of these parts, each with what it held at the rows of a series.
    pub fn histories(&self, series: &Series, parts: &[Part]) -> Vec<(&Holder, SiteHistory)> {
        let holders = self.0.holders.iter().filter(|own| parts.contains(&own.0.part));
        let held = |bytes: &[u64]| {
            let amount = |row: &Row| Amount {
                bytes: self.at(row.time_us.unwrap_or(0), |index| bytes[index]),
                ..Amount::default()
            };
            SiteHistory { held: series.rows.iter().map(amount).collect(), ages: None }
        };
        holders.map(|(holder, bytes)| (holder, held(bytes))).collect()
    }
}
