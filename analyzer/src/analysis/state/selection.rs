//! Filters applied to blocks: a block is selected if the event that allocated it is.

use std::ops::Range;

use poolscope_schema::note::Block;
use poolscope_schema::{Event, Kind, PoolId, Shape};

use crate::analysis::moment::first_seq_after;
use crate::scan::{Filter, FilterArgs};
use crate::trace::Trace;
use crate::{Error, Result};

/// The default selects every block.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// `None` if there is no filter. Its times have become sequence ids, since blocks keep none.
    filter: Option<Filter>,
    /// The filter asks when a block was allocated.
    needs_origin: bool,
    description: String,
}

impl Selection {
    pub fn new(trace: &Trace, args: &FilterArgs) -> Result<Selection> {
        if args.kind.iter().any(|&kind| kind != Kind::Allocate) {
            return Err(Error::usage(
                "here filters select blocks by their allocation, so no other kind can match",
                "leave out --kind",
            ));
        }
        // This refuses a time that the trace does not record.
        args.resolve(trace, None)?;
        let seqs: Range<u64> = args.time.as_ref().map_or(0..u64::MAX, |time| {
            let from = time.start().checked_sub(1).map_or(0, |t| first_seq_after(trace, t));
            from..first_seq_after(trace, *time.end())
        });
        let filter = FilterArgs { time: None, ..args.clone() }.resolve(trace, None)?;
        Ok(Selection {
            filter: (!args.is_empty()).then(|| filter.only_seqs(seqs)),
            needs_origin: args.seq.is_some()
                || args.time.is_some()
                || args.step.is_some()
                || !args.phase.is_empty(),
            description: args.describe(),
        })
    }

    /// The filters in words; `None` if every block is selected.
    pub fn description(&self) -> Option<&str> {
        self.filter.as_ref().map(|_| self.description.as_str())
    }

    #[inline]
    pub fn takes(&self, block: &Block) -> bool {
        let Some(filter) = &self.filter else { return true };
        let allocation = Event {
            seq: block.seq.unwrap_or(0),
            shape: Shape::new(PoolId::default(), Kind::Allocate, block.size_bytes),
            thread: block.thread,
            stream: block.stream,
            ..Default::default()
        };
        (block.seq.is_some() || !self.needs_origin) && filter.matches(&allocation)
    }

    /// A free block has only a size and its segment's stream.
    pub fn takes_free(&self, size_bytes: u64, stream: Option<u64>) -> bool {
        self.takes(&Block { size_bytes, stream, ..Default::default() })
    }
}
