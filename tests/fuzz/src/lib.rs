//! The fuzz targets. Each makes a file of its input and gives it to a command, which may refuse it
//! but must not panic, hang or run out of memory. `tests/fuzz/run` drives them with libFuzzer.
//!
//! In an ordinary build a target is a program that replays the inputs that it is given.

mod commands;
mod dice;
mod loose;
mod ring;
mod story;

use poolscope::Reader;
use poolscope::replay::caching::Settings;
use poolscope::schema::Kind;

pub use commands::{Bench, COMMANDS};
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
    Bench::with(&bytes).run(command);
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
    bench.run(command);
}

/// Pickles, and the snapshots in them.
pub fn pickle(input: &[u8]) {
    import(&[&[0x80], input.get(1..).unwrap_or_default()].concat());
}

/// Profiler traces, series in JSON, and saved summaries.
pub fn json(input: &[u8]) {
    import(input);
    if input.starts_with(b"{\"traces\"") {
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
    let Ok(reader) = Reader::from_stream("input", input) else { return };
    let mut allocations = 0;
    let count = |event: &poolscope::schema::Event| {
        allocations += u64::from(event.shape.kind == Kind::Allocate);
    };
    reader.for_each_event(.., count).unwrap();
    let summaries = reader.pools().iter().filter_map(|pool| reader.summary(pool.id));
    assert_eq!(summaries.map(|summary| summary.count(Kind::Allocate)).sum::<u64>(), allocations);
    assert_eq!(reader.damage(), []);
    let choice = input.iter().map(|&byte| usize::from(byte)).sum::<usize>();
    Bench::with(input).run(COMMANDS[choice % COMMANDS.len()]);
}

/// Sizes, times, ranges, moments and allocator settings: an option, `=`, and its value.
pub fn arguments(input: &[u8]) {
    let input = String::from_utf8_lossy(input).replace('\0', "");
    let (option, value) = input.split_once('=').unwrap_or(("--conf", &input));
    let command = match option {
        "--seq" | "--time" | "--phase" | "--step" | "--kind" | "--size" | "--columns" => "table",
        "--at" | "--since" | "--pool" | "--process" => "top",
        "--by" | "--limit" => "trend",
        "--max-regression" => "check --baseline input",
        "--conf" | "--capacity" => "replay --quick",
        _ => return,
    };
    if let ("--conf", Ok(settings)) = (option, value.parse::<Settings>()) {
        assert_eq!(settings.to_string().parse().ok(), Some(settings));
    }
    Bench::with(&story::plain()).run_with(command, &[&format!("{option}={value}")]);
}
