//! Phases, from a snapshot's `record_function` annotations. These have times but no place in the
//! history, no thread, and not always a partner.

use foldhash::HashMap;

use super::entries::Annotation;
use crate::input::fault::Result;
use crate::input::pickle::{Heap, Value};
use crate::input::sink::Sink;

struct Edge<'a> {
    time_us: u64,
    /// The phase's place among [`Phases::span_ids`].
    phase: usize,
    /// The name of the phase that begins here; `None` where it ends.
    begins: Option<&'a str>,
}

pub struct Phases<'a> {
    /// Latest first.
    edges: Vec<Edge<'a>>,
    span_ids: Vec<u64>,
    start_us: u64,
}

impl<'a> Phases<'a> {
    /// `start_us` is the time of the history's first entry.
    pub fn new(mut annotations: Vec<&Annotation>, heap: &'a Heap, start_us: u64) -> Phases<'a> {
        annotations.retain(|annotation| annotation.time_us > 0);
        annotations.sort_by_key(|annotation| annotation.time_us);
        let mut open: HashMap<(Value, Value), Vec<usize>> = HashMap::default();
        let (mut edges, mut unopened, mut is_over) = (Vec::new(), Vec::new(), Vec::new());
        for &Annotation { name, device, is_start, time_us } in annotations {
            let begins = Some(heap.text(name).unwrap_or("unnamed"));
            let alike = open.entry((name, device)).or_default();
            let fresh = is_over.len();
            let phase = if is_start { fresh } else { alike.pop().unwrap_or(fresh) };
            if phase == fresh {
                is_over.push(false);
            }
            if is_start {
                alike.push(phase);
                edges.push(Edge { time_us, phase, begins });
                continue;
            }
            if phase == fresh {
                unopened.push(Edge { time_us: 0, phase, begins });
            }
            is_over[phase] = time_us < start_us;
            edges.push(Edge { time_us, phase, begins: None });
        }
        // Of the phases that began before the annotations do, the last to end is the outermost.
        edges.reverse();
        edges.extend(unopened);
        edges.retain(|edge| !is_over[edge.phase]);
        Phases { edges, span_ids: vec![0; is_over.len()], start_us }
    }

    /// Writes the edges that come before an event at `time_us`. One at the very same microsecond
    /// counts as inside the phase.
    #[inline]
    pub fn advance(&mut self, time_us: u64, sink: &mut Sink) -> Result<()> {
        let is_due = |edge: &mut Edge| {
            edge.time_us < time_us || (edge.time_us == time_us && edge.begins.is_some())
        };
        while let Some(edge) = self.edges.pop_if(is_due) {
            let time_us = Some(edge.time_us.saturating_sub(self.start_us));
            match edge.begins {
                Some(name) => self.span_ids[edge.phase] = sink.begin_span(name, time_us, None)?,
                None => sink.end_span(self.span_ids[edge.phase], time_us)?,
            }
        }
        Ok(())
    }
}
