//! The call sites of a pool, each with its own verdict, and what they say of the pool's.

use foldhash::HashMap;
use poolscope_schema::{Columns, StackId};
use rayon::prelude::*;
use serde::Serialize;

use super::instants::{Instant, Instants, usual_move};
use super::series::{Row, Series};
use super::shape::{Course, LEAST_POINTS, Trajectory, warm_up_points};
use super::site_course::{Evidence, Judgement, SiteCourse};
use crate::analysis::sites::{Group, Grouping, Pattern, Site, SiteHistory, StackHistories, Stacks};
use crate::trace::Trace;
use crate::units::MIB;

/// Only this many sites are judged: those that grew most.
const MOST_JUDGED: usize = 32;

/// A call site's verdict. Its bytes and blocks are its growth since warm-up.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SiteTrend {
    #[serde(flatten)]
    pub site: Site,
    pub course: SiteCourse,
    pub evidence: Evidence,
    /// The slope that lasts to the end, for each point of the series.
    #[serde(rename = "slope_bytes_per_point")]
    pub slope: f64,
    /// What it holds at the end.
    pub held_bytes: u64,
    /// What it held over the run, for a picture.
    #[serde(skip)]
    pub curve: Vec<Instant>,
    /// Its growth in the second half of the run.
    #[serde(skip)]
    late_bytes: f64,
    #[serde(skip)]
    late_error_bytes: f64,
}

impl SiteTrend {
    /// Judges `site` by its history, whose instants lie `stride` points of the series apart. `None`
    /// if it never clearly grew.
    pub fn of(site: Site, history: &SiteHistory, stride: f64) -> Option<SiteTrend> {
        let held = &history.held;
        let (start, end) = (warm_up_points(held.len()), held.len().checked_sub(1)?);
        let Judgement { evidence, slope } = Judgement::of(history);
        let rise = |from: usize| held[end].bytes - held[from].bytes;
        let grew = |from: usize| rise(from) > 2.0 * history.error_bytes(from, end) + 0.5;
        let course = evidence.course();
        if course != SiteCourse::Growing
            && (evidence == Evidence::Level || !grew(0) && !grew(start))
        {
            return None;
        }
        let site = Site {
            bytes: rise(start).round() as u64,
            blocks: (held[end].blocks - held[start].blocks).round() as u64,
            error_bytes: Some(history.error_bytes(start, end).round() as u64).filter(|&e| e > 0),
            ..site
        };
        let (slope, held_bytes) = (slope / stride, held[end].bytes.round() as u64);
        let (late_bytes, late_error_bytes) = (rise(end / 2), history.error_bytes(end / 2, end));
        Some(SiteTrend {
            site,
            course,
            evidence,
            slope,
            held_bytes,
            curve: Vec::new(),
            late_bytes,
            late_error_bytes,
        })
    }

    /// Keeps what the site held at the `instants` of its history.
    pub(super) fn with_curve(self, history: &SiteHistory, instants: &[Instant]) -> SiteTrend {
        let held = instants.iter().zip(&history.held);
        let curve =
            held.map(|(instant, held)| Instant { bytes: held.bytes as u64, ..*instant }).collect();
        SiteTrend { curve, ..self }
    }

    /// The name of the site that this is, or is a part of.
    pub(super) fn whole_name(&self) -> String {
        self.site.whole().map_or_else(|| self.site.name.clone(), |whole| whole.1.to_string())
    }

    /// One standard error of its growth, as a share of that.
    pub(super) fn error_share(&self) -> f64 {
        self.site.error_bytes.unwrap_or(0) as f64 / self.site.bytes.max(1) as f64
    }

    /// Puts the leaks first, and the fastest of them first of all.
    pub fn rank(sites: &mut [SiteTrend]) {
        let size = |one: &SiteTrend| (one.site.bytes, one.held_bytes);
        sites.sort_by(|a, b| {
            (a.course.cmp(&b.course))
                .then(b.slope.total_cmp(&a.slope))
                .then(size(b).cmp(&size(a)))
                .then(a.site.name.cmp(&b.site.name))
        });
    }

    /// With `share` of its bytes, in a series whose points are each as long as `points` of its own.
    pub(super) fn scaled(&self, share: f64, points: f64) -> SiteTrend {
        let part = |bytes: u64| (bytes as f64 * share) as u64;
        let site = Site { bytes: part(self.site.bytes), ..self.site.clone() };
        SiteTrend {
            site,
            slope: self.slope * share * points,
            held_bytes: part(self.held_bytes),
            curve: self.curve.iter().map(|at| Instant { bytes: part(at.bytes), ..*at }).collect(),
            ..*self
        }
    }

    pub fn is_growing(&self) -> bool {
        self.course == SiteCourse::Growing
    }

    pub(super) fn takes_over(&self) -> bool {
        self.evidence == Evidence::TakesOver
    }

    fn take_verdict(&mut self, evidence: Evidence, slope: f64) {
        (self.course, self.evidence, self.slope) = (evidence.course(), evidence, slope);
    }
}

/// The verdicts of a pool's call sites, ranked.
#[derive(Debug, Default)]
pub(super) struct SiteTrends {
    pub sites: Vec<SiteTrend>,
    /// The same, with a site that holds most of the memory split into its parts.
    pub rows: Vec<SiteTrend>,
    /// The ids of the events after warm-up and at the end, between which the sites grew.
    seqs: Option<[u64; 2]>,
    /// How much the pool's troughs rose in the second half of the sites' histories.
    late_bytes: f64,
    /// The lowest trough in each tenth of those histories.
    lowest: Vec<u64>,
    /// One standard error of the change in all that has a stack, from warm-up to the end.
    pub error_bytes: Option<f64>,
}

impl SiteTrends {
    pub fn rank(&mut self) {
        SiteTrend::rank(&mut self.sites);
        SiteTrend::rank(&mut self.rows);
    }

    pub fn of(trace: &Trace, series: &Series, remarks: &mut Vec<String>) -> SiteTrends {
        let Some(pool) = series.pool_id.filter(|_| trace.has(Columns::STACK)) else {
            return SiteTrends::default();
        };
        let instants = Instants::of(trace, pool, series);
        let (seqs, floors): (Vec<u64>, Vec<u64>) =
            instants.all.iter().map(|at| (at.next_seq, at.bytes)).unzip();
        if seqs.len() < LEAST_POINTS {
            return SiteTrends::default();
        }
        if !instants.are_kept && series.rows.iter().any(Row::is_outlined) {
            remarks
                .push("call sites are judged only over the stretch that still has events".into());
        }
        let read = if instants.are_kept { StackHistories::of_totals } else { StackHistories::of };
        let histories = match read(trace, pool, &seqs) {
            Ok(histories) => histories,
            Err(error) => {
                remarks.push(format!("no call sites are named: {error}"));
                return SiteTrends::default();
            }
        };
        let mut stacks = Stacks::resolve(trace, histories.last.stack_ids());
        remarks.extend_from_slice(stacks.remarks());
        let (start, end) = (warm_up_points(seqs.len()), seqs.len() - 1);
        let growth: HashMap<Option<StackId>, [f64; 2]> = (histories.last.stack_ids().map(Some))
            .map(|stack| (stack, [start, 0].map(|from| histories.growth_since(stack, from))))
            .collect();
        stacks.split_unequally(&histories.last);

        let judge = |grouping| {
            let mut groups = Group::all(&stacks, &histories.last, grouping);
            let grown = |group: &Group, from: usize| {
                group.members.iter().map(|stack| growth[stack][from]).sum::<f64>() as i64
            };
            groups.retain(|group| {
                grown(group, 0).max(grown(group, 1)) > 0 && !stacks.is_unfocused(group.leader)
            });
            // A site that grew only during warm-up is context, so it comes later.
            groups.sort_by_cached_key(|group| -grown(group, 0).max(grown(group, 1) / 10));
            groups.truncate(MOST_JUDGED);
            let judged = groups.into_par_iter().filter_map(|mut group| {
                // The stack to show is the one that grew most.
                let by_growth = |a: &&_, b: &&_| growth[*a][0].total_cmp(&growth[*b][0]);
                let most = group.members.iter().rev().max_by(by_growth);
                group.leader = most.copied().filter(|s| growth[s][0] > 0.0).unwrap_or(group.leader);
                let history = histories.of_stacks(&group.members);
                let trend = SiteTrend::of(group.site(&stacks), &history, instants.stride())?;
                Some((trend.with_curve(&history, &instants.all), group))
            });
            judged.collect::<Vec<_>>()
        };
        let mut sites = judge(Grouping::OwnLine);
        let mut rows = if stacks.is_split() { judge(Grouping::Row) } else { sites.clone() };
        // A leak may be clear only before it is split.
        for (site, group) in sites.iter().filter(|(site, _)| site.is_growing()) {
            let is_part = |part: &Group| group.members.contains(&part.leader);
            if !rows.iter().any(|(row, part)| row.is_growing() && is_part(part)) {
                rows.retain(|(_, part)| !is_part(part));
                rows.push((site.clone(), group.clone()));
            }
        }
        // A site leaks if one of its parts does.
        for (site, group) in sites.iter_mut().filter(|(site, _)| !site.is_growing()) {
            let parts = rows
                .iter()
                .filter(|(row, part)| row.is_growing() && group.members.contains(&part.leader));
            if let Some((row, _)) = parts.max_by(|a, b| a.0.slope.total_cmp(&b.0.slope)) {
                site.take_verdict(row.evidence, row.slope);
            }
        }
        let [sites, rows] = [sites, rows].map(|judged| {
            let mut trends: Vec<SiteTrend> = judged.into_iter().map(|one| one.0).collect();
            SiteTrend::rank(&mut trends);
            trends
        });
        let late_bytes = floors[end] as f64 - floors[end / 2] as f64;
        let seqs = Some([seqs[start], seqs[end]].map(|next_seq| next_seq.saturating_sub(1)));
        let tenth = |at: usize| &floors[at * floors.len() / 10..(at + 1) * floors.len() / 10];
        let lowest = (0..10).filter_map(|at| tenth(at).iter().copied().min()).collect();
        let error_bytes = series.is_light().then(|| {
            let all: Vec<_> = histories.last.stack_ids().map(Some).collect();
            histories.of_stacks(&all).error_bytes(start, end)
        });
        SiteTrends { sites, rows, seqs, late_bytes, lowest, error_bytes }
    }

    /// Weighs the sites' verdicts against the pool's `shape`. If growth lasts, returns its lowest,
    /// likeliest and highest slope.
    pub fn lasting_slopes(&mut self, shape: &Trajectory, series: &Series) -> Option<[f64; 3]> {
        let pool_grows = shape.course == Course::Growing;
        if !pool_grows {
            let level = series.rows.last().map_or(0, |row| row.peak_bytes) as f64;
            let rise = self.leaks().map(|row| row.slope).sum::<f64>() * series.rows.len() as f64;
            let are_offset = self.are_offset();
            let is_minor = rise < (level / 200.0).min(MIB as f64) || are_offset;
            // A leak beside a backlog that drains looks the same as a cache that changes hands.
            let least_bytes = ((level / 10.0) as u64).max(MIB);
            self.acquit(Evidence::TakesOver, |own| {
                are_offset && own.evidence == Evidence::KeepsOldest && own.site.bytes > least_bytes
            });
            self.acquit(Evidence::Outweighed, |site| is_minor || series.is_negligible(site.slope));
        }
        if pool_grows && !series.is_light() && self.leaks().next().is_none() {
            self.overrule_chance_slowing(shape.slope);
        }
        if self.leaks().next().is_none() {
            return (pool_grows && !self.caches_explain(0.75)).then(|| shape.slopes());
        }
        let slope: f64 = self.leaks().map(|row| row.slope).sum();
        let margin =
            2.0 * self.leaks().map(|row| row.slope * row.error_share()).fold(0.0, f64::hypot);
        // An exact pool's own slope is the better figure, but only the leaks' part of it lasts.
        let is_all_leak = !series.is_light()
            && ((shape.slope - slope).abs() <= margin || !self.caches_explain(0.2));
        if pool_grows
            && is_all_leak
            && slope > 0.0
            && (shape.slope - slope).abs() <= margin.max(slope / 10.0)
        {
            let leaks =
                self.sites.iter_mut().chain(&mut self.rows).filter(|site| site.is_growing());
            leaks.for_each(|site| site.slope *= shape.slope / slope);
        }
        Some(match pool_grows && is_all_leak {
            true => shape.slopes(),
            false => [slope - margin, slope, slope + margin],
        })
    }

    /// A site's samples can seem to slow down by chance. If the site makes most of the pool's growth,
    /// the pool's exact total shows whether it really does.
    fn overrule_chance_slowing(&mut self, slope: f64) {
        let [_, start, _, _, early, _, late, _, _, end] = self.lowest[..] else { return };
        if (end as f64 - late as f64) < 0.95 * (early as f64 - start as f64) {
            return;
        }
        let least_bytes = 0.75 * (end as f64 - start as f64);
        for own in self.sites.iter_mut().chain(&mut self.rows) {
            let is_most = own.site.bytes as f64 > least_bytes;
            if own.evidence == Evidence::Slowing && own.site.error_bytes.is_some() && is_most {
                own.take_verdict(Evidence::KeepsRising, slope);
            }
        }
        self.rank();
    }

    /// The `top` command that shows the stacks of the first row.
    pub fn command(&self, trace: &Trace, series: &Series) -> Option<String> {
        let (site, [since, at]) = (&self.rows.first()?.site, self.seqs?);
        let (path, pool) = (trace.path().to_string_lossy(), series.pool.as_ref()?);
        let (since, at) = (since.to_string(), at.to_string());
        // The line of a library that a part is named by has other callers too.
        let own = site.frames.get(site.own_frame.max(site.site_frame)?)?;
        let focus = Pattern::quote(&own.line.and(own.place(1)).unwrap_or(own.function_label()));
        // A dot matches itself, and reads better unescaped.
        let focus = focus.replace("\\.", ".");
        let words = ["poolscope", "top", &path, "--pool", pool, "--since", &since, "--at", &at];
        shlex::try_join(words.into_iter().chain(["--focus", &focus, "--full"])).ok()
    }

    pub fn leaks(&self) -> impl Iterator<Item = &SiteTrend> {
        self.rows.iter().filter(|row| row.is_growing())
    }

    /// True if the pool grew by far less than the growing sites, which then only took over from
    /// others.
    fn are_offset(&self) -> bool {
        let grown: f64 = self.leaks().map(|row| row.late_bytes).sum();
        let [.., middle, _, _, _, _, last] = self.lowest[..] else { return false };
        // Without the evidence of old blocks, the pool must also pass its earlier levels.
        let keeps_oldest = self.leaks().any(|row| row.evidence == Evidence::KeepsOldest);
        let highest = self.lowest.iter().take(5).fold(middle, |most, &own| most.max(own));
        let (before, slack) = match keeps_oldest {
            true => (middle, 3.0 * usual_move(self.lowest.iter().skip(4).copied())),
            false => (highest, 0.0),
        };
        last as f64 - before as f64 + slack < grown / 3.0
    }

    /// True if sites that behave as caches account for this share of the pool's late growth.
    fn caches_explain(&self, share: f64) -> bool {
        let caches = || self.rows.iter().filter(|row| row.evidence.is_bounded());
        let error = caches().map(|row| row.late_error_bytes).fold(0.0, f64::hypot);
        let explained = caches().map(|row| row.late_bytes).sum::<f64>() + 3.0 * error;
        caches().next().is_some() && explained > share * self.late_bytes
    }

    /// Takes back the verdict of the growing sites that this evidence `applies` to.
    pub fn acquit(&mut self, evidence: Evidence, applies: impl Fn(&SiteTrend) -> bool) {
        for site in self
            .sites
            .iter_mut()
            .chain(&mut self.rows)
            .filter(|site| site.is_growing() && applies(site))
        {
            site.take_verdict(evidence, site.slope);
        }
        self.rank();
    }

    /// No site leaks faster than `slope`.
    pub fn cap_slopes(&mut self, slope: f64) {
        for site in self.sites.iter_mut().chain(&mut self.rows).filter(|site| site.is_growing()) {
            site.slope = site.slope.min(slope);
        }
    }
}
