//! What the system samples say, and whether the pools explain it.

use std::collections::BTreeMap;

use poolscope_schema::Fact;
use poolscope_schema::fact::Description;
use poolscope_schema::note::Sample;
use serde::{Deserialize, Serialize};

use crate::analysis::reach::is_beside_tensors;
use crate::analysis::{outcome, process};
use crate::scan::Filter;
use crate::trace::Trace;

/// Code, stacks and buffers that any process may take on without a pool's knowledge.
const ORDINARY_BYTES: u64 = 64 << 20;
/// The same for a process with PyTorch: importing even the CPU build makes some 250 MiB resident.
const PYTORCH_BYTES: u64 = 1 << 30;
/// A sample as early as this shows what the process started with.
const START_US: u64 = 100_000;

/// But for an exact RSS, the peaks are those of the samples: the true ones may lie between two.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SystemReport {
    pub samples: u64,
    pub peak_rss_bytes: Option<u64>,
    /// The peak of RSS is the kernel's own figure.
    pub peak_rss_is_exact: bool,
    pub peak_cgroup_used_bytes: Option<u64>,
    pub cgroup_limit_bytes: Option<u64>,
    pub peak_machine_used_bytes: Option<u64>,
    pub machine_total_bytes: Option<u64>,
    #[serde(skip_deserializing)]
    pub devices: Vec<DeviceReport>,
    /// Set where RSS grew far beyond what the host's pools ever held.
    #[serde(skip_deserializing)]
    pub unexplained_rss: Option<UnexplainedRss>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct DeviceReport {
    pub index: u32,
    pub peak_used_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct UnexplainedRss {
    pub growth_bytes: u64,
    pub explained_bytes: u64,
    /// A census can say who holds the rest.
    #[serde(skip)]
    pub has_census: bool,
}

impl SystemReport {
    /// `None` if `filter` selects no samples.
    pub fn of(trace: &Trace, filter: &Filter) -> Option<SystemReport> {
        let selected = trace.meta().samples.iter().filter(|(at, _)| filter.matches_note(at));
        let samples: Vec<&Sample> = selected.map(|(_, sample)| sample).collect();
        let peak =
            |value: fn(&Sample) -> Option<u64>| samples.iter().filter_map(|s| value(s)).max();
        let mut devices: BTreeMap<u32, DeviceReport> = BTreeMap::new();
        for device in samples.iter().flat_map(|sample| &sample.devices) {
            let own = devices.entry(device.index).or_default();
            let peak_used_bytes = own.peak_used_bytes.max(device.used_bytes);
            *own = DeviceReport {
                index: device.index,
                peak_used_bytes,
                total_bytes: device.total_bytes,
            };
        }
        let whole = process::peak_rss(trace).filter(|_| filter.takes_any_place());
        (!samples.is_empty() || whole.is_some()).then(|| SystemReport {
            samples: samples.len() as u64,
            peak_rss_bytes: whole.map(|peak| peak.bytes).or(peak(|sample| sample.rss_bytes)),
            peak_rss_is_exact: whole.is_some_and(|peak| peak.is_exact),
            peak_cgroup_used_bytes: peak(|sample| sample.cgroup_used_bytes),
            cgroup_limit_bytes: samples.iter().rev().find_map(|sample| sample.cgroup_limit_bytes),
            peak_machine_used_bytes: peak(|sample| sample.machine_used_bytes),
            machine_total_bytes: peak(|sample| sample.machine_total_bytes),
            devices: devices.into_values().collect(),
            unexplained_rss: unexplained_rss(trace),
        })
    }
}

fn unexplained_rss(trace: &Trace) -> Option<UnexplainedRss> {
    let meta = trace.meta();
    // Tensors were never meant to explain the rest of a process.
    let is_beside = |pool| is_beside_tensors(meta, pool);
    let has_tensors = meta.pools_where(Description::holds_tensors).next().is_some()
        || meta.pools.iter().any(is_beside);
    if has_tensors && meta.pools_where(Description::is_heap).all(is_beside) {
        return None;
    }
    let held = meta.outermost_host_pools().map(|pool| {
        let reserved = trace.pool_summary(pool.id).and_then(|own| own.peak_reserved);
        outcome::peak_allocated_bytes(trace, pool).max(reserved.map_or(0, |peak| peak.bytes))
    });
    let explained_bytes = held.reduce(u64::saturating_add)?;
    let rss = meta.samples.iter().filter_map(|(at, sample)| Some((at.time_us, sample.rss_bytes?)));
    let (first_time_us, first_bytes) = rss.clone().next()?;
    // A forked child, or a recording that began late, starts with memory that is not its doing.
    let inherited = !meta.process.forked_from.is_empty() || meta.process.source != "preload";
    let at_start = inherited || first_time_us.is_none_or(|time_us| time_us <= START_US);
    let growth_bytes = rss.map(|(_, bytes)| bytes).max()? - if at_start { first_bytes } else { 0 };
    let has_pytorch = has_tensors || meta.has_fact(&Fact::ImportedPytorch);
    let ordinary_bytes = if has_pytorch { PYTORCH_BYTES } else { ORDINARY_BYTES };
    let far_beyond =
        growth_bytes > explained_bytes.saturating_mul(2).saturating_add(ordinary_bytes);
    let has_census = process::has_census(trace);
    far_beyond.then_some(UnexplainedRss { growth_bytes, explained_bytes, has_census })
}
