//! Keeps the view of a running process up to date, at a cost in proportion to what is new.
//!
//! The totals, the charts and the holders are carried on from where they were. The trend, the
//! replay and the account of RSS each need the whole trace, so they wait until a [`Pace`] is due.

use std::sync::Arc;
use std::time::{Duration, Instant};

use poolscope_schema::note::Pool;
use poolscope_schema::{Kind, PoolId};

use super::owners::Owners;
use super::{Detail, MomentView, View};
use crate::analysis::moment::Moment;
use crate::analysis::state::{Bookmark, States, sum};
use crate::analysis::summary::{Request, TraceSummary};
use crate::scan::Progress;
use crate::trace::{State, Trace};
use crate::units::{count, duration};

/// A pass over this many events costs less than looking up the names of their call sites.
const FEW_EVENTS: u64 = 100_000;
/// A pass is due when this fraction of the events is new.
const NEW_DIVISOR: u64 = 8;
/// It is also due after a rest this many times as long as the last one took.
const REST_FACTOR: u32 = 50;

/// Says when work that passes over a whole trace is worth doing again.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    ended: Instant,
    took: Duration,
    end_seq: u64,
    failures: u64,
}

impl Pace {
    /// Does `work`, which reads all of `trace`.
    pub fn of<T>(trace: &Trace, work: impl FnOnce() -> T) -> (Pace, T) {
        let (started, result) = (Instant::now(), work());
        let (ended, took) = (Instant::now(), started.elapsed());
        (Pace { ended, took, end_seq: trace.end_seq(), failures: failures(trace) }, result)
    }

    /// `trace` is a later reading of the same one.
    pub fn is_due(&self, trace: &Trace) -> bool {
        let kept = trace.end_seq().saturating_sub(trace.detail_begins().unwrap_or(0));
        let new = trace.end_seq().checked_sub(self.end_seq);
        trace.state() != State::Running
            || failures(trace) != self.failures
            || kept <= FEW_EVENTS
            || new.is_none_or(|new| new >= kept / NEW_DIVISOR)
            || self.ended.elapsed() / REST_FACTOR >= self.took
    }
}

fn failures(trace: &Trace) -> u64 {
    sum(trace.whole().iter().flat_map(|whole| &whole.pools).map(|pool| pool.count(Kind::Failed)))
}

/// A view, and what it takes to carry it on.
pub struct FollowedView {
    trace: Arc<Trace>,
    view: View,
    pace: Pace,
    /// How long the run had lasted at the last whole pass.
    judged_us: Option<u64>,
    bookmark: Option<Bookmark>,
}

impl FollowedView {
    /// `pool` is a place among the trace's pools. `earlier` is the same view of an earlier reading.
    pub fn of(
        trace: Arc<Trace>,
        pool: usize,
        detail: Detail,
        earlier: Option<FollowedView>,
    ) -> FollowedView {
        let pool = trace.meta().pools.get(pool);
        match (earlier, pool) {
            (Some(same), _) if Arc::ptr_eq(&same.trace, &trace) => same,
            (Some(earlier), Some(pool)) if !earlier.pace.is_due(&trace) => {
                earlier.carried_on(&trace, pool, detail)
            }
            _ => {
                let (pace, (view, bookmark)) = Pace::of(&trace, || {
                    (View::of(&trace, pool, detail), pool.and_then(|own| bookmark(&trace, own.id)))
                });
                let judged_us = view.summary.duration_us;
                FollowedView { trace: trace.clone(), view, pace, judged_us, bookmark }
            }
        }
    }

    /// The view, which says what in it is older than the rest.
    pub fn view(&self) -> View {
        let mut view = self.view.clone();
        if (self.trace.end_seq(), view.summary.duration_us) != (self.pace.end_seq, self.judged_us) {
            let holders = if self.bookmark.is_some() { "" } else { ", the holders" };
            let time = self.judged_us.map(|us| format!(" ({} into the run)", duration(us)));
            view.omissions.push(format!(
                "The trend{holders}, the phases and the account of RSS cover the first {} events{}. \
                 They take longer to work out, so they are updated less often.",
                count(self.pace.end_seq),
                time.unwrap_or_default()
            ));
        }
        view
    }

    fn carried_on(mut self, trace: &Arc<Trace>, pool: &Pool, detail: Detail) -> FollowedView {
        let brief = Request { brief: true, ..Request::default() };
        let mut summary = TraceSummary::of(trace, &brief, &Progress::default());
        for (own, before) in summary.pools.iter_mut().zip(&mut self.view.summary.pools) {
            own.phases = std::mem::take(&mut before.phases);
        }
        self.view.summary = summary;
        self.view.zoom.extend(trace, pool, self.trace.end_seq());
        if let Some(earlier) = &self.bookmark {
            earlier.place(trace);
            self.view.move_moments(trace, pool.id, detail);
            self.bookmark = bookmark(trace, pool.id);
        }
        FollowedView { trace: trace.clone(), ..self }
    }
}

/// A thread may still be writing an event among those in the spool, so a bookmark stays before them.
fn bookmark(trace: &Trace, pool: PoolId) -> Option<Bookmark> {
    (trace.state() == State::Running).then(|| Bookmark::at(trace, pool, trace.sealed_end_seq()))?
}

impl View {
    /// Brings the peak and the end to where they are now.
    fn move_moments(&mut self, trace: &Trace, pool: PoolId, detail: Detail) {
        let (owners, mut states) = (Owners::of(trace), States::new(trace, pool));
        for moment in [Moment::Peak, Moment::End] {
            let shown = self.moments.iter_mut().find(|own| own.name == moment.to_string());
            let Some((shown, at)) = shown.zip(moment.resolve(trace, pool).ok()) else { continue };
            if at.next_seq != shown.blocks.at.next_seq
                && let Ok(bounded) = states.bounded_at(at.next_seq)
                && let Ok(new) = MomentView::of_state(trace, &moment, at, &bounded, &owners, detail)
            {
                *shown = new;
                if let Some(stacked) = self.stacked.as_mut().filter(|_| moment == Moment::End) {
                    stacked.extend(trace, &bounded.state, &owners);
                }
            }
        }
    }
}
