//! Names for code that a runtime compiled while it ran, from the `perf-PID.map` that it wrote.
//!
//! Each line of that file is a start and a length in hexadecimal, and a name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use poolscope_schema::note::Process;

use super::frame::{Frame, base_name};
use super::rank::is_compiled;

/// The rest of a longer line is read as further lines, which are then ignored.
const MOST_LINE_BYTES: u64 = 1 << 16;
/// A file's time comes from a coarser clock than a trace's.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// The frames at those of `addresses` that the process's map names.
pub(super) fn frames(
    process: &Process,
    directories: &[PathBuf],
    addresses: &BTreeSet<u64>,
) -> BTreeMap<u64, Frame> {
    let mut frames = BTreeMap::new();
    let Some(file) = find(process, directories) else { return frames };
    let (mut reader, mut line) = (BufReader::new(file), Vec::new());
    while reader.by_ref().take(MOST_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
        // Where code was replaced, the later line holds.
        if let Some((start, length, name)) = entry(&String::from_utf8_lossy(&line)) {
            let inside = addresses.range(start..start.saturating_add(length));
            frames.extend(inside.map(|&address| (address, frame(name))));
        }
        line.clear();
    }
    frames
}

/// How to get names for compiled code, if the process is Node or Java and `frames` have none.
pub(super) fn lacking<'a>(
    process: &Process,
    mut frames: impl Iterator<Item = &'a Frame>,
) -> Option<String> {
    let (language, options) = match base_name(&process.executable) {
        "node" | "nodejs" => ("JavaScript", "--perf-basic-prof --interpreted-frames-native-stack"),
        "java" => (
            "Java",
            "-XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit",
        ),
        _ => return None,
    };
    (!frames.any(|frame| is_compiled(frame) && frame.function.is_some())).then(|| {
        format!("to see {language} functions, run the program with {options}, and keep /tmp/perf-PID.map or copy it beside the trace")
    })
}

fn find(process: &Process, directories: &[PathBuf]) -> Option<File> {
    let name = format!("perf-{}.map", process.pid?);
    let start =
        UNIX_EPOCH.checked_add(Duration::from_micros(process.start_unix_us.unwrap_or(0)))?;
    let places = directories.iter().map(PathBuf::as_path).chain([Path::new("/tmp")]);
    // An older file is that of another process which had the same id.
    let is_its_own = |path: &PathBuf| {
        let written = path.metadata().ok().filter(|m| m.is_file()).and_then(|m| m.modified().ok());
        written.and_then(|time| time.checked_add(CLOCK_SLACK)).is_some_and(|time| time >= start)
    };
    File::open(places.map(|place| place.join(&name)).find(is_its_own)?).ok()
}

fn entry(line: &str) -> Option<(u64, u64, &str)> {
    let mut words = line.trim().splitn(3, ' ');
    let mut number = || u64::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok();
    let (start, length) = (number()?, number()?);
    Some((start, length, words.next()?.trim()))
}

/// Node writes `JS:*build /app/main.js:12:5`, and Java `void Main.build(int)`.
fn frame(name: &str) -> Frame {
    let plain = |name: &str| Frame { function: Some(name.to_owned()), ..Frame::default() };
    let kinds = ["JS:", "LazyCompile:", "Function:", "Script:", "Eval:"];
    let Some(script) = kinds.iter().find_map(|kind| name.strip_prefix(kind)) else {
        let java = name.split_once('(').and_then(|(head, _)| head.split_once(' '));
        return plain(java.map(|(_, method)| method).filter(|m| m.contains('.')).unwrap_or(name));
    };
    let script = script.trim_start_matches(['*', '~', '^', '+', '\'']);
    let Some((function, mut place)) = script.split_once(' ') else { return plain(script) };
    let mut line = None;
    // The column comes last, where there is one.
    while let Some((rest, Ok(number))) = place.rsplit_once(':').map(|(rest, n)| (rest, n.parse())) {
        (place, line) = (rest, Some(number));
    }
    let function = if function.is_empty() { "(anonymous)" } else { function };
    Frame { file: Some(place.trim_start_matches("file://").to_owned()), line, ..plain(function) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_and_javas_lines_become_frames() {
        for (line, expected) in [
            ("3ef4 1a JS:*build /app/main.js:12:5", "build (main.js:12)"),
            ("3ef4 1a LazyCompile:~ node:internal/main:1", "(anonymous) (main:1)"),
            ("0x00007f 0x0000a0 void a.Main.build(int, java.lang.String)", "a.Main.build"),
            ("7f a0 Builtin:ArrayPush", "Builtin:ArrayPush"),
        ] {
            assert_eq!(frame(entry(line).unwrap().2).to_string(), expected);
        }
        assert_eq!(entry("not a line"), None);
    }
}
