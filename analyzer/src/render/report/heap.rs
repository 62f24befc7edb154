//! An idle heap on the page: its kind, the fix, and the comparison of settings behind that.

use serde_json::json;

use super::section::{Cells, Section};
use crate::analysis::chart::Line;
use crate::diagnose::report::View;
use crate::render::replay::heap::{fidelity, label, method, offer, worth_drawing};
use crate::render::replay::trust_in_words;
use crate::render::why::idle::advice;
use crate::replay::heap::{HeapComparison, HeapTrial};

/// With the recorded settings, this fills the chart's styles that are easy to tell apart.
const MOST_CURVES: usize = 4;

pub fn section(view: &View) -> Option<Section> {
    let idle = view.idle_heap.as_ref()?;
    let mut section = Section::new("heap", "Idle heap", "Idle heap, and other allocator settings");
    idle.explanation.iter().for_each(|text| section.text(text));
    let (text, to_paste) = advice(&view.summary.path, idle);
    section.text(text);
    to_paste.into_iter().for_each(|line| section.paste(line));
    if let Some(comparison) = &idle.replay {
        for other in idle.fixes().skip(1) {
            section.text(offer(comparison, other));
            other.line.iter().for_each(|line| section.paste(line));
        }
        compare(&mut section, comparison);
    }
    let pages = idle.pages.iter();
    let pinners = pages
        .flat_map(|own| own.pinners.iter().filter(|pin| pin.idle_bytes >= own.idle.bytes / 100));
    let columns = [
        ("Idle", Cells::Bytes),
        ("Pinned by", Cells::Bytes),
        ("Blocks", Cells::Count),
        ("Call site", Cells::Long),
    ];
    let rows = pinners.map(|own| {
        let matched = if own.inferred_bytes > 0 { ", matched by the blocks' size" } else { "" };
        json!([own.idle_bytes, own.live_bytes, own.blocks, format!("{}{matched}", own.name)])
    });
    section.table("heap-pins", "Live blocks that pin idle pages", &columns, rows);
    Some(section)
}

fn compare(section: &mut Section, comparison: &HeapComparison) {
    let curve = |trial: &HeapTrial| Line {
        name: label(trial),
        is_limit: false,
        points: trial.curve.iter().map(|point| (point.time_us, point.highest_bytes)).collect(),
    };
    let drawn = [&comparison.baseline].into_iter().chain(worth_drawing(comparison, MOST_CURVES));
    section.lines("Predicted RSS of the whole process", drawn.map(curve).collect());

    let columns = [
        ("Settings", Cells::Long),
        ("Peak RSS", Cells::Bytes),
        ("Final RSS", Cells::Bytes),
        ("Allocator time (ms)", Cells::Count),
    ];
    let row = |own: &HeapTrial| {
        json!([
            label(own),
            own.peak_rss_bytes,
            own.final_rss_bytes,
            own.allocator_us.div_ceil(1000)
        ])
    };
    section.table(
        "heap-settings",
        "Settings, the lowest peak first",
        &columns,
        comparison.results.iter().map(row),
    );
    section.note(method(comparison));
    let trust = trust_in_words(comparison.fidelity.trust);
    section.note(format!("{} Trust is {trust}.", fidelity(&comparison.fidelity)));
    comparison.fidelity.caveats.iter().for_each(|caveat| section.note(caveat));
    for own in &comparison.skipped {
        section.note(format!("{} was skipped: {}.", own.conf, own.reason));
    }
    for own in &comparison.missing {
        section.note(format!("{} is missing, and was not tried: {}.", own.library, own.help));
    }
}
