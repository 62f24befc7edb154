//! Notes and facts as bytes. They share their records, and a reader steps over those that it does
//! not know.

use serde::{Deserialize, Serialize};

use crate::fact::{Fact, FactNote};
use crate::note::{Basis, Pool};
use crate::{Body, Note, PoolId, Totals, wire};

/// The numbers of two of a note's choices. That of facts follows the last variant of [`Body`].
const POOL_CHOICE: u32 = 1;
const FACT_CHOICE: u32 = 18;

/// What every note begins with: its id, time, thread and choice.
type Head = (u64, Option<u64>, Option<u32>, u32);

/// The content of one or more records of notes. Each list is in the order of the file.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Entries {
    pub notes: Vec<Note>,
    pub facts: Vec<FactNote>,
    /// How many were of a kind that this build does not know.
    pub unknown: u64,
    /// The pools whose note holds a choice that this build does not know. They are in `notes`, with
    /// what could be read of them.
    pub partly_known_pools: Vec<PoolId>,
}

impl Serialize for FactNote {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ((self.seq, self.time_us, self.thread, FACT_CHOICE), &self.fact).serialize(serializer)
    }
}

/// The fields of a [`Pool`] that can be read whatever its basis and its mode of stacks are.
#[derive(Deserialize)]
struct PoolStart {
    id: PoolId,
    name: String,
    allocator: String,
    _basis: u32,
    opening: Totals,
    has_request_sizes: bool,
}

impl Entries {
    /// Takes in the bytes of one note or fact.
    pub(crate) fn read(&mut self, bytes: &[u8]) {
        let what = "a note";
        if let Ok(note) = wire::read(bytes, what) {
            self.notes.push(note);
        } else if let Ok(((seq, time_us, thread, FACT_CHOICE), fact)) =
            wire::read::<(Head, Fact)>(bytes, what)
        {
            self.facts.push(FactNote { seq, time_us, thread, fact });
        } else if let Ok(((seq, time_us, thread, POOL_CHOICE), start)) =
            wire::read::<(Head, PoolStart)>(bytes, what)
        {
            let PoolStart { id, name, allocator, opening, has_request_sizes, .. } = start;
            // The totals are whatever the chunks hold, and nothing more is assumed of them.
            let basis = Basis::Reported;
            let pool =
                Pool { id, name, allocator, basis, opening, has_request_sizes, ..Pool::default() };
            self.notes.push(Note { seq, time_us, thread, body: Body::Pool(Box::new(pool)) });
            self.partly_known_pools.push(id);
        } else {
            self.unknown += 1;
        }
    }
}
