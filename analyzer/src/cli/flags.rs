//! The flags that fill the library's own structs, so that a command can `flatten` those.

use clap::{ArgMatches, Command, FromArgMatches};
use poolscope_schema::Kind;

use crate::input::{DateOrder, Decimal, Options};
use crate::scan::{FilterArgs, Interval, kind_name};
use crate::units::{self, ParseError};

/// Derives clap's traits for a twin of `$plain` with the same fields, and lends them to `$plain`.
macro_rules! flags {
    ($(#[$outer:meta])* $twin:ident for $plain:ident {
        $($(#[$($inner:tt)*])* $field:ident: $wrapper:ident $(<$item:ty>)?,)+
    }) => {
        #[derive(clap::Args)]
        $(#[$outer])*
        struct $twin {
            $($(#[$($inner)*])* $field: $wrapper $(<$item>)?,)+
        }

        impl FromArgMatches for $plain {
            fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
                let $twin { $($field),+ } = $twin::from_arg_matches(matches)?;
                Ok($plain { $($field),+ })
            }

            fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
                Self::from_arg_matches(matches).map(|parsed| *self = parsed)
            }
        }

        impl clap::Args for $plain {
            fn augment_args(command: Command) -> Command {
                $twin::augment_args(command)
            }

            fn augment_args_for_update(command: Command) -> Command {
                $twin::augment_args_for_update(command)
            }
        }
    };
}

flags! {
    #[group(id = "filters")]
    FilterFlags for FilterArgs {
        /// Only these sequence ids: 100..200, 100.. or ..200 (ranges include both ends)
        #[arg(long, value_name = "RANGE", value_parser = counts, help_heading = "Filters")]
        seq: Option<Interval>,
        /// Only this time since the start: 1.5s..2min
        #[arg(long, value_name = "RANGE", value_parser = times, help_heading = "Filters")]
        time: Option<Interval>,
        /// Only inside this phase: a name, or a path such as train/forward (repeatable)
        #[arg(long, value_name = "NAME", help_heading = "Filters")]
        phase: Vec<String>,
        /// Only inside these steps: 7 or 10..20
        #[arg(long, value_name = "RANGE", value_parser = counts, help_heading = "Filters")]
        step: Option<Interval>,
        /// Only these kinds: allocate, free, failed, free-completed, segment-reserved, segment-released
        #[arg(long, value_parser = kind, value_delimiter = ',', help_heading = "Filters")]
        kind: Vec<Kind>,
        /// Only these sizes: 1MiB.. or 512..4K
        #[arg(long, value_name = "RANGE", value_parser = sizes, help_heading = "Filters")]
        size: Option<Interval>,
        /// Only these threads
        #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = "Filters")]
        thread: Vec<u32>,
        /// Only these streams
        #[arg(long, value_name = "ID", value_parser = units::parse_count)]
        #[arg(value_delimiter = ',', help_heading = "Filters")]
        stream: Vec<u64>,
    }
}

flags! {
    #[group(id = "import-options")]
    #[command(next_help_heading = "Tables of sizes")]
    ImportFlags for Options {
        /// The column, or the JSON key, that holds the sizes
        #[arg(long, value_name = "NAME")]
        column: Option<String>,
        /// Keep the rows that have this value in this column, such as split=train
        #[arg(long, value_name = "COLUMN=VALUE")]
        rows: Vec<String>,
        /// The unit of the sizes, such as B, MiB or GB, in place of the one in the column's name
        #[arg(long, value_name = "UNIT")]
        unit: Option<String>,
        /// The decimal mark, for a table whose numbers leave it open, as 1,234 does
        #[arg(long, value_name = "MARK")]
        decimal: Option<Decimal>,
        /// Of a log of several GPUs, containers or processes, keep the one with this name or pid
        #[arg(long, value_name = "NAME")]
        series: Option<String>,
        /// The column that says which GPU, container or process a row is about, or `none`
        #[arg(long, value_name = "COLUMN")]
        series_by: Vec<String>,
        /// The column that holds the times
        #[arg(long, value_name = "NAME")]
        time_column: Option<String>,
        /// The unit of times that are plain numbers: ns, us, ms, s, min, h or d
        #[arg(long, value_name = "UNIT")]
        time_unit: Option<String>,
        /// How to read dates that leave it open, as 03/02/2026 does
        #[arg(long, value_name = "ORDER")]
        dates: Option<DateOrder>,
    }
}

type Parsed<T> = Result<T, ParseError>;

fn interval(text: &str, value: fn(&str) -> Parsed<u64>) -> Parsed<Interval> {
    let Some((from, to)) = ["..=", "..", "-"].iter().find_map(|dots| text.split_once(dots)) else {
        return value(text).map(|only| only..=only);
    };
    let end = |text: &str, open| if text.trim().is_empty() { Ok(open) } else { value(text) };
    let interval = end(from, 0)?..=end(to, u64::MAX)?;
    if interval.is_empty() || text.starts_with('-') {
        return Err(ParseError { expected: "a range FROM..TO with the lower end first" });
    }
    Ok(interval)
}

fn counts(text: &str) -> Parsed<Interval> {
    interval(text, units::parse_count)
}

fn times(text: &str) -> Parsed<Interval> {
    interval(text, units::parse_duration_us)
}

fn sizes(text: &str) -> Parsed<Interval> {
    interval(text, units::parse_size)
}

fn kind(text: &str) -> Parsed<Kind> {
    let name = match text.trim().to_lowercase().replace('_', "-").as_str() {
        "alloc" | "allocation" => "allocate".to_owned(),
        "oom" | "failure" => "failed".to_owned(),
        name => name.to_owned(),
    };
    Kind::ALL.into_iter().find(|&kind| kind_name(kind) == name).ok_or(ParseError {
        expected: "allocate, free, failed, free-completed, segment-reserved or segment-released",
    })
}
