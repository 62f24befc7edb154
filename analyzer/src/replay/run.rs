//! The replay loop: one script through one policy.

use std::io;

use super::policy::{Device, Layout, OldBlock, Policy, Usage};
use super::script::{Action, Script, Step};

/// Frees are announced to the policy for this many steps at a time.
const LOOKAHEAD: usize = 64;

/// The device from each sequence id on, in rising order. The first holds from the start.
pub type Schedule = [(u64, Device)];

/// What becomes of the blocks that were live when the history began.
#[derive(Debug, Clone, Copy)]
pub enum Start<'a> {
    Recorded,
    /// They are allocated afresh.
    Relaid,
    /// They take the places that this gives them.
    From(&'a Layout),
}

#[derive(Debug, Clone, Copy)]
pub struct Plan<'a> {
    pub devices: &'a Schedule,
    /// Added to the room on every device.
    pub spare_bytes: i64,
    pub start: Start<'a>,
    /// The last event to run.
    pub last_seq: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Replayed {
    pub peak_reserved_bytes: u64,
    pub driver_calls: u64,
    pub flushes: u64,
    /// Where memory ran out although the recording went on. The replay ends there.
    pub stopped_at: Option<u64>,
    /// The recording's failed requests that failed again, in order.
    pub refused: Vec<u64>,
}

impl Replayed {
    pub fn fits(&self) -> bool {
        self.stopped_at.is_none() && self.refused.is_empty()
    }

    /// True if the replay came to this failed request, and served it.
    pub fn got_past(&self, seq: u64) -> bool {
        self.stopped_at.is_none_or(|stop| stop > seq) && self.refused.binary_search(&seq).is_err()
    }

    pub fn first_failure(&self) -> Option<u64> {
        self.refused.first().copied().or(self.stopped_at)
    }
}

/// `watch` is told the reserved total after each step.
pub fn run<P: Policy>(
    script: &Script,
    policy: &mut P,
    plan: Plan,
    mut watch: impl FnMut(u64, u64),
) -> io::Result<Replayed> {
    let mut outcome = Replayed::default();
    let (first, mut later) = plan.devices.split_first().unwrap_or((&(0, Device::UNLIMITED), &[]));
    script.lanes.iter().for_each(|&lane| policy.add_lane(lane));
    policy.set_device(first.1, plan.spare_bytes);
    policy.set_unseen(script.unseen_bytes);
    let opened = open(script, policy, plan.start) && make_room(policy);
    let Usage { driver_calls: calls_before, flushes: flushes_before, reserved_bytes, .. } =
        policy.usage();
    outcome.peak_reserved_bytes = reserved_bytes;
    if !opened {
        return Ok(Replayed { stopped_at: Some(0), ..outcome });
    }

    script.read(|steps| {
        for (index, step) in steps.iter().enumerate() {
            if index % LOOKAHEAD == 0 {
                anticipate(&steps[index..], policy);
            }
            if step.seq > plan.last_seq {
                return false;
            }
            let mut going = true;
            while let [(from_seq, device), rest @ ..] = later
                && *from_seq <= step.seq
            {
                later = rest;
                policy.set_device(*device, plan.spare_bytes);
                going = make_room(policy);
            }
            going = going && take(step, policy, &mut outcome);
            let reserved_bytes = policy.usage().reserved_bytes;
            outcome.peak_reserved_bytes = outcome.peak_reserved_bytes.max(reserved_bytes);
            watch(step.seq, reserved_bytes);
            if !going {
                outcome.stopped_at = Some(step.seq);
                return false;
            }
        }
        true
    })?;
    let usage = policy.usage();
    outcome.driver_calls = usage.driver_calls - calls_before;
    outcome.flushes = usage.flushes - flushes_before;
    Ok(outcome)
}

#[inline]
fn anticipate(steps: &[Step], policy: &impl Policy) {
    let (mut slots, mut count) = ([0; LOOKAHEAD], 0);
    for step in steps.iter().take(LOOKAHEAD) {
        slots[count] = step.slot;
        count += usize::from(step.action == Action::Free);
    }
    policy.anticipate(&slots[..count]);
}

/// False if the replay cannot go on.
#[inline]
fn take(step: &Step, policy: &mut impl Policy, outcome: &mut Replayed) -> bool {
    match step.action {
        Action::Allocate => return policy.allocate(step.slot, step.request()),
        Action::Free => policy.free(step.slot),
        Action::Attempt if policy.allocate(step.slot, step.request()) => policy.free(step.slot),
        Action::Attempt => outcome.refused.push(step.seq),
        Action::Defer => policy.defer(step.slot),
        Action::Hint => policy.hint_address(step.value),
        Action::EmptyCache => policy.empty_cache(),
        Action::Retire => policy.retire(step.lane),
        Action::Unseen => {
            policy.set_unseen(step.value);
            return make_room(policy);
        }
    }
    true
}

fn open(script: &Script, policy: &mut impl Policy, start: Start) -> bool {
    let opening = &script.opening;
    let laid = match start {
        Start::Recorded => Some(opening),
        Start::From(layout) => Some(layout),
        Start::Relaid => None,
    };
    if let Some(layout) = laid {
        policy.restore(layout);
        return true;
    }
    // A private pool stays as it was: what looks idle in it may be a graph's working memory.
    let is_private = |lane: u16| script.lanes[usize::from(lane)].private_pool.is_some();
    let (kept, moved): (Vec<OldBlock>, Vec<OldBlock>) =
        opening.blocks.iter().partition(|block| is_private(block.request.lane));
    let extents = opening.extents.iter().filter(|extent| is_private(extent.lane));
    policy.restore(&Layout { extents: extents.copied().collect(), blocks: kept });
    let placed = moved.iter().all(|block| policy.allocate(block.slot, block.request));
    moved.iter().filter(|block| block.pending).for_each(|block| policy.defer(block.slot));
    placed
}

fn make_room(policy: &mut impl Policy) -> bool {
    if policy.is_over_capacity() {
        policy.empty_cache();
    }
    !policy.is_over_capacity()
}
