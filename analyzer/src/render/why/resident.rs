//! The resident memory of a process: the conclusion, the next step, and the parts that add up.

use super::{account, idle};
use crate::analysis::process::Part;
use crate::diagnose::trend::PYTHON_ARENAS;
use crate::diagnose::why::{Resident, Share};
use crate::render::text::{line, paragraph, shell_command, shorten};
use crate::units::{MIB, duration, percent, size};

const MOST_NAME_CHARS: usize = 70;

/// A part, as it reads after a size.
pub fn label(part: Part) -> &'static str {
    match part {
        Part::Live => "live blocks",
        Part::Idle => "idle in the allocator: freed, and not given back",
        Part::Mapped => "mapped by the program or its runtime",
        Part::Files => "code and mapped files",
        Part::Stacks => "threads' stacks",
        Part::Recorder => "poolscope's recorder",
        Part::Unexplained => "unexplained",
    }
}

/// A part, as it reads after "was".
fn predicate(part: Part) -> &'static str {
    match part {
        Part::Live => "in live blocks",
        Part::Idle => "freed memory that the allocator kept",
        Part::Mapped => "memory that the program or its runtime mapped for itself",
        Part::Files => "code and mapped files",
        Part::Stacks => "threads' stacks",
        Part::Recorder => "poolscope's own recorder",
        Part::Unexplained => "memory that the recording does not explain",
    }
}

fn share(resident: &Resident, bytes: u64) -> String {
    percent(bytes as f64 / resident.rss_bytes.max(1) as f64)
}

/// How large the process was, and what most of it was.
pub fn headline(resident: &Resident) -> String {
    let rss = size(resident.rss_bytes);
    let mut text = match resident.is_at_end {
        true => format!("It held {rss} at the end."),
        false => {
            let peak = resident.peak_rss_bytes.unwrap_or(0).max(resident.rss_bytes);
            format!("The process peaked at {} of resident memory (RSS).", size(peak))
        }
    };
    if let Some(&(part, bytes)) = resident.ranked_parts().first() {
        text += &format!(" Of that, {} was {}.", size(bytes), predicate(part));
    }
    text
}

/// What to do about the largest part, and a command to paste.
pub fn advice(path: &str, resident: &Resident) -> (String, String) {
    let command = |words: &[&str]| {
        let words = ["poolscope", words[0], path].into_iter().chain(words[1..].iter().copied());
        shell_command(&words.map(str::to_owned).collect::<Vec<_>>())
    };
    let top = match resident.is_at_end {
        true => command(&["top", "--pool", "process", "--at", "end"]),
        false => command(&["top", "--pool", "process"]),
    };
    let part = resident.ranked_parts().first().map_or(Part::Unexplained, |part| part.0);
    let site = resident.holders.iter().find(|own| !own.frames.is_empty());
    let text = match (part, site) {
        (Part::Idle, _) => {
            let text = "Holding less at once will help only so far: the allocator must give freed \
                        memory back. This shows when it piled up:";
            return (text.to_owned(), command(&["plot", "--pool", "process"]));
        }
        (Part::Live | Part::Mapped, Some(site)) => format!(
            "Start at {}, which holds {} ({}). This lists every holder, with its callers:",
            shorten(&site.name, MOST_NAME_CHARS),
            size(site.bytes),
            share(resident, site.bytes)
        ),
        (Part::Files, _) => "The kernel can drop the pages of a file when memory is short, unless \
                             they were written to or are shared memory. This lists the files:"
            .to_owned(),
        (Part::Stacks, _) => {
            "Use fewer threads, or keep large arrays off their stacks. This lists the rest:".into()
        }
        (Part::Live | Part::Mapped, None) => {
            "The recording has no call site for it. This lists what is known:".to_owned()
        }
        _ => "No one call site holds much of it. This lists what is known:".to_owned(),
    };
    (text, top)
}

/// How far the account can be trusted.
pub fn nearness(resident: &Resident) -> String {
    let (seen, estimated) = (size(resident.census_rss_bytes), size(resident.estimated_bytes));
    let mut text = match resident.peak_rss_bytes {
        _ if resident.estimated_bytes > 0 => format!(
            "The last census of its pages before that moment saw {seen}. The total comes from \
             the kernel, and the holders of {estimated} of it are estimated from the events."
        ),
        _ if resident.is_at_end => format!("The last census of its pages saw {seen}."),
        Some(peak) => format!(
            "A census of its pages saw {seen}, which is {} of the kernel's peak{}, {}.",
            percent(resident.census_rss_bytes.min(peak) as f64 / peak.max(1) as f64),
            if resident.peak_is_exact { "" } else { " so far" },
            size(peak)
        ),
        None => format!("A census of its pages saw {seen}."),
    };
    let is_higher = |peak: &u64| *peak > resident.rss_bytes.saturating_add(resident.rss_bytes / 20);
    if let Some(peak) = resident.peak_rss_bytes.filter(|peak| resident.is_at_end && is_higher(peak))
    {
        text += &format!(" Its peak was {}.", size(peak));
    }
    text
}

pub(super) fn next_step(path: &str, resident: &Resident) -> String {
    let (text, command) = advice(path, resident);
    let mut next = paragraph("Next      ", &text) + "          " + &line(&command);
    next.extend(resident.leads_with_arenas.then(|| paragraph("          ", PYTHON_ARENAS)));
    let is_mostly_idle = resident.ranked_parts().first().is_some_and(|part| part.0 == Part::Idle);
    match resident.idle.as_ref().map(|own| idle::text(path, own, resident.is_at_end)) {
        Some(text) if is_mostly_idle => text,
        Some(text) if resident.fixes.is_empty() => next + &text,
        Some(text) => text + &next,
        None => next,
    }
}

/// The parts, in one unit so that they can be seen to add up.
pub(super) fn breakdown(resident: &Resident, when: &str) -> String {
    let parts = resident.ranked_parts().into_iter();
    let rows: Vec<_> = parts.map(|(part, bytes)| (Some(bytes), label(part))).collect();
    account::breakdown(resident.rss_bytes, when, &rows)
}

/// The parts, their holders, and how near the census was.
pub(super) fn evidence(resident: &Resident) -> String {
    let mut out = breakdown(resident, "") + &shares("Largest holders", &resident.holders, "");
    if let Some(time_us) = resident.grew_in_us {
        out +=
            &shares(&format!("What grew in the last {}", duration(time_us)), &resident.grew, "+");
    }
    let notes = [
        (resident.shared_bytes.unwrap_or(0), "of it was shared with other processes"),
        (resident.huge_bytes, "of it was in huge pages, which count whole once touched"),
    ];
    let notes = notes.iter().filter(|note| note.0 >= MIB.max(resident.rss_bytes / 10));
    let notes: String = notes.map(|(bytes, what)| format!(" {} {what}.", size(*bytes))).collect();
    out + "\n" + &paragraph("Census    ", &(nearness(resident) + &notes))
}

fn shares(title: &str, shares: &[Share], sign: &str) -> String {
    let amount = |own: &Share| {
        let is_about = own.error_bytes.is_some_and(|error| error >= own.bytes / 200);
        format!("{}{sign}{}", if is_about { "~" } else { "" }, size(own.bytes))
    };
    let amounts = Vec::from_iter(shares.iter().map(amount));
    let Some(width) = amounts.iter().map(String::len).max() else { return String::new() };
    let mut out = format!("\n{title}\n");
    for (own, amount) in shares.iter().zip(amounts) {
        let kind = own.pool.as_deref().filter(|_| own.part == Part::Live);
        let kind = kind.unwrap_or(own.part.label());
        let name = shorten(&own.name, MOST_NAME_CHARS);
        let untouched = (sign.is_empty() && own.untouched_bytes > own.bytes)
            .then(|| format!(", and {} never touched", size(own.untouched_bytes)));
        out += &line(&format!(
            "  {amount:>width$}  {name}  [{kind}{}]",
            untouched.unwrap_or_default()
        ));
    }
    out
}
