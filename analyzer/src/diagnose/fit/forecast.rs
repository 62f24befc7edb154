//! Sends a model's requests through the caching allocator, and looks for the largest value that fits.

use foldhash::HashMap;
use serde::Serialize;

use super::model::{Model, Step};
use crate::analysis::roles::{ByRole, Role};
use crate::replay::caching::{Caching, Settings, TieBreak};
use crate::replay::policy::{Device, Lane, LaneId, MAX_REQUEST_BYTES, Policy, Request, Slot};

/// No value above this is tried.
pub const MOST_VALUE: u64 = 1 << 24;
/// The search goes down in strides of this part of the value, or of 1.
const STRIDES: u64 = 400;
/// A large run has some scratch memory that no small one shows, which moves the gaps between its
/// blocks. So the values this part above and below the one that is named must fit too.
const MARGIN: f64 = 0.015;
/// Streams beyond these share the last lane.
const MOST_LANES: usize = 64;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Prediction {
    pub value: u64,
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: u64,
    /// `None` without a capacity.
    pub fits: Option<bool>,
    /// What the requests at the peak are for.
    pub roles: ByRole,
    /// Of those, the bytes whose growth is a guess, because only one run has their tensors.
    pub guessed_bytes: u64,
    /// Of those, the bytes that grew faster than the value, and were carried on along a line.
    #[serde(skip)]
    pub steep_bytes: u64,
}

#[derive(Clone)]
pub struct Forecast<'a> {
    pub model: &'a Model,
    pub settings: Settings,
    pub tie_break: TieBreak,
    /// The runs were on the host, whose allocator rounds nothing.
    pub is_host: bool,
}

impl Forecast<'_> {
    /// `None` if the requests would be too many, or too large for any device.
    pub fn predict(&self, value: u64, capacity_bytes: Option<u64>) -> Option<Prediction> {
        let steps = self.model.steps(value, true)?;
        let limited = capacity_bytes.map(|bytes| self.replay(&steps, Device::of(bytes)));
        let (allocated_bytes, peak_reserved_bytes) =
            limited.flatten().or_else(|| self.replay(&steps, Device::UNLIMITED))?;
        let steps = if self.is_host { self.model.steps(value, false)? } else { steps };
        let (requested_bytes, end) = self.demand(&steps);
        let mut live = HashMap::default();
        for step in &steps[..end] {
            match *step {
                Step::Allocate { slot, bytes, tensor } => _ = live.insert(slot, (bytes, tensor)),
                Step::Free { slot } => _ = live.remove(&slot),
                Step::EmptyCache => {}
            }
        }
        let (model, mut roles) = (self.model, ByRole::default());
        let (mut guessed_bytes, mut steep_bytes) = (0, 0);
        for (bytes, tensor) in live.into_values() {
            let Some(tensor) = tensor else {
                roles.add(Role::Temporaries, bytes);
                continue;
            };
            roles.add(model.history.tensors[tensor].role, bytes);
            guessed_bytes += if model.is_guessed[tensor] { bytes } else { 0 };
            steep_bytes +=
                if model.growths[tensor].is_steep(model.history.value) { bytes } else { 0 };
        }
        roles.add(Role::Other, model.history.unlisted_bytes);
        model.history.mapped.iter().for_each(|&bytes| roles.add(Role::Parameters, bytes));
        Some(Prediction {
            value,
            peak_allocated_bytes: if self.is_host { requested_bytes } else { allocated_bytes },
            peak_reserved_bytes,
            fits: limited.map(|peaks| peaks.is_some()),
            roles,
            guessed_bytes,
            steep_bytes,
        })
    }

    /// The most that the live requests add up to, and how many steps lead there.
    fn demand(&self, steps: &[Step]) -> (u64, usize) {
        let (mut sizes, mut total, mut peak) =
            (Vec::new(), u128::from(self.model.history.unlisted_bytes), (0, 0));
        for (index, step) in steps.iter().enumerate() {
            match *step {
                Step::Allocate { bytes, .. } => {
                    sizes.push(bytes);
                    total += u128::from(bytes);
                }
                Step::Free { slot } => total -= u128::from(sizes[slot as usize]),
                Step::EmptyCache => {}
            }
            if total > peak.0 {
                peak = (total, index + 1);
            }
        }
        (peak.0.try_into().unwrap_or(u64::MAX), peak.1)
    }

    /// The peaks of allocated and reserved; `None` if memory runs out.
    fn replay(&self, steps: &[Step], device: Device) -> Option<(u64, u64)> {
        let history = &self.model.history;
        let mut allocator = Caching::new(self.settings.clone(), self.tie_break);
        allocator.set_device(device, 0);
        let (mut streams, mut peaks) = (Vec::new(), (0, 0));
        let mut allocate = |allocator: &mut Caching, slot: Slot, size_bytes: u64, stream: u64| {
            if !streams.contains(&stream) && streams.len() < MOST_LANES {
                streams.push(stream);
                allocator.add_lane(Lane { stream, private_pool: None });
            }
            let lane =
                streams.iter().position(|&own| own == stream).unwrap_or(MOST_LANES - 1) as LaneId;
            allocator.allocate(slot, Request { size_bytes, lane }).then(|| {
                let usage = allocator.usage();
                peaks = (usage.allocated_bytes.max(peaks.0), usage.reserved_bytes.max(peaks.1));
            })
        };
        // On a GPU, parameters that were mapped from a file would be in the pool too.
        let fixed =
            history.mapped.iter().chain([&history.unlisted_bytes]).filter(|&&bytes| bytes > 0);
        let mut first_slot = 0;
        for &bytes in fixed {
            allocate(&mut allocator, first_slot, bytes.min(MAX_REQUEST_BYTES), 0)?;
            first_slot += 1;
        }
        for step in steps {
            match *step {
                Step::Allocate { slot, bytes, tensor } => {
                    let stream = tensor.map_or(0, |tensor| history.tensors[tensor].stream);
                    allocate(&mut allocator, first_slot + slot, bytes, stream)?;
                }
                Step::Free { slot } => allocator.free(first_slot + slot),
                Step::EmptyCache => allocator.empty_cache(),
            }
        }
        Some(peaks)
    }

    pub fn fits(&self, value: u64, capacity_bytes: u64) -> bool {
        self.model
            .steps(value, true)
            .and_then(|steps| self.replay(&steps, Device::of(capacity_bytes)))
            .is_some()
    }

    /// The largest value whose live requests never add up to more than the capacity. No setting
    /// fits more. 0 if there is none.
    pub fn ceiling(&self, capacity_bytes: u64) -> u64 {
        let is_within = |value| {
            self.model
                .steps(value, true)
                .is_some_and(|steps| self.demand(&steps).0 <= capacity_bytes)
        };
        let (mut within, mut beyond) = (0, 1);
        while beyond <= MOST_VALUE && is_within(beyond) {
            (within, beyond) = (beyond, beyond * 2);
        }
        while within < MOST_VALUE && beyond - within > 1 {
            let middle = within.midpoint(beyond);
            if is_within(middle) { within = middle } else { beyond = middle }
        }
        within
    }

    /// The largest value from `ceiling` down to above `floor` that fits with a [`MARGIN`].
    /// Fragmentation makes some values fail although a larger one fits, so they are tried in turn.
    pub fn largest(&self, floor: u64, ceiling: u64, capacity_bytes: u64) -> Option<u64> {
        let lower = |&value: &u64| value.checked_sub((value / STRIDES).max(1));
        let margin = |value: u64| (value as f64 * MARGIN) as u64;
        let (mut highest, mut named) = (None, None);
        for value in std::iter::successors(Some(ceiling), lower) {
            if value == 0 || (value <= floor && named.is_none()) {
                break;
            }
            if !self.fits(value, capacity_bytes) {
                (highest, named) = (None, None);
                continue;
            }
            let top = *highest.get_or_insert(value);
            named = named.or((value + margin(value) <= top).then_some(value));
            if named.is_some_and(|named| value + margin(named) <= named) {
                return named;
            }
        }
        None
    }
}
