//! A streaming reader for pickles of plain data, protocols 2 to 5.
//!
//! It has no way to call or import anything: an instruction that would is refused. Dicts are
//! offered to a [`Collector`] as they complete, so the bulk of a file never becomes a tree.

mod heap;
mod machine;

use std::io::Read;

pub use heap::{Dict, Heap, Value};
use machine::{Machine, Stop};

use super::fault::{Fault, Result, quoted};
use super::window::Window;
use crate::limits;

/// Takes the dicts that are too many to keep as they are.
pub trait Collector {
    /// Distinct strings, which [`Value::word`] then names by their place in this list.
    const WORDS: &[&str];

    /// Keeps `dict` under a number, which [`Value::record`] gives back, or leaves it to the heap.
    fn take(&mut self, dict: Dict, heap: &Heap) -> Option<usize>;

    fn held_bytes(&self) -> usize;
}

pub struct Pickle {
    pub heap: Heap,
    pub root: Value,
    pub size_bytes: u64,
    /// What follows the pickle's end.
    pub trailing_bytes: u64,
}

/// Memory is checked against its limit once in this many instructions.
const CHECK_INTERVAL: usize = 1 << 12;

pub fn read(reader: impl Read, collector: &mut impl Collector) -> Result<Pickle> {
    let mut reader =
        Reader { input: Window::new(reader, "pickle"), machine: Machine::new(collector) };
    loop {
        for _ in 0..CHECK_INTERVAL {
            if let Some(root) = reader.step()? {
                let size_bytes = reader.input.offset();
                let trailing_bytes = reader.input.drain()?;
                return Ok(Pickle { heap: reader.machine.heap, root, size_bytes, trailing_bytes });
            }
        }
        let allowed =
            limits::PICKLE_GRACE_BYTES + limits::PICKLE_BYTES_PER_BYTE * reader.input.offset();
        if reader.machine.held_bytes() as u64 > allowed {
            let limit = format!("{} times its size", limits::PICKLE_BYTES_PER_BYTE);
            return Err(Fault::over_limit("the memory that the pickle's objects take", limit));
        }
    }
}

/// The instructions, under the names that Python's `pickletools` gives them.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const DUP: u8 = b'2';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const INT: u8 = b'I';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const GLOBAL: u8 = b'c';
    pub const DICT: u8 = b'd';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const INST: u8 = b'i';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const EXT1: u8 = 0x82;
    pub const EXT4: u8 = 0x84;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
}

struct Reader<'a, R, C> {
    input: Window<R>,
    machine: Machine<'a, C>,
}

impl<R: Read, C: Collector> Reader<'_, R, C> {
    /// Runs one instruction. Returns the pickle's object at its end.
    #[inline(always)]
    fn step(&mut self) -> Result<Option<Value>> {
        let [code] = self.input.array()?;
        let (input, machine) = (&mut self.input, &mut self.machine);
        let outcome = match code {
            op::BINGET => machine.recall(number::<1>(input)?),
            op::LONG_BINGET => machine.recall(number::<4>(input)?),
            op::MEMOIZE => machine.remember(None),
            op::BINPUT => machine.remember(Some(number::<1>(input)?)),
            op::LONG_BINPUT => machine.remember(Some(number::<4>(input)?)),
            op::MARK => machine.mark(),
            op::EMPTY_DICT => machine.push_container(true),
            op::EMPTY_LIST | op::EMPTY_SET => machine.push_container(false),
            op::SETITEMS => machine.marked().and_then(|from| machine.fill(from, true)),
            op::SETITEM => machine.topmost(2).and_then(|from| machine.fill(from, true)),
            op::APPENDS | op::ADDITEMS => {
                machine.marked().and_then(|from| machine.fill(from, false))
            }
            op::APPEND => machine.topmost(1).and_then(|from| machine.fill(from, false)),
            op::DICT | op::LIST => {
                machine.marked().and_then(|from| machine.gather(from, code == op::DICT))
            }
            op::TUPLE | op::FROZENSET => machine.marked().and_then(|from| machine.tuple(from)),
            op::EMPTY_TUPLE => machine.topmost(0).and_then(|from| machine.tuple(from)),
            op::TUPLE1..=op::TUPLE3 => {
                let count = usize::from(code - op::TUPLE1) + 1;
                machine.topmost(count).and_then(|from| machine.tuple(from))
            }
            op::POP => machine.topmost(1).and_then(|from| machine.discard(from)),
            op::POP_MARK => machine.marked().and_then(|from| machine.discard(from)),
            op::DUP => machine.top().map(|top| machine.push(top)),
            // Frames only help a reader to buffer.
            op::FRAME => input.take(8).map(|_| Ok(()))?,
            op::PROTO => match input.array()? {
                [2..=5] => Ok(()),
                _ => Err(Stop::Malformed("its protocol is not one of 2 to 5")),
            },
            op::STOP => match machine.top() {
                Ok(root) => return Ok(Some(root)),
                Err(stop) => Err(stop),
            },
            _ => {
                let value = self.scalar(code)?;
                self.machine.push(value);
                Ok(())
            }
        };
        outcome.map(|()| None).map_err(|stop| self.refusal(stop))
    }

    #[inline(always)]
    fn scalar(&mut self, code: u8) -> Result<Value> {
        let (input, heap) = (&mut self.input, &mut self.machine.heap);
        Ok(match code {
            op::BININT1 => Value::small(number::<1>(input)? as i32),
            op::BININT2 => Value::small(number::<2>(input)? as i32),
            op::BININT => Value::small(i32::from_le_bytes(input.array()?)),
            op::LONG1 => integer(sized::<1>(input)?, heap),
            op::LONG4 => integer(sized::<4>(input)?, heap),
            op::NONE => Value::NONE,
            op::NEWTRUE => Value::TRUE,
            op::NEWFALSE => Value::FALSE,
            op::BINFLOAT => heap.add_float(f64::from_be_bytes(input.array()?)),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => text(sized::<1>(input)?, heap),
            op::BINUNICODE | op::BINSTRING => text(sized::<4>(input)?, heap),
            op::BINUNICODE8 => text(sized::<8>(input)?, heap),
            op::SHORT_BINBYTES => sized::<1>(input).map(|_| Value::OPAQUE)?,
            op::BINBYTES => sized::<4>(input).map(|_| Value::OPAQUE)?,
            op::BINBYTES8 | op::BYTEARRAY8 => sized::<8>(input).map(|_| Value::OPAQUE)?,
            // Python 2 wrote integers of over 32 bits as text, whatever the protocol.
            op::INT => match line(input)?.parse() {
                Ok(integer) => heap.add_integer(integer),
                Err(_) => return Err(input.corrupt("an integer has no digits")),
            },
            _ => return Err(self.not_data(code).unwrap_or_else(|fault| fault)),
        })
    }

    #[cold]
    fn not_data(&mut self, code: u8) -> Result<Fault> {
        let name = match code {
            op::GLOBAL | op::INST => {
                format!("{}.{}", line(&mut self.input)?, line(&mut self.input)?)
            }
            op::STACK_GLOBAL => {
                let machine = &mut self.machine;
                let pair = machine.topmost(2).and_then(|from| machine.tuple(from));
                let pair = pair.and_then(|()| machine.top()).map_err(|stop| self.refusal(stop))?;
                let heap = &self.machine.heap;
                let parts = heap.list(pair).into_iter().flatten();
                parts.map(|&part| heap.text(part).unwrap_or("?")).collect::<Vec<_>>().join(".")
            }
            op::EXT1..=op::EXT4 => "(an extension code)".to_owned(),
            _ => return Ok(self.input.corrupt(format!("{code:#04x} is no instruction for data"))),
        };
        Ok(Fault::NamesGlobal { name: quoted(&name) })
    }

    #[cold]
    fn refusal(&self, stop: Stop) -> Fault {
        match stop {
            Stop::Malformed(cause) => self.input.corrupt(cause),
            Stop::TooDeep => {
                Fault::over_limit("the pickle's nesting", format!("{} levels", limits::NESTING))
            }
        }
    }
}

/// An unsigned little-endian number of `N` bytes.
#[inline(always)]
fn number<const N: usize>(input: &mut Window<impl Read>) -> Result<usize> {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(input.take(N)?);
    Ok(usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
}

/// Bytes behind a length of `N` bytes.
#[inline(always)]
fn sized<const N: usize>(input: &mut Window<impl Read>) -> Result<&[u8]> {
    let length = number::<N>(input)?;
    if length > limits::TEXT_BYTES {
        let what = format!("a string of {length} bytes, at byte {} of the pickle,", input.offset());
        return Err(Fault::over_limit(what, format!("{} MiB", limits::TEXT_BYTES >> 20)));
    }
    input.take(length)
}

fn line(input: &mut Window<impl Read>) -> Result<String> {
    let mut line = Vec::new();
    while line.len() < limits::NAME_BYTES {
        match input.array()? {
            [b'\n'] => return Ok(String::from_utf8_lossy(&line).into_owned()),
            [byte] => line.push(byte),
        }
    }
    Err(input.corrupt("a name has no end"))
}

/// Two's complement, little-endian.
#[inline]
fn integer(bytes: &[u8], heap: &mut Heap) -> Value {
    let Some((&high, low)) = bytes.split_last() else { return Value::small(0) };
    if bytes.len() > 16 {
        return Value::OPAQUE;
    }
    let shift_in = |sum: i128, &byte: &u8| sum << 8 | i128::from(byte);
    heap.add_integer(low.iter().rev().fold(i128::from(high as i8), shift_in))
}

fn text(bytes: &[u8], heap: &mut Heap) -> Value {
    heap.add_text(&String::from_utf8_lossy(bytes))
}
