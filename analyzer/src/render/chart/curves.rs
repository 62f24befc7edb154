//! The lower panel: a pool's totals, as steps.

use crate::analysis::chart::{Chart, Level, Slice};
use crate::render::canvas::{Canvas, Color, Panel, Point, Stroke};

pub(super) const ALLOCATED: Stroke = Stroke::solid(Color::BLUE, 2.5);
pub const RESERVED: Stroke = Stroke::dashed(Color::RED, 2.5);

/// The outline of a total: along its highest values, and along its lowest.
struct Envelope {
    most: Vec<Point>,
    least: Vec<Point>,
}

/// Draws the fills, the grid over them, and the lines.
pub(super) fn draw(canvas: &mut Canvas, panel: &Panel, chart: &Chart) {
    let opening = chart.opening.unwrap_or_default();
    let opening_bytes = chart.opening.map(|totals| totals.allocated_bytes);
    let allocated = envelopes(panel, chart, opening_bytes, |slice| Some(slice.allocated));
    let reserved = envelopes(panel, chart, opening.reserved_bytes, |slice| slice.reserved);
    for (envelopes, fill) in
        [(&reserved, Color::RED.alpha(0.09)), (&allocated, Color::hex(0xd7e6f2).alpha(0.9))]
    {
        for Envelope { most, .. } in envelopes {
            let on_zero = |point: Option<&Point>| point.map(|point| (point.0, panel.area.top));
            let (first, last) = (on_zero(most.first()), on_zero(most.last()));
            canvas.polygon(first.into_iter().chain(most.iter().copied()).chain(last), fill);
        }
    }
    reserved.iter().for_each(|envelope| band(canvas, envelope, Color::RED.alpha(0.16)));
    panel.draw_grid(canvas);
    // Where every column has its own ups and downs, a full line would only be a blot.
    let is_crowded = chart.slices.len() > chart.timeline.columns as usize * 3 / 4;
    let stroke = Stroke { width: if is_crowded { 1.75 } else { ALLOCATED.width }, ..ALLOCATED };
    for envelope in allocated {
        band(canvas, &envelope, Color::BLUE.alpha(0.5));
        if envelope.least != envelope.most {
            canvas.line(envelope.least, stroke);
        }
        canvas.line(envelope.most, stroke);
    }
    for envelope in reserved {
        canvas.line(envelope.most, RESERVED);
    }
}

fn band(canvas: &mut Canvas, Envelope { most, least }: &Envelope, fill: Color) {
    if most != least {
        canvas.polygon(most.iter().chain(least.iter().rev()).copied(), fill);
    }
}

/// One envelope for each stretch in which the total is known.
fn envelopes(
    panel: &Panel,
    chart: &Chart,
    opening_bytes: Option<u64>,
    level_of: fn(&Slice) -> Option<Level>,
) -> Vec<Envelope> {
    let mut envelopes = Vec::new();
    let mut current = Envelope { most: Vec::new(), least: Vec::new() };
    let extend = |envelope: &mut Envelope, from: f64, to: f64, least: u64, most: u64| {
        envelope.most.extend([from, to].map(|x| (x, panel.y_pixel(most as f64))));
        envelope.least.extend([from, to].map(|x| (x, panel.y_pixel(least as f64))));
    };
    // A total holds its last value until the next event.
    let (mut x, mut held) = (panel.area.left, opening_bytes);
    for slice in &chart.slices {
        let from = panel.x_pixel(slice.x.0 as f64).round().max(x);
        let to = panel.x_pixel(slice.x.1 as f64).round().max(from + 1.0);
        let from = match held {
            Some(bytes) if from - x > 1.0 => {
                extend(&mut current, x, from, bytes, bytes);
                from
            }
            Some(_) => x,
            None => from,
        };
        let level = level_of(slice);
        match level {
            Some(level) => extend(&mut current, from, to, level.least_bytes, level.most_bytes),
            None => envelopes
                .push(std::mem::replace(&mut current, Envelope { most: vec![], least: vec![] })),
        }
        (x, held) = (
            to.min(panel.x_pixel(slice.x.1 as f64).round() + 1.0).max(from),
            level.map(|l| l.last_bytes),
        );
    }
    if let Some(bytes) = held {
        extend(&mut current, x, panel.area.right, bytes, bytes);
    }
    envelopes.push(current);
    envelopes.retain(|envelope| !envelope.most.is_empty());
    envelopes
}
