//! The fuzz targets. Each makes a file of its input and gives it to a command, which may refuse it
//! but must not panic, hang or run out of memory. `tests/fuzz/run` drives them with libFuzzer.
//!
//! In an ordinary build a target is a program that replays the inputs that it is given.

mod commands;
mod dice;
mod loose;
mod ring;
mod story;

use poolscope::analysis::moment::Moment;
use poolscope::diagnose::{check::Tolerance, trend::By};
use poolscope::replay::caching::Settings;
use poolscope::schema::record::MAGIC;
use poolscope::units;

use commands::Bench;
pub use commands::COMMANDS;
use dice::Dice;

/// Declares the entry point of the target of this name.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$name(input));

        #[cfg(not(fuzzing))]
        fn main() {
            for path in std::env::args_os().skip(1) {
                $crate::$name(&std::fs::read(path).unwrap());
            }
        }
    };
}

/// A trace whose bytes are changed: under its compression, with the checksums repaired, or above.
pub fn trace(input: &[u8]) {
    let mut dice = Dice::new(input);
    let (command, is_repaired) = (dice.pick(COMMANDS), dice.below(8) > 0);
    let edits: Vec<_> = (0..=dice.below(6)).map(|_| dice.edit()).collect();
    let mut bytes = story::trace(&mut dice);
    if is_repaired {
        bytes = loose::edited(&bytes, &edits);
    } else {
        edits.iter().for_each(|edit| edit.apply(&mut bytes));
    }
    let bench = Bench::with(&bytes);
    if bench.read().is_some() && goes_on(input) {
        bench.run(command);
    }
}

/// A command takes far longer than a parser, so under libFuzzer only some inputs get that far.
fn goes_on(input: &[u8]) -> bool {
    !cfg!(fuzzing) || digest(input).is_multiple_of(16)
}

fn digest(input: &[u8]) -> usize {
    input.iter().map(|&byte| usize::from(byte)).sum()
}

/// An intact trace of a history that no allocator would have.
pub fn analyses(input: &[u8]) {
    let mut dice = Dice::new(input);
    let command = dice.pick(COMMANDS);
    Bench::with(&story::trace(&mut dice)).run(command);
}

/// The start of a trace, and a spool with anything in it.
pub fn spool(input: &[u8]) {
    let mut dice = Dice::new(input);
    let command = dice.pick(COMMANDS);
    let (trace, spool) = ring::left_behind(&mut dice);
    let bench = Bench::with(&trace);
    bench.add(ring::SPOOL_NAME, &spool);
    bench.read().expect("a spool cannot spoil its trace");
    if goes_on(input) {
        bench.run(command);
    }
}

/// Pickles, and the snapshots in them.
pub fn pickle(input: &[u8]) {
    import(&[&[0x80], input.get(1..).unwrap_or_default()].concat());
}

/// Profiler traces, series in JSON, and saved summaries.
pub fn json(input: &[u8]) {
    import(input);
    if input.starts_with(b"{\"traces\"") && goes_on(input) {
        let bench = Bench::with(&story::plain());
        bench.add("baseline.json", input);
        bench.run("check --baseline baseline.json");
    }
}

/// Event tables, tables of sizes and `mprof` files, in any encoding, compressed or not.
pub fn text(input: &[u8]) {
    import(input);
}

/// Whatever an importer accepts must come out as an intact trace, which a command then gets.
fn import(input: &[u8]) {
    let bench = Bench::with(input);
    let Some((reader, events)) = bench.read() else { return };
    let summaries = reader.pools().iter().filter_map(|pool| reader.summary(pool.id));
    assert_eq!(summaries.flat_map(|summary| summary.counts).sum::<u64>(), events);
    assert!(reader.damage().is_empty() || input.starts_with(&MAGIC));
    if goes_on(input) {
        bench.run(COMMANDS[digest(input) % COMMANDS.len()]);
    }
}

/// Sizes, times, ranges, moments and allocator settings: an option, `=`, and its value.
pub fn arguments(input: &[u8]) {
    let text = String::from_utf8_lossy(input).replace('\0', "");
    let (option, value) = text.split_once('=').unwrap_or(("", &text));
    let _ = (units::parse_size(value), units::parse_duration_us(value), units::parse_count(value));
    let _ = (value.parse::<Moment>(), value.parse::<By>(), value.parse::<Tolerance>());
    if let Ok(settings) = value.parse::<Settings>() {
        assert_eq!(settings.to_string().parse().ok(), Some(settings));
    }
    let command = match option {
        "--seq" | "--time" | "--phase" | "--step" | "--kind" | "--size" | "--columns" => "table",
        "--at" | "--since" | "--pool" | "--process" => "top",
        "--by" | "--limit" => "trend",
        "--max-regression" => "check --baseline input",
        "--conf" | "--capacity" => "replay --quick",
        _ => return,
    };
    if goes_on(input) {
        Bench::with(&story::plain()).run_with(command, &[&text]);
    }
}
