//! Draws the paired chart and the charts of plain lines, and lays out the page of every chart.

mod curves;
mod labels;
mod landmarks;
mod lines;
mod paired;
mod requests;
mod resident;
mod roles;

pub(super) use curves::RESERVED;
pub(super) use landmarks::OUTLINE;
pub use lines::{line_chart, overlay_chart};
pub use paired::paired_chart;
pub use resident::resident_chart;
pub use roles::role_chart;

use super::canvas::{Axis, Canvas, Color, Panel, Rect, Stroke, Swatch, TextStyle};
use crate::analysis::chart::{Line, Timeline, XAxis};

const WIDTH: u32 = 1920;
const HEIGHT: u32 = 1200;
const LEFT: f64 = 172.0;
const RIGHT: f64 = 1880.0;
/// The room between the frame and the first or last event.
const PADDING: f64 = 14.0;
const LEGEND_Y: f64 = 122.0;
pub(super) const BOTTOM: f64 = 1104.0;
const BELOW_LEGEND: f64 = 26.0;
const FAILURE: Color = Color::hex(0xb5007a);
pub(super) const CAPACITY: Stroke = Stroke::dotted(Color::INK, 2.0);
const NOTE_HEIGHT: f64 = 24.0;
const NOTE: TextStyle = TextStyle::new(17.0).color(Color::MUTED);

/// The words above a chart.
#[derive(Debug, Clone, Default)]
pub struct Heading {
    pub title: String,
    /// Parts of the line below it.
    pub details: Vec<String>,
}

impl Heading {
    pub(super) fn canvas(&self, more: impl IntoIterator<Item = String>) -> Canvas {
        let mut canvas = Canvas::new(WIDTH, HEIGHT);
        let details = more.into_iter().chain(self.details.iter().cloned());
        let details: Vec<String> = details.filter(|detail| !detail.is_empty()).collect();
        canvas.heading(LEFT, &self.title, &details.join("  ·  "));
        canvas
    }
}

fn x_axis(timeline: &Timeline) -> Axis {
    let (from, to) = (timeline.from as f64, timeline.to as f64);
    // Half an event on either side lets the last step be seen, however few there are.
    let padding = ((to - from) * PADDING / (RIGHT - LEFT - 2.0 * PADDING)).max(0.5);
    match timeline.axis {
        XAxis::Seq => Axis::counts(from - padding, to + padding),
        XAxis::Time => Axis::times(from - padding, to + padding),
    }
}

fn x_title(timeline: &Timeline) -> &'static str {
    match timeline.axis {
        XAxis::Seq => "Event (sequence id)",
        XAxis::Time => "Time since the start",
    }
}

/// Writes the legend below the heading. Returns the height at which a panel may begin.
pub(super) fn legend<S: AsRef<str>>(canvas: &mut Canvas, entries: &[(Swatch, S)]) -> f64 {
    canvas.legend((LEFT, LEGEND_Y), entries).1 + BELOW_LEGEND
}

pub(super) fn area(top: f64, bottom: f64) -> Rect {
    Rect { left: LEFT, top, right: RIGHT, bottom }
}

fn highest(line: &Line) -> u64 {
    line.points.iter().map(|point| point.1).max().unwrap_or(0)
}

fn draw_line(canvas: &mut Canvas, panel: &Panel, line: &Line, stroke: Stroke) {
    let points = line.points.iter().map(|&(x, bytes)| panel.at(x as f64, bytes as f64));
    canvas.line(points.clone(), stroke);
    if line.points.len() <= 60 && !line.is_limit {
        points.for_each(|point| canvas.circle(point, stroke.width + 2.0, stroke.color));
    }
}
