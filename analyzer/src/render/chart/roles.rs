//! A training job's tensors, stacked by role.

use super::labels::Labels;
use super::landmarks::{Flags, Strip};
use super::{BOTTOM, Heading, area, legend, x_axis, x_title};
use crate::analysis::chart::RoleChart;
use crate::analysis::roles::Role;
use crate::render::canvas::{Axis, Canvas, Color, Panel, Swatch, TextStyle};
use crate::units::size;

const PANEL_HEIGHT: f64 = 900.0;
const PEAK_ROOM: f64 = 56.0;

fn color(role: Role) -> Color {
    let full = match role {
        Role::Parameters => Color::BLUE,
        Role::Gradients => Color::GREEN,
        Role::Optimizer => Color::PURPLE,
        Role::Activations => Color::ORANGE,
        Role::Temporaries => Color::RED,
        Role::Inputs => Color::CYAN,
        Role::Other => Color::MUTED,
    };
    full.mix(Color::WHITE, 0.15)
}

pub fn role_chart(chart: &RoleChart, heading: &Heading) -> Canvas {
    let totals: Vec<u64> = chart.totals().collect();
    let peak = (0..totals.len()).rev().max_by_key(|&at| totals[at]).unwrap_or(0);
    let peak_bytes = totals.get(peak).copied().unwrap_or(0);
    let mut panel = Panel::new(area(0.0, BOTTOM), x_axis(&chart.timeline), Axis::plain(0.0, 1.0));
    let flags = Flags::new(&chart.landmarks, &panel, []);
    let room = PANEL_HEIGHT / (PANEL_HEIGHT - flags.height() - PEAK_ROOM);
    panel.y = Axis::sizes(0.0, peak_bytes.max(1) as f64 * room);

    let mapped = size(chart.mapped_bytes);
    let details = [
        Some("the legend gives each role's bytes at the peak".to_owned()),
        chart.inferred.then(|| "roles inferred from stacks and lifetimes".to_owned()),
        (chart.mapped_bytes > 0).then(|| format!("{mapped} of parameters lie outside the pool")),
        flags.omission(),
    ];
    let mut canvas = heading.canvas(details.into_iter().flatten());
    let strip = Strip::new(&chart.landmarks, &panel);
    let mut entries = Vec::from_iter(chart.bands.iter().rev().map(|(role, bytes)| {
        (Swatch::Patch(color(*role)), format!("{} {}", role.name(), size(bytes[peak])))
    }));
    entries.extend(strip.legend(&panel));
    panel.area.top = legend(&mut canvas, &entries) + strip.height();

    strip.draw(&mut canvas, &panel);
    // A total holds until the next event. Each band is drawn down to the axis, the highest first.
    let mut xs: Vec<f64> = chart.x.iter().map(|&x| panel.x_pixel(x as f64)).collect();
    xs.push(panel.x_pixel(chart.timeline.to as f64 + 1.0));
    let (mut tops, floor) = (totals, panel.y_pixel(0.0));
    for (role, bytes) in chart.bands.iter().rev() {
        let stairs = xs
            .windows(2)
            .zip(&tops)
            .flat_map(|(pair, &top)| [pair[0], pair[1]].map(|x| (x, panel.y_pixel(top as f64))));
        canvas.polygon(stairs.chain([(xs[xs.len() - 1], floor), (xs[0], floor)]), color(*role));
        tops.iter_mut().zip(bytes).for_each(|(top, own)| *top = top.saturating_sub(*own));
    }
    panel.draw_grid(&mut canvas);
    flags.draw(&mut canvas, &panel, BOTTOM);
    let (x, y) = (xs[peak], panel.y_pixel(peak_bytes as f64));
    canvas.circle((x, y), 5.0, Color::INK);
    let text = format!("Peak {}", size(peak_bytes));
    Labels::draw_one(&mut canvas, (x, y - 24.0), &text, TextStyle::SMALL.bold());
    panel.draw_y_axis(&mut canvas, "Allocated");
    panel.draw_x_axis(&mut canvas, x_title(&chart.timeline));
    canvas
}
