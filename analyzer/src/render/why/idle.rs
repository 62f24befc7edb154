//! What to do about an idle heap, and which kind of idle memory it has.

use crate::diagnose::idle::IdleHeap;
use crate::render::replay::heap::{conclusion, offer};
use crate::render::text::{line, paragraph, shell_command};
use crate::replay::Trust;

const INDENT: &str = "          ";

fn command(name: &str, path: &str) -> String {
    shell_command(&["poolscope", name, path].map(str::to_owned))
}

/// The fix or the next step in a few sentences, and a line to paste.
pub fn advice(path: &str, idle: &IdleHeap) -> (String, Option<String>) {
    let replay = Some(command("replay", path));
    let Some(comparison) = &idle.replay else {
        let reason = idle.not_replayed.clone().unwrap_or_default();
        return match idle.can_replay {
            true => (reason + " This tries them on the recorded requests:", replay),
            false => (reason, None),
        };
    };
    match conclusion(comparison) {
        _ if comparison.fidelity.trust == Trust::Low => {
            let text = "No setting is offered, because a replay of the heap cannot be trusted. This says why:";
            (text.to_owned(), replay)
        }
        (text, None) => (text + " This shows all that was tried:", replay),
        answer => answer,
    }
}

/// `was_killed` says that the trace ends where the process was killed.
pub(super) fn text(path: &str, idle: &IdleHeap, was_killed: bool) -> String {
    let pasted = |text: &str| format!("{INDENT}{}", line(text));
    let (text, to_paste) = advice(path, idle);
    let to_paste = to_paste.as_deref().map(pasted).unwrap_or_default();
    let kinds =
        idle.explanation.as_ref().map(|text| paragraph("Idle      ", text)).unwrap_or_default();
    let Some(comparison) = idle.replay.as_ref().filter(|_| idle.fixes().next().is_some()) else {
        return kinds + &paragraph("Settings  ", &text) + &to_paste;
    };
    let mut out = paragraph("Fix       ", &text) + &to_paste;
    for other in idle.fixes().skip(1) {
        out += &paragraph("Or        ", &offer(comparison, other));
        out.extend(other.line.as_deref().map(pasted));
    }
    let text = format!(
        "The recorded requests were replayed on real allocators, with {} trust. Contention between \
         threads was not measured{}. This compares all that was tried:",
        if comparison.fidelity.trust == Trust::High { "high" } else { "fair" },
        if was_killed {
            ", and the trace cannot show what the job would have needed later"
        } else {
            ""
        },
    );
    out + &paragraph("Tested    ", &text) + &pasted(&command("replay", path)) + &kinds
}
