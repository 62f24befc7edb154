//! A heap's pages at one census: what is idle and who pins it, as text and as a map.

use super::strip::{FREE, NOT_LIVE, USED};
use crate::analysis::blocks::heap::{Area, Cell, HeapPages, Pinner};
use crate::diagnose::idle::explain;
use crate::render::canvas::{Anchor, Canvas, Color, Rect, Swatch, TextStyle};
use crate::render::text::{Table, paragraph, shorten};
use crate::units::{count, counted, duration, round_size, size};

const WIDTH: u32 = 1920;
const LEFT: f64 = 60.0;
const TOP: f64 = 156.0;
const COLUMNS: usize = 300;
const CELL_WIDTH: f64 = 6.0;
const ROW_HEIGHT: f64 = 14.0;
const ROW_PITCH: f64 = 16.0;
const AREA_HEADING: f64 = 36.0;
const LINE_PITCH: f64 = 30.0;
const MOST_AREAS: usize = 32;
const FEW_AREAS: usize = 4;
/// An area or a call site with less than one part in this many is left out of the picture.
const LEAST_PART: u64 = 500;
const MOST_NAMED: usize = 5;
const MOST_NAME_CHARS: usize = 90;
/// A cell is red if its blocks pin this many cells' worth of idle memory.
const PINNING_CELLS: u64 = 4;
const SHADES: f64 = 8.0;
const NOTE: TextStyle = TextStyle::SMALL.color(Color::MUTED);

fn name(pinner: &Pinner) -> String {
    shorten(&pinner.name, MOST_NAME_CHARS).into_owned()
}

pub(super) fn text(pages: &HeapPages) -> String {
    let mut out = paragraph("", &explain(pages));
    if pages.unplaced_bytes > 0 {
        let text = format!(
            "Up to {} of that may be live blocks whose places are not known.",
            size(pages.unplaced_bytes)
        );
        out += &paragraph("", &text);
    }
    if pages.pinners.is_empty() {
        return out;
    }
    let mut table = Table::new([">Idle", ">Pinned by", ">Blocks", "Call site"]);
    for own in &pages.pinners {
        let about = if own.inferred_bytes > 0 { "~" } else { "" };
        table.row([
            format!("{about}{}", size(own.idle_bytes)),
            size(own.live_bytes),
            count(own.blocks),
            name(own),
        ]);
    }
    out += &format!("\nLive blocks pin {} of idle memory\n{table}", size(pages.pinners_bytes));
    if pages.pinners.iter().any(|own| own.inferred_bytes > 0 || own.frames.is_empty()) {
        let text = "Blocks without a stack are matched to a call site by their size (~), or listed by \
                    it. `poolscope record --stacks all` gives each its own.";
        out += &paragraph("", text);
    }
    out
}

fn color(cell: &Cell, cell_bytes: u64) -> Color {
    if cell.pinned_bytes / PINNING_CELLS >= cell_bytes {
        return Color::RED;
    }
    // Few shades let neighbours share one rectangle. Any live block at all shows.
    let shade =
        |part: u64, whole: u64| (part as f64 / whole.max(1) as f64 * SHADES).ceil() / SHADES;
    let resident_bytes = cell.live_bytes + cell.idle_bytes;
    NOT_LIVE.mix(
        FREE.mix(USED, shade(cell.live_bytes, resident_bytes)),
        shade(resident_bytes, cell_bytes),
    )
}

fn title(area: &Area, allocator: &str) -> String {
    match area.thread {
        _ if area.is_main => "Main arena".to_owned(),
        Some(thread) => format!("Arena of thread {thread}"),
        None if allocator == "glibc" => "An empty arena".to_owned(),
        None => format!("At {:#x}", area.address),
    }
}

/// `trace` says which trace this is.
pub fn heap_map(trace: &str, pool: &str, pages: &HeapPages) -> Canvas {
    let mut areas: Vec<&Area> = pages.areas.iter().collect();
    areas.sort_by_key(|area| std::cmp::Reverse((area.is_main, area.live_bytes + area.idle_bytes)));
    let resident_bytes = |area: &&Area| area.live_bytes + area.idle_bytes;
    let least_bytes = areas.iter().map(resident_bytes).sum::<u64>() / LEAST_PART;
    let drawn = areas.iter().take_while(|area| area.is_main || resident_bytes(area) >= least_bytes);
    let left_out = areas.split_off(drawn.count().clamp(areas.len().min(FEW_AREAS), MOST_AREAS));
    let matters = |own: &&Pinner| own.idle_bytes >= pages.idle.bytes / LEAST_PART;
    let named: Vec<&Pinner> = pages.pinners.iter().filter(matters).take(MOST_NAMED).collect();
    let height =
        |area: &&Area| AREA_HEADING + area.cells.len().div_ceil(COLUMNS) as f64 * ROW_PITCH;
    let whole = TOP + areas.iter().map(height).sum::<f64>() + (named.len() + 4) as f64 * LINE_PITCH;
    let mut canvas = Canvas::new(WIDTH, whole as u32);

    let details = format!(
        "The census after {}  ·  {} allocated, {} idle in {}  ·  each cell is {}",
        duration(pages.time_us),
        size(pages.allocated_bytes),
        size(pages.idle.bytes),
        pages.allocator,
        round_size(pages.cell_bytes)
    );
    canvas.heading(LEFT, &format!("{pool}  ·  {trace}  ·  resident pages"), &details);
    let entries = [
        (Swatch::Patch(USED), "Live blocks"),
        (Swatch::Patch(FREE), "Idle: resident and free"),
        (Swatch::Patch(NOT_LIVE), "Not resident"),
        (Swatch::Patch(Color::RED), "Blocks that pin much idle memory"),
    ];
    canvas.legend((LEFT, 122.0), &entries);

    let mut top = TOP;
    for area in &areas {
        let (middle, right) = (top + AREA_HEADING - 15.0, LEFT + COLUMNS as f64 * CELL_WIDTH);
        canvas.text((LEFT, middle), &title(area, pages.allocator), TextStyle::SMALL);
        let amounts = format!("{} live, {} idle", size(area.live_bytes), size(area.idle_bytes));
        canvas.text((right, middle), &amounts, NOTE.anchor(Anchor::End));
        for (row, cells) in area.cells.chunks(COLUMNS).enumerate() {
            let (mut x, y) = (LEFT, top + AREA_HEADING + row as f64 * ROW_PITCH);
            let colors: Vec<Color> =
                cells.iter().map(|cell| color(cell, pages.cell_bytes)).collect();
            for run in colors.chunk_by(|a, b| a == b) {
                let end = x + run.len() as f64 * CELL_WIDTH;
                canvas.rect(Rect::between((x, y), (end, y + ROW_HEIGHT)), run[0]);
                x = end;
            }
        }
        top += height(area);
    }

    let left_idle_bytes: u64 = left_out.iter().map(|area| area.idle_bytes).sum();
    let omission = format!(
        "Not drawn: {}, with {} idle.",
        counted(left_out.len() as u64, "smaller area"),
        size(left_idle_bytes)
    );
    let pin = |own: &Pinner| {
        format!(
            "{}{} is pinned by {} that hold{} {}: {}",
            if own.inferred_bytes > 0 { "About " } else { "" },
            size(own.idle_bytes),
            counted(own.blocks, "block"),
            if own.blocks == 1 { "s" } else { "" },
            size(own.live_bytes),
            name(own)
        )
    };
    let apart = format!(
        "Not drawn: {} in blocks that have mappings of their own.",
        size(pages.apart_bytes)
    );
    let notes =
        [(!left_out.is_empty()).then_some(omission), (pages.apart_bytes > 0).then_some(apart)];
    let lines = notes.into_iter().flatten().map(|text| (text, NOTE));
    for (text, style) in lines.chain(named.iter().map(|own| (pin(own), TextStyle::SMALL))) {
        top += LINE_PITCH;
        canvas.text((LEFT, top + 8.0), &style.fit(&text, f64::from(WIDTH) - 2.0 * LEFT), style);
    }
    canvas
}
