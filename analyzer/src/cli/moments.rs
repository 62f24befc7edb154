//! What holds for every option that takes a MOMENT, in whichever command.

use clap::{Arg, ArgMatches, Command};

use crate::analysis::moment::Moment;
use crate::analysis::when::When;

/// Lets a moment begin with a minus, as in `--since -10min`.
pub fn allow_counting_back(program: Command) -> Command {
    let allow = |option: Arg| match option.get_value_names() {
        Some([name]) if name == "MOMENT" => option.allow_hyphen_values(true),
        _ => option,
    };
    program.mut_subcommands(|command| command.mut_args(allow))
}

/// The time by the clock that a command line asks about, if any.
pub fn clock(program: &ArgMatches) -> Option<When> {
    let (_, options) = program.subcommand()?;
    ["at", "since"].into_iter().find_map(|name| match options.try_get_one(name).ok()?? {
        Moment::When(when) if when.is_by_the_clock() => Some(when.clone()),
        _ => None,
    })
}
