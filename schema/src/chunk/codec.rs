//! A chunk's bytes: its summary, then columns, each a number, a length and one zstd frame.

use std::io;

use zstd::zstd_safe::{self, CCtx, DCtx};

use super::batch::Correction;
use super::columns::{ADDRESSES, CODES, CODINGS, CORRECTIONS, Columns, FIRST_RUNS, SHAPES};
use super::{Batch, BatchBuilder, MAX_EVENTS, Summary, addresses, varint};
use crate::record::{self, RecordKind};
use crate::{Error, Flags, Kind, PoolId, Shape, wire};

/// No column needs more than a correction's four numbers for every event.
const MAX_COLUMN_BYTES: usize = 40 * MAX_EVENTS;
/// zstd's levels. On columns that are mostly noise, entropy coding and a close search for matches
/// save little, and multiply the time to write and to read them.
const USUAL_LEVEL: i32 = 1;
const NOISE_LEVEL: i32 = -1000;
/// Far-flung addresses often repeat all the same, as those of a training step do.
const NOISE_ADDRESS_LEVEL: i32 = -12;
/// With more shapes than this, a chunk's shapes and codes count as noise.
const NOISE_SHAPES: usize = 4096;
/// Addresses count as noise if they take more bytes than this for every two events.
const NOISE_ADDRESS_BYTES: usize = 5;

#[derive(Default)]
pub struct ChunkEncoder {
    zstd: CCtx<'static>,
    column: Vec<u8>,
    packed: Vec<u8>,
}

impl ChunkEncoder {
    /// Appends `batch` to `out` as one record, unless it is empty.
    pub fn append(&mut self, batch: &Batch, out: &mut Vec<u8>) -> io::Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        record::append(out, RecordKind::CHUNK, |out| {
            wire::append_framed(out, &Summary::of(batch));
            self.column(SHAPES, batch, out, |column| encode_shapes(&batch.shapes, column))?;
            self.column(CODES, batch, out, |column| encode_codes(batch, column))?;
            self.column(CORRECTIONS, batch, out, |column| {
                encode_corrections(&batch.corrections, column)
            })?;
            self.column(ADDRESSES, batch, out, |column| addresses::encode(batch, column))?;
            for ((runs, coding), number) in batch.runs().into_iter().zip(CODINGS).zip(FIRST_RUNS..)
            {
                self.column(number, batch, out, |column| runs.encode(coding, column))?;
            }
            Ok(())
        })
    }

    fn column(
        &mut self,
        number: u8,
        batch: &Batch,
        out: &mut Vec<u8>,
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> io::Result<()> {
        self.column.clear();
        fill(&mut self.column);
        if self.column.is_empty() {
            return Ok(());
        }
        let level = match number {
            SHAPES | CODES if batch.shapes.len() > NOISE_SHAPES => NOISE_LEVEL,
            ADDRESSES if 2 * self.column.len() > NOISE_ADDRESS_BYTES * batch.len() => {
                NOISE_ADDRESS_LEVEL
            }
            _ => USUAL_LEVEL,
        };
        self.packed.clear();
        self.packed.reserve(zstd_safe::compress_bound(self.column.len()));
        let packed = self.zstd.compress(&mut self.packed, &self.column, level);
        packed.map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))?;
        out.push(number);
        out.extend((self.packed.len() as u32).to_le_bytes());
        out.extend(&self.packed);
        Ok(())
    }
}

/// Decodes chunks into one reused [`Batch`]. Keep one for each thread.
#[derive(Default)]
pub struct ChunkDecoder {
    zstd: DCtx<'static>,
    column: Vec<u8>,
    batch: Batch,
}

impl ChunkDecoder {
    /// Decodes the payload of a [`RecordKind::CHUNK`] record, and of its optional columns `wanted`.
    /// Events of kinds that this build does not know are left out, and their ids are skipped.
    pub fn decode(&mut self, mut payload: &[u8], wanted: Columns) -> Result<&Batch, Error> {
        let summary = Summary::decode(payload)?;
        wire::take_framed(&mut payload, "a chunk's summary")?;
        let events = summary.events.min(MAX_EVENTS as u64 + 1) as usize;
        let batch = &mut self.batch;
        batch.clear(summary.first_seq);
        batch.opening.extend(summary.pools.iter().map(|pool| (pool.pool, pool.opening)));

        let malformed = Error::Malformed { what: "a chunk's list of columns" };
        let (mut last_number, mut unknown_codes) = (None, Vec::new());
        while let Some((&number, rest)) = payload.split_first() {
            payload = rest;
            let packed = wire::take_framed(&mut payload, "a column")?;
            if last_number.replace(number) >= Some(number)
                || (number > CODES && batch.len() != events)
            {
                return Err(malformed);
            }
            if !wanted.wants(number) {
                continue;
            }
            inflate(&mut self.zstd, packed, MAX_COLUMN_BYTES, &mut self.column)?;
            match number {
                SHAPES => unknown_codes = decode_shapes(&self.column, batch)?,
                CODES => decode_codes(&self.column, events, batch)?,
                CORRECTIONS => decode_corrections(&self.column, batch)?,
                ADDRESSES => addresses::decode(&self.column, batch)?,
                _ => {
                    let index = usize::from(number - FIRST_RUNS);
                    batch.runs_mut()[index].decode(CODINGS[index], &self.column, events)?;
                }
            }
        }
        let skips_rise = batch.skipped.spans(0..events).map(|(_, skipped)| skipped).is_sorted();
        if batch.len() != events
            || !skips_rise
            || batch.seq(events - 1) != summary.end_seq - 1
            || batch.seq(0) != summary.first_seq
        {
            return Err(malformed);
        }
        if !unknown_codes.is_empty() {
            *batch = without(batch, &unknown_codes);
        }
        // A reader learns from the summary how many events it stepped over.
        if batch.len() as u64 + summary.unknown_events() != summary.events {
            return Err(malformed);
        }
        Ok(batch)
    }
}

/// `batch` without the events that have these codes, which are in rising order. What they did to the
/// totals shows at the next event of their pool.
#[cold]
fn without(batch: &Batch, codes: &[u16]) -> Batch {
    let mut builder = BatchBuilder::default();
    batch.opening.iter().for_each(|&(pool, totals)| builder.set_totals(pool, totals));
    for (event, code) in batch.events().zip(&batch.codes) {
        if codes.binary_search(code).is_err() {
            builder.skip_to(event.seq);
            builder.push(&event);
        }
    }
    let mut known = builder.batch().clone();
    known.addresses.truncate(batch.addresses.len());
    known
}

/// Decompresses one zstd frame that states its size, of at most `limit` bytes.
pub(crate) fn inflate(
    zstd: &mut DCtx,
    packed: &[u8],
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), Error> {
    let what = "compressed data";
    let bytes = zstd_safe::get_frame_content_size(packed)
        .ok()
        .flatten()
        .ok_or(Error::Malformed { what })?;
    if bytes > limit as u64 {
        return Err(Error::TooLarge { what, bytes, limit: limit as u64 });
    }
    out.clear();
    out.reserve(bytes as usize);
    zstd.decompress(out, packed).map(drop).map_err(|_| Error::Malformed { what })
}

fn encode_shapes(shapes: &[Shape], out: &mut Vec<u8>) {
    varint::put(out, [[shapes.len() as u64]]);
    out.extend(shapes.iter().map(|shape| shape.pool.0));
    out.extend(shapes.iter().map(|shape| shape.kind as u8));
    out.extend(shapes.iter().map(|shape| shape.flags.0));
    varint::put(out, shapes.iter().map(|shape| [shape.block_bytes]));
    let rounding = |shape: &Shape| shape.block_bytes.wrapping_sub(shape.size_bytes);
    varint::put(out, shapes.iter().map(|shape| [varint::zigzag(rounding(shape))]));
}

/// Returns the codes of the shapes whose kind this build does not know.
fn decode_shapes(mut bytes: &[u8], batch: &mut Batch) -> Result<Vec<u16>, Error> {
    let malformed = || Error::Malformed { what: "the shape column" };
    let count = varint::take(&mut bytes)?;
    if count > MAX_EVENTS as u64 {
        return Err(malformed());
    }
    let count = count as usize;
    let (fixed, mut bytes) = bytes.split_at_checked(3 * count).ok_or_else(malformed)?;
    let mut declared = [false; PoolId::COUNT];
    batch.opening.iter().for_each(|opening| declared[opening.0.index()] = true);
    let (pools, kinds, flags) = (&fixed[..count], &fixed[count..2 * count], &fixed[2 * count..]);
    batch.shapes.resize(count, Shape::default());
    for (shape, ((&pool, &kind), &flags)) in
        batch.shapes.iter_mut().zip(pools.iter().zip(kinds).zip(flags))
    {
        if !declared[usize::from(pool)] {
            return Err(malformed());
        }
        // Like a failure, an event of a later kind moves its pool's totals only by a correction.
        let kind = Kind::ALL.get(usize::from(kind)).unwrap_or(&Kind::Failed);
        (shape.pool, shape.kind, shape.flags) = (PoolId(pool), *kind, Flags(flags));
        shape.block_bytes = varint::take(&mut bytes)?;
    }
    for shape in &mut batch.shapes {
        let rounding = varint::unzigzag(varint::take_small(&mut bytes)?);
        shape.size_bytes = shape.block_bytes.wrapping_sub(rounding);
    }
    let is_unknown = |&kind: &u8| usize::from(kind) >= Kind::ALL.len();
    Ok(kinds
        .iter()
        .zip(0..=u16::MAX)
        .filter(|(kind, _)| is_unknown(kind))
        .map(|(_, code)| code)
        .collect())
}

/// All the low bytes, then all the high bytes if there are more than 256 shapes.
fn encode_codes(batch: &Batch, out: &mut Vec<u8>) {
    out.extend(batch.codes.iter().map(|&code| code as u8));
    if batch.shapes.len() > 256 {
        out.extend(batch.codes.iter().map(|&code| (code >> 8) as u8));
    }
}

fn decode_codes(bytes: &[u8], events: usize, batch: &mut Batch) -> Result<(), Error> {
    let malformed = Error::Malformed { what: "the code column" };
    let wide = batch.shapes.len() > 256;
    if events > MAX_EVENTS || bytes.len() != events << u8::from(wide) {
        return Err(malformed);
    }
    let (low, high) = bytes.split_at(events);
    if wide {
        batch
            .codes
            .extend(low.iter().zip(high).map(|(&low, &high)| u16::from_le_bytes([low, high])));
    } else {
        batch.codes.extend(low.iter().map(|&low| u16::from(low)));
    }
    let highest = batch.codes.iter().fold(0, |highest, &code| code.max(highest));
    if usize::from(highest) < batch.shapes.len() { Ok(()) } else { Err(malformed) }
}

fn encode_corrections(corrections: &[Correction], out: &mut Vec<u8>) {
    let mut next_index = 0;
    let numbers = corrections.iter().map(|correction| {
        let Correction { index, allocated, pending, reserved } = *correction;
        let uncorrected = u64::from(index - std::mem::replace(&mut next_index, index + 1));
        [uncorrected, varint::zigzag(allocated), varint::zigzag(pending), varint::zigzag(reserved)]
    });
    varint::put(out, numbers);
}

fn decode_corrections(mut bytes: &[u8], batch: &mut Batch) -> Result<(), Error> {
    let mut next_index = 0u64;
    while !bytes.is_empty() {
        let index = next_index.saturating_add(varint::take(&mut bytes)?);
        if index >= batch.len() as u64 {
            return Err(Error::Malformed { what: "the correction column" });
        }
        let mut difference = || varint::take(&mut bytes).map(varint::unzigzag);
        let (allocated, pending, reserved) = (difference()?, difference()?, difference()?);
        batch.corrections.push(Correction { index: index as u32, allocated, pending, reserved });
        next_index = index + 1;
    }
    Ok(())
}
