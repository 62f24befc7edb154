//! `poolscope replay`.

use std::path::PathBuf;

use super::context::{Choice, Context};
use crate::render::canvas::ImageFormat;
use crate::replay::caching::Settings;
use crate::replay::{Comparison, Question};
use crate::{Error, Result, render, units};

const EXAMPLES: &str = "\
Examples:
  poolscope replay snapshot.pickle                      try the useful settings, and rank them
  poolscope replay snapshot.pickle --capacity 22GiB     would the job fit a smaller card?
  poolscope replay snapshot.pickle --conf expandable_segments:True -o replay.png";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A PyTorch memory snapshot or profiler trace, a trace, or a run directory
    input: PathBuf,
    /// Settings as in PYTORCH_CUDA_ALLOC_CONF, or `default`; may be repeated [default: a search]
    #[arg(long, value_name = "SETTINGS")]
    conf: Vec<String>,
    /// The memory that the pool may take [default: what a failure or the trace shows]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    capacity: Option<u64>,
    /// Skip the search for the smallest capacities, which takes about ten replays for each setting
    #[arg(long)]
    quick: bool,
    /// Also draw the reserved curves, as PNG or SVG
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let mut confs = Vec::new();
    for text in &args.conf {
        let settings: Settings = text.parse()?;
        if settings.garbage_collection_threshold.is_some() && settings.memory_fraction.is_none() {
            context.remark(
                "PyTorch collects garbage only under a memory fraction below 1: add \
                 per_process_memory_fraction, unless the program sets one by a call",
            );
        }
        let name = if text.trim().is_empty() { "default" } else { text.trim() };
        confs.push((name.to_owned(), settings));
    }
    if let Some(path) = &args.output {
        ImageFormat::of(path)?;
    }
    let question = Question {
        confs,
        capacity_bytes: args.capacity,
        quick: args.quick,
        curves: args.output.is_some(),
    };

    let trace = context.open(&args.input, &args.choice)?;
    let pool = trace.meta().pool(context.pool(&trace, &args.choice)?);
    let pool = pool
        .ok_or_else(|| Error::lacks(trace.path(), "such pool", "`poolscope summary` lists them"))?;
    let comparison = context
        .with_progress("Replaying", |progress| Comparison::of(&trace, pool, &question, progress))?;
    if let (Some(path), Some(curves)) = (&args.output, &comparison.curves) {
        let name = crate::render::text::file_name(trace.path());
        context.write_image(path, &render::replay::chart(&comparison, curves, &name))?;
        if path.as_os_str() == "-" {
            return Ok(());
        }
    }
    if args.json {
        context.print_json(&comparison)
    } else {
        context.print(render::replay::text(&comparison))
    }
}
