//! The fragmentation map: each segment as a bar of used, pending and free blocks.

use std::ops::Range;

use super::flow::Flow;
use super::strip::{FREE, NOT_LIVE, PENDING, Strip, USED};
use super::tables::pinned_by;
use crate::analysis::blocks::{Bar, Blocks, Map, Pinned, Section};
use crate::analysis::state::BlockState;
use crate::render::canvas::{Anchor, Canvas, Color, Rect, Stroke, Swatch, TextStyle};
use crate::units::{counted, percent, round_size, size};

const WIDTH: u32 = 1920;
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH as f64 - 60.0;
const SECTIONS_TOP: f64 = 156.0;
const SECTION_HEADING: f64 = 54.0;
const ROW_HEIGHT: f64 = 30.0;
const ROW_PITCH: f64 = 37.0;
const LINE_PITCH: f64 = 32.0;
/// The rows that the sections share.
const ROWS: f64 = 21.0;
const MOST_SECTIONS: usize = 24;
const MOST_PINS: usize = 5;
/// A pin that holds less than this fraction of the pool is not worth pointing at.
const PIN_DIVISOR: u64 = 1000;

const PIN: Color = Color::RED;
const LARGEST_FREE: Stroke = Stroke::solid(Color::hex(0x1b7a2b), 3.0);
const NOTE: TextStyle = TextStyle::SMALL.color(Color::MUTED);

/// Draws `map`, with the figures and pins of `report`. `name` is the input's.
pub fn map(name: &str, report: &Blocks, map: &Map) -> Canvas {
    let (sections, hidden) = shown_sections(map);
    let flows = flows(&sections, report.failed_request_bytes);
    let pins = report.pins.as_deref().unwrap_or_default();
    let least_bytes = report.reserved_bytes.unwrap_or(0) / PIN_DIVISOR;
    let pins = &pins[..pins.partition_point(|pin| pin.idle_bytes >= least_bytes).min(MOST_PINS)];
    let notes = notes(report, map, hidden);

    let mut request = report.failed_request_bytes.filter(|_| !flows.is_empty());
    let rows = flows.iter().map(|flow| flow.rows).sum::<usize>() + usize::from(request.is_some());
    let height = SECTIONS_TOP
        + flows.len() as f64 * SECTION_HEADING
        + rows as f64 * ROW_PITCH
        + if pins.is_empty() { 0.0 } else { SECTION_HEADING }
        + (pins.len() + notes.len()) as f64 * LINE_PITCH
        + 50.0;
    let mut canvas = Canvas::new(WIDTH, height as u32);
    let title = format!("{name}: {} at {}", report.pool, report.at.description);
    canvas.heading(LEFT, &title, &figures(report));
    canvas.legend((LEFT, 126.0), &legend(report, map, pins));

    let mut top = SECTIONS_TOP;
    for (section, flow) in sections.iter().zip(&flows) {
        section_heading(&mut canvas, top + 30.0, section, flow, map.has_segments);
        top += SECTION_HEADING;
        let mut strips = Vec::new();
        for placed in &flow.placed {
            let (bar, top) = (&section.bars[placed.bar], top + placed.row as f64 * ROW_PITCH);
            let (left, right) = (LEFT + placed.left, LEFT + placed.right);
            let area = Rect { left, top, right, bottom: top + ROW_HEIGHT };
            let strip = Strip { bytes: placed.bytes.clone(), area };
            strip.draw(&mut canvas, &bar.blocks, map.has_segments);
            mark_wrap(&mut canvas, &strip, bar);
            strips.push((strip, bar));
        }
        for (strip, bar) in strips {
            highlight(&mut canvas, &strip, bar, report, pins);
        }
        top += flow.rows as f64 * ROW_PITCH;
        if let Some(bytes) = request.take() {
            failed_request(&mut canvas, top, bytes, flow);
            top += ROW_PITCH;
        }
    }
    top = pin_list(&mut canvas, top, report, pins);
    for note in notes {
        top += LINE_PITCH;
        canvas.text((LEFT, top), &NOTE.fit(&note, RIGHT - LEFT), NOTE);
    }
    canvas
}

/// The largest sections in their own order, and how many others there are.
fn shown_sections(map: &Map) -> (Vec<&Section>, usize) {
    let all = map.sections.iter().filter(|section| section.size_bytes() > 0);
    let mut all: Vec<(usize, &Section)> = all.enumerate().collect();
    all.sort_by_key(|(_, section)| std::cmp::Reverse(section.size_bytes()));
    let hidden = all.len().saturating_sub(MOST_SECTIONS);
    all.truncate(MOST_SECTIONS);
    all.sort_by_key(|(index, _)| *index);
    (all.into_iter().map(|(_, section)| section).collect(), hidden)
}

/// Each section has its own scale. Rows go by the root of a section's bytes, so that the small
/// pool stays readable beside the large one.
fn flows(sections: &[&Section], mut request_bytes: Option<u64>) -> Vec<Flow> {
    let weight = |section: &Section| (section.size_bytes() as f64).sqrt();
    let total: f64 = sections.iter().map(|section| weight(section)).sum();
    let flow = |section: &&Section| {
        let sizes: Vec<u64> = section.bars.iter().map(|bar| bar.size_bytes).collect();
        let blocks: usize = section.bars.iter().map(|bar| bar.blocks.len()).sum();
        let share = (ROWS * weight(section) / total).round() as usize;
        let for_many_bars = sizes.len().div_ceil(24).min(2 * share.max(2));
        // A handful of blocks needs no more than a row or two.
        let rows = share.min(blocks.div_ceil(4)).max(for_many_bars).max(1);
        let largest = section.bars.iter().flat_map(|bar| &bar.blocks).map(|block| block.0).max();
        Flow::fit(&sizes, RIGHT - LEFT, rows, largest.max(request_bytes.take()).unwrap_or(0))
    };
    sections.iter().map(flow).collect()
}

fn figures(report: &Blocks) -> String {
    let about = if report.free_is_estimated { "~" } else { "" };
    let figures = [
        report.reserved_bytes.map(|bytes| format!("{} reserved", size(bytes))),
        Some(format!("{} allocated", size(report.allocated_bytes))),
        (report.pending_bytes > 0).then(|| format!("{} pending", size(report.pending_bytes))),
        report.free_bytes.map(|bytes| format!("{about}{} free", size(bytes))),
        report.largest_free_bytes.map(|bytes| format!("largest free block {about}{}", size(bytes))),
        report.idle_share.map(|share| format!("idle share {}", percent(share))),
        report.fragmentation.map(|share| format!("fragmentation {about}{}", percent(share))),
    ];
    figures.into_iter().flatten().collect::<Vec<_>>().join("  ·  ")
}

fn legend(report: &Blocks, map: &Map, pins: &[Pinned]) -> Vec<(Swatch, &'static str)> {
    let has_free = report.largest_free_bytes > Some(0);
    let entries = [
        (true, Swatch::Patch(USED), "used"),
        (report.pending_bytes > 0, Swatch::Patch(PENDING), "pending: freed, not yet reusable"),
        (map.has_segments, Swatch::Patch(FREE), "free"),
        (!map.has_segments, Swatch::Patch(NOT_LIVE), "no known live block"),
        (has_free, Swatch::Line(LARGEST_FREE), "the largest free block"),
        (!pins.is_empty(), Swatch::Patch(PIN), "pins idle memory"),
    ];
    entries.into_iter().filter(|entry| entry.0).map(|(_, swatch, label)| (swatch, label)).collect()
}

fn notes(report: &Blocks, map: &Map, hidden: usize) -> Vec<String> {
    let no_segments = "The free blocks are not known: a bar is a cluster of live addresses, and what \
                       lies between its blocks may be free or may not belong to the pool.";
    let notes = [
        map.sections.iter().all(|s| s.size_bytes() == 0).then(|| "Nothing is held.".to_owned()),
        (!map.has_segments).then(|| no_segments.to_owned()),
        (hidden > 0).then(|| format!("Not drawn: {}.", counted(hidden as u64, "smaller part"))),
    ];
    let remarks = report.remarks.iter().take(4).map(|remark| format!("Note: {remark}."));
    notes.into_iter().flatten().chain(remarks).collect()
}

fn section_heading(canvas: &mut Canvas, y: f64, section: &Section, flow: &Flow, segments: bool) {
    let bold = TextStyle::LABEL.bold();
    let name = bold.fit(&section.name, 640.0);
    canvas.text((LEFT, y), &name, bold);
    let bars = counted(section.bars.len() as u64, if segments { "segment" } else { "cluster" });
    let (total, idle) = (section.size_bytes(), section.bytes(BlockState::Free));
    let mut about = if segments {
        format!("{} in {bars}, {} free", size(total), size(idle))
    } else {
        format!("{} live in {bars}, spanning {}", size(total.saturating_sub(idle)), size(total))
    };
    if flow.left_out > 0 {
        about += &format!(" (the last {} are not drawn)", flow.left_out);
    }
    canvas.text((LEFT + bold.width(&name) + 18.0, y), &about, NOTE);

    // A ruler of a round size, between a sixteenth and an eighth of a row.
    let ruler_bytes = 1u64 << (flow.row_bytes / 8).max(1).ilog2();
    let left = RIGHT - (ruler_bytes as f64 / flow.row_bytes as f64 * (RIGHT - LEFT)).round();
    let ruler = [(left, y - 5.0), (left, y + 5.0), (RIGHT, y + 5.0), (RIGHT, y - 5.0)];
    canvas.line(ruler, Stroke::solid(Color::MUTED, 1.5));
    canvas.text((left - 10.0, y), &round_size(ruler_bytes), NOTE.anchor(Anchor::End));
}

/// Draws the request to the scale of the section above it.
fn failed_request(canvas: &mut Canvas, top: f64, bytes: u64, flow: &Flow) {
    let share = bytes as f64 / flow.row_bytes as f64;
    let right = LEFT + (share.min(1.0) * (RIGHT - LEFT)).round().max(3.0);
    let area = Rect { left: LEFT, top: top + 3.0, right, bottom: top + ROW_HEIGHT };
    canvas.frame(area, Stroke::dashed(PIN, 2.0));
    let scale = if share > 1.0 { format!("{share:.1} rows long") } else { "to scale".to_owned() };
    let text = format!("the failed request of {}, {scale}", size(bytes));
    let style = TextStyle::SMALL.color(PIN);
    let left = if style.width(&text) + 24.0 < area.width() { LEFT } else { right };
    canvas.text((left + 12.0, area.top.midpoint(area.bottom)), &text, style);
}

/// Small arrows show where a bar goes on in the next row.
fn mark_wrap(canvas: &mut Canvas, strip: &Strip, bar: &Bar) {
    let y = strip.area.top.midpoint(strip.area.bottom);
    let ends =
        [(strip.bytes.start > 0, LEFT - 13.0), (strip.bytes.end < bar.size_bytes, RIGHT + 5.0)];
    for (_, x) in ends.into_iter().filter(|end| end.0) {
        canvas.polygon([(x, y - 6.0), (x + 8.0, y), (x, y + 6.0)], Color::hex(0xaaaaaa));
    }
}

fn highlight(canvas: &mut Canvas, strip: &Strip, bar: &Bar, report: &Blocks, pins: &[Pinned]) {
    let offsets = |address: u64, size_bytes: u64| -> Option<Range<u64>> {
        let offset = address.checked_sub(bar.address).filter(|&offset| offset < bar.size_bytes)?;
        Some(offset..offset.saturating_add(size_bytes))
    };
    let largest = report.free_blocks.iter().flatten().next();
    let largest = largest.filter(|row| Some(row.size_bytes) == report.largest_free_bytes);
    if let Some(bytes) = largest.and_then(|row| offsets(row.address, row.size_bytes))
        && let Some(area) = strip.area_of(&bytes, 4.0)
    {
        canvas.frame(area, LARGEST_FREE);
    }
    for (number, pin) in (1..).zip(pins) {
        let Some(held) = offsets(pin.address, pin.idle_bytes.saturating_add(pin.live_bytes)) else {
            continue;
        };
        let mut end = 0u64;
        let (mut first, mut painted_to) = (true, f64::MIN);
        let mut badge_at = None;
        for &(size_bytes, state) in &bar.blocks {
            let bytes = end..end.saturating_add(size_bytes);
            end = bytes.end;
            if state != BlockState::Used || !held.contains(&bytes.start) {
                continue;
            }
            if let Some(area) = strip.area_of(&bytes, 3.0).filter(|area| area.right > painted_to) {
                canvas.rect(area, PIN);
                strip.label(canvas, &bytes, Color::WHITE);
                painted_to = area.right;
                if first && strip.bytes.contains(&bytes.start) {
                    badge_at = Some((area.left, area.top + 1.0));
                }
            }
            first = false;
        }
        if let Some(at) = badge_at {
            badge(canvas, at, number);
        }
    }
}

fn badge(canvas: &mut Canvas, at: (f64, f64), number: u32) {
    canvas.circle(at, 12.5, Color::WHITE);
    canvas.circle(at, 11.0, PIN);
    let style = TextStyle::new(15.0).bold().color(Color::WHITE).anchor(Anchor::Middle);
    canvas.text(at, &number.to_string(), style);
}

/// Returns the height at which it ended.
fn pin_list(canvas: &mut Canvas, top: f64, report: &Blocks, pins: &[Pinned]) -> f64 {
    if pins.is_empty() {
        return top;
    }
    let (bold, plain) = (TextStyle::LABEL.bold(), TextStyle::SMALL);
    let heading = "Small live blocks that pin the most";
    let mut y = top + 36.0;
    canvas.text((LEFT, y), heading, bold);
    let all = format!("all such blocks pin {}", size(report.pinned_bytes.unwrap_or(0)));
    canvas.text((LEFT + bold.width(heading) + 18.0, y), &all, NOTE);
    y += 6.0;
    for (number, pin) in (1..).zip(pins) {
        y += LINE_PITCH;
        badge(canvas, (LEFT + 12.0, y), number);
        let idle = format!("{} idle", size(pin.idle_bytes));
        canvas.text((LEFT + 180.0, y), &idle, plain.anchor(Anchor::End));
        let blocks = counted(pin.live_blocks as u64, "block");
        canvas.text(
            (LEFT + 210.0, y),
            &format!("held by {} in {blocks}", size(pin.live_bytes)),
            plain,
        );
        canvas.text((LEFT + 560.0, y), &plain.fit(&pinned_by(pin), RIGHT - LEFT - 560.0), plain);
    }
    y + 12.0
}
