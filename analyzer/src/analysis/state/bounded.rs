//! A pool's state in bounded memory. Listing a block takes far more memory than most blocks have, so
//! where very many are live they are only summed.

use foldhash::HashMap;
use poolscope_schema::note::{Block, SiteTotal};
use poolscope_schema::{Flags, StackId};

use super::held::Census;
use super::remainder::Remainder;
use super::{PoolState, States, sum};
use crate::Result;
use crate::units::counted;

/// More live blocks than this are summed. A pool with segments may list more, because only a list
/// shows its free blocks.
const MOST_LISTED: usize = 250_000;
const MOST_LISTED_IN_SEGMENTS: usize = 4 * MOST_LISTED;

pub(crate) struct BoundedState {
    /// If the blocks were summed it lists none, and its site totals hold the allocated ones.
    pub state: PoolState,
    pub summed: Option<Summed>,
}

#[derive(Default)]
pub(crate) struct Summed {
    /// How many blocks there are of each size, allocated (false) and pending (true).
    pub counts: HashMap<(u64, bool), u64>,
    /// What the allocated blocks hold beyond their requests.
    pub rounding_bytes: u64,
    /// By stack and class of size.
    sites: HashMap<(Option<StackId>, usize), SiteTotal>,
    census: Census,
}

impl Summed {
    pub fn blocks(&self) -> u64 {
        self.census.blocks
    }

    pub fn remark(&self) -> String {
        let blocks = counted(self.blocks(), "live block");
        format!("{blocks} are too many to place here; `poolscope blocks` shows where they lie")
    }

    fn add(&mut self, block: &Block) {
        let is_pending = block.flags.has(Flags::PENDING);
        self.census = self.census.and(Census::of(block));
        *self.counts.entry((block.block_bytes, is_pending)).or_default() += 1;
        if !is_pending {
            let rounding_bytes = block.block_bytes.saturating_sub(block.size_bytes);
            self.rounding_bytes = sum([self.rounding_bytes, rounding_bytes]);
            self.add_site(SiteTotal {
                stack: block.stack,
                blocks: 1,
                block_bytes: block.block_bytes,
            });
        }
    }

    fn add_site(&mut self, more: SiteTotal) {
        let empty = SiteTotal { stack: more.stack, ..Default::default() };
        self.sites.entry((more.stack, more.size_class())).or_insert(empty).add(more);
    }

    fn and(mut self, other: Summed) -> Summed {
        self.census = self.census.and(other.census);
        self.rounding_bytes = sum([self.rounding_bytes, other.rounding_bytes]);
        other
            .counts
            .into_iter()
            .for_each(|(key, count)| *self.counts.entry(key).or_default() += count);
        other.sites.into_values().for_each(|site| self.add_site(site));
        self
    }
}

impl BoundedState {
    /// What the allocated blocks hold beyond their requests.
    pub fn rounding_bytes(&self) -> u64 {
        let listed = self.state.allocated().map(|b| b.block_bytes.saturating_sub(b.size_bytes));
        sum(listed.chain(self.summed.as_ref().map(|summed| summed.rounding_bytes)))
    }
}

impl States<'_> {
    /// As [`States::at`], unless that would list too many blocks. A summed state cannot be followed
    /// further, so each takes a pass of its own.
    pub(crate) fn bounded_at(&mut self, seq: u64) -> Result<BoundedState> {
        let mut held = self.start(seq)?;
        let start = held.clone();
        let survivors = held.survivors(self.trace, self.pool, seq);
        let has_segments = held.segments.segments().next().is_some();
        if survivors.live.count()
            <= if has_segments { MOST_LISTED_IN_SEGMENTS } else { MOST_LISTED }
        {
            held.blocks = survivors.list();
            self.last = Some(held.clone());
            return Ok(BoundedState { state: self.describe_listed(held)?, summed: None });
        }
        self.last = Some(start);
        let mut summed = survivors.fold(Summed::default, Summed::add, Summed::and);
        let mut state = self.describe(held, summed.census)?;
        let mut sites: Vec<SiteTotal> = summed.sites.drain().map(|(_, site)| site).collect();
        sites.sort_unstable_by_key(|site| (site.stack, site.size_class()));
        let exact = |site| Remainder { left: site, least: site, doubt_bytes: 0 };
        state.site_totals.extend(sites.into_iter().map(exact));
        Ok(BoundedState { state, summed: Some(summed) })
    }
}
