//! Writes a trace again, smaller: its newest commits as they are, and before them only an outline,
//! checkpoints and the notes that fit.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::record::RecordKind;
use poolscope_schema::{Columns, StackId, Summary, decode_notes};

use super::fold::{Fold, Held};
use super::thin;
use crate::sealer::records::{self, Record};

/// The shares of the new file, in percent. Notes get what the others leave.
const EVENTS_PERCENT: u64 = 50;
const CHECKPOINTS_PERCENT: u64 = 24;
const OUTLINES_PERCENT: u64 = 8;

pub struct Plan {
    /// How much of the old file to rewrite.
    pub covered_bytes: u64,
    pub target_bytes: u64,
    /// The rewrite fails rather than write more.
    pub most_bytes: u64,
}

pub fn rewrite(
    old: &File,
    mut new: &File,
    plan: &Plan,
    held: Option<Held>,
) -> io::Result<Option<Held>> {
    let share = |percent: u64| plan.target_bytes / 100 * percent;
    let records: Vec<Record> = records::walk(old, plan.covered_bytes).collect();
    // The cut is just before a progress record, so the new file has one whatever else is kept.
    let commits =
        || (0..records.len()).filter(|&index| records[index].kind() == RecordKind::PROGRESS);
    let fits =
        |&index: &usize| plan.covered_bytes - records[index].bytes.start <= share(EVENTS_PERCENT);
    let cut =
        commits().find(fits).or_else(|| commits().next_back()).ok_or(io::ErrorKind::InvalidData)?;
    let (first, dropped, kept) =
        (0..records[0].bytes.end, &records[1..cut.max(1)], &records[cut..]);
    let tail = kept[0].bytes.start..plan.covered_bytes;

    let (mut summaries, mut notes, mut whole) = (Vec::new(), Vec::new(), None::<Summary>);
    for (index, record) in records.iter().enumerate().skip(1) {
        match record.kind() {
            RecordKind::CHUNK | RecordKind::OUTLINE => {
                let summary = Summary::decode(&record.payload(old)?).map_err(io::Error::other)?;
                match &mut whole {
                    Some(whole) => whole.merge(&summary),
                    None => whole = Some(summary.clone()),
                }
                summaries.extend((index < cut).then_some(summary));
            }
            kind @ (RecordKind::NOTES | RecordKind::PACKED_NOTES) if index < cut => {
                notes.extend(decode_notes(kind, &record.payload(old)?).map_err(io::Error::other)?);
            }
            _ => {}
        }
    }
    let mut fold = Fold::new(&mut notes, held, whole.as_ref());
    for_each_batch(old, dropped, Columns::ALL, |batch| fold.add(batch))?;

    let checkpoint_stacks = fold.stacks();
    let used_stacks = || {
        let mut used = checkpoint_stacks.clone();
        for_each_batch(old, kept, Columns::STACK, |batch| {
            used.extend(
                batch.stack.spans(0..batch.len()).filter_map(|(_, id)| Some(StackId(id? as u32))),
            );
        })?;
        Ok(used)
    };
    let detail_begins = summaries.last().map_or(0, |summary| summary.end_seq);
    let (checkpoints, held) = fold.finish(detail_begins, share(CHECKPOINTS_PERCENT))?;
    let outlines = thin::outlines(summaries, share(OUTLINES_PERCENT));
    let others_bytes =
        first.end + (checkpoints.len() + outlines.len()) as u64 + (tail.end - tail.start);
    let notes = thin::notes(notes, plan.target_bytes.saturating_sub(others_bytes), &used_stacks)?;
    if others_bytes + notes.len() as u64 > plan.most_bytes {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }

    copy(old, first, new)?;
    [notes, checkpoints, outlines].iter().try_for_each(|part| new.write_all(part))?;
    copy(old, tail, new)?;
    // The rename must not reach the disk before the content does.
    new.sync_data()?;
    Ok(held)
}

fn for_each_batch(
    file: &File,
    records: &[Record],
    wanted: Columns,
    mut visit: impl FnMut(&poolscope_schema::Batch),
) -> io::Result<()> {
    let mut decoder = ChunkDecoder::default();
    for record in records.iter().filter(|record| record.kind() == RecordKind::CHUNK) {
        visit(decoder.decode(&record.payload(file)?, wanted).map_err(io::Error::other)?);
    }
    Ok(())
}

fn copy(mut from: &File, bytes: Range<u64>, mut to: &File) -> io::Result<()> {
    from.seek(SeekFrom::Start(bytes.start))?;
    io::copy(&mut from.take(bytes.end - bytes.start), &mut to).map(drop)
}
