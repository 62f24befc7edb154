//! Other settings' reserved curves, over the recorded one.

use super::mebibytes;
use crate::render::canvas::{Axis, Canvas, Color, Panel, Rect, Stroke, Swatch};
use crate::replay::{Comparison, Curves};
use crate::units::count;

const COLORS: [Color; 5] = [Color::GREEN, Color::ORANGE, Color::PURPLE, Color::CYAN, Color::BROWN];
const LEFT: f64 = 180.0;

/// `name` says which trace this is.
pub fn chart(comparison: &Comparison, curves: &Curves, name: &str) -> Canvas {
    let mut canvas = Canvas::new(1920, 1200);
    let fidelity = &comparison.fidelity;
    let subtitle = format!(
        "{name}, pool {}. The model places {} of {} allocations as recorded.",
        comparison.pool,
        count(fidelity.matched),
        count(fidelity.allocations)
    );
    canvas.heading(LEFT, "Reserved memory under other settings", &subtitle);

    let allocated = Color::BLUE.alpha(0.18);
    let (recorded, limit) = (Stroke::dashed(Color::RED, 3.5), Stroke::dotted(Color::INK, 2.0));
    let stroke = |number: usize| Stroke::solid(COLORS[number % COLORS.len()], 2.5);
    let mut legend = vec![
        (Swatch::Line(recorded), format!("recorded ({})", comparison.recorded_conf)),
        (Swatch::Patch(allocated), "allocated".to_owned()),
    ];
    let capacity = comparison.capacity_bytes;
    legend.extend(
        capacity.map(|bytes| (Swatch::Line(limit), format!("capacity: {}", mebibytes(bytes)))),
    );
    for (number, (index, _)) in curves.results.iter().enumerate() {
        let trial = &comparison.results[*index];
        let end =
            if trial.fits { mebibytes(trial.peak_reserved_bytes) } else { "× fails".to_owned() };
        legend.push((Swatch::Line(stroke(number)), format!("{end}: {}", trial.conf)));
    }
    let top = canvas.legend((LEFT, 130.0), &legend) + 40.0;

    let all = curves
        .results
        .iter()
        .map(|(_, points)| points)
        .chain([&curves.reserved, &curves.allocated]);
    let most_bytes = all.flatten().map(|&(_, bytes)| bytes).max().unwrap_or(0);
    // A capacity far above the curves would only flatten them.
    let capacity = capacity.filter(|&bytes| bytes / 2 <= most_bytes);
    let margin = (curves.end_seq - curves.first_seq) as f64 * 0.03;
    let panel = Panel::new(
        Rect { left: LEFT, top, right: canvas.width() - 60.0, bottom: canvas.height() - 100.0 },
        // A failure is the last event, and would otherwise hide in the frame.
        Axis::counts(curves.first_seq as f64, curves.end_seq as f64 + margin),
        Axis::sizes_up_to(most_bytes.max(capacity.unwrap_or(0))),
    );
    panel.draw_grid(&mut canvas);
    let at = |seq: u64, bytes: u64| panel.at(seq as f64, bytes as f64);
    let steps = |points: &[(u64, u64)], end_seq: u64| -> Vec<_> {
        let ends = points.iter().skip(1).map(|&(seq, _)| seq).chain([end_seq]);
        points
            .iter()
            .zip(ends)
            .flat_map(|(&(seq, bytes), end)| [at(seq, bytes), at(end, bytes)])
            .collect()
    };
    let floor = [at(curves.end_seq, 0), at(curves.first_seq, 0)];
    canvas.polygon(steps(&curves.allocated, curves.end_seq).into_iter().chain(floor), allocated);
    canvas
        .line(steps(&curves.allocated, curves.end_seq), Stroke::solid(Color::BLUE.alpha(0.6), 1.0));
    if let Some(bytes) = capacity {
        canvas.line([at(curves.first_seq, bytes), at(curves.end_seq, bytes)], limit);
    }
    // The best is drawn last, on top.
    for (number, (index, points)) in curves.results.iter().enumerate().rev() {
        let trial = &comparison.results[*index];
        canvas.line(steps(points, trial.stopped_at_seq.unwrap_or(curves.end_seq)), stroke(number));
        if let Some(seq) = trial.first_failure_seq
            && let Some(&(_, bytes)) = points.iter().rfind(|point| point.0 <= seq)
        {
            canvas.cross(at(seq, bytes), 10.0, stroke(number).color);
        }
    }
    canvas.line(steps(&curves.reserved, curves.end_seq), recorded);
    panel.draw_y_axis(&mut canvas, "Pool memory");
    panel.draw_x_axis(&mut canvas, "Event (sequence id)");
    canvas
}
