//! The event table. Pieces are formatted in parallel and written in order.

use std::borrow::Cow;
use std::io::{self, Write};

use poolscope_schema::note::Basis;
use poolscope_schema::{Columns, Event, Flags, PoolId};

use super::Column;
use super::usual::{self, Cell};
use crate::analysis::phases::{self, SpanIndex};
use crate::render::text;
use crate::scan::{Coverage, Filter, Progress, Scratch, map_in_order};
use crate::trace::{Piece, Trace};

/// The rows that wait to be written take about this much at most.
const BUFFERED_BYTES: usize = 96 << 20;
/// Names are cut to this many characters, since every row repeats them.
const MOST_NAME_CHARS: usize = 256;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Separator {
    #[value(name = "tsv")]
    Tab,
    #[value(name = "csv")]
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
    pools: Vec<(String, bool)>,
    spans: SpanIndex,
    /// How rows start, where [`usual`] can write them.
    usual_starts: Option<Vec<[Cell; 6]>>,
}

#[derive(Default)]
struct Rows {
    text: Vec<u8>,
    count: u64,
}

/// Cells that seldom change from one row to the next.
#[derive(Default)]
struct Recent {
    reserved: (Option<u64>, String),
    phase: (Option<usize>, String),
}

impl<'a> EventTable<'a> {
    pub fn new(
        trace: &'a Trace,
        filter: &'a Filter,
        columns: &'a [Column],
        separator: Separator,
    ) -> EventTable<'a> {
        let mut pools = vec![(String::new(), false); PoolId::COUNT];
        for pool in &trace.meta().pools {
            pools[pool.id.index()] = (separator.cell(&pool.name), pool.basis == Basis::Paddle);
        }
        let by_span = columns.contains(&Column::Phase) || columns.contains(&Column::Step);
        let spans = if by_span { SpanIndex::new(trace.meta()) } else { SpanIndex::default() };
        let is_usual = columns == Column::DEFAULT && !pools.iter().any(|pool| pool.1);
        let usual_starts = if is_usual { row_starts(trace, separator) } else { None };
        EventTable { trace, filter, columns, separator, pools, spans, usual_starts }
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
            Column::Pool => 1 + self.pools.iter().map(|pool| pool.0.len()).max().unwrap_or(0),
            Column::Phase => MOST_NAME_CHARS / 2,
            _ => 14,
        };
        self.columns.iter().map(bytes).sum::<usize>().max(1)
    }

    fn fill(&self, piece: &Piece, scratch: &mut Scratch, rows: &mut Rows) {
        rows.text.clear();
        rows.count = 0;
        let coverage = self.filter.coverage(piece);
        if coverage == Coverage::Nothing {
            return;
        }
        let needs = self.columns.iter().map(|column| column.needs());
        let columns: Columns = needs.fold(self.filter.columns(), |all, more| all | more);
        let Some(batch) = self.trace.batch(piece, columns, &mut scratch.decoder) else { return };
        if let Some(starts) = &self.usual_starts {
            let (places, separator) = (self.filter.places(batch), self.separator.byte());
            let selected = |shape: &_| self.filter.matches_shape(shape);
            rows.count = usual::append(batch, &places, selected, starts, separator, &mut rows.text);
            return;
        }
        let mut recent = Recent::default();
        for event in batch.events() {
            let selected = match coverage {
                Coverage::Everything => self.filter.matches_shape(&event.shape),
                _ => self.filter.matches(&event),
            };
            if selected {
                self.row(&event, &mut recent, &mut rows.text);
                rows.count += 1;
            }
        }
    }

    #[inline]
    fn row(&self, event: &Event, recent: &mut Recent, out: &mut Vec<u8>) {
        let separator = self.separator.byte();
        let (meta, shape) = (self.trace.meta(), &event.shape);
        let (pool_name, keeps_ids) = &self.pools[shape.pool.index()];
        for column in self.columns {
            match column {
                Column::Pool => out.extend(pool_name.as_bytes()),
                Column::Kind => out.extend(KINDS[shape.kind as usize].as_bytes()),
                Column::Id => {
                    number(out, event.source_id.filter(|_| *keeps_ids).or(Some(event.seq)))
                }
                Column::Size => number(out, Some(shape.size_bytes)),
                Column::Allocated => number(out, Some(event.totals.allocated_bytes)),
                Column::Reserved => {
                    let bytes = event.totals.reserved_bytes;
                    if bytes != recent.reserved.0 {
                        recent.reserved = (bytes, bytes.map(|b| b.to_string()).unwrap_or_default());
                    }
                    out.extend(recent.reserved.1.as_bytes());
                }
                Column::Active => number(out, Some(event.totals.active_bytes())),
                Column::Block => number(out, Some(shape.block_bytes)),
                Column::Address => hexadecimal(out, event.address),
                Column::Time => number(out, event.time_us),
                Column::Thread => number(out, event.thread.map(u64::from)),
                Column::Stream => number(out, event.stream),
                Column::Phase => {
                    let span = self.spans.at(event.seq, event.thread);
                    if span != recent.phase.0 {
                        let path = phases::path(meta, span).unwrap_or_default();
                        recent.phase = (span, self.separator.cell(&path));
                    }
                    out.extend(recent.phase.1.as_bytes());
                }
                Column::Step => {
                    number(out, phases::step(meta, self.spans.at(event.seq, event.thread)))
                }
                Column::Stack => number(out, event.stack.map(|stack| stack.0.into())),
                Column::PrivatePool => {
                    match event.private_pool.and_then(|id| meta.private_pools.get(&id)) {
                        Some(name) => out.extend(self.separator.cell(name).as_bytes()),
                        None => number(out, event.private_pool.map(u64::from)),
                    }
                }
                Column::Flags => {
                    let set = FLAGS.iter().filter(|(flag, _)| shape.flags.has(*flag));
                    out.extend(set.map(|(_, name)| *name).collect::<Vec<_>>().join(" ").as_bytes());
                }
                Column::DeviceFree => number(out, event.device_free_bytes),
                Column::Event => number(out, Some(event.seq)),
            }
            out.push(separator);
        }
        if let Some(last) = out.last_mut() {
            *last = b'\n';
        }
    }
}

/// The first two cells of a row, by pool and kind. `None` if a pool's name is too long.
fn row_starts(trace: &Trace, separator: Separator) -> Option<Vec<[Cell; 6]>> {
    let (mut starts, between) =
        (vec![[Cell::EMPTY; 6]; PoolId::COUNT], char::from(separator.byte()));
    for pool in &trace.meta().pools {
        let name = separator.cell(&pool.name);
        for (start, kind) in starts[pool.id.index()].iter_mut().zip(KINDS) {
            *start = Cell::new(&format!("{name}{between}{kind}{between}"))?;
        }
    }
    Some(starts)
}

#[inline]
fn number(out: &mut Vec<u8>, value: Option<u64>) {
    if let Some(value) = value {
        out.extend(itoa::Buffer::new().format(value).as_bytes());
    }
}

fn hexadecimal(out: &mut Vec<u8>, value: Option<u64>) {
    let Some(value) = value else { return };
    out.extend(b"0x");
    let digits = (0..=(value | 1).ilog2() / 4).rev();
    out.extend(digits.map(|digit| b"0123456789abcdef"[(value >> (4 * digit) & 15) as usize]));
}

#[cfg(test)]
mod tests {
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
