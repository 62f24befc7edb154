//! A column whose value often stays the same from one event to the next.

use std::ops::Range;

use super::varint;
use crate::Error;

/// Stands for `None`, so this one value cannot be stored.
const UNKNOWN: u64 = u64::MAX;

/// The places where a column's value changes. Before the first, the value is `None`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Runs {
    changes: Vec<(u32, u64)>,
}

/// How a changed value is stored.
#[derive(Clone, Copy)]
pub(super) enum Coding {
    Value,
    Difference,
}

#[inline]
fn known(value: u64) -> Option<u64> {
    (value != UNKNOWN).then_some(value)
}

impl Runs {
    /// Sets the value from event `index` on. Indexes must rise from call to call.
    #[inline]
    pub fn set(&mut self, index: usize, value: Option<u64>) {
        let value = value.unwrap_or(UNKNOWN);
        if self.changes.last().map_or(UNKNOWN, |change| change.1) != value {
            self.changes.push((index as u32, value));
        }
    }

    /// Sets a value for each event from `first` on. Where they change cannot be guessed, so each is
    /// written as a change, and only a real one is kept.
    #[inline]
    pub(crate) fn set_each(
        &mut self,
        first: usize,
        values: impl ExactSizeIterator<Item = u64> + Clone,
    ) {
        let mut last = self.changes.last().map_or(UNKNOWN, |change| change.1);
        if values.clone().fold(0, |differs, value| differs | (value ^ last)) == 0 {
            return;
        }
        let mut end = self.changes.len();
        self.changes.resize(end + values.len(), (0, 0));
        let changes = &mut self.changes[..];
        for (index, value) in (first as u32..).zip(values) {
            changes[end] = (index, value);
            end += usize::from(std::mem::replace(&mut last, value) != value);
        }
        self.changes.truncate(end);
    }

    pub fn clear(&mut self) {
        self.changes.clear();
    }

    /// True if every value is `None`.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<u64> {
        let after = self.changes.partition_point(|change| change.0 as usize <= index);
        known(self.changes[..after].last()?.1)
    }

    /// The stretches of equal value that tile `range`.
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Option<u64>)> {
        let mut next = self.changes.partition_point(|change| change.0 as usize <= range.start);
        let mut start = range.start;
        std::iter::from_fn(move || {
            (start < range.end).then(|| {
                let value = self.changes[..next].last().and_then(|change| known(change.1));
                let end = self.changes.get(next).map_or(range.end, |c| range.end.min(c.0 as usize));
                next += 1;
                (std::mem::replace(&mut start, end)..end, value)
            })
        })
    }

    /// A reader for indexes that never fall, at constant cost for each.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { ahead: &self.changes, value: None }
    }

    pub(super) fn encode(&self, coding: Coding, out: &mut Vec<u8>) {
        let (mut next_index, mut last_value) = (0, UNKNOWN);
        let numbers = self.changes.iter().map(move |&(index, value)| {
            let stored = match coding {
                Coding::Value => value.wrapping_add(1),
                Coding::Difference => varint::zigzag(value.wrapping_sub(last_value)),
            };
            let unchanged = u64::from(index - next_index);
            (next_index, last_value) = (index + 1, value);
            [unchanged, stored]
        });
        varint::put(out, numbers);
    }

    pub(super) fn decode(
        &mut self,
        coding: Coding,
        mut bytes: &[u8],
        events: usize,
    ) -> Result<(), Error> {
        let (mut next_index, mut value) = (0u64, UNKNOWN);
        while !bytes.is_empty() {
            let index = next_index.saturating_add(varint::take_small(&mut bytes)?);
            if index >= events as u64 {
                return Err(Error::Malformed { what: "a run column" });
            }
            let stored = varint::take(&mut bytes)?;
            value = match coding {
                Coding::Value => stored.wrapping_sub(1),
                Coding::Difference => value.wrapping_add(varint::unzigzag(stored)),
            };
            self.changes.push((index as u32, value));
            next_index = index + 1;
        }
        Ok(())
    }
}

pub struct Cursor<'a> {
    ahead: &'a [(u32, u64)],
    value: Option<u64>,
}

impl Cursor<'_> {
    #[inline]
    pub fn at(&mut self, index: usize) -> Option<u64> {
        while let [(start, value), rest @ ..] = self.ahead
            && *start as usize <= index
        {
            (self.value, self.ahead) = (known(*value), rest);
        }
        self.value
    }
}
