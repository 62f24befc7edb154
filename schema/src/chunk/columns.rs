//! The numbers of a chunk's columns, and sets of them.

use std::ops::BitOr;

use serde::{Deserialize, Serialize};

use super::Batch;
use super::runs::Coding;

pub(super) const SHAPES: u8 = 0;
pub(super) const CODES: u8 = 1;
pub(super) const CORRECTIONS: u8 = 2;
pub(super) const ADDRESSES: u8 = 3;
pub(super) const FIRST_RUNS: u8 = 4;
/// By run column: skipped ids, time, thread, stream, stack, private pool, source id, device free.
pub(super) const CODINGS: [Coding; 8] = {
    use Coding::{Difference, Value};
    [Difference, Difference, Value, Value, Value, Value, Difference, Value]
};

/// A set of optional columns. Sequence ids, shapes and totals are always decoded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns(u32);

impl Columns {
    pub const NONE: Columns = Columns(0);
    pub const ADDRESS: Columns = Columns(1 << ADDRESSES);
    pub const TIME: Columns = Columns(1 << 5);
    pub const THREAD: Columns = Columns(1 << 6);
    pub const STREAM: Columns = Columns(1 << 7);
    pub const STACK: Columns = Columns(1 << 8);
    pub const PRIVATE_POOL: Columns = Columns(1 << 9);
    pub const SOURCE_ID: Columns = Columns(1 << 10);
    pub const DEVICE_FREE: Columns = Columns(1 << 11);
    pub const ALL: Columns = Columns(0b1111_1110_1000);

    pub fn contains(self, other: Columns) -> bool {
        self.0 & other.0 == other.0
    }

    /// How many of these columns this build does not know.
    pub fn unknown(self) -> u32 {
        (self.0 >> (usize::from(FIRST_RUNS) + CODINGS.len())).count_ones()
    }

    pub(super) fn present_in(batch: &Batch) -> Columns {
        let runs = batch.runs().into_iter().zip(FIRST_RUNS..);
        let bits =
            runs.fold(0, |bits, (runs, number)| bits | u32::from(!runs.is_empty()) << number);
        let addresses = batch.addresses.iter().any(|&address| address != 0);
        Columns((bits | u32::from(addresses) << ADDRESSES) & Columns::ALL.0)
    }

    pub(super) fn wants(self, number: u8) -> bool {
        let always = !Columns::ALL.0;
        usize::from(number) < usize::from(FIRST_RUNS) + CODINGS.len()
            && (self.0 | always) >> number & 1 == 1
    }
}

impl BitOr for Columns {
    type Output = Columns;

    fn bitor(self, other: Columns) -> Columns {
        Columns(self.0 | other.0)
    }
}
