//! `poolscope report`.

pub mod growing_file;
mod library;
mod serve;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::context::{Choice, Context, default_output};
use super::patterns::PatternFlags;
use crate::diagnose::report::{Detail, View};
use crate::render::report::{self as render, Document, Index, Packed, VIEWS_BYTES};
use crate::render::text::file_name;
use crate::{Result, units};
use library::Library;

/// A file holds the views of this many pools at most. The table of runs has the others.
const MOST_VIEWS: usize = 64;
/// Up to this many views all get the full detail.
const MOST_FULL_VIEWS: usize = 4;
const MOST_BRIEF_VIEWS: usize = 16;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  poolscope report snapshot.pickle        writes snapshot.html
  poolscope report run/ -o report.html    every rank and pool, opening on the one that failed
  poolscope report run/ --serve           zoom to single events, or follow a running job")]
pub struct Args {
    /// Traces, run directories, or files of any format that poolscope imports
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The page to write [default: the input's name with .html, here]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Serve the page on 127.0.0.1 until interrupted, and print its address
    #[arg(long, conflicts_with = "output")]
    serve: bool,
    /// The port to serve on [default: any free one]
    #[arg(long, requires = "serve")]
    port: Option<u16>,
    /// The title, in place of the input's name
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    patterns: PatternFlags,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let names: Vec<String> = args.inputs.iter().map(file_name).collect();
    let title = args.title.clone().unwrap_or_else(|| names.join(", "));
    if args.serve {
        let port = serve::reserve(args.port.unwrap_or(0))?;
        return serve::run(
            port,
            Library::open(title, &args.inputs, &args.choice, &args.patterns, context)?,
            context,
        );
    }
    let path = args.output.clone().unwrap_or_else(|| default_output(&args.inputs[0], "html"));
    // Naming the inputs protects them from being replaced by the page.
    context.expand(&args.inputs)?;
    let output = context.create(&path)?;
    let library = Library::open(title, &args.inputs, &args.choice, &args.patterns, context)?;
    output.finish_with(page(&library, context)?.as_bytes())?;
    if path != Path::new("-") {
        context.remark(format!("wrote {}", path.display()));
    }
    Ok(())
}

/// The page of `record --report`.
#[cfg(target_os = "linux")]
pub fn write(traces: &[PathBuf], path: &Path, context: &Context) -> Result<()> {
    let title = file_name(path.parent().unwrap_or(path));
    let library = Library::open_quietly(
        title,
        traces,
        &Choice::default(),
        &PatternFlags::default(),
        context,
    )?;
    context.create(path)?.finish_with(page(&library, context)?.as_bytes())
}

/// The run and the pool of each view: the one to open with, that run's other pools, every run's
/// main pool, and then the rest.
fn wanted_views(index: &Index) -> Vec<(usize, usize)> {
    let mut views = Vec::new();
    for (place, run) in index.runs.iter().enumerate().filter(|(_, run)| run.status != "unreadable")
    {
        for pool in 0..run.pools.len().max(1) {
            let lead = if place == 0 { index.first_pool } else { run.main_pool };
            views.push(((place > 0, pool != lead, !run.is_outlier), (run.number, pool)));
        }
    }
    views.sort_by_key(|view| view.0);
    views.into_iter().map(|view| view.1).collect()
}

fn page(library: &Library, context: &Context) -> Result<String> {
    let index = library.index(false);
    let mut wanted = wanted_views(&index);
    if wanted.len() > MOST_VIEWS {
        context.remark(format!(
            "the page shows {MOST_VIEWS} of {} in detail; --serve shows them all",
            units::counted(wanted.len() as u64, "pool")
        ));
        wanted.truncate(MOST_VIEWS);
    }
    let document = |(run, pool): (usize, usize), detail| -> Result<Document> {
        let trace = library.trace(run)?;
        Ok(library.document(run, View::of(&trace, trace.meta().pools.get(pool), detail)))
    };
    let packed = |(run, pool), text| Packed { run, pool, text };
    context.with_progress("Gathering", |progress| {
        progress.expect(wanted.len() as u64);
        let (first, others) = (wanted[0], &wanted[1..]);
        let mut opening = document(first, Detail::FULL)?;
        let text = opening.pack(VIEWS_BYTES / wanted.len().min(2));
        progress.advance(1);

        let share = (VIEWS_BYTES - text.as_ref().map_or(0, String::len)) / others.len().max(1);
        let detail = match wanted.len() {
            views if views <= MOST_FULL_VIEWS => Detail::FULL,
            views if views <= MOST_BRIEF_VIEWS => Detail::BRIEF,
            _ => Detail::LEAST,
        };
        let mut views = Vec::from_iter(text.map(|text| packed(first, text)));
        // A few at a time, since each may hold all the live blocks of its pool.
        for some in others.chunks(MOST_FULL_VIEWS) {
            let pack =
                |&view| Ok(document(view, detail)?.pack(share).map(|text| packed(view, text)));
            views.extend(
                some.par_iter().map(pack).collect::<Result<Vec<_>>>()?.into_iter().flatten(),
            );
            progress.advance(some.len() as u64);
        }
        Ok(render::page(index, &views, opening.findings()))
    })
}
