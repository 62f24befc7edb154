//! A [`HeapComparison`] as text, and as a chart.

use crate::render::canvas::{Axis, Canvas, Color, Panel, Stroke, Swatch};
use crate::render::chart::{BOTTOM, CAPACITY, Heading, area, legend};
use crate::render::text::{Table, line, paragraph};
use crate::replay::Trust;
use crate::replay::heap::{HeapComparison, HeapFidelity, HeapTrial};
use crate::units::{count, counted, duration, percent, size, size_change};

const COLORS: [Color; 7] = [
    Color::GREEN,
    Color::ORANGE,
    Color::PURPLE,
    Color::CYAN,
    Color::BROWN,
    Color::PINK,
    Color::BLUE,
];
const BASELINE: Stroke = Stroke::solid(Color::RED, 3.5);
/// A setting's cost in time is named if it is at least this, and half the recorded setting's time.
const NOTABLE_US: u64 = 20_000;

/// How a sentence about a setting begins.
fn given(trial: &HeapTrial) -> String {
    match trial.trim_every_us {
        Some(every_us) if trial.conf.split_whitespace().count() == 1 => {
            format!("If the program called malloc_trim(0) every {}", duration(every_us))
        }
        _ => format!("With {}", trial.conf),
    }
}

/// What one setting would do to the peak.
pub fn offer(comparison: &HeapComparison, trial: &HeapTrial) -> String {
    let (peak, saved) = (size(trial.peak_rss_bytes), size(trial.saved_bytes));
    format!(
        "{}, RSS would peak at {peak}, which saves {saved}.{}",
        given(trial),
        cost(comparison, trial)
    )
}

/// A sentence on the time that a setting costs, if that is much.
fn cost(comparison: &HeapComparison, trial: &HeapTrial) -> String {
    let (before_us, after_us) = (comparison.baseline.allocator_us, trial.allocator_us);
    match after_us.saturating_sub(before_us) >= NOTABLE_US.max(before_us / 2) {
        true => format!(
            " The allocator's time would rise from {} to {}.",
            duration(before_us),
            duration(after_us)
        ),
        false => String::new(),
    }
}

/// The best setting, or that none helps, with a line to paste if there is one.
pub fn conclusion(comparison: &HeapComparison) -> (String, Option<String>) {
    let HeapComparison { baseline, results, fidelity, .. } = comparison;
    let warning = match fidelity.trust {
        Trust::Low => "This replay is only a rough guide, for the reasons under Trust. ",
        _ => "",
    };
    if let Some(best) = comparison.fixes.first() {
        return (format!("{warning}{}", offer(comparison, best)), best.line.clone());
    }
    let others: Vec<&HeapTrial> = results.iter().filter(|own| !own.is_recorded).collect();
    let peak = size(baseline.peak_rss_bytes);
    let is_far_lower =
        |own: &&&HeapTrial| own.line.is_some() && own.saved_bytes > baseline.peak_rss_bytes / 4;
    let mut text = match (&others[..], comparison.trimming(), others.iter().find(is_far_lower)) {
        ([], ..) => format!("Under the recorded settings, the replay peaks at {peak}."),
        ([_], Some(trial), _) => offer(comparison, trial),
        (_, Some(trial), _) => format!(
            "No setting would lower the peak, {peak}, by much. {}",
            offer(comparison, trial)
        ),
        (_, None, Some(trial)) if comparison.is_search && fidelity.trust > Trust::Low => format!(
            "No setting of the recorded allocator would lower the peak, {peak}, by much. {} That works \
             only if the program is not linked to its allocator.",
            offer(comparison, trial)
        ),
        (_, None, Some(trial)) => {
            format!("{} The replay is too inexact to be sure of that.", offer(comparison, trial))
        }
        ([only], ..) => format!(
            "{}, RSS would peak at {} instead of {peak}.",
            given(only),
            size(only.peak_rss_bytes)
        ),
        _ => format!(
            "None of the {} settings that were tried would lower the peak, {peak}, by much.",
            count(others.len() as u64)
        ),
    };
    let at_end = comparison.lowest_at_end.as_ref().filter(|_| comparison.trimming().is_none());
    if let Some(trial) = at_end {
        let [after, before] = [trial, baseline].map(|own| size(own.final_rss_bytes));
        text += &format!(
            " {}, RSS would end at {after} instead of {before}.{}",
            given(trial),
            cost(comparison, trial)
        );
    }
    (format!("{warning}{text}"), at_end.and_then(|own| own.line.clone()))
}

/// What was replayed, and what a replay cannot show.
pub fn method(comparison: &HeapComparison) -> String {
    let arenas = comparison.other_processors.map(|count| {
        format!(
            " Arenas were limited as on the recording's {}.",
            counted(count.into(), "processor")
        )
    });
    format!(
        "{} of {} were replayed on real allocators. Pauses were skipped, and the allocators' timers \
         read the recording's clock. Threads took turns, so contention between them is not measured.{}",
        counted(comparison.events, "event"),
        counted(comparison.threads, "thread"),
        arenas.unwrap_or_default(),
    )
}

/// A setting's name in a table.
pub fn label(trial: &HeapTrial) -> String {
    let role = match trial.trim_every_us {
        _ if trial.is_recorded => " (recorded)",
        Some(_) => " (a change to the code)",
        None => "",
    };
    format!("{}{role}", trial.conf)
}

pub fn fidelity(fidelity: &HeapFidelity) -> String {
    match (fidelity.recorded_peak_rss_bytes, fidelity.peak_error, fidelity.mean_error) {
        (Some(bytes), Some(peak), Some(mean)) => format!(
            "The recorded settings peak at {} in the replay, and at {} in the run without the \
             recorder ({:+.1}%). Over time they differ by {} of that.",
            size(fidelity.replayed_peak_rss_bytes),
            size(bytes),
            peak * 100.0,
            percent(mean)
        ),
        _ => "Not measured.".to_owned(),
    }
}

pub fn text(comparison: &HeapComparison) -> String {
    let HeapComparison { baseline, results, capacity_bytes, .. } = comparison;
    let (answer, to_paste) = conclusion(comparison);
    let mut out = paragraph("", &answer);
    out.extend(to_paste.map(|text| format!("\n    {}", line(&text))));

    let mut table =
        Table::new(["Fits", ">Peak RSS", ">Change", ">Final RSS", ">Allocator time", "Settings"]);
    let unlisted = Some(baseline).filter(|_| !results.iter().any(|trial| trial.is_recorded));
    for trial in results.iter().chain(unlisted) {
        let change = i128::from(trial.peak_rss_bytes) - i128::from(baseline.peak_rss_bytes);
        table.row([
            capacity_bytes.map_or("", |_| if trial.fits { "yes" } else { "no" }).to_owned(),
            size(trial.peak_rss_bytes),
            if trial.is_recorded { String::new() } else { size_change(change) },
            size(trial.final_rss_bytes),
            duration(trial.allocator_us),
            label(trial),
        ]);
    }
    out += &format!("\n{}\n", table.without_empty_columns());

    out += &paragraph("Method    ", &method(comparison));
    out += &paragraph("Fidelity  ", &fidelity(&comparison.fidelity));
    out += &super::trust_lines(comparison.fidelity.trust, &comparison.fidelity.caveats);
    for own in &comparison.skipped {
        out += &paragraph("Skipped   ", &format!("{}: {}.", own.conf, own.reason));
    }
    for own in &comparison.missing {
        out += &paragraph("Not tried ", &format!("{} is missing: {}.", own.library, own.help));
    }
    out
}

/// At most `most` of the other settings. Of a search, the best comes first, and then each allocator
/// with no settings, since that is the usual advice.
pub fn worth_drawing(comparison: &HeapComparison, most: usize) -> Vec<&HeapTrial> {
    let others = comparison.results.iter().filter(|own| !own.is_recorded);
    let (first_fix, other_fixes) = comparison.fixes.split_at(comparison.fixes.len().min(1));
    let plain = others.clone().filter(|own| !own.conf.contains('='));
    let first = first_fix.first().or(comparison.lowest_at_end.as_ref());
    let best = first.into_iter().chain(plain).chain(other_fixes);
    let mut shown: Vec<&HeapTrial> = Vec::new();
    for trial in best.filter(|_| comparison.is_search).chain(others) {
        if shown.len() < most && !shown.contains(&trial) {
            shown.push(trial);
        }
    }
    shown
}

/// `name` says which trace this is.
pub fn chart(comparison: &HeapComparison, name: &str) -> Canvas {
    let HeapComparison { baseline, recorded_curve, .. } = comparison;
    let others = comparison.results.iter().filter(|own| !own.is_recorded);
    let shown = worth_drawing(comparison, COLORS.len());
    let error = comparison.fidelity.peak_error;
    let heading = Heading {
        title: format!("{}  ·  {name}  ·  RSS under other settings", comparison.pool),
        details: vec![
            format!("{} replayed on real allocators", counted(comparison.events, "event")),
            error.map_or_else(String::new, |own| {
                format!("the recorded peak is met within {}", percent(own.abs()))
            }),
            match others.count().saturating_sub(shown.len()) {
                0 => String::new(),
                more => format!("{} not drawn", counted(more as u64, "setting")),
            },
        ],
    };
    let mut canvas = heading.canvas([]);

    let stroke = |number: usize| Stroke::solid(COLORS[number], 2.5);
    let named = |trial: &HeapTrial| format!("{} (peak {})", trial.conf, size(trial.peak_rss_bytes));
    let mut entries = Vec::from_iter(
        recorded_curve.first().map(|_| (Swatch::Dot(Color::INK), "Recorded RSS".to_owned())),
    );
    entries.push((Swatch::Line(BASELINE), format!("Its replay: {}", named(baseline))));
    entries.extend(
        shown.iter().enumerate().map(|(number, own)| (Swatch::Line(stroke(number)), named(own))),
    );
    let peaks = shown.iter().chain([&baseline]).map(|own| own.peak_rss_bytes);
    let most_bytes = peaks.chain(recorded_curve.iter().map(|point| point.1)).max().unwrap_or(0);
    // A capacity far above the curves would only flatten them.
    let capacity = comparison.capacity_bytes.filter(|&bytes| bytes / 2 <= most_bytes);
    entries.extend(
        capacity.map(|bytes| (Swatch::Line(CAPACITY), format!("Capacity, {}", size(bytes)))),
    );

    let top = legend(&mut canvas, &entries);
    let [from_us, to_us] = [baseline.curve.first(), baseline.curve.last()]
        .map(|own| own.map_or(0, |point| point.time_us));
    let margin = (to_us - from_us).max(100) as f64 * 0.01;
    let panel = Panel::new(
        area(top, BOTTOM),
        Axis::times(from_us as f64 - margin, to_us as f64 + margin),
        Axis::sizes_up_to(most_bytes.max(capacity.unwrap_or(0))),
    );
    panel.draw_grid(&mut canvas);
    let at = |time_us: u64, bytes: u64| panel.at(time_us as f64, bytes as f64);
    if let Some(bytes) = capacity {
        canvas.line([at(from_us, bytes), at(to_us, bytes)], CAPACITY);
    }
    // The best is drawn last, on top.
    let lines = shown.iter().enumerate().rev().map(|(number, own)| (*own, stroke(number)));
    for (trial, stroke) in [(baseline, BASELINE)].into_iter().chain(lines) {
        canvas.line(trial.curve.iter().map(|point| at(point.time_us, point.highest_bytes)), stroke);
    }
    recorded_curve
        .iter()
        .for_each(|&(time_us, bytes)| canvas.circle(at(time_us, bytes), 4.5, Color::INK));
    panel.draw_y_axis(&mut canvas, "RSS of the whole process");
    panel.draw_x_axis(&mut canvas, "Time since the start");
    canvas
}
