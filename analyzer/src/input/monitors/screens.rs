//! Monitors that print a heading and a row for each process, container or GPU, again and again.
//!
//! A row's time stands at its start, or on a line of its own above it, as a loop with `date` writes it.

use super::Monitor;
use super::heading::{Cut, Heading};
use crate::input::series::columns::are_pages;
use crate::input::series::table::Dialect;
use crate::input::text::dates;
use crate::input::text::number::{Amount, SizeUnit};
use crate::units;

/// The columns that `ps`, `top` and `pidstat` give in KiB.
const IN_KIB: [&str; 7] = ["RSS", "RSZ", "RES", "VSZ", "VIRT", "SHR", "SWAP"];

#[derive(Clone)]
pub struct Screens {
    /// The first heading, whose names are the table's.
    first: Heading,
    /// `None` below a heading without sizes, as `pidstat -u -r` prints in turn with the other.
    current: Option<Heading>,
    is_in_bytes: bool,
    time: String,
    /// The machine's memory, from `top`.
    limit: String,
    /// The rows that have too few or too many cells.
    unfit_rows: u64,
    has_rounded_sizes: bool,
}

impl Screens {
    pub fn find(head: &[String]) -> Option<Screens> {
        let lines = || head.iter().map(|line| split_time(line));
        let named = lines().find_map(|(time, rest)| Heading::parse(rest, time.is_some()));
        let lone = || {
            (lines().filter(|line| line.1.eq_ignore_ascii_case("RSS")).count() > 1)
                .then(Heading::of_lone_rss)
        };
        let implied = || lines().take(10).find_map(|line| Heading::implied_by(line.1));
        let first = named.or_else(lone).or_else(implied)?;
        let mut screens = Screens {
            current: Some(first.clone()),
            first,
            is_in_bytes: false,
            time: String::new(),
            limit: String::new(),
            unfit_rows: 0,
            has_rounded_sizes: false,
        };
        let mut trial = screens.clone();
        let rows: Vec<Vec<String>> = head.iter().filter_map(|line| trial.read(line)).collect();
        let sizes = rows.iter().map(|row| {
            row[screens.first.main + 1].parse().map_or(Amount::Real(0.0), Amount::Whole)
        });
        screens.is_in_bytes = are_pages(sizes);
        (!rows.is_empty()).then_some(screens)
    }

    fn row(
        &mut self,
        time: Option<&str>,
        heading: &Heading,
        mut cells: Vec<String>,
    ) -> Vec<String> {
        let size = cells[heading.main].to_ascii_lowercase();
        self.has_rounded_sizes |= size.ends_with(['g', 't']);
        let mut row = vec![time.unwrap_or(&self.time).to_owned()];
        if heading.names == self.first.names {
            row.append(&mut cells);
        } else {
            let cell = |name: &String| heading.place(&[name]).map(|at| cells[at].clone());
            row.extend(self.first.names.iter().map(|name| cell(name).unwrap_or_default()));
        }
        // Without a clock, the processes' age is one.
        if let Some(age) = self.first.place(&["ELAPSED"]).filter(|_| row[0].is_empty()) {
            row[0] = dates::span_seconds(&row[age + 1])
                .map_or(row[age + 1].clone(), |seconds| seconds.to_string());
        }
        row.push(self.limit.clone());
        row
    }

    /// `MiB Mem :  16000.0 total,` or, from an older `top`, `Mem:  16384000k total,`.
    fn read_limit(&mut self, line: &str) {
        let line = line.to_lowercase().replace('+', " ");
        let Some((name, figures)) = line.split_once(':') else { return };
        if let Some(unit) = name.trim().strip_suffix("mem").map(str::trim)
            && let [total, word, ..] = figures.split_whitespace().collect::<Vec<_>>()[..]
            && word.starts_with("total")
            && (unit.is_empty() || SizeUnit::parse(unit).is_some())
        {
            self.limit = format!("{total}{unit}");
        }
    }
}

impl Monitor for Screens {
    fn dialect(&self) -> Dialect {
        self.first.dialect
    }

    fn columns(&self) -> Vec<(String, &'static str)> {
        let unit = |name: &str| match name.to_uppercase().as_str() {
            name if IN_KIB.contains(&name) && !self.is_in_bytes => "KiB",
            "FB" | "BAR1" => "MiB",
            _ => "",
        };
        let own = self.first.names.iter().map(|name| (name.clone(), unit(name)));
        [("timestamp".to_owned(), "")]
            .into_iter()
            .chain(own)
            .chain([("limit".to_owned(), "B")])
            .collect()
    }

    fn read(&mut self, line: &str) -> Option<Vec<String>> {
        let (time, rest) = split_time(line);
        let heading = self.current.take();
        let cut = heading.as_ref().map_or(Cut::Other, |heading| heading.cut(rest));
        let mut row = None;
        match (cut, &heading) {
            // A process that has ended is listed until its parent notices. Its memory did not fall.
            (Cut::Row(cells), Some(heading)) if heading.is_of_no_process(&cells) => {}
            (Cut::Row(cells), Some(heading)) => row = Some(self.row(time, heading, cells)),
            // `date +%s` alone on a line can look like the start of a row.
            _ if rest.is_empty() => {
                time.into_iter().for_each(|time| time.clone_into(&mut self.time))
            }
            (Cut::Short, _) => self.unfit_rows += 1,
            // The lines of pidstat that have no time are its averages.
            (Cut::Long, _) if time.is_some() || !self.first.is_timed => self.unfit_rows += 1,
            _ => {
                let next = Heading::parse(rest, time.is_some());
                if next.is_some()
                    || rest.split_whitespace().any(|word| word.eq_ignore_ascii_case("PID"))
                        && rest.contains(['%', '/'])
                        && !rest.contains(char::is_numeric)
                {
                    // `echo "$(date) $(ps)"` puts the time before the heading alone.
                    time.inspect(|time| (*time).clone_into(&mut self.time));
                    self.current = next.filter(|next| next.dialect.name == self.first.dialect.name);
                    return None;
                }
                // The other lines below a heading with times are averages, and threads.
                if let Some(place) = dates::find(line)
                    .filter(|_| !self.first.is_timed || self.first.dialect.name != "pidstat")
                {
                    line[place].clone_into(&mut self.time);
                }
                self.read_limit(rest);
            }
        }
        self.current = heading;
        // pidstat names its averages in the user's language, where its other rows have a time.
        row.filter(|_| {
            time.is_some() || self.first.dialect.name != "pidstat" || !self.first.is_timed
        })
    }

    fn remarks(&self) -> Vec<String> {
        let rows = units::counted(self.unfit_rows, "row");
        let unfit = format!("left out {rows} with too few or too many cells");
        let rounded = "sizes of a GiB or more are rounded in this log, which can hide slow growth; \
                       `top -b -e m` and pidstat without --human give more digits";
        [(self.unfit_rows > 0).then_some(unfit), self.has_rounded_sizes.then(|| rounded.to_owned())]
            .into_iter()
            .flatten()
            .collect()
    }
}

/// The time with which `line` begins, if any, and the rest of it.
fn split_time(line: &str) -> (Option<&str>, &str) {
    let line = line.trim();
    let text = line.strip_prefix('[').unwrap_or(line);
    let first = text.split([' ', '\t', ']']).next().unwrap_or(text);
    let is_epoch = first.find('.').unwrap_or(first.len()) == 10
        && first.parse().is_ok_and(|seconds: f64| (1e9..4e9).contains(&seconds));
    let rest = match dates::leading(text) {
        _ if is_epoch => &text[first.len()..],
        Some((stamp, rest)) if stamp.has_time && !rest.starts_with(char::is_alphanumeric) => rest,
        _ => return (None, line),
    };
    (
        Some(&text[..text.len() - rest.len()]),
        rest.trim_start_matches([']', ':', ',', '|', ' ', '\t']),
    )
}
