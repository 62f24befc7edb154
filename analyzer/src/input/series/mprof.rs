//! The files of `mprof run`, from the memory_profiler package.
//!
//! | Line | Fields |
//! | --- | --- |
//! | `CMDLINE` | the command |
//! | `MEM` | MiB, epoch seconds |
//! | `CHLD` | the child's number, MiB, epoch seconds |
//! | `FUNC` | name, then MiB and epoch seconds at its start and at its end |

use std::collections::BTreeMap;

use poolscope_schema::Body;
use poolscope_schema::note::{Point, Process, Sample};

use super::Allowance;
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::sink::{Sink, clipped};
use crate::input::source::Source;
use crate::input::text::number::{self, Decimal};
use crate::input::text::{Lines, plain};

const MIB: u64 = 1 << 20;
const SECOND_US: u64 = 1_000_000;
const MAX_CHILDREN: usize = 256;

pub fn recognises(source: &Source, _: &Options) -> bool {
    String::from_utf8_lossy(source.head()).split(['\r', '\n']).take(100).any(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [word, size, _] if word.eq_ignore_ascii_case("MEM") => number::is_numeric(size),
            ["CMDLINE", ..] => true,
            _ => false,
        }
    })
}

pub fn import(source: Source, _: &Options, sink: &mut Sink) -> Result<()> {
    let mut lines = Lines::new(source);
    let mut allowance = Allowance::default();
    let mut command = Vec::new();
    // Each of these has an epoch time first.
    let (mut own, mut marks) = (Vec::<(u64, u64)>::new(), Vec::<(u64, String)>::new());
    let mut children = BTreeMap::<String, Vec<(u64, u64)>>::new();
    while let Some(line) = lines.next_line()? {
        let text = plain(line);
        let fault = |cause: &str| Fault::Line {
            line: lines.number(),
            cause: format!("{} {cause}", quoted(&text)),
            help: "the file may be cut short: mend or remove that line".to_owned(),
        };
        let read = |size: &str, time: &str| {
            let scaled = |field, unit| match number::parse(field, Some(Decimal::Point)) {
                Ok((amount, "")) => amount.times(unit),
                _ => None,
            };
            scaled(time, SECOND_US).zip(scaled(size, MIB)).ok_or_else(|| fault("has a bad number"))
        };
        let fields: Vec<&str> = text.split_whitespace().collect();
        let Some((word, fields)) = fields.split_first() else { continue };
        match (word.to_ascii_uppercase().as_str(), fields) {
            ("CMDLINE", _) => command = fields.iter().map(|field| (*field).to_owned()).collect(),
            ("MEM", [size, time, ..]) => {
                let sample = read(size, time)?;
                // A time that lost its last digits lies decades back.
                if own.last().is_some_and(|last| sample.0 < last.0 / 2) {
                    return Err(fault("has a time long before the last one"));
                }
                own.push(sample);
            }
            ("CHLD", [child, size, time, ..]) => {
                children.entry(clipped(child)).or_default().push(read(size, time)?);
            }
            ("FUNC", [name, first_size, start, last_size, end, ..]) => {
                marks.push((read(first_size, start)?.0, clipped(name)));
                marks.push((read(last_size, end)?.0, format!("{} returns", clipped(name))));
            }
            ("MEM" | "CHLD" | "FUNC", _) => return Err(fault("lacks a field")),
            _ => continue,
        }
        allowance.take()?;
    }

    let Some(start_us) = own.iter().map(|sample| sample.0).min() else {
        return Err(Fault::Content {
            cause: "this mprof file has no `MEM` lines".to_owned(),
            help: "the program ended before the first sample: run `mprof run --interval 0.01`"
                .into(),
        });
    };
    sink.process(
        "mprof",
        Process { command, start_unix_us: Some(start_us), ..Default::default() },
    )?;
    let point = |&(time_us, bytes): &(u64, u64)| Point {
        time_us: Some(time_us.saturating_sub(start_us)),
        bytes,
        ..Default::default()
    };
    own.sort_by_key(|sample| sample.0);
    marks.sort_by_key(|mark| mark.0);
    let mut points: Vec<Point> = own.iter().map(point).collect();
    for (time_us, name) in marks {
        // As in the system-sample CSV, a marker goes with the next sample.
        let next = own.partition_point(|sample| sample.0 < time_us).min(own.len() - 1);
        let marker = &mut points[next].marker;
        *marker =
            clipped(&if marker.is_empty() { name.clone() } else { format!("{marker};{name}") });
        sink.timed_note(Some(time_us.saturating_sub(start_us)), None, Body::Mark { name })?;
    }
    for point in &points {
        let sample = Sample { rss_bytes: Some(point.bytes), ..Default::default() };
        sink.timed_note(point.time_us, None, Body::Sample(Box::new(sample)))?;
    }
    super::write_points("rss", points, sink)?;
    if children.len() > MAX_CHILDREN {
        sink.remark(format!("only {MAX_CHILDREN} of the {} children are kept", children.len()))?;
    }
    children.iter().take(MAX_CHILDREN).try_for_each(|(child, samples)| {
        super::write_points(&format!("child {child}"), samples.iter().map(point).collect(), sink)
    })
}
