//! Numbers as people and spreadsheets write them: `1234.5`, `1.234,5`, `1 234`, `1.2E+03`, `12 MiB`.

use std::borrow::Cow;

use super::UNDECODED;

/// The character before a number's fraction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decimal {
    Point,
    Comma,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Amount {
    /// Exact, however large.
    Whole(u64),
    Real(f64),
}

impl Amount {
    pub fn to_f64(self) -> f64 {
        match self {
            Amount::Whole(whole) => whole as f64,
            Amount::Real(real) => real,
        }
    }

    /// This many times `unit`, rounded; `None` if that is negative or too large.
    pub fn times(self, unit: u64) -> Option<u64> {
        match self {
            Amount::Whole(whole) => whole.checked_mul(unit),
            Amount::Real(real) => {
                let product = (real * unit as f64).round();
                (real >= 0.0 && product < u64::MAX as f64).then_some(product as u64)
            }
        }
    }

    pub fn is_whole(self) -> bool {
        self.to_f64().fract() == 0.0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoNumber {
    /// The cell is empty, or says that it has no value.
    Missing,
    /// Such as `1,234`, where the decimal mark is not known.
    Ambiguous,
    Malformed,
}

const MISSING: [&str; 17] = [
    "",
    "-",
    "--",
    "undefined",
    "<unknown>",
    "[not supported]",
    "[unknown error]",
    "[gpu is lost]",
    "[gpu requires reset]",
    "[insufficient permissions]",
    "na",
    "n/a",
    "#n/a",
    "[n/a]",
    "nan",
    "null",
    "none",
];
const GROUPING: [char; 7] = [UNDECODED, ' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

/// The number in `cell`, and the unit after it, if any. `decimal` settles what the cell leaves open.
pub fn parse(cell: &str, decimal: Option<Decimal>) -> Result<(Amount, &str), NoNumber> {
    if let Ok(whole) = cell.parse() {
        return Ok((Amount::Whole(whole), ""));
    }
    if MISSING.iter().any(|missing| cell.eq_ignore_ascii_case(missing)) {
        return Err(NoNumber::Missing);
    }
    let (digits, unit) = split_unit(cell);
    let amount = match (read(digits, Decimal::Point), read(digits, Decimal::Comma), decimal) {
        (Some(point), Some(comma), None) if point != comma => return Err(NoNumber::Ambiguous),
        (Some(_), Some(comma), Some(Decimal::Comma)) => comma,
        (point, comma, _) => point.or(comma).ok_or(NoNumber::Malformed)?,
    };
    Ok((amount, unit))
}

/// The decimal mark that `cell` proves.
pub fn evidence(cell: &str) -> Option<Decimal> {
    let digits = split_unit(cell).0;
    match (read(digits, Decimal::Point), read(digits, Decimal::Comma)) {
        (Some(_), None) => Some(Decimal::Point),
        (None, Some(_)) => Some(Decimal::Comma),
        _ => None,
    }
}

pub fn is_numeric(cell: &str) -> bool {
    parse(cell, Some(Decimal::Point)).is_ok_and(|(_, unit)| unit.is_empty() || is_unit(unit))
}

fn split_unit(cell: &str) -> (&str, &str) {
    let digits = cell.trim_end_matches(|c: char| c.is_alphabetic() || c == '%');
    (digits.trim_end().trim_end_matches(UNDECODED), &cell[digits.len()..])
}

fn read(digits: &str, decimal: Decimal) -> Option<Amount> {
    let narrow = |c: char| match c {
        '\u{ff01}'..='\u{ff5e}' => char::from((c as u32 - 0xfee0) as u8),
        '\u{2212}' => '-',
        _ => c,
    };
    let digits: Cow<str> =
        if digits.is_ascii() { digits.into() } else { digits.chars().map(narrow).collect() };
    let (mark, thousands) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    let (mantissa, exponent) = digits.split_at(digits.find(['e', 'E']).unwrap_or(digits.len()));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once(mark).unwrap_or((unsigned, ""));

    let groups: Vec<&str> = whole.split(|c| c == thousands || GROUPING.contains(&c)).collect();
    let is_grouped_well = groups.len() == 1
        || (exponent.is_empty()
            && (1..=3).contains(&groups[0].len())
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3));
    let whole = groups.concat();
    if !is_grouped_well || !whole.bytes().chain(fraction.bytes()).all(|b| b.is_ascii_digit()) {
        return None;
    }
    let sign = &mantissa[..mantissa.len() - unsigned.len()];
    if sign != "-"
        && exponent.is_empty()
        && fraction.bytes().all(|digit| digit == b'0')
        && let Ok(whole) = whole.parse()
    {
        return Some(Amount::Whole(whole));
    }
    let real: f64 = format!("{sign}{whole}.{fraction}{exponent}").parse().ok()?;
    real.is_finite().then_some(Amount::Real(real))
}

/// A unit of size. Scripts that write `MB` nearly always mean 2^20 bytes, and standards 10^6.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SizeUnit {
    /// 0 for bytes, 1 for K, 2 for M and so on.
    pub power: u32,
    /// Written as `MiB` and the like, which leaves no doubt.
    pub is_binary: bool,
}

impl SizeUnit {
    pub fn parse(word: &str) -> Option<SizeUnit> {
        let word = word.to_ascii_lowercase();
        let power = match word.strip_suffix('s').filter(|w| w.ends_with("byte")).unwrap_or(&word) {
            "b" | "byte" => 0,
            "kb" | "ki" | "kib" | "kbyte" | "kilobyte" => 1,
            "mb" | "mi" | "mib" | "mbyte" | "megabyte" => 2,
            "gb" | "gi" | "gib" | "gbyte" | "gigabyte" => 3,
            "tb" | "tib" | "terabyte" => 4,
            _ => return None,
        };
        Some(SizeUnit { power, is_binary: power == 0 || word.trim_end_matches('b').ends_with('i') })
    }

    /// Also a lone letter, as in `1.2g`, which `top` and `du` use for powers of 1024.
    pub fn of_cell(word: &str) -> Option<SizeUnit> {
        SizeUnit::parse(word).or_else(|| SizeUnit::parse(&format!("{word}ib")))
    }

    /// In bytes, where a doubtful unit counts in powers of `base`.
    pub fn bytes(self, base: u64) -> u64 {
        (if self.is_binary { 1024 } else { base }).pow(self.power)
    }
}

/// A unit of time, in nanoseconds.
pub fn time_unit_ns(word: &str) -> Option<u64> {
    Some(match word.to_ascii_lowercase().as_str() {
        "ns" | "nanos" | "nanoseconds" => 1,
        "us" | "µs" | "μs" | "\u{fffd}s" | "usec" | "micros" | "microseconds" => 1_000,
        "ms" | "msec" | "millis" | "milliseconds" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000_000,
        "min" | "mins" | "minute" | "minutes" => 60_000_000_000,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3_600_000_000_000,
        "d" | "day" | "days" => 86_400_000_000_000,
        _ => return None,
    })
}

pub fn is_unit(word: &str) -> bool {
    word == "%" || SizeUnit::of_cell(word).is_some() || time_unit_ns(word).is_some()
}

#[cfg(test)]
mod tests {
    use super::Amount::{Real, Whole};
    use super::*;

    #[test]
    fn a_cell_that_can_be_read_one_way_needs_no_hint() {
        for (cell, amount, unit) in [
            ("18446744073709551615", Whole(u64::MAX), ""),
            ("12.0", Whole(12), ""),
            ("12,5", Real(12.5), ""),
            ("0,125", Real(0.125), ""),
            ("1234.567", Real(1234.567), ""),
            ("1,234,567", Whole(1_234_567), ""),
            ("1.234.567,5", Real(1_234_567.5), ""),
            ("1\u{a0}234,5 MiB", Real(1234.5), "MiB"),
            ("1.024E+03", Real(1024.0), ""),
            ("７５.５", Real(75.5), ""),
            ("-3", Real(-3.0), ""),
        ] {
            assert_eq!(parse(cell, None), Ok((amount, unit)), "{cell}");
        }
    }

    #[test]
    fn three_digits_after_a_mark_are_never_guessed() {
        assert_eq!(parse("1,234", None), Err(NoNumber::Ambiguous));
        assert_eq!(parse("1,234", Some(Decimal::Point)), Ok((Whole(1234), "")));
        assert_eq!(parse("1,234", Some(Decimal::Comma)), Ok((Real(1.234), "")));
    }

    #[test]
    fn other_text_is_no_number() {
        for cell in ["inf", "1e999", "about 5", "1,23,4", "1.2.3", "12 34", "#DIV/0!", ".", "e5"] {
            assert_eq!(parse(cell, None), Err(NoNumber::Malformed), "{cell}");
        }
        assert_eq!(["NaN", "[N/A]"].map(|cell| parse(cell, None)), [Err(NoNumber::Missing); 2]);
    }

    #[test]
    fn only_a_unit_with_an_i_leaves_no_doubt() {
        let bytes = |word| SizeUnit::parse(word).map(|unit| unit.bytes(1000));
        assert_eq!(
            ["Mi", "MiB", "MB", "kilobytes"].map(bytes),
            [1 << 20, 1 << 20, 1_000_000, 1000].map(Some)
        );
    }
}
