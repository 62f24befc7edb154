//! Follows the ranges that are open on each thread. Memory events have no link to them: one belongs
//! to the ranges of its thread that contain its time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use poolscope_schema::StackId;

use super::names::Names;
use super::record::Range;
use crate::input::fault::Result;
use crate::input::sink::Sink;
use crate::limits;

/// Ranges nested deeper than this are passed over.
const MAX_OPEN: usize = 4 * limits::STACK_FRAMES;

struct Call {
    end_ns: i64,
    range: Range,
    /// The stack that ends here, once a memory event has needed it.
    stack: Option<StackId>,
}

/// The operators and Python functions that one thread is in, outermost first.
#[derive(Default)]
pub struct Calls {
    open: Vec<Call>,
}

impl Calls {
    pub fn begin(&mut self, time_ns: i64, range: Range) {
        while self.open.pop_if(|call| call.end_ns <= time_ns).is_some() {}
        if self.open.len() < MAX_OPEN {
            let end_ns = time_ns.saturating_add_unsigned(range.duration_ns);
            self.open.push(Call { end_ns, range, stack: None });
        }
    }

    pub fn stack_at(
        &mut self,
        time_ns: i64,
        names: &mut Names,
        sink: &mut Sink,
    ) -> Result<Option<StackId>> {
        while self.open.pop_if(|call| call.end_ns < time_ns).is_some() {}
        let Some(innermost) = self.open.len().checked_sub(1) else { return Ok(None) };
        if self.open[innermost].stack.is_none() {
            let outward = || self.open.iter().rev().map(|call| call.range);
            let frames = outward().map(|range| names.frame(range.name, sink));
            let mut frames = frames.collect::<Result<Vec<u32>>>()?;
            if let Some(call_stack) = outward().find_map(|range| range.call_stack) {
                frames.extend(names.call_stack(call_stack, sink)?);
            }
            self.open[innermost].stack = sink.stack(&frames)?;
        }
        Ok(self.open[innermost].stack)
    }
}

/// The phases that are open, by their end. Of two that end together, the inner ends first.
#[derive(Default)]
pub struct Phases {
    ends: BinaryHeap<(Reverse<i64>, u64)>,
}

impl Phases {
    pub fn add(&mut self, end_ns: i64, span: u64) {
        self.ends.push((Reverse(end_ns), span));
    }

    /// The end and the span of a phase that is over by `time_ns`.
    pub fn pop_ended(&mut self, time_ns: i64) -> Option<(i64, u64)> {
        self.ends.peek().filter(|first| first.0.0 <= time_ns)?;
        self.ends.pop().map(|(Reverse(end_ns), span)| (end_ns, span))
    }
}
