//! How far off the memory limit is.

use serde::Serialize;

use super::series::{Row, Series, early_and_late};

/// What is left is `None` unless something is still growing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Limit {
    pub limit_bytes: u64,
    /// The highest footprint in the last tenth of the run. On the host, that is RSS where it is known.
    pub used_bytes: u64,
    pub points_left: Option<u64>,
    /// At the two ends of the slope's interval. The latest is `None` if the slope may be zero.
    pub earliest_points_left: Option<u64>,
    pub latest_points_left: Option<u64>,
    pub time_left_us: Option<u64>,
    /// The pace behind `time_left_us`, and the idle memory that the growth fills first.
    #[serde(skip)]
    pub bytes_per_hour: Option<u64>,
    #[serde(skip)]
    pub idle_bytes: u64,
}

impl Limit {
    /// `slopes` are those of whatever grows fastest: its lowest, likeliest and highest. It takes
    /// `idle_bytes` from the allocator before the footprint grows.
    pub(super) fn of(
        limit_bytes: u64,
        series: &Series,
        slopes: Option<[f64; 3]>,
        idle_bytes: u64,
    ) -> Limit {
        let late = early_and_late(&series.rows).1;
        let footprint =
            |row: &Row| row.system_bytes.max(row.reserved_bytes).max(Some(row.peak_bytes));
        let last_rss = || series.rows.iter().rev().find_map(|row| row.system_bytes);
        let used_bytes = match series.is_limited_by_rss() {
            true => late.iter().filter_map(|row| row.system_bytes).max().or_else(last_rss),
            false => late.iter().filter_map(footprint).max(),
        };
        let used_bytes = used_bytes.unwrap_or(0);
        let room = limit_bytes.saturating_sub(used_bytes.saturating_sub(idle_bytes)) as f64;
        let left = |at: usize| slopes.map(|all| all[at]).filter(|&s| s > 0.0).map(|s| room / s);
        let points_left = left(1);
        Limit {
            limit_bytes,
            used_bytes,
            bytes_per_hour: slopes
                .zip(series.point_us())
                .map(|(all, us)| (all[1] / us * 3600e6) as u64),
            idle_bytes,
            points_left: points_left.map(|points| points as u64),
            earliest_points_left: left(2).map(|points| points as u64),
            latest_points_left: left(0).map(|points| points as u64),
            time_left_us: points_left.zip(series.point_us()).map(|(n, each)| (n * each) as u64),
        }
    }
}
