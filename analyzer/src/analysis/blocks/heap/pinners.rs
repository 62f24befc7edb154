//! Ranks call sites by the idle memory that their blocks pin.
//!
//! Pins are small, so few of them have a sampled stack. One without is given to the call site that
//! made nearly all the sampled blocks of its exact size, or else listed by that size.

use foldhash::{HashMap, HashSet};
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::{Columns, Kind, PoolId, StackId};
use serde::Serialize;

use super::Live;
use crate::analysis::sites::{Frame, Stacks};
use crate::analysis::state::sum;
use crate::trace::Trace;
use crate::units::count;

/// The share of a size's samples that one call site must have.
const LEAST_SHARE: f64 = 0.75;
/// Only this many sizes, those that pin the most, are looked up.
const MOST_SIZES: usize = 2000;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Pinner {
    pub name: String,
    pub idle_bytes: u64,
    /// The blocks that pin it, and their size.
    pub blocks: u64,
    pub live_bytes: u64,
    /// The part of `idle_bytes` whose blocks have no stack, and were matched by their size.
    pub inferred_bytes: u64,
    /// Innermost first. Empty where only the blocks' size is known.
    pub frames: Vec<Frame>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Origin {
    Stack(StackId),
    Size(u32),
}

/// For each size of request, how many sampled blocks each stack made.
type Samples = HashMap<u32, HashMap<StackId, u64>>;

pub(super) fn rank(
    trace: &Trace,
    pool: PoolId,
    blocks: &[Live],
    pins: &[(usize, u64)],
    limit: usize,
) -> Vec<Pinner> {
    let mut by_origin = HashMap::<Origin, Pinner>::default();
    for own in pins.chunk_by(|a, b| a.0 == b.0) {
        let block = &blocks[own[0].0];
        let origin = block.stack.map_or(Origin::Size(block.request_bytes), Origin::Stack);
        let (idle_bytes, live_bytes) =
            (sum(own.iter().map(|pin| pin.1)), block.end - block.address);
        let more = Pinner { idle_bytes, blocks: 1, live_bytes, ..Pinner::default() };
        by_origin.entry(origin).or_default().add(&more);
    }
    let mut origins: Vec<_> = by_origin.into_iter().collect();
    origins.sort_unstable_by_key(|(origin, own)| (std::cmp::Reverse(own.idle_bytes), *origin));

    let size = |origin: &Origin| if let Origin::Size(bytes) = origin { Some(*bytes) } else { None };
    let sizes = origins.iter().filter_map(|own| size(&own.0)).take(MOST_SIZES).collect();
    let samples = samples(trace, pool, blocks, sizes);
    let own =
        |(origin, _): &(Origin, _)| if let Origin::Stack(id) = origin { Some(*id) } else { None };
    let sampled = samples.values().flat_map(|stacks| stacks.keys().copied());
    let stacks = Stacks::resolve(trace, origins.iter().filter_map(own).chain(sampled));

    let (mut pinners, mut places) = (Vec::<Pinner>::new(), HashMap::default());
    for (origin, mut more) in origins {
        let (stack, name) = match origin {
            Origin::Stack(stack) => (Some(stack), stacks.name(Some(stack))),
            Origin::Size(bytes) => match samples.get(&bytes).and_then(|own| usual(&stacks, own)) {
                Some((stack, name)) => {
                    more.inferred_bytes = more.idle_bytes;
                    (Some(stack), name)
                }
                None => (None, format!("blocks of {} bytes", count(bytes.into()))),
            },
        };
        let place = *places.entry(name.clone()).or_insert(pinners.len());
        if place == pinners.len() {
            pinners.push(Pinner {
                name,
                frames: stacks.frames(stack).cloned().collect(),
                ..Pinner::default()
            });
        }
        pinners[place].add(&more);
    }
    pinners.sort_by_key(|own| std::cmp::Reverse(own.idle_bytes));
    pinners.truncate(limit);
    pinners
}

impl Pinner {
    /// Its blocks in a few words, to follow "live blocks".
    pub fn origin(&self) -> String {
        match self.frames.is_empty() {
            true => self.name.clone(),
            false => format!("those of {}", self.name),
        }
    }

    fn add(&mut self, more: &Pinner) {
        self.blocks += more.blocks;
        self.idle_bytes = sum([self.idle_bytes, more.idle_bytes]);
        self.live_bytes = sum([self.live_bytes, more.live_bytes]);
        self.inferred_bytes = sum([self.inferred_bytes, more.inferred_bytes]);
    }
}

/// Those of the live blocks where there are any, and else those of the whole trace.
fn samples(trace: &Trace, pool: PoolId, blocks: &[Live], mut sizes: HashSet<u32>) -> Samples {
    let mut samples = Samples::default();
    for block in blocks {
        if let Some(stack) = block.stack.filter(|_| sizes.contains(&block.request_bytes)) {
            *samples.entry(block.request_bytes).or_default().entry(stack).or_default() += 1;
        }
    }
    sizes.retain(|bytes| !samples.contains_key(bytes));
    let mut decoder = ChunkDecoder::default();
    for piece in trace.pieces().iter().filter(|_| !sizes.is_empty()) {
        let Some(batch) = trace.batch(piece, Columns::STACK, &mut decoder) else { continue };
        for (indexes, stack) in batch.stack.spans(0..batch.len()) {
            let Some(stack) = stack.map(|id| StackId(id as u32)) else { continue };
            let shapes = indexes.map(|index| batch.shape(index));
            let own = shapes.filter(|shape| (shape.pool, shape.kind) == (pool, Kind::Allocate));
            let requests = own.filter_map(|shape| u32::try_from(shape.size_bytes).ok());
            for bytes in requests.filter(|bytes| sizes.contains(bytes)) {
                *samples.entry(bytes).or_default().entry(stack).or_default() += 1;
            }
        }
    }
    samples
}

/// The call site that has nearly all of `samples`, with one of its stacks.
fn usual(stacks: &Stacks, samples: &HashMap<StackId, u64>) -> Option<(StackId, String)> {
    let mut sites = HashMap::<String, (u64, StackId)>::default();
    for (&stack, &times) in samples {
        let site = sites.entry(stacks.name(Some(stack))).or_insert((0, stack));
        *site = (site.0 + times, site.1.min(stack));
    }
    let (name, (times, stack)) = sites.into_iter().max_by_key(|site| site.1)?;
    (times as f64 >= samples.values().sum::<u64>() as f64 * LEAST_SHARE).then_some((stack, name))
}
