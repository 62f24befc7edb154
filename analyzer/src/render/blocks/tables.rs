//! The three block tables, and the lists.

use crate::analysis::blocks::{Blocks, Physical, Pinned, Row, SizeRange};
use crate::analysis::state::BlockState;
use crate::render::site_lines::brief;
use crate::render::text::{Format, Table, terminal};
use crate::units::{count, counted, percent, round_size, size, size_or_unknown};

pub fn text(report: &Blocks) -> String {
    let mut sections =
        vec![format!("Pool {} at {}\n", terminal(&report.pool), terminal(&report.at.description))];
    sections.extend(report.heap.as_ref().map(super::heap::text));
    sections.push(overall(report).to_string());
    if !report.parts.is_empty() {
        sections.extend([parts(report).to_string(), distribution(report).to_string()]);
    }
    match &report.free_blocks {
        None if report.heap.is_some() => {}
        None => sections.push(
            "The trace lacks this pool's segments, or some blocks' places, so its free blocks are unknown.\n"
                .into(),
        ),
        Some(free) if free.is_empty() => {}
        Some(free) => {
            sections.push(format!("Largest free blocks\n{}", list(report, free, Format::Text)));
        }
    }
    if let Some(listed) = report.pins.as_ref().filter(|pins| !pins.is_empty()) {
        let pinned = size_or_unknown(report.pinned_bytes);
        sections.push(format!("Small live blocks pin {pinned} of idle memory\n{}", pins(listed)));
    }
    sections.join("\n")
}

fn overall(report: &Blocks) -> Table {
    let share = |share: Option<f64>| share.map_or_else(|| "unknown".to_owned(), percent);
    let free = |text: String| if report.free_is_estimated { format!("~{text}") } else { text };
    let mut table = Table::new(["Overall", ">", ""]);
    let mut row = |name: &str, value: String, note: &str| table.row([name, &value, note]);
    row("Pools in the trace", count(report.pools as u64), "");
    let requested = report.requested_bytes.filter(|&bytes| bytes != report.allocated_bytes);
    let rounding = requested.and_then(|bytes| report.allocated_bytes.checked_sub(bytes));
    let rounding = rounding.map(|bytes| format!("of which {} is rounding", size(bytes)));
    row("Allocated", size(report.allocated_bytes), &rounding.unwrap_or_default());
    if report.pending_bytes > 0 {
        row("Pending", size(report.pending_bytes), "freed, and not yet reusable");
    }
    row("Peak allocated", size(report.peak_allocated_bytes), "of the whole trace");
    row("Reserved", size_or_unknown(report.reserved_bytes), "");
    row("Peak reserved", size_or_unknown(report.peak_reserved_bytes), "of the whole trace");
    if let (Some(free_bytes), Some(largest)) = (report.free_bytes, report.largest_free_bytes) {
        let note = match report.empty_segment_bytes {
            _ if report.heap.is_some() => "resident at the census, and in no live block".to_owned(),
            _ if report.free_is_estimated => "the live blocks are not all known".to_owned(),
            Some(bytes @ 1..) => format!("of which {} is in empty segments", size(bytes)),
            _ => String::new(),
        };
        row("Free", free(size(free_bytes)), &note);
        row("Largest free block", free(size(largest)), "");
    }
    row("Idle share", share(report.idle_share), "(reserved - active) / reserved");
    let fragmentation = match report.fragmentation {
        Some(share) => free(percent(share)),
        None if report.free_bytes == Some(0) => "none free".to_owned(),
        None => "unknown".to_owned(),
    };
    if report.heap.is_none() || report.free_bytes.is_some() {
        row("Fragmentation", fragmentation, "1 - largest free block / free");
    }
    if let Some(bytes) = report.failed_request_bytes {
        row("Failed request", size(bytes), "");
    }
    if let Some(Physical { used_bytes, free_bytes, total_bytes }) = report.physical {
        let place = if report.is_on_device { "Device" } else { "Machine" };
        for (what, bytes) in [("used", used_bytes), ("free", free_bytes), ("total", total_bytes)] {
            if let Some(bytes) = bytes {
                row(&format!("{place} {what}"), size(bytes), "");
            }
        }
    }
    table
}

/// Pending blocks get columns only where there are some.
fn pending(report: &Blocks, text: String) -> String {
    if report.parts.iter().any(|part| part.pending_blocks > 0) { text } else { String::new() }
}

fn cell(value: Option<u64>, show: fn(u64) -> String) -> String {
    value.map(show).unwrap_or_default()
}

fn parts(report: &Blocks) -> Table {
    // Without segments there are no totals for these columns to follow.
    let (used_blocks, used_bytes) = match report.free_blocks {
        Some(_) => (">used", ">used"),
        None => (">Used blocks", ">Used bytes"),
    };
    #[rustfmt::skip]
    let mut table = Table::new([
        "Per pool", ">Segments", ">Blocks", used_blocks, ">pending", ">free",
        ">Bytes", used_bytes, ">pending", ">free", ">Largest used", ">Largest free",
    ]);
    for part in &report.parts {
        table.row([
            part.name.name.clone(),
            cell(part.segments, count),
            cell(part.total_blocks, count),
            count(part.used_blocks),
            pending(report, count(part.pending_blocks)),
            cell(part.free_blocks, count),
            cell(part.total_bytes, size),
            size(part.used_bytes),
            pending(report, size(part.pending_bytes)),
            cell(part.free_bytes, size),
            size(part.largest_used_bytes),
            cell(part.largest_free_bytes, size),
        ]);
    }
    table.without_empty_columns()
}

fn distribution(report: &Blocks) -> Table {
    let mut table =
        Table::new(["Block size", ">Used", ">bytes", ">Pending", ">bytes", ">Free", ">bytes"]);
    let bytes = |bytes| if bytes == 0 { "-".to_owned() } else { size(bytes) };
    for range in &report.distribution {
        table.row([
            range_name(range),
            count(range.used_blocks),
            bytes(range.used_bytes),
            pending(report, count(range.pending_blocks)),
            pending(report, bytes(range.pending_bytes)),
            cell(range.free_blocks, count),
            cell(range.free_bytes, bytes),
        ]);
    }
    table.without_empty_columns()
}

fn range_name(range: &SizeRange) -> String {
    let from = round_size(range.from_bytes);
    match (range.from_bytes, range.to_bytes) {
        (0, None) => "any".to_owned(),
        (_, None) => format!("{from} and up"),
        (0, Some(to)) => format!("under {}", round_size(to)),
        (_, Some(to)) => format!("{from} to {}", round_size(to)),
    }
}

fn pins(pins: &[Pinned]) -> Table {
    let mut table = Table::new([">Idle", ">Pinned by", ">Blocks", "Largest at", "Call site"]);
    for pin in pins {
        table.row([
            size(pin.idle_bytes),
            size(pin.live_bytes),
            count(pin.live_blocks as u64),
            pin.blocks.first().map(|row| format!("{:#x}", row.address)).unwrap_or_default(),
            pinned_by(pin),
        ]);
    }
    table.without_empty_columns()
}

/// The site of a pin's largest block, and whether there are others. Empty if none is known.
pub(super) fn pinned_by(pin: &Pinned) -> String {
    let mut sites: Vec<String> = Vec::new();
    for site in pin.blocks.iter().filter_map(|row| row.site.as_ref()).map(brief) {
        if !sites.contains(&site) {
            sites.push(site);
        }
    }
    match &sites[..] {
        [] => String::new(),
        [only] => only.clone(),
        [first, ..] if pin.blocks.len() < pin.live_blocks => format!("{first} and others"),
        [first, rest @ ..] => format!("{first} and {}", counted(rest.len() as u64, "other")),
    }
}

/// Sizes are rounded in text and Markdown. TSV and CSV have bytes, and always the same columns.
pub fn list(report: &Blocks, rows: &[Row], format: Format) -> String {
    let exact = matches!(format, Format::Tsv | Format::Csv);
    #[rustfmt::skip]
    let mut table = Table::new(if exact {
        ["address", "size_bytes", "state", "requested_bytes", "segment_address", "segment_bytes",
         "part", "seq", "site"]
    } else {
        ["Address", ">Size", "State", ">Requested", "Segment", ">of size", "Part", ">Event",
         "Call site"]
    });
    let show = if exact { |number: u64| number.to_string() } else { size };
    let hex = |address: u64| format!("{address:#x}");
    let all_free = rows.iter().all(|row| row.state == BlockState::Free);
    for row in rows {
        let state = match row.state {
            BlockState::Used => "used",
            BlockState::Pending => "pending",
            BlockState::Free if all_free && !exact => "",
            BlockState::Free => "free",
        };
        let part = report.parts.get(row.part).filter(|_| exact || report.parts.len() > 1);
        table.row([
            hex(row.address),
            format!("{}{}", if row.inferred && !exact { "~" } else { "" }, show(row.size_bytes)),
            state.to_owned(),
            cell(row.requested_bytes, show),
            cell(row.segment_address, hex),
            cell(row.segment_bytes, show),
            part.map(|part| part.name.name.clone()).unwrap_or_default(),
            cell(row.seq, |seq| seq.to_string()),
            row.site.as_ref().map(brief).unwrap_or_default(),
        ]);
    }
    if exact || rows.is_empty() { table } else { table.without_empty_columns() }.render(format)
}
