//! `record --report`: a chart, a table and a summary beside a trace.

use std::ops::Range;
use std::path::{Path, PathBuf};

use poolscope_schema::Kind;

use crate::analysis::outcome;
use crate::analysis::reach::{Reach, is_prelude};
use crate::analysis::summary::{Request, TraceSummary};
use crate::cli::context::{Choice, Context};
use crate::cli::{plot, summary};
use crate::export::table::{Column, EventTable, Separator, samples_table};
use crate::render::summary::page;
use crate::render::text::Format;
use crate::scan::{Filter, Progress};
use crate::trace::Trace;
use crate::{Result, units};

const MOST_ROWS: u64 = 1_000_000;

/// Writes the report of the one of `traces` that failed, or else has the highest peak. Returns
/// the files: `NAME.png`, `NAME.tsv` (or `NAME.csv` for samples alone) and `NAME.txt`.
pub fn write(traces: &[PathBuf], context: &Context) -> Result<Vec<PathBuf>> {
    let trace = context.open_one_of(traces, Path::new("the run"), &Choice::default())?;
    let beside = |extension| trace.path().with_extension(extension);
    let has_events = !trace.meta().pools.is_empty() || trace.meta().samples.is_empty();
    let files = ["png", if has_events { "tsv" } else { "csv" }, "txt"].map(beside);

    context.write_image(&files[0], &plot::draw(&trace, &plot::Args::default(), context)?)?;
    let found =
        context.with_progress("Summing", |p| TraceSummary::of(&trace, &Request::default(), p));
    summary::warn_of_unexplained_rss(&found, context);
    let mut text = page(&found, "");
    if !has_events {
        let table = samples_table(&trace, &Filter::default(), true);
        context.create(&files[1])?.finish_with(table.render(Format::Csv).as_bytes())?;
    } else if let Some(remark) = write_events(&trace, &files[1], context)? {
        context.remark(&remark);
        text += &format!("\nNote: {remark}.\n");
    }
    context.create(&files[2])?.finish_with(text.as_bytes())?;
    Ok(files.into())
}

/// Returns what must be said if the table holds only a part of the events.
fn write_events(trace: &Trace, path: &Path, context: &Context) -> Result<Option<String>> {
    let preludes = trace.meta().pools.iter().filter(|pool| is_prelude(pool));
    let first_seq = preludes.map(|pool| Reach::of(trace, pool.id).seqs.end).max();
    let first_seq = first_seq.filter(|&seq| seq < trace.end_seq()).unwrap_or(0);
    let stretch = stretch_around_peak(trace, first_seq);
    let filter = Filter::default().only_kinds(&[Kind::Allocate, Kind::Free]);
    let filter = filter.only_seqs(stretch.clone().map_or(first_seq..u64::MAX, |(seqs, _)| seqs));
    let beside = trace.meta().pools_where(|own| own.is_beside_tensors);
    let filter = beside.fold(filter, |filter, pool| filter.without_pool(pool.id));
    context.remark_on_samples(trace, &filter);
    let table = EventTable::new(trace, &filter, &Column::DEFAULT, Separator::Tab);
    let rows =
        context.write_file(path, |output| match table.write(output, &Progress::default())? {
            0 => std::io::Write::write_all(output, table.header().as_bytes()).map(|()| 0),
            rows => Ok(rows),
        })?;
    Ok(stretch.map(|(seqs, has_peak)| {
        format!(
            "the table holds {} rows, events {} to {}, {}; `poolscope table` writes them all",
            units::count(rows),
            units::count(seqs.start),
            units::count(seqs.end.saturating_sub(1)),
            if has_peak { "around the peak" } else { "the nearest to the peak that were kept" },
        )
    }))
}

/// The ids to list, and whether the peak is among them. `None` if all rows from `first_seq` on fit.
fn stretch_around_peak(trace: &Trace, first_seq: u64) -> Option<(Range<u64>, bool)> {
    let detailed =
        trace.pieces().iter().filter(|piece| !piece.is_outline && piece.seqs.end > first_seq);
    let pools = detailed.flat_map(|piece| trace.summary(piece).pools);
    let rows = pools.flat_map(|pool| [pool.count(Kind::Allocate), pool.count(Kind::Free)]);
    if rows.fold(0, u64::saturating_add) <= MOST_ROWS {
        return None;
    }
    let peak =
        trace.pool_summary(outcome::main_pool(trace)?.id).map_or(0, |own| own.peak_allocated.seq);
    let start = peak.saturating_sub(MOST_ROWS / 2).min(trace.end_seq().saturating_sub(MOST_ROWS));
    let start = start.max(trace.detail_begins().unwrap_or(0)).max(first_seq);
    let seqs = start..start.saturating_add(MOST_ROWS);
    Some((seqs.clone(), seqs.contains(&peak)))
}
