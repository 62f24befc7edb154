//! The paired chart: requests grow upward and the pool's totals downward, from one zero line.

use super::labels::Labels;
use super::landmarks::{self, Flags, Strip};
use super::{
    BELOW_LEGEND, BOTTOM, CAPACITY, FAILURE, HEIGHT, Heading, LEFT, LEGEND_Y, NOTE, NOTE_HEIGHT,
    RIGHT, area, curves, draw_line, highest, requests, x_axis, x_title,
};
use crate::analysis::chart::{Chart, ChartPeak, Line, Requests, XAxis};
use crate::render::canvas::{Anchor, Axis, Canvas, Color, Panel, Stroke, Swatch, TextStyle};
use crate::units;

/// The lower panel's share of the two.
const POOL_SHARE: f64 = 0.44;
/// Room that the curves leave free for the peak's label.
const PEAK_ROOM: f64 = 46.0;
/// With more failures than this, each is a cross alone.
const MOST_FAILURE_LINES: usize = 20;
const MOST_FAILURE_LABELS: usize = 3;
const SAMPLE_COLORS: [Color; 4] = [Color::ORANGE, Color::PURPLE, Color::BROWN, Color::OLIVE];

pub fn paired_chart(chart: &Chart, heading: &Heading) -> Canvas {
    let x = x_axis(&chart.timeline);
    let ruler = Panel::new(area(0.0, 0.0), x.clone(), Axis::plain(0.0, 1.0));
    let strip = Strip::new(&chart.landmarks, &ruler);
    let flags = Flags::new(&chart.landmarks, &ruler, failure_labels(chart));
    let limits = Limits::of(chart);
    let mut canvas = heading.canvas(counts(chart).into_iter().chain(flags.omission()));

    let entries = [legend(chart, &limits), strip.legend(&ruler)].concat();
    let (legend_end, mut legend_y) = canvas.legend((LEFT, LEGEND_Y), &entries);
    if let Requests::Density(density) = &chart.requests {
        legend_y += if legend_end > RIGHT - requests::KEY_ROOM { 30.0 } else { 0.0 };
        requests::draw_key(&mut canvas, legend_y, density);
    }
    let notes = notes(chart);
    let top = legend_y + BELOW_LEGEND + strip.height();
    let bottom = BOTTOM - notes.len() as f64 * NOTE_HEIGHT;
    let zero = (bottom - (bottom - top) * POOL_SHARE).round();
    let request_axis = request_axis(chart, zero - top, flags.height());
    let upper = Panel::new(area(top, zero), x.clone(), request_axis);
    let pool_axis = with_headroom(limits.most_bytes, bottom - zero, PEAK_ROOM);
    let lower = Panel { inverted: true, ..Panel::new(area(zero, bottom), x, pool_axis) };

    landmarks::draw_outline(&mut canvas, &upper, bottom, &chart.landmarks);
    upper.draw_grid(&mut canvas);
    strip.draw(&mut canvas, &upper);
    draw_totals(&mut canvas, &lower, chart, &limits);
    draw_requests(&mut canvas, &upper, chart);
    draw_failures(&mut canvas, &upper, bottom, chart);
    flags.draw(&mut canvas, &upper, bottom);

    let sizes = if chart.has_request_sizes { "Request size" } else { "Block size" };
    upper.draw_y_axis(
        &mut canvas,
        &format!("{sizes}{}", if chart.log_sizes { " (log scale)" } else { "" }),
    );
    lower.draw_y_axis(&mut canvas, "Pool status (inverted)");
    lower.draw_x_axis(&mut canvas, x_title(&chart.timeline));
    if let Some(peak) = &chart.peak {
        draw_peak(&mut canvas, &lower, chart, peak);
    }
    for (note, line) in notes.iter().rev().zip(0..) {
        let y = f64::from(HEIGHT) - 20.0 - f64::from(line) * NOTE_HEIGHT;
        canvas.text((LEFT, y), &NOTE.fit(note, RIGHT - LEFT), NOTE);
    }
    canvas
}

/// The extent of the lower panel, and the limits that are near enough to be drawn in it.
struct Limits<'a> {
    most_bytes: u64,
    capacity_bytes: Option<u64>,
    samples: Vec<(&'a Line, Stroke)>,
}

impl Limits<'_> {
    fn of(chart: &Chart) -> Limits<'_> {
        let levels = chart
            .slices
            .iter()
            .flat_map(|slice| slice.reserved.into_iter().chain([slice.allocated]));
        let opening = chart.opening.map(|t| t.allocated_bytes.max(t.reserved_bytes.unwrap_or(0)));
        let sampled = chart.samples.iter().filter(|line| !line.is_limit).map(highest);
        let used =
            levels.map(|level| level.most_bytes).chain(opening).chain(sampled).max().unwrap_or(0);
        let is_near = |bytes: u64| bytes <= used.saturating_add(used / 2);

        let shown = chart.samples.iter().filter(|line| !line.is_limit || is_near(highest(line)));
        let styled = shown.zip(SAMPLE_COLORS.into_iter().cycle()).map(|(line, color)| {
            (
                line,
                if line.is_limit { Stroke::dotted(color, 2.5) } else { Stroke::solid(color, 2.5) },
            )
        });
        let (samples, capacity_bytes): (Vec<_>, _) =
            (styled.collect(), chart.capacity_bytes.filter(|&b| is_near(b)));
        let limits = samples.iter().map(|(line, _)| highest(line)).chain(capacity_bytes);
        Limits { most_bytes: limits.fold(used, u64::max), capacity_bytes, samples }
    }
}

fn counts(chart: &Chart) -> Vec<String> {
    let mut counts = vec![
        units::counted(chart.events, "event"),
        units::counted(chart.allocations, "allocation"),
    ];
    counts.extend((chart.ooms > 0).then(|| format!("{} failed", units::count(chart.ooms))));
    let reserved = chart.slices.iter().filter_map(|slice| Some(slice.reserved?.most_bytes));
    let reserved = reserved.chain(chart.opening.and_then(|totals| totals.reserved_bytes)).max();
    counts.extend(
        reserved
            .filter(|&bytes| bytes > 0)
            .map(|bytes| format!("peak reserved {}", units::size(bytes))),
    );
    counts
}

fn legend(chart: &Chart, limits: &Limits) -> Vec<(Swatch, String)> {
    let is_dense = matches!(chart.requests, Requests::Density(_));
    let has_reserved = chart.slices.iter().any(|slice| slice.reserved.is_some())
        || chart.opening.is_some_and(|totals| totals.reserved_bytes.is_some());
    let request = if is_dense { Swatch::Patch(Color::GREEN) } else { Swatch::Dot(Color::GREEN) };
    let capacity = limits.capacity_bytes.map(|bytes| format!("Capacity, {}", units::size(bytes)));
    let entries = [
        Some((request, if chart.has_request_sizes { "Request size" } else { "Block size" })),
        Some((Swatch::Line(curves::ALLOCATED), "Allocated")),
        has_reserved.then_some((Swatch::Line(curves::RESERVED), "Reserved")),
        capacity.as_deref().map(|name| (Swatch::Line(CAPACITY), name)),
        chart.failures.first().map(|_| (Swatch::Cross(FAILURE), "Failed allocation")),
    ];
    let samples =
        limits.samples.iter().map(|(line, stroke)| (Swatch::Line(*stroke), line.name.as_str()));
    let named = entries
        .into_iter()
        .flatten()
        .chain(samples)
        .map(|(swatch, name)| (swatch, name.to_owned()));
    named.chain(landmarks::legend(&chart.landmarks)).collect()
}

fn notes(chart: &Chart) -> Vec<&'static str> {
    let summarized = match chart.landmarks.detail_begins {
        Some(_) => Some(
            "On the tinted ground a disk budget kept only an outline: each stretch has its exact \
             lowest and highest totals, and its requests are spread evenly over it.",
        ),
        None => {
            chart.binned.then_some("Request sizes are counted in eight classes to each doubling.")
        }
    };
    chart.caveat.into_iter().chain(summarized).collect()
}

fn with_headroom(most_bytes: u64, height: f64, headroom: f64) -> Axis {
    if most_bytes == 0 {
        return Axis::plain(0.0, 1.0);
    }
    let mut axis = Axis::sizes(0.0, most_bytes as f64 * height / (height - headroom));
    // A tick at the very end would run into what lies beyond the panel.
    let room = most_bytes as f64 * (height - 12.0) / (height - headroom);
    axis.ticks.retain(|tick| tick.value <= room);
    axis
}

fn request_axis(chart: &Chart, height: f64, headroom: f64) -> Axis {
    let failed = chart.failures.iter().filter_map(|failure| failure.request_bytes);
    let (least, most) = chart
        .request_range_bytes
        .or(failed.clone().map(|b| (b, b)).next_back())
        .unwrap_or_default();
    // An absurd request that failed would flatten all the others.
    let most = failed.filter(|&bytes| bytes / 4 <= most).fold(most, u64::max);
    if !chart.log_sizes || most == 0 {
        return with_headroom(most, height, headroom);
    }
    let factor = (most as f64 / least.max(1) as f64).powf(headroom / height).max(1.0);
    Axis::log_sizes(least, (most as f64 * factor) as u64)
}

fn draw_totals(canvas: &mut Canvas, lower: &Panel, chart: &Chart, limits: &Limits) {
    curves::draw(canvas, lower, chart);
    if let Some(y) = limits.capacity_bytes.map(|bytes| lower.y_pixel(bytes as f64)) {
        canvas.line([(LEFT, y), (RIGHT, y)], CAPACITY);
    }
    limits.samples.iter().for_each(|(line, stroke)| draw_line(canvas, lower, line, *stroke));
}

fn draw_requests(canvas: &mut Canvas, upper: &Panel, chart: &Chart) {
    match &chart.requests {
        Requests::Density(density) => {
            requests::draw_density(canvas, upper, &chart.timeline, density);
        }
        Requests::Dots(dots) if !dots.is_empty() => requests::draw_dots(canvas, upper, dots),
        _ if !chart.failures.is_empty() => {}
        _ => {
            let text = if chart.events == 0 { "No events were recorded" } else { "No allocations" };
            let middle = (LEFT.midpoint(RIGHT), upper.area.top.midpoint(upper.area.bottom));
            canvas.text(
                middle,
                text,
                TextStyle::new(28.0).color(Color::MUTED).anchor(Anchor::Middle),
            );
        }
    }
}

fn draw_failures(canvas: &mut Canvas, upper: &Panel, bottom: f64, chart: &Chart) {
    let top = upper.area.top;
    for failure in &chart.failures {
        let x = upper.x_pixel(failure.x as f64);
        if chart.failures.len() <= MOST_FAILURE_LINES {
            canvas.line([(x, top), (x, bottom)], Stroke::solid(FAILURE.alpha(0.6), 1.5));
        }
        let y = failure.request_bytes.map_or(top, |bytes| upper.y_pixel(bytes as f64));
        canvas.cross((x, y.max(top + 10.0)), 8.0, FAILURE);
    }
}

/// The last failure is most often the one that mattered, so it comes first.
fn failure_labels(chart: &Chart) -> impl Iterator<Item = (u64, String, TextStyle)> {
    chart.failures.iter().rev().take(MOST_FAILURE_LABELS).map(|failure| {
        let size = failure.request_bytes.map(|bytes| format!(": {}", units::size(bytes)));
        let text = format!("Failed{}", size.unwrap_or_default());
        (failure.x, text, TextStyle::SMALL.bold().color(FAILURE))
    })
}

fn draw_peak(canvas: &mut Canvas, lower: &Panel, chart: &Chart, peak: &ChartPeak) {
    let mut text = format!("Peak {} ", units::size(peak.bytes));
    text += &match (peak.seq, chart.timeline.axis) {
        (None, _) => "before any event".to_owned(),
        (Some(seq), XAxis::Seq) => format!("at event {}", units::count(seq)),
        (Some(_), XAxis::Time) => format!("at {}", units::duration(peak.x)),
    };
    text.extend(peak.step.map(|step| format!(", step {step}")));
    text.extend(peak.phase.iter().map(|phase| format!(", in {phase}")));
    let (x, y) = lower.at(peak.x as f64, peak.bytes as f64);
    let label_y = lower.area.bottom - 21.0;
    let ink = Color::hex(0x124a73);
    canvas.line([(x, y), (x, label_y + 10.0)], Stroke::solid(ink, 1.5));
    canvas.circle((x, y), 8.0, Color::WHITE);
    canvas.circle((x, y), 6.0, ink);
    Labels::draw_one(canvas, (x, label_y), &text, TextStyle::SMALL.bold().color(ink));
}
