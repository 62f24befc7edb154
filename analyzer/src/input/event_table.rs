//! The six-column event table: Paddle's, and the one that `poolscope table` writes.
//!
//! Values are kept as recorded, so a table that is read and written again has the same rows.

use foldhash::HashMap;
use poolscope_schema::note::{Basis, Gap, Pool, Process};
use poolscope_schema::{Body, Event, Kind, PoolId, Shape, Totals};

use super::fault::{Fault, Result};
use super::sink::{Sink, clipped};
use super::sorter::Sorter;
use super::text::{Row, Table, number};

const COLUMNS: [&str; 6] =
    ["Allocator_Instance", "Is_Allocate", "Seq_ID", "Req_Size", "Cur_Alloc", "Cur_Rsrv"];

pub fn recognises(table: &Table) -> bool {
    COLUMNS.iter().filter(|name| table.find(name).is_some()).count() >= COLUMNS.len() / 2
}

/// Whose table it is shows only at its end, so rows wait in this form.
struct Stored {
    index: u64,
    pool: u64,
    kind: Kind,
    id: u64,
    size_bytes: u64,
    allocated_bytes: u64,
    reserved_bytes: Option<u64>,
}

impl Stored {
    fn pack(&self) -> [u64; 6] {
        let small =
            self.pool << 8 | (self.kind as u64) << 1 | u64::from(self.reserved_bytes.is_some());
        let reserved = self.reserved_bytes.unwrap_or(0);
        [self.index, small, self.id, self.size_bytes, self.allocated_bytes, reserved]
    }

    fn unpack([index, small, id, size_bytes, allocated_bytes, reserved]: [u64; 6]) -> Stored {
        let (pool, kind) = (small >> 8, Kind::ALL[usize::from(small as u8 >> 1)]);
        let reserved_bytes = (small & 1 == 1).then_some(reserved);
        Stored { index, pool, kind, id, size_bytes, allocated_bytes, reserved_bytes }
    }
}

pub fn import(mut table: Table, sink: &mut Sink) -> Result<()> {
    let mut columns = [0; 6];
    for (index, name) in columns.iter_mut().zip(COLUMNS) {
        *index = table.find(name).ok_or_else(|| {
            let help = format!("an event table has the columns {}", COLUMNS.join(", "));
            table.header().fault(format!("the header has no column `{name}`"), help)
        })?;
    }
    let last_needed = columns.into_iter().max().unwrap_or(0);

    let mut names: Vec<String> = Vec::new();
    let mut pools: HashMap<String, u64> = HashMap::default();
    let mut rows = Sorter::new();
    let mut previous: Option<Stored> = None;
    let mut ids_rise = true;
    while let Some(row) = table.next_row(last_needed)? {
        // `poolscope table` guards a name that a spreadsheet would take for a formula.
        let name = row.cell(columns[0]);
        let name =
            name.strip_prefix('\'').filter(|n| n.starts_with(['=', '+', '-', '@'])).unwrap_or(name);
        if !pools.contains_key(name) {
            if name.is_empty() {
                return Err(table.bad_cell(&row, columns[0], "names no pool"));
            }
            if names.len() == PoolId::COUNT {
                return Err(Fault::over_limit("the number of pools", PoolId::COUNT));
            }
            pools.insert(name.to_owned(), names.len() as u64);
            names.push(clipped(name));
        }
        let index = previous.as_ref().map_or(0, |previous| previous.index + 1);
        let stored = read(&table, &row, columns, index, pools[name])?;
        // Paddle writes no last line end, so only the value shows a cut within the last number.
        if !table.row_was_ended() && is_cut(&stored, previous.as_ref()) {
            return Err(table.bad_cell(&row, columns[5], "seems to be cut short"));
        }
        ids_rise &= stored.id < u64::MAX && previous.is_none_or(|previous| previous.id < stored.id);
        rows.push(stored.pack())?;
        previous = Some(stored);
    }
    if previous.is_none() {
        return Err(table
            .header()
            .fault("the table has no rows", "check that its writer finished"));
    }
    let is_paddle = !ids_rise || names.iter().any(|name| is_address(name));
    write(rows, &names, is_paddle, sink)
}

fn is_address(name: &str) -> bool {
    let hexadecimal = name.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16));
    number::is_numeric(name) || hexadecimal.is_some_and(|parsed| parsed.is_ok())
}

fn is_cut(last: &Stored, previous: Option<&Stored>) -> bool {
    let before = previous.filter(|p| p.pool == last.pool).and_then(|p| p.reserved_bytes);
    let pair = last.reserved_bytes.zip(before);
    pair.is_some_and(|(now, before)| now < last.allocated_bytes && now <= before / 5)
}

fn read(table: &Table, row: &Row, columns: [usize; 6], index: u64, pool: u64) -> Result<Stored> {
    let [_, kind, id, size, allocated, reserved] = columns;
    let optional = |column| match table.number(row, column)? {
        None => Ok(None),
        Some((amount, "")) if amount.is_whole() && amount.times(1).is_some() => Ok(amount.times(1)),
        Some(_) => Err(table.bad_cell(row, column, "is not a whole number, zero or more")),
    };
    let needed =
        |column| optional(column)?.ok_or_else(|| table.bad_cell(row, column, "has no value"));
    let word: String = row.cell(kind).chars().filter(|c| c.is_alphanumeric()).collect();
    let kind = match word.to_lowercase().as_str() {
        "allocate" | "alloc" | "true" | "1" => Kind::Allocate,
        "free" | "false" | "0" => Kind::Free,
        "failed" => Kind::Failed,
        "freecompleted" => Kind::FreeCompleted,
        "segmentreserved" => Kind::SegmentReserved,
        "segmentreleased" => Kind::SegmentReleased,
        _ => return Err(table.bad_cell(row, kind, "is neither `Allocate` nor `Free`")),
    };
    Ok(Stored {
        index,
        pool,
        kind,
        id: needed(id)?,
        size_bytes: needed(size)?,
        allocated_bytes: needed(allocated)?,
        reserved_bytes: optional(reserved)?,
    })
}

fn write(rows: Sorter<6>, names: &[String], is_paddle: bool, sink: &mut Sink) -> Result<()> {
    sink.process(if is_paddle { "paddle-table" } else { "event-table" }, Process::default())?;
    // Pools were numbered in the order of their first rows, which is also how they get their ids.
    let mut allocated: Vec<u64> = Vec::new();
    let mut is_partial = false;
    rows.drain(|packed| {
        let row = Stored::unpack(packed);
        let Stored { kind, size_bytes, allocated_bytes, reserved_bytes, .. } = row;
        let totals = Totals { allocated_bytes, pending_bytes: 0, reserved_bytes };
        let pool = PoolId(row.pool as u8);
        let mut shape = Shape::new(pool, kind, size_bytes);
        if pool.index() == allocated.len() {
            let allocated_bytes = match kind {
                _ if is_paddle => allocated_bytes,
                Kind::Allocate if row.id == 0 || allocated_bytes < size_bytes => 0,
                Kind::Allocate => allocated_bytes - size_bytes,
                Kind::Free => allocated_bytes.saturating_add(size_bytes),
                _ => allocated_bytes,
            };
            sink.pool(Pool {
                name: names[pool.index()].clone(),
                allocator: if is_paddle { "paddle".to_owned() } else { String::new() },
                basis: if is_paddle { Basis::Paddle } else { Basis::Reported },
                opening: Totals { allocated_bytes, ..totals },
                has_request_sizes: true,
                ..Default::default()
            })?;
            allocated.push(allocated_bytes);
        }
        let before = std::mem::replace(&mut allocated[pool.index()], allocated_bytes);
        if is_paddle {
            return sink.event(Event {
                shape,
                totals,
                source_id: Some(row.id),
                ..Default::default()
            });
        }
        // Ids skip over the segment events that the table leaves out, so they prove no gap. A
        // total that the row does not explain is one.
        match kind {
            Kind::Allocate => match allocated_bytes.checked_sub(before) {
                Some(block_bytes) if block_bytes >= size_bytes => shape.block_bytes = block_bytes,
                _ => is_partial = true,
            },
            Kind::Free => {
                is_partial |= before != allocated_bytes
                    && before.checked_sub(size_bytes) != Some(allocated_bytes);
            }
            _ => {}
        }
        sink.event_at(Event { seq: row.id, shape, totals, ..Default::default() })
    })?;
    if is_partial {
        let cause = "the table's totals move by more than its rows explain".to_owned();
        sink.note(Body::Gap(Gap { events: None, cause }))?;
    }
    Ok(())
}
