//! Draws one row's worth of a bar. The work and the marks are bounded by its pixels: blocks
//! narrower than a pixel blend into shades.

use std::ops::Range;

use crate::analysis::state::BlockState;
use crate::render::canvas::{Anchor, Canvas, Color, Raster, Rect, TextStyle};
use crate::units::size;

pub(super) const USED: Color = Color::hex(0x3f7fb5);
pub(super) const PENDING: Color = Color::hex(0x9467bd);
pub(super) const FREE: Color = Color::hex(0xf9dfa8);
/// Between the live blocks of a pool whose segments are unknown.
pub(super) const NOT_LIVE: Color = Color::hex(0xe4e4e4);

/// Blocks at least this many pixels wide are set off from their neighbours.
const DIVIDED_FROM: f64 = 4.0;
/// Beside grey, many dividers would pass for gaps.
const DIVIDED_AMID_GREY_FROM: f64 = 80.0;
const SHADES: f64 = 8.0;
/// A strip with more changes of shade becomes a raster, which keeps an SVG small.
const MOST_RECTS: usize = 128;
const LABEL: TextStyle = TextStyle::new(15.0).anchor(Anchor::Middle);

/// A range of a bar's bytes, and where it is drawn.
pub(super) struct Strip {
    pub bytes: Range<u64>,
    pub area: Rect,
}

impl Strip {
    /// The place of an offset into the bar.
    pub fn x(&self, offset: u64) -> f64 {
        let within = offset.clamp(self.bytes.start, self.bytes.end) - self.bytes.start;
        let share = within as f64 / (self.bytes.end - self.bytes.start) as f64;
        self.area.left + share * self.area.width()
    }

    /// The area of the part of `bytes` that lies here, at least `least` pixels wide.
    pub fn area_of(&self, bytes: &Range<u64>, least: f64) -> Option<Rect> {
        let (left, right) = (self.x(bytes.start).round(), self.x(bytes.end).round());
        let left = left.min(self.area.right - least).max(self.area.left);
        (bytes.start < self.bytes.end && self.bytes.start < bytes.end).then_some(Rect {
            left,
            right: right.max(left + least),
            ..self.area
        })
    }

    pub fn draw(&self, canvas: &mut Canvas, blocks: &[(u64, BlockState)], is_segment: bool) {
        let (free, divided_from) =
            if is_segment { (FREE, DIVIDED_FROM) } else { (NOT_LIVE, DIVIDED_AMID_GREY_FROM) };
        // For each column of pixels, how much of it is used and how much pending.
        let mut columns = vec![[0.0; 2]; self.area.width() as usize];
        let mut wide = Vec::new();
        let mut end = 0u64;
        for &(size_bytes, state) in blocks {
            let start = end;
            end = end.saturating_add(size_bytes);
            if end <= self.bytes.start {
                continue;
            } else if start >= self.bytes.end {
                break;
            }
            let (from, to) = (self.x(start) - self.area.left, self.x(end) - self.area.left);
            if to - from >= divided_from {
                wide.push((start..end, state));
            }
            if state != BlockState::Free {
                let touched = columns.iter_mut().enumerate().take(to.ceil() as usize);
                for (x, column) in touched.skip(from as usize) {
                    let covered = to.min(x as f64 + 1.0) - from.max(x as f64);
                    column[usize::from(state == BlockState::Pending)] += covered;
                }
            }
        }

        let shades: Vec<Color> = columns.iter().map(|&column| shade(column, free)).collect();
        self.fill(canvas, &shades);
        for (bytes, state) in wide {
            self.set_off(canvas, &bytes, state);
        }
    }

    /// Paints each column of pixels.
    fn fill(&self, canvas: &mut Canvas, shades: &[Color]) {
        let runs = || shades.chunk_by(|a, b| a == b);
        if runs().count() > MOST_RECTS {
            let row: Vec<[u8; 4]> = shades.iter().map(|shade| shade.rgba()).collect();
            let Rect { left, top, .. } = self.area;
            let (width, pixels) = (row.len() as u32, row.repeat(self.area.height() as usize));
            return canvas.raster(Raster { left: left as u32, top: top as u32, width, pixels });
        }
        let mut left = self.area.left;
        for run in runs() {
            let right = left + run.len() as f64;
            canvas.rect(Rect { left, right, ..self.area }, run[0]);
            left = right;
        }
    }

    /// Divides a block from the next, and writes its size if there is room.
    fn set_off(&self, canvas: &mut Canvas, bytes: &Range<u64>, state: BlockState) {
        let Some(area) = self.area_of(bytes, 1.0) else { return };
        let is_free = state == BlockState::Free;
        if !is_free {
            let edges = [
                (bytes.start > self.bytes.start, area.left),
                (bytes.end < self.bytes.end, area.right),
            ];
            for (_, x) in edges.into_iter().filter(|edge| edge.0) {
                let divider = Rect { left: x - 1.0, right: x, ..area };
                canvas.rect(divider, USED.mix(Color::WHITE, 0.45));
            }
        }
        self.label(canvas, bytes, if is_free { Color::INK } else { Color::WHITE });
    }

    /// Writes a block's size if it fits. A block that wraps gets it once, where its middle is.
    pub fn label(&self, canvas: &mut Canvas, bytes: &Range<u64>, color: Color) {
        let text = size(bytes.end - bytes.start).replace(".00 ", " ").replace(".0 ", " ");
        if self.bytes.contains(&bytes.start.midpoint(bytes.end))
            && let Some(area) = self.area_of(bytes, 1.0)
            && LABEL.width(&text) + 6.0 <= area.width()
        {
            let middle = (area.left.midpoint(area.right), area.top.midpoint(area.bottom));
            canvas.text(middle, &text, LABEL.color(color));
        }
    }
}

/// Any live byte at all shows, and so does any free eighth.
fn shade([used, pending]: [f64; 2], free: Color) -> Color {
    let live = (used + pending).min(1.0);
    if live < 1e-9 {
        return free;
    }
    let strength = ((live * SHADES).round() / SHADES).max(0.25);
    free.mix(if pending > used { PENDING } else { USED }, strength)
}
