//! Sizes, counts and durations: read as people type them, and written for people to read.

pub const MIB: u64 = 1 << 20;

const BINARY_UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Text that is not the quantity that was asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}")]
pub struct ParseError {
    pub expected: &'static str,
}

/// Reads a size such as `4096`, `1.5GiB`, `512M` or `2 GB`, in any letter case. `KB`, `MB` and so
/// on are powers of 1,000; `K` and `KiB` are powers of 1,024.
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    let read = || {
        let (number, unit) = split_unit(text);
        let mut letters = unit.chars();
        let unit_bytes = match letters.next() {
            _ if matches!(unit.as_str(), "b" | "byte" | "bytes") => 1,
            None => 1,
            Some(prefix) => {
                let power = "kmgtpe".find(prefix)? as u32 + 1;
                match letters.as_str() {
                    "" | "i" | "ib" => 1024u64.pow(power),
                    "b" => 1000u64.pow(power),
                    _ => return None,
                }
            }
        };
        scale(number, unit_bytes)
    };
    read().ok_or(ParseError { expected: "a size below 16 EiB, such as 4096, 512M, 1.5GiB or 2 GB" })
}

/// Reads a duration such as `250ms`, `1.5s`, `2min` or `3h` as microseconds. A bare number is
/// seconds.
pub fn parse_duration_us(text: &str) -> Result<u64, ParseError> {
    let (number, unit) = split_unit(text);
    let unit_us = match unit.as_str() {
        "us" | "µs" => Some(1),
        "ms" => Some(1_000),
        "" | "s" | "sec" => Some(1_000_000),
        "m" | "min" => Some(60_000_000),
        "h" => Some(3_600_000_000),
        "d" => Some(86_400_000_000),
        _ => None,
    };
    unit_us
        .and_then(|unit_us| scale(number, unit_us))
        .ok_or(ParseError { expected: "a time such as 250ms, 1.5s, 2min or 3h" })
}

/// Reads a whole number, in decimal or after `0x` in hexadecimal.
pub fn parse_count(text: &str) -> Result<u64, ParseError> {
    let text = text.trim();
    let number = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => ungrouped(text).and_then(|digits| digits.parse().ok()),
    };
    number.ok_or(ParseError { expected: "a whole number" })
}

fn split_unit(text: &str) -> (&str, String) {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim(), unit.trim().to_lowercase())
}

/// Commas must set off thousands, so that `1,5G` is refused instead of read as fifteen.
fn ungrouped(digits: &str) -> Option<String> {
    let grouped = digits.split(',').skip(1).all(|group| group.len() == 3);
    grouped.then(|| digits.replace([',', '_'], ""))
}

/// A decimal number times `unit`, rounded, without the error of floating point.
fn scale(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = ungrouped(whole)? + fraction;
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let divisor = 10u128.checked_pow(fraction.len() as u32)?;
    let scaled = digits.parse::<u128>().ok()?.checked_mul(unit.into())?;
    (scaled.checked_add(divisor / 2)? / divisor).try_into().ok()
}

/// `512 B`, `1.50 KiB`, `23.4 MiB`, `750 GiB`.
pub fn size(bytes: u64) -> String {
    if bytes < 1024 {
        return format!("{bytes} B");
    }
    let mut power = bytes.ilog2() / 10;
    if bytes as f64 / 1024f64.powi(power as i32) >= 1023.5 {
        power += 1;
    }
    let value = bytes as f64 / 1024f64.powi(power as i32);
    format!("{} {}", three_digits(value), BINARY_UNITS[power as usize])
}

/// [`size`], or `unknown`.
pub fn size_or_unknown(bytes: Option<u64>) -> String {
    bytes.map_or_else(|| "unknown".to_owned(), size)
}

/// A change of size, with its sign: `+1.50 MiB`, `-512 B`, `0 B`.
pub fn size_change(bytes: i128) -> String {
    let sign = ["-", "", "+"][(bytes.signum() + 1) as usize];
    format!("{sign}{}", size(bytes.unsigned_abs().try_into().unwrap_or(u64::MAX)))
}

/// [`size`] without trailing zeros, for ticks and the edges of ranges: `1.5 GiB`, `64 KiB`.
pub fn round_size(bytes: u64) -> String {
    let (unit_bytes, unit) = size_unit(bytes);
    format!("{} {unit}", trimmed(bytes as f64 / unit_bytes as f64, 3))
}

/// The largest binary unit that `bytes` fills, and its name.
pub fn size_unit(bytes: u64) -> (u64, &'static str) {
    let power = bytes.max(1).ilog2() / 10;
    (1 << (10 * power), BINARY_UNITS[power as usize])
}

/// `1,234,567`.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let mut grouped = String::new();
    for (index, digit) in digits.char_indices() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            grouped.push(',');
        }
        grouped.push(digit);
    }
    grouped
}

/// `1 event`, `2,000 events`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// `250 µs`, `12.0 ms`, `1.50 s`, `4 min 10 s`, `3 h 20 min`, `2 d 5 h`.
pub fn duration(time_us: u64) -> String {
    let seconds = time_us / 1_000_000;
    match time_us {
        0..1_000 => format!("{time_us} µs"),
        1_000..999_500 => format!("{} ms", three_digits(time_us as f64 / 1e3)),
        _ if seconds < 120 => format!("{} s", three_digits(time_us as f64 / 1e6)),
        _ if seconds < 3_600 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ if seconds < 172_800 => format!("{} h {} min", seconds / 3_600, seconds / 60 % 60),
        _ => format!("{} d {} h", count(seconds / 86_400), seconds / 3_600 % 24),
    }
}

/// A share of 1 as `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// `value` with at most `decimals` decimals, and no trailing zeros.
pub fn trimmed(value: f64, decimals: usize) -> String {
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').to_owned() }
}

fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    // Halves go up, as on the page.
    format!("{:.decimals$}", value.next_up())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_half_is_rounded_up() {
        assert_eq!([952 * 1024 + 512, 1152].map(size), ["953 KiB", "1.13 KiB"]);
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("1.5GiB", 3 << 29),
            ("512M", 512 << 20),
            ("2 GB", 2_000_000_000),
            (" 64ki ", 65_536),
            ("1,750 MiB", 1750 << 20),
            (".5k", 512),
            ("10 bytes", 10),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GiB", "-1", "1,5G", "1.2.3", "16EiB", "5 parsecs", "1e9", "+3"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_default_to_seconds() {
        assert_eq!(parse_duration_us("1.5"), Ok(1_500_000));
        assert_eq!(parse_duration_us("250 ms"), Ok(250_000));
        assert_eq!(parse_duration_us("2min"), Ok(120_000_000));
        assert!(parse_duration_us("soon").is_err());
    }

    #[test]
    fn quantities_are_written_with_three_digits() {
        let sizes = [0, 1023, 1536, (1 << 20) - 1, 750 << 30, u64::MAX].map(size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.50 KiB", "1.00 MiB", "750 GiB", "16.0 EiB"]);
        assert_eq!([0, 100 << 20, 3 << 29].map(round_size), ["0 B", "100 MiB", "1.5 GiB"]);
        assert_eq!([-512, 0, 2048].map(size_change), ["-512 B", "0 B", "+2.00 KiB"]);
        assert_eq!([0, 999, 1_234_567].map(count), ["0", "999", "1,234,567"]);
        assert_eq!(
            [12_000, 999_999, 250_000_000].map(duration),
            ["12.0 ms", "1.00 s", "4 min 10 s"]
        );
    }
}
