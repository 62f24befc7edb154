//! What each of a trend's call sites held, as a panel below the main plot.

use crate::diagnose::trend::{Instant, SiteTrend, Trend};
use crate::render::canvas::{Axis, Canvas, Color, Panel, Stroke, Swatch};
use crate::render::chart::{BOTTOM, area};
use crate::render::site_lines::label;

const LEAK_COLORS: [Color; 3] = [Color::RED, Color::PURPLE, Color::BROWN];
const OTHER_COLORS: [Color; 2] = [Color::GREEN, Color::OLIVE];
const MOST_NAME_CHARS: usize = 44;

/// The sites to draw: the leaks, and then the caches beside them. None unless something leaks.
pub(super) fn sites(trend: &Trend) -> Vec<(&SiteTrend, Stroke)> {
    let drawn = || super::shown_rows(trend).filter(|row| row.curve.len() > 1);
    let leaks =
        drawn().filter(|row| row.is_growing()).zip(LEAK_COLORS.map(|own| Stroke::solid(own, 3.5)));
    let mut all: Vec<_> = leaks.collect();
    if !all.is_empty() {
        all.extend(
            drawn()
                .filter(|row| !row.is_growing())
                .zip(OTHER_COLORS.map(|own| Stroke::solid(own, 2.0))),
        );
    }
    all
}

/// Draws the panel from `top` down, and returns it. `x_of` places an instant on the axis `x`.
///
/// A leak is often far smaller than the caches, so the scale is the leaks' own.
pub(super) fn draw(
    canvas: &mut Canvas,
    sites: &[(&SiteTrend, Stroke)],
    (top, x): (f64, Axis),
    x_of: impl Fn(&Instant) -> f64,
) -> Panel {
    let name = |site: &SiteTrend| label(&site.site, MOST_NAME_CHARS);
    let highest = |site: &SiteTrend| site.curve.iter().map(|at| at.bytes).max().unwrap_or(0) as f64;
    let most =
        sites.iter().filter(|own| own.0.is_growing()).map(|own| highest(own.0)).fold(1.0, f64::max);
    // A far larger cache is drawn smaller, since only its shape matters here.
    let divisor = |site: &SiteTrend| (highest(site) / most).ceil().max(1.0);
    let entry = |(site, stroke): &(&SiteTrend, Stroke)| {
        let scale = if divisor(site) > 1.0 {
            format!(", at 1/{} of its size", divisor(site))
        } else {
            String::new()
        };
        (Swatch::Line(*stroke), format!("{}: {}{scale}", name(site), site.course.name()))
    };
    let frame = area(top, BOTTOM);
    let below_legend =
        canvas.legend((frame.left, top), &sites.iter().map(entry).collect::<Vec<_>>()).1 + 26.0;
    let panel = Panel::new(area(below_legend, BOTTOM), x, Axis::sizes(0.0, 1.08 * most));
    panel.draw_grid(canvas);
    for (site, stroke) in sites.iter().rev() {
        canvas.line(
            site.curve.iter().map(|at| panel.at(x_of(at), at.bytes as f64 / divisor(site))),
            *stroke,
        );
    }
    panel.draw_y_axis(canvas, "Held by the call site");
    panel
}
