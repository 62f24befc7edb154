//! The table that `torch.cuda.memory_summary()` returns.

use super::{bytes_of, keep};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuSummary {
    pub line: u64,
    pub device: u32,
    /// Allocations that failed.
    pub ooms: Option<u64>,
    /// The times that the allocator emptied its cache to get a segment.
    pub retries: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub peak_allocated_bytes: Option<u64>,
    pub active_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// Idle, in segments that also hold a live block.
    pub pinned_bytes: Option<u64>,
    pub peak_pinned_bytes: Option<u64>,
}

#[derive(Default)]
pub(super) struct Search {
    open: Option<GpuSummary>,
    found: Vec<GpuSummary>,
    /// The device, the name and the value of the latest total that a series can follow.
    figure: Option<(u32, &'static str, u64)>,
}

/// The whole number that follows `name`.
fn number_after(line: &str, name: &str) -> Option<u64> {
    let rest = line.split_once(name)?.1.trim_start();
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

impl Search {
    /// `line` is in lower case. True if it is a part of a table.
    pub fn read(&mut self, number: u64, line: &str) -> bool {
        if !line.contains('|') {
            return false;
        }
        let device = number_after(line, "memory summary, device id");
        // A table that was pasted without its title begins at its row of names.
        let has_rows = self.open.as_ref().is_none_or(|open| open.allocated_bytes.is_some());
        if device.is_some() || has_rows && line.contains("cur usage") {
            self.close();
            let device = device.and_then(|device| device.try_into().ok()).unwrap_or(0);
            self.open = Some(GpuSummary { line: number, device, ..GpuSummary::default() });
        }
        let Some(open) = &mut self.open else { return false };
        open.ooms = open.ooms.or(number_after(line, " ooms:"));
        open.retries = open.retries.or(number_after(line, "malloc retries:"));
        let cells: Vec<&str> = line.trim_end().rsplit('|').map(str::trim).collect();
        let [_, _, _, peak, now, name, _, ..] = cells[..] else { return false };
        let (now, peak) = (bytes_of(now), bytes_of(peak));
        match name {
            "allocated memory" => {
                (open.allocated_bytes, open.peak_allocated_bytes) = (now, peak);
                self.figure = now.map(|bytes| (open.device, "allocated", bytes));
            }
            "active memory" => open.active_bytes = now,
            "non-releasable memory" => (open.pinned_bytes, open.peak_pinned_bytes) = (now, peak),
            _ if name.ends_with("reserved memory") => {
                (open.reserved_bytes, open.peak_reserved_bytes) = (now, peak);
                self.figure = now.map(|bytes| (open.device, "reserved", bytes));
            }
            _ => return name.starts_with("from ") || name == "requested memory",
        }
        true
    }

    pub fn take_figure(&mut self) -> Option<(u32, &'static str, u64)> {
        self.figure.take()
    }

    fn close(&mut self) {
        if let Some(summary) = self.open.take().filter(|open| open.allocated_bytes.is_some()) {
            keep(&mut self.found, summary);
        }
    }

    pub fn finish(mut self) -> Vec<GpuSummary> {
        self.close();
        self.found
    }
}
