//! Decides which series a table's rows make up, and writes those to the trace.

use poolscope_schema::note::{Point, Process};

use super::gathered::{Figures, Gathered, Skipped};
use crate::input::Options;
use crate::input::fault::Result;
use crate::input::series::clock::{Clock, Times};
use crate::input::series::grouping::{self, Group};
use crate::input::series::members::{self, Member};
use crate::input::series::order::{self, Changes};
use crate::input::series::{totals, write_points};
use crate::input::sink::{Sink, clipped};
use crate::input::text::Table;
use crate::units;

impl Gathered {
    pub fn write(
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
                is_free: own.column.is_free(table),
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
