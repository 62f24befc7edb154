//! A series in JSON: a map from ids to sizes, or a list of sizes, under a key at any depth.

use std::io::Read;

use poolscope_schema::note::{Point, Process};

use super::{Allowance, Values, chosen_rows, chosen_unit, same_text};
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::json::{Json, JsonType};
use crate::input::sink::{Sink, clipped};
use crate::input::text::number::{self, Decimal, NoNumber, SizeUnit};
use crate::input::text::words;
use crate::units;

pub const SHARD_PEAKS: &str = "shard_rss_peaks_bytes";

pub struct Search<'a> {
    options: &'a Options,
    /// The words of the key.
    key: Vec<String>,
    unit_bytes: u64,
    is_found: bool,
    points: Vec<Point>,
    valueless: u64,
}

impl<'a> Search<'a> {
    pub fn new(options: &'a Options) -> Result<Search<'a>> {
        let key = words(options.column.as_deref().unwrap_or(SHARD_PEAKS));
        let named = key.iter().rev().find_map(|word| SizeUnit::parse(word));
        let unit_bytes = chosen_unit(options)?.or(named.map(|unit| unit.bytes(1024))).unwrap_or(1);
        Ok(Search { options, key, unit_bytes, is_found: false, points: Vec::new(), valueless: 0 })
    }

    /// Reads the value of `key`, and keeps the first series that is in it.
    pub fn visit(&mut self, key: &[u8], json: &mut Json<impl Read>) -> Result<()> {
        let shape = json.shape()?;
        if !self.points.is_empty() || shape == JsonType::Scalar {
            return json.skip();
        }
        let is_wanted =
            !key.is_empty() && words(&String::from_utf8_lossy(key)).concat() == self.key.concat();
        self.is_found |= is_wanted;
        let (mut inner, mut allowance) = (Vec::new(), Allowance::default());
        json.enter()?;
        while json.next_member(&mut inner)? {
            if is_wanted {
                allowance.take()?;
                self.add(&String::from_utf8_lossy(&inner), json)?;
            } else {
                self.visit(&inner, json)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, label: &str, json: &mut Json<impl Read>) -> Result<()> {
        let mut value = Vec::new();
        let is_scalar = json.scalar(&mut value)?;
        let value = String::from_utf8_lossy(&value);
        let bytes = match number::parse(value.trim(), Some(Decimal::Point)) {
            Ok((amount, "")) => amount.times(self.unit_bytes),
            Err(NoNumber::Missing) if is_scalar => {
                self.valueless += 1;
                return Ok(());
            }
            _ => None,
        };
        let bytes = bytes.ok_or_else(|| {
            let what = if is_scalar { quoted(&value) } else { "a map or a list".to_owned() };
            let number = self.points.len() as u64 + self.valueless + 1;
            let which = if label.is_empty() { format!("value {number}") } else { quoted(label) };
            Fault::Content {
                cause: format!("{which} of `{}` is {what}, not a size", self.key.join("_")),
                help: "mend or remove that value".to_owned(),
            }
        })?;
        self.points.push(Point { label: clipped(label.trim()), bytes, ..Default::default() });
        Ok(())
    }

    pub fn write(mut self, sink: &mut Sink) -> Result<()> {
        let name = self.key.join("_");
        if self.points.is_empty() {
            let (cause, help) = match self.is_found {
                true => (format!("its `{name}` has no values"), "check that its writer finished"),
                false => (
                    format!("this JSON has neither a profiler's `traceEvents` nor `{name}`"),
                    "if it has a map or a list of sizes, name that with --column",
                ),
            };
            return Err(Fault::Content { cause, help: help.to_owned() });
        }
        // A map's order need not survive the tools that it passes through, but shards are numbered.
        let are_shards = self.points.iter().all(|point| shard(&point.label).is_some());
        let mut splits = Values::default();
        if are_shards {
            self.points.sort_by(|a, b| shard(&a.label).cmp(&shard(&b.label)));
            self.points.iter().filter_map(|p| shard(&p.label)).for_each(|(s, _)| splits.add(s));
        }
        let conditions = chosen_rows(self.options)?;
        for &(column, value) in &conditions {
            if !are_shards || !same_text(column, "split") {
                return Err(Fault::Content {
                    cause: format!("this JSON has no column {}", quoted(column)),
                    help: "--rows split=NAME works where ids are like train-00012-of-00406".into(),
                });
            }
            self.points.retain(|p| shard(&p.label).is_some_and(|(s, _)| same_text(s, value)));
            if self.points.is_empty() {
                return Err(splits.none_matches(column));
            }
        }
        sink.process("size-json", Process::default())?;
        if let Some(remark) = splits.remark_on_splits().filter(|_| conditions.is_empty()) {
            sink.remark(remark)?;
        }
        let unit = self.key.iter().rev().find_map(|word| SizeUnit::parse(word));
        if self.options.unit.is_none() && unit.is_none_or(|unit| !unit.is_binary) {
            let unit = units::size_unit(self.unit_bytes).1;
            sink.remark(format!("`{name}` was read in {unit}; --unit gives another unit"))?;
        }
        if self.valueless > 0 {
            sink.remark(format!("left out {}", units::counted(self.valueless, "empty value")))?;
        }
        super::write_points(&name, self.points, sink)
    }
}

/// The split and the number of an id such as `train-00012-of-00406`.
fn shard(id: &str) -> Option<(&str, u64)> {
    let (split, number) = id.rsplit_once("-of-")?.0.rsplit_once('-')?;
    Some((split, number.parse().ok()?))
}
