//! `poolscope attach`: records a process that is already running.

use std::path::Path;
use std::time::{Duration, Instant};

use poolscope_recorder::launch::attach::{Attachment, End, Target};

use super::settings::Settings;
use super::{describe, reporter, tell_of_unseen};
use crate::analysis::moment::Moment;
use crate::analysis::process::{self, ProcessTop};
use crate::analysis::sites::Grouping;
use crate::analysis::unseen;
use crate::cli::context::Context;
use crate::render::{self, site_lines::Depth};
use crate::trace::Trace;
use crate::{Error, Result, units};

/// How long the first census may hold up the entering.
const CENSUS_PATIENCE: Duration = Duration::from_secs(3);
const CENSUS_ROWS: usize = 8;

#[derive(Debug, clap::Args)]
#[command(
    mut_arg("heap", |arg| arg.help("How to record the heap: light or auto (a sample), or exact (every call)")),
    mut_arg("heap_interval", |arg| arg.help("The mean distance between a light heap's samples [default: 64KiB]")),
    mut_arg("pools", |arg| arg.help("What to record: auto or heap (malloc's heap and mappings), or none (only from outside, without touching the process)")),
    mut_arg("exact", |arg| arg.hide(true)),
    mut_arg("no_follow", |arg| arg.hide(true)),
    after_help = "\
Examples:
  poolscope attach 4242 --for 30s -o run   record for half a minute; then ask `trend run`
  poolscope attach 4242 --pools none       where its memory is, from outside, until Ctrl-C

The process goes on afterwards, and can be joined again.")]
pub struct Args {
    /// The process, by its id where this command runs
    #[arg(value_name = "PID")]
    pid: u32,
    /// Stop after this long, such as 30s or 10min [default: at Ctrl-C, or when the process ends]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_duration_us)]
    duration_us: Option<u64>,
    #[command(flatten)]
    settings: Settings,
    /// At the end, write a chart, a table, a summary and an HTML page beside the trace
    #[arg(long)]
    report: bool,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    if args.settings.asks_for_tensors() {
        return Err(Error::usage(
            "tensors cannot be recorded in a process that is already running",
            "leave out --exact and --pools, and tensors on the CPU count as heap; or start the job under `poolscope record`",
        ));
    }
    let target = Target::find(args.pid).map_err(|cause| {
        Error::usage(
            format!("cannot attach to process {}: {cause}", args.pid),
            "give the id that `ps` shows here; a container's processes have other ids on its host",
        )
    })?;
    let who = format!("{} ({})", target.name(), target.pid());
    let short_name: String =
        target.name().chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect();
    let options = args.settings.make_room(&short_name, context)?;
    let directory = options.directory.clone();
    let mut attachment =
        Attachment::begin(target, options).map_err(|cause| Error::write(&directory, cause))?;

    let (trace, start) = (attachment.trace_path().to_owned(), Instant::now());
    let has_answer = |trace: Trace| process::has_census(&trace) || !unseen::of(&trace).is_empty();
    attachment.wait_until(|| {
        start.elapsed() >= CENSUS_PATIENCE || Trace::open(&trace).is_ok_and(has_answer)
    });
    show_census(&trace, context);

    let until = args
        .duration_us
        .map_or("until Ctrl-C".to_owned(), |us| format!("for {}", units::duration(us)));
    let entry = args.settings.records_pools().then(|| attachment.enter());
    match &entry {
        None => context.remark(format!("watching {who} from outside {until}")),
        Some(None) => {}
        Some(Some(Ok(pause))) => context.remark(format!(
            "recording {who} {until}; joining it held up one thread for {}",
            units::duration(pause.as_micros() as u64)
        )),
        Some(Some(Err(refusal))) => context.warn(format!(
            "watching {who} from outside {until}, without call sites: {}. {}",
            refusal.reason, refusal.remedy
        )),
    }
    let start = Instant::now();
    attachment
        .wait_until(|| args.duration_us.is_some_and(|us| start.elapsed().as_micros() >= us.into()));

    let (end, outcome) = attachment.finish();
    context.remark(match end {
        End::ProcessEnded => format!("{who} has ended"),
        End::ProcessReplaced => {
            format!("{who} runs another program now; attach again to record that")
        }
        _ => format!("left {who}, which goes on"),
    });
    describe(&outcome, &directory, context);
    // A refusal has been explained already.
    if !matches!(entry, Some(Some(Err(_)))) {
        tell_of_unseen(&outcome.traces, context);
    }
    if let Ok(directory) = shlex::try_quote(&directory.to_string_lossy()) {
        context.remark(format!("`poolscope trend {directory}` says whether it leaks, and `poolscope why {directory}` where its memory is"));
    }
    if args.report && !outcome.traces.is_empty() {
        reporter::start_and_wait(&outcome.traces, &directory, context);
    }
    Ok(())
}

/// Prints what `top --pool process` would, if there is a census.
fn show_census(trace: &Path, context: &Context) {
    let top = Trace::open(trace).and_then(|trace| {
        ProcessTop::of(&trace, &Moment::End, None, Grouping::OwnLine, CENSUS_ROWS)
    });
    if let Ok(top) = top {
        // A closed output is no reason to end the recording.
        let _ = context.print(render::process::text(&top, Depth::Callers(0)));
    }
}
