//! The call sites that hold more late in a run than just after warm-up.

use poolscope_schema::Columns;

use super::series::{Row, Series};
use super::split::early_and_late;
use crate::analysis::moment::Moment;
use crate::analysis::sites::Site;
use crate::analysis::top::{self, Top};
use crate::trace::Trace;

/// Each site's bytes and blocks are its growth. Like is compared with like: trough with trough if
/// `by_floors`, else peak with peak.
pub fn sites(
    trace: &Trace,
    series: &Series,
    by_floors: bool,
    limit: usize,
    remarks: &mut Vec<String>,
) -> Vec<Site> {
    let Some(pool) = series.pool_id.filter(|_| limit > 0 && trace.has(Columns::STACK)) else {
        return Vec::new();
    };
    let detailed = &series.rows[series.rows.partition_point(Row::is_outlined)..];
    if detailed.len() < series.rows.len() {
        remarks.push("call sites are compared only over the stretch that still has events".into());
    }
    let moment = |rows: &[Row]| {
        let readings =
            rows.iter().map(|row| if by_floors { row.level.floor } else { row.level.peak });
        let lowest = readings.min_by_key(|reading| reading.bytes)?;
        Some(lowest.next_seq.checked_sub(1).map_or(Moment::Start, Moment::Seq))
    };
    let (early, late) = early_and_late(detailed);
    let Some(at) = moment(late) else { return Vec::new() };
    let request =
        top::Request { at, since: moment(early), by: Some(top::By::Site), ..Default::default() };
    match Top::of(trace, pool, &request) {
        Ok(top) => {
            remarks.extend(top.remarks);
            // A difference that sampling, or the replacing of inherited blocks, could make is none.
            let replaced = top.since.map_or(0, |since| since.unlisted_freed_bytes);
            let is_clear = |site: &Site| {
                site.bytes.saturating_sub(replaced) / 2 > site.error_bytes.unwrap_or(0)
            };
            top.sites.into_iter().map(|row| row.site).filter(is_clear).take(limit).collect()
        }
        Err(error) => {
            remarks.push(format!("no call sites are named: {error}"));
            Vec::new()
        }
    }
}
