//! System samples, in the layout that memory-logging scripts write.

use std::collections::BTreeSet;

use poolscope_schema::note::Sample;

use crate::render::text::Table;
use crate::scan::Filter;
use crate::trace::{At, Trace};

/// A row for each sample, with the marks since the row before. Marks after the last sample get a
/// row of their own. `wide` adds the process's, the cgroup's and the devices' memory, in bytes.
pub fn samples_table(trace: &Trace, filter: &Filter, wide: bool) -> Table {
    let meta = trace.meta();
    let samples = in_time_order(&meta.samples, filter);
    let mut marks = in_time_order(&meta.marks, filter).into_iter().peekable();
    let devices = samples.iter().flat_map(|(_, sample)| &sample.devices);
    let devices: BTreeSet<u32> = devices.map(|device| device.index).collect();

    let mut header =
        ["time_s", "used_gb", "available_gb", "percent", "marker"].map(String::from).to_vec();
    if wide {
        header.extend(["rss_bytes", "cgroup_used_bytes", "cgroup_limit_bytes"].map(String::from));
        header.extend(
            devices.iter().flat_map(|n| ["used", "total"].map(|w| format!("gpu{n}_{w}_bytes"))),
        );
    }
    let mut table = Table::new(header);
    let mut add_row = |at: &At, sample: &Sample, marks: Vec<&(At, String)>| {
        let scaled = |value: Option<u64>, unit: f64| value.map(|value| value as f64 / unit);
        let mut row = vec![
            decimal(scaled(at.time_us, 1e6), 2),
            decimal(scaled(sample.machine_used_bytes, 1e9), 3),
            decimal(scaled(sample.machine_available_bytes, 1e9), 3),
            decimal(percent_in_use(sample), 1),
            marks.iter().map(|(_, name)| name.as_str()).collect::<Vec<_>>().join(";"),
        ];
        let of_device = |&index: &u32| {
            let device = sample.devices.iter().find(|device| device.index == index);
            [device.map(|device| device.used_bytes), device.map(|device| device.total_bytes)]
        };
        let sizes = [sample.rss_bytes, sample.cgroup_used_bytes, sample.cgroup_limit_bytes];
        let sizes = sizes.into_iter().chain(devices.iter().flat_map(of_device)).filter(|_| wide);
        row.extend(sizes.map(|bytes| bytes.map(|bytes| bytes.to_string()).unwrap_or_default()));
        table.row(row);
    };
    for (at, sample) in &samples {
        let before = std::iter::from_fn(|| marks.next_if(|mark| order(&mark.0) <= order(at)));
        add_row(at, sample, before.collect());
    }
    let late: Vec<_> = marks.collect();
    if let Some(&(at, _)) = late.last() {
        add_row(at, &Sample::default(), late);
    }
    table
}

fn order(at: &At) -> (Option<u64>, u64) {
    (at.time_us, at.seq)
}

fn in_time_order<'a, T>(notes: &'a [(At, T)], filter: &Filter) -> Vec<&'a (At, T)> {
    let mut selected: Vec<_> = notes.iter().filter(|(at, _)| filter.matches_note(at)).collect();
    selected.sort_by_key(|(at, _)| order(at));
    selected
}

/// As psutil has it: the share of the total that is not available.
fn percent_in_use(sample: &Sample) -> Option<f64> {
    let available = sample.machine_available_bytes?;
    let total = sample.machine_total_bytes.or(sample.machine_used_bytes?.checked_add(available))?;
    (total > 0).then(|| total.saturating_sub(available) as f64 / total as f64 * 100.0)
}

fn decimal(value: Option<f64>, decimals: usize) -> String {
    value.map(|value| format!("{value:.decimals$}")).unwrap_or_default()
}
