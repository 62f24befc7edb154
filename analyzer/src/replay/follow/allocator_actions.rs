//! Tells what the program asked for from what the allocator did on its own.
//!
//! A trace does not say whether memory was released because the program emptied the cache, which a
//! replay must repeat, or because the allocator made room, which a replay decides for itself.

use super::Follower;
use crate::replay::caching::Choice;
use crate::replay::policy::{Extent, LaneId, Policy, Request, Slot};
use crate::replay::script::{Action, Step};

/// What the allocator did on its own since the last request or free.
#[derive(Debug, Clone, Copy)]
pub(super) enum AllocatorAction {
    Completed(Slot),
    Released(Extent),
    Reserved(Extent),
}

impl Follower<'_> {
    /// Applies the actions that came before a request. Returns the model's choice for it, and the
    /// frees that the allocator's own flush completed: those belong after the request.
    pub(super) fn answer(&mut self, request: Request, failed: bool) -> (Choice, Vec<Slot>) {
        let actions = std::mem::take(&mut self.pending);
        let is_reserve = |action: &AllocatorAction| matches!(action, AllocatorAction::Reserved(_));
        let (before, growth) =
            actions.split_at(actions.iter().rposition(|a| !is_reserve(a)).map_or(0, |at| at + 1));
        let released = before.iter().any(|action| matches!(action, AllocatorAction::Released(_)));
        let reserved_before = self.model.usage().reserved_bytes.saturating_add(self.unseen_bytes);
        let room_bytes = self.room_bytes();
        let private_pool = self.found.script.lanes[usize::from(request.lane)].private_pool;
        // The allocator releases memory itself only on its way to getting more.
        let could_be_forced = (failed || !growth.is_empty())
            && (released || (failed && private_pool.is_none()))
            && !matches!(self.model.choose(request), Choice::Cached { .. });
        let is_trimming = could_be_forced && released && self.is_trimming(request, before);
        let avoids_flush = could_be_forced
            && room_bytes.is_some_and(|room| self.model.avoids_flush(request, room));

        let completed = self.apply(before, could_be_forced.then_some(request.lane));
        let choice = if could_be_forced {
            self.model.choose_growth(request)
        } else {
            self.model.choose(request)
        };
        let left_some = could_be_forced && !self.infers_segments && !self.model.is_flushed();
        let reserved_between = self.model.usage().reserved_bytes;
        self.apply(growth, None);

        let growth_bytes = self.model.usage().reserved_bytes.saturating_sub(reserved_between);
        let was_full =
            room_bytes.is_some_and(|room| reserved_before.saturating_add(growth_bytes) > room);
        if could_be_forced && (failed || (was_full && !left_some && !avoids_flush)) {
            self.found.flushing_pools.extend(private_pool.filter(|_| !left_some && !is_trimming));
            return (choice, completed);
        }
        // No call of the program's releases only part of the cache.
        self.found.partial_releases += u64::from(left_some);
        let emptied = released && !left_some && !is_trimming;
        let is_doubtful = could_be_forced && emptied && private_pool.is_none();
        self.found.doubtful_flushes += u64::from(is_doubtful && self.limits.failures.is_empty());
        self.script_actions(completed, emptied);
        (choice, Vec::new())
    }

    /// True if the allocator's steps before a flush account for all that `actions` released, even
    /// where that happened to be the whole cache.
    fn is_trimming(&self, request: Request, actions: &[AllocatorAction]) -> bool {
        let Some(room_bytes) = self.room_bytes() else { return false };
        let is_capped = self.model.settings().memory_fraction.is_some()
            || self.limits.device_at(self.seq).is_some_and(|device| device.limit_bytes.is_some());
        let mut released = actions.iter().filter_map(|action| match action {
            AllocatorAction::Released(extent) => Some(extent),
            _ => None,
        });
        released.all(|extent| self.model.may_trim(extent, request, room_bytes, is_capped))
    }

    /// What the pool could grow to now, if that is known.
    fn room_bytes(&self) -> Option<u64> {
        let device = self.limits.device_at(self.seq)?;
        let share = self.model.settings().memory_fraction.unwrap_or(1.0);
        let cap_bytes = device.limit_bytes.unwrap_or((share * device.total_bytes as f64) as u64);
        Some(device.capacity_bytes.min(cap_bytes))
    }

    /// Applies actions that no request follows, since the program must have caused them.
    #[inline]
    pub(super) fn settle_actions(&mut self) {
        if !self.pending.is_empty() {
            let actions = std::mem::take(&mut self.pending);
            let completed = self.apply(&actions, None);
            self.script_actions(
                completed,
                actions.iter().any(|a| matches!(a, AllocatorAction::Released(_))),
            );
        }
    }

    /// Tells the model. Returns the frees that were completed. A private pool that gives memory back
    /// is no longer in use, unless it is making room for a request in its lane `busy`.
    fn apply(&mut self, actions: &[AllocatorAction], busy: Option<LaneId>) -> Vec<Slot> {
        let mut completed = Vec::new();
        for action in actions {
            match *action {
                AllocatorAction::Completed(slot) => {
                    self.model.free(slot);
                    completed.push(slot);
                }
                AllocatorAction::Reserved(extent) => self.model.adopt(extent),
                AllocatorAction::Released(extent) => {
                    if self.has_private_pools
                        && let Some(lane) = self.model.lane_at(extent.address)
                        && Some(lane) != busy
                    {
                        self.push(Step { lane, ..self.step(Action::Retire) });
                    }
                    self.model.abandon(extent.address, extent.size_bytes);
                }
            }
        }
        completed
    }

    fn script_actions(&mut self, completed: Vec<Slot>, emptied: bool) {
        completed.into_iter().for_each(|slot| self.free(slot));
        if emptied {
            self.push(self.step(Action::EmptyCache));
        }
    }
}
