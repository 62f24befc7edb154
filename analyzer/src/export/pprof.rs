//! A gzipped pprof profile. The messages are the part of pprof's `profile.proto` that we write.

use std::hash::Hash;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;

use super::{Extent, Profile, signed};
use crate::analysis::sites::Frame;
use crate::render::text;

/// Text is given as an index into `strings`, here and in the other messages.
#[derive(Message)]
struct Document {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, repeated, tag = "13")]
    comments: Vec<i64>,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    /// Keeps pprof from looking for binaries to take names from.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder {
    document: Document,
    strings: HashMap<String, u64>,
    functions: HashMap<(i64, i64), u64>,
    locations: HashMap<(u64, i64), u64>,
}

/// The number, from 1, of the entry for `key`, which is made if it is new.
fn intern<K: Eq + Hash, T>(
    numbers: &mut HashMap<K, u64>,
    entries: &mut Vec<T>,
    key: K,
    make: impl FnOnce(&K, u64) -> T,
) -> u64 {
    *numbers.entry(key).or_insert_with_key(|key| {
        entries.push(make(key, entries.len() as u64 + 1));
        entries.len() as u64
    })
}

impl Builder {
    /// pprof prints its strings as they are, so they are made safe for a terminal here.
    fn string(&mut self, text: &str) -> i64 {
        let text = text::terminal(text).into_owned();
        intern(&mut self.strings, &mut self.document.strings, text, |text, _| text.clone()) as i64
            - 1
    }

    fn location(&mut self, frame: &Frame) -> u64 {
        let name = self.string(&frame.function_label());
        let file = self.string(frame.file.as_deref().or(frame.module.as_deref()).unwrap_or(""));
        let Builder { document, functions, locations, .. } = self;
        let function = intern(functions, &mut document.functions, (name, file), |_, id| Function {
            id,
            name,
            file,
        });
        let line = frame.line.map_or(0, i64::from);
        let make = |_: &_, id| Location { id, mapping: 1, lines: vec![Line { function, line }] };
        intern(locations, &mut document.locations, (function, line), make)
    }
}

/// Each sample is labelled with its `trace` and its `pool`.
pub fn write(profiles: &[Profile], extent: &Extent, out: &mut dyn Write) -> io::Result<()> {
    let mut builder = Builder::default();
    // The format wants the empty string first.
    builder.string("");
    builder.document.mappings.push(Mapping { id: 1, has_functions: true });
    let prefix = if matches!(extent, Extent::LiveAt(_)) { "inuse" } else { "alloc" };
    for (name, unit) in [("objects", "count"), ("space", "bytes")] {
        let (name, unit) = (builder.string(&format!("{prefix}_{name}")), builder.string(unit));
        builder.document.sample_types.push(ValueType { name, unit });
    }
    for profile in profiles {
        let subject = format!("{}, pool {}: {}", profile.trace, profile.pool, profile.description);
        for comment in [&subject].into_iter().chain(&profile.remarks) {
            let comment = builder.string(comment);
            builder.document.comments.push(comment);
        }
        let labels = [("trace", &profile.trace), ("pool", &profile.pool)]
            .map(|(key, text)| (builder.string(key), builder.string(text)));
        for (frames, weight) in profile.entries() {
            let locations = frames.iter().map(|frame| builder.location(frame)).collect();
            builder.document.samples.push(Sample {
                locations,
                values: vec![signed(weight.blocks()), signed(weight.bytes())],
                labels: labels.map(|(key, text)| Label { key, text }).into(),
            });
        }
    }
    let mut packed = GzEncoder::new(out, Compression::fast());
    packed.write_all(&builder.document.encode_to_vec())?;
    packed.try_finish()
}
