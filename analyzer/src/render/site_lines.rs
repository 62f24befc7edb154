//! The lines that describe one call site in a table.

use std::fmt::Write;

use super::text::shorten;
use crate::analysis::sites::{Calls, Frame, LifetimeBin, Site};
use crate::units::{count, percent};

const MOST_FUNCTION_CHARS: usize = 80;

/// How much of each site's stack to show.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The site, what it called, and this many of its callers.
    Callers(usize),
    /// Every frame, with whole names and paths.
    Full,
}

pub(super) fn title(site: &Site) -> String {
    match (site.own(), site.name.split_once(", with ")) {
        (Some(own), Some((_, other))) if site.site_frame.is_some() => {
            format!("{}, with {}", brief(own), shorten(other, MOST_FUNCTION_CHARS))
        }
        (Some(own), _) => brief(own),
        (None, _) => site.name.clone(),
    }
}

/// The site on one line, with the larger site that it is a part of. Each is cut to `most_chars`.
pub(super) fn label(site: &Site, most_chars: usize) -> String {
    let name = shorten(&site.name, most_chars);
    match site.whole() {
        Some((relation, whole)) => {
            format!("{name}, {relation} {}", shorten(&whole.to_string(), most_chars))
        }
        None => name.into_owned(),
    }
}

/// An estimate's error as a share of it, unless that is too small to show.
pub(super) fn error(error: Option<u64>, estimate: u64) -> String {
    let share = error.map(|error| error as f64 / estimate.max(1) as f64);
    let shown = share.filter(|&share| share >= 0.005);
    shown.map_or(String::new(), |share| format!(" ±{:.0}%", share * 100.0))
}

/// What became of a site's blocks, such as `lifetimes: 90.0% freed at once, 10.0% up to 1 s`.
pub(super) fn lifetimes(calls: &Calls) -> Option<String> {
    let span = |bin: &LifetimeBin| match (bin.up_to_us, bin.up_to_events) {
        (Some(us), _) if us < 1_000_000 => format!("up to {} ms", us / 1000),
        (Some(us), _) => format!("up to {} s", count(us / 1_000_000)),
        (None, Some(events)) => format!("up to {} events", count(events)),
        (None, None) => "longer".to_owned(),
    };
    let bins = calls.lifetimes.iter().map(|bin| (bin.blocks, span(bin)));
    let all =
        [(calls.temporary.unwrap_or(0).saturating_sub(calls.replaced), "freed at once".to_owned())]
            .into_iter()
            .chain(bins);
    let all = all.chain([(calls.never_freed, "not freed".to_owned())]);
    let shares = all.map(|(blocks, what)| (blocks as f64 / calls.allocations.max(1) as f64, what));
    let shown = shares.filter(|(share, _)| *share >= 0.0005);
    let parts: Vec<String> =
        shown.map(|(share, what)| format!("{} {what}", percent(share))).collect();
    (!parts.is_empty()).then(|| format!("lifetimes: {}", parts.join(", ")))
}

pub(super) fn stack_lines(site: &Site, depth: Depth) -> Vec<String> {
    let whole = site.whole().map(|(relation, frame)| format!("{relation} {}", brief(frame)));
    let mut lines = Vec::new();
    match depth {
        Depth::Callers(0) => return whole.into_iter().collect(),
        Depth::Callers(most) => {
            let callee = site
                .callee()
                .filter(|_| site.site_frame.is_none_or(|at| Some(at) > site.own_frame));
            lines.extend(callee.map(|frame| format!("calls {}", brief(frame))));
            lines.extend(whole);
            let mut callers: Vec<&Frame> = site.callers().collect();
            callers.dedup();
            callers.retain(|&caller| Some(caller) != site.own());
            lines.extend(callers.iter().take(most).map(|frame| format!("from {}", brief(frame))));
        }
        Depth::Full => {
            lines.extend(site.frames.iter().enumerate().map(|(index, frame)| {
                let mark = if Some(index) == site.own_frame { '>' } else { ' ' };
                let place = frame.place(usize::MAX).map(|place| format!(" ({place})"));
                format!("{mark} {}{}", frame.function_label(), place.unwrap_or_default())
            }));
            lines.extend(site.truncated.then(|| "  (outer frames were not recorded)".to_owned()));
        }
    }
    if let Some(last) = lines.last_mut().filter(|_| site.stacks > 1) {
        let _ = write!(last, "  [largest of {} stacks]", count(site.stacks as u64));
    }
    lines
}

/// The function, and the file with its directory.
pub(super) fn brief(frame: &Frame) -> String {
    let place = frame.place(2).map(|place| format!(" ({place})")).unwrap_or_default();
    format!("{}{place}", shorten(&frame.short_function(), MOST_FUNCTION_CHARS))
}
