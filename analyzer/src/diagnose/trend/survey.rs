//! Judges everything in an input that could leak, each by itself, and leads with the worst.
//!
//! The subjects are the members of a log, or the pools, the mappings and the resident memory of a
//! process. A run has those of each of its processes.

use poolscope_schema::PoolId;
use serde::Serialize;

use super::advice::{ALL_CLEAR, KEPT_GRAPH};
use super::process::LEAST_GROWTH_BYTES;
use super::series::{Series, Subject};
use super::{By, Rule, Settings, Trend, Verdict};
use crate::analysis::outcome::main_pool;
use crate::analysis::process::has_census;
use crate::analysis::reach::is_prelude;
use crate::analysis::state::sum;
use crate::scan::{Filter, Progress};
use crate::trace::Trace;
use crate::units::{self, MIB};
use crate::{Error, Result};

/// The advice names at most this many other subjects.
const MOST_NAMED: usize = 4;

/// A subject that was judged beside the one that leads.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Other {
    pub path: String,
    /// Such as `pool cpu`, `the process` or `GPU 2`.
    pub subject: String,
    pub verdict: Verdict,
    pub reason: String,
    /// What its lasting growth added over the run.
    pub growth_bytes: Option<u64>,
}

/// How to judge a trace's subjects.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub by: By,
    pub filter: Filter,
    pub settings: Settings,
}

impl Survey {
    /// One report on the whole of a trace. `None` if it holds nothing to judge.
    pub fn worst(&self, trace: &Trace) -> Option<Trend> {
        let mut all = self.subjects(trace, &Progress::default()).ok()?.into_iter();
        let mut trend = all.next()?.or_worse(all.collect());
        trend.weigh_unseen(&crate::analysis::unseen::of(trace));
        Some(trend)
    }

    /// Every subject of a trace, with the one that a command would choose first.
    pub fn subjects(&self, trace: &Trace, progress: &Progress) -> Result<Vec<Trend>> {
        let meta = trace.meta();
        if !meta.series.is_empty() {
            let length_us = self.member_window_us(trace)?;
            let judged = |all: Vec<Series>| {
                let all = all.into_iter().filter(|series| !series.rows.is_empty());
                all.map(|series| self.judge_logged(trace, series))
            };
            let others = judged(Series::other_columns(trace, &self.filter, length_us));
            let growing = others.filter(|own| {
                self.settings.rule == Rule::Default && own.growth_bytes() >= Some(MIB)
            });
            return Ok(judged(Series::members(trace, &self.filter, length_us))
                .chain(growing)
                .collect());
        }
        let main = main_pool(trace).filter(|_| trace.whole().is_some()).map(|pool| pool.id);
        let mut all = vec![match main {
            Some(pool) => self.pool(trace, pool, progress)?,
            None => self.judge(trace, Series::of_samples(trace, None, &self.by, &self.filter)?)?,
        }];
        all.extend(self.other_pools(trace, main, progress));
        let has_process = has_census(trace) && self.filter.takes_any_kind_and_size();
        let process = has_process.then(|| self.process_with(trace, &all).ok()).flatten();
        // Address space matters only as far as it fills the process.
        all.retain(|own| !own.series.description.is_mappings() || own.is_resident_growth());
        all.extend(process);
        Ok(all)
    }

    pub fn pool(&self, trace: &Trace, pool: PoolId, progress: &Progress) -> Result<Trend> {
        let filter = self.filter.clone().only_pool(pool);
        self.judge(trace, Series::of_pool(trace, pool, &self.by, &filter, progress)?)
    }

    /// The process as a whole, with what its pools say of their call sites.
    pub fn process(&self, trace: &Trace, progress: &Progress) -> Result<Trend> {
        self.process_with(trace, &self.other_pools(trace, None, progress))
    }

    pub fn judge(&self, trace: &Trace, series: Series) -> Result<Trend> {
        refuse_if_empty(trace, &series)?;
        Ok(Trend::of(trace, series, &self.settings))
    }

    /// A series that does not grow as a whole may have grown until its process died.
    fn judge_logged(&self, trace: &Trace, series: Series) -> Trend {
        let life = series.life_that_ended().filter(|_| self.settings.rule == Rule::Default);
        let whole = Trend::of(trace, series, &self.settings);
        let Some((life, ending)) = life.filter(|_| whole.growth_slope.is_none()) else {
            return whole;
        };
        let window = self.settings.window.min(life.rows.len());
        let life = Trend::of(trace, life, &Settings { window, ..self.settings });
        match life.growth_slope.map(|slope| life.series.pace(slope)) {
            Some(pace) if life.series.brief_rise_bytes().is_some() => {
                let is_named = life.series.subject == Subject::Member;
                let name = if is_named { &life.series.name } else { "The series" };
                Trend { reason: format!("{name} grew by {pace}. {ending}"), ..life }
            }
            _ => whole,
        }
    }

    fn process_with(&self, trace: &Trace, all: &[Trend]) -> Result<Trend> {
        let series = Series::of_process(trace, &self.by, &self.filter)?;
        refuse_if_empty(trace, &series)?;
        let is_part = |own: &&Trend| {
            let (series, is_growing) = (&own.series, own.growth_slope.is_some());
            series.pool_id.is_some()
                && !series.description.is_on_device()
                && (!series.description.is_mappings() || !is_growing || own.is_resident_growth())
        };
        let pools: Vec<&Trend> = all.iter().filter(is_part).collect();
        Ok(Trend::with_pools(trace, series, &self.settings, &pools))
    }

    /// The pools but `main`, and the program's own mappings.
    fn other_pools(&self, trace: &Trace, main: Option<PoolId>, progress: &Progress) -> Vec<Trend> {
        let meta = trace.meta();
        let is_wanted = |id: PoolId| {
            meta.description(id).contents != poolscope_schema::fact::Contents::HeapMappings
                && Some(id) != main
                && trace.pool_summary(id).is_some()
        };
        let pools = meta.all_pools().filter(|pool| !is_prelude(pool) && is_wanted(pool.id));
        pools.filter_map(|pool| self.pool(trace, pool.id, progress).ok()).collect()
    }

    /// The length of the windows in which a log's rows are to be joined, if any.
    fn member_window_us(&self, trace: &Trace) -> Result<Option<u64>> {
        let mut points = trace.meta().series.iter().flat_map(|own| &own.1);
        match self.by {
            By::Auto => Ok(None),
            By::Time(Some(us)) if points.all(|point| point.time_us.is_some()) => Ok(Some(us)),
            _ => {
                let help = "leave out --by: each row is a point. Rows with times can be joined \
                            with a duration, such as `--by 10s`";
                Err(Error::lacks(trace.path(), "such stretches to take peaks of", help))
            }
        }
    }
}

fn refuse_if_empty(trace: &Trace, series: &Series) -> Result<()> {
    if series.rows.is_empty() { Err(nothing_selected(trace)) } else { Ok(()) }
}

pub fn nothing_selected(trace: &Trace) -> Error {
    let help = "loosen the filters, or choose other stretches with --by";
    Error::lacks(trace.path(), "peaks in the selection", help)
}

impl Trend {
    /// What lasting growth added over the run.
    pub fn growth_bytes(&self) -> Option<u64> {
        let slope = self.growth_slope?;
        let bytes = (slope * self.series.rows.len() as f64).ceil() as u64;
        // A leak that began late has added no more than its sites hold.
        let leaks = || self.rows.iter().filter(|row| row.is_growing());
        let held_bytes = sum(leaks().map(|row| row.held_bytes));
        let is_whole = leaks().map(|row| row.slope).sum::<f64>() > 0.9 * slope;
        Some(if is_whole && bytes / 3 > held_bytes / 2 { held_bytes } else { bytes })
    }

    /// What a member of a log or a process without a recorded heap gained, if it has too few rows for
    /// a verdict and was still rising.
    pub fn brief_rise_bytes(&self) -> Option<u64> {
        match self.series.subject {
            _ if self.shape.is_some() => None,
            Subject::Member => self.series.brief_rise_bytes(),
            _ => self.series.unrecorded_rise_bytes,
        }
    }

    fn is_resident_growth(&self) -> bool {
        let bytes = self.growth_bytes().unwrap_or(0) as f64;
        self.is_resident() && bytes * self.touched_share >= LEAST_GROWTH_BYTES
    }

    /// True for a process that grows only as far as its pools do, which say so themselves.
    pub fn repeats_its_pools(&self) -> bool {
        self.series.is_process()
            && self
                .growth_slope
                .is_some_and(|all| self.own_slope.is_none_or(|own| own < all / 10.0))
    }

    /// How strong this subject's claim is to lead in place of the usual one, if it has any.
    fn alarm(&self) -> Option<(u8, u64)> {
        let is_member = matches!(self.series.subject, Subject::Member);
        match self.verdict {
            _ if self.repeats_its_pools() => None,
            Verdict::MonotonicGrowth => {
                // What runs out first is the worst, and otherwise what grows most.
                let left_us = self.limit.and_then(|own| own.time_left_us).filter(|_| is_member);
                Some(left_us.map_or((4, self.growth_bytes().unwrap_or(0)), |us| (5, u64::MAX - us)))
            }
            Verdict::InsufficientEvidence if self.site_that_takes_over().is_some() => Some((3, 0)),
            Verdict::InsufficientEvidence if self.filling.is_some() => Some((3, 0)),
            Verdict::InsufficientEvidence if is_member && self.shape.is_some() => Some((3, 0)),
            Verdict::InsufficientEvidence => Some((3, self.brief_rise_bytes()?)),
            Verdict::PossibleAllocatorRetention => Some((2, 0)),
            Verdict::StablePlateau if is_member => Some((1, 0)),
            Verdict::StablePlateau => None,
        }
    }

    /// True if this subject of another process is worth the attention of someone who asked about
    /// the whole run.
    pub fn is_alarming(&self) -> bool {
        let keeps_growing = self.footprint.as_ref().is_some_and(|own| own.still_growing);
        self.alarm().is_some() && self.growth_bytes().map_or(keeps_growing, |bytes| bytes >= MIB)
    }

    /// The worst of this trend and `others`, which tells of the rest. Of equals, the first leads.
    #[must_use]
    pub fn or_worse(self, others: Vec<Trend>) -> Trend {
        let mut all: Vec<(bool, Trend)> =
            [(true, self)].into_iter().chain(others.into_iter().map(|own| (false, own))).collect();
        all.sort_by_key(|own| std::cmp::Reverse(own.1.alarm()));
        let (is_usual, mut lead) = all.remove(0);
        all.retain(|(_, own)| !own.repeats_its_pools());
        if !is_usual || lead.process.is_some() {
            lead.reason = lead.placed_reason();
        }
        let mut named = Vec::new();
        for (_, other) in &all {
            let is_growth = other.verdict == Verdict::MonotonicGrowth;
            if is_growth && other.path == lead.path && other.series.subject == Subject::Pool {
                lead.other_growing_pools.extend(other.series.pool.clone());
            }
            if is_growth && other.keeps_graph() && !lead.advice.iter().any(|one| one == KEPT_GRAPH)
            {
                lead.advice.insert(lead.advice.len().min(1), KEPT_GRAPH.to_owned());
            }
            // A list or a dict that keeps small objects grows too, and its line is exact.
            let container = other.rows.first().filter(|row| is_growth && row.is_growing());
            let is_heap = other.path == lead.path && other.series.description.is_heap();
            if let Some(row) = container.filter(|_| is_heap && lead.grows_in_python_arenas()) {
                let name = row.site.full_name();
                let advice = format!(
                    "Look first at {name}. It grows too, and may be what keeps Python's small objects."
                );
                lead.advice.insert(0, advice);
            }
            named.extend(other.as_advice());
            lead.others.push(Other {
                path: other.path.clone(),
                subject: other.series.subject_name(),
                verdict: other.verdict,
                reason: other.reason.clone(),
                growth_bytes: other.growth_bytes(),
            });
        }
        if lead.verdict == Verdict::StablePlateau && !named.is_empty() {
            lead.advice.iter_mut().for_each(|one| *one = one.replace(ALL_CLEAR, ""));
        }
        let rest = named.len().saturating_sub(MOST_NAMED) as u64;
        named.truncate(MOST_NAMED);
        named.extend((rest > 0).then(|| format!("`--json` lists {} more.", units::count(rest))));
        lead.advice.extend(named);
        lead
    }

    /// Adds that other processes grew, but ended too soon to show whether that would last.
    pub fn note_brief_growers(&mut self, count: u64) {
        let who = match count {
            0 => return,
            1 => "Another process".to_owned(),
            _ => format!("{} other processes", units::count(count)),
        };
        self.advice.iter_mut().for_each(|one| *one = one.replace(ALL_CLEAR, ""));
        self.advice.push(format!(
            "{who} grew until the end of a short life. `poolscope check` on the run, with \
             `--max-growth 0`, names the lines."
        ));
    }

    /// The reason, with the process and the pool that it is about.
    fn placed_reason(&self) -> String {
        let is_pool =
            self.series.subject == Subject::Pool && !self.series.description.is_mappings();
        let pool = is_pool.then(|| self.series.subject_name());
        let place: Vec<String> = pool.into_iter().chain(self.process.clone()).collect();
        match place.join(" of ") {
            place if place.is_empty() => self.reason.clone(),
            place => format!("In {place}: {}", self.reason),
        }
    }

    /// What the report on another subject says of this one, if anything.
    fn as_advice(&self) -> Option<String> {
        let subject = self.series.subject_name();
        let subject =
            self.process.as_ref().map_or(subject.clone(), |own| format!("{subject} of {own}"));
        let at = self.rows.first().filter(|row| row.is_growing());
        let at = at.map_or(String::new(), |row| format!(", at {}", row.site.full_name()));
        match (self.verdict, self.growth_slope, &self.shape) {
            (Verdict::MonotonicGrowth, Some(slope), _) => {
                Some(format!("Also growing: {subject}, by {}{at}.", self.series.pace(slope)))
            }
            (Verdict::InsufficientEvidence, _, Some(shape)) if self.may_grow_much(shape.slope) => {
                Some(format!(
                    "Not ruled out: growth in {subject}, by {}.",
                    self.series.pace(shape.slope)
                ))
            }
            _ => self.brief_rise_bytes().map(|bytes| {
                let time = match self.series.is_process() {
                    true => "a short run".to_owned(),
                    false => format!("only {}", self.series.extent()),
                };
                let bytes = units::size(bytes);
                format!("Not ruled out: growth in {subject}, which rose by {bytes} in {time}.")
            }),
        }
    }

    fn may_grow_much(&self, slope: f64) -> bool {
        slope * self.series.rows.len() as f64 >= MIB as f64
    }
}
