//! Draws the paired chart, and the charts of plain lines.

mod curves;
mod landmarks;
mod lines;
mod paired;
mod requests;

pub use lines::{line_chart, overlay_chart};
pub use paired::paired_chart;

use super::canvas::{Anchor, Axis, Canvas, Color, Panel, Rect, Stroke, TextStyle};
use crate::analysis::chart::{Line, Timeline, XAxis};

const WIDTH: u32 = 1920;
const HEIGHT: u32 = 1200;
const LEFT: f64 = 172.0;
const RIGHT: f64 = 1880.0;
/// The room between the frame and the first or last event.
const PADDING: f64 = 14.0;
const LEGEND_Y: f64 = 122.0;
const BOTTOM: f64 = 1104.0;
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
    fn canvas(&self, more: impl IntoIterator<Item = String>) -> Canvas {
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

fn area(top: f64, bottom: f64) -> Rect {
    Rect { left: LEFT, top, right: RIGHT, bottom }
}

fn draw_line(canvas: &mut Canvas, panel: &Panel, line: &Line, stroke: Stroke) {
    let points = line.points.iter().map(|&(x, bytes)| panel.at(x as f64, bytes as f64));
    canvas.line(points.clone(), stroke);
    if line.points.len() <= 60 && !line.is_limit {
        points.for_each(|point| canvas.circle(point, stroke.width + 2.0, stroke.color));
    }
}

/// A row of labels that never overlap: one that has no room is left out.
struct LabelRow {
    y: f64,
    taken: Vec<(f64, f64)>,
}

impl LabelRow {
    fn new(y: f64) -> LabelRow {
        LabelRow { y, taken: Vec::new() }
    }

    /// Writes `text` to the right of `x`, or else to its left. False if there is no room.
    fn put(&mut self, canvas: &mut Canvas, x: f64, text: &str, style: TextStyle) -> bool {
        let text = style.fit(text, 760.0);
        let width = style.width(&text);
        let is_free = |&(from, to): &(f64, f64)| {
            LEFT < from
                && to < RIGHT
                && self.taken.iter().all(|other| to < other.0 || other.1 < from)
        };
        let Some((from, to)) =
            [(x, x + width + 18.0), (x - width - 18.0, x)].into_iter().find(is_free)
        else {
            return false;
        };
        self.taken.push((from, to));
        let half = style.size * 0.65;
        let ground = Rect::between((from + 5.0, self.y - half), (to - 5.0, self.y + half));
        canvas.rect(ground, Color::WHITE.alpha(0.85));
        canvas.text((from + 9.0, self.y), &text, style.anchor(Anchor::Start));
        true
    }
}
