//! Tables with a column of sizes: system samples, peaks by shard, or anybody's log.

use poolscope_schema::note::{Point, Process};

use super::clock::{self, Clock, Times};
use super::columns::{self, SizeColumn, Sizes};
use super::grouping::{self, Group, Grouping};
use super::machine::Machine;
use super::members::{self, Member};
use super::order::{self, Changes};
use super::totals::{self, Axis};
use super::{Allowance, Values, chosen_rows, same_text, write_points};
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::sink::{Sink, clipped};
use crate::input::source::Source;
use crate::input::text::number::{self, SizeUnit};
use crate::input::text::{Row, Table};
use crate::units;

/// Columns that say which step a row is, the best first.
const LABELS: [&str; 15] = [
    "shard_id",
    "label",
    "step",
    "global_step",
    "iteration",
    "iter",
    "shard",
    "window",
    "batch",
    "epoch",
    "name",
    "id",
    "shard_index",
    "index",
    "sample",
];
const MARKERS: [&str; 4] = ["marker", "markers", "mark", "event"];

/// What is known of a table because a certain program wrote it.
#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    /// The trace's source.
    pub name: &'static str,
    /// The column of sizes, unless `--column` names another.
    pub main: Option<&'static str>,
    /// What the K of `KB` stands for.
    pub base: u64,
    /// Its rows may be about several GPUs, containers or processes, and its columns' names say so.
    pub is_monitor: bool,
}

impl Dialect {
    pub const fn monitor(name: &'static str, main: &'static str) -> Dialect {
        Dialect { name, main: Some(main), base: 1024, is_monitor: true }
    }

    fn of(table: &Table) -> Dialect {
        let titles = || table.header().cells.iter().map(|title| title.to_lowercase());
        let plain = Dialect { name: "size-table", main: None, base: 1024, is_monitor: false };
        let is_nvidias = |title: String| {
            ["memory.used [", "used_gpu_memory [", "used_memory ["]
                .iter()
                .any(|own| title.starts_with(own))
        };
        match Machine::find(table) {
            Some(machine) => {
                let main = machine.has_used(table).then_some("used_gb");
                Dialect { name: "system-samples", main, base: 1000, ..plain }
            }
            None if titles().any(is_nvidias) => {
                Dialect { name: "nvidia-smi", is_monitor: true, ..plain }
            }
            None if titles().any(|title| title == "memusage") => {
                Dialect { base: 1000, ..Dialect::monitor("docker-stats", "MemUsage") }
            }
            None => plain,
        }
    }

    fn sizes(&self, table: &Table, options: &Options) -> Result<Sizes> {
        let column = options.column.clone().or(self.main.map(str::to_owned));
        let is_time = |&index: &usize| clock::is_named_like_time(&table.columns()[index]);
        let taken: Vec<usize> =
            (0..table.columns().len()).filter(is_time).chain(label_column(table)).collect();
        Sizes::choose(table, &Options { column, ..options.clone() }, self.base, &taken)
    }
}

/// Why `source` is not a table of sizes, if it is not.
pub fn check(source: &Source, options: &Options) -> Result<()> {
    let table = Table::open(source.preview(), options.decimal)?;
    Dialect::of(&table).sizes(&table, options).map(drop)
}

/// A program's log can pass for a table, with its first line for a header. So this also wants rows,
/// and sizes whose unit is not the next cell.
pub fn recognises(source: &Source, options: &Options) -> bool {
    let Ok(table) = Table::open(source.preview(), options.decimal) else { return false };
    let Ok(sizes) = Dialect::of(&table).sizes(&table, options) else { return false };
    let (main, rows) = (sizes.columns[0].index, table.sample());
    let is_value = |cell: &str| {
        !cell.contains(char::is_alphabetic)
            || number::is_numeric(cell.split('/').next().unwrap_or(cell).trim())
    };
    let is_row =
        |row: &&Row| is_value(row.cell(main)) && SizeUnit::parse(row.cell(main + 1)).is_none();
    4 * rows.iter().filter(is_row).count() > rows.len()
}

pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let table = Table::open(source, options.decimal)?;
    let dialect = Dialect::of(&table);
    import_table(table, dialect, Process::default(), options, sink)
}

/// Imports rows that have been cut into cells. `process` is what else is known of their writer.
pub fn import_table(
    mut table: Table,
    dialect: Dialect,
    process: Process,
    options: &Options,
    sink: &mut Sink,
) -> Result<()> {
    let mut gathered = Gathered::new(&table, dialect, options)?;
    gathered.read(&mut table, options)?;
    gathered.write(&table, process, options, sink)
}

fn label_column(table: &Table) -> Option<usize> {
    LABELS.iter().find_map(|name| table.find(name))
}

/// One column of sizes, with a value for each row.
struct Figures {
    column: SizeColumn,
    bytes: Vec<Option<u64>>,
    limit_column: Option<SizeColumn>,
    /// For each row, or 0 where it states none. Only for the columns that are judged.
    limits: Vec<u64>,
    /// Why this column, which is not one that is judged, was given up.
    spoiled: Option<Fault>,
}

/// The lines of the rows that were left out for one reason.
#[derive(Default)]
struct Skipped {
    count: u64,
    first_line: u64,
}

impl Skipped {
    fn add(&mut self, line: u64) {
        self.first_line = if self.count == 0 { line } else { self.first_line.min(line) };
        self.count += 1;
    }

    fn remark(&self, which: &str) -> Option<String> {
        let (rows, line) = (units::counted(self.count, "row"), self.first_line);
        match self.count {
            0 => None,
            1 => Some(format!("left out line {line}, a row {which}")),
            _ => Some(format!("left out {rows} {which}, the first on line {line}")),
        }
    }
}

/// The rows of a table, by column. What they mean is decided when all are known.
struct Gathered {
    dialect: Dialect,
    figures: Vec<Figures>,
    /// How many of the first `figures` are judged.
    peers: usize,
    machine: Option<Machine>,
    clock: Option<Clock>,
    grouping: Grouping,
    label_column: Option<usize>,
    marker_column: Option<usize>,
    lines: Vec<u64>,
    axes: Vec<Axis>,
    /// These two are empty if the table has no such column.
    labels: Vec<String>,
    markers: Vec<String>,
    /// The first cells of the clock that hold no time, by row.
    timeless: Vec<(usize, String)>,
    totals: Skipped,
    splits: Values,
}

impl Gathered {
    fn new(table: &Table, dialect: Dialect, options: &Options) -> Result<Gathered> {
        let Sizes { mut columns, peers } = dialect.sizes(table, options)?;
        let clock = Clock::find(table, options, columns[0].index)?;
        let is_time = |index| clock.as_ref().is_some_and(|clock| clock.columns.contains(&index));
        let marker_column = MARKERS.iter().find_map(|name| table.find(name));
        let machine = Machine::find(table);
        let is_taken = |index: usize| {
            let is_step = LABELS[..10].iter().any(|name| table.columns()[index].is_named(name));
            is_time(index)
                || is_step
                || machine.is_some()
                || Some(index) == marker_column
                || columns.iter().any(|own| own.index == index)
        };
        let taken: Vec<usize> =
            (0..table.columns().len()).filter(|&index| is_taken(index)).collect();
        let grouping = Grouping::new(table, options, &taken, dialect.is_monitor)?;
        let figures = columns.drain(..).map(|column| Figures {
            limit_column: column.limit_column(table).filter(|_| machine.is_none()),
            column,
            bytes: Vec::new(),
            limits: Vec::new(),
            spoiled: None,
        });
        Ok(Gathered {
            dialect,
            figures: figures.collect(),
            peers,
            label_column: label_column(table)
                .filter(|&column| !dialect.is_monitor || !grouping.is_candidate(column)),
            machine,
            clock,
            grouping,
            marker_column,
            lines: Vec::new(),
            axes: Vec::new(),
            labels: Vec::new(),
            markers: Vec::new(),
            timeless: Vec::new(),
            totals: Skipped::default(),
            splits: Values::default(),
        })
    }

    fn read(&mut self, table: &mut Table, options: &Options) -> Result<()> {
        let conditions = chosen_rows(options)?.into_iter();
        let conditions = conditions.map(|(name, value)| Ok((columns::find(table, name)?, value)));
        let conditions = conditions.collect::<Result<Vec<(usize, &str)>>>()?;
        // The values of this column go into a remark or a message.
        let watched = conditions.first().map(|condition| condition.0).or(table.find("split"));
        // Rows may stop short of an empty marker, but one that lacks more was cut.
        let named = |&index: &usize| {
            Some(index) != self.marker_column && !table.columns()[index].name.is_empty()
        };
        let last_needed = (0..table.columns().len()).rfind(named).unwrap_or(0);
        // A row of totals has its name where the others have their step or their time.
        let axis =
            self.label_column.or(self.clock.as_ref().map(|clock| clock.columns[0])).unwrap_or(0);
        let is_number = |cell: &str| cell.starts_with(|c: char| c.is_ascii_digit());
        let are_numbered = |column| {
            2 * table.sample().iter().filter(|row| is_number(row.cell(column))).count()
                > table.sample().len()
        };
        let places = [axis, 0].map(|column| (column, are_numbered(column)));

        let (mut rows_allowance, mut allowance) = (Allowance::default(), Allowance::default());
        while let Some(row) = table.next_row(last_needed)? {
            if totals::is_named(&row, axis, places[0].1)
                || places[1].1 && totals::is_named(&row, 0, true)
            {
                self.totals.add(row.line);
                continue;
            }
            watched.inspect(|&column| self.splits.add(row.cell(column)));
            if conditions.iter().all(|&(column, value)| same_text(row.cell(column), value)) {
                rows_allowance.take()?;
                self.axes.push(match row.cell(axis) {
                    "" => Axis::Empty,
                    cell if places[0].1 && !is_number(cell) => Axis::Word,
                    _ => Axis::Usual,
                });
                self.add(table, &row, &mut allowance)?;
            }
        }
        match conditions.first() {
            Some(&(column, _)) if self.lines.is_empty() && !self.splits.seen.is_empty() => {
                Err(self.splits.none_matches(table.header().cell(column)))
            }
            _ if self.figures[..self.peers]
                .iter()
                .all(|own| own.bytes.iter().all(Option::is_none)) =>
            {
                Err(table.header().fault(
                    format!("column {} has no values", table.title(self.figures[0].column.index)),
                    "check that the table's writer finished, or choose another --column",
                ))
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, table: &Table, row: &Row, allowance: &mut Allowance) -> Result<()> {
        if let Some(clock) = &mut self.clock
            && !clock.add(table, row)
        {
            if self.machine.is_some() {
                return Err(table.bad_cell(row, clock.columns[0], "is not a time"));
            } else if self.timeless.len() < 100 {
                self.timeless.push((self.lines.len(), quoted(row.cell(clock.columns[0]))));
            }
        }
        self.lines.push(row.line);
        self.labels.extend(self.label_column.map(|column| clipped(row.cell(column))));
        self.markers.extend(self.marker_column.map(|column| clipped(row.cell(column))));
        self.grouping.add(row)?;
        for (number, own) in
            self.figures.iter_mut().enumerate().filter(|own| own.1.spoiled.is_none())
        {
            match own.column.read(table, row) {
                Ok(bytes) => own.bytes.push(bytes),
                Err(fault) if number < self.peers => return Err(fault),
                Err(fault) => own.spoiled = Some(fault),
            }
            // An empty cell takes memory too.
            allowance.take()?;
            if number < self.peers {
                let beside = || own.limit_column.as_ref()?.read(table, row).ok()?;
                own.limits.push(own.column.own_limit(table, row).or_else(beside).unwrap_or(0));
            }
        }
        self.machine.as_mut().map_or(Ok(()), |machine| machine.add(table, row, self.marker_column))
    }

    fn write(
        mut self,
        table: &Table,
        process: Process,
        options: &Options,
        sink: &mut Sink,
    ) -> Result<()> {
        let machine = self.machine.take();
        let clock_title = self.clock.as_ref().map(|clock| clock.title().to_owned());
        let mut times = self.clock.take().map(Clock::finish).transpose()?;
        // A monitor's log that has no times still gets the column, and a title may put one date in it.
        times.take_if(|times| {
            self.dialect.main.is_some()
                && self.dialect.is_monitor
                && times.us.iter().all(|us| *us == times.us[0])
        });
        let main = &self.figures[0];
        let main_title = table.title(main.column.index);
        let mut rows: Vec<usize> = (0..self.lines.len()).collect();
        if let Some(judged) = self.figures[..self.peers]
            .iter()
            .find(|own| own.bytes.last().is_some_and(Option::is_some))
            && machine.is_none()
        {
            for row in totals::by_value(&judged.bytes, &self.axes).into_iter().rev() {
                self.totals.add(self.lines[rows.remove(row)]);
            }
        }
        let mut valueless = Skipped::default();
        let has_value =
            |row: usize| self.figures[..self.peers].iter().any(|own| own.bytes[row].is_some());
        rows.iter().filter(|&&row| !has_value(row)).for_each(|&row| valueless.add(self.lines[row]));

        let mut remarks = Vec::new();
        let (mut groups, keys) = self.groups(table, &rows, times.as_ref(), options, &mut remarks);
        if groups.iter().filter(|group| !totals::is_series_of_totals(&group.name)).count() > 1 {
            let sums = groups.extract_if(.., |group| totals::is_series_of_totals(&group.name));
            sums.flat_map(|group| group.rows).for_each(|row| self.totals.add(self.lines[row]));
        }
        let are_several = groups.len() > 1 || self.peers > 1;
        if self.label_column.is_some_and(|column| keys.contains(&column)) {
            self.labels.clear();
        }
        let mut changes = Changes::default();
        for group in groups.iter_mut().filter(|_| machine.is_none()) {
            order::arrange(&mut group.rows, times.as_mut(), |row| self.step(row), &mut changes);
        }
        if self.figures.len() > self.peers && self.peers == 1 {
            remarks
                .push(format!("column {main_title} is the main series; --column chooses another"));
        }
        remarks.extend(main.column.assumption(table));
        remarks.extend(valueless.remark(&format!("with no value in column {main_title}")));
        remarks.extend(self.totals.remark("of totals"));
        remarks.extend(self.splits.remark_on_splits().filter(|_| options.rows.is_empty()));
        remarks.extend(self.remarks_on_order(changes, clock_title.as_deref().unwrap_or_default()));
        let times = times.filter(|_| changes.unusable_at.is_none()).unwrap_or_default();
        remarks.extend(times.remark.clone());

        let known = rows.iter().filter_map(|&row| *times.us.get(row)?);
        let zero_us = known.min().filter(|_| times.are_instants).unwrap_or(0);
        let time_us = |row: usize| u64::try_from((*times.us.get(row)?)? - zero_us).ok();
        let start_unix_us = u64::try_from(zero_us).ok().filter(|_| times.are_unix);
        sink.process(self.dialect.name, Process { start_unix_us, ..process })?;
        remarks.into_iter().try_for_each(|remark| sink.remark(remark))?;

        let points = |own: &Figures, rows: &[usize]| -> Vec<Point> {
            let text = |texts: &[String], row: usize| texts.get(row).cloned().unwrap_or_default();
            let point = |&row: &usize| {
                let (label, marker) = (text(&self.labels, row), text(&self.markers, row));
                Some(Point { label, time_us: time_us(row), bytes: own.bytes[row]?, marker })
            };
            rows.iter().filter_map(point).collect()
        };
        let column_name = |own: &Figures| table.columns()[own.column.index].name.clone();
        let is_named_by_rows = self.dialect.is_monitor && self.dialect.main.is_some();
        let mut all = Vec::new();
        for (group, own) in groups
            .iter()
            .flat_map(|group| self.figures[..self.peers].iter().map(move |own| (group, own)))
        {
            let name = match (groups.len() > 1, self.peers > 1) {
                (false, false) if !is_named_by_rows || group.name.is_empty() => column_name(own),
                (_, false) => group.name.clone(),
                (_, true) => format!("{} {}", group.name, table.header().cell(own.column.index))
                    .trim()
                    .to_owned(),
            };
            let points = points(own, &group.rows);
            // A list of processes has the kernel's threads too, which hold nothing.
            let is_kept = if groups.len() > 16 {
                points.iter().any(|point| point.bytes > 0)
            } else {
                !points.is_empty()
            };
            all.extend(is_kept.then(|| Member {
                name,
                points,
                limit_bytes: own.limit(table, &group.rows),
            }));
        }
        members::write(all, options, sink)?;
        for own in self.figures[self.peers..].iter().filter(|_| !are_several) {
            match &own.spoiled {
                Some(fault) => sink.remark(format!("left out a column: {fault}"))?,
                None => {
                    write_points(&clipped(&column_name(own)), points(own, &groups[0].rows), sink)?
                }
            }
        }
        machine.map_or(Ok(()), |machine| machine.write((0..).map(time_us), sink))
    }

    fn step(&self, row: usize) -> Option<i64> {
        self.labels.get(row)?.parse().ok()
    }

    /// The rows of each GPU, container or process, and the columns that tell them apart.
    fn groups(
        &self,
        table: &Table,
        rows: &[usize],
        times: Option<&Times>,
        options: &Options,
        remarks: &mut Vec<String>,
    ) -> (Vec<Group>, Vec<usize>) {
        let time = |row: usize| times?.us[row];
        let is_counted =
            self.label_column.is_some_and(|column| !self.grouping.is_candidate(column));
        let axis = |row: usize| if times.is_some() { time(row) } else { self.step(row) };
        let (named, keys) =
            self.grouping.finish(rows, (times.is_some() || is_counted).then_some(&axis));
        if named.len() > 1 && !self.dialect.is_monitor && options.series_by.is_empty() {
            let titles: Vec<String> = keys.iter().map(|&column| table.title(column)).collect();
            remarks.push(format!(
                "the rows are split into {} series by {}; --series-by none keeps them as one",
                units::count(named.len() as u64),
                titles.join(" and ")
            ));
        }
        if !options.series_by.is_empty() || self.dialect.name == "system-samples" || self.peers > 1
        {
            return (named, keys);
        }
        let (is_nvidias, mut groups, mut most_turns) =
            (self.dialect.name == "nvidia-smi", Vec::new(), 1);
        // These list every GPU or process in each round, whether or not they were asked to name them.
        let lists_all = is_nvidias && table.find("index").is_none()
            || self.dialect.name == "ps" && table.find("pid").is_none();
        let axis = |row: usize| axis(row).filter(|_| times.is_some() || is_counted && !lists_all);
        let size = |row: usize| self.figures[0].bytes[row].unwrap_or(0);
        for group in named {
            let turns =
                grouping::turns(&group.rows, size, axis, lists_all, self.dialect.is_monitor);
            most_turns = turns.max(most_turns);
            groups.extend((0..turns).map(|turn| Group {
                name: match (turns, group.name.as_str()) {
                    (1, name) => name.to_owned(),
                    (_, "") if is_nvidias => format!("GPU {turn}"),
                    (_, name) => format!("{name} row {} of {turns}", turn + 1).trim().to_owned(),
                },
                rows: group.rows.iter().copied().skip(turn).step_by(turns).collect(),
            }));
        }
        if most_turns > 1 {
            remarks.push(format!(
                "the rows come in rounds of {most_turns} and no column names them, so each place in \
                 a round is a series; --series-by none keeps them as one"
            ));
        }
        (groups, keys)
    }

    fn remarks_on_order(&self, changes: Changes, clock: &str) -> impl Iterator<Item = String> {
        let unusable = changes.unusable_at.map(|row| {
            let why = match self.timeless.iter().find(|timeless| timeless.0 == row) {
                Some((_, cell)) if cell == "``" => "has no time".to_owned(),
                Some((_, cell)) => format!("has {cell}, which is not a time"),
                None => "has no later time than the row before it".to_owned(),
            };
            format!("column {clock} is not used: line {} {why}", self.lines[row])
        });
        let set_back = changes.set_back_at.map(|row| {
            format!("the clock goes back by an hour on line {}, which was taken for the end of summer time", self.lines[row])
        });
        [
            changes.reversed.then(|| {
                "the newest row comes first, so the rows were read from last to first".to_owned()
            }),
            changes.sorted.then(|| format!("the rows were put in the order of column {clock}")),
            set_back,
            unusable,
        ]
        .into_iter()
        .flatten()
    }
}

impl Figures {
    /// The last limit that `rows` state.
    fn limit(&self, table: &Table, rows: &[usize]) -> Option<u64> {
        let stated = || rows.iter().filter(|&&row| self.limits[row] > 0);
        let last = self.limits[*stated().next_back()?];
        let is_vague =
            self.limit_column.as_ref().is_some_and(|column| column.is_vague_limit(table));
        let holds = |&row: &usize| self.limits[row] == last && self.bytes[row] <= Some(last);
        // A cgroup without a limit states the largest number that it can.
        (last < 1 << 60 && (!is_vague || stated().all(holds))).then_some(last)
    }
}
