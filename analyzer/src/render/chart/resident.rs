//! The parts of a process's resident memory, stacked over time.

use super::labels::Labels;
use super::landmarks::{Flags, Strip};
use super::{BOTTOM, Heading, area, highest, legend, x_axis, x_title};
use crate::analysis::chart::{Line, PartBand, ResidentChart};
use crate::analysis::process::Part;
use crate::render::canvas::{Axis, Canvas, Color, Panel, Stroke, Swatch, TextStyle};
use crate::units::{count, size};

const RSS: Stroke = Stroke::solid(Color::INK, 1.5);
const LIMIT: Stroke = Stroke::dashed(Color::RED, 2.5);
const PANEL_HEIGHT: f64 = 900.0;
const PEAK_ROOM: f64 = 56.0;

fn color(part: Part) -> Color {
    match part {
        Part::Live => Color::BLUE,
        Part::Idle => Color::ORANGE,
        Part::Mapped => Color::GREEN,
        Part::Files => Color::PURPLE,
        Part::Stacks => Color::BROWN,
        Part::Recorder => Color::CYAN,
        Part::Unexplained => Color::MUTED,
    }
}

/// One coloured area: a call site, or what is left of a part.
struct Layer {
    name: String,
    color: Color,
    bytes: Vec<u64>,
}

/// From the bottom up. A part's call sites come first, in ever lighter shades of its colour.
fn layers(chart: &ResidentChart) -> Vec<Layer> {
    let mut layers = Vec::new();
    for PartBand { part, bytes, sites } in &chart.bands {
        let shade = |index: usize| {
            color(*part).mix(Color::WHITE, 0.15 + 0.6 * index as f64 / sites.len().max(2) as f64)
        };
        let mut rest = bytes.clone();
        for (index, (site, bytes)) in sites.iter().enumerate() {
            rest.iter_mut().zip(bytes).for_each(|(rest, own)| *rest = rest.saturating_sub(*own));
            let name = format!("{}: {}", part.label(), TextStyle::SMALL.fit(site, 420.0));
            layers.push(Layer { name, color: shade(index), bytes: bytes.clone() });
        }
        let name = format!("{}{}", if sites.is_empty() { "" } else { "other " }, part.label());
        layers.push(Layer { name, color: shade(sites.len()), bytes: rest });
    }
    layers
}

pub fn resident_chart(chart: &ResidentChart, heading: &Heading) -> Canvas {
    // A limit far above the process would flatten it.
    let limit = chart.limit.as_ref().filter(|line| highest(line) / 2 <= chart.peak.1);
    let most_bytes = chart.peak.1.max(limit.map_or(1, highest));
    let mut panel = Panel::new(area(0.0, BOTTOM), x_axis(&chart.timeline), Axis::plain(0.0, 1.0));
    let flags = Flags::new(&chart.landmarks, &panel, []);
    let room = PANEL_HEIGHT / (PANEL_HEIGHT - flags.height() - PEAK_ROOM);
    panel.y = Axis::sizes(0.0, most_bytes as f64 * room);

    let taken = chart.is_estimate.iter().filter(|is_estimate| !**is_estimate).count() as u64;
    let censuses = format!("{} {}", count(taken), if taken == 1 { "census" } else { "censuses" });
    let mut canvas = heading.canvas([censuses].into_iter().chain(flags.omission()));
    let strip = Strip::new(&chart.landmarks, &panel);
    let layers = layers(chart);
    let mut entries = Vec::from_iter(layers.iter().rev().filter_map(|layer| {
        // What is too thin to be seen needs no name.
        let most = layer.bytes.iter().copied().max().filter(|&most| most > most_bytes / 500)?;
        Some((Swatch::Patch(layer.color), format!("{} (up to {})", layer.name, size(most))))
    }));
    entries.extend(chart.rss.iter().map(|_| (Swatch::Line(RSS), "RSS, sampled".to_owned())));
    entries.extend(limit.map(|line| (Swatch::Line(LIMIT), line.name.clone())));
    if chart.is_estimate.contains(&true) {
        entries.push((Swatch::Cross(Color::INK), "estimated from the events".to_owned()));
    }
    entries.extend(strip.legend(&panel));
    panel.area.top = legend(&mut canvas, &entries) + strip.height();

    strip.draw(&mut canvas, &panel);
    draw_layers(&mut canvas, &panel, chart, &layers);
    panel.draw_grid(&mut canvas);
    let mut draw = |line: &Line, stroke| {
        canvas.line(line.points.iter().map(|&(x, bytes)| panel.at(x as f64, bytes as f64)), stroke);
    };
    chart.rss.iter().for_each(|line| draw(line, RSS));
    limit.into_iter().for_each(|line| draw(line, LIMIT));
    flags.draw(&mut canvas, &panel, BOTTOM);
    let (x, y) = panel.at(chart.peak.0 as f64, chart.peak.1 as f64);
    canvas.circle((x, y), 5.0, Color::INK);
    let text = format!("Peak {}", size(chart.peak.1));
    Labels::draw_one(&mut canvas, (x, y - 24.0), &text, TextStyle::SMALL.bold());
    panel.draw_y_axis(&mut canvas, "Resident memory");
    panel.draw_x_axis(&mut canvas, x_title(&chart.timeline));
    canvas
}

fn draw_layers(canvas: &mut Canvas, panel: &Panel, chart: &ResidentChart, layers: &[Layer]) {
    let mut xs: Vec<f64> = chart.x.iter().map(|&x| panel.x_pixel(x as f64)).collect();
    // Censuses that all stand in one place are drawn as a bar.
    if let [first, .., last] | [first @ last] = xs[..]
        && last - first < 1.0
    {
        xs = vec![(first - 12.0).max(panel.area.left), (last + 12.0).min(panel.area.right)];
    }
    let mut below = vec![0.0; xs.len()];
    for layer in layers {
        let bytes =
            |index: usize| layer.bytes.get(index).or(layer.bytes.last()).copied().unwrap_or(0);
        let above = Vec::from_iter(below.iter().zip(0..).map(|(own, at)| own + bytes(at) as f64));
        let edge =
            |ys: &[f64]| Vec::from_iter(xs.iter().zip(ys).map(|(&x, &y)| (x, panel.y_pixel(y))));
        canvas.polygon(edge(&above).into_iter().chain(edge(&below).into_iter().rev()), layer.color);
        below = above;
    }
    for ((&x, &y), _) in xs.iter().zip(&below).zip(&chart.is_estimate).filter(|own| *own.1) {
        canvas.cross((x, panel.y_pixel(y)), 9.0, Color::INK);
    }
}
