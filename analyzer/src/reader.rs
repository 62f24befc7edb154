//! The library's public face: a narrow view of [`Trace`], which stays free to change.

#![deny(missing_docs)]

use std::io::Read;
use std::ops::{Bound, RangeBounds};
use std::path::Path;

use poolscope_schema::chunk::PoolSummary;
use poolscope_schema::fact::Description;
use poolscope_schema::note::{Pool, Process};
use poolscope_schema::{Columns, Event, FactNote, Note, PoolId};

use crate::trace::{Damage, Trace};
use crate::{Result, input};

/// One trace, or one file of another tool, open for reading. Threads can share it.
///
/// Damage does not fail a read: the damaged part is left out, and listed in [`Reader::damage`].
///
/// Files are mapped. So that one that shrinks gives [`Error::Changed`](crate::Error::Changed), the
/// first reader installs a handler for `SIGBUS`, which passes any other fault to the handler before it.
pub struct Reader(Trace, Vec<Pool>);

impl Reader {
    /// Opens a file of any format, told by its content. The trace of a killed or running process
    /// includes what its spool still holds.
    ///
    /// ```
    /// let error = poolscope::Reader::open("absent.pscope").err().unwrap();
    /// assert!(error.to_string().starts_with("cannot read absent.pscope"));
    /// assert_eq!(error.help(), "check the path and its permissions");
    /// ```
    pub fn open(path: impl AsRef<Path>) -> Result<Reader> {
        input::open(path.as_ref(), &input::Options::default()).map(Reader::of)
    }

    /// Reads a stream of any format, through a temporary file. Errors call it `name`.
    pub fn from_stream(name: impl AsRef<Path>, stream: impl Read) -> Result<Reader> {
        input::read(name.as_ref(), stream, &input::Options::default()).map(Reader::of)
    }

    fn of(trace: Trace) -> Reader {
        let pools = trace.meta().all_pools().cloned().collect();
        Reader(trace, pools)
    }

    /// Who made the trace.
    pub fn process(&self) -> &Process {
        &self.0.meta().process
    }

    /// The allocators whose events the trace holds. Pools of mappings come last.
    pub fn pools(&self) -> &[Pool] {
        &self.1
    }

    /// What a pool is: where its memory lies, what it holds, and which pool it draws from.
    pub fn description(&self, pool: PoolId) -> Description {
        self.0.meta().description(pool)
    }

    /// A pool's counts, peaks and totals over the whole trace; `None` if it has no events. This
    /// decodes nothing, and includes the events that a disk budget took.
    pub fn summary(&self, pool: PoolId) -> Option<&PoolSummary> {
        self.0.pool_summary(pool)
    }

    /// The id at which single events begin, if a disk budget took the earlier ones.
    pub fn detail_begins(&self) -> Option<u64> {
        self.0.detail_begins()
    }

    /// Visits the events with these sequence ids, in order.
    pub fn for_each_event(
        &self,
        seqs: impl RangeBounds<u64>,
        visit: impl FnMut(&Event),
    ) -> Result<()> {
        let start = match seqs.start_bound() {
            Bound::Included(&seq) => seq,
            Bound::Excluded(&seq) => seq.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match seqs.end_bound() {
            Bound::Included(&seq) => seq.saturating_add(1),
            Bound::Excluded(&seq) => seq,
            Bound::Unbounded => u64::MAX,
        };
        self.0.for_each_event(start..end, Columns::ALL, visit);
        self.0.check_unchanged()
    }

    /// The phases, marks, samples, stacks and gaps, in the file's order.
    pub fn notes(&self) -> impl Iterator<Item = Note> {
        self.0.notes()
    }

    /// Everything that is neither an event nor one of the [`notes`](Reader::notes).
    pub fn facts(&self) -> impl Iterator<Item = FactNote> {
        self.0.facts()
    }

    /// How many events, notes and other parts a newer poolscope wrote that this one does not know.
    /// They are left out of everything else.
    pub fn stepped_over(&self) -> u64 {
        self.0.stepped_over().count()
    }

    /// What could not be read. Ask after visiting events, since decoding can find more.
    pub fn damage(&self) -> Vec<Damage> {
        self.0.damage()
    }
}
