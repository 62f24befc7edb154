//! Stacks as lists of source frames, each distinct frame kept once.

use foldhash::HashMap;
use poolscope_schema::StackId;
use poolscope_schema::note::FrameRef;

use super::frame::Frame;
use super::rank::{Rank, rank};
use super::symbols;
use crate::trace::Trace;

/// Far above what compilers produce; it keeps an odd trace from multiplying a stack's length.
const MAX_INLINED_FRAMES: usize = 128;

#[derive(Debug, Default)]
pub(super) struct FrameTable {
    pub frames: Vec<(Frame, Rank)>,
    /// Indexes into `frames`, innermost first.
    pub stacks: Vec<(StackId, Vec<usize>)>,
    pub remarks: Vec<String>,
}

impl FrameTable {
    /// The innermost `depth` places of these stacks. Native frames take their names from the trace
    /// if it has them, and otherwise from the binaries on this machine.
    pub fn of(trace: &Trace, ids: &[StackId], depth: usize) -> FrameTable {
        let meta = trace.meta();
        let wanted = || {
            let stacks = ids.iter().filter_map(|id| meta.stacks.get(id));
            stacks.map(|stack| (stack.id, &stack.frames[..stack.frames.len().min(depth)]))
        };
        let found = symbols::look_up(trace, wanted().flat_map(|stack| stack.1));

        let source = |id: &u32| meta.frames.get(id).map(Frame::from_note).unwrap_or_default();
        let expand = |place: FrameRef| match place {
            FrameRef::Source(id) => vec![source(&id)],
            FrameRef::Code { module, offset } => {
                let mut frames: Vec<Frame> = match meta.symbols.get(&(module, offset)) {
                    Some(ids) => ids.iter().map(source).collect(),
                    None => found.frames.get(&(module, offset)).cloned().unwrap_or_default(),
                };
                frames.resize(frames.len().max(1), Frame::default());
                for frame in &mut frames {
                    frame.module = meta.modules.get(&module).map(|module| module.path.clone());
                    frame.offset = frame.function.is_none().then_some(offset);
                }
                frames
            }
        };

        let mut table = FrameTable::default();
        let mut indexes: HashMap<Frame, usize> = HashMap::default();
        let mut expanded: HashMap<FrameRef, Vec<usize>> = HashMap::default();
        for (id, places) in wanted() {
            let mut frames = Vec::with_capacity(places.len());
            for &place in places {
                let intern = |frame: Frame| {
                    *indexes.entry(frame).or_insert_with_key(|frame| {
                        table.frames.push((frame.clone(), rank(frame)));
                        table.frames.len() - 1
                    })
                };
                let known = expanded
                    .entry(place)
                    .or_insert_with(|| expand(place).into_iter().map(intern).collect());
                frames.extend(known.iter().take(MAX_INLINED_FRAMES));
            }
            table.stacks.push((id, frames));
        }
        table.remarks = found.remarks;
        table
    }
}
