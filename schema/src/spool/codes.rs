//! The codes that a batch has given to compact shapes. The sealer looks here for every event, so an
//! entry is one word, and the table is no larger than the program's variety of sizes needs.

use super::Slot;
use crate::Shape;

const FIRST_BITS: u32 = 9;
/// No shape key has bit 3 set, which marks the slots that are not compact.
const EMPTY: u64 = u64::MAX;

/// Open addressing. An entry is a shape key with its code in the top 16 bits.
pub struct Codes {
    entries: Vec<u64>,
    used: usize,
}

#[inline(always)]
fn first_place(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize
}

/// The code of `key`, or else where it belongs.
#[inline(always)]
fn find(entries: &[u64], key: u64) -> Result<u16, usize> {
    let mut index = first_place(key);
    loop {
        index &= entries.len() - 1;
        match entries[index] {
            entry if entry << 16 == key << 16 => return Ok((entry >> 48) as u16),
            EMPTY => return Err(index),
            _ => index += 1,
        }
    }
}

impl Default for Codes {
    fn default() -> Codes {
        Codes { entries: vec![EMPTY; 1 << FIRST_BITS], used: 0 }
    }
}

impl Codes {
    pub fn clear(&mut self) {
        self.entries.fill(EMPTY);
        self.used = 0;
    }

    /// True once the table is too large for the nearest cache.
    #[inline(always)]
    pub fn is_large(&self) -> bool {
        self.entries.len() > 4096
    }

    /// Where the search for `key` begins.
    #[inline(always)]
    pub fn first_entry(&self, key: u64) -> *const u64 {
        self.entries.as_ptr().wrapping_add(first_place(key) & (self.entries.len() - 1))
    }

    /// Fills `codes` for these slots. New shapes are added to `shapes`.
    #[inline(never)]
    pub fn assign(&mut self, slots: &[Slot], codes: &mut [u16], shapes: &mut Vec<Shape>) {
        let mut entries = &self.entries[..];
        for (&slot, code) in slots.iter().zip(codes) {
            *code = match find(entries, slot.shape_key()) {
                Ok(code) => code,
                Err(place) => {
                    let code = self.insert(place, slot, shapes);
                    entries = &self.entries;
                    code
                }
            };
        }
    }

    /// Adds a slot's shape to `shapes`, and its code in the place that [`find`] gave.
    #[inline(never)]
    fn insert(&mut self, index: usize, slot: Slot, shapes: &mut Vec<Shape>) -> u16 {
        let code = shapes.len() as u16;
        shapes.push(slot.shape());
        self.entries[index] = slot.shape_key() | u64::from(code) << 48;
        self.used += 1;
        if self.used * 3 > self.entries.len() {
            let larger = vec![EMPTY; self.entries.len() * 2];
            for entry in std::mem::replace(&mut self.entries, larger) {
                if let (false, Err(index)) =
                    (entry == EMPTY, find(&self.entries, entry << 16 >> 16))
                {
                    self.entries[index] = entry;
                }
            }
        }
        code
    }
}
