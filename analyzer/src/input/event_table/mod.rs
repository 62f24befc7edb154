//! The six-column event table: Paddle's, and the one that `poolscope table` writes.
//!
//! Values are kept as recorded, so a table that is read and written again has the same rows. Whose
//! table it is shows only at its end, so the rows wait until then.

mod row;

use foldhash::HashMap;
use poolscope_schema::note::{Basis, Gap, Pool, Process};
use poolscope_schema::{Body, Event, Kind, PoolId, Totals};

use self::row::{Columns, REQUIRED, WORDS, hexadecimal};
use super::fault::{Fault, Result, quoted};
use super::options::Options;
use super::sink::{Sink, clipped};
use super::sorter::Sorter;
use super::source::Source;
use super::text::{Row, Table};

pub fn recognises(source: &Source, options: &Options) -> bool {
    let has_columns = |table: Table| {
        REQUIRED.iter().filter(|name| table.find(name).is_some()).count() >= REQUIRED.len() / 2
    };
    options.column.is_none() && Table::open(source.preview(), None).is_ok_and(has_columns)
}

/// An `Allocator_Instance`.
struct Instance {
    name: String,
    /// Paddle gives the address of its allocator object.
    is_number: bool,
    first_line: u64,
}

pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    let mut table = Table::open(source, options.decimal)?;
    let columns = Columns::find(&table)?;
    let [instance_column, .., reserved_column] = columns.required;
    let last_needed = columns.required.into_iter().max().unwrap_or(0);
    let mut instances: Vec<Instance> = Vec::new();
    let mut pools: HashMap<String, PoolId> = HashMap::default();
    let mut rows = Sorter::new();
    let (mut count, mut previous, mut ids_rise) = (0, None::<Event>, true);
    while let Some(row) = table.next_row(last_needed)? {
        let pool = match pools.get(row.cell(instance_column)) {
            Some(&pool) => pool,
            None => {
                let instance = instance(&table, &row, instance_column)?;
                let known = instances.iter().position(|known| known.name == instance.name);
                let index = u8::try_from(known.unwrap_or(instances.len()))
                    .map_err(|_| Fault::over_limit("the number of pools", PoolId::COUNT))?;
                if known.is_none() {
                    pools.insert(row.cell(instance_column).to_owned(), PoolId(index));
                    instances.push(instance);
                }
                PoolId(index)
            }
        };
        let event = columns.read(&table, &row, pool)?;
        // Paddle writes no last line end, so only the value shows a cut within the last number.
        if !table.row_was_ended() && previous.is_some_and(|previous| is_cut(&event, &previous)) {
            return Err(table.bad_cell(&row, reserved_column, "seems to be cut short"));
        }
        ids_rise &=
            event.seq < u64::MAX && previous.is_none_or(|previous| previous.seq < event.seq);
        rows.push(row::pack(count, &event))?;
        (count, previous) = (count + 1, Some(event));
    }
    if count == 0 {
        return Err(table
            .header()
            .fault("the table has no rows", "check that its writer finished"));
    }

    let has_numbers = instances.iter().any(|instance| instance.is_number);
    if let Some(odd) = instances.iter().find(|instance| has_numbers && !instance.is_number) {
        let (line, name) = (odd.first_line, quoted(&odd.name));
        sink.remark(format!("line {line} names a pool {name}, though other pools are numbers"))?;
    }
    let is_paddle = !ids_rise || has_numbers;
    sink.process(if is_paddle { "paddle-table" } else { "event-table" }, Process::default())?;
    write(rows, &instances, is_paddle, columns.has_block_sizes(), sink)
}

fn instance(table: &Table, row: &Row, column: usize) -> Result<Instance> {
    let cell = row.cell(column);
    let number = match table.number(row, column) {
        Ok(Some((amount, ""))) if amount.is_whole() => amount.times(1),
        _ if cell.is_empty() => return Err(table.bad_cell(row, column, "names no pool")),
        _ => None,
    };
    // `poolscope table` guards a name that a spreadsheet would take for a formula.
    let guarded = cell.strip_prefix('\'').filter(|name| name.starts_with(['=', '+', '-', '@']));
    Ok(Instance {
        name: number.map_or_else(|| clipped(guarded.unwrap_or(cell)), |number| number.to_string()),
        is_number: number.or(hexadecimal(cell)).is_some(),
        first_line: row.line,
    })
}

fn is_cut(last: &Event, previous: &Event) -> bool {
    let pair = last.totals.reserved_bytes.zip(previous.totals.reserved_bytes);
    last.shape.pool == previous.shape.pool
        && pair.is_some_and(|(now, before)| now < last.totals.allocated_bytes && now <= before / 5)
}

fn write(
    rows: Sorter<WORDS>,
    instances: &[Instance],
    is_paddle: bool,
    has_block_sizes: bool,
    sink: &mut Sink,
) -> Result<()> {
    // Pools were numbered in the order of their first rows, which is also how they get their ids.
    let mut allocated: Vec<u64> = Vec::new();
    let mut first_jump = None;
    rows.drain(|packed| {
        let mut event = row::unpack(packed);
        let (pool, after) = (event.shape.pool.index(), event.totals.allocated_bytes);
        if pool == allocated.len() {
            let allocated_bytes = match event.shape.kind {
                _ if is_paddle => after,
                Kind::Allocate => after.saturating_sub(event.shape.block_bytes),
                Kind::Free => after.saturating_add(event.shape.block_bytes),
                _ => after,
            };
            sink.pool(Pool {
                name: instances[pool].name.clone(),
                allocator: if is_paddle { "paddle".to_owned() } else { String::new() },
                basis: if is_paddle { Basis::Paddle } else { Basis::Reported },
                opening: Totals { allocated_bytes, ..event.totals },
                has_request_sizes: true,
                ..Default::default()
            })?;
            allocated.push(allocated_bytes);
        }
        let before = std::mem::replace(&mut allocated[pool], after);
        if is_paddle {
            return sink.event(Event { source_id: Some(event.seq), ..event });
        }
        let shape = &mut event.shape;
        if shape.kind == Kind::Allocate && !has_block_sizes {
            shape.block_bytes = after.saturating_sub(before).max(shape.size_bytes);
        }
        // Ids skip over the segment events that a table leaves out, so they prove no gap. A total
        // that its row does not explain is one. A free of an uncounted block moves none.
        let is_explained = before.wrapping_add(shape.allocated_change()) == after
            || (shape.kind == Kind::Free && before == after);
        first_jump = first_jump.or((!is_explained).then_some(event.seq));
        sink.event_at(event)
    })?;
    let cause = "the table's totals move by more than its rows explain".to_owned();
    first_jump.map_or(Ok(()), |seq| sink.note_at(seq, Body::Gap(Gap { events: None, cause })))
}
