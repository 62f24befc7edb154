//! Logs that are no table: lines with a size in them, and reports that memory ran out.

mod gpu_error;
mod gpu_summary;
mod kernel;
mod line;
mod readings;
mod wording;

use std::io::{Read, Seek, Write};

pub use self::gpu_error::GpuError;
pub use self::gpu_summary::GpuSummary;
pub use self::kernel::{KernelKill, Task};
use self::readings::Readings;
use super::fault::{Fault, Result};
use super::options::Options;
use super::series::table;
use super::sink::Sink;
use super::source::Source;
use super::text::number::{self, Decimal, SizeUnit};
use super::text::{Lines, plain};
use crate::limits;
use crate::units::size;

/// Of each kind of report, the last this many are kept.
const MOST_REPORTS: usize = 1000;

const BARE_ERRORS: [&str; 3] =
    ["cuda error: out of memory", "hip error: out of memory", "blas_status_alloc_failed"];

/// The reports that a text holds, each kind in the order of the text.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pasted {
    pub errors: Vec<GpuError>,
    pub summaries: Vec<GpuSummary>,
    pub kills: Vec<KernelKill>,
    /// Only the first [`limits::SEARCHED_TEXT_BYTES`] were searched.
    pub is_partial: bool,
    /// The last line on which CUDA or one of its libraries ran out of memory. That has no figures.
    bare_error_line: Option<u64>,
}

impl Pasted {
    fn is_empty(&self) -> bool {
        self.errors.is_empty() && self.summaries.is_empty() && self.kills.is_empty()
    }

    /// The last report that memory ran out: what it is, and its line.
    fn last_failure(&self) -> Option<(&'static str, u64)> {
        let error = self.errors.last().map(|own| ("PyTorch's out-of-memory error", own.line));
        let kill = self.kills.last().map(|own| ("the kernel's report of an OOM kill", own.line));
        error.into_iter().chain(kill).max_by_key(|own| own.1)
    }
}

/// Reads all three kinds of report from one pass over the lines.
#[derive(Default)]
struct Search {
    errors: gpu_error::Search,
    summaries: gpu_summary::Search,
    kills: kernel::Search,
    bare_error_line: Option<u64>,
}

impl Search {
    /// True if the line is a part of a report.
    fn read(&mut self, number: u64, line: &str) -> bool {
        let mut is_part = false;
        // Python's prompt and logs in JSON show a report on one line, in quotation marks and with `\n`
        // for its breaks. rsyslog writes `#012` for them.
        let parts = line.split("\\n").flat_map(|own| own.split("#012"));
        for line in parts.flat_map(|own| own.split('"')) {
            let lower = line.to_ascii_lowercase();
            if BARE_ERRORS.iter().any(|error| lower.contains(error)) {
                self.bare_error_line = Some(number);
            }
            is_part |= self.errors.read(number, &lower)
                | self.summaries.read(number, &lower)
                | self.kills.read(number, line, &lower);
        }
        is_part
    }

    fn finish(self) -> Pasted {
        let (errors, summaries) = (self.errors.finish(), self.summaries.finish());
        Pasted {
            errors,
            summaries,
            kills: self.kills.finish(),
            is_partial: false,
            bare_error_line: self.bare_error_line,
        }
    }

    fn of(text: impl Read) -> Result<Pasted> {
        let (mut lines, mut search) = (Lines::new(text), Search::default());
        while let Some(line) = lines.next_line()?.map(plain) {
            search.read(lines.number(), &line);
        }
        Ok(search.finish())
    }
}

/// Adds a report, and forgets the oldest when there are too many.
fn keep<T>(reports: &mut Vec<T>, report: T) {
    if reports.len() == MOST_REPORTS {
        reports.remove(0);
    }
    reports.push(report);
}

/// A size as PyTorch, the kernel and most programs write it. Their `MB` and `kB` are powers of 1024.
fn bytes_of(text: &str) -> Option<u64> {
    let (amount, unit) = number::parse(text.trim(), Some(Decimal::Point)).ok()?;
    amount.times(SizeUnit::of_cell(unit)?.bytes(1024))
}

/// The reports in `source`. If it has none, it is given back to be read as something else.
pub fn find_reports(mut source: Source) -> Result<std::result::Result<Pasted, Source>> {
    let mut copy = tempfile::tempfile().map_err(Fault::Temporary)?;
    let mut start = source.by_ref().take(limits::SEARCHED_TEXT_BYTES);
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = start.read(&mut buffer)? {
        copy.write_all(&buffer[..count]).map_err(Fault::Temporary)?;
    }
    let is_partial = start.limit() == 0;
    copy.rewind().map_err(Fault::Temporary)?;
    // A line too long to search is left for the importer that gets the text to read or to refuse.
    if let Some(pasted) = Search::of(&copy).ok().filter(|pasted| !pasted.is_empty()) {
        return Ok(Ok(Pasted { is_partial, ..pasted }));
    }
    copy.rewind().map_err(Fault::Temporary)?;
    Ok(Err(Source::new(copy.chain(source))?))
}

/// These reports have tables in them, which the importers of tables would misread.
pub fn has_tabular_report(source: &Source, _: &Options) -> bool {
    let head = source.head().to_ascii_lowercase();
    let has = |text: &str| memchr::memmem::find(&head, text.as_bytes()).is_some();
    has("memory summary, device") || has("tot alloc") && has("cur usage") || has(" total_vm ")
}

/// True for objects as Node and Python print them, such as `{ rss: 51200000 }`, which are no JSON.
pub fn has_printed_objects(source: &Source, _: &Options) -> bool {
    let inside = source.head().trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
    let first = inside.and_then(<[u8]>::first);
    first.is_some_and(|&byte| byte == b'\'' || byte.is_ascii_alphabetic())
        && has_sizes_or_reports(source)
}

/// True for JSON lines or a table whose messages tell of memory, while its own sizes may be of anything.
pub fn has_telling_messages(source: &Source, options: &Options) -> bool {
    table::is_vague(source, options) && read(source.preview()).is_ok_and(|own| own.0.has_memory())
}

/// Gets the text that no other importer is sure of. If that has no sizes in its lines either, the
/// importer of tables says what is wrong with it.
pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let as_table = match table::check(&source, options) {
        Err(fault) => fault,
        Ok(()) if has_sizes_or_reports(&source) => Fault::Unrecognised,
        Ok(()) => return table::import(source, options, sink),
    };
    let (readings, pasted) = read(source)?;
    let failure = pasted.last_failure();
    if let Some(line) = pasted.bare_error_line.filter(|_| readings.is_empty() && failure.is_none())
    {
        return Err(Fault::Line {
            line,
            cause: "the GPU had no room for a request from outside PyTorch's pool, and this error gives no figures".to_owned(),
            help: "look for other processes with `nvidia-smi`, or run the job under `poolscope record` and ask `why`".to_owned(),
        });
    }
    if readings.is_empty() {
        return Err(failure.map_or(as_table, |(what, line)| Fault::Line {
            line,
            cause: format!("this is {what}, which tells of one moment and holds no history"),
            help: "`poolscope why` explains it, and says how to record the rest".to_owned(),
        }));
    }
    readings.import(options, sink)?;
    if let [only] = &pasted.summaries[..] {
        let peak =
            only.peak_allocated_bytes.map(|bytes| format!(", after a peak of {}", size(bytes)));
        sink.remark(format!(
            "the memory summary on line {} tells of one moment{}; `poolscope why` explains it, and \
             a memory snapshot or `poolscope record` gives the history",
            only.line,
            peak.unwrap_or_default()
        ))?;
    }
    failure.map_or(Ok(()), |(what, line)| {
        sink.remark(format!("line {line} has {what}; `poolscope why` explains it"))
    })
}

fn has_sizes_or_reports(source: &Source) -> bool {
    read(source.preview())
        .is_ok_and(|(readings, pasted)| !readings.is_empty() || !pasted.is_empty())
}

fn read(source: Source) -> Result<(Readings, Pasted)> {
    let (mut lines, mut searched_bytes) = (Lines::new(source), 0);
    let (mut readings, mut search) = (Readings::default(), Search::default());
    while let Some(line) = lines.next_line()?.map(plain) {
        if !search.read(lines.number(), &line) {
            readings.read(lines.number(), &line)?;
        } else if let Some((device, name, bytes)) = search.summaries.take_figure() {
            readings.add_of_gpu(lines.number(), device, name, bytes)?;
        }
        searched_bytes += line.len() as u64 + 1;
        if searched_bytes > limits::SEARCHED_TEXT_BYTES && readings.is_empty() {
            return Err(Fault::Content {
                cause: format!(
                    "it is not in a format that poolscope reads, and no line of its first {} MiB \
                     has a size of memory",
                    limits::SEARCHED_TEXT_BYTES >> 20
                ),
                help: "give only the lines that matter, as with `grep -i memory LOG`".to_owned(),
            });
        }
    }
    Ok((readings, search.finish()))
}
