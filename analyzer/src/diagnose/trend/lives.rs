//! The lives within a log's series. A monitor goes on writing after the process that it follows has
//! been killed, or restarted, and the series as a whole then does not rise.

use super::series::{Row, Series};
use super::shape::LEAST_POINTS;
use crate::units::{MIB, counted, size};

/// A fall to below this share of the row before ends a life.
const FALL: f64 = 0.7;
/// A series has reached its limit from this share of it on.
const FULL: f64 = 0.95;
/// What is left once the process is gone is less than one part in this many.
const GONE_DIVISOR: u64 = 10;

impl Series {
    /// The longest life that ended at the limit or for good, with a sentence on how it did.
    pub(super) fn life_that_ended(&self) -> Option<(Series, String)> {
        let goes_on = |a: &Row, b: &Row| b.peak_bytes as f64 >= FALL * a.peak_bytes as f64;
        let (mut end, mut ended, mut times_full) = (0, Vec::new(), 0);
        let last_high = |bytes: u64| self.rows.iter().rposition(|row| row.peak_bytes >= bytes);
        for life in self.rows.chunk_by(goes_on) {
            end += life.len();
            let (last, Some(next)) = (&life[life.len() - 1], self.rows.get(end)) else { break };
            let limit =
                self.limit_bytes.filter(|&bytes| last.peak_bytes as f64 >= FULL * bytes as f64);
            times_full += u64::from(limit.is_some());
            if life.len() >= LEAST_POINTS
                && (limit.is_some() || last_high(last.peak_bytes / GONE_DIVISOR) < Some(end))
            {
                ended.push((life, limit, next));
            }
        }
        let (life, limit, next) = ended.into_iter().max_by_key(|own| own.0.len())?;
        let (place, left) = (self.place(next), size(next.peak_bytes));
        let ending = match limit.map(size) {
            Some(limit) if times_full > 1 => format!(
                "It reached its limit, {limit}, {}, and each time fell as after a kill.",
                counted(times_full, "time")
            ),
            Some(limit) => format!(
                "It reached its limit, {limit}, and fell to {left} at {place}, as after a kill."
            ),
            None => format!("It fell to {left} at {place}, as when a process ends."),
        };
        // The limit is behind it, so there is no time left to tell of.
        Some((Series { rows: life.to_vec(), limit_bytes: None, ..self.clone() }, ending))
    }

    /// What a series that is too short for a verdict gained, if it was still rising at its end.
    pub(super) fn brief_rise_bytes(&self) -> Option<u64> {
        steady_rise(&self.peaks(), MIB.max(self.rows.last()?.peak_bytes / 20))
    }
}

/// How far `bytes` rose, if each half of them rose by at least `least_bytes`.
pub(super) fn steady_rise(bytes: &[u64], least_bytes: u64) -> Option<u64> {
    let [first, middle, last] =
        [0, bytes.len() / 2, bytes.len().checked_sub(1)?].map(|at| bytes[at]);
    let rises = |from: u64, to: u64| to.saturating_sub(from) >= least_bytes;
    (rises(first, middle) && rises(middle, last)).then(|| last - first)
}
