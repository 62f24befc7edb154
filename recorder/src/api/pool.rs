//! The pool API, for people who write allocators.

use poolscope_schema::Kind;

use super::event::Event;
use super::table::{self, Text};

/// One allocator, by name. It is a small handle that any thread may copy and use.
///
/// Report an allocation after making it, and a free before its block can be reused. A process can
/// name 250 pools; any more share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pool(u32);

impl Pool {
    /// The pool of this name. The recorder keeps its totals: allocated from its blocks, and reserved
    /// from its segments, if it reports any.
    pub fn new(name: &str) -> Pool {
        Pool((table::get().pool)(Text::new(name), 0))
    }

    /// The pool of this name, which gives its own totals with [`Event::totals`]. It must report
    /// under the lock that guards them, so that they arrive in order.
    pub fn with_own_totals(name: &str) -> Pool {
        Pool((table::get().pool)(Text::new(name), 1))
    }

    pub fn report(&self, event: Event) {
        (table::get().event)(self.0, Some(&event));
    }

    pub fn allocate(&self, address: u64, bytes: u64) {
        self.report(Event::new(Kind::Allocate, address, bytes));
    }

    /// `block_bytes` is the size of the block as it was handed out.
    pub fn free(&self, address: u64, block_bytes: u64) {
        self.report(Event::new(Kind::Free, address, block_bytes));
    }

    /// A request for `bytes` could not be served.
    pub fn fail(&self, bytes: u64) {
        self.report(Event::new(Kind::Failed, 0, bytes));
    }

    /// The pool took a segment from the system.
    pub fn reserve(&self, address: u64, bytes: u64) {
        self.report(Event::new(Kind::SegmentReserved, address, bytes));
    }

    /// The pool gave a segment back.
    pub fn release(&self, address: u64, bytes: u64) {
        self.report(Event::new(Kind::SegmentReleased, address, bytes));
    }
}
