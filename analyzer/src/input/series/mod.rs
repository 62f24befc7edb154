//! Series of sizes: one value for each step, shard or instant, and no events.

mod clock;
pub mod columns;
pub mod dated;
mod grouping;
pub mod json;
mod machine;
pub mod members;
pub mod mprof;
mod order;
pub mod table;
mod totals;

use poolscope_schema::Body;
use poolscope_schema::note::Point;

use super::Options;
use super::fault::{Fault, Result, quoted};
use super::sink::Sink;
use super::text::{UNDECODED, plain};
use crate::limits;
use crate::units;

/// Keeps each note far below the size limit, even with the longest labels.
const NOTE_POINTS: usize = 1024;

pub fn write_points(name: &str, points: Vec<Point>, sink: &mut Sink) -> Result<()> {
    let mut parts = points.chunks(NOTE_POINTS).map(<[Point]>::to_vec);
    parts.try_for_each(|points| sink.note(Body::Series { name: name.to_owned(), points }))
}

/// Counts the points of an input against their limit.
#[derive(Default)]
pub struct Allowance {
    points: usize,
}

impl Allowance {
    pub fn take(&mut self) -> Result<()> {
        self.points += 1;
        if self.points > limits::SERIES_POINTS {
            let limit = units::count(limits::SERIES_POINTS as u64);
            return Err(Fault::over_limit("the number of values", limit));
        }
        Ok(())
    }
}

/// The unit that `--unit` gives, in bytes.
pub fn chosen_unit(options: &Options) -> Result<Option<u64>> {
    let parse = |unit: &String| {
        let bytes = units::parse_size(&format!("1{unit}")).ok();
        bytes.filter(|_| unit.starts_with(char::is_alphabetic)).ok_or_else(|| Fault::Content {
            cause: format!("{} is not a unit of size", quoted(unit)),
            help: "give --unit as B, KiB, MiB or GiB, or as kB, MB or GB for powers of 1000".into(),
        })
    };
    options.unit.as_ref().map(parse).transpose()
}

/// The columns and values that `--rows` asks for.
pub fn chosen_rows(options: &Options) -> Result<Vec<(&str, &str)>> {
    let pairs = options.rows.iter().map(|condition| {
        let pair = condition.split_once('=').map(|(column, value)| (column.trim(), value.trim()));
        pair.ok_or_else(|| Fault::Content {
            cause: format!("--rows {} does not name a column and a value", quoted(condition)),
            help: "write it as in --rows split=train".to_owned(),
        })
    });
    pairs.collect()
}

pub fn same_text(first: &str, second: &str) -> bool {
    first.eq_ignore_ascii_case(second)
        || plain(first).to_lowercase() == plain(second).to_lowercase()
}

/// The distinct values of a column, as far as they are few.
#[derive(Default)]
struct Values {
    seen: Vec<String>,
}

impl Values {
    const SHOWN: usize = 6;

    fn add(&mut self, value: &str) {
        if self.seen.len() <= Self::SHOWN && !self.seen.iter().any(|seen| same_text(seen, value)) {
            self.seen.push(value.to_owned());
        }
    }

    fn listed(&self) -> String {
        let shown: Vec<String> = self.seen.iter().take(Self::SHOWN).map(|v| quoted(v)).collect();
        shown.join(", ") + if self.seen.len() > Self::SHOWN { ", …" } else { "" }
    }

    /// Shards of training and of evaluation in one file are two runs, not one series.
    fn remark_on_splits(&self) -> Option<String> {
        let listed = (2..=Self::SHOWN).contains(&self.seen.len()).then(|| self.listed())?;
        Some(format!("the rows belong to the splits {listed}; --rows split=NAME picks one"))
    }

    fn none_matches(&self, column: &str) -> Fault {
        let mut help = format!("column {} has {}", quoted(column), self.listed());
        if help.contains(UNDECODED) {
            help +=
                ". The file is not in UTF-8, so its accents cannot be matched: save it as UTF-8";
        }
        Fault::Content { cause: "no row matches --rows".to_owned(), help }
    }
}
