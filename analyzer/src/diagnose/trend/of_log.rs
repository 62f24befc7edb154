//! Makes series of the points that were imported from a table or a log.

use poolscope_schema::Fact;
use poolscope_schema::note::Point;

use super::of_samples::{Measure, Readings};
use super::series::{Row, Series, Subject};
use crate::scan::Filter;
use crate::trace::{At, Trace};

impl Series {
    /// The trace's first imported series, if it has one. A filter's ids count its rows from 0, and
    /// windows of `length_us` each keep their highest row.
    pub fn imported(trace: &Trace, filter: &Filter, length_us: Option<u64>) -> Option<Series> {
        let (name, points) = trace.meta().series.first()?;
        Some(Series::of_points(trace, name, points, filter, length_us))
    }

    /// The same for each member of a log. A trace that declares none has its first series alone.
    pub fn members(trace: &Trace, filter: &Filter, length_us: Option<u64>) -> Vec<Series> {
        let limits: foldhash::HashMap<&str, Option<u64>> = (trace.meta().facts.iter())
            .filter_map(|(_, fact)| match fact {
                Fact::Member(member) => Some((member.series.as_str(), member.limit_bytes)),
                _ => None,
            })
            .collect();
        if limits.is_empty() {
            return Vec::from_iter(Series::imported(trace, filter, length_us));
        }
        let subject = if limits.len() > 1 { Subject::Member } else { Subject::Bare };
        let member = |(name, points): &(String, Vec<Point>)| {
            let limit_bytes = *limits.get(name.as_str())?;
            let series = Series::of_points(trace, name, points, filter, length_us);
            Some(Series { subject, limit_bytes: limit_bytes.or(series.limit_bytes), ..series })
        };
        trace.meta().series.iter().filter_map(member).collect()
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
