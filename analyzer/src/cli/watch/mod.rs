//! `poolscope watch`.

mod judge;
mod screen;
mod serve;
mod source;
mod watcher;

use std::io::{self, IsTerminal};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::context::{Choice, Context};
use crate::render::watch::{self as render, Exporter};
use crate::{Error, Result, units};
use serve::Port;
use watcher::Watcher;

const SCREEN_INTERVAL: Duration = Duration::from_secs(1);
const METRICS_INTERVAL: Duration = Duration::from_secs(5);
const INTERVALS_US: std::ops::RangeInclusive<u64> = 100_000..=3_600_000_000;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope watch run/                              a live view; q quits
  poolscope watch run/ --once                       the same as text
  poolscope watch run/ --prometheus                 metrics, once
  poolscope watch run/ --prometheus -o job.prom     keep a file up to date for node_exporter
  poolscope watch run/ --prometheus --port 9464     serve http://127.0.0.1:9464/metrics")]
pub struct Args {
    /// Run directories, traces, or logs that are still being written
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Print the view once, or write the file of metrics once, and end
    #[arg(long)]
    once: bool,
    /// Print the view once, as JSON
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Give metrics for Prometheus: once on standard output, unless -o or --port is given
    #[arg(long)]
    prometheus: bool,
    /// Keep the metrics in this file, which is replaced whole at each refresh
    #[arg(short, long, value_name = "FILE", requires = "prometheus")]
    output: Option<PathBuf>,
    /// Serve the metrics on this port, or on any free one for 0
    #[arg(long, requires = "prometheus", conflicts_with = "once")]
    port: Option<u16>,
    /// The address to serve on. Whoever can reach it can read the names of programs and call sites
    #[arg(long, value_name = "ADDRESS", requires = "port", default_value = "127.0.0.1")]
    bind: IpAddr,
    /// The time between refreshes [default: 1s, or 5s for metrics]
    #[arg(long, value_name = "TIME", value_parser = interval)]
    interval: Option<Duration>,
    /// Each process's limit, in place of its cgroup's or its machine's
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    limit: Option<u64>,
    #[command(flatten)]
    choice: Choice,
}

fn interval(text: &str) -> std::result::Result<Duration, &'static str> {
    let time_us = units::parse_duration_us(text).ok().filter(|us| INTERVALS_US.contains(us));
    time_us.map(Duration::from_micros).ok_or("expected a time from 100ms to 1h")
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let port = args.port.map(|port| Port::reserve(SocketAddr::new(args.bind, port))).transpose()?;
    let mut watcher = context
        .with_progress("Reading", |_| Watcher::open(&args.inputs, &args.choice, args.limit))?;
    args.inputs.iter().for_each(|input| context.protect(input));
    let names: Vec<_> = args.inputs.iter().map(|input| input.to_string_lossy()).collect();
    let title = names.join(" ");

    if !(args.once || args.json || args.prometheus) {
        if io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
        {
            let shown = screen::run(watcher, &title, args.interval.unwrap_or(SCREEN_INTERVAL));
            return shown.map_err(|cause| {
                Error::usage(format!("cannot use the terminal: {cause}"), "try --once")
            });
        }
        context.remark("the live view needs a terminal, so this is the view once");
    }
    context.with_progress("Judging", |_| watcher.judge_now());
    let file = args.output.as_deref().filter(|path| *path != Path::new("-"));
    if port.is_some() || (file.is_some() && !args.once) {
        return keep_exporting(
            watcher,
            &title,
            (file, port),
            args.interval.unwrap_or(METRICS_INTERVAL),
            context,
        );
    }

    let view = watcher.view();
    // Metrics can say that there is nothing, and a timer may ask for them before the service starts.
    if view.processes.is_empty() && !args.prometheus {
        context.expand(&args.inputs)?;
        if args.choice.process.is_some() {
            return Err(args.choice.no_such_process(&args.inputs[0]));
        }
    }
    view.unseen
        .iter()
        .for_each(|blind| context.warn(format!("{}. {}", blind.detail, blind.remedy)));
    view.problems.iter().for_each(|problem| context.skipped(problem));
    if args.prometheus {
        let metrics = Exporter::default().metrics(&view, &title);
        context.create(file.unwrap_or(Path::new("-")))?.finish_with(metrics.as_bytes())
    } else if args.json {
        context.print_json(&view)
    } else {
        context.print(render::text(&view))
    }
}

/// Writes the file and serves the port until a signal ends the process.
fn keep_exporting(
    mut watcher: Watcher,
    title: &str,
    (file, port): (Option<&Path>, Option<Port>),
    interval: Duration,
    context: &Context,
) -> Result<()> {
    let write = |metrics: &str| {
        file.map_or(Ok(()), |path| context.create(path)?.finish_with(metrics.as_bytes()))
    };
    let (mut exporter, mut is_failing) = (Exporter::default(), false);
    let metrics = exporter.metrics(&watcher.view(), title);
    write(&metrics)?;
    file.iter().for_each(|path| {
        context.remark(format!("keeping {} up to date; Ctrl-C ends this", path.display()))
    });
    let server = port.map(|port| port.serve(metrics)).transpose()?;
    if let Some(server) = &server {
        context.print(format!("http://{}/metrics\n", server.address))?;
    }
    loop {
        // Findings that are asked for now are ready when the metrics are written.
        watcher.ask(None);
        std::thread::sleep(interval);
        watcher.refresh();
        watcher.collect();
        let metrics = exporter.metrics(&watcher.view(), title);
        // A disk may be full only for a while, so this is said once and tried again.
        let failure = write(&metrics).err();
        failure.iter().filter(|_| !is_failing).for_each(|error| context.warn(error));
        is_failing = failure.is_some();
        if let Some(server) = &server {
            server.publish(metrics);
        }
    }
}
