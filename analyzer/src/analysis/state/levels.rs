//! Site history: the totals by call site that a budget keeps for instants whose events it took.

use poolscope_schema::fact::SiteLevels;
use poolscope_schema::{Fact, PoolId, Totals};

use super::held::Held;
use crate::Result;
use crate::analysis::moment::{Moment, Position};
use crate::trace::{At, Trace};
use crate::units;

/// A pool's site history, in order. [`PoolState::at`](super::PoolState::at) takes each instant's id.
pub fn site_history(trace: &Trace, pool: PoolId) -> impl Iterator<Item = (&At, &SiteLevels)> {
    trace.meta().facts.iter().filter_map(move |(at, fact)| match fact {
        Fact::SiteLevels(levels) if levels.pool == pool => Some((at, levels)),
        _ => None,
    })
}

impl Held {
    /// The state at an instant of the site history.
    pub fn of_levels(trace: &Trace, pool: PoolId, seq: u64) -> Option<Held> {
        let (_, levels) = site_history(trace, pool).find(|(at, _)| at.seq == seq)?;
        let totals = Totals { allocated_bytes: levels.allocated_bytes, ..Totals::default() };
        Some(Held {
            seq,
            from_seq: seq,
            site_totals: levels.sites.clone(),
            levels: Some((totals, levels.cutoff_bytes)),
            ..Default::default()
        })
    }
}

/// Finds a moment for a question about call sites. If a budget took its events, this is the nearest
/// instant of the site history, and its description says so.
pub fn nearest_with_sites(trace: &Trace, pool: PoolId, moment: &Moment) -> Result<Position> {
    let found = moment.resolve(trace, pool);
    let is_lost = |seq: u64| {
        (1..trace.detail_begins().unwrap_or(0)).contains(&seq)
            && !trace.checkpoints().iter().any(|own| (own.pool, own.seq) == (pool, seq))
    };
    let instants = site_history(trace, pool).map(|(at, _)| at);
    let nearest = match (moment, &found) {
        (Moment::TimeUs(time_us), Err(_)) => {
            instants.min_by_key(|at| at.time_us.map_or(u64::MAX, |own| own.abs_diff(*time_us)))
        }
        (Moment::Oom(_), _) => None,
        (_, Ok(position)) if is_lost(position.next_seq) => {
            instants.min_by_key(|at| at.seq.abs_diff(position.next_seq))
        }
        _ => None,
    };
    let Some(at) = nearest else { return found };
    let time = at.time_us.map(|us| format!(", at {}", units::duration(us))).unwrap_or_default();
    let event = units::count(at.seq.saturating_sub(1));
    let description = format!("the kept instant nearest to {moment} (after event {event}{time})");
    Ok(Position { next_seq: at.seq, description })
}
