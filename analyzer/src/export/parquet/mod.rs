//! A trace as four Parquet tables, which join on their `trace` column. Events are streamed.

mod partition;
mod table;

use std::io::{self, Write};

use foldhash::HashMap;
use parquet::data_type::ByteArray;
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::note::StackMode;
use poolscope_schema::{Columns, Kind};

pub use partition::Partition;
use table::Type::{Boolean, Drifting, Integer, Text};
use table::{Cell, Table};

use crate::analysis::phases::{self, SpanIndex};
use crate::analysis::sites::Stacks;
use crate::analysis::summary::TraceSummary;
use crate::render::text;
use crate::scan::{Coverage, Filter, kind_name};
use crate::trace::Trace;

/// One row for each selected event.
pub fn events(trace: &Trace, key: &str, filter: &Filter, out: impl Write + Send) -> io::Result<()> {
    let columns = [
        ("trace", Text),
        ("seq", Drifting),
        ("time_us", Drifting),
        ("pool", Text),
        ("kind", Text),
        ("size_bytes", Integer),
        ("block_bytes", Integer),
        ("allocated_bytes", Drifting),
        ("active_bytes", Drifting),
        ("reserved_bytes", Drifting),
        ("address", Integer),
        ("thread", Integer),
        ("stream", Integer),
        ("stack_id", Integer),
        ("phase", Text),
        ("step", Integer),
    ];
    let (mut table, meta) = (Table::new(out, columns)?, trace.meta());
    let key = ByteArray::from(key);
    let pools: HashMap<_, ByteArray> =
        meta.all_pools().map(|p| (p.id, p.name.as_str().into())).collect();
    let kinds = Kind::ALL.map(|kind| ByteArray::from(kind_name(kind)));
    let (spans, mut decoder) = (SpanIndex::new(meta), ChunkDecoder::default());
    let (mut span, mut phase, mut step) = (None, None::<ByteArray>, None);
    // Addresses and stream handles are names, not amounts, so they keep all their bits.
    let bits = |value: Option<u64>| value.map_or(Cell::Null, |value| Cell::Integer(value as i64));
    for piece in filter.pieces(trace).iter().filter(|p| filter.coverage(p) != Coverage::Nothing) {
        let Some(batch) = trace.batch(piece, Columns::ALL, &mut decoder) else { continue };
        for event in batch.events().filter(|event| filter.matches(event)) {
            let around = spans.at(event.seq, event.thread);
            if std::mem::replace(&mut span, around) != around {
                phase = phases::path(meta, span).map(|path| path.as_str().into());
                step = phases::step(meta, span);
            }
            table.row([
                (&key).into(),
                event.seq.into(),
                event.time_us.into(),
                pools.get(&event.shape.pool).into(),
                (&kinds[event.shape.kind as usize]).into(),
                event.shape.size_bytes.into(),
                event.shape.block_bytes.into(),
                event.totals.allocated_bytes.into(),
                event.totals.active_bytes().into(),
                event.totals.reserved_bytes.into(),
                bits(event.address),
                event.thread.into(),
                bits(event.stream),
                event.stack.map(|stack| stack.0).into(),
                phase.as_ref().into(),
                step.into(),
            ])?;
        }
    }
    table.finish()
}

/// One row for each selected sample. Its devices are summed.
pub fn samples(
    trace: &Trace,
    key: &str,
    filter: &Filter,
    out: impl Write + Send,
) -> io::Result<()> {
    let columns = [
        ("trace", Text),
        ("seq", Drifting),
        ("time_us", Drifting),
        ("rss_bytes", Integer),
        ("cgroup_used_bytes", Integer),
        ("cgroup_limit_bytes", Integer),
        ("machine_used_bytes", Integer),
        ("machine_available_bytes", Integer),
        ("machine_total_bytes", Integer),
        ("device_used_bytes", Integer),
        ("device_total_bytes", Integer),
    ];
    let mut table = Table::new(out, columns)?;
    for (at, sample) in trace.meta().samples.iter().filter(|(at, _)| filter.matches_note(at)) {
        table.row([
            key.into(),
            at.seq.into(),
            at.time_us.into(),
            sample.rss_bytes.into(),
            sample.cgroup_used_bytes.into(),
            sample.cgroup_limit_bytes.into(),
            sample.machine_used_bytes.into(),
            sample.machine_available_bytes.into(),
            sample.machine_total_bytes.into(),
            sample.devices.iter().map(|d| d.used_bytes).reduce(u64::saturating_add).into(),
            sample.devices.iter().map(|d| d.total_bytes).reduce(u64::saturating_add).into(),
        ])?;
    }
    table.finish()
}

/// One row for each frame of each stack. `resolved` is [`Stacks::all`] of the trace.
pub fn stacks(
    trace: &Trace,
    key: &str,
    resolved: &Stacks,
    out: impl Write + Send,
) -> io::Result<()> {
    let columns = [
        ("trace", Text),
        ("stack_id", Integer),
        ("depth", Integer),
        ("function", Text),
        ("file", Text),
        ("line", Integer),
        ("module", Text),
        ("is_site", Boolean),
        ("site", Text),
    ];
    let mut table = Table::new(out, columns)?;
    let mut ids: Vec<_> = trace.meta().stacks.keys().copied().collect();
    ids.sort_unstable();
    for id in ids {
        let site = ByteArray::from(resolved.name(Some(id)).as_str());
        for (depth, frame) in resolved.frames(Some(id)).enumerate() {
            table.row([
                key.into(),
                id.0.into(),
                (depth as u64).into(),
                frame.function_label().as_str().into(),
                frame.file.as_deref().into(),
                frame.line.into(),
                frame.module.as_deref().into(),
                Cell::Boolean(resolved.own_index(Some(id)) == Some(depth)),
                (&site).into(),
            ])?;
        }
    }
    table.finish()
}

/// One row for each pool of the whole trace, whatever the filter; or one with no pool.
pub fn runs(
    trace: &Trace,
    key: &str,
    summary: &TraceSummary,
    out: impl Write + Send,
) -> io::Result<()> {
    let columns = [
        ("trace", Text),
        ("path", Text),
        ("command", Text),
        ("labels", Text),
        ("pid", Integer),
        ("start_unix_us", Integer),
        ("status", Text),
        ("error_type", Text),
        ("failed_phase", Text),
        ("events", Integer),
        ("lost_events", Integer),
        ("has_every_event", Boolean),
        ("pool", Text),
        ("allocations", Integer),
        ("frees", Integer),
        ("ooms", Integer),
        ("peak_allocated_bytes", Integer),
        ("peak_active_bytes", Integer),
        ("peak_reserved_bytes", Integer),
        ("final_allocated_bytes", Integer),
        ("final_reserved_bytes", Integer),
        ("peak_seq", Integer),
        ("stack_interval_bytes", Integer),
    ];
    let (mut table, meta) = (Table::new(out, columns)?, trace.meta());
    let command = Some(text::shell_command(&meta.process.command)).filter(|line| !line.is_empty());
    let is_whole =
        meta.gaps.is_empty() && trace.damage().is_empty() && trace.detail_begins().is_none();
    let none = summary.pools.is_empty().then_some(None);
    for pool in summary.pools.iter().map(Some).chain(none) {
        let declared = pool.and_then(|pool| meta.all_pools().find(|own| own.name == pool.name));
        let interval_bytes = match declared.map(|own| own.stacks) {
            Some(StackMode::Sampled { interval_bytes }) => Some(interval_bytes),
            _ => None,
        };
        table.row([
            key.into(),
            trace.path().to_string_lossy().as_ref().into(),
            command.as_deref().into(),
            serde_json::to_string(&meta.labels)?.as_str().into(),
            meta.process.pid.into(),
            meta.process.start_unix_us.into(),
            summary.outcome.status.name().into(),
            summary.outcome.error_type.as_deref().into(),
            summary.outcome.failed_phase.as_deref().into(),
            summary.events.into(),
            summary.lost_events.into(),
            Cell::Boolean(is_whole && !pool.is_some_and(|pool| pool.estimated)),
            pool.map(|pool| pool.name.as_str()).into(),
            pool.map(|pool| pool.allocations).into(),
            pool.map(|pool| pool.frees).into(),
            pool.map(|pool| pool.ooms).into(),
            pool.and_then(|pool| pool.peak_allocated_bytes).into(),
            pool.and_then(|pool| pool.peak_active_bytes).into(),
            pool.and_then(|pool| pool.peak_reserved_bytes).into(),
            pool.and_then(|pool| pool.final_allocated_bytes).into(),
            pool.and_then(|pool| pool.final_reserved_bytes).into(),
            pool.and_then(|pool| pool.peak_seq).into(),
            interval_bytes.into(),
        ])?;
    }
    table.finish()
}
