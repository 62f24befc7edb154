//! The line of names above a monitor's rows: whose it is, and how to cut the rows below it.

use crate::input::series::table::Dialect;
use crate::input::text::dates;
use crate::input::text::number::{self, Decimal, NoNumber, SizeUnit};

/// A heading is a monitor's if it has its column of sizes, and one of these other names.
const MONITORS: [(Dialect, &[&str]); 7] = [
    (Dialect::monitor("pidstat", "RSS"), &["minflt/s"]),
    (Dialect::monitor("top", "RES"), &["PID", "VIRT"]),
    (Dialect::monitor("ps", "RSS"), &["PID", "VSZ", "%MEM", "COMMAND", "CMD", "ELAPSED"]),
    (Dialect::monitor("ps", "RSZ"), &["PID", "VSZ"]),
    (Dialect::monitor("kubectl-top", "MEMORY(bytes)"), &["CPU(cores)"]),
    (Dialect::monitor("nvidia-smi-dmon", "fb"), &["gpu"]),
    // Docker writes MiB for powers of 1024, so its MB, and Podman's, are powers of 1000.
    (Dialect { base: 1000, ..Dialect::monitor("docker-stats", "MEM USAGE / LIMIT") }, &[]),
];
/// For rows that `grep` has parted from their heading.
const DEFAULT_HEADINGS: [&str; 4] = [
    "PID USER PR NI VIRT RES SHR S %CPU %MEM TIME+ COMMAND",
    "USER PID %CPU %MEM VSZ RSS TTY STAT START TIME COMMAND",
    "CONTAINER ID  NAME  CPU %  MEM USAGE / LIMIT  MEM %  NET I/O  BLOCK I/O  PIDS",
    "NAME CPU(cores) MEMORY(bytes)",
];

#[derive(Clone)]
pub struct Heading {
    pub dialect: Dialect,
    /// Without those of a date and a time at the start.
    pub names: Vec<String>,
    /// The place of the sizes among `names`.
    pub main: usize,
    /// Its rows begin with a time, as pidstat's do.
    pub is_timed: bool,
}

/// What a line below a heading turned out to be.
pub enum Cut {
    Row(Vec<String>),
    /// It begins as a row does, and stops short.
    Short,
    /// Its cells are out of place, as when a user's name has a space in it.
    Long,
    Other,
}

impl Heading {
    /// `line` is without any time that it began with.
    pub fn parse(line: &str, had_time: bool) -> Option<Heading> {
        let line = line.trim_start_matches(['#', ' ']);
        let is_dockers = line.to_uppercase().contains("MEM USAGE / LIMIT");
        let mut names: Vec<&str> =
            if is_dockers { phrases(line) } else { line.split_whitespace().collect() };
        // With these, it is some script's table, and its names say what its units are.
        let has_unit =
            |name: &&str| SizeUnit::parse(name.trim_matches(['(', ')', '[', ']'])).is_some();
        if line.contains([',', ';', '|'])
            || line.contains('\t') && !is_dockers
            || names.iter().any(|name| has_unit(name) || number::is_numeric(name))
        {
            return None;
        }
        let is_time = |name: &&&str| {
            ["date", "time", "timestamp"].iter().any(|own| name.eq_ignore_ascii_case(own))
        };
        let timed = names.iter().take_while(is_time).count();
        names.drain(..timed);
        let place = |wanted: &str| names.iter().position(|name| name.eq_ignore_ascii_case(wanted));
        MONITORS.iter().find_map(|&(dialect, others)| {
            let main = place(dialect.main?)?;
            let is_its = others.is_empty() || others.iter().any(|name| place(name).is_some());
            let names = names.iter().map(|&name| name.to_owned()).collect();
            is_its.then_some(Heading { dialect, names, main, is_timed: had_time || timed > 0 })
        })
    }

    /// The heading of `ps -o rss`.
    pub fn of_lone_rss() -> Heading {
        Heading { dialect: MONITORS[2].0, names: vec!["RSS".to_owned()], main: 0, is_timed: false }
    }

    /// The usual heading of a monitor, if `line` is plainly one of its rows.
    pub fn implied_by(line: &str) -> Option<Heading> {
        DEFAULT_HEADINGS.iter().filter_map(|names| Heading::parse(names, false)).find(|heading| {
            let Cut::Row(cells) = heading.cut(line) else { return false };
            heading.names.iter().zip(&cells).all(|(name, cell)| match name.as_str() {
                "%CPU" | "%MEM" | "VIRT" | "VSZ" => number::is_numeric(cell),
                "S" | "STAT" => cell.starts_with(char::is_alphabetic),
                "TIME" | "TIME+" => cell.contains(':'),
                "CPU %" | "MEM %" => cell.ends_with('%'),
                "CPU(cores)" => {
                    cell.strip_suffix('m').is_some_and(|own| own.parse::<u32>().is_ok())
                }
                "MEMORY(bytes)" => cell.ends_with('i'),
                _ => true,
            })
        })
    }

    /// True for the row of a zombie or of a kernel's thread, which have nothing resident.
    pub fn is_of_no_process(&self, cells: &[String]) -> bool {
        let size = number::parse(&cells[self.main], Some(Decimal::Point));
        ["ps", "top", "pidstat"].contains(&self.dialect.name)
            && size.is_ok_and(|(amount, _)| amount.to_f64() == 0.0)
    }

    pub fn place(&self, wanted: &[&str]) -> Option<usize> {
        self.names.iter().rposition(|name| wanted.iter().any(|own| name.eq_ignore_ascii_case(own)))
    }

    /// `line` is without any time that it began with.
    pub fn cut(&self, line: &str) -> Cut {
        let is_dockers = self.dialect.name == "docker-stats";
        let mut cells: Vec<String> = match is_dockers {
            true => phrases(line).into_iter().map(str::to_owned).collect(),
            false => line.split_whitespace().map(str::to_owned).collect(),
        };
        let join = |cells: &mut Vec<String>, at: usize, more: usize| {
            let joined = cells[at..=at + more].join(" ");
            cells.splice(at..=at + more, [joined]);
        };
        // A process's start is five words in `ps -o lstart`, and its command any number.
        let command = self.place(&["COMMAND", "COMM", "CMD", "ARGS"]);
        if let Some(at) =
            self.place(&["STARTED"]).filter(|&at| command.is_none_or(|command| at < command))
            && cells.get(at..at + 5).is_some_and(|words| dates::whole(&words.join(" ")).is_some())
        {
            join(&mut cells, at, 4);
        }
        if let Some((at, more)) = command.zip(cells.len().checked_sub(self.names.len())) {
            join(&mut cells, at, more);
        }
        let is_size = |cell: &String| {
            let used =
                if is_dockers { cell.split('/').next().unwrap_or(cell).trim() } else { cell };
            number::is_numeric(used)
                || number::parse(used, Some(Decimal::Point)) == Err(NoNumber::Missing)
        };
        let id = self.place(&["PID", "TGID"]).or(self.place(&["gpu"]));
        let has_id = id.map(|at| cells.get(at).is_some_and(|cell| cell.parse::<u32>().is_ok()));
        match (has_id, cells.get(self.main).is_some_and(is_size)) {
            (Some(true) | None, true) if cells.len() == self.names.len() => Cut::Row(cells),
            (Some(true), _) | (None, true) if cells.len() < self.names.len() => Cut::Short,
            _ if cells.len() >= self.names.len() && is_figures(line) => Cut::Long,
            _ => Cut::Other,
        }
    }
}

/// True for a row of figures, and not for a summary of `top` or a thread of `pidstat -t`.
fn is_figures(line: &str) -> bool {
    let figures = line.split_whitespace().filter(|word| number::is_numeric(word)).count();
    figures >= 5 && !line.contains(", ") && !line.contains("|__")
}

/// The parts of a line that tabs or runs of spaces set apart.
fn phrases(line: &str) -> Vec<&str> {
    line.split('\t')
        .flat_map(|part| part.split("  "))
        .map(str::trim)
        .filter(|part| !part.is_empty())
        .collect()
}
