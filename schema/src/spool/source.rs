//! What reading a spool needs of it, whether it is mapped or was copied.

use std::ops::Range;

use super::Slot;

/// A spool, mapped or copied.
pub trait Source {
    /// A word of the header.
    fn word(&self, index: usize) -> u64;
    /// The slot at `position`, if it has been written in that position's lap.
    fn slot(&self, position: u64) -> Option<Slot>;
    /// The written slots at the start of `positions`. It may stop short of the last of them.
    fn slots(&self, positions: Range<u64>) -> impl Iterator<Item = Slot> {
        positions.map_while(|position| self.slot(position))
    }
    /// A hint that this will be read soon. It takes unsafe code, which this crate has none of.
    fn prefetch(&self, _: *const u64) {}
}
