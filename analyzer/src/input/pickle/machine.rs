//! The pickle machine's stack and memo.
//!
//! A pickle makes a container empty, names it in the memo, and then fills it. Here a container is
//! *open* until something uses it, and is then *sealed*: given to the collector or stored in the
//! heap. Only a cycle fills a container after its use, and is refused.

use super::Collector;
use super::heap::{Dict, Heap, Tag, Value};
use crate::limits;

/// Python fills containers in batches of 1,000 items, each of which may be open.
const MAX_OPEN: usize = 1 << 16;
/// Writers number the memo densely, from 0 or 1.
const MAX_MEMO_SKIP: usize = 1 << 10;

/// Why a step was refused.
#[derive(Debug, Clone, Copy)]
pub enum Stop {
    Malformed(&'static str),
    TooDeep,
}

type Step<T = ()> = Result<T, Stop>;

const UNDERFLOW: Stop = Stop::Malformed("an instruction lacks its operands");

#[derive(Default)]
struct Open {
    is_dict: bool,
    items: Vec<Value>,
    stack_index: usize,
    memo_index: Option<usize>,
}

pub struct Machine<'a, C> {
    pub heap: Heap,
    collector: &'a mut C,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// Slots are used again, with their buffers.
    open: Vec<Open>,
    free_slots: Vec<usize>,
    open_items: usize,
}

impl<'a, C: Collector> Machine<'a, C> {
    pub fn new(collector: &'a mut C) -> Machine<'a, C> {
        Machine {
            heap: Heap::new(C::WORDS),
            collector,
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
            open: Vec::new(),
            free_slots: Vec::new(),
            open_items: 0,
        }
    }

    pub fn held_bytes(&self) -> usize {
        let values = self.stack.len() + self.memo.len() + self.open_items;
        values * size_of::<Value>() + self.heap.held_bytes() + self.collector.held_bytes()
    }

    #[inline]
    pub fn push(&mut self, value: Value) {
        self.stack.push(value);
    }

    #[inline]
    pub fn mark(&mut self) -> Step {
        self.marks.push(self.stack.len());
        if self.marks.len() > limits::NESTING { Err(Stop::TooDeep) } else { Ok(()) }
    }

    /// Where the items above the last mark begin. Drops the mark.
    #[inline]
    pub fn marked(&mut self) -> Step<usize> {
        self.marks.pop().ok_or(UNDERFLOW)
    }

    /// Where the topmost `count` items begin.
    #[inline]
    pub fn topmost(&self, count: usize) -> Step<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&from| from >= floor).ok_or(UNDERFLOW)
    }

    #[inline]
    pub fn push_container(&mut self, is_dict: bool) -> Step {
        // A container is no key, so a dict right below one is complete. Sealing it now keeps few
        // open even where a writer puts a whole history under one mark, as PyTorch's C++ one does.
        if let Ok(top) = self.topmost(1)
            && let Some(slot) = self.stack[top].number(Tag::Open)
            && self.open[slot].is_dict
        {
            self.seal(slot)?;
        }
        let slot = self.free_slots.pop().unwrap_or(self.open.len());
        if slot == MAX_OPEN {
            return Err(Stop::TooDeep);
        }
        if slot == self.open.len() {
            self.open.push(Open::default());
        }
        let open = &mut self.open[slot];
        (open.is_dict, open.stack_index, open.memo_index) = (is_dict, self.stack.len(), None);
        self.stack.push(Value::new(Tag::Open, slot));
        Ok(())
    }

    /// Moves the items that begin at `from` into the container below them.
    #[inline]
    pub fn fill(&mut self, from: usize, is_dict: bool) -> Step {
        self.seal_from(from)?;
        let count = self.stack.len() - from;
        let target = self.stack[self.topmost(count + 1)?].number(Tag::Open);
        let target = target.map(|slot| &mut self.open[slot]).filter(|open| open.is_dict == is_dict);
        let target = target.ok_or(Stop::Malformed(
            "items are added to something that cannot take them, or that contains itself",
        ))?;
        if is_dict && !count.is_multiple_of(2) {
            return Err(Stop::Malformed("a dict has a key without a value"));
        }
        target.items.extend_from_slice(&self.stack[from..]);
        self.open_items += count;
        self.stack.truncate(from);
        Ok(())
    }

    /// Replaces the items that begin at `from` with a tuple of them.
    pub fn tuple(&mut self, from: usize) -> Step {
        self.seal_from(from)?;
        let tuple = self.heap.add_container(false, &self.stack[from..], limits::NESTING);
        self.stack.truncate(from);
        self.stack.push(tuple.ok_or(Stop::TooDeep)?);
        Ok(())
    }

    /// Replaces the items that begin at `from` with an open container of them.
    pub fn gather(&mut self, from: usize, is_dict: bool) -> Step {
        self.seal_from(from)?;
        let items = self.stack.split_off(from);
        self.push_container(is_dict)?;
        self.stack.extend(items);
        self.fill(from + 1, is_dict)
    }

    pub fn discard(&mut self, from: usize) -> Step {
        self.seal_from(from)?;
        self.stack.truncate(from);
        Ok(())
    }

    /// The topmost item, sealed.
    pub fn top(&mut self) -> Step<Value> {
        let top = self.topmost(1)?;
        self.seal_from(top)?;
        Ok(self.stack[top])
    }

    /// Names the topmost item in the memo: by `index`, or by the next number.
    #[inline]
    pub fn remember(&mut self, index: Option<usize>) -> Step {
        let index = index.unwrap_or(self.memo.len());
        let mut value = self.stack[self.topmost(1)?];
        if let Some(slot) = value.number(Tag::Open) {
            match self.open[slot].memo_index {
                None => self.open[slot].memo_index = Some(index),
                Some(_) => value = self.seal(slot)?,
            }
        }
        if index == self.memo.len() {
            self.memo.push(value);
            return Ok(());
        }
        if index > self.memo.len() + MAX_MEMO_SKIP {
            return Err(Stop::Malformed("an object's number is far out of order"));
        }
        self.memo.resize(self.memo.len().max(index + 1), Value::UNSET);
        self.memo[index] = value;
        Ok(())
    }

    #[inline]
    pub fn recall(&mut self, index: usize) -> Step {
        let value = self.memo.get(index).copied().filter(|&value| value != Value::UNSET);
        let value = value.ok_or(Stop::Malformed("it refers to an object that it never made"))?;
        let value = match value.number(Tag::Open) {
            Some(slot) => self.seal(slot)?,
            None => value,
        };
        self.stack.push(value);
        Ok(())
    }

    #[inline]
    fn seal_from(&mut self, from: usize) -> Step {
        let is_open = |value: &Value| value.number(Tag::Open).is_some();
        let Some(first) = self.stack[from..].iter().position(is_open) else { return Ok(()) };
        for index in from + first..self.stack.len() {
            if let Some(slot) = self.stack[index].number(Tag::Open) {
                self.seal(slot)?;
            }
        }
        Ok(())
    }

    fn seal(&mut self, slot: usize) -> Step<Value> {
        let open = &mut self.open[slot];
        let record = open.is_dict.then(|| self.collector.take(Dict(&open.items), &self.heap));
        let sealed = match record.flatten() {
            Some(number) => Value::new(Tag::Record, number),
            None => {
                let stored = self.heap.add_container(open.is_dict, &open.items, limits::NESTING);
                stored.ok_or(Stop::TooDeep)?
            }
        };
        self.stack[open.stack_index] = sealed;
        if let Some(index) = open.memo_index
            && self.memo[index] == Value::new(Tag::Open, slot)
        {
            self.memo[index] = sealed;
        }
        self.open_items -= open.items.len();
        open.items.clear();
        open.items.shrink_to(256);
        self.free_slots.push(slot);
        Ok(sealed)
    }
}
