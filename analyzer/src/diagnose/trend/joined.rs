//! The trend of a heap whose recording began late.
//!
//! A light heap does not see the frees of blocks that are older than its recording. Its total then
//! rises even where new blocks only replace old ones, as in a full cache. So RSS decides how much
//! growth there is, and the call sites say only whose it is.

use super::residence::Residence;
use super::series::{Row, Series};
use super::shape::{Course, Trajectory};
use super::site_course::Evidence;
use super::site_trends::{SiteTrend, SiteTrends};
use super::split::LEAST_RSS_BYTES;
use crate::trace::Trace;

/// A leak's blocks may come to this many times the rise of RSS, since some fill idle memory.
const MOST_EXCESS: f64 = 1.3;
/// A site that adds this many times what RSS does may still leak a part of it.
const MOST_REPLACED: f64 = 4.0;

/// Replaces the pool's own course in `shape` with that of RSS, and takes back the verdict on the sites
/// that RSS does not bear out. `slopes` are those of the pool's lasting growth; what is left of them
/// is returned.
pub(super) fn hold_against_rss(
    trace: &Trace,
    series: &Series,
    shape: &mut Trajectory,
    sites: &mut SiteTrends,
    slopes: Option<[f64; 3]>,
) -> Option<[f64; 3]> {
    let points = series.rows.len() as f64;
    let values: Vec<u64> = series.rows.iter().filter_map(Row::program_bytes).collect();
    let Some(rss) = Trajectory::of(&values).map(|own| own.stretched(points / values.len() as f64))
    else {
        sites.acquit(Evidence::Replaces, |_| true);
        shape.course = if shape.course == Course::Level { Course::Level } else { Course::Unclear };
        return None;
    };
    [shape.slope_low, shape.slope, shape.slope_high] = rss.slopes();
    shape.detectable_slope = rss.detectable_slope.max(LEAST_RSS_BYTES as f64 / points);
    shape.steps.clear();
    shape.course = match rss.course {
        Course::Growing | Course::Unclear if rss.slope * points >= LEAST_RSS_BYTES as f64 => {
            rss.course
        }
        _ => Course::Level,
    };
    if shape.course != Course::Growing || slopes.is_none() {
        sites.acquit(Evidence::Replaces, |_| true);
        return None;
    }

    let (residence, pool) = (Residence::of(trace), series.pool.as_deref().unwrap_or_default());
    let touched = |site: &SiteTrend| {
        let share = residence.as_ref().map(|own| own.touched_share(pool, &[&site.whole_name()]));
        share.filter(|&share| share > 0.0).unwrap_or(1.0)
    };
    let mut leaks: Vec<(&SiteTrend, f64)> =
        sites.leaks().map(|site| (site, site.slope * touched(site))).collect();
    if leaks.is_empty() {
        return Some(rss.slopes());
    }
    // The site whose rate is nearest to that of RSS has the first claim on it.
    leaks.sort_by(|a, b| (a.1 / rss.slope).ln().abs().total_cmp(&(b.1 / rss.slope).ln().abs()));
    let (mut room, mut confirmed, mut resident) = (MOST_EXCESS * rss.slope_high, Vec::new(), 0.0);
    for &(site, slope) in &leaks {
        let least = slope * (1.0 - 2.0 * site.error_share()).max(0.5);
        if least <= room
            || confirmed.is_empty()
                && site == leaks[leaks.len() - 1].0
                && slope < MOST_REPLACED * rss.slope
        {
            (room, resident) = (room - slope, resident + slope);
            confirmed.extend([site.site.name.clone(), site.whole_name()]);
        }
    }
    sites.acquit(Evidence::Replaces, |site| !confirmed.contains(&site.site.name));
    if confirmed.is_empty() {
        shape.course = Course::Unclear;
        return None;
    }
    // RSS is exact, and the sites' rates are estimates. Only untouched blocks make them differ much.
    let untouched = sites.leaks().map(|site| site.slope).sum::<f64>() / resident;
    let slopes = rss.slopes().map(|slope| slope.min(2.0 * resident) * untouched);
    sites.cap_slopes(slopes[1]);
    Some(slopes)
}
