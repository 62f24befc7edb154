//! Writes small traces of one pool, event by event.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use poolscope_schema::note::{Frame, FrameRef, Pool, Stack};
use poolscope_schema::{Body, Event, Flags, Kind, Note, Shape, StackId, Totals, TraceWriter};

pub const MIB: u64 = 1 << 20;

pub struct Story {
    writer: TraceWriter<File>,
    totals: Totals,
    sizes: HashMap<u64, u64>,
    /// What the next events carry.
    pub thread: Option<u32>,
    pub stream: Option<u64>,
    pub stack: Option<u32>,
}

impl Story {
    pub fn new(path: &Path, pool: Pool) -> Story {
        let mut story = Story {
            writer: TraceWriter::new(File::create(path).unwrap()).with_chunk_events(500),
            totals: pool.opening,
            sizes: HashMap::new(),
            thread: None,
            stream: None,
            stack: None,
        };
        story.note(Body::Pool(Box::new(pool)));
        story
    }

    pub fn note(&mut self, body: Body) {
        self.writer.note(&Note::at(self.writer.next_seq(), body)).unwrap();
    }

    /// Declares a stack of `(function, file, line)` frames, innermost first.
    pub fn declare(&mut self, stack: u32, frames: &[(&str, &str, u32)]) {
        let mut refs = Vec::new();
        for (id, &(function, file, line)) in (stack * 100..).zip(frames) {
            let (function, file) = (function.to_owned(), file.to_owned());
            self.note(Body::Frame(Frame { id, function, file, line: Some(line) }));
            refs.push(FrameRef::Source(id));
        }
        self.note(Body::Stack(Stack { id: StackId(stack), frames: refs, truncated: false }));
    }

    /// Its time is its id, in milliseconds.
    pub fn event(&mut self, kind: Kind, flags: Flags, address: u64, bytes: u64) {
        let shape = Shape { flags, ..Shape::new(Default::default(), kind, bytes) };
        self.totals = self.totals.after(&shape);
        let seq = self.writer.next_seq();
        let event = Event {
            seq,
            shape,
            totals: self.totals,
            address: Some(address),
            time_us: Some(seq * 1000),
            thread: self.thread,
            stream: self.stream,
            stack: self.stack.map(StackId),
            ..Default::default()
        };
        self.writer.event(&event).unwrap();
    }

    pub fn allocate(&mut self, address: u64, bytes: u64) {
        self.sizes.insert(address, bytes);
        self.event(Kind::Allocate, Flags::NONE, address, bytes);
    }

    pub fn free(&mut self, address: u64) {
        self.event(Kind::Free, Flags::NONE, address, self.sizes[&address]);
    }

    pub fn finish(self) {
        self.writer.finish().unwrap();
    }
}
