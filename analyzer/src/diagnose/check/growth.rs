//! `--max-growth`, on every subject that `trend` judges.

use super::finding::{Finding, Gate, Ruling, measured};
use crate::analysis::process::{self, Part};
use crate::diagnose::trend::{Course, Subject, Survey, Trend};
use crate::scan::{Filter, Progress};
use crate::trace::Trace;

/// A finding for each member of a log, or for each selected pool and for the process.
pub(super) fn findings(
    trace: &Trace,
    filter: &Filter,
    only_process: bool,
    limit: u64,
) -> Vec<Finding> {
    let (survey, progress) =
        (Survey { filter: filter.clone(), ..Survey::default() }, Progress::default());
    let trends = match filter.pool() {
        _ if only_process => survey.process(trace, &progress).map(|one| vec![one]),
        Some(pool) => survey.pool(trace, pool, &progress).map(|one| vec![one]),
        None => survey.subjects(trace, &progress),
    };
    // Without censuses, only a pool's own report tells of the memory outside it.
    let speaks_for_rss = filter.pool().is_none() && !process::has_census(trace);
    match trends {
        Ok(trends) => (trends.iter())
            .filter(|own| only_process || !own.repeats_its_pools())
            .map(|own| finding(own, limit, speaks_for_rss))
            .collect(),
        Err(error) => {
            let (outcome, detail) = (Ruling::Skipped, Some(error.to_string()));
            vec![Finding { outcome, detail, ..measured(Gate::Growth, None, limit) }]
        }
    }
}

fn finding(trend: &Trend, limit: u64, speaks_for_rss: bool) -> Finding {
    let series = &trend.series;
    let pool = match series.subject {
        Subject::Member => Some(series.name.clone()),
        _ => series.pool.clone(),
    };
    let finding = |outcome, value| Finding {
        outcome,
        value,
        pool: pool.clone(),
        detail: Some(trend.reason.clone()),
        ..measured(Gate::Growth, None, limit)
    };
    let rise = |slope: f64| (slope * series.rows.len() as f64).ceil() as u64;
    if let Some(bytes) = trend.growth_bytes() {
        let [low, _, high] = trend.growth_slopes.unwrap_or_default().map(rise);
        if series.is_light() && (low.max(1)..high).contains(&limit) {
            let detail = format!(
                "{} This is a light heap's estimate, and the limit is within its error.",
                trend.reason
            );
            return Finding { detail: Some(detail), ..finding(Ruling::Unknown, Some(bytes)) };
        }
        return finding(if bytes > limit { Ruling::Failed } else { Ruling::Passed }, Some(bytes));
    }
    let Some(shape) = &trend.shape else {
        let rise_bytes = trend.brief_rise_bytes().filter(|&bytes| bytes > limit);
        return finding(rise_bytes.map_or(Ruling::Skipped, |_| Ruling::Unknown), rise_bytes);
    };

    if let Some(row) = trend.site_that_takes_over().filter(|row| row.site.bytes > limit) {
        return finding(Ruling::Unknown, Some(row.site.bytes));
    }

    // Idle heap is not live, but growth that nothing explains may be.
    let unexplained = trend.footprint.as_ref().filter(|own| {
        let is_asked = series.is_process()
            || trend.may_leak_small_objects()
            || speaks_for_rss && own.measure == "RSS";
        is_asked && own.still_growing && own.part != Some(Part::Idle)
    });
    match (shape.course, unexplained) {
        (_, Some(own)) if own.growth_bytes > limit => {
            let detail = match trend.may_leak_small_objects() {
                true => {
                    "RSS keeps growing where Python keeps its small objects; record with PYTHONMALLOC=malloc"
                }
                false => {
                    "RSS keeps growing, and the record does not show whether that memory is in use"
                }
            };
            Finding {
                detail: Some(detail.to_owned()),
                ..finding(Ruling::Unknown, Some(own.growth_bytes))
            }
        }
        _ if series.is_process() && !trend.may_hold_more() => finding(Ruling::Passed, Some(0)),
        (Course::Growing | Course::Unclear, _) => {
            let outcome =
                if rise(shape.slope_high) > limit { Ruling::Unknown } else { Ruling::Passed };
            finding(outcome, Some(rise(shape.slope)))
        }
        (Course::Level | Course::LevelledOff, _) => finding(Ruling::Passed, Some(0)),
    }
}
