//! Charts of one panel: a series or samples with their marks, and several traces overlaid.

use std::cmp::Reverse;

use super::labels::Labels;
use super::landmarks::{Flags, Strip};
use super::{BOTTOM, Heading, area, draw_line, highest, legend, x_axis, x_title};
use crate::analysis::chart::{Contender, Line, LineChart, Overlay, XAxis};
use crate::render::canvas::{Axis, Canvas, Color, Panel, Stroke, Swatch, TextStyle};
use crate::units;

/// Red is kept for outliers.
const COLORS: [Color; 8] = [
    Color::BLUE,
    Color::ORANGE,
    Color::GREEN,
    Color::PURPLE,
    Color::BROWN,
    Color::CYAN,
    Color::PINK,
    Color::OLIVE,
];
const PANEL_HEIGHT: f64 = 900.0;
const PEAK_ROOM: f64 = 44.0;
const CROWD: Stroke = Stroke::solid(Color::hex(0xa9b8c6), 1.5);

/// Leaves about `headroom` pixels free above the lines, and room for the peak's label below those.
fn size_axis<'a>(lines: impl Iterator<Item = &'a Line>, logarithmic: bool, headroom: f64) -> Axis {
    let sizes = lines.flat_map(|line| &line.points).map(|point| point.1).filter(|&bytes| bytes > 0);
    let (least, most) = sizes.fold((u64::MAX, 1), |(least, most), b| (least.min(b), most.max(b)));
    let (least, factor) = (least.min(most), PANEL_HEIGHT / (PANEL_HEIGHT - headroom - PEAK_ROOM));
    if logarithmic {
        Axis::log_sizes(least, (least as f64 * (most as f64 / least as f64).powf(factor)) as u64)
    } else {
        Axis::sizes(0.0, most as f64 * factor)
    }
}

pub fn line_chart(chart: &LineChart, heading: &Heading, logarithmic: bool) -> Canvas {
    let used = chart.lines.iter().filter(|line| !line.is_limit).map(highest).max().unwrap_or(0);
    let shown = chart.lines.iter().filter(|line| !line.is_limit || highest(line) / 2 <= used);
    let lines: Vec<(&Line, Stroke)> = (shown.zip(COLORS.into_iter().cycle()))
        .map(|(line, color)| match line.is_limit {
            true => (line, Stroke::dashed(Color::RED, 2.5)),
            false => (line, Stroke::solid(color, if line.points.len() > 1500 { 1.5 } else { 2.5 })),
        })
        .collect();

    let mut panel = Panel::new(area(0.0, BOTTOM), x_axis(&chart.timeline), Axis::plain(0.0, 1.0));
    let flags = Flags::new(&chart.landmarks, &panel, []);
    panel.y = size_axis(lines.iter().map(|line| line.0), logarithmic, flags.height());
    let points = units::counted(chart.points as u64, "point");
    let omitted = (chart.omitted_series > 0).then(|| {
        let more = units::count(chart.omitted_series as u64);
        format!("{more} more series are not drawn; --series NAME picks one")
    });
    let mut canvas = heading.canvas([points].into_iter().chain(omitted).chain(flags.omission()));
    let strip = Strip::new(&chart.landmarks, &panel);
    let entry = |(line, stroke): &(&Line, Stroke)| {
        (Swatch::Line(*stroke), TextStyle::SMALL.fit(&line.name, 520.0))
    };
    let mut entries: Vec<_> = lines.iter().map(entry).collect();
    entries.extend(strip.legend(&panel));
    panel.area.top = legend(&mut canvas, &entries) + strip.height();

    panel.draw_grid(&mut canvas);
    strip.draw(&mut canvas, &panel);
    if let Some((main, stroke)) = lines.first() {
        let ends =
            [main.points.last(), main.points.first()].into_iter().flatten().map(|end| (end.0, 0));
        let outline = main.points.iter().copied().chain(ends);
        canvas.polygon(
            outline.map(|(x, bytes)| panel.at(x as f64, bytes as f64)),
            stroke.color.alpha(0.12),
        );
    }
    lines.iter().rev().for_each(|(line, stroke)| draw_line(&mut canvas, &panel, line, *stroke));
    flags.draw(&mut canvas, &panel, BOTTOM);
    if let Some((main, stroke)) = lines.first() {
        let is_alone = lines.iter().filter(|own| !own.0.is_limit).count() == 1;
        let name = format!("Peak of {}:", TextStyle::SMALL.fit(&main.name, 380.0));
        draw_peak(&mut canvas, &panel, main, if is_alone { "Peak" } else { &name }, stroke.color);
    }
    panel.draw_y_axis(&mut canvas, if logarithmic { "Memory (log scale)" } else { "Memory" });
    let by_point = chart.timeline.axis == XAxis::Seq;
    panel.draw_x_axis(
        &mut canvas,
        if by_point { "Point in the series, from 0" } else { x_title(&chart.timeline) },
    );
    canvas
}

fn draw_peak(canvas: &mut Canvas, panel: &Panel, line: &Line, name: &str, color: Color) {
    let Some(&(x, bytes)) = line.points.iter().min_by_key(|point| Reverse(point.1)) else { return };
    let (x, y) = panel.at(x as f64, bytes as f64);
    canvas.circle((x, y), 8.0, Color::WHITE);
    canvas.circle((x, y), 6.0, color);
    let text = format!("{name} {}", units::size(bytes));
    Labels::draw_one(canvas, (x, y - 22.0), &text, TextStyle::SMALL.bold().color(color));
}

pub fn overlay_chart(overlay: &Overlay, heading: &Heading, logarithmic: bool) -> Canvas {
    // A few traces get a colour each. Of many, those that stand out do, and the rest are a crowd.
    let mut order: Vec<&Contender> = overlay.contenders.iter().collect();
    let mut named = order.len();
    if named > COLORS.len() {
        order.sort_by_key(|c| Reverse((c.is_outlier, c.failed, c.peak_bytes)));
        let notable =
            order.iter().filter(|contender| contender.is_outlier || contender.failed).count();
        named = notable.clamp(1, COLORS.len() / 2);
    }
    let (named, crowd) = order.split_at(named);
    let red = named.iter().position(|contender| contender.is_outlier);
    let strokes: Vec<Stroke> = (0..named.len())
        .map(|index| {
            if Some(index) == red {
                Stroke::solid(Color::RED, 2.5)
            } else {
                Stroke::solid(COLORS[index], 2.0)
            }
        })
        .collect();

    let entry = |(contender, stroke): (&&Contender, &Stroke)| {
        let notes = [(contender.is_outlier, ", outlier"), (contender.failed, ", failed at ×")];
        let notes: String = notes.into_iter().filter(|note| note.0).map(|note| note.1).collect();
        let name = TextStyle::SMALL.fit(&contender.line.name, 380.0);
        (
            Swatch::Line(*stroke),
            format!("{name} (peak {}{notes})", units::size(contender.peak_bytes)),
        )
    };
    let mut entries: Vec<_> = named.iter().zip(&strokes).map(entry).collect();
    let noun = if overlay.are_ranks { "rank" } else { "trace" };
    if !crowd.is_empty() {
        entries.push((
            Swatch::Line(CROWD),
            units::counted(crowd.len() as u64, &format!("other {noun}")),
        ));
    }

    let pools = std::collections::BTreeSet::from_iter(
        order.iter().map(|contender| contender.pool.as_str()),
    );
    let with_gaps = order.iter().filter(|contender| contender.has_gaps).count();
    let mut canvas = heading.canvas([
        units::counted(order.len() as u64, noun),
        format!("pool {}", Vec::from_iter(pools).join(", ")),
        if with_gaps > 0 { format!("events are missing in {with_gaps}") } else { String::new() },
    ]);
    let top = legend(&mut canvas, &entries);
    let y = size_axis(order.iter().map(|contender| &contender.line), logarithmic, 20.0);
    let panel = Panel::new(area(top, BOTTOM), x_axis(&overlay.timeline), y);
    panel.draw_grid(&mut canvas);
    let styled = named.iter().zip(strokes.iter().copied());
    let (outliers, others): (Vec<_>, Vec<_>) = styled.clone().partition(|(c, _)| c.is_outlier);
    for (contender, stroke) in crowd
        .iter()
        .map(|contender| (contender, CROWD))
        .chain(others)
        .chain(outliers.into_iter().rev())
    {
        let points = contender.line.points.iter();
        canvas.line(points.map(|&(x, bytes)| panel.at(x as f64, bytes as f64)), stroke);
    }
    for (contender, stroke) in styled.clone().filter(|(contender, _)| contender.failed) {
        if let Some(&(x, bytes)) = contender.line.points.last() {
            canvas.cross(panel.at(x as f64, bytes as f64), 9.0, stroke.color);
        }
    }
    if let Some((top, stroke)) = styled.max_by_key(|(contender, _)| contender.peak_bytes) {
        draw_peak(&mut canvas, &panel, &top.line, &format!("{}:", top.line.name), stroke.color);
    }
    panel.draw_y_axis(&mut canvas, if logarithmic { "Allocated (log scale)" } else { "Allocated" });
    let aligned = overlay.is_aligned.then_some("Events since the first of each line");
    panel.draw_x_axis(&mut canvas, aligned.unwrap_or(x_title(&overlay.timeline)));
    canvas
}
