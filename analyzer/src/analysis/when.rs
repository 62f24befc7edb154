//! Times as an alert gives them: by the clock (`05:50`), or counted back from the end (`-10min`).

use std::fmt;

use chrono::{DateTime, FixedOffset, Local, NaiveDate, NaiveDateTime, NaiveTime, TimeZone, Utc};
use regex_lite::Regex;

use crate::trace::{State, Trace};
use crate::{Error, Result, units};

const CLOCK: &str =
    r"(?i)^(?:(\d{4}-\d\d-\d\d)[T ])?(\d\d?:\d\d)(:\d\d(?:\.\d+)?)? ?(Z|UTC|[+-]\d\d:?\d\d)?$";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct When {
    /// As it was typed.
    text: String,
    form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    BeforeEndUs(u64),
    Clock(Clock),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Clock {
    date: Option<NaiveDate>,
    time: NaiveTime,
    /// `05:50` stands for a whole minute, and `05:50:10` for a second.
    length_us: u64,
    /// `None` is the reader's own zone.
    zone: Option<FixedOffset>,
}

impl fmt::Display for When {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl When {
    /// `None` for text of any other form.
    pub fn parse(text: &str) -> Option<When> {
        let form = match text.strip_prefix('-') {
            Some(duration) => Form::BeforeEndUs(units::parse_duration_us(duration).ok()?),
            None => Form::Clock(Clock::parse(text.trim())?),
        };
        Some(When { text: text.to_owned(), form })
    }

    pub fn is_by_the_clock(&self) -> bool {
        matches!(self.form, Form::Clock(_))
    }

    /// The last time during a trace at which the clock showed this, in microseconds since 1970.
    pub fn unix_us(&self, trace: &Trace) -> Option<u64> {
        let Form::Clock(clock) = self.form else { return None };
        let start_us = trace.meta().process.start_unix_us?;
        clock.latest_between(start_us, start_us.saturating_add(length_us(trace)))
    }

    /// The time since the start of the trace. Counting back stops at the start.
    pub fn time_us(&self, trace: &Trace) -> Result<u64> {
        let clock = match self.form {
            Form::BeforeEndUs(back_us) => return Ok(length_us(trace).saturating_sub(back_us)),
            Form::Clock(clock) => clock,
        };
        let Some(start_us) = trace.meta().process.start_unix_us else {
            let help =
                "give a time since its start, such as 90s, or before its end, such as -10min";
            return Err(Error::lacks(trace.path(), "times by the clock", help));
        };
        self.unix_us(trace).map(|unix_us| unix_us.saturating_sub(start_us)).ok_or_else(|| {
            let [from, to] = [0, length_us(trace)].map(|us| clock.show(start_us.saturating_add(us)));
            let help = format!(
                "it runs from {from} to {to}; for another time zone, write `05:50Z` or `05:50+02:00`"
            );
            Error::lacks(trace.path(), format!("record of {self}"), help)
        })
    }

    /// What it stands for in this trace, in words.
    pub fn describe(&self, trace: &Trace) -> String {
        let end = if trace.state() == State::Running { "now" } else { "the end" };
        match self.form {
            Form::BeforeEndUs(back_us) if back_us > length_us(trace) => {
                format!("the start, only {} before {end}", units::duration(length_us(trace)))
            }
            Form::BeforeEndUs(back_us) => format!("{} before {end}", units::duration(back_us)),
            Form::Clock(clock) => self.unix_us(trace).map_or(self.to_string(), |us| clock.show(us)),
        }
    }
}

impl Clock {
    fn parse(text: &str) -> Option<Clock> {
        let found = Regex::new(CLOCK).ok()?.captures(text)?;
        let part = |index| found.get(index).map(|part| part.as_str());
        let time = format!("{}{}", part(2)?, part(3).unwrap_or(":00"));
        let zone = part(4).map(|zone| if zone.contains(['+', '-']) { zone } else { "+00:00" });
        Some(Clock {
            date: part(1).map(str::parse).transpose().ok()?,
            time: NaiveTime::parse_from_str(&time, "%H:%M:%S%.f").ok()?,
            length_us: if part(3).is_some() { 1_000_000 } else { 60_000_000 },
            zone: zone.map(str::parse).transpose().ok()?,
        })
    }

    fn latest_between(&self, start_us: u64, end_us: u64) -> Option<u64> {
        // In any zone, the last such time lies within two days of the end's date in UTC.
        let tomorrow = instant(end_us)?.date_naive().succ_opt()?;
        let dates = match self.date {
            Some(date) => vec![date],
            None => std::iter::successors(Some(tomorrow), NaiveDate::pred_opt).take(4).collect(),
        };
        (dates.into_iter().flat_map(|date| self.instants(date.and_time(self.time))))
            .filter_map(|us| u64::try_from(us?).ok())
            .filter(|&us| us <= end_us && us + self.length_us > start_us)
            .max()
    }

    /// When summer time ends, the clock shows one time twice.
    fn instants(&self, shown: NaiveDateTime) -> [Option<i64>; 2] {
        let found = match self.zone {
            Some(zone) => zone.from_local_datetime(&shown).map(|own| own.timestamp_micros()),
            None => Local.from_local_datetime(&shown).map(|own| own.timestamp_micros()),
        };
        [found.earliest(), found.latest()]
    }

    fn show(&self, unix_us: u64) -> String {
        let Some(utc) = instant(unix_us) else { return "an unknown time".to_owned() };
        let zone = self.zone.unwrap_or_else(|| *utc.with_timezone(&Local).offset());
        utc.with_timezone(&zone).format("%Y-%m-%d %H:%M:%S%:z").to_string()
    }
}

fn instant(unix_us: u64) -> Option<DateTime<Utc>> {
    /// The year 10000.
    const LIMIT_US: i64 = 253_402_300_800_000_000;
    DateTime::from_timestamp_micros(i64::try_from(unix_us).ok().filter(|&us| us < LIMIT_US)?)
}

pub fn now_unix_us() -> u64 {
    Utc::now().timestamp_micros().try_into().unwrap_or(0)
}

/// How long a trace lasts. That of a running process lasts until now, however quiet it has been.
pub fn length_us(trace: &Trace) -> u64 {
    let meta = trace.meta();
    let start_us = meta.process.start_unix_us.filter(|_| trace.state() == State::Running);
    let points = meta.series.iter().map(|(_, points)| points.last()?.time_us);
    let ends = [
        start_us.map(|us| now_unix_us().saturating_sub(us)),
        trace.whole().and_then(|whole| whole.time_us).map(|(_, last_us)| last_us),
        meta.samples.last().and_then(|(at, _)| at.time_us),
        meta.ending.and_then(|(at, _)| at.time_us),
    ];
    ends.into_iter().chain(points).flatten().max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_US: u64 = 3_600_000_000;
    /// 2026-03-01 00:00:00 UTC.
    const MARCH_US: u64 = 1_772_323_200_000_000;

    #[test]
    fn a_clock_time_is_the_last_one_within_the_trace() {
        // From 05:00:30 on the first of March until 07:00 on the third.
        let (start_us, end_us) = (MARCH_US + 5 * HOUR_US + 30_000_000, MARCH_US + 55 * HOUR_US);
        for (text, hours) in [
            ("06:00Z", Some(54)),
            ("8:00 utc", Some(32)),
            ("08:00+02:00", Some(54)),
            ("23:00:00.000-0800", Some(55)),
            ("2026-03-01T06:00:00Z", Some(6)),
            ("2026-03-01 05:00Z", Some(5)),
            ("2026-03-01 05:00:00Z", None),
            ("2026-03-03 08:00Z", None),
        ] {
            let found = Clock::parse(text).unwrap().latest_between(start_us, end_us);
            assert_eq!(found, hours.map(|hours| MARCH_US + hours * HOUR_US), "{text}");
        }
        for text in ["25:00", "05:61", "2026-02-30 05:00", "5", "-soon", "05:50 CET", "a 05:50"] {
            assert_eq!(When::parse(text), None, "{text}");
        }
    }
}
