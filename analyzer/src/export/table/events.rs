//! The event table. Pieces are formatted in parallel and written in order.

use std::borrow::Cow;
use std::io::{self, Write};

use poolscope_schema::{Batch, Columns, Flags, PoolId, Shape, Totals};

use super::Column;
use super::cells::{Cells, SLACK_BYTES, Text};
use crate::analysis::phases::{self, SpanIndex};
use crate::render::text;
use crate::scan::{Coverage, Filter, Progress, Scratch, map_in_order};
use crate::trace::{Piece, Trace};

/// The rows that wait to be written take about this much at most.
const BUFFERED_BYTES: usize = 96 << 20;
/// Names are cut to this many characters, since every row repeats them.
const MOST_NAME_CHARS: usize = 256;
/// No cell is longer than this: an escaped character takes at most ten bytes.
const MOST_CELL_BYTES: usize = 10 * MOST_NAME_CHARS + SLACK_BYTES;
/// Rows gather in a buffer of this size, which stays in the processor's nearest cache.
const STAGED_BYTES: usize = 4096;

const KINDS: [&str; 6] =
    ["Allocate", "Free", "Failed", "FreeCompleted", "SegmentReserved", "SegmentReleased"];
const FLAGS: [(Flags, &str); 6] = [
    (Flags::REALLOC, "realloc"),
    (Flags::PENDING, "pending"),
    (Flags::UNCOUNTED, "uncounted"),
    (Flags::INFERRED, "inferred"),
    (Flags::EXPANDABLE, "expandable"),
    (Flags::SMALL, "small"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Separator {
    Tab,
    Comma,
}

impl Separator {
    fn byte(self) -> u8 {
        if self == Separator::Tab { b'\t' } else { b',' }
    }

    fn cell(self, name: &str) -> String {
        let name = text::shorten(name, MOST_NAME_CHARS);
        Cow::into_owned(if self == Separator::Tab { text::tsv(&name) } else { text::csv(&name) })
    }
}

pub struct EventTable<'a> {
    trace: &'a Trace,
    filter: &'a Filter,
    columns: &'a [Column],
    separator: Separator,
    /// By pool id: its name as a cell, and whether its rows keep their source's ids.
    pools: Vec<(Text, bool)>,
    kinds: [Text; 6],
    longest_pool_bytes: usize,
    spans: SpanIndex,
}

#[derive(Default)]
struct Rows {
    text: Vec<u8>,
    count: u64,
}

/// The cell of a value that seldom changes from one row to the next. `None` has an empty cell.
#[derive(Default)]
struct Recent<T>(Option<T>, Text);

impl<T: PartialEq + Copy> Recent<T> {
    #[inline(always)]
    fn text(&mut self, value: Option<T>, write: impl FnOnce(T) -> String) -> &Text {
        if value != self.0 {
            self.change(value, write);
        }
        &self.1
    }

    #[cold]
    fn change(&mut self, value: Option<T>, write: impl FnOnce(T) -> String) {
        *self = Recent(value, Text::new(value.map(write).unwrap_or_default()));
    }
}

impl<'a> EventTable<'a> {
    pub fn new(
        trace: &'a Trace,
        filter: &'a Filter,
        columns: &'a [Column],
        separator: Separator,
    ) -> EventTable<'a> {
        let (mut pools, mut longest_pool_bytes) = (vec![Default::default(); PoolId::COUNT], 0);
        for pool in trace.meta().all_pools() {
            let keeps_ids = trace.meta().description(pool.id).allocator.pairs_events_by_source_id();
            let name = separator.cell(&pool.name);
            longest_pool_bytes = name.len().max(longest_pool_bytes);
            pools[pool.id.index()] = (Text::new(name), keeps_ids);
        }
        let by_span = columns.contains(&Column::Phase) || columns.contains(&Column::Step);
        let spans = if by_span { SpanIndex::new(trace.meta()) } else { SpanIndex::default() };
        let kinds = KINDS.map(Text::new);
        EventTable { trace, filter, columns, separator, pools, kinds, longest_pool_bytes, spans }
    }

    /// Writes a header and the rows, and returns how many rows. Without rows it writes nothing.
    pub fn write(&self, out: &mut dyn Write, progress: &Progress) -> io::Result<u64> {
        let pieces = self.filter.pieces(self.trace);
        progress.expect(pieces.len() as u64);
        let workers = BUFFERED_BYTES / (2 * poolscope_schema::chunk::MAX_EVENTS * self.row_bytes());
        let mut written = 0;
        let fill =
            |piece: &Piece, scratch: &mut Scratch, rows: &mut Rows| self.fill(piece, scratch, rows);
        map_in_order(pieces, workers, fill, |rows| {
            if written == 0 && rows.count > 0 {
                out.write_all(self.header().as_bytes())?;
            }
            written += rows.count;
            progress.advance(1);
            out.write_all(&rows.text)
        })?;
        Ok(written)
    }

    pub fn header(&self) -> String {
        let headings: Vec<&str> = self.columns.iter().map(|column| column.heading()).collect();
        headings.join(if self.separator == Separator::Tab { "\t" } else { "," }) + "\n"
    }

    /// A generous guess at the length of a row.
    fn row_bytes(&self) -> usize {
        let bytes = |column: &Column| match column {
            Column::Pool => 1 + self.longest_pool_bytes,
            Column::Phase => MOST_NAME_CHARS / 2,
            _ => 14,
        };
        self.columns.iter().map(bytes).sum::<usize>().max(1)
    }

    fn fill(&self, piece: &Piece, scratch: &mut Scratch, rows: &mut Rows) {
        rows.text.clear();
        rows.count = 0;
        if self.filter.coverage(piece) == Coverage::Nothing {
            return;
        }
        let needs = self.columns.iter().map(|column| column.needs());
        let columns: Columns = needs.fold(self.filter.columns(), |all, more| all | more);
        let Some(batch) = self.trace.batch(piece, columns, &mut scratch.decoder) else { return };
        if self.columns == Column::DEFAULT {
            // With each column as a constant, the compiler drops the choice among columns.
            self.append(
                batch,
                rows,
                #[inline(always)]
                |row| {
                    let [a, b, c, d, e, f] = Column::DEFAULT;
                    row.cell(a).cell(b).cell(c).cell(d).cell(e).cell(f);
                },
            );
        } else {
            self.append(batch, rows, |row| {
                _ = self.columns.iter().fold(row, |row, &c| row.cell(c))
            });
        }
    }

    /// Appends a row for each selected event of `batch`. `fill` writes its cells.
    fn append(&self, batch: &Batch, rows: &mut Rows, fill: impl Fn(&mut Row)) {
        let is_selected: Vec<bool> =
            batch.shapes().iter().map(|shape| self.filter.matches_shape(shape)).collect();
        let (mut room, mut length) =
            (vec![0; STAGED_BYTES + self.columns.len() * MOST_CELL_BYTES], 0);
        let (mut events, mut next_index) = (batch.totals(), 0);
        let (mut reserved, mut phase) = Default::default();
        let separator = self.separator.byte();
        for (indexes, first_seq) in
            self.filter.places(batch).into_iter().flat_map(|place| batch.seq_spans(place))
        {
            events.by_ref().take(indexes.start - next_index).for_each(drop);
            next_index = indexes.end;
            for (offset, &code) in batch.codes()[indexes.clone()].iter().enumerate() {
                let Some((shape, totals)) = events.next() else { break };
                if !is_selected[usize::from(code)] {
                    continue;
                }
                if length > STAGED_BYTES {
                    rows.text.extend(&room[..std::mem::take(&mut length)]);
                }
                let mut row = Row {
                    table: self,
                    batch,
                    index: indexes.start + offset,
                    seq: first_seq.saturating_add(offset as u64),
                    shape,
                    totals,
                    separator,
                    reserved: &mut reserved,
                    phase: &mut phase,
                    cells: Cells { room: &mut room, length },
                };
                fill(&mut row);
                length = row.cells.length;
                room[length - 1] = b'\n';
                rows.count += 1;
            }
        }
        rows.text.extend(&room[..length]);
    }
}

/// One event, on its way to becoming a row.
struct Row<'a> {
    table: &'a EventTable<'a>,
    batch: &'a Batch,
    index: usize,
    seq: u64,
    shape: &'a Shape,
    totals: Totals,
    separator: u8,
    reserved: &'a mut Recent<u64>,
    phase: &'a mut Recent<usize>,
    cells: Cells<'a>,
}

impl Row<'_> {
    /// Adds a cell, and a separator after it.
    #[inline(always)]
    fn cell(&mut self, column: Column) -> &mut Self {
        let Row { table, batch, index, seq, shape, totals, separator, .. } = *self;
        let (meta, cells) = (table.trace.meta(), &mut self.cells);
        let (pool_name, keeps_ids) = &table.pools[shape.pool.index()];
        let span = || table.spans.at(seq, batch.thread.get(index).map(|id| id as u32));
        match column {
            Column::Pool => cells.text(pool_name),
            Column::Kind => cells.text(&table.kinds[shape.kind as usize]),
            Column::Id if *keeps_ids => cells.number(batch.source_id.get(index).or(Some(seq))),
            Column::Id | Column::Event => cells.number(Some(seq)),
            Column::Size => cells.number(Some(shape.size_bytes)),
            Column::Allocated => cells.number(Some(totals.allocated_bytes)),
            Column::Reserved => {
                cells.text(self.reserved.text(totals.reserved_bytes, |n| n.to_string()))
            }
            Column::Active => cells.number(Some(totals.active_bytes())),
            Column::Block => cells.number(Some(shape.block_bytes)),
            Column::Address => match batch.addresses().get(index) {
                None | Some(0) => {}
                Some(&address) => cells.hexadecimal(address),
            },
            Column::Time => cells.number(batch.time_us.get(index)),
            Column::Thread => cells.number(batch.thread.get(index)),
            Column::Stream => cells.number(batch.stream.get(index)),
            Column::Phase => cells.text(self.phase.text(span(), |span| {
                table.separator.cell(&phases::path(meta, Some(span)).unwrap_or_default())
            })),
            Column::Step => cells.number(phases::step(meta, span())),
            Column::Stack => cells.number(batch.stack.get(index)),
            Column::PrivatePool => {
                let id = batch.private_pool.get(index);
                match id.and_then(|id| meta.private_pools.get(&(id as u32))) {
                    Some(name) => cells.bytes(table.separator.cell(name).as_bytes()),
                    None => cells.number(id),
                }
            }
            Column::Flags => {
                let set = FLAGS.iter().filter(|(flag, _)| shape.flags.has(*flag));
                cells.bytes(set.map(|(_, name)| *name).collect::<Vec<_>>().join(" ").as_bytes());
            }
            Column::DeviceFree => cells.number(batch.device_free_bytes.get(index)),
        }
        cells.bytes(&[separator]);
        self
    }
}

#[cfg(test)]
mod tests {
    use poolscope_schema::Event;

    use super::*;
    use crate::scan::testing::for_each_case;

    #[test]
    fn rows_are_the_selected_events_in_order() {
        let wide = Column::list(&["+address".into(), "time".into()]).unwrap();
        for_each_case(400, |case| {
            let columns = if case.random.one_in(2) { &wide } else { &Column::DEFAULT[..] };
            let (separator, between) =
                [(Separator::Tab, "\t"), (Separator::Comma, ",")][case.random.below(2) as usize];
            let cell = |value: Option<u64>| value.map_or(String::new(), |value| value.to_string());
            let plain = |event: &Event| {
                let cells = [
                    ["heap", "gpu:0"][event.shape.pool.index()].to_owned(),
                    format!("{:?}", event.shape.kind),
                    event.seq.to_string(),
                    event.shape.size_bytes.to_string(),
                    event.totals.allocated_bytes.to_string(),
                    cell(event.totals.reserved_bytes),
                    format!("{:#x}", event.address.unwrap()),
                    cell(event.time_us),
                ];
                cells[..columns.len()].join(between) + "\n"
            };
            let table = EventTable::new(&case.trace, &case.filter, columns, separator);
            let (mut text, selected) = (Vec::new(), case.selected());
            let rows = table.write(&mut text, &Progress::default()).unwrap();
            let header = selected.first().map(|_| table.header());
            let expected: String = header.into_iter().chain(selected.iter().map(plain)).collect();
            assert_eq!((rows, String::from_utf8(text).unwrap()), (selected.len() as u64, expected));
        });
    }
}
