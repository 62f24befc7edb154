//! The resident memory of the whole process: its parts over time, and who holds them.

use serde::Serialize;

use super::Detail;
use super::calls::Calls;
use super::holders::keep_own_frame;
use crate::analysis::chart::{ResidentChart, XAxis};
use crate::analysis::moment::Moment;
use crate::analysis::process::{ProcessTop, has_census};
use crate::analysis::sites::Grouping;
use crate::scan::Filter;
use crate::trace::Trace;

/// The samples of RSS are thinned to this many columns.
const MOST_COLUMNS: u32 = 1_536;
const MOST_ROWS: usize = 100;

#[derive(Debug, Clone, Serialize)]
pub struct ResidentView {
    pub chart: ResidentChart,
    pub peak: ResidentMoment,
    pub end: ResidentMoment,
}

#[derive(Debug, Clone, Serialize)]
pub struct ResidentMoment {
    /// Its rows keep only the user's own frame. The others are in `calls`.
    pub top: ProcessTop,
    pub calls: Calls,
    /// How far the account can be trusted.
    pub nearness: String,
}

impl ResidentView {
    /// `None` if the trace has no census.
    pub(super) fn of(trace: &Trace, detail: Detail) -> Option<ResidentView> {
        let columns = detail.columns.min(MOST_COLUMNS);
        let chart = || ResidentChart::of(trace, &Filter::default(), XAxis::Time, columns);
        Some(ResidentView {
            chart: has_census(trace).then(chart)??,
            peak: ResidentMoment::of(trace, &Moment::Peak, detail)?,
            end: ResidentMoment::of(trace, &Moment::End, detail)?,
        })
    }
}

impl ResidentMoment {
    fn of(trace: &Trace, moment: &Moment, detail: Detail) -> Option<ResidentMoment> {
        let rows = detail.rows.min(MOST_ROWS);
        let mut top = ProcessTop::of(trace, moment, None, Grouping::OwnLine, rows).ok()?;
        // The page shows the finer rows, as `top` does.
        top.sites = std::mem::take(&mut top.rows);
        (top.other_sites, top.other_bytes) = (top.other_rows, top.other_row_bytes);
        let calls = Calls::of_leaders(top.sites.iter().map(|row| &row.holder.site));
        for site in top.sites.iter_mut().map(|row| &mut row.holder.site) {
            site.name = site.full_name();
            keep_own_frame(site);
        }
        Some(ResidentMoment { nearness: top.account.nearness(), top, calls })
    }
}
