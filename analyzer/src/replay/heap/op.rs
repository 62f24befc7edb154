//! The operations of a script, and their bytes.
//!
//! An operation is one word: its kind (4 bits), a detail (8), a slot (28) and a value (24). A value
//! that does not fit follows in a word of its own. A script is read only by the executable that wrote it.

/// A slot holds a live block's address.
pub const MAX_SLOTS: u32 = 1 << 28;
const LONG_VALUE: u64 = (1 << 24) - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Malloc,
    Calloc,
    Realloc,
    /// With the alignment's power of two.
    Aligned(u8),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// Gets a block, and writes to each of its pages if `touches`.
    Ask {
        call: Call,
        slot: u32,
        bytes: u64,
        touches: bool,
    },
    Free {
        slot: u32,
    },
    /// Writes to a byte in each page of a range, and to its last byte if `ends_block`.
    Touch {
        slot: u32,
        offset: u64,
        bytes: u64,
        ends_block: bool,
    },
    /// The thread in this seat makes the calls that follow. It is started if need be.
    Switch {
        seat: u32,
    },
    /// The thread in this seat ends. It is not the current one.
    End {
        seat: u32,
    },
    Time {
        time_us: u64,
    },
    /// Reports the resident memory.
    Mark,
    Trim {
        pad_bytes: u64,
    },
    Tune {
        parameter: i32,
        value: i32,
    },
}

impl Op {
    /// The slot that it uses, if any.
    pub fn slot(&self) -> Option<u32> {
        match *self {
            Op::Ask { slot, .. } | Op::Free { slot } | Op::Touch { slot, .. } => Some(slot),
            _ => None,
        }
    }

    #[inline]
    pub fn encode(self, out: &mut Vec<u8>) {
        let (kind, detail, slot, value): (u64, u8, u32, u64) = match self {
            Op::Ask { call, slot, bytes, touches } => {
                let call = match call {
                    Call::Malloc => 0,
                    Call::Calloc => 1,
                    Call::Realloc => 2,
                    Call::Aligned(power) => 3 + power,
                };
                (u64::from(touches), call, slot, bytes)
            }
            Op::Free { slot } => (2, 0, slot, 0),
            Op::Touch { slot, offset, ends_block, .. } => (3, ends_block.into(), slot, offset),
            Op::Switch { seat } => (4, 0, seat, 0),
            Op::End { seat } => (5, 0, seat, 0),
            Op::Time { time_us } => (6, 0, 0, time_us),
            Op::Mark => (7, 0, 0, 0),
            Op::Trim { pad_bytes } => (8, 0, 0, pad_bytes),
            Op::Tune { parameter, value } => {
                (9, 0, 0, u64::from(parameter as u32) << 32 | u64::from(value as u32))
            }
        };
        let word =
            kind | u64::from(detail) << 4 | u64::from(slot) << 12 | value.min(LONG_VALUE) << 40;
        out.extend_from_slice(&word.to_ne_bytes());
        if value >= LONG_VALUE {
            out.extend_from_slice(&value.to_ne_bytes());
        }
        if let Op::Touch { bytes, .. } = self {
            out.extend_from_slice(&bytes.to_ne_bytes());
        }
    }

    /// Takes the next operation off `script`.
    #[inline(always)]
    pub fn decode(script: &mut &[u8]) -> Option<Op> {
        let word = take(script)?;
        let (detail, slot) = ((word >> 4) as u8, (word >> 12) as u32 % MAX_SLOTS);
        let value = if word >> 40 == LONG_VALUE { take(script)? } else { word >> 40 };
        Some(match word & 15 {
            kind @ (0 | 1) => {
                let call = match detail {
                    0 => Call::Malloc,
                    1 => Call::Calloc,
                    2 => Call::Realloc,
                    _ => Call::Aligned(detail - 3),
                };
                Op::Ask { call, slot, bytes: value, touches: kind == 1 }
            }
            2 => Op::Free { slot },
            3 => Op::Touch { slot, offset: value, bytes: take(script)?, ends_block: detail == 1 },
            4 => Op::Switch { seat: slot },
            5 => Op::End { seat: slot },
            6 => Op::Time { time_us: value },
            7 => Op::Mark,
            8 => Op::Trim { pad_bytes: value },
            9 => Op::Tune { parameter: (value >> 32) as i32, value: value as i32 },
            _ => return None,
        })
    }
}

#[inline(always)]
fn take(script: &mut &[u8]) -> Option<u64> {
    let (word, rest) = script.split_first_chunk()?;
    *script = rest;
    Some(u64::from_ne_bytes(*word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_come_back_as_they_were() {
        let (slot, mut ops) =
            (MAX_SLOTS - 1, vec![Op::Mark, Op::Tune { parameter: -8, value: -1 }]);
        for bytes in [0, LONG_VALUE - 1, LONG_VALUE, u64::MAX] {
            for call in [Call::Malloc, Call::Calloc, Call::Realloc, Call::Aligned(30)] {
                ops.push(Op::Ask { call, slot, bytes, touches: bytes % 2 == 0 });
            }
            ops.push(Op::Touch { slot, offset: bytes, bytes, ends_block: bytes == 0 });
            ops.extend([Op::Time { time_us: bytes }, Op::Trim { pad_bytes: bytes }]);
        }
        ops.extend([Op::Free { slot }, Op::Switch { seat: 7 }, Op::End { seat: 9 }]);
        let mut bytes = Vec::new();
        ops.iter().for_each(|op| op.encode(&mut bytes));
        let mut script = &bytes[..];
        assert!(std::iter::from_fn(|| Op::decode(&mut script)).eq(ops));
    }
}
