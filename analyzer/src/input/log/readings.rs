//! The sizes in a log's lines, gathered into a table with a series for each name and owner.

use std::rc::Rc;

use foldhash::HashMap;
use poolscope_schema::note::Process;

use super::line::{Line, Size, Subject};
use super::{bytes_of, wording};
use crate::input::fault::{Fault, Result, quoted};
use crate::input::options::Options;
use crate::input::series::table::{Dialect, import_table};
use crate::input::series::{Allowance, members};
use crate::input::sink::Sink;
use crate::input::text::dates::Extent;
use crate::input::text::{Row, Table, dates, words};
use crate::{limits, units};

const DIALECT: Dialect = Dialect { name: "log-lines", main: None, base: 1024, is_monitor: true };
/// A name that has less than this fraction of the most frequent one's lines is left out.
const LEAST_DIVISOR: usize = 20;
const MOST_LISTED: usize = 6;
/// A longer line is a message, and not a heading such as `=== Mon Mar 2 10:00:00 2026 ===`.
const MOST_DATE_LINE_BYTES: usize = 80;
/// No program's memory is this few bytes.
const LEAST_BARE_BYTES: f64 = 1e6;

struct Reading {
    line: u64,
    time: Box<str>,
    step: Box<str>,
    owner: Box<str>,
    size: Box<str>,
    limit: Box<str>,
    wording: Rc<str>,
}

/// The sizes that have one name.
struct Named {
    subject: Subject,
    readings: Vec<Reading>,
}

#[derive(Default)]
pub(super) struct Readings {
    by_name: HashMap<String, Named>,
    /// The latest time that stood on a line of its own, as `date` in a loop writes it.
    date: String,
    has_series: bool,
    allowance: Allowance,
}

impl Readings {
    /// True unless some name has come twice. One size alone is no series.
    pub fn is_empty(&self) -> bool {
        !self.has_series
    }

    /// True if some name that is plainly of memory in use has come twice.
    pub fn has_memory(&self) -> bool {
        self.by_name.values().any(|own| own.subject == Subject::Memory && own.readings.len() > 1)
    }

    pub fn read(&mut self, number: u64, text: &str) -> Result<()> {
        let Some(Line { sizes, step, clock }) = Line::parse(text) else {
            let text = text.trim();
            let is_date = |stamp: &&str| {
                dates::whole(stamp).is_some_and(|own| own.extent > Extent::TimeOfDay)
            };
            let is_short = text.len() < MOST_DATE_LINE_BYTES && text.contains(':');
            let whole = || dates::whole(text).map(|_| text);
            let within = || dates::find(text).map(|place| &text[place]).filter(is_date);
            if let Some(date) = is_short.then(|| whole().or_else(within)).flatten() {
                date.clone_into(&mut self.date);
            }
            return Ok(());
        };
        let stamp = dates::find(text).map(|place| &text[place]);
        let time = stamp.unwrap_or(if clock.is_empty() { &self.date } else { &clock }).to_owned();
        let wording: Rc<str> = wording::of(&text.replacen(stamp.unwrap_or_default(), "", 1)).into();
        let is_alone = sizes.len() == 1;
        for Size { name, subject, text: size, limit, owner } in sizes {
            // A row of a table that lacks its header is for the importer of tables to explain.
            let is_row = text.contains([',', ';', '\t']) && limit.is_empty();
            if name.is_empty() && (is_row || !is_alone) {
                continue;
            }
            let [time, step, owner, size, limit] =
                [&time, &step, &owner, &size, &limit].map(|text| text.as_str().into());
            let wording = wording.clone();
            self.add(
                name,
                subject,
                Reading { line: number, time, step, owner, size, limit, wording },
            )?;
        }
        Ok(())
    }

    /// A total from `memory_summary()`.
    pub fn add_of_gpu(&mut self, line: u64, device: u32, name: &str, bytes: u64) -> Result<()> {
        let (owner, size) = (format!("GPU {device}").into(), format!("{bytes} B").into());
        let (time, step, limit) = (self.date.as_str().into(), "".into(), "".into());
        self.has_series = true;
        let reading = Reading { line, time, step, owner, size, limit, wording: "".into() };
        self.add(name.to_owned(), Subject::Memory, reading)
    }

    fn add(&mut self, name: String, subject: Subject, reading: Reading) -> Result<()> {
        if self.by_name.len() >= limits::SERIES && !self.by_name.contains_key(&name) {
            return if subject == Subject::Memory { Err(members::too_many()) } else { Ok(()) };
        }
        self.allowance.take()?;
        let named = self.by_name.entry(name).or_insert(Named { subject, readings: Vec::new() });
        self.has_series |= !named.readings.is_empty();
        named.readings.push(reading);
        Ok(())
    }

    pub fn import(self, options: &Options, sink: &mut Sink) -> Result<()> {
        let mut all: Vec<(String, Named)> = self.by_name.into_iter().collect();
        all.sort_by_cached_key(|(name, own)| {
            let is_series = own.readings.len() > 1;
            (std::cmp::Reverse((is_series, own.subject, own.readings.len())), name.clone())
        });
        // Of all the lines of /proc/meminfo, only this one tells how near the machine is to running out.
        let available = all
            .iter()
            .find(|own| own.0 == "mem available" && all.iter().any(|own| own.0 == "mem free"));
        let Some((first_name, first)) = available.or(all.first()) else {
            return Err(Fault::Unrecognised);
        };
        let (subject, most) = (first.subject, first.readings.len());
        let is_chosen = |(name, own): &(String, Named)| match &options.column {
            Some(wanted) => words(wanted).concat() == name.replace(' ', ""),
            None if subject == Subject::Memory => {
                own.subject == subject
                    && own.readings.len() >= (most / LEAST_DIVISOR).max(most.min(2))
            }
            None if subject == Subject::Free => name == first_name,
            // Sizes that are not said to be memory are taken only where there is no choice.
            None => own.subject == Subject::Unstated && own.readings.len() > 1 && is_lone(&all),
        };
        let marks: Vec<bool> = all.iter().map(is_chosen).collect();
        let (chosen, others): (Vec<_>, Vec<_>) = all.into_iter().zip(marks).partition(|own| own.1);
        let [mut chosen, mut others] =
            [chosen, others].map(|list| Vec::from_iter(list.into_iter().map(|own| own.0)));
        others.retain(|(_, own)| own.readings.len() > 1);
        if chosen.is_empty() {
            let cause = match &options.column {
                Some(wanted) => format!("no line has a size named {}", quoted(wanted)),
                None => "no line says that its size is memory in use".to_owned(),
            };
            let help = format!("choose one with --column; its lines have {}", listed(&others));
            return Err(Fault::Content { cause, help });
        }
        let is_small =
            |own: &Reading| own.size.parse().is_ok_and(|bare: f64| bare < LEAST_BARE_BYTES);
        if options.unit.is_none() && chosen.iter().flat_map(|own| &own.1.readings).all(is_small) {
            let first = &chosen[0].1.readings[0];
            return Err(Fault::Line {
                line: first.line,
                cause: format!(
                    "the size {} has no unit, and is too small to be bytes",
                    quoted(&first.size)
                ),
                help: "give the unit, as in --unit MiB".to_owned(),
            });
        }
        let count = chosen.iter().map(|own| own.1.readings.len() as u64).sum();
        let mut remark = format!(
            "took {} named {} from its lines",
            units::counted(count, "size"),
            listed(&chosen)
        );
        if !others.is_empty() && options.column.is_none() {
            remark += &format!("; --column takes another: {}", listed(&others));
        }
        if options.series_by.is_empty() {
            chosen.iter_mut().for_each(|own| own.1.tell_owners_by_wording());
        }
        write(&chosen, options, sink)?;
        sink.remark(remark)
    }
}

impl Named {
    fn tell_owners_by_wording(&mut self) {
        if self.readings.iter().any(|own| own.owner != self.readings[0].owner) {
            return;
        }
        let wordings = Vec::from_iter(self.readings.iter().map(|own| own.wording.clone()));
        let bytes = |size: &str| bytes_of(size).or(size.parse().ok()).unwrap_or(0) as f64;
        let lines =
            wordings.iter().zip(&self.readings).map(|(text, own)| (&**text, bytes(&own.size)));
        if let Some(names) = wording::names(&Vec::from_iter(lines)) {
            self.readings
                .iter_mut()
                .for_each(|own| own.owner = names[&*own.wording].as_str().into());
        }
    }
}

/// True if only one name has come twice, leaving out those of files and the like.
fn is_lone(all: &[(String, Named)]) -> bool {
    all.iter().filter(|own| own.1.subject != Subject::Other && own.1.readings.len() > 1).count()
        == 1
}

fn title(name: &str) -> &str {
    if name.is_empty() { "size" } else { name }
}

fn listed(all: &[(String, Named)]) -> String {
    let names: Vec<String> =
        all.iter().take(MOST_LISTED).map(|own| quoted(title(&own.0))).collect();
    names.join(", ") + if all.len() > MOST_LISTED { ", …" } else { "" }
}

fn write(chosen: &[(String, Named)], options: &Options, sink: &mut Sink) -> Result<()> {
    let named =
        chosen.iter().flat_map(|(name, own)| own.readings.iter().map(move |one| (name, one)));
    let mut all: Vec<(&String, &Reading)> = named.collect();
    all.sort_by_key(|own| own.1.line);
    let first = all[0].1;
    let has_times = all.iter().all(|own| !own.1.time.is_empty())
        && all.iter().any(|own| own.1.time != first.time);
    let column = if let [(name, _)] = chosen { title(name) } else { "memory" };
    // A `total` counts as the limit only if it never changes.
    let names = [column, "series", "step", "total", if has_times { "timestamp" } else { "" }];
    let header = Row { line: first.line, cells: names.map(str::to_owned).into() };
    let rows = all.iter().map(|&(name, own)| {
        let series = format!(
            "{} {}",
            own.owner,
            if chosen.len() > 1 || own.owner.is_empty() { title(name) } else { "" }
        );
        let cells = [
            &*own.size,
            series.trim(),
            &own.step,
            &own.limit,
            if has_times { &own.time } else { "" },
        ];
        Ok(Row { line: own.line, cells: cells.map(str::to_owned).into() })
    });
    let table = Table::of_rows(header, None, rows, options.decimal)?;
    let options = Options { column: Some(column.to_owned()), ..options.clone() };
    import_table(table, DIALECT, Process::default(), &options, sink)
}
