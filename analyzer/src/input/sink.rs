//! Where importers write: a trace in an unnamed temporary file.

use std::fs::File;
use std::io::BufWriter;

use foldhash::HashMap;
use poolscope_schema::note::{Frame, FrameRef, Pool, Process, Stack};
use poolscope_schema::{Body, Event, Fact, FactNote, Note, PoolId, StackId, TraceWriter};

use super::fault::{Fault, Result};
use crate::limits;

pub struct Sink {
    writer: TraceWriter<BufWriter<File>>,
    pools: usize,
    frames: HashMap<(String, String, Option<u32>), u32>,
    stacks: HashMap<Vec<u32>, StackId>,
    spans: u64,
}

impl Sink {
    pub fn new() -> Result<Sink> {
        let file = tempfile::tempfile().map_err(Fault::Temporary)?;
        Ok(Sink {
            writer: TraceWriter::new(BufWriter::new(file)),
            pools: 0,
            frames: HashMap::default(),
            stacks: HashMap::default(),
            spans: 0,
        })
    }

    /// The sequence id of the next event.
    pub fn seq(&self) -> u64 {
        self.writer.next_seq()
    }

    /// Adds an event as the next in sequence, whatever its `seq`.
    pub fn event(&mut self, event: Event) -> Result<()> {
        self.event_at(Event { seq: self.seq(), ..event })
    }

    /// Adds an event under its own `seq`.
    pub fn event_at(&mut self, event: Event) -> Result<()> {
        self.writer.event(&event).map_err(Fault::Temporary)
    }

    /// Adds a note before the next event.
    pub fn note(&mut self, body: Body) -> Result<()> {
        self.timed_note(None, None, body)
    }

    pub fn note_at(&mut self, seq: u64, body: Body) -> Result<()> {
        self.writer.note(&Note::at(seq, body)).map_err(Fault::Temporary)
    }

    pub fn timed_note(
        &mut self,
        time_us: Option<u64>,
        thread: Option<u32>,
        body: Body,
    ) -> Result<()> {
        self.writer.note(&Note { seq: self.seq(), time_us, thread, body }).map_err(Fault::Temporary)
    }

    pub fn process(&mut self, source: &str, process: Process) -> Result<()> {
        self.note(Body::Process(Box::new(Process { source: source.to_owned(), ..process })))
    }

    pub fn fact(&mut self, fact: Fact) -> Result<()> {
        self.writer.fact(&FactNote::at(self.seq(), fact)).map_err(Fault::Temporary)
    }

    pub fn remark(&mut self, text: impl Into<String>) -> Result<()> {
        self.note(Body::Remark { text: text.into() })
    }

    /// Declares a pool, under the next free id.
    pub fn pool(&mut self, pool: Pool) -> Result<PoolId> {
        let id = u8::try_from(self.pools)
            .map_err(|_| Fault::over_limit("the number of pools", PoolId::COUNT))?;
        self.pools += 1;
        self.note(Body::Pool(Box::new(Pool { id: PoolId(id), ..pool })))?;
        Ok(PoolId(id))
    }

    /// Opens a phase, or a step if a profiler named it as one, for one thread or for all. Returns
    /// its id.
    pub fn begin_span(
        &mut self,
        name: &str,
        time_us: Option<u64>,
        thread: Option<u32>,
    ) -> Result<u64> {
        let numbered = ["ProfilerStep#", "ProfileStep#"].iter().find_map(|p| name.strip_prefix(p));
        let step = numbered.and_then(|number| number.parse().ok());
        let name = if step.is_some() { "step".to_owned() } else { clipped(name) };
        self.spans += 1;
        let id = self.spans;
        self.timed_note(
            time_us,
            thread,
            Body::SpanBegin { id, name, step, thread_only: thread.is_some() },
        )?;
        Ok(id)
    }

    pub fn end_span(&mut self, id: u64, time_us: Option<u64>) -> Result<()> {
        self.timed_note(time_us, None, Body::SpanEnd { id })
    }

    /// The id of a frame, which is written the first time that it is seen.
    pub fn frame(&mut self, function: &str, file: &str, line: Option<u32>) -> Result<u32> {
        let key = (clipped(function), clipped(file), line);
        if let Some(&id) = self.frames.get(&key) {
            return Ok(id);
        }
        let id = self.frames.len() as u32;
        self.note(Body::Frame(Frame { id, function: key.0.clone(), file: key.1.clone(), line }))?;
        self.frames.insert(key, id);
        Ok(id)
    }

    /// The id of a stack of frames, innermost first; `None` for an empty one.
    pub fn stack(&mut self, frames: &[u32]) -> Result<Option<StackId>> {
        // One frame past the limit keeps a cut stack apart from a whole one.
        let frames = &frames[..frames.len().min(limits::STACK_FRAMES + 1)];
        if frames.is_empty() {
            return Ok(None);
        }
        if let Some(&id) = self.stacks.get(frames) {
            return Ok(Some(id));
        }
        let id = StackId(self.stacks.len() as u32);
        self.note(Body::Stack(Stack {
            id,
            frames: frames
                .iter()
                .take(limits::STACK_FRAMES)
                .map(|&f| FrameRef::Source(f))
                .collect(),
            truncated: frames.len() > limits::STACK_FRAMES,
        }))?;
        self.stacks.insert(frames.to_vec(), id);
        Ok(Some(id))
    }

    pub fn finish(self) -> Result<File> {
        let buffered = self.writer.finish().map_err(Fault::Temporary)?;
        buffered.into_inner().map_err(|error| Fault::Temporary(error.into_error()))
    }
}

/// `text`, cut to [`limits::NAME_BYTES`].
pub fn clipped(text: &str) -> String {
    if text.len() <= limits::NAME_BYTES {
        return text.to_owned();
    }
    let end = (0..=limits::NAME_BYTES).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    format!("{}…", &text[..end])
}
