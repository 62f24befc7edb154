//! `poolscope replay`.

use std::path::PathBuf;

use poolscope_schema::note::Pool;
use serde::Serialize;

use super::context::{Choice, Context};
use crate::diagnose::idle::heap_of;
use crate::render::canvas::{Canvas, ImageFormat};
use crate::render::text::file_name;
use crate::replay::caching::Settings;
use crate::replay::heap::{HeapComparison, HeapQuestion};
use crate::replay::{Comparison, Question};
use crate::trace::Trace;
use crate::{Error, Result, render, units};

const EXAMPLES: &str = "\
Examples:
  poolscope replay snapshot.pickle                      try the useful settings, and rank them
  poolscope replay snapshot.pickle --capacity 22GiB     would the job fit a smaller card?
  poolscope replay snapshot.pickle --conf expandable_segments:True -o replay.png
  poolscope replay run/                                 try a heap on other allocators and settings
  poolscope replay run/ --conf MALLOC_ARENA_MAX=1 --conf jemalloc";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A PyTorch memory snapshot or profiler trace, a trace, or a run directory
    input: PathBuf,
    /// Settings as in PYTORCH_CUDA_ALLOC_CONF; for a heap, variables such as MALLOC_ARENA_MAX=1, or
    /// jemalloc, mimalloc, tcmalloc or a library's path; or `default`. May be repeated [default: a search]
    #[arg(long, value_name = "SETTINGS")]
    conf: Vec<String>,
    /// The memory that the pool may take; for a heap, the RSS of the process [default: what a failure or the trace shows]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    capacity: Option<u64>,
    /// The memory that a heap's replays may take on this machine [default: 80% of what is free]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_memory: Option<u64>,
    /// Skip the search for the smallest capacities; for a heap, try fewer settings
    #[arg(long)]
    quick: bool,
    /// Also draw the curves, as PNG or SVG
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    args.output.as_deref().map(ImageFormat::of).transpose()?;
    let trace = context.open(&args.input, &args.choice)?;
    if let Some(heap) = heap_of(&trace).filter(|_| args.choice.names_process(&trace)) {
        return of_heap(args, context, &trace, heap);
    }
    let pool = trace.meta().pool(context.pool(&trace, &args.choice)?);
    let pool = pool
        .ok_or_else(|| Error::lacks(trace.path(), "such pool", "`poolscope summary` lists them"))?;
    let description = trace.meta().description(pool.id);
    // Tensors on the host come from the heap, so it is the heap's settings that matter.
    let outer = description.draws_from.filter(|_| args.choice.pool.is_none());
    match outer.and_then(|id| trace.meta().pool(id)) {
        _ if description.is_heap() => of_heap(args, context, &trace, pool),
        Some(heap) if trace.meta().description(heap.id).is_heap() => {
            context.remark(format!(
                "replaying pool {}, from which {} takes its memory",
                heap.name, pool.name
            ));
            of_heap(args, context, &trace, heap)
        }
        _ => of_caching_allocator(args, context, &trace, pool),
    }
}

fn name(conf: &str) -> String {
    if conf.trim().is_empty() { "default" } else { conf.trim() }.to_owned()
}

fn of_heap(args: &Args, context: &Context, trace: &Trace, pool: &Pool) -> Result<()> {
    let confs = args.conf.iter().map(|text| Ok((name(text), text.parse()?)));
    let question = HeapQuestion {
        confs: confs.collect::<Result<_>>()?,
        capacity_bytes: args.capacity,
        most_memory_bytes: args.max_memory,
        quick: args.quick,
    };
    let comparison = context.with_progress("Replaying", |progress| {
        HeapComparison::of(trace, pool, &question, progress)
    })?;
    comparison.remarks.iter().for_each(|remark| context.warn(remark));
    for own in comparison.skipped.iter().filter(|_| args.json) {
        context.warn(format!("skipped {}: {}", own.conf, own.reason));
    }
    let chart = || Some(render::replay::heap::chart(&comparison, &file_name(trace.path())));
    show(args, context, &comparison, chart, render::replay::heap::text)
}

fn of_caching_allocator(args: &Args, context: &Context, trace: &Trace, pool: &Pool) -> Result<()> {
    let mut confs = Vec::new();
    for text in &args.conf {
        let settings: Settings = text.parse()?;
        if settings.garbage_collection_threshold.is_some() && settings.memory_fraction.is_none() {
            context.remark(
                "PyTorch collects garbage only under a memory fraction below 1: add \
                 per_process_memory_fraction, unless the program sets one by a call",
            );
        }
        confs.push((name(text), settings));
    }
    let question = Question {
        confs,
        capacity_bytes: args.capacity,
        quick: args.quick,
        curves: args.output.is_some(),
    };
    let comparison = context
        .with_progress("Replaying", |progress| Comparison::of(trace, pool, &question, progress))?;
    let chart = || {
        Some(render::replay::chart(
            &comparison,
            comparison.curves.as_ref()?,
            &file_name(trace.path()),
        ))
    };
    show(args, context, &comparison, chart, render::replay::text)
}

fn show<T: Serialize>(
    args: &Args,
    context: &Context,
    comparison: &T,
    chart: impl FnOnce() -> Option<Canvas>,
    text: fn(&T) -> String,
) -> Result<()> {
    if let Some(path) = &args.output
        && let Some(canvas) = chart()
    {
        context.write_image(path, &canvas)?;
        if path.as_os_str() == "-" {
            return Ok(());
        }
    }
    if args.json { context.print_json(comparison) } else { context.print(text(comparison)) }
}
