//! One slot of the ring: a data word, and a tag word that is written last.
//!
//! | Tag bits | Allocate (form 0), free (1) | Control (2) | Continuation (3) |
//! | --- | --- | --- | --- |
//! | 0-1 | lap | lap | lap |
//! | 2-3 | form | form | form |
//! | 4-7 | realloc (4), pool (5) | type | |
//! | 6-17 | block size minus request | argument (8-63) | 7 bytes of payload (8-63) |
//! | 18-41 | block size | | |
//! | 42-63 | thread | | |
//!
//! The data word of an allocation or a free is its address, with `ZEROED` and `ALIGNED` on top.

use serde::{Deserialize, Serialize};

use crate::{FactNote, Flags, Kind, Note, PoolId, Shape, StackId, wire};

const PAYLOAD_BYTES: usize = 15;
const SHAPE_BITS: u64 = (1 << 42) - 4;
/// No address that a program can use reaches this bit.
const ADDRESS_BITS: u32 = 62;
/// The flags from this bit on lie above the address.
const LOW_FLAGS: u32 = 6;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slot {
    pub data: u64,
    pub tag: u64,
}

/// What a slot says when it is not a heap event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    /// A position that was taken and not needed.
    Void,
    /// The time of the heap events that follow.
    Tick { time_us: u64 },
    /// A pool's reserved total moved by a wrapping difference: for the pool's next event, or if
    /// `late` for its last.
    Reserved { pool: PoolId, change: u64, late: bool },
    /// The stack of the heap event in the next slot.
    Stack(StackId),
    /// A [`RawEvent`] follows, in continuation slots.
    Event { bytes: usize },
    /// A [`Note`] or a [`FactNote`] follows, in continuation slots.
    Note { bytes: usize },
}

/// Any event, as its writer knows it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RawEvent {
    pub shape: Shape,
    /// 0 if unknown.
    pub address: u64,
    pub time_us: u64,
    pub thread: u32,
    pub stream: Option<u64>,
    pub stack: Option<StackId>,
    /// The pool's own totals after the event. Where they are `None`, the sealer keeps them.
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub private_pool: Option<u32>,
    pub device_free_bytes: Option<u64>,
    /// The event's id in the record that it was read from.
    pub source_id: Option<u64>,
}

impl RawEvent {
    pub const MAX_BYTES: usize = 128;

    /// Encodes without allocating.
    pub fn encode<'a>(&self, buffer: &'a mut [u8; RawEvent::MAX_BYTES]) -> &'a [u8] {
        let Shape { pool, kind, flags, size_bytes, block_bytes } = self.shape;
        let mut out = wire::Numbers::new(buffer);
        [pool.0, kind as u8, flags.0].into_iter().for_each(|byte| out.byte(byte));
        for number in [size_bytes, block_bytes, self.address, self.time_us, self.thread.into()] {
            out.number(number);
        }
        out.optional(self.stream);
        out.optional(self.stack.map(|stack| stack.0.into()));
        out.optional(self.allocated_bytes);
        out.optional(self.reserved_bytes);
        out.optional(self.private_pool.map(u64::from));
        out.optional(self.device_free_bytes);
        out.optional(self.source_id);
        out.finish()
    }
}

/// A note as it goes into the ring. Its `seq` is filled in when it comes out; until then it is 1
/// for a checkpoint's later parts, and otherwise 0.
pub fn encode_note(note: &Note) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::append(&mut bytes, note);
    bytes
}

/// A fact as it goes into the ring. Its `seq` is filled in when it comes out.
pub fn encode_fact(fact: &FactNote) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::append(&mut bytes, fact);
    bytes
}

impl Slot {
    /// A heap event in one slot: an allocation or a free in pool 0 or 1, of a block under 16 MiB
    /// that exceeds its request by less than 4 KiB. `None` for any other event.
    #[inline(always)]
    pub fn compact(shape: &Shape, address: u64, thread: u32) -> Option<Slot> {
        let slack = shape.block_bytes.wrapping_sub(shape.size_bytes);
        let (kind, flags, pool) =
            (shape.kind as u64, u64::from(shape.flags.0), u64::from(shape.pool.0));
        let realloc = flags % (1 << LOW_FLAGS);
        let thread = u64::from(thread);
        let fits =
            (kind | realloc | pool) >> 1 | slack >> 12 | shape.block_bytes >> 24 | thread >> 22
                == 0;
        let tag = kind << 2
            | realloc << 4
            | pool << 5
            | slack << 6
            | shape.block_bytes << 18
            | thread << 42;
        fits.then_some(Slot { data: address | flags >> LOW_FLAGS << ADDRESS_BITS, tag })
    }

    pub fn control(control: Control) -> Slot {
        let (number, argument, data) = match control {
            Control::Void => (0, 0, 0),
            Control::Tick { time_us } => (1, 0, time_us),
            Control::Reserved { pool, change, late } => {
                (2, u64::from(pool.0) | u64::from(late) << 8, change)
            }
            Control::Stack(stack) => (3, 0, u64::from(stack.0)),
            Control::Event { bytes } => (4, 0, bytes as u64),
            Control::Note { bytes } => (5, 0, bytes as u64),
        };
        Slot { data, tag: 2 << 2 | number << 4 | argument << 8 }
    }

    /// The slots that carry `payload` behind a control slot.
    #[inline]
    pub fn continuations(payload: &[u8]) -> impl Iterator<Item = Slot> {
        payload.chunks(PAYLOAD_BYTES).map(|piece| {
            // Two words that overlap are read without a call of `memcpy`.
            let (data, rest) = match piece.first_chunk().zip(piece.last_chunk()) {
                Some((&first, &last)) => {
                    let rest = u64::from_le_bytes(last) >> 8 >> (8 * (PAYLOAD_BYTES - piece.len()));
                    (u64::from_le_bytes(first), rest)
                }
                None => (piece.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), 0),
            };
            Slot { data, tag: 3 << 2 | rest << 8 }
        })
    }

    pub fn continuation_count(payload_bytes: usize) -> u64 {
        payload_bytes.div_ceil(PAYLOAD_BYTES) as u64
    }

    /// The lap bits of a slot written at `position` in a ring of `slots`. They tell a slot of this
    /// lap from one of the lap before, so slots are never cleared.
    #[inline(always)]
    pub fn lap(position: u64, slots: u64) -> u64 {
        position >> slots.trailing_zeros() & 3
    }

    #[inline(always)]
    pub fn is_compact(&self) -> bool {
        self.tag & 8 == 0
    }

    /// Equal for compact slots of equal shape.
    #[inline(always)]
    pub fn shape_key(&self) -> u64 {
        self.tag & SHAPE_BITS | self.data >> ADDRESS_BITS
    }

    /// A compact slot's address.
    #[inline(always)]
    pub fn address(&self) -> u64 {
        self.data % (1 << ADDRESS_BITS)
    }

    /// A compact slot's shape.
    #[inline(always)]
    pub fn shape(&self) -> Shape {
        let block_bytes = self.tag >> 18 & 0xff_ffff;
        Shape {
            pool: PoolId((self.tag >> 5 & 1) as u8),
            kind: if self.tag & 4 == 0 { Kind::Allocate } else { Kind::Free },
            flags: Flags((self.tag >> 4 & 1 | self.data >> ADDRESS_BITS << LOW_FLAGS) as u8),
            size_bytes: block_bytes.wrapping_sub(self.tag >> 6 & 0xfff),
            block_bytes,
        }
    }

    /// What a compact slot does to the allocated total. Kinds come in no order that a branch
    /// predictor could learn, so a free is negated by arithmetic.
    #[inline(always)]
    pub fn change(&self) -> i64 {
        let sign = -((self.tag >> 2 & 1) as i64);
        (self.shape().block_bytes as i64 ^ sign) - sign
    }

    #[inline(always)]
    pub fn is_compact_in(&self, pool: PoolId) -> bool {
        self.tag & (1 << 5 | 8) == u64::from(pool.0) << 5
    }

    /// A compact slot's thread.
    #[inline(always)]
    pub fn thread(&self) -> u32 {
        (self.tag >> 42) as u32
    }

    pub(crate) fn is_control(&self) -> bool {
        self.tag >> 2 & 3 == 2
    }

    /// The stack that a [`Control::Stack`] names.
    #[inline(always)]
    pub fn as_stack(&self) -> Option<StackId> {
        match self.as_control()? {
            Control::Stack(stack) => Some(stack),
            _ => None,
        }
    }

    /// `None` for other forms, and for control slots of an unknown type.
    #[inline(always)]
    pub fn as_control(&self) -> Option<Control> {
        let (argument, data) = (self.tag >> 8, self.data);
        Some(match (self.tag >> 2 & 3, self.tag >> 4 & 15) {
            (2, 0) => Control::Void,
            (2, 1) => Control::Tick { time_us: data },
            (2, 2) => Control::Reserved {
                pool: PoolId(argument as u8),
                change: data,
                late: argument >> 8 & 1 == 1,
            },
            (2, 3) => Control::Stack(StackId(data as u32)),
            (2, 4) => Control::Event { bytes: data as u32 as usize },
            (2, 5) => Control::Note { bytes: data as u32 as usize },
            _ => return None,
        })
    }

    /// A continuation slot's bytes.
    pub fn payload(&self) -> [u8; PAYLOAD_BYTES] {
        let [payload @ .., _] =
            (u128::from(self.data) | u128::from(self.tag >> 8) << 64).to_le_bytes();
        payload
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_has_bincodes_bytes_and_comes_back_from_its_slots() {
        let edges = [0, 250, 251, 0xffff, 0x1_0000, 0xffff_ffff, 1 << 32, u64::MAX];
        let mut random = 1u64;
        for round in 0..5000 {
            let mut next = || {
                random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                let index = (random >> 40) as usize % (edges.len() + 3);
                if round == 0 { Some(u64::MAX) } else { edges.get(index).copied() }
            };
            let [a, b, c, d, e, f, g] = [(); 7].map(|()| next().unwrap_or(7));
            let (pool, kind, flags) = (PoolId(f as u8), Kind::ALL[round % 6], Flags(g as u8));
            let event = RawEvent {
                shape: Shape { pool, kind, flags, size_bytes: a, block_bytes: b },
                address: c,
                time_us: d,
                thread: e as u32,
                stream: next(),
                stack: next().map(|id| StackId(id as u32)),
                allocated_bytes: next(),
                reserved_bytes: next(),
                private_pool: next().map(|id| id as u32),
                device_free_bytes: next(),
                source_id: next(),
            };
            let mut plain = Vec::new();
            wire::append(&mut plain, &event);
            assert_eq!(event.encode(&mut [0; _]), plain);
            let carried: Vec<u8> = Slot::continuations(&plain).flat_map(|s| s.payload()).collect();
            plain.resize(plain.len().next_multiple_of(PAYLOAD_BYTES), 0);
            assert_eq!(carried, plain);
        }
    }
}
