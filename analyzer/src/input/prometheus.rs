//! What Prometheus answers to a range query: `{"data": {"result": [{"metric": …, "values": …}]}}`.

use std::collections::BTreeMap;
use std::io::{self, Read};

use poolscope_schema::note::{Point, Process};

use super::fault::{Fault, Result, quoted};
use super::json::{self, Json, JsonType};
use super::options::Options;
use super::series::columns::names_free_memory;
use super::series::members::{self, Member};
use super::series::{Allowance, chosen_rows, chosen_unit, same_text};
use super::sink::{Sink, clipped};
use super::source::Source;
use super::text::number::SizeUnit;
use super::text::words;
use crate::limits;

const NAME: &str = "__name__";
/// The labels by which people know a series, in the order in which they make its name.
const TELLING: [&str; 8] =
    ["instance", "node", "hostname", "namespace", "pod", "container", "name", "gpu"];
const MOST_LABELS: usize = 64;

#[derive(Default)]
struct Series {
    labels: BTreeMap<String, String>,
    /// Seconds since 1970, and the value.
    values: Vec<(f64, f64)>,
}

#[derive(Default)]
struct Answer {
    series: Vec<Series>,
    error: Option<String>,
    allowance: Allowance,
}

/// Where the JSON begins, below any title.
fn start(head: &[u8]) -> Option<usize> {
    let starts =
        std::iter::once(0).chain(memchr::memchr2_iter(b'\n', b'\r', head).map(|end| end + 1));
    starts.take(20).find(|&start| json::recognises(&head[start..]))
}

pub fn recognises(source: &Source, _: &Options) -> bool {
    let Some(start) = start(source.head()) else { return false };
    let head = source.head()[start..].iter().filter(|byte| !byte.is_ascii_whitespace()).take(256);
    let head = String::from_utf8_lossy(&Vec::from_iter(head.copied())).to_lowercase();
    ["\"resulttype\":", "\"errortype\":", "[{\"metric\":{"].iter().any(|sign| head.contains(sign))
}

pub fn import(mut source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let title_bytes = start(source.head()).unwrap_or(0) as u64;
    io::copy(&mut source.by_ref().take(title_bytes), &mut io::sink())?;
    let (mut json, mut answer) = (Json::new(source), Answer::default());
    answer.visit(&mut json)?;
    // A long range is often fetched in parts, and appended to one file.
    while json.has_next_document()? {
        answer.visit(&mut json)?;
    }
    if let Some(error) = answer.error {
        let cause = format!("Prometheus answered with an error: {}", quoted(&error));
        return Err(Fault::Content {
            cause,
            help: "mend the query, and fetch it again".to_owned(),
        });
    }
    let mut joined = BTreeMap::<_, Vec<_>>::new();
    answer
        .series
        .into_iter()
        .for_each(|own| joined.entry(own.labels).or_default().extend(own.values));
    let all = joined.into_iter().map(|(labels, values)| Series { labels, values });
    let (limits, mut series): (Vec<_>, Vec<_>) =
        all.filter(|own| !own.values.is_empty()).partition(Series::is_limit);
    let conditions = chosen_rows(options)?;
    series
        .retain(|own| conditions.iter().all(|&(label, value)| same_text(own.label(label), value)));
    series
        .retain(|own| options.column.as_ref().is_none_or(|name| same_text(own.label(NAME), name)));
    let chosen_unit_bytes = chosen_unit(options)?;
    let other = series.iter().find(|own| !own.is_memory()).map(|own| quoted(own.label(NAME)));
    series.retain(|own| {
        own.is_memory()
            || chosen_unit_bytes.is_some()
            || options.column.is_some() && own.unit_bytes().is_some()
    });
    let Some(start) =
        series.iter().flat_map(|own| &own.values).map(|value| value.0).reduce(f64::min)
    else {
        return Err(Fault::Content {
            cause: other.map_or("this answer of Prometheus has no values of memory in use that match".to_owned(), |name| {
                format!("the metric {name} is not a size of memory")
            }),
            help: "query a metric such as container_memory_working_set_bytes over a range that has data".to_owned(),
        });
    };

    let in_us = |seconds: f64| (seconds * 1e6).round() as u64;
    sink.process(
        "prometheus",
        Process { start_unix_us: Some(in_us(start)), ..Default::default() },
    )?;
    if chosen_unit_bytes.is_none() && series.iter().any(|own| own.unit_bytes().is_none()) {
        let mut values = series.iter().flat_map(|own| &own.values);
        if values.all(|value| value.1 < 1e5) {
            let cause =
                "the values are too small to be bytes, and no metric's name gives their unit"
                    .to_owned();
            return Err(Fault::Content {
                cause,
                help: "give the unit, as in --unit MiB".to_owned(),
            });
        }
        sink.remark("the values were read as bytes; --unit gives another unit")?;
    }
    let names = names(&series);
    let members = series.into_iter().zip(names).map(|(mut own, name)| {
        let bytes = |own: &Series, value: f64| {
            (value * chosen_unit_bytes.or(own.unit_bytes()).unwrap_or(1) as f64).round() as u64
        };
        own.values.sort_by(|a, b| a.0.total_cmp(&b.0));
        own.values.dedup_by_key(|value| value.0);
        let point = |&(time, value): &(f64, f64)| Point {
            time_us: Some(in_us(time).saturating_sub(in_us(start))),
            bytes: bytes(&own, value),
            ..Default::default()
        };
        let limit = limits.iter().filter(|limit| limit.is_about(&own));
        let limit = limit.max_by_key(|limit| limit.labels_shared_with(&own));
        // A container without a limit has 0.
        let limit_bytes = limit
            .and_then(|limit| Some(bytes(limit, limit.values.last()?.1)))
            .filter(|&bytes| bytes > 0);
        let is_free = names_free_memory(own.label(NAME));
        Member { name, points: own.values.iter().map(point).collect(), limit_bytes, is_free }
    });
    members::write(members.collect(), options, sink)
}

/// Names each series by as few labels as tell it from the others.
fn names(series: &[Series]) -> Vec<String> {
    let distinct = |labels: &[&str]| {
        let values =
            series.iter().map(|own| Vec::from_iter(labels.iter().map(|label| own.label(label))));
        values.collect::<foldhash::HashSet<_>>().len()
    };
    let others = series.iter().take(8).flat_map(|own| own.labels.keys()).map(String::as_str);
    // Labels that mean less come later, and are taken only if the series still need them.
    let mut chosen: Vec<&str> = Vec::new();
    for label in
        ["pod", "container", "name", "gpu"].into_iter().chain(TELLING).chain([NAME]).chain(others)
    {
        if distinct(&[&chosen[..], &[label]].concat()) > distinct(&chosen) {
            chosen.push(label);
        }
    }
    chosen
        .sort_by_key(|label| TELLING.iter().position(|own| own == label).unwrap_or(TELLING.len()));
    let name = |own: &Series| {
        let part = |label: &&str| match own.label(label) {
            "" => None,
            value if value.parse::<u32>().is_ok() => {
                Some(format!("{} {value}", label.replace("gpu", "GPU")))
            }
            value => Some(value.to_owned()),
        };
        let parts: Vec<String> = chosen.iter().filter_map(part).collect();
        let whole = [&*parts.join(" "), own.label(NAME), "value"].map(str::to_owned);
        whole.into_iter().find(|name| !name.is_empty()).unwrap_or_default()
    };
    series.iter().map(name).collect()
}

impl Series {
    fn label(&self, name: &str) -> &str {
        self.labels.get(&name.to_lowercase()).map_or("", String::as_str)
    }

    fn has_word(&self, wanted: &[&str]) -> bool {
        words(self.label(NAME)).iter().any(|word| wanted.contains(&word.as_str()))
    }

    fn unit_bytes(&self) -> Option<u64> {
        let named = words(self.label(NAME)).iter().rev().find_map(|word| SizeUnit::parse(word));
        // NVIDIA's exporter gives a GPU's frame buffer in MiB.
        named.map(|unit| unit.bytes(1024)).or(self.has_word(&["fb"]).then_some(1 << 20))
    }

    /// The result of an expression has no name, and gets the benefit of the doubt.
    fn is_memory(&self) -> bool {
        // By Prometheus's convention, this ending marks a counter, which never falls.
        let is_counter = self.label(NAME).to_lowercase().ends_with("_total");
        let is_elsewhere = self.has_word(&["network", "disk", "fs", "filesystem"]);
        self.label(NAME).is_empty()
            || !is_counter
                && !is_elsewhere
                && (self.unit_bytes().is_some() || self.has_word(&["memory", "mem", "rss", "heap"]))
    }

    fn is_limit(&self) -> bool {
        let is_total = self.has_word(&["total"]) && self.has_word(&["mem", "memory", "fb"]);
        let is_steady = || self.values.iter().all(|value| value.1 == self.values[0].1);
        (self.has_word(&["limit", "limits"]) || is_total && is_steady())
            && ["", "memory"].contains(&self.label("resource"))
    }

    /// True if this limit has no label that says it is another container's or GPU's.
    fn is_about(&self, other: &Series) -> bool {
        // A pod's limits may come from another instance than its usage.
        let labels = if self.label("pod").is_empty() { &TELLING[..] } else { &TELLING[3..6] };
        // cAdvisor tells the cgroups that are no containers apart by their `id` alone.
        let ids = [self, other].map(|own| own.label("id"));
        labels.iter().all(|label| self.label(label) == other.label(label))
            && (ids[0] == ids[1] || ids.contains(&"") || !self.label("pod").is_empty())
    }

    fn labels_shared_with(&self, other: &Series) -> usize {
        self.labels.iter().filter(|(name, value)| other.labels.get(*name) == Some(value)).count()
    }
}

impl Answer {
    /// Reads the value that comes next, and keeps the series at any depth in it.
    fn visit(&mut self, json: &mut Json<impl Read>) -> Result<()> {
        if json.shape()? == JsonType::Scalar {
            return json.skip();
        }
        let (mut key, mut text, mut own) = (Vec::new(), Vec::new(), Series::default());
        let string = |bytes: &[u8]| clipped(&String::from_utf8_lossy(bytes));
        json.enter()?;
        while json.next_member(&mut key)? {
            match (&*key.to_ascii_lowercase(), json.shape()?) {
                (b"error", JsonType::Scalar) => {
                    json.scalar(&mut text)?;
                    self.error = Some(string(&text));
                }
                (b"metric", JsonType::Object) => {
                    json.enter()?;
                    while json.next_member(&mut key)? {
                        if json.scalar(&mut text)? && own.labels.len() < MOST_LABELS {
                            own.labels.insert(string(&key).to_lowercase(), string(&text));
                        }
                    }
                }
                (b"value", JsonType::Array) => own.values.extend(self.sample(json)?),
                (b"values", JsonType::Array) => {
                    json.enter()?;
                    while json.next_member(&mut key)? {
                        own.values.extend(self.sample(json)?);
                    }
                }
                _ => self.visit(json)?,
            }
        }
        if !own.values.is_empty() {
            self.series.push(own);
        }
        if self.series.len() > limits::SERIES { Err(members::too_many()) } else { Ok(()) }
    }

    /// `[1711843200, "1048576"]`. `None` for `NaN`, which Prometheus gives for a missing value, and for
    /// the -1 that Java gives for a maximum that is not set.
    fn sample(&mut self, json: &mut Json<impl Read>) -> Result<Option<(f64, f64)>> {
        self.allowance.take()?;
        let (mut text, mut numbers) = (Vec::new(), Vec::new());
        if json.shape()? == JsonType::Array {
            json.enter()?;
            while numbers.len() <= 2 && json.next_member(&mut text)? {
                json.scalar(&mut text)?;
                numbers.push(String::from_utf8_lossy(&text).parse::<f64>().ok());
            }
        }
        match numbers[..] {
            [Some(_), Some(value)] if !value.is_finite() || value == -1.0 => Ok(None),
            [Some(time), Some(value)] if (0.0..1e11).contains(&time) && value >= 0.0 => {
                Ok(Some((time, value)))
            }
            _ => Err(json.corrupt("a time and a size of zero or more should be here")),
        }
    }
}
