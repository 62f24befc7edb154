//! The peaks, their rolling mean, the footprint above them, and the limit as a dashed line.

use super::site_plot;
use crate::diagnose::trend::{Instant, Row, Subject, Trend, rolling_means};
use crate::render::canvas::{Axis, Canvas, Color, Panel, Point, Rect, Stroke, Swatch};
use crate::render::chart::{BOTTOM, Heading, OUTLINE, RESERVED, area, legend};
use crate::render::text::capitalized;
use crate::units;

const PEAKS: Stroke = Stroke::solid(Color::BLUE.alpha(0.75), 2.0);
const MEAN: Stroke = Stroke::solid(Color::ORANGE, 4.0);
const FLOORS: Stroke = Stroke::solid(Color::CYAN, 2.0);
const SYSTEM: Stroke = Stroke::solid(Color::MUTED, 2.0);
const LIMIT: Stroke = Stroke::dashed(Color::INK, 2.5);
const WARM_UP: Color = Color::hex(0xf0f0f0);
/// Where the main panel ends if the call sites have one below it.
const MIDDLE: f64 = 660.0;
/// A limit further above the data than this factor would flatten them, so it is drawn above the frame.
const FARTHEST_LIMIT: u64 = 3;

pub fn plot(trend: &Trend, name: &str) -> Canvas {
    let title = format!("{}: {name}", trend.verdict);
    let heading = Heading { title, details: vec![trend.reason.clone()] };
    let (series, mut canvas) = (&trend.series, heading.canvas([]));
    let column =
        |figure: fn(&Row) -> Option<u64>| series.rows.iter().map(figure).collect::<Vec<_>>();
    let floors = column(|row| row.floor_bytes);
    let mut curves = vec![
        (series.system.unwrap_or_default().to_owned(), SYSTEM, column(|row| row.system_bytes)),
        ("Reserved".to_owned(), RESERVED, column(|row| row.reserved_bytes)),
        ("Troughs".to_owned(), FLOORS, if trend.growth_in_floors { floors } else { Vec::new() }),
        (
            match series.subject {
                Subject::Pool if series.description.is_mappings() => "Mapped",
                Subject::Pool => "Peak allocated",
                Subject::Process { .. } => "RSS without the recorder",
                Subject::Bare | Subject::Member => "Peak",
            }
            .to_owned(),
            PEAKS,
            column(|r| Some(r.peak_bytes)),
        ),
        (
            format!("Rolling mean of {}", series.span(trend.metrics.window)),
            MEAN,
            rolling_means(&series.peaks(), trend.metrics.window),
        ),
    ];
    curves.retain(|curve| curve.2.iter().any(Option::is_some));

    let values = || curves.iter().flat_map(|curve| curve.2.iter().flatten().copied());
    let (least, most) = (values().min().unwrap_or(0), values().max().unwrap_or(0));
    let limit = trend.limit.map(|limit| limit.limit_bytes);
    let near_limit = limit.filter(|&limit| limit / FARTHEST_LIMIT <= most);
    let low = near_limit.map_or(least, |limit| limit.min(least)) as f64;
    let high = near_limit.map_or(most, |limit| limit.max(most)) as f64;
    let margin = (0.08 * (high - low)).max(high / 200.0).max(1.0);
    let y = Axis::sizes((low - margin).max(0.0), high + margin);

    // Steps keep their own numbers, if those rise.
    let numbers: Option<Vec<f64>> =
        series.rows.iter().map(|row| row.label.parse::<u64>().ok().map(|n| n as f64)).collect();
    let times: Option<Vec<f64>> = series.rows.iter().map(|row| Some(row.time_us? as f64)).collect();
    let rising = |xs: &Vec<f64>| xs.is_sorted_by(|a, b| a < b);
    let times = times.filter(|xs| !matches!(series.point, "step" | "repeat") && rising(xs));
    let (x_title, axis): (_, fn(f64, f64) -> Axis) = if times.is_some() {
        ("time since the start", Axis::times)
    } else {
        (series.point, Axis::counts)
    };
    let is_timed = times.is_some();
    let counted = || (0..series.rows.len()).map(|index| index as f64).collect();
    let xs = times.or(numbers.filter(rising)).unwrap_or_else(counted);
    let (first, last) = (xs.first().copied().unwrap_or(0.0), xs.last().copied().unwrap_or(0.0));

    let mut entries: Vec<_> =
        curves.iter().rev().map(|c| (Swatch::Line(c.1), c.0.clone())).collect();
    let is_far = near_limit != limit;
    let far = if is_far { ", far above this scale" } else { "" };
    entries.extend(limit.map(|b| (Swatch::Line(LIMIT), format!("Limit: {}{far}", units::size(b)))));
    let judged_from = trend.shape.as_ref().and_then(|shape| xs.get(shape.skipped_points));
    entries.extend(judged_from.map(|_| (Swatch::Patch(Color::GRID), "Warm-up, not judged".into())));
    let outlined = series.rows.partition_point(Row::is_outlined);
    let outline_ends = (outlined > 0).then(|| xs.get(outlined).copied().unwrap_or(last));
    entries
        .extend(outline_ends.map(|_| (Swatch::Patch(OUTLINE), "Only an outline was kept".into())));
    let top = legend(&mut canvas, &entries);
    let sites = site_plot::sites(trend);
    let area =
        area(top + if is_far { 24.0 } else { 0.0 }, if sites.is_empty() { BOTTOM } else { MIDDLE });
    let panel = Panel::new(area, axis(first, last.max(first + 1.0)), y);
    if let Some(x) = outline_ends {
        canvas.rect(Rect { right: panel.x_pixel(x), ..area }, OUTLINE);
    }
    if let Some(&x) = judged_from {
        canvas.rect(Rect { right: panel.x_pixel(x), ..area }, WARM_UP);
    }
    panel.draw_grid(&mut canvas);
    for (_, stroke, values) in &curves {
        let known = xs.iter().zip(values).filter_map(|(&x, &y)| Some(panel.at(x, y? as f64)));
        let points = thinned(known);
        if points.len() <= 60 && *stroke != MEAN {
            points.iter().for_each(|&point| canvas.circle(point, 4.0, stroke.color));
        }
        canvas.line(points, *stroke);
    }
    if limit.is_some() {
        let y = near_limit.map_or(top + 4.0, |limit| panel.y_pixel(limit as f64));
        canvas.line([(area.left, y), (area.right, y)], LIMIT);
    }
    panel.draw_y_axis(&mut canvas, "Memory");
    let x_of = |at: &Instant| match at.time_us.filter(|_| is_timed) {
        Some(time_us) => time_us as f64,
        None => xs.get(at.row).copied().unwrap_or(last),
    };
    let lowest = match sites.is_empty() {
        true => panel,
        false => site_plot::draw(&mut canvas, &sites, (MIDDLE + 36.0, panel.x), x_of),
    };
    lowest.draw_x_axis(&mut canvas, &capitalized(x_title));
    canvas
}

/// Of the points in each pixel column, only the highest and the lowest, so that no spike is lost.
fn thinned(points: impl Iterator<Item = Point>) -> Vec<Point> {
    let points: Vec<Point> = points.collect();
    let mut kept = Vec::new();
    for column in points.chunk_by(|a, b| a.0.floor() == b.0.floor()) {
        let by_height = |a: &&Point, b: &&Point| a.1.total_cmp(&b.1);
        let ends = [column.iter().min_by(by_height), column.iter().max_by(by_height)];
        let mut ends: Vec<Point> = ends.into_iter().flatten().copied().collect();
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        ends.dedup();
        kept.extend(ends);
    }
    kept
}
