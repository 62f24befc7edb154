//! Boils a heap's events down to a script for the player, in a temporary file.

mod builder;
mod order;
mod seats;
mod slots;
mod touches;

use std::fs::File;
use std::io::{self, Write};

use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Columns, Fact, PoolId};

use super::op::Op;
use crate::analysis::process::heap::HeapSurvey;
use crate::analysis::state::sum;
use crate::scan::Progress;
use crate::trace::Trace;
use crate::{Error, Result};
use builder::{Builder, Stop};

/// A place at which the player reports.
#[derive(Debug, Clone, Copy, Default)]
pub struct Mark {
    pub time_us: u64,
    /// How many events come before it.
    pub events: u64,
    /// What the process held outside the replayed blocks' heap.
    pub outside_bytes: u64,
    /// The recorded RSS without the recorder, if a level stands here.
    pub recorded_bytes: Option<u64>,
}

pub struct Script {
    pub file: File,
    pub marks: Vec<Mark>,
    pub counts: Counts,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub events: u64,
    pub allocations: u64,
    /// The most blocks that are live at once, or a few more.
    pub slots: u32,
    /// The most threads at once, and how many there were in all.
    pub seats: u32,
    pub threads: u64,
    pub is_crowded: bool,
    /// The most that the live blocks have touched at once.
    pub touched_bytes: u64,
    pub fitted_bytes: u64,
    /// Blocks that were live where a budget's cut left the events, and are allocated afresh.
    pub relaid_bytes: u64,
    /// Blocks from before the events of which only the total is known.
    pub unknown_bytes: u64,
}

impl Script {
    /// A script in which the player only reports once.
    pub fn empty() -> Result<Script> {
        let mut bytes = Vec::new();
        Op::Mark.encode(&mut bytes);
        let mut file = scratch_file()?;
        file.write_all(&bytes).map_err(scratch_error)?;
        Ok(Script { file, marks: vec![Mark::default()], counts: Counts::default() })
    }

    pub fn of(
        trace: &Trace,
        pool: PoolId,
        survey: &HeapSurvey,
        progress: &Progress,
    ) -> Result<Script> {
        let begins = trace.detail_begins().unwrap_or(0);
        let mut builder = Builder::new(trace, pool, survey, scratch_file()?);
        builder.open(trace, begins)?;

        let uses = trace.meta().facts.iter().filter_map(|(at, fact)| match fact {
            Fact::HeapUse(used) => Some((at.seq, Stop::Use(*at, *used))),
            _ => None,
        });
        let levels = survey.levels.iter().map(|level| (level.seq, Stop::Level(level)));
        let mut stops: Vec<(u64, Stop)> = uses.chain(levels).collect();
        stops.sort_by_key(|(seq, stop)| (*seq, stop.time_us()));

        let (mut stops, mut decoder) = (stops.into_iter().peekable(), ChunkDecoder::default());
        let columns = Columns::ADDRESS | Columns::THREAD | Columns::TIME;
        for piece in trace.pieces().iter().filter(|piece| piece.seqs.start >= begins) {
            let Some(batch) = trace.batch(piece, columns, &mut decoder) else { continue };
            let mut from = 0;
            loop {
                let stop = stops.next_if(|stop| stop.0 < piece.seqs.end);
                let to = stop.as_ref().map_or(batch.len(), |stop| batch.index_of(stop.0)).max(from);
                builder.events(batch, std::mem::replace(&mut from, to)..to);
                let Some((_, stop)) = stop else { break };
                builder.stop(stop);
            }
            builder.check()?;
            progress.advance(trace.summary(piece).pool(pool).map_or(0, |own| sum(own.counts)));
        }
        stops.for_each(|(_, stop)| builder.stop(stop));
        builder.finish()
    }
}

fn scratch_file() -> Result<File> {
    // Without a name, the file goes with this process however that ends.
    tempfile::tempfile().map_err(scratch_error)
}

fn scratch_error(cause: io::Error) -> Error {
    Error::write(&std::env::temp_dir(), cause)
}
