//! The objects of a pickle. Equal strings and containers are stored once, so the millions of
//! frame lists in a snapshot cost no more than its few distinct stacks.

use std::rc::Rc;

use foldhash::HashMap;

/// A word that holds a small integer, or says where an object is: a tag in the low three bits, and
/// a number above them. Values of one heap are equal exactly when their objects are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value(u64);

#[derive(Clone, Copy)]
pub(super) enum Tag {
    Constant,
    Integer,
    /// An integer too wide for the word, or a float.
    Boxed,
    Text,
    List,
    Dict,
    /// A dict that the reader's caller took, under a number of its own.
    Record,
    /// A container that is still being filled. None outlives the reader.
    Open,
}

impl Value {
    pub const NONE: Value = Value::new(Tag::Constant, 0);
    pub const FALSE: Value = Value::new(Tag::Constant, 1);
    pub const TRUE: Value = Value::new(Tag::Constant, 2);
    /// Data that no snapshot needs: bytes, and integers of over 128 bits.
    pub const OPAQUE: Value = Value::new(Tag::Constant, 3);
    pub(super) const UNSET: Value = Value::new(Tag::Constant, 4);

    pub(super) const fn new(tag: Tag, number: usize) -> Value {
        Value((number as u64) << 3 | tag as u64)
    }

    /// The word at `index` among those that the heap was made with.
    pub const fn word(index: usize) -> Value {
        Value::new(Tag::Text, index)
    }

    #[inline]
    pub(super) fn small(integer: i32) -> Value {
        Value((i64::from(integer) << 3) as u64 | Tag::Integer as u64)
    }

    #[inline]
    pub(super) fn number(self, tag: Tag) -> Option<usize> {
        (self.0 & 7 == tag as u64).then_some((self.0 >> 3) as usize)
    }

    pub fn record(self) -> Option<usize> {
        self.number(Tag::Record)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Boxed {
    Integer(i128),
    FloatBits(u64),
}

/// What an entry costs in the tables below, besides its content.
const OVERHEAD_BYTES: usize = 72;

/// Lists, tuples and sets are all lists here. A dict is its keys and values in turn.
#[derive(Default)]
pub struct Heap {
    texts: Vec<Rc<str>>,
    text_values: HashMap<Rc<str>, Value>,
    boxed: Vec<Boxed>,
    boxed_values: HashMap<Boxed, Value>,
    /// Each with its depth.
    containers: Vec<(Rc<[Value]>, usize)>,
    list_values: HashMap<Rc<[Value]>, Value>,
    dict_values: HashMap<Rc<[Value]>, Value>,
    held_bytes: usize,
}

impl Heap {
    pub(super) fn new(words: &[&str]) -> Heap {
        let mut heap = Heap::default();
        for word in words {
            heap.add_text(word);
        }
        heap
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub(super) fn add_text(&mut self, text: &str) -> Value {
        if let Some(&value) = self.text_values.get(text) {
            return value;
        }
        let (value, text) = (Value::new(Tag::Text, self.texts.len()), Rc::<str>::from(text));
        self.held_bytes += text.len() + OVERHEAD_BYTES;
        self.texts.push(text.clone());
        self.text_values.insert(text, value);
        value
    }

    #[inline]
    pub(super) fn add_integer(&mut self, integer: i128) -> Value {
        if (-1 << 60..1 << 60).contains(&integer) {
            return Value((integer << 3) as u64 | Tag::Integer as u64);
        }
        self.add_boxed(Boxed::Integer(integer))
    }

    pub(super) fn add_float(&mut self, float: f64) -> Value {
        self.add_boxed(Boxed::FloatBits(float.to_bits()))
    }

    fn add_boxed(&mut self, boxed: Boxed) -> Value {
        *self.boxed_values.entry(boxed).or_insert_with(|| {
            self.held_bytes += 2 * OVERHEAD_BYTES;
            self.boxed.push(boxed);
            Value::new(Tag::Boxed, self.boxed.len() - 1)
        })
    }

    /// `None` if the container would nest deeper than `max_depth`.
    pub(super) fn add_container(
        &mut self,
        is_dict: bool,
        items: &[Value],
        max_depth: usize,
    ) -> Option<Value> {
        let (tag, known) = match is_dict {
            true => (Tag::Dict, &mut self.dict_values),
            false => (Tag::List, &mut self.list_values),
        };
        if let Some(&value) = known.get(items) {
            return Some(value);
        }
        let inner =
            items.iter().filter_map(|item| item.number(Tag::List).or(item.number(Tag::Dict)));
        let depth = 1 + inner.map(|index| self.containers[index].1).max().unwrap_or(0);
        let (value, items) = (Value::new(tag, self.containers.len()), Rc::<[Value]>::from(items));
        self.held_bytes += size_of_val(&*items) + OVERHEAD_BYTES;
        self.containers.push((items.clone(), depth));
        known.insert(items, value);
        (depth <= max_depth).then_some(value)
    }

    #[inline]
    pub fn integer(&self, value: Value) -> Option<i128> {
        if value.number(Tag::Integer).is_some() {
            return Some(i128::from(value.0 as i64 >> 3));
        }
        match self.boxed[value.number(Tag::Boxed)?] {
            Boxed::Integer(integer) => Some(integer),
            Boxed::FloatBits(_) => None,
        }
    }

    pub fn float(&self, value: Value) -> Option<f64> {
        match self.boxed[value.number(Tag::Boxed)?] {
            Boxed::FloatBits(bits) => Some(f64::from_bits(bits)),
            Boxed::Integer(_) => None,
        }
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        Some(&self.texts[value.number(Tag::Text)?])
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        Some(&self.containers[value.number(Tag::List)?].0)
    }

    pub fn dict(&self, value: Value) -> Option<Dict<'_>> {
        Some(Dict(&self.containers[value.number(Tag::Dict)?].0))
    }
}

/// Keys and values in turn.
#[derive(Clone, Copy)]
pub struct Dict<'a>(pub(super) &'a [Value]);

impl Dict<'_> {
    pub fn pairs(self) -> impl DoubleEndedIterator<Item = (Value, Value)> {
        self.0.chunks_exact(2).map(|pair| (pair[0], pair[1]))
    }

    /// [`Value::NONE`] for a key that is absent.
    pub fn get(self, key: Value) -> Value {
        self.pairs().rfind(|pair| pair.0 == key).map_or(Value::NONE, |pair| pair.1)
    }
}
