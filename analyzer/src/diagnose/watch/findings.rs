//! What a pass over the whole of a trace says of its process: the verdict of `trend`, the call sites
//! that grow, and the parts of RSS.

use serde::Serialize;

use crate::Result;
use crate::analysis::moment::Moment;
use crate::analysis::process::{self, Account, Parts};
use crate::analysis::unseen;
use crate::analysis::when::now_unix_us;
use crate::diagnose::trend::{Settings, SiteCourse, Survey, Trend, Verdict};
use crate::scan::{Progress, find_pool};
use crate::trace::{State, Trace};

const MOST_SITES: usize = 5;

/// What the user narrowed the question to.
#[derive(Debug, Clone, Default)]
pub struct Question {
    /// A pool's name, or `process`.
    pub pool: Option<String>,
    pub limit_bytes: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Findings {
    /// When the trace was read.
    pub unix_us: u64,
    /// `None` if there is nothing to judge yet.
    pub verdict: Option<Verdict>,
    pub reason: String,
    /// Those that grow or may, the fastest leak first.
    pub sites: Vec<SiteGrowth>,
    /// The growth that lasts, of the process's resident memory or of a log's series.
    pub growth_bytes_per_second: Option<f64>,
    /// What the allocator has idle, and fills before RSS grows.
    #[serde(skip)]
    pub idle_bytes: u64,
    /// Of the pools with a limit of their own, the one that reaches it first, and after how long.
    #[serde(skip)]
    pub first_to_run_out: Option<(u64, String)>,
    pub census: Option<Census>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SiteGrowth {
    pub name: String,
    pub course: SiteCourse,
    /// `None` in a run that is too short to give a rate.
    pub growth_bytes_per_second: Option<f64>,
    pub held_bytes: u64,
    /// The figures come from a sample of the stacks.
    pub is_estimate: bool,
}

/// The last census of a running process, or of any other the one at its peak.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Census {
    pub time_us: u64,
    pub is_at_peak: bool,
    pub rss_bytes: u64,
    pub parts: Parts,
    /// How much of it no census saw, and was filled in from the events.
    pub estimated_bytes: u64,
    pub largest_holders: Vec<Holder>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Holder {
    pub name: String,
    pub bytes: u64,
    pub is_estimate: bool,
}

impl Findings {
    /// Those of the process, or of each series of a log with its name.
    pub fn all(trace: &Trace, question: &Question) -> Vec<(Option<String>, Findings)> {
        let (unix_us, is_log) = (now_unix_us(), !trace.meta().series.is_empty());
        let limit_bytes = question.limit_bytes.filter(|_| is_log);
        let survey = Survey {
            settings: Settings { limit_bytes, ..Settings::default() },
            ..Survey::default()
        };
        let mut findings =
            match subjects(trace, &survey, question.pool.as_deref().filter(|_| !is_log)) {
                Ok(trends) if is_log => {
                    let member = |own: Trend| {
                        let (name, pace) =
                            (own.series.name.clone(), per_second(&own, own.growth_slope));
                        let (verdict, reason) = (Some(own.verdict), own.reason);
                        (
                            Some(name),
                            Findings {
                                unix_us,
                                verdict,
                                reason,
                                growth_bytes_per_second: pace,
                                ..Findings::default()
                            },
                        )
                    };
                    return trends.into_iter().map(member).collect();
                }
                Ok(trends) => Findings::of_subjects(trace, trends),
                Err(error) => Findings {
                    reason: format!("There is no verdict: {error}."),
                    ..Findings::default()
                },
            };
        (findings.unix_us, findings.census) = (unix_us, Census::of(trace));
        vec![(None, findings)]
    }

    fn of_subjects(trace: &Trace, trends: Vec<Trend>) -> Findings {
        // The series of a trace that has nothing but samples is RSS too.
        let is_resident =
            |own: &&Trend| own.series.is_limited_by_rss() || own.series.name.starts_with("RSS");
        let growing = trends.iter().filter(is_resident).filter_map(|own| {
            let limit = own.limit?;
            Some((own.series.is_process(), limit.bytes_per_hour?, limit.idle_bytes))
        });
        let growth = growing.max();
        let others = trends.iter().filter(|own| !is_resident(own));
        let running_out =
            others.filter_map(|own| Some((own.limit?.time_left_us?, own.series.subject_name())));
        let findings = Findings {
            sites: sites(&trends),
            growth_bytes_per_second: growth
                .map(|own| own.1 as f64 / 3600.0)
                .filter(|&pace| pace > 0.0),
            idle_bytes: growth.map_or(0, |own| own.2),
            first_to_run_out: running_out.min(),
            ..Findings::default()
        };
        let mut trends = trends.into_iter();
        let Some(mut worst) = trends.next().map(|usual| usual.or_worse(trends.collect())) else {
            return findings;
        };
        worst.weigh_unseen(&unseen::of(trace));
        Findings { verdict: Some(worst.verdict), reason: worst.reason, ..findings }
    }
}

fn subjects(trace: &Trace, survey: &Survey, pool: Option<&str>) -> Result<Vec<Trend>> {
    let progress = &Progress::default();
    match pool.map(|name| (name, find_pool(trace, name))) {
        None => survey.subjects(trace, progress),
        Some((process::POOL, Err(_))) => Ok(vec![survey.process(trace, progress)?]),
        Some((_, found)) => Ok(vec![survey.pool(trace, found?, progress)?]),
    }
}

fn per_second(trend: &Trend, slope: Option<f64>) -> Option<f64> {
    Some(slope? / trend.series.point_us()? * 1e6)
}

/// A site that its pool and the process both name is given as the pool saw it.
fn sites(trends: &[Trend]) -> Vec<SiteGrowth> {
    let mut sites: Vec<SiteGrowth> = Vec::new();
    for trend in trends {
        for row in trend.rows.iter().filter(|row| row.course != SiteCourse::Levelled) {
            let name = row.site.full_name();
            if sites.iter().all(|other| other.name != name) {
                sites.push(SiteGrowth {
                    name,
                    course: row.course,
                    growth_bytes_per_second: per_second(trend, Some(row.slope)),
                    held_bytes: row.held_bytes,
                    is_estimate: row.site.error_bytes.is_some(),
                });
            }
        }
    }
    let pace = |site: &SiteGrowth| site.growth_bytes_per_second.unwrap_or(0.0);
    sites.sort_by(|a, b| a.course.cmp(&b.course).then(pace(b).total_cmp(&pace(a))));
    sites.truncate(MOST_SITES);
    sites
}

impl Census {
    fn of(trace: &Trace) -> Option<Census> {
        let is_at_peak = matches!(trace.state(), State::Finished | State::Abandoned);
        let account =
            Account::at(trace, if is_at_peak { &Moment::Peak } else { &Moment::End }).ok()?;
        let holders = account.holders.iter().take(MOST_SITES).map(|own| Holder {
            name: own.site.full_name(),
            bytes: own.site.bytes,
            is_estimate: own.site.error_bytes.is_some(),
        });
        let Account { time_us, rss_bytes, parts, estimated_bytes, .. } = account;
        let largest_holders = holders.collect();
        Some(Census { time_us, is_at_peak, rss_bytes, parts, estimated_bytes, largest_holders })
    }
}
