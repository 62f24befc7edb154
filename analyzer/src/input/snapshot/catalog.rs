//! Gives a snapshot's stacks and private pools their ids in the trace.

use foldhash::HashMap;
use poolscope_schema::{Body, StackId};

use super::entries::{Context, count, pointer, word};
use crate::input::fault::Result;
use crate::input::pickle::{Heap, Value};
use crate::input::sink::Sink;
use crate::limits;

/// A [`Context`], in the trace's terms.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub stack: Option<StackId>,
    pub stream: Option<u64>,
    /// `None` for the default pool, and in files before PyTorch 2.12.
    pub private_pool: Option<u32>,
    pub user_metadata: &'a str,
}

pub struct Catalog<'a> {
    heap: &'a Heap,
    frames: HashMap<Value, u32>,
    stacks: HashMap<Value, Option<StackId>>,
    private_pools: HashMap<Option<(i128, i128)>, u32>,
}

impl<'a> Catalog<'a> {
    pub fn new(heap: &'a Heap) -> Catalog<'a> {
        let (frames, stacks, private_pools) = Default::default();
        Catalog { heap, frames, stacks, private_pools }
    }

    pub fn origin(&mut self, context: &Context, sink: &mut Sink) -> Result<Origin<'a>> {
        Ok(Origin {
            stack: self.stack(context.frames, sink)?,
            stream: pointer(self.heap, context.stream),
            private_pool: self.private_pool(context.pool_id, sink)?,
            user_metadata: self.heap.text(context.user_metadata).unwrap_or_default(),
        })
    }

    pub fn stack(&mut self, frames: Value, sink: &mut Sink) -> Result<Option<StackId>> {
        if let Some(&id) = self.stacks.get(&frames) {
            return Ok(id);
        }
        let listed = self.heap.list(frames).unwrap_or_default().iter();
        let ids = listed.take(limits::STACK_FRAMES + 1).map(|&frame| self.frame(frame, sink));
        let ids = ids.collect::<Result<Vec<u32>>>()?;
        let id = sink.stack(&ids)?;
        self.stacks.insert(frames, id);
        Ok(id)
    }

    fn frame(&mut self, frame: Value, sink: &mut Sink) -> Result<u32> {
        if let Some(&id) = self.frames.get(&frame) {
            return Ok(id);
        }
        let heap = self.heap;
        // The C++ unwinder writes `??` and line 0 for what it could not resolve.
        let known = |value| heap.text(value).filter(|&text| text != "??").unwrap_or_default();
        let id = match heap.dict(frame) {
            Some(frame) => {
                let line = count(heap, frame.get(word::LINE)).and_then(|line| line.try_into().ok());
                let (name, file) = (frame.get(word::NAME), frame.get(word::FILENAME));
                sink.frame(known(name), known(file), line.filter(|&line| line > 0))?
            }
            None => sink.frame(known(frame), "", None)?,
        };
        self.frames.insert(frame, id);
        Ok(id)
    }

    pub fn private_pool(&mut self, pair: Value, sink: &mut Sink) -> Result<Option<u32>> {
        let Some(&[first, second]) = self.heap.list(pair) else { return Ok(None) };
        let pair = self.heap.integer(first).zip(self.heap.integer(second));
        let Some(pair) = pair.filter(|&pair| pair != (0, 0)) else { return Ok(None) };
        self.declared(Some(pair), sink).map(Some)
    }

    /// The private pool that stands for Ascend's allocator of workspaces.
    pub fn workspace_pool(&mut self, sink: &mut Sink) -> Result<u32> {
        self.declared(None, sink)
    }

    fn declared(&mut self, pair: Option<(i128, i128)>, sink: &mut Sink) -> Result<u32> {
        if let Some(&id) = self.private_pools.get(&pair) {
            return Ok(id);
        }
        let id = self.private_pools.len() as u32 + 1;
        let name = pair.map_or_else(|| "workspace".to_owned(), |(a, b)| format!("({a}, {b})"));
        sink.note(Body::PrivatePool { id, name })?;
        self.private_pools.insert(pair, id);
        Ok(id)
    }

    pub fn has_private_pools(&self) -> bool {
        !self.private_pools.is_empty()
    }
}
