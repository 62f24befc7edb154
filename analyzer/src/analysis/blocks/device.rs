//! The physical memory under a pool, as far as the trace tells.

use poolscope_schema::Event;
use poolscope_schema::note::{Pool, Sample};
use serde::Serialize;

use crate::analysis::gpu;
use crate::trace::Trace;

/// A GPU's memory, or the machine's for a pool on the host. Other processes use it too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Physical {
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
}

impl Physical {
    /// From the failed allocation if there is one, else from the latest sample before `seq`.
    pub(super) fn at(
        trace: &Trace,
        pool: &Pool,
        seq: u64,
        failure: Option<&Event>,
    ) -> Option<Physical> {
        let samples = &trace.meta().samples;
        let earlier = &samples[..samples.partition_point(|(at, _)| at.seq <= seq)];
        let sampled = earlier.last().and_then(|(_, sample)| Physical::sampled(trace, pool, sample));
        let mut physical = sampled.unwrap_or_default();
        // What a `ulimit` leaves is no physical memory.
        if trace.meta().ulimit(pool.id, u64::MAX).is_some() {
            return sampled;
        }
        physical.total_bytes = physical.total_bytes.or(pool.capacity_bytes);

        if let Some(free_bytes) = failure.and_then(|failure| failure.device_free_bytes) {
            physical.free_bytes = Some(free_bytes);
            physical.used_bytes = physical.total_bytes.and_then(|t| t.checked_sub(free_bytes));
        }
        Some(physical).filter(|physical| *physical != Physical::default())
    }

    fn sampled(trace: &Trace, pool: &Pool, sample: &Sample) -> Option<Physical> {
        if !trace.meta().description(pool.id).is_on_device() {
            return Some(Physical {
                used_bytes: sample.machine_used_bytes,
                free_bytes: sample.machine_available_bytes,
                total_bytes: sample.machine_total_bytes,
            });
        }
        let device = gpu::in_sample(sample, gpu::sampled_index(trace, pool)?)?;
        Some(Physical {
            used_bytes: Some(device.used_bytes),
            free_bytes: device.total_bytes.checked_sub(device.used_bytes),
            total_bytes: Some(device.total_bytes),
        })
    }
}
