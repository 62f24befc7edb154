//! Puts the rows of one series in the order in which they happened.

use super::clock::Times;
use crate::input::text::dates::{DAY_US, HOUR_US};

/// Fewer falling numbers than this may be durations that happen to fall.
const LEAST_FALLING: usize = 8;

/// What had to be done to the rows.
#[derive(Debug, Clone, Copy, Default)]
pub struct Changes {
    pub reversed: bool,
    pub sorted: bool,
    /// The row at which the clock was set back by an hour.
    pub set_back_at: Option<usize>,
    /// The first row whose time is missing, or falls where nothing explains that.
    pub unusable_at: Option<usize>,
}

/// `rows` are indexes into `times`, and `step` gives a row's number where the table counts them.
pub fn arrange(
    rows: &mut [usize],
    times: Option<&mut Times>,
    step: impl Fn(usize) -> Option<i64>,
    changes: &mut Changes,
) {
    let (step_rises, step_falls) = rises_and_falls(rows.iter().filter_map(|&row| step(row)));
    let steps_fall = step_rises == 0 && step_falls >= 2;
    let is_newest_first = times.as_deref().map_or(steps_fall, |times| {
        let (rises, falls) = rises_and_falls(rows.iter().filter_map(|&row| times.us[row]));
        match times.are_instants {
            _ if rises + falls == 0 => steps_fall,
            true => falls > rises,
            false if rises == 0 => steps_fall || falls >= LEAST_FALLING && step_rises == 0,
            false => steps_fall && falls > 0,
        }
    });
    if is_newest_first {
        rows.reverse();
        changes.reversed = true;
    }
    let Some(times) = times else { return };
    if let Some(&row) = rows.iter().find(|&&row| times.us[row].is_none()) {
        changes.unusable_at.get_or_insert(row);
        return;
    }
    let time = |at: usize| times.us[rows[at]].unwrap_or(0);
    let falls: Vec<usize> = (1..rows.len()).filter(|&at| time(at) < time(at - 1)).take(2).collect();
    let is_autumn = |at: usize| {
        (HOUR_US / 2..=HOUR_US).contains(&(time(at - 1) - time(at)))
            && (1..4).contains(&(time(at).rem_euclid(DAY_US) / HOUR_US))
    };
    match falls[..] {
        [] => {}
        [at] if times.are_local && is_autumn(at) => {
            rows[at..].iter().for_each(|&row| times.us[row] = times.us[row].map(|us| us + HOUR_US));
            changes.set_back_at.get_or_insert(rows[at]);
        }
        _ if times.are_instants => {
            rows.sort_by_key(|&row| times.us[row]);
            changes.sorted = true;
        }
        [at, ..] => drop(changes.unusable_at.get_or_insert(rows[at])),
    }
}

fn rises_and_falls(values: impl Iterator<Item = i64> + Clone) -> (usize, usize) {
    let pairs = values.clone().zip(values.skip(1));
    pairs.fold((0, 0), |(rises, falls), (a, b)| {
        (rises + usize::from(b > a), falls + usize::from(b < a))
    })
}
