//! A table's column of times: seconds from the start, epoch numbers, or dates.

use crate::input::fault::Result;
use crate::input::text::number::time_unit_ns;
use crate::input::text::{Column, Row, Table};

/// A number of this many units or more counts from the epoch: it would be 31 years.
const EPOCH_SECONDS: f64 = 1e9;

pub struct Clock {
    pub column: usize,
    unit_ns: Option<u64>,
    /// What is taken from each time. It is settled by the first.
    zero_us: Option<u64>,
    pub start_unix_us: Option<u64>,
}

impl Clock {
    pub fn find(table: &Table) -> Option<Clock> {
        let named = |names: &[&str]| {
            table.columns().iter().position(|column| {
                let mut words = column.words().filter(|word| time_unit_ns(word).is_none());
                words.clone().next().is_some() && words.all(|word| names.contains(&word))
            })
        };
        let column =
            named(&["time", "timestamp", "stamp", "elapsed", "datetime", "date", "t", "ts"]);
        let column = column.or_else(|| table.find("seconds"))?;
        let Column { unit, .. } = &table.columns()[column];
        let unit_ns = table.columns()[column].words().chain([unit.as_str()]).find_map(time_unit_ns);
        Some(Clock { column, unit_ns, zero_us: None, start_unix_us: None })
    }

    /// Microseconds since the start.
    pub fn read(&mut self, table: &Table, row: &Row) -> Result<u64> {
        let bad = || table.bad_cell(row, self.column, "is not a time");
        if let Some(time_us) = date_us(row.cell(self.column)) {
            // The zone is not known, so a date tells only how much time has passed.
            return Ok(time_us.saturating_sub(*self.zero_us.get_or_insert(time_us)));
        }
        let (amount, unit) = table.number(row, self.column)?.ok_or_else(bad)?;
        let by_magnitude = || {
            let units = [(1, 1e9), (1_000, 1e6), (1_000_000, 1e3)].into_iter();
            let mut fitting = units.filter(|unit| amount.to_f64() >= EPOCH_SECONDS * unit.1);
            fitting.next().map_or(1_000_000_000, |unit| unit.0)
        };
        let unit_ns = match unit {
            "" => *self.unit_ns.get_or_insert_with(by_magnitude),
            unit => time_unit_ns(unit).ok_or_else(bad)?,
        };
        let time_us = match unit_ns {
            1 => amount.times(1).map(|time_ns| time_ns / 1000),
            _ => amount.times(unit_ns / 1000),
        };
        let time_us = time_us.ok_or_else(bad)?;
        let zero_us = self.zero_us.get_or_insert_with(|| {
            self.start_unix_us = Some(time_us).filter(|&us| us as f64 >= EPOCH_SECONDS * 1e6);
            self.start_unix_us.unwrap_or(0)
        });
        Ok(time_us.saturating_sub(*zero_us))
    }
}

/// `2024-05-17 09:30:00.250`, also with `/` or `T`, in microseconds since the year 0.
fn date_us(cell: &str) -> Option<u64> {
    let (date, time) = cell.split_once([' ', 'T'])?;
    let mut date = date.split(['-', '/']).map(|part| part.parse::<u16>().ok().map(u64::from));
    let (year, month, day) = (date.next()??, date.next()??, date.next()??);
    let mut time = time.split(['Z', '+', '-', ' ']).next()?.split(':');
    let (hour, minute) = (time.next()?.parse::<u8>().ok()?, time.next()?.parse::<u8>().ok()?);
    let seconds: f64 = time.next().unwrap_or("0").replace(',', ".").parse().ok()?;
    if year < 1000 || !(1..=12).contains(&month) || day > 31 || !(0.0..61.0).contains(&seconds) {
        return None;
    }
    // Years that begin in March have their leap day last.
    let (year, month) = if month < 3 { (year - 1, month + 9) } else { (year, month - 3) };
    let days = year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day;
    let minutes = (days * 24 + u64::from(hour)) * 60 + u64::from(minute);
    Some(minutes * 60_000_000 + (seconds * 1e6).round() as u64)
}
