//! The upper panel: requests as dots, or as a density.

use super::{NOTE, RIGHT};
use crate::analysis::chart::{Density, Timeline};
use crate::render::canvas::{Anchor, Canvas, Color, Panel, Raster, Stroke};
use crate::units;

/// The shades of a density, from the emptiest cell to the fullest.
const SHADES: [Color; 3] = [Color::hex(0xa8dba0), Color::GREEN, Color::hex(0x00351a)];
/// From this many dots on, a line between them is only haze.
const MOST_JOINED_DOTS: usize = 5_000;
/// A request with few others this many cells around it is drawn as a dot, so that it is seen.
const LONE_CELLS: usize = 2;

pub(super) fn draw_dots(canvas: &mut Canvas, panel: &Panel, dots: &[(u64, u64)]) {
    let points = dots.iter().map(|&(x, bytes)| panel.at(x as f64, bytes as f64));
    let (radius, alpha, line_alpha) = match dots.len() {
        0..400 => (5.5, 1.0, 0.35),
        400..1_200 => (4.0, 0.9, 0.22),
        1_200..MOST_JOINED_DOTS => (3.2, 0.85, 0.13),
        _ => (2.8, 0.75, 0.0),
    };
    if line_alpha > 0.0 {
        canvas.line(points.clone(), Stroke::solid(Color::GREEN.alpha(line_alpha), 1.5));
    }
    points.for_each(|point| canvas.circle(point, radius, Color::GREEN.alpha(alpha)));
}

fn shade(share: f64) -> Color {
    match share * 2.0 {
        part @ ..1.0 => SHADES[0].mix(SHADES[1], part),
        part => SHADES[1].mix(SHADES[2], part - 1.0),
    }
}

/// The counts that get the lightest and the darkest shade. They are far enough apart that chance
/// does not look like a pattern.
fn count_range(density: &Density) -> (u32, u32) {
    let filled = || density.counts.iter().copied().filter(|&count| count > 0);
    let most = filled().max().unwrap_or(0).max(10);
    (filled().min().unwrap_or(1).min(most / 30).max(1), most)
}

pub(super) fn draw_density(
    canvas: &mut Canvas,
    panel: &Panel,
    timeline: &Timeline,
    density: &Density,
) {
    let area = panel.area;
    let (width, height) = (area.width() as usize, area.height() as usize);
    let mut pixels = vec![[0; 4]; width * height];
    let (first_x, last_x) =
        (panel.x_pixel(timeline.from as f64), panel.x_pixel(timeline.to as f64));
    let x_of = |cell: usize| {
        let share = (cell as u32 * Density::CELL_COLUMNS) as f64 / f64::from(timeline.columns);
        first_x + (last_x - first_x) * share.min(1.0)
    };
    let ys: Vec<f64> =
        (0..=density.rows).map(|row| panel.y_pixel(density.size_at(row as f64))).collect();
    let (least, most) = count_range(density);
    let share =
        |count: u32| (f64::from(count) / f64::from(least)).log(f64::from(most) / f64::from(least));
    let mut lone = Vec::new();
    for (index, &count) in density.counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let (cell, row) = (index / density.rows, index % density.rows);
        let color = shade(share(count)).rgba();
        // A cell is at least three pixels each way, however narrow the range of sizes.
        let span = |from: f64, to: f64, limit: usize| {
            let end = (to.round().max(3.0) as usize).min(limit);
            (from.round() as usize).min(end.saturating_sub(3))..end
        };
        let columns = span(x_of(cell) - area.left, x_of(cell + 1) - area.left, width);
        for y in span(ys[row + 1] - area.top, ys[row] - area.top, height) {
            pixels[y * width..][columns.clone()].fill(color);
        }
        if is_lone(density, cell, row) {
            let center = (x_of(cell).midpoint(x_of(cell + 1)), ys[row].midpoint(ys[row + 1]));
            lone.push((center, shade(share(count).max(0.5))));
        }
    }
    canvas.raster(Raster {
        left: area.left as u32,
        top: area.top as u32,
        width: width as u32,
        pixels,
    });
    // Where they are many, lone requests are no news, and dots would outshine denser places.
    if lone.len() <= 400 {
        lone.into_iter().for_each(|(center, color)| canvas.circle(center, 3.5, color));
    }
}

fn is_lone(density: &Density, cell: usize, row: usize) -> bool {
    let around =
        |at: usize, limit: usize| at.saturating_sub(LONE_CELLS)..limit.min(at + LONE_CELLS + 1);
    let near = around(cell, density.cells())
        .flat_map(|cell| &density.counts[cell * density.rows..][around(row, density.rows)]);
    near.filter(|&&count| count > 0).nth(2).is_none()
}

/// The key is never wider than this.
pub(super) const KEY_ROOM: f64 = 500.0;

/// Draws the key to a density's shades, ending at the right margin.
pub(super) fn draw_key(canvas: &mut Canvas, y: f64, density: &Density) {
    const WIDTH: u32 = 140;
    let (least, most) = count_range(density);
    let most = format!("{} requests per cell", units::count(most.into()));
    let left = (RIGHT - NOTE.width(&most) - 8.0) as u32 - WIDTH;
    let row = (0..WIDTH).map(|x| shade(f64::from(x) / f64::from(WIDTH - 1)).rgba());
    let pixels = row.collect::<Vec<_>>().repeat(14);
    canvas.raster(Raster { left, top: y as u32 - 7, width: WIDTH, pixels });
    canvas.text((f64::from(left) - 8.0, y), &units::count(least.into()), NOTE.anchor(Anchor::End));
    canvas.text((RIGHT, y), &most, NOTE.anchor(Anchor::End));
}
