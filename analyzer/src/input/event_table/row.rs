//! One row of an event table as an event, and how it is packed while it waits.

use poolscope_schema::{Event, Flags, Kind, PoolId, Shape, Totals};

use crate::input::fault::Result;
use crate::input::text::{Row, Table};

pub const REQUIRED: [&str; 6] =
    ["Allocator_Instance", "Is_Allocate", "Seq_ID", "Req_Size", "Cur_Alloc", "Cur_Rsrv"];
/// What `poolscope table --columns` can add, as far as a row alone can give it back.
const OPTIONAL: [&str; 8] =
    ["Cur_Active", "Block_Size", "Address", "Time_us", "Thread", "Stream", "Device_Free", "Flags"];
const FLAGS: [(&str, Flags); 6] = [
    ("realloc", Flags::REALLOC),
    ("pending", Flags::PENDING),
    ("uncounted", Flags::UNCOUNTED),
    ("inferred", Flags::INFERRED),
    ("expandable", Flags::EXPANDABLE),
    ("small", Flags::SMALL),
];

/// Where the table has each column.
pub struct Columns {
    pub required: [usize; 6],
    optional: [Option<usize>; 8],
}

impl Columns {
    pub fn find(table: &Table) -> Result<Columns> {
        let mut required = [0; 6];
        for (index, name) in required.iter_mut().zip(REQUIRED) {
            *index = table.find(name).ok_or_else(|| {
                let help = format!("an event table has the columns {}", REQUIRED.join(", "));
                table.header().fault(format!("the header has no column `{name}`"), help)
            })?;
        }
        Ok(Columns { required, optional: OPTIONAL.map(|name| table.find(name)) })
    }

    pub fn has_block_sizes(&self) -> bool {
        self.optional[1].is_some()
    }

    /// The event's `seq` is the row's id, whatever that means in this table.
    pub fn read(&self, table: &Table, row: &Row, pool: PoolId) -> Result<Event> {
        let [_, kind, id, size, allocated, reserved] = self.required;
        let [active, block, address, time, thread, stream, device_free, flags] = self.optional;
        let optional = |column: Option<usize>| column.map_or(Ok(None), |c| count(table, row, c));
        let needed = |column| {
            count(table, row, column)?.ok_or_else(|| table.bad_cell(row, column, "has no value"))
        };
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
        let named = flags.map_or("", |column| row.cell(column));
        let flags = FLAGS.iter().fold(Flags::NONE, |all, f| all.with(f.1, named.contains(f.0)));
        let (seq, size_bytes, allocated_bytes) = (needed(id)?, needed(size)?, needed(allocated)?);
        let block_bytes = optional(block)?.unwrap_or(size_bytes);
        let pending_bytes = optional(active)?.unwrap_or(0).saturating_sub(allocated_bytes);
        Ok(Event {
            seq,
            shape: Shape { pool, kind, flags, size_bytes, block_bytes },
            totals: Totals {
                allocated_bytes,
                pending_bytes,
                reserved_bytes: count(table, row, reserved)?,
            },
            address: optional(address)?,
            time_us: optional(time)?,
            thread: optional(thread)?.map(|id| id as u32),
            stream: optional(stream)?,
            device_free_bytes: optional(device_free)?,
            ..Default::default()
        })
    }
}

pub fn hexadecimal(cell: &str) -> Option<u64> {
    u64::from_str_radix(cell.strip_prefix("0x")?, 16).ok()
}

fn count(table: &Table, row: &Row, column: usize) -> Result<Option<u64>> {
    if let Some(number) = hexadecimal(row.cell(column)) {
        return Ok(Some(number));
    }
    match table.number(row, column)? {
        None => Ok(None),
        Some((amount, "")) if amount.is_whole() && amount.times(1).is_some() => Ok(amount.times(1)),
        Some(_) => Err(table.bad_cell(row, column, "is not a whole number, zero or more")),
    }
}

pub const WORDS: usize = 13;
const ABSENT: u64 = u64::MAX;

/// The row's place comes first, so packed rows sort as they stood.
pub fn pack(index: u64, event: &Event) -> [u64; WORDS] {
    let Event { seq, shape, totals, address, time_us, thread, stream, device_free_bytes, .. } =
        *event;
    let small = u64::from_le_bytes([shape.pool.0, shape.kind as u8, shape.flags.0, 0, 0, 0, 0, 0]);
    let (allocated, pending) = (totals.allocated_bytes, totals.pending_bytes);
    let known = [index, small, seq, shape.size_bytes, shape.block_bytes, allocated, pending];
    let thread = thread.map(u64::from);
    let optional = [totals.reserved_bytes, address, time_us, thread, stream, device_free_bytes];
    std::array::from_fn(|word| match known.get(word) {
        Some(&value) => value,
        None => optional[word - known.len()].unwrap_or(ABSENT),
    })
}

pub fn unpack(words: [u64; WORDS]) -> Event {
    let [_, small, seq, size_bytes, block_bytes, allocated_bytes, pending_bytes, optional @ ..] =
        words;
    let [reserved_bytes, address, time_us, thread, stream, device_free_bytes] =
        optional.map(|word| (word != ABSENT).then_some(word));
    let [pool, kind, flags, ..] = small.to_le_bytes();
    let (pool, kind, flags) = (PoolId(pool), Kind::ALL[usize::from(kind)], Flags(flags));
    Event {
        seq,
        shape: Shape { pool, kind, flags, size_bytes, block_bytes },
        totals: Totals { allocated_bytes, pending_bytes, reserved_bytes },
        address,
        time_us,
        thread: thread.map(|id| id as u32),
        stream,
        device_free_bytes,
        ..Default::default()
    }
}
