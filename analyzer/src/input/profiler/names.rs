//! The names in a profiler trace, each kept once, and the frames that they stand for.

use std::rc::Rc;

use foldhash::HashMap;
use memchr::memmem;

use crate::input::fault::{Fault, Result};
use crate::input::sink::Sink;
use crate::limits;

/// What a name costs in the tables here, besides its text.
const OVERHEAD_BYTES: usize = 96;

#[derive(Default)]
pub struct Names {
    names: Vec<Rc<[u8]>>,
    indices: HashMap<Rc<[u8]>, u32>,
    held_bytes: usize,
    frames: HashMap<u32, u32>,
}

impl Names {
    pub fn add(&mut self, name: &[u8]) -> Result<u32> {
        if let Some(&index) = self.indices.get(name) {
            return Ok(index);
        }
        self.held_bytes += name.len() + OVERHEAD_BYTES;
        if self.held_bytes > limits::PROFILER_NAMES_BYTES {
            let limit = format!("{} MiB", limits::PROFILER_NAMES_BYTES >> 20);
            return Err(Fault::over_limit("the text of the trace's distinct names", limit));
        }
        let (name, index) = (Rc::<[u8]>::from(name), self.names.len() as u32);
        self.names.push(name.clone());
        self.indices.insert(name, index);
        Ok(index)
    }

    pub fn text(&self, index: u32) -> String {
        String::from_utf8_lossy(&self.names[index as usize]).into_owned()
    }

    /// The frame of an operator or a Python function.
    pub fn frame(&mut self, index: u32, sink: &mut Sink) -> Result<u32> {
        if let Some(&id) = self.frames.get(&index) {
            return Ok(id);
        }
        let id = frame(&self.text(index), sink)?;
        self.frames.insert(index, id);
        Ok(id)
    }

    /// The frames of an older trace's `Call stack`, innermost first.
    pub fn call_stack(&self, index: u32, sink: &mut Sink) -> Result<Vec<u32>> {
        let text = self.text(index);
        let parts = text.split(';').filter(|part| !part.is_empty());
        parts.take(limits::STACK_FRAMES).map(|part| frame(part, sink)).collect()
    }
}

/// Python frames are written as `FILE(LINE): FUNCTION`.
fn frame(text: &str, sink: &mut Sink) -> Result<u32> {
    let python = text.split_once("): ").and_then(|(place, function)| {
        let (file, line) = place.rsplit_once('(')?;
        Some((function, file, line.parse::<u32>().ok()?))
    });
    match python {
        Some((function, file, line)) => sink.frame(function, file, Some(line)),
        None => sink.frame(text, "", None),
    }
}

/// Takes off what differs from call to call: an object's address, and the duration that Paddle
/// appends, as in `matmul[2.5 ms]`.
pub fn make_stable(name: &mut Vec<u8>) {
    if name.starts_with(b"<")
        && let Some(at) = memmem::rfind(name, b" at 0x")
    {
        name.truncate(at);
        name.push(b'>');
    } else if name.ends_with(b"s]")
        && let Some(at) = memchr::memrchr(b'[', name)
        && name[at + 1].is_ascii_digit()
        && (name.ends_with(b" ms]") || name.ends_with(b" us]"))
    {
        name.truncate(at);
    }
}
