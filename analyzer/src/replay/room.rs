//! How much memory a pool could have had, as its failures reveal it.
//!
//! At a failure the pool's room is what it had reserved plus what the device had free. Where the
//! trace lacks the second figure, or the device had enough and a cap refused, the room is only known
//! to lie between what the pool has held and what it asked for.

use poolscope_schema::note::Pool;
use poolscope_schema::{Columns, Event, Kind};

use super::caching::{MIB, Settings};
use super::policy::Device;
use crate::analysis::gpu;
use crate::trace::Trace;

/// A driver can refuse a request that its own count of free memory covers by about this much.
const DRIVER_SLACK_BYTES: u64 = 32 * MIB;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Failure {
    pub event: Event,
    /// `None` if the pool does not say what it has reserved.
    pub room: Option<Room>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Room {
    /// The pool could have grown to this.
    pub least_bytes: u64,
    /// It could not have grown beyond this.
    pub most_bytes: u64,
    /// A memory fraction refused the request, not the driver.
    pub capped: bool,
    /// The most that the pool held, or could have held, at an earlier time.
    pub earlier_bytes: u64,
    pub device: Device,
}

impl Room {
    /// True if the two ends are more than 1% apart.
    pub fn is_vague(&self) -> bool {
        self.most_bytes.saturating_sub(self.least_bytes) > self.least_bytes / 100
    }
}

/// A pool's failures, and the device that they imply at each point of its history.
#[derive(Debug, Clone, Default)]
pub struct Limits {
    pub failures: Vec<Failure>,
    /// Empty if nothing is known.
    pub devices: Vec<(u64, Device)>,
    /// The device's size, if the trace or the user states it.
    pub total_bytes: Option<u64>,
}

impl Limits {
    /// `settings` are those of a caching allocator. Other pools' failures get no [`Room`].
    pub fn of(
        trace: &Trace,
        pool: &Pool,
        settings: Option<&Settings>,
        total_bytes: Option<u64>,
    ) -> Limits {
        let total_bytes = total_bytes.or_else(|| stated_total(trace, pool));
        let mut limits = Limits { total_bytes, ..Default::default() };
        let has_failures = |piece: &&_| {
            trace.summary(piece).pool(pool.id).is_some_and(|own| own.count(Kind::Failed) > 0)
        };
        let mut pieces: Vec<_> =
            trace.pieces().iter().filter(has_failures).map(|p| p.seqs.clone()).collect();
        if let (Some(_), Some(last)) = (settings, pieces.last()) {
            pieces = vec![0..last.end; 1];
        }

        // Since the last failure: each level of the reserved total above all later ones, and the
        // last event at that level.
        let mut highs = Vec::from_iter(pool.opening.reserved_bytes.map(|bytes| (bytes, 0)));
        let (mut from_seq, mut peak_bytes, mut earlier_bytes) = (0, 0, 0);
        let (mut before_growth_bytes, mut granted_bytes) = (None, 0);
        let mut visit = |event: &Event| {
            let reserved_bytes = event.totals.reserved_bytes.filter(|_| settings.is_some());
            // A fraction is tested with a whole segment, even where only a few pages are then mapped.
            let before = before_growth_bytes.take();
            match (event.shape.kind, settings.zip(before)) {
                (Kind::SegmentReserved, _) => {
                    let own = reserved_bytes.map(|b| b.saturating_sub(event.shape.block_bytes));
                    before_growth_bytes = before.or(own);
                }
                (Kind::Allocate, Some((settings, before))) => {
                    let asked = settings.segment_bytes(settings.round(event.shape.size_bytes));
                    granted_bytes = before.saturating_add(asked).max(granted_bytes);
                }
                _ => {}
            }
            if let Some(bytes) = reserved_bytes {
                highs.truncate(highs.partition_point(|&(high, _)| high > bytes));
                highs.push((bytes, event.seq));
            }
            if event.shape.kind != Kind::Failed {
                return;
            }
            peak_bytes = highs.first().map_or(peak_bytes, |&(high, _)| high.max(peak_bytes));
            earlier_bytes = peak_bytes.max(earlier_bytes);
            let room = settings.zip(reserved_bytes).map(|(settings, reserved_bytes)| {
                let known =
                    Known { reserved_bytes, peak_bytes, granted_bytes, earlier_bytes, total_bytes };
                known.room(event, settings)
            });
            if let Some(Room { device, most_bytes, least_bytes, .. }) = room {
                // If the pool once held more than it could now, the room shrank after that.
                if let Some(&(_, seq)) = highs.iter().rfind(|&&(high, _)| high > most_bytes) {
                    let wider = |bytes: u64| bytes.max(highs[0].0);
                    let before = Device {
                        capacity_bytes: wider(device.capacity_bytes),
                        total_bytes: wider(device.total_bytes),
                        limit_bytes: device.limit_bytes.map(wider),
                    };
                    limits.devices.push((from_seq, before));
                    from_seq = seq.saturating_add(1);
                }
                limits.devices.push((from_seq, device));
                earlier_bytes = earlier_bytes.max(least_bytes);
            }
            limits.failures.push(Failure { event: *event, room });
            from_seq = event.seq.saturating_add(1);
            highs.clear();
        };
        for seqs in pieces {
            let own = |event: &Event| event.shape.pool == pool.id;
            trace.for_each_event(seqs, Columns::ALL, |event| {
                if own(event) {
                    visit(event)
                }
            });
        }

        // After the last failure the pool may have grown again.
        let whole_peak = trace.pool_summary(pool.id).and_then(|summary| summary.peak_reserved);
        let later_peak =
            whole_peak.filter(|peak| peak.seq >= from_seq).map_or(0, |peak| peak.bytes);
        match limits.devices.last() {
            Some(&(_, last)) if later_peak > last.limit_bytes.unwrap_or(last.capacity_bytes) => {
                let total_bytes = last.total_bytes.max(later_peak);
                limits.devices.push((from_seq, Device { total_bytes, ..Device::of(later_peak) }));
            }
            Some(_) => {}
            None => limits.devices.extend(total_bytes.map(|bytes| (0, Device::of(bytes)))),
        }
        limits
    }

    pub fn device_at(&self, seq: u64) -> Option<Device> {
        let begun = self.devices.partition_point(|&(from_seq, _)| from_seq <= seq);
        self.devices.get(begun.saturating_sub(1)).map(|&(_, device)| device)
    }
}

/// What is known of a pool at a failure.
struct Known {
    reserved_bytes: u64,
    peak_bytes: u64,
    /// The highest total that a memory fraction, if there is one, has allowed.
    granted_bytes: u64,
    earlier_bytes: u64,
    total_bytes: Option<u64>,
}

impl Known {
    fn room(&self, failure: &Event, settings: &Settings) -> Room {
        let Known { reserved_bytes, peak_bytes, granted_bytes, earlier_bytes, total_bytes } = *self;
        let request_bytes = failure.shape.size_bytes.max(1);
        let growth_bytes =
            settings.growth_bytes(request_bytes).max(settings.segment_bytes(request_bytes));
        let free_bytes = failure.device_free_bytes;
        let usable_bytes = free_bytes.map(|free| reserved_bytes.saturating_add(free));
        let slack_bytes = if settings.memory_fraction.is_some() { 0 } else { DRIVER_SLACK_BYTES };
        let mut capped =
            free_bytes.is_some_and(|free| free >= growth_bytes.saturating_add(slack_bytes));

        let refused_bytes = reserved_bytes.saturating_add(growth_bytes - 1);
        let mut most_bytes =
            [usable_bytes, total_bytes].into_iter().flatten().fold(refused_bytes, u64::min);
        most_bytes = most_bytes.max(reserved_bytes);
        let mut least_bytes = match usable_bytes {
            Some(usable) if usable <= most_bytes => usable,
            _ if peak_bytes <= most_bytes => peak_bytes.max(reserved_bytes),
            _ => reserved_bytes,
        };
        if capped && granted_bytes <= most_bytes {
            least_bytes = least_bytes.max(granted_bytes);
        }
        let mut whole_bytes = total_bytes.or(usable_bytes).unwrap_or(least_bytes);
        if let Some(share) = settings.memory_fraction {
            // Without the device's size, the fraction of what the pool could use is a lower bound.
            let cap_bytes = ((share * whole_bytes as f64) as u64).max(reserved_bytes);
            let granted = Some(granted_bytes).filter(|&bytes| bytes <= most_bytes);
            let cap_bytes = cap_bytes.max(granted.unwrap_or(0));
            let cap_bytes =
                if peak_bytes <= most_bytes { cap_bytes.max(peak_bytes) } else { cap_bytes };
            if cap_bytes < most_bytes && (total_bytes.is_some() || usable_bytes.is_some()) {
                (capped, least_bytes) = (true, cap_bytes);
                most_bytes = if total_bytes.is_some() { cap_bytes } else { most_bytes };
            }
            whole_bytes = whole_bytes.max(((least_bytes as f64 + 1.0) / share) as u64);
        }
        let device = Device {
            capacity_bytes: usable_bytes.filter(|_| capped).unwrap_or(least_bytes),
            total_bytes: whole_bytes,
            limit_bytes: (capped && settings.memory_fraction.is_none()).then_some(least_bytes),
        };
        Room { least_bytes, most_bytes, capped, earlier_bytes, device }
    }
}

/// The pool's own word on its capacity, or else its device's size in the samples.
fn stated_total(trace: &Trace, pool: &Pool) -> Option<u64> {
    pool.capacity_bytes.or_else(|| {
        let index = gpu::sampled_index(trace, pool)?;
        let mut samples = trace.meta().samples.iter().rev();
        Some(samples.find_map(|(_, sample)| gpu::in_sample(sample, index))?.total_bytes)
    })
}
