//! Other settings' reserved curves, over the recorded one.

use super::mebibytes;
use crate::render::canvas::{Axis, Canvas, Color, Panel, Stroke, Swatch};
use crate::render::chart::{BOTTOM, CAPACITY, Heading, RESERVED, area, legend};
use crate::replay::{Comparison, Curves};
use crate::units::count;

const COLORS: [Color; 5] = [Color::GREEN, Color::ORANGE, Color::PURPLE, Color::CYAN, Color::BROWN];
const RECORDED: Stroke = Stroke { width: 3.5, ..RESERVED };
const ALLOCATED: Color = Color::BLUE.alpha(0.18);

/// `name` says which trace this is.
pub fn chart(comparison: &Comparison, curves: &Curves, name: &str) -> Canvas {
    let (matched, all) = (comparison.fidelity.matched, comparison.fidelity.allocations);
    let heading = Heading {
        title: format!("{}  ·  {name}  ·  reserved under other settings", comparison.pool),
        details: vec![format!(
            "The model places {} of {} allocations as recorded",
            count(matched),
            count(all)
        )],
    };
    let mut canvas = heading.canvas([]);

    let stroke = |number: usize| Stroke::solid(COLORS[number % COLORS.len()], 2.5);
    let end = |fits: bool, peak_bytes: Option<u64>| match peak_bytes {
        _ if !fits => " (fails at ×)".to_owned(),
        peak_bytes => {
            peak_bytes.map_or(String::new(), |bytes| format!(" (peak {})", mebibytes(bytes)))
        }
    };
    let recorded = end(comparison.recorded_failures == 0, comparison.recorded_peak_reserved_bytes);
    let mut entries = vec![
        (Swatch::Patch(ALLOCATED), "Allocated".to_owned()),
        (Swatch::Line(RECORDED), format!("As recorded: {}{recorded}", comparison.recorded_conf)),
    ];
    for (number, (index, _)) in curves.results.iter().enumerate() {
        let trial = &comparison.results[*index];
        let end = end(trial.fits, Some(trial.peak_reserved_bytes));
        entries.push((Swatch::Line(stroke(number)), format!("{}{end}", trial.conf)));
    }

    let all = curves
        .results
        .iter()
        .map(|(_, points)| points)
        .chain([&curves.reserved, &curves.allocated]);
    let most_bytes = all.flatten().map(|&(_, bytes)| bytes).max().unwrap_or(0);
    // A capacity far above the curves would only flatten them.
    let capacity = comparison.capacity_bytes.filter(|&bytes| bytes / 2 <= most_bytes);
    let named = |bytes| (Swatch::Line(CAPACITY), format!("Capacity, {}", mebibytes(bytes)));
    entries.splice(1..1, capacity.map(named));
    let top = legend(&mut canvas, &entries);
    let margin = (curves.end_seq - curves.first_seq) as f64 * 0.03;
    let panel = Panel::new(
        area(top, BOTTOM),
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
    canvas.polygon(steps(&curves.allocated, curves.end_seq).into_iter().chain(floor), ALLOCATED);
    canvas
        .line(steps(&curves.allocated, curves.end_seq), Stroke::solid(Color::BLUE.alpha(0.6), 1.0));
    if let Some(bytes) = capacity {
        canvas.line([at(curves.first_seq, bytes), at(curves.end_seq, bytes)], CAPACITY);
    }
    let mark_failure = |canvas: &mut Canvas, points: &[(u64, u64)], seq: u64, color| {
        if let Some(&(_, bytes)) = points.iter().rfind(|point| point.0 <= seq) {
            canvas.cross(at(seq, bytes), 10.0, color);
        }
    };
    // The best is drawn last, on top.
    for (number, (index, points)) in curves.results.iter().enumerate().rev() {
        let trial = &comparison.results[*index];
        canvas.line(steps(points, trial.stopped_at_seq.unwrap_or(curves.end_seq)), stroke(number));
        if let Some(seq) = trial.first_failure_seq {
            mark_failure(&mut canvas, points, seq, stroke(number).color);
        }
    }
    canvas.line(steps(&curves.reserved, curves.end_seq), RECORDED);
    if let Some(seq) = curves.first_failure_seq {
        mark_failure(&mut canvas, &curves.reserved, seq, RECORDED.color);
    }
    panel.draw_y_axis(&mut canvas, "Pool memory");
    panel.draw_x_axis(&mut canvas, "Event (sequence id)");
    canvas
}
