//! A table's column of times: dates, times of day, or numbers in some unit.
//!
//! One cell can leave open what the whole column settles, so the cells are kept until its end.

use super::columns;
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::text::dates::{self, DAY_US, DateOrder, Extent, Stamp};
use crate::input::text::number::{Amount, time_unit_ns};
use crate::input::text::{Column, Row, Table};

const SECOND_NS: u64 = 1_000_000_000;
const DAY_NS: u64 = 86_400 * SECOND_NS;
/// A number of this many seconds or more counts from 1970: it would be 31 years.
const EPOCH_SECONDS: f64 = 1e9;
/// The years 2000 to 2099, as spreadsheets count their days.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 36_526.0..73_051.0;

const SINCE_START: [&str; 5] = ["elapsed", "uptime", "runtime", "etime", "etimes"];
const NAMES: [&str; 8] =
    ["time", "timestamp", "datetime", "date", "t", "ts", "unixtime", "walltime"];
/// Words that can stand beside those, as in `wall_time_utc`.
const QUALIFIERS: [&str; 12] = [
    "process", "stamp", "unix", "epoch", "wall", "clock", "utc", "local", "relative", "since",
    "start", "in",
];

enum Cell {
    Unreadable,
    /// With the cell's own unit, in nanoseconds.
    Number(Amount, Option<u64>),
    Stamp(Stamp),
}

pub struct Clock {
    /// One column, or that of the dates and that of the times of day.
    pub columns: Vec<usize>,
    title: String,
    unit_ns: Option<u64>,
    /// `1:05` is then a minute and five seconds.
    is_since_start: bool,
    is_named_date: bool,
    /// Numbers such as `20240331000100` are dates.
    has_packed_dates: bool,
    order: Option<DateOrder>,
    cells: Vec<Cell>,
    /// The first cell in which day and month could change places.
    ambiguous: Option<(u64, String)>,
}

/// The time of each row.
#[derive(Default)]
pub struct Times {
    /// `None` where the cell is not a time.
    pub us: Vec<Option<i64>>,
    /// False for numbers that count from the start, which could as well be durations.
    pub are_instants: bool,
    /// They count from 1970 in UTC.
    pub are_unix: bool,
    /// They are a clock's on the wall, which is set back in autumn.
    pub are_local: bool,
    pub remark: Option<String>,
}

impl Clock {
    /// `sizes` is the main column of sizes, which cannot also be the clock.
    pub fn find(table: &Table, options: &Options, sizes: usize) -> Result<Option<Clock>> {
        let first_cell =
            |column| table.sample().iter().map(|row| row.cell(column)).find(|c| !c.is_empty());
        let first_stamp = |column| first_cell(column).and_then(dates::whole);
        let others = || (0..table.columns().len()).filter(|&column| column != sizes);
        // A column such as `elapsed` may well be how long each row's work took.
        let named = others().filter(|&column| is_named_like_time(&table.columns()[column]));
        let named = named.min_by_key(|&column| first_stamp(column).is_none());
        let is_dated = |&column: &usize| {
            let has_marks = first_cell(column)
                .is_some_and(|cell| cell.len() >= 8 && cell.contains([':', '-', '/', '.']));
            let varies =
                table.sample().iter().any(|row| Some(row.cell(column)) != first_cell(column));
            let is_countdown = table.columns()[column].words().any(dates::names_a_countdown);
            has_marks && varies && !is_countdown && first_stamp(column).is_some()
        };
        let column = match &options.time_column {
            Some(name) => columns::find(table, name)?,
            None => match named.or_else(|| others().find(is_dated)) {
                Some(column) => column,
                None => return Ok(None),
            },
        };
        let is_day = |&column: &usize| first_stamp(column).is_some_and(|stamp| !stamp.has_time);
        let is_hour =
            |&column: &usize| first_stamp(column).is_some_and(|s| s.extent == Extent::TimeOfDay);
        let columns = match (others().find(is_day), others().find(is_hour)) {
            (Some(day), Some(hour)) if column == day || column == hour => vec![day, hour],
            _ => vec![column],
        };
        let own = &table.columns()[column];
        let unit_ns = match &options.time_unit {
            Some(unit) => Some(unit_of_name(unit).ok_or_else(|| Fault::Content {
                cause: format!("{} is not a unit of time", quoted(unit)),
                help: "give --time-unit as ns, us, ms, s, min, h or d".to_owned(),
            })?),
            None => own.words().chain([own.unit.as_str()]).find_map(unit_of_name),
        };
        let is_named_date = own.words().any(|word| word.starts_with("date"));
        let is_packed = |cell: &str| {
            (cell.len() > 8 || is_named_date || own.name == "timestamp")
                && dates::whole(cell).is_some()
        };
        Ok(Some(Clock {
            columns,
            title: table.title(column),
            unit_ns,
            is_since_start: own.words().any(|word| SINCE_START.contains(&word)),
            is_named_date,
            has_packed_dates: unit_ns.is_none() && first_cell(column).is_some_and(is_packed),
            order: options.dates,
            cells: Vec::new(),
            ambiguous: None,
        }))
    }

    pub fn title(&self) -> &str {
        &self.title
    }

    /// Takes the next row's time. False if it has none.
    pub fn add(&mut self, table: &Table, row: &Row) -> bool {
        let text =
            self.columns.iter().map(|&column| row.cell(column)).collect::<Vec<_>>().join(" ");
        let stamp = || dates::whole(&text).map(Cell::Stamp);
        let number = || match table.number(row, self.columns[0]).ok()?? {
            (amount, "") => Some(Cell::Number(amount, None)),
            (amount, unit) => Some(Cell::Number(amount, Some(unit_of_name(unit)?))),
        };
        let span = || self.is_since_start.then(|| dates::span_seconds(&text))?;
        let cell = match self.has_packed_dates {
            true => stamp(),
            false => number()
                .or_else(|| Some(Cell::Number(Amount::Real(span()?), Some(SECOND_NS))))
                .or_else(stamp),
        };
        if let Some(Cell::Stamp(Stamp { readings: [first, second], .. })) = cell
            && first != second
        {
            self.ambiguous.get_or_insert((row.line, text));
        }
        let has_time = cell.is_some();
        self.cells.push(cell.unwrap_or(Cell::Unreadable));
        has_time
    }

    pub fn finish(self) -> Result<Times> {
        let stamps = || {
            self.cells
                .iter()
                .filter_map(|cell| if let Cell::Stamp(s) = cell { Some(s) } else { None })
        };
        match stamps().map(|stamp| stamp.extent).min() {
            Some(extent) if 2 * stamps().count() >= self.cells.len() => self.of_stamps(extent),
            _ => Ok(self.of_numbers()),
        }
    }

    fn of_stamps(&self, extent: Extent) -> Result<Times> {
        let [first, second] = [0, 1].map(|way| -> Vec<Option<i64>> {
            let read = |cell: &Cell| {
                if let Cell::Stamp(stamp) = cell { stamp.readings[way] } else { None }
            };
            self.cells.iter().map(read).collect()
        });
        let read = |times: &[Option<i64>]| times.iter().flatten().count();
        let mut remark = None;
        let is_first = match (self.order, &self.ambiguous) {
            (Some(order), _) if extent > Extent::WithoutYear => order == DateOrder::DayFirst,
            _ if extent <= Extent::WithoutYear || read(&first) != read(&second) => {
                read(&first) >= read(&second)
            }
            (_, Some((line, cell))) if !steps(&first).eq(steps(&second)) => {
                // A log that runs past midnight goes on to the next day, not the next month.
                let is_unbroken = |times| steps(times).all(|step| step.abs() < DAY_US);
                let is_day_first = is_unbroken(&first);
                if is_day_first == is_unbroken(&second) {
                    return Err(Fault::Line {
                        line: *line,
                        cause: format!(
                            "{} in column {} could have the day or the month first",
                            quoted(cell),
                            self.title
                        ),
                        help: "say which with --dates day-first or --dates month-first".to_owned(),
                    });
                }
                let (taken, other) = if is_day_first { ("day", "month") } else { ("month", "day") };
                remark = Some(format!(
                    "dates such as {} were read with the {taken} first, since the rows then follow \
                     each other without a gap; --dates {other}-first reads them the other way",
                    quoted(cell)
                ));
                is_day_first
            }
            _ => true,
        };
        let is_settled =
            self.order.is_some() || self.ambiguous.is_none() || read(&first) != read(&second);
        let mut us = if is_first { first } else { second };
        match extent {
            Extent::TimeOfDay => unwrap(&mut us, DAY_US),
            Extent::WithoutYear => unwrap(&mut us, (365 + i64::from(!is_first)) * DAY_US),
            _ => {}
        }
        let (are_unix, are_local) = (extent == Extent::Utc && is_settled, extent <= Extent::Local);
        Ok(Times { us, are_instants: true, are_unix, are_local, remark })
    }

    fn of_numbers(&self) -> Times {
        let bare = |cell: &Cell| {
            if let Cell::Number(amount, None) = cell { Some(amount.to_f64()) } else { None }
        };
        let numbers: Vec<f64> = self.cells.iter().filter_map(bare).take(1000).collect();
        let first = numbers.first().copied().unwrap_or(0.0);
        let could_be_days = self.unit_ns.is_none() && SPREADSHEET_DAYS.contains(&first);
        let are_days = could_be_days && (self.is_named_date || are_fractions_of_days(&numbers));
        let by_magnitude = [(1, 1e9), (1_000, 1e6), (1_000_000, 1e3)].into_iter();
        let by_magnitude =
            by_magnitude.filter(|unit| first >= EPOCH_SECONDS * unit.1).map(|unit| unit.0);
        let unit_ns =
            self.unit_ns.into_iter().chain(are_days.then_some(DAY_NS)).chain(by_magnitude).next();
        let read = |cell: &Cell| {
            let Cell::Number(amount, own_unit_ns) = cell else { return None };
            let time_us = match own_unit_ns.or(unit_ns).unwrap_or(SECOND_NS) {
                1 => amount.times(1)? / 1000,
                // A spreadsheet shows too few digits for more than whole seconds.
                DAY_NS => amount.times(86_400)?.checked_mul(1_000_000)?,
                unit_ns => amount.times(unit_ns / 1000)?,
            };
            i64::try_from(time_us).ok().filter(|&time_us| time_us < i64::MAX / 4)
        };
        let us: Vec<Option<i64>> = self.cells.iter().map(read).collect();
        let are_instants =
            us.iter().flatten().next().is_some_and(|&us| us as f64 >= EPOCH_SECONDS * 1e6);
        let remark = could_be_days.then(|| {
            let (taken, unit, other) = match are_days {
                true => ("a spreadsheet's days", "s", "seconds"),
                false => ("seconds", "d", "a spreadsheet's days"),
            };
            format!(
                "column {} was read as {taken}; --time-unit {unit} reads it as {other}",
                self.title
            )
        });
        let are_local = are_instants && unit_ns == Some(DAY_NS);
        Times { us, are_instants, are_unix: are_instants && !are_local, are_local, remark }
    }
}

pub fn is_named_like_time(column: &Column) -> bool {
    let is_name = |word: &str| NAMES.contains(&word) || SINCE_START.contains(&word);
    let is_unit = |word: &str| unit_of_name(word).is_some();
    let is_known = |word: &str| is_name(word) || is_unit(word) || QUALIFIERS.contains(&word);
    // Alone, `min` is a minimum and `epoch` a round of training.
    let is_enough = |word: &str| is_name(word) || is_unit(word) && word.len() > 3 || word == "unix";
    // `process_time` is how long a process has computed.
    column.words().all(is_known)
        && column.words().any(is_enough)
        && !column.name.starts_with("process")
        || column.name == "epoch_s"
}

/// In a clock's name or cells, `m` can only be minutes.
fn unit_of_name(word: &str) -> Option<u64> {
    time_unit_ns(if word == "m" { "min" } else { word })
}

fn steps(times: &[Option<i64>]) -> impl Iterator<Item = i64> {
    let known = times.iter().flatten();
    known.clone().zip(known.skip(1)).map(|(before, after)| after - before)
}

/// Times that start again each `period_us` are moved to lie as near as they can to the one before.
fn unwrap(times: &mut [Option<i64>], period_us: i64) {
    let mut before = None;
    for time in times.iter_mut().flatten() {
        let behind = before.map_or(0, |before: i64| before.saturating_sub(*time));
        *time = time.saturating_add(
            (behind.saturating_add(period_us / 2)).div_euclid(period_us).saturating_mul(period_us),
        );
        *time = (*time).clamp(i64::MIN / 4, i64::MAX / 4);
        before = Some(*time);
    }
}

/// Numbers such as 45382.00069444 could also be seconds since the machine started. As days, they
/// move by whole seconds that are no round share of a day, or by less than any sampler's interval.
fn are_fractions_of_days(numbers: &[f64]) -> bool {
    let steps = || numbers.windows(2).map(|pair| (pair[1] - pair[0]).abs());
    let is_near_whole = |value: f64, within| (value - value.round()).abs() < within;
    let are_whole_seconds = steps().all(|step| is_near_whole(step * 86_400.0, 0.1));
    let are_round = steps().all(|step| is_near_whole(step * 1000.0, 1e-4));
    numbers.len() > 1 && !are_round && (are_whole_seconds || steps().all(|step| step < 0.005))
}
