//! Site history: what is kept of a pool's call sites where a budget has taken the events.

use serde::{Deserialize, Serialize};

use crate::PoolId;
use crate::note::SiteTotal;

/// The allocated blocks of one pool at one instant, summed by stack.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteLevels {
    pub pool: PoolId,
    /// How many events the pool had had. A budget spaces the instants evenly by this.
    pub events: u64,
    /// The pool's own total.
    pub allocated_bytes: u64,
    /// In a light heap, the numbers of blocks are those that the samples stand for.
    pub sites: Vec<SiteTotal>,
    /// The smallest stacks may have been summed as blocks without one. None held more than this.
    pub cutoff_bytes: u64,
}
