//! The command line: a thin layer over the library, with a module for each command.

mod arguments;
mod blocks;
mod check;
mod context;
mod convert;
mod diff;
mod export;
mod fit;
mod flags;
mod manual;
mod moments;
mod patterns;
mod plot;
#[cfg(target_os = "linux")]
mod record;
mod replay;
mod report;
mod summary;
mod table;
mod top;
mod top_roles;
mod trend;
mod values;
mod watch;
mod why;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use context::Context;

const EXAMPLES: &str = "\
Examples:
  poolscope record --report -o run -- python3 train.py   record a job, and write its report
  poolscope summary run/                                 what happened
  poolscope top run/                                     who held the memory at the peak
  poolscope why snapshot.pickle                          why PyTorch ran out of memory

Exit codes: 0 done; 1 a check failed; 2 wrong usage or unreadable input; 3 done, but damaged parts
were skipped. `record` ends as its command did.";

/// A flight recorder for memory allocators.
#[derive(Parser)]
#[command(name = "poolscope", version, max_term_width = 100, after_help = EXAMPLES)]
enum Command {
    /// Run a command, and record the allocations of it and its children
    #[cfg(target_os = "linux")]
    Record(record::Args),
    /// Record a process that is already running, and leave it running
    #[cfg(target_os = "linux")]
    Attach(record::attach::Args),
    /// Print the variables that record any process started with them
    #[cfg(target_os = "linux")]
    Env(record::env::Args),
    /// Set a mark in the traces of the recording that this command is part of
    #[cfg(target_os = "linux")]
    Mark(record::mark::Args),
    /// Move a recording's events from its spools into its traces. Recordings start this themselves.
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Seal,
    /// Unpack the preload library and print its path, for the Python package
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Library,
    /// Write the files of `record --report`, which starts this itself
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    RecordReport,
    /// Say what happened: how each trace ended, and its pools' counts and peaks
    Summary(summary::Args),
    /// Draw the paired chart of request sizes and pool totals
    Plot(plot::Args),
    /// Write the events as TSV or CSV
    Table(table::Args),
    /// Show a pool's blocks, free list and fragmentation at a moment
    Blocks(blocks::Args),
    /// Show who holds the memory at a moment
    Top(top::Args),
    /// Explain why memory ran out, and what would fix it
    Why(why::Args),
    /// Show what other allocator settings would have done
    Replay(replay::Args),
    /// Predict a large training run from small ones, and find the batch that fits
    Fit(fit::Args),
    /// Tell a leak from retention or a plateau
    Trend(trend::Args),
    /// Follow running processes: a live view of their memory, or metrics for Prometheus
    Watch(watch::Args),
    /// Compare two runs
    Diff(diff::Args),
    /// Fail if a run breaks a limit: a gate for CI
    Check(check::Args),
    /// Write all of it as one offline HTML page, or serve that page
    Report(report::Args),
    /// Write Parquet, Perfetto, pprof or folded stacks
    Export(export::Args),
    /// Save any input as a trace, filtered or scrubbed
    Convert(convert::Args),
    /// Print the script that completes commands and options in a shell
    Completions(manual::Completions),
    /// Write the man pages
    Man(manual::Man),
}

/// Runs the command that `arguments` name. The first is the program's own name.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> ExitCode {
    let matches = moments::allow_counting_back(Command::command()).try_get_matches_from(arguments);
    let parsed =
        matches.and_then(|own| Ok((Command::from_arg_matches(&own)?, moments::clock(&own))));
    let (command, clock) = match parsed {
        Ok(parsed) => parsed,
        Err(answer) => {
            // Help that nobody reads is no error.
            let _ = answer.print();
            return ExitCode::from(answer.exit_code() as u8);
        }
    };
    let context = Context::asking_about(clock);
    let result = match command {
        #[cfg(target_os = "linux")]
        Command::Record(args) => record::run(&args, &context),
        #[cfg(target_os = "linux")]
        Command::Attach(args) => record::attach::run(&args, &context),
        #[cfg(target_os = "linux")]
        Command::Env(args) => record::env::run(&args, &context),
        #[cfg(target_os = "linux")]
        Command::Mark(args) => record::mark::run(&args),
        #[cfg(target_os = "linux")]
        Command::Seal => record::seal(),
        #[cfg(target_os = "linux")]
        Command::Library => record::print_library(&context),
        #[cfg(target_os = "linux")]
        Command::RecordReport => record::reporter::run(&context),
        Command::Summary(args) => summary::run(&args, &context),
        Command::Plot(args) => plot::run(&args, &context),
        Command::Table(args) => table::run(&args, &context),
        Command::Blocks(args) => blocks::run(&args, &context),
        Command::Top(args) => top::run(&args, &context),
        Command::Why(args) => why::run(&args, &context),
        Command::Replay(args) => replay::run(&args, &context),
        Command::Fit(args) => fit::run(&args, &context),
        Command::Trend(args) => trend::run(&args, &context),
        Command::Watch(args) => watch::run(&args, &context),
        Command::Diff(args) => diff::run(&args, &context),
        Command::Check(args) => check::run(&args, &context),
        Command::Report(args) => report::run(&args, &context),
        Command::Export(args) => export::run(&args, &context),
        Command::Convert(args) => convert::run(&args, &context),
        Command::Completions(args) => manual::completions(&args, &context),
        Command::Man(args) => manual::man(&args, &context),
    };
    context.finish(result)
}
