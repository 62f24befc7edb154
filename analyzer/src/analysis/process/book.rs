//! What one of the host's pools holds, as its blocks come and go.
//!
//! Only blocks that can have a page to themselves are kept with their addresses. The heap's small
//! blocks share their pages with their neighbours, so they are taken to be resident, and summed.
//! So are a light heap's samples, each of which stands for blocks at addresses that are not known.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use poolscope_schema::fact::{Allocator, Contents, Sampling};
use poolscope_schema::note::{Basis, Pool, StackMode};
use poolscope_schema::{Kind, PoolId, Shape, StackId};

use crate::analysis::state::sum;
use crate::trace::{Piece, Trace};

const SMALL_BYTES: u64 = 8 << 10;
/// From this size on, a block is likely to have a mapping to itself.
const MAPPED_BYTES: u64 = 128 << 10;
/// glibc keeps a word in front of each block, which is no more idle than the block is.
const GLIBC_HEADER_BYTES: u64 = 8;

/// In the order in which pools claim a byte: the innermost first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Tensors,
    /// A pool that the program reports itself. Its addresses need not be real ones.
    Own,
    Heap,
    Mappings,
    /// A heap whose record ended when tensors appeared. Its blocks may have been freed since.
    FormerHeap,
    HeapMappings,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Placed {
    pub address: u64,
    pub bytes: u64,
    pub seq: u64,
    pub stack: Option<StackId>,
}

impl Placed {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes)
    }
}

/// Some blocks of one stack.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sum {
    pub bytes: f64,
    pub blocks: f64,
    /// Where stacks are sampled: the bytes and the blocks without a stack that these stand for.
    pub other_bytes: f64,
    pub other_blocks: f64,
    pub variance: f64,
}

impl Sum {
    pub fn add(&mut self, more: Sum, times: f64) {
        self.bytes += more.bytes * times;
        self.blocks += more.blocks * times;
        self.other_bytes += more.other_bytes * times;
        self.other_blocks += more.other_blocks * times;
        self.variance += more.variance * times;
    }
}

/// Whose call sites are wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    All,
    /// All but those of this pool's small blocks, which are most of the work.
    Outside(PoolId),
}

/// How one pool's blocks are counted.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rules {
    pub pool: PoolId,
    pub role: Role,
    pub is_glibc: bool,
    /// Nobody asks who holds its small blocks, so they are only counted.
    pub only_counts_small: bool,
    interval_bytes: Option<u64>,
    light: Option<Sampling>,
}

impl Rules {
    pub fn of(trace: &Trace, pool: &Pool, detail: Detail) -> Option<Rules> {
        let description = trace.meta().description(pool.id);
        let role = match description.contents {
            _ if description.is_on_device() => return None,
            Contents::Tensors => Role::Tensors,
            Contents::Heap if pool.basis == Basis::UntilTensors => Role::FormerHeap,
            Contents::Heap => Role::Heap,
            Contents::Mappings => Role::Mappings,
            Contents::HeapMappings => Role::HeapMappings,
            _ => Role::Own,
        };
        let interval_bytes = match pool.stacks {
            StackMode::Sampled { interval_bytes } => Some(interval_bytes),
            StackMode::Off | StackMode::All => None,
        };
        Some(Rules {
            pool: pool.id,
            role,
            is_glibc: description.allocator == Allocator::Glibc,
            only_counts_small: detail == Detail::Outside(pool.id)
                && description.sampling().is_none(),
            interval_bytes,
            light: description.sampling(),
        })
    }

    pub fn is_light(&self) -> bool {
        self.light.is_some()
    }

    /// True if a block that comes and goes changes nothing. Tensors leave their addresses behind, and
    /// what a sample stands for depends on more than its block's size.
    pub fn forgets_freed_blocks(&self) -> bool {
        self.role != Role::Tensors && !self.is_light()
    }

    pub fn is_heap(&self) -> bool {
        matches!(self.role, Role::Heap | Role::FormerHeap)
    }

    pub fn is_small(&self, block_bytes: u64) -> bool {
        self.is_heap() && block_bytes < SMALL_BYTES
    }

    /// What the event of a block that is only summed stands for.
    fn weigh_loose(&self, size_bytes: u64, block_bytes: u64) -> Sum {
        let Some(light) = self.light else { return self.weigh(block_bytes) };
        let (blocks, variance) =
            (light.blocks(size_bytes, block_bytes), light.variance(size_bytes, block_bytes));
        let bytes = block_bytes as f64 + blocks * self.header_bytes() as f64;
        Sum { bytes, blocks, variance, ..Sum::default() }
    }

    fn is_loose(&self, size_bytes: u64, block_bytes: u64) -> bool {
        self.is_small(block_bytes) || self.light.is_some_and(|own| !own.is_certain(size_bytes))
    }

    /// How many blocks an event stands for.
    fn blocks(&self, size_bytes: u64, block_bytes: u64) -> i64 {
        self.light.map_or(1, |own| own.blocks(size_bytes, block_bytes).round().min(1e12) as i64)
    }

    pub fn header_bytes(&self) -> u64 {
        if self.is_glibc { GLIBC_HEADER_BYTES } else { 0 }
    }

    /// One block that has a stack. Drawn with probability `1 - exp(-x)`, it stands for
    /// `1 / (exp(x) - 1)` others.
    pub fn weigh(&self, block_bytes: u64) -> Sum {
        let drawn = |interval: u64| 1.0 / (block_bytes.max(1) as f64 / interval as f64).exp_m1();
        let (others, bytes) = (
            self.interval_bytes.map_or(0.0, drawn),
            block_bytes as f64 + self.header_bytes() as f64,
        );
        let variance = bytes * bytes * others * (others + 1.0);
        Sum { bytes, blocks: 1.0, other_bytes: bytes * others, other_blocks: others, variance }
    }
}

/// What one pool holds at one sequence id.
#[derive(Debug, Clone)]
pub(super) struct Layer {
    pub rules: Rules,
    /// By address.
    pub placed: Vec<Placed>,
    /// The blocks that have a stack and no address.
    pub sums: Vec<(StackId, Sum)>,
    /// All the blocks that are not placed, with their headers.
    pub loose_bytes: u64,
    /// How much of that may be in large blocks: inherited ones, or those that a budget summed.
    pub unknown_bytes: u64,
    /// Where this pool's blocks have ever been, if they are tensors.
    pub trodden: Vec<Range<u64>>,
}

pub(super) struct Book {
    pub rules: Rules,
    pub allocated_bytes: u64,
    blocks: i64,
    unknown_bytes: u64,
    placed: HashMap<u64, Placed>,
    small: HashMap<u64, StackId>,
    sums: HashMap<StackId, Sum>,
    trodden: BTreeMap<u64, u64>,
}

impl Book {
    pub fn new(rules: Rules, allocated_bytes: u64) -> Book {
        let (placed, small, sums, trodden) = Default::default();
        Book {
            rules,
            allocated_bytes,
            blocks: 0,
            unknown_bytes: allocated_bytes,
            placed,
            small,
            sums,
            trodden,
        }
    }

    pub fn apply(&mut self, shape: &Shape, block: Placed) {
        self.allocated_bytes = self.allocated_bytes.wrapping_add(shape.allocated_change());
        match shape.kind {
            Kind::Allocate => self.allocate(block, shape.size_bytes),
            Kind::Free => self.free(block.address, shape.size_bytes, block.bytes),
            _ => {}
        }
    }

    /// Adds the net change by small blocks that are only counted.
    pub fn count(&mut self, blocks: i64, bytes: u64) {
        self.blocks = self.blocks.saturating_add(blocks);
        self.allocated_bytes = self.allocated_bytes.wrapping_add(bytes);
    }

    fn allocate(&mut self, block: Placed, size_bytes: u64) {
        let rules = self.rules;
        self.blocks = self.blocks.saturating_add(rules.blocks(size_bytes, block.bytes));
        if block.address == 0 {
            return;
        }
        if !rules.is_loose(size_bytes, block.bytes) {
            self.placed.insert(block.address, block);
            if rules.role == Role::Tensors {
                self.tread(block.range());
            }
            return;
        }
        if size_bytes >= MAPPED_BYTES {
            self.unknown_bytes = self.unknown_bytes.saturating_add(block.bytes);
        }
        if let Some(stack) = block.stack {
            self.small.insert(block.address, stack);
            self.sums
                .entry(stack)
                .or_default()
                .add(rules.weigh_loose(size_bytes, block.bytes), 1.0);
        }
    }

    fn free(&mut self, address: u64, size_bytes: u64, bytes: u64) {
        let rules = self.rules;
        self.blocks = self.blocks.saturating_sub(rules.blocks(size_bytes, bytes));
        let is_unknown = match rules.is_loose(size_bytes, bytes) {
            false => self.placed.remove(&address).is_none(),
            true => {
                if let Some(stack) = self.small.remove(&address) {
                    self.sums
                        .entry(stack)
                        .or_default()
                        .add(rules.weigh_loose(size_bytes, bytes), -1.0);
                }
                size_bytes >= MAPPED_BYTES
            }
        };
        if is_unknown {
            self.unknown_bytes = self.unknown_bytes.saturating_sub(bytes);
        }
    }

    fn tread(&mut self, Range { mut start, mut end }: Range<u64>) {
        while let Some((&from, &to)) =
            self.trodden.range(..=end).next_back().filter(|own| *own.1 >= start)
        {
            self.trodden.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        }
        self.trodden.insert(start, end);
    }

    /// Starts afresh at `seq`, where a budget took the events before it. `piece` is the outline there.
    pub fn restore(&mut self, trace: &Trace, piece: &Piece, seq: u64) {
        let pool = self.rules.pool;
        let totals = trace.summary(piece).pool(pool).map(|own| own.closing);
        *self =
            Book::new(self.rules, totals.map_or(self.allocated_bytes, |own| own.allocated_bytes));
        let Some(checkpoint) =
            trace.checkpoints().iter().find(|own| (own.pool, own.seq) == (pool, seq))
        else {
            return;
        };
        let live = trace.checkpoint(checkpoint);
        self.unknown_bytes = 0;
        for block in live.blocks() {
            let seq = block.seq.unwrap_or(0);
            self.allocate(
                Placed {
                    address: block.address,
                    bytes: block.block_bytes,
                    seq,
                    stack: block.stack,
                },
                block.size_bytes,
            );
        }
        for total in live.sites() {
            let mean_bytes = total.block_bytes / total.blocks.max(1);
            self.blocks = self.blocks.saturating_add_unsigned(total.blocks).min(i64::MAX / 2);
            if !self.rules.is_small(mean_bytes) {
                self.unknown_bytes = self.unknown_bytes.saturating_add(total.block_bytes);
            }
            if let Some(stack) = total.stack {
                self.sums
                    .entry(stack)
                    .or_default()
                    .add(self.rules.weigh(mean_bytes), total.blocks as f64);
            }
        }
        if seq < piece.seqs.end {
            let listed = live.blocks().map(|block| block.block_bytes);
            self.allocated_bytes =
                sum(listed.chain(live.sites().iter().map(|total| total.block_bytes)));
        }
    }

    /// About how much work a layer and a join with it are.
    pub fn entries(&self) -> usize {
        self.placed.len() + self.sums.len()
    }

    pub fn layer(&self) -> Layer {
        let mut placed: Vec<Placed> = self.placed.values().copied().collect();
        placed.sort_unstable_by_key(|block| block.address);
        let loose_blocks = (self.blocks.max(0) as u64).saturating_sub(placed.len() as u64);
        let loose_bytes =
            self.allocated_bytes.saturating_sub(sum(placed.iter().map(|own| own.bytes)));
        Layer {
            rules: self.rules,
            placed,
            sums: self
                .sums
                .iter()
                .filter(|own| own.1.blocks > 0.5)
                .map(|(&stack, &sum)| (stack, sum))
                .collect(),
            loose_bytes: loose_bytes
                .saturating_add(loose_blocks.saturating_mul(self.rules.header_bytes())),
            unknown_bytes: self.unknown_bytes.min(loose_bytes),
            trodden: self.trodden.iter().map(|(&start, &end)| start..end).collect(),
        }
    }
}
