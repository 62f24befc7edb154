//! Makes logs from known figures, and asks what `poolscope` reads in them.

use serde_json::{Value, json};

use crate::imported::{MIB, piped};

pub const ROUNDS: u64 = 40;
pub const SECOND_US: u64 = 1_000_000;

/// The text that `round` gives for each round, below `head`.
pub fn log(head: &str, round: impl Fn(u64) -> String) -> String {
    head.to_owned() + &(0..ROUNDS).map(|number| round(number) + "\n").collect::<String>()
}

/// The time of day of a round, where one passes each minute.
pub fn clock(round: u64) -> String {
    format!("10:{round:02}:00")
}

pub fn summary(text: impl AsRef<[u8]>, args: &[&str]) -> Value {
    let output = piped(text.as_ref(), &[&["summary", "-", "--json"], args].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["traces"][0].take()
}

/// The duration in seconds, and of each series its name, points, and first, last and limit in MiB.
pub fn figures(text: impl AsRef<[u8]>, args: &[&str]) -> Value {
    let trace = summary(text, args);
    let series = trace["series"].as_array().unwrap().iter().map(|own| {
        let mib = |key: &str| own[key].as_u64().map(|bytes| bytes / MIB);
        json!([
            own["name"],
            own["points"],
            mib("first_bytes"),
            mib("last_bytes"),
            mib("limit_bytes")
        ])
    });
    let seconds = trace["duration_us"].as_u64().map(|us| us / SECOND_US).filter(|&own| own > 0);
    json!([seconds, series.collect::<Vec<_>>()])
}

pub fn remarks(text: &str, args: &[&str]) -> String {
    summary(text, args)["remarks"].to_string()
}

/// Checks the figures of a log, and that it gives the same however it was saved.
#[track_caller]
pub fn reads(text: &str, expected: Value) {
    assert_eq!(figures(text, &[]), expected);
    let utf16 = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let cluttered = format!("Memory of the night run\n\n{}", text.replace('\n', "\n\n  \n"));
    let saved = [utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(), cluttered.into_bytes()];
    for (way, saved) in ["as Windows does", "with a title and blank rows"].into_iter().zip(saved) {
        assert_eq!(figures(saved, &[]), expected, "{way}");
    }
    let lower = |figures: &Value| figures.to_string().to_lowercase();
    assert_eq!(lower(&figures(text.to_uppercase(), &[])), lower(&expected), "in capitals");
}

/// The first two lines of what `trend` says.
pub fn verdict(text: &str, args: &[&str]) -> String {
    let output = piped(text.as_bytes(), &[&["trend", "-"], args].concat());
    String::from_utf8(output.stdout).unwrap().lines().take(2).collect::<Vec<_>>().join(" ")
}
