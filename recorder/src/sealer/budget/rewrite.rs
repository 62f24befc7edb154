//! Writes a trace again, smaller: its newest commits as they are, and before them only an outline,
//! checkpoints and the notes that fit.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::record::RecordKind;
use poolscope_schema::{Columns, StackId, Summary, decode_entries};

use super::fold::{Fold, Held};
use super::site_history::History;
use super::{censuses, heap_uses, tensor_facts, thin};
use crate::sealer::records::{self, Record};

/// The shares of the new file, in percent. Notes get what the others leave.
const EVENTS_PERCENT: u64 = 44;
const HISTORY_PERCENT: u64 = 10;
const CHECKPOINTS_PERCENT: u64 = 20;
const OUTLINES_PERCENT: u64 = 8;
const CENSUSES_PERCENT: u64 = 6;
const TENSOR_FACTS_PERCENT: u64 = 8;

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
    let (mut facts, mut outlines) = (Vec::new(), 0);
    for (index, record) in records.iter().enumerate().skip(1) {
        match record.kind() {
            RecordKind::CHUNK | RecordKind::OUTLINE => {
                let summary = Summary::decode(&record.payload(old)?).map_err(io::Error::other)?;
                match &mut whole {
                    Some(whole) => whole.merge(&summary),
                    None => whole = Some(summary.clone()),
                }
                outlines += usize::from(record.kind() == RecordKind::OUTLINE);
                summaries.extend((index < cut).then_some(summary));
            }
            kind @ (RecordKind::NOTES | RecordKind::PACKED_NOTES) if index < cut => {
                let entries =
                    decode_entries(kind, &record.payload(old)?).map_err(io::Error::other)?;
                notes.extend(entries.notes);
                facts.extend(entries.facts);
            }
            _ => {}
        }
    }
    let earlier = summaries.get(..outlines).unwrap_or(&summaries);
    let history = History::new(&mut facts, earlier, whole.as_ref());
    let mut fold = Fold::new(&mut notes, held, whole.as_ref(), censuses::highest(&facts), history);
    for_each_batch(old, dropped, Columns::ALL, |batch| fold.add(batch))?;

    let (history, earlier_stacks) = fold.history(share(HISTORY_PERCENT))?;
    let mut kept_stacks = fold.stacks();
    earlier_stacks.into_iter().for_each(|id| kept_stacks.add(Some(id), 0));
    let used_stacks = || {
        let mut used = kept_stacks.clone();
        for_each_batch(old, kept, Columns::STACK, |batch| {
            for (events, id) in batch.stack.spans(0..batch.len()) {
                used.add(id.map(|id| StackId(id as u32)), batch.shape(events.start).block_bytes);
            }
        })?;
        Ok(used)
    };
    let detail_begins = summaries.last().map_or(0, |summary| summary.end_seq);
    let (checkpoints, held) = fold.finish(detail_begins, share(CHECKPOINTS_PERCENT))?;
    let outlines = thin::outlines(summaries, share(OUTLINES_PERCENT));
    heap_uses::thin(&mut facts);
    tensor_facts::thin(&mut facts, share(TENSOR_FACTS_PERCENT))?;
    let censuses = censuses::fitted(&mut facts, share(CENSUSES_PERCENT))?;
    let facts = [thin::encode_facts(&facts)?, censuses, history].concat();
    let others_bytes = first.end
        + (facts.len() + checkpoints.len() + outlines.len()) as u64
        + (tail.end - tail.start);
    let notes = thin::notes(notes, plan.target_bytes.saturating_sub(others_bytes), &used_stacks)?;
    if others_bytes + notes.len() as u64 > plan.most_bytes {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }

    copy(old, first, new)?;
    [notes, facts, checkpoints, outlines].iter().try_for_each(|part| new.write_all(part))?;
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
