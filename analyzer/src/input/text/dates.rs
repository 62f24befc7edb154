//! Dates and times of day, in the spellings that logs and spreadsheets use.

use chrono::format::{Parsed, StrftimeItems, parse_and_remainder};
use chrono::{NaiveDate, NaiveTime, Timelike};

pub const HOUR_US: i64 = 3_600_000_000;
pub const DAY_US: i64 = 24 * HOUR_US;

/// Which comes first in a date such as `03/02/2026`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

/// How much a stamp says about when it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    TimeOfDay,
    WithoutYear,
    /// A whole date, in a zone that is not stated.
    Local,
    /// The zone has a name such as `CST`, which different countries use for different offsets.
    NamedZone,
    Utc,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    /// Microseconds since 1970, read with the day first and with the month first. A date without a
    /// year is read in a common year and in a leap year instead.
    pub readings: [Option<i64>; 2],
    pub extent: Extent,
    pub has_time: bool,
}

/// Each has the pattern with the day first, and with the month first if that differs.
const DATES: [&[&str]; 15] = [
    &["%Y-%m-%d"],
    &["%Y/%m/%d"],
    &["%Y.%m.%d"],
    &["%d.%m.%Y"],
    &["%d/%m/%Y", "%m/%d/%Y"],
    &["%d-%m-%Y", "%m-%d-%Y"],
    &["%d.%m.%y"],
    &["%d/%m/%y", "%m/%d/%y"],
    &["%d %B %Y"],
    &["%d-%B-%Y"],
    &["%d-%B-%y"],
    &["%d/%B/%Y"],
    &["%B %d, %Y"],
    &["%B %d %Y"],
    &["%Y年%m月%d日"],
];
/// These count as dates only before a time of day. The year may follow that.
const DATES_WITHOUT_YEAR: [&str; 3] = ["%B %d", "%d %B", "%m-%d"];
/// Without a date before it, only the first two are a time.
const TIMES: [&str; 6] = ["%H:%M:%S", "%H:%M", "%H-%M-%S", "%H.%M.%S", "%H%M%S", "%H%M"];
/// Zones whose name changes in summer, with their hours east of Greenwich.
const ZONES: [(&str, &str, i64); 10] = [
    ("WET", "WEST", 0),
    ("GMT", "BST", 0),
    ("CET", "CEST", 1),
    ("EET", "EEST", 2),
    ("AEST", "AEDT", 10),
    ("NZST", "NZDT", 12),
    ("EST", "EDT", -5),
    ("CST", "CDT", -6),
    ("MST", "MDT", -7),
    ("PST", "PDT", -8),
];

/// The stamp that is all of `cell`, but for a zone's name that we do not know.
pub fn whole(cell: &str) -> Option<Stamp> {
    let (stamp, rest) = leading(cell)?;
    let is_zone = |c: char| c.is_alphabetic() || " ()[]/_".contains(c);
    (rest.is_empty() || stamp.has_time && rest.chars().all(is_zone)).then_some(stamp)
}

/// True if `name` ends as that of a time that is still to go: `eta`, `Time left:`, or tqdm's `<`.
pub fn names_a_countdown(name: &str) -> bool {
    let name = name.trim_end_matches([' ', ':', '=', '"', '[', '(']);
    let last = name.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
    name.ends_with('<')
        || ["eta", "left", "remaining"].iter().any(|word| last.eq_ignore_ascii_case(word))
}

/// The place in `line` of the first stamp that has a time of day with seconds or a date.
pub fn find(line: &str) -> Option<std::ops::Range<usize>> {
    let colon = line.as_bytes().windows(3).position(|three| {
        three[0].is_ascii_digit() && three[1] == b':' && three[2].is_ascii_digit()
    })?;
    // No date that we read is longer than this.
    (colon.saturating_sub(40)..=colon)
        .find_map(|start| {
            let (before, text) = line.split_at_checked(start)?;
            let is_word =
                text.starts_with(char::is_alphanumeric) && !before.ends_with(char::is_alphanumeric);
            let (stamp, rest) = is_word.then(|| leading(text))??;
            let end = line.len() - rest.len();
            let is_telling =
                stamp.extent > Extent::TimeOfDay || line[start..end].matches(':').count() > 1;
            (stamp.has_time && is_telling).then_some(start..end)
        })
        .filter(|place| !names_a_countdown(&line[..place.start]))
}

/// The stamp with which `text` begins, and the text after it.
pub fn leading(text: &str) -> Option<(Stamp, &str)> {
    let dated = scan(text, "%A").map_or(text, |(_, rest)| rest.trim_start_matches([',', ' ']));
    if let Some((dates, after_date)) = date(dated) {
        let Some((time_us, rest)) = time_after_date(after_date) else {
            return Some((stamp(dates, 0, Extent::Local, false), after_date));
        };
        let (offset_us, extent, rest) = zone(rest);
        return Some((stamp(dates, time_us - offset_us, extent, true), rest));
    }
    if let Some(found) = DATES_WITHOUT_YEAR.iter().find_map(|pattern| late_year(dated, pattern)) {
        return Some(found);
    }
    let (time_us, rest) = time(text, &TIMES[..2])?;
    Some((Stamp { readings: [Some(time_us); 2], extent: Extent::TimeOfDay, has_time: true }, rest))
}

/// `5:07`, `1:05:07` or `2-01:05:07`, as `ps` writes a process's age.
pub fn span_seconds(text: &str) -> Option<f64> {
    let parts = text.rsplit([':', '-']).map(|part| part.parse::<f64>().ok());
    let seconds = parts.zip([1.0, 60.0, 3600.0, 86_400.0]).map(|(part, unit)| Some(part? * unit));
    text.contains(':').then(|| seconds.sum())?
}

type Dates = [Option<NaiveDate>; 2];

fn stamp(dates: Dates, time_us: i64, extent: Extent, has_time: bool) -> Stamp {
    let midnight_us = |date: NaiveDate| date.and_time(NaiveTime::MIN).and_utc().timestamp_micros();
    Stamp { readings: dates.map(|date| Some(midnight_us(date?) + time_us)), extent, has_time }
}

/// Matches `pattern` at the start of `text`, where no digit follows.
fn scan<'t>(text: &'t str, pattern: &str) -> Option<(Parsed, &'t str)> {
    let mut parsed = Parsed::new();
    let rest = parse_and_remainder(&mut parsed, text, StrftimeItems::new(pattern)).ok()?;
    (!rest.starts_with(|c: char| c.is_ascii_digit())).then_some((parsed, rest))
}

fn plausible(parsed: &Parsed) -> Option<NaiveDate> {
    parsed
        .year()
        .is_none_or(|year| (1970..2200).contains(&year))
        .then(|| parsed.to_naive_date().ok())?
}

fn date(text: &str) -> Option<(Dates, &str)> {
    if let Some((digits, rest)) = text.split_at_checked(8)
        && digits.bytes().all(|byte| byte.is_ascii_digit())
    {
        return Some(([Some(plausible(&scan(digits, "%Y%m%d")?.0)?); 2], rest));
    }
    DATES.iter().find_map(|patterns| {
        let read = |pattern| scan(text, pattern).and_then(|(p, rest)| Some((plausible(&p)?, rest)));
        let first = read(patterns[0]);
        let second = patterns.get(1).map_or(first, |pattern| read(pattern));
        Some(([first, second].map(|found| Some(found?.0)), first.or(second)?.1))
    })
}

/// As `date` writes it, `Mar 2 10:00:00 UTC 2026`, or without the year, as syslog does.
fn late_year<'t>(text: &'t str, pattern: &str) -> Option<(Stamp, &'t str)> {
    let (day, rest) = scan(text, pattern)?;
    let (time_us, after_time) = time(rest.strip_prefix(' ')?.trim_start(), &TIMES[..2])?;
    let (offset_us, extent, rest) = zone(after_time);
    let on = |year| NaiveDate::from_ymd_opt(year, day.month()?, day.day()?);
    let unknown_zone = rest.trim_start().trim_start_matches(|c: char| c.is_ascii_uppercase());
    let year = scan(unknown_zone, " %Y").and_then(|(year, rest)| Some((year.year()?, rest)));
    match year.filter(|(year, _)| (1970..2200).contains(year)) {
        Some((year, rest)) => {
            Some((stamp([Some(on(year)?); 2], time_us - offset_us, extent, true), rest))
        }
        None => Some((
            stamp([on(2001), Some(on(2000)?)], time_us, Extent::WithoutYear, true),
            after_time,
        )),
    }
}

fn time_after_date(text: &str) -> Option<(i64, &str)> {
    let time_text = text.trim_start_matches(['T', 't', ' ', ',', '_', '@', ':', '-']);
    // After a space or a comma, bare digits are more likely a value than a time.
    let digits = time_text.bytes().take_while(u8::is_ascii_digit).count();
    let is_packed = matches!(digits, 4 | 6) && !text.starts_with([' ', ',']);
    time(time_text, if is_packed { &TIMES } else { &TIMES[..4] })
}

fn time<'t>(text: &'t str, patterns: &[&str]) -> Option<(i64, &'t str)> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let fitting = patterns.iter().filter(|pattern| digits != 4 || **pattern == "%H%M");
    let (parsed, mut rest) = fitting.copied().find_map(|pattern| scan(text, pattern))?;
    let clock = parsed.to_naive_time().ok()?;
    let mut time_us = i64::from(clock.num_seconds_from_midnight()) * 1_000_000;
    if let Some(fraction) = rest.strip_prefix(['.', ',']) {
        let digits = fraction.bytes().take_while(u8::is_ascii_digit).count();
        if digits > 0 && (rest.starts_with('.') || digits % 3 == 0 || digits == fraction.len()) {
            time_us +=
                (format!("0.{}", &fraction[..digits]).parse::<f64>().ok()? * 1e6).round() as i64;
            rest = &fraction[digits..];
        }
    }
    if let Some((half, after)) =
        scan(rest, " %p").filter(|(_, after)| !after.starts_with(char::is_alphabetic))
    {
        time_us = time_us % (12 * HOUR_US) + i64::from(half.hour_div_12()?) * 12 * HOUR_US;
        rest = after;
    }
    Some((time_us, rest))
}

/// How far the zone at the start of `text` is ahead of UTC, and the text after it.
fn zone(text: &str) -> (i64, Extent, &str) {
    let named = text.strip_prefix(' ').unwrap_or(text);
    let after_name = named.trim_start_matches(|c: char| c.is_ascii_alphabetic());
    let name = named[..named.len() - after_name.len()].to_ascii_uppercase();
    let is_utc = matches!(&*name, "Z" | "UTC" | "GMT");
    if (is_utc || name.is_empty())
        && after_name.starts_with(['+', '-'])
        && let Some((parsed, rest)) = scan(after_name, "%#z")
        && let Some(seconds) = parsed.offset()
    {
        return (i64::from(seconds) * 1_000_000, Extent::Utc, rest);
    }
    match ZONES.iter().find(|zone| name == zone.0 || name == zone.1) {
        _ if is_utc => (0, Extent::Utc, after_name),
        Some(&(_, summer, hours)) => {
            ((hours + i64::from(name == summer)) * HOUR_US, Extent::NamedZone, after_name)
        }
        None => (0, Extent::Local, text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_one_instant_gives_it() {
        let instant_us = 1_730_035_500_000_000;
        for cell in [
            "2024-10-27T13:25:00Z",
            "2024-10-27t15:25:00+02:00",
            "2024-10-27 08:25:00 -0500",
            "2024-10-27 14:25:00.000000000 +0100 CET",
            "2024/10/27 13:25:00.000",
            "2024-10-27 13:25:00,000",
            "2024-10-27_13-25-00",
            "20241027132500",
            "202410271325",
            "20241027T132500Z",
            "20241027    13:25:00",
            "27.10.2024 13:25",
            "27/10/24 13:25",
            "10/27/2024 1:25:00 PM",
            "10/27/2024, 1:25 pm",
            "27-Oct-2024 13:25:00",
            "27/Oct/2024:14:25:00 +0100",
            "Sun, 27 Oct 2024 13:25:00 GMT",
            "Sun Oct 27 14:25:00 CET 2024",
            "SUN OCT 27 06:25:00 AM PDT 2024",
            "Sun Oct 27 13:25:00 2024",
            "Sun Oct 27 2024 14:25:00 GMT+0100 (Central European Standard Time)",
            "October 27, 2024 @ 13:25:00.000",
        ] {
            let readings = whole(cell).unwrap_or_else(|| panic!("{cell}")).readings;
            assert!(readings.iter().flatten().all(|&us| us == instant_us), "{cell}: {readings:?}");
        }
    }

    #[test]
    fn what_is_no_date_is_refused() {
        for cell in [
            "2024-02-31 10:00:00",
            "2024-13-01",
            "25:00:00",
            "2024-10-27 25:00",
            "1730035500",
            "May",
            "7",
        ] {
            assert_eq!(whole(cell), None, "{cell}");
        }
    }

    #[test]
    fn a_stamp_is_found_inside_a_line() {
        let found = |line: &'static str| find(line).map(|place| &line[place]);
        assert_eq!(found("INFO [2024-10-27 13:25:00,120] rss"), Some("2024-10-27 13:25:00,120"));
        assert_eq!(found("top - 13:25:00 up 1:02"), Some("13:25:00"));
        assert_eq!(found("Oct 27 13:25:00 host kernel"), Some("Oct 27 13:25:00"));
        assert_eq!(found("[00:12<03:40, 2 it/s]"), None);
    }
}
