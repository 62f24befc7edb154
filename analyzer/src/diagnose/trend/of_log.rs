//! Makes series of the points that were imported from a table or a log.

use foldhash::HashMap;
use poolscope_schema::fact::Member;
use poolscope_schema::note::Point;

use super::of_samples::{Measure, Readings};
use super::series::{Row, Series, Subject};
use crate::input::names_memory_in_use;
use crate::scan::Filter;
use crate::trace::{At, Trace};

impl Series {
    /// A series for each member of a log. A trace that declares none has its first series alone.
    /// A filter's ids count rows from 0, and windows of `length_us` each keep their highest row.
    pub fn members(trace: &Trace, filter: &Filter, length_us: Option<u64>) -> Vec<Series> {
        let (all, declared) = (&trace.meta().series, declared(trace));
        let subject = if declared.len() > 1 { Subject::Member } else { Subject::Bare };
        let member = |(name, points): &(String, Vec<Point>)| {
            let Some(member) = declared.get(name.as_str()) else {
                return declared
                    .is_empty()
                    .then(|| Series::of_points(trace, name, points, filter, length_us));
            };
            let of = |points| Series {
                subject,
                ..Series::of_points(trace, name, points, filter, length_us)
            };
            if !member.is_free {
                let series = of(points);
                return Some(Series {
                    limit_bytes: member.limit_bytes.or(series.limit_bytes),
                    ..series
                });
            }
            let whole_bytes =
                points.iter().map(|point| point.bytes).max().max(member.limit_bytes)?;
            let taken = |point: &Point| Point { bytes: whole_bytes - point.bytes, ..point.clone() };
            let remark = format!(
                "the log gives free memory, so this judges how much is taken of {}",
                if member.limit_bytes.is_some() { "the total" } else { "the most that was free" }
            );
            let taken: Vec<Point> = points.iter().map(taken).collect();
            let name = if subject == Subject::Member { name } else { "Memory in use" }.to_owned();
            let (subject, limit_bytes) = (Subject::Member, Some(whole_bytes));
            Some(Series { name, subject, limit_bytes, remarks: vec![remark], ..of(&taken) })
        };
        all.iter()
            .take(if declared.is_empty() { 1 } else { all.len() })
            .filter_map(member)
            .collect()
    }

    /// A table's other columns of memory in use, beside its main one.
    pub(super) fn other_columns(
        trace: &Trace,
        filter: &Filter,
        length_us: Option<u64>,
    ) -> Vec<Series> {
        let declared = declared(trace);
        let others = trace.meta().series.iter().skip(1);
        others
            .filter(|(name, _)| !declared.contains_key(name.as_str()) && names_memory_in_use(name))
            .map(|(name, points)| Series {
                subject: Subject::Member,
                ..Series::of_points(trace, name, points, filter, length_us)
            })
            .collect()
    }

    fn of_points(
        trace: &Trace,
        name: &str,
        points: &[Point],
        filter: &Filter,
        length_us: Option<u64>,
    ) -> Series {
        let mut rows: Vec<Row> = Vec::new();
        for (seq, point) in (0..).zip(points) {
            if !filter.matches_note(&At { seq, time_us: point.time_us, thread: None }) {
                continue;
            }
            let window = |time_us: Option<u64>| time_us?.checked_div(length_us?);
            match rows.last_mut() {
                Some(last)
                    if window(point.time_us).is_some_and(|w| Some(w) == window(last.time_us)) =>
                {
                    last.peak_bytes = last.peak_bytes.max(point.bytes);
                }
                _ => rows.push(Row {
                    label: if point.label.is_empty() {
                        seq.to_string()
                    } else {
                        point.label.clone()
                    },
                    time_us: point.time_us,
                    peak_bytes: point.bytes,
                    ..Default::default()
                }),
            }
        }
        let machine = Readings::of(trace, Measure::Machine, None, filter);
        let point = if length_us.is_some() { "window" } else { "row" };
        let limit_bytes = machine.limit_bytes;
        Series { name: name.to_owned(), point, rows, limit_bytes, ..Default::default() }
    }
}

fn declared(trace: &Trace) -> HashMap<&str, &Member> {
    trace.meta().members().map(|member| (member.series.as_str(), member)).collect()
}
