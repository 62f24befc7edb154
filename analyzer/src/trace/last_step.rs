//! Ends a training job's last step where its work ended.
//!
//! An automatic step lasts until the next forward pass. The last one has none, so the recorder
//! leaves it open, and it would take in all that the program does afterwards.

use poolscope_schema::note::Ending;

use super::meta::Meta;

/// A job that failed keeps its last step open, since that says where it failed.
pub(super) fn end(meta: &mut Meta) {
    let has_finished =
        matches!(meta.ending, Some((_, Ending::Exited { code: 0 } | Ending::Stopped)));
    let Some(step) = meta.spans.iter().rposition(|span| span.step.is_some()) else { return };
    let last =
        meta.spans.iter().rfind(|span| span.parent == Some(step) && span.name == "optimizer");
    let end = last.and_then(|optimizer| optimizer.end);
    let Some(end) = end.filter(|_| has_finished && meta.spans[step].end.is_none()) else { return };
    let outer = meta.spans[step].parent;
    meta.spans[step].end = Some(end);
    let later = meta.spans[step + 1..].iter_mut().filter(|span| span.begin.time_us > end.time_us);
    later.filter(|span| span.parent == Some(step)).for_each(|span| span.parent = outer);
}
