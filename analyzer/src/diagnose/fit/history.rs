//! One small run, as a list of allocations and frees that can be compared with another run's.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use poolscope_schema::fact;
use poolscope_schema::note::FrameRef;
use poolscope_schema::{Columns, StackId};

use super::growth::Observed;
use crate::Result;
use crate::analysis::roles::{Life, Purpose, Role, Roles};
use crate::analysis::state::sum;
use crate::pytorch_settings::{MIN_BLOCK_BYTES, SMALL_REQUEST_BYTES, Settings};
use crate::trace::Meta;

#[derive(Debug, Clone, Copy)]
pub struct Tensor {
    /// A hash of its stack, which is the same in every run of a program.
    pub site: u64,
    pub size: Observed,
    pub role: Role,
    pub stream: u64,
    /// For the gradient of a linear layer's bias: its elements and its bytes.
    pub bias: Option<(u64, u64)>,
    /// The place of its allocation in [`History::events`].
    pub born: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    /// An index into [`History::tensors`].
    pub tensor: usize,
    pub is_free: bool,
    /// The program emptied the allocator's cache just before this.
    pub follows_flush: bool,
}

#[derive(Debug, Clone, Default)]
pub struct History {
    pub value: u64,
    pub tensors: Vec<Tensor>,
    pub events: Vec<Event>,
    /// For each kind of linear layer with a bias, the elements of its bias and of its weight.
    pub linear_layers: BTreeSet<(u64, u64)>,
    /// Live throughout, in blocks that the trace does not list.
    pub unlisted_bytes: u64,
    /// The sizes of the parameters that lie outside the pool.
    pub mapped: Vec<u64>,
    /// The pool's own peak over these events.
    pub peak_allocated_bytes: u64,
}

impl History {
    /// The events before `end_seq`. `settings` are those of a pool that gives only block sizes.
    pub fn of(
        roles: &Roles,
        value: u64,
        end_seq: u64,
        settings: Option<&Settings>,
    ) -> Result<History> {
        let (trace, meta) = (roles.trace, roles.trace.meta());
        let mut lives: Vec<(Life, Purpose)> = Vec::new();
        roles.for_each_life(|life, purpose| {
            if life.block.seq < Some(end_seq) {
                lives.push((*life, purpose));
            }
        })?;
        let mut sites: HashMap<Option<StackId>, u64> = HashMap::default();
        let mut site_of = |stack| *sites.entry(stack).or_insert_with(|| site(meta, stack));
        // Blocks that are older than the history have no order of their own.
        lives.sort_by_cached_key(|(life, _)| {
            (life.block.seq, site_of(life.block.stack), life.block.size_bytes)
        });

        let mut history = History { value, ..History::default() };
        let (mut flushes, mut reserved_bytes) = (Vec::new(), None);
        trace.for_each_event(0..end_seq, Columns::NONE, |event| {
            if event.shape.pool == roles.pool {
                let before = std::mem::replace(&mut reserved_bytes, event.totals.reserved_bytes);
                flushes.extend((reserved_bytes < before).then_some(event.seq));
                history.peak_allocated_bytes =
                    history.peak_allocated_bytes.max(event.totals.allocated_bytes);
            }
        });
        let mut order: Vec<(Option<u64>, usize, bool)> = Vec::new();
        let weights = lives.iter().filter_map(|(_, purpose)| purpose.tensor);
        // By module, the elements of its weight, if that is a matrix.
        let matrix = |own: &'_ fact::Tensor| match dimensions(own)[..] {
            [rows, columns] if own.name.contains("weight") => {
                Some((own.module.clone()?, rows.saturating_mul(columns)))
            }
            _ => None,
        };
        let linear: HashMap<String, u64> = weights.filter_map(matrix).collect();
        for (index, (life, purpose)) in lives.iter().enumerate() {
            let (block, role) = (life.block, purpose.role);
            let bias = purpose.tensor.filter(|_| role == Role::Gradients).and_then(|own| {
                let ([elements], weight) =
                    (dimensions(own).try_into().ok()?, linear.get(own.module.as_ref()?)?);
                (own.name.contains("bias") && own.bytes > 0).then(|| {
                    history.linear_layers.insert((elements, *weight));
                    (elements, own.bytes)
                })
            });
            let size = observed(life, purpose, value, settings);
            let (site, stream) = (site_of(block.stack), block.stream.unwrap_or(0));
            history.tensors.push(Tensor { site, size, role, stream, bias, born: 0 });
            order.push((block.seq, index, false));
            order
                .extend(life.died.filter(|&seq| seq < end_seq).map(|seq| (Some(seq), index, true)));
        }
        order.sort_unstable();
        let mut flushes = flushes.into_iter().peekable();
        for (seq, tensor, is_free) in order {
            let follows_flush =
                std::iter::from_fn(|| flushes.next_if(|&at| Some(at) <= seq)).count() > 0;
            if !is_free {
                history.tensors[tensor].born = history.events.len();
            }
            history.events.push(Event { tensor, is_free, follows_flush });
        }

        history.mapped = roles.mapped_at(end_seq).map(|tensor| tensor.bytes).collect();
        let older = lives.iter().filter(|(life, _)| life.block.seq.is_none());
        let opening_bytes = meta.pool(roles.pool).map_or(0, |pool| pool.opening.allocated_bytes);
        history.unlisted_bytes =
            opening_bytes.saturating_sub(sum(older.map(|own| own.0.block.block_bytes)));
        if history.unlisted_bytes >= sum(history.mapped.iter().copied()) {
            // They are not mapped, but older than the recording.
            history.mapped.clear();
        }
        Ok(history)
    }

    /// The tensor of the event at `place`, and whether that frees it.
    pub fn at(&self, place: usize) -> Option<(&Tensor, bool)> {
        self.events.get(place).map(|event| (&self.tensors[event.tensor], event.is_free))
    }

    /// True if the event at `place` is like the one `period` events before it.
    pub fn repeats(&self, place: usize, period: usize) -> bool {
        let earlier = place.checked_sub(period).and_then(|earlier| self.at(earlier));
        earlier.zip(self.at(place)).is_some_and(|((a, a_frees), (b, b_frees))| {
            (a.site, a_frees) == (b.site, b_frees)
                && a.size.least_bytes.max(b.size.least_bytes)
                    <= a.size.most_bytes.min(b.size.most_bytes)
        })
    }

    /// The bytes of all the blocks that ever had this role.
    pub fn bytes_of(&self, role: Role) -> u64 {
        sum(self.tensors.iter().filter(|own| own.role == role).map(|own| own.size.most_bytes))
    }
}

/// Those in a form such as `float32[512, 128]`.
fn dimensions(tensor: &fact::Tensor) -> Vec<u64> {
    let list = tensor.form.split_once('[').and_then(|own| own.1.strip_suffix(']'));
    list.unwrap_or_default().split(',').filter_map(|number| number.trim().parse().ok()).collect()
}

fn observed(life: &Life, purpose: &Purpose, value: u64, settings: Option<&Settings>) -> Observed {
    let most_bytes = purpose.request_bytes.unwrap_or(life.block.size_bytes);
    let Some(settings) = settings.filter(|_| purpose.request_bytes.is_none()) else {
        return Observed { value, least_bytes: most_bytes, most_bytes };
    };
    let has_tail = life.may_have_tail && settings.may_keep_tail(most_bytes);
    let rounded = if has_tail {
        (most_bytes - SMALL_REQUEST_BYTES).max(SMALL_REQUEST_BYTES)
    } else {
        most_bytes
    };
    Observed { value, least_bytes: rounded.saturating_sub(MIN_BLOCK_BYTES - 1), most_bytes }
}

/// Files are left out, because generated code lies at another path in each run. So are the outer
/// frames, which may pass the value on in another way.
fn site(meta: &Meta, stack: Option<StackId>) -> u64 {
    const FRAMES: usize = 8;
    let mut hasher = FixedState::default().build_hasher();
    let places =
        stack.and_then(|id| meta.stacks.get(&id)).into_iter().flat_map(|stack| &stack.frames);
    let frames = places.filter_map(|place| match place {
        FrameRef::Source(id) => meta.frames.get(id),
        FrameRef::Code { .. } => None,
    });
    for frame in frames.filter(|frame| frame.function != "<module>").take(FRAMES) {
        frame.function.hash(&mut hasher);
    }
    hasher.finish()
}
