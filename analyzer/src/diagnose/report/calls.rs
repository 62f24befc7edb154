//! The ways in which each call site of a table was reached.
//!
//! A path is a sequence of the program's own calls, as `top` shows them. Stacks that differ only
//! in the frameworks between those calls are one path.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use poolscope_schema::StackId;
use serde::Serialize;

use crate::analysis::sites::{Frame, Group, Grouping, Site, Stacks, Weight};
use crate::analysis::state::sum;

/// Only this many of a row's paths come with all the frames of their largest stack.
const PATHS_WITH_FRAMES: usize = 4;

/// Frames are referred to by their place in `frames`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Calls {
    /// Each frame's short name, as in the flame graph, and its full one.
    pub frames: Vec<(String, String)>,
    /// One for each row of the table.
    pub rows: Vec<RowCalls>,
    #[serde(skip)]
    numbers: HashMap<Frame, usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct RowCalls {
    /// Largest first.
    pub paths: Vec<CallPath>,
    /// The paths for which there was no room.
    pub other_paths: usize,
    /// Every frame of every stack of the row, for the search.
    pub frames: Vec<usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct CallPath {
    /// Its part of what the table is ranked by.
    pub amount: u64,
    pub stacks: usize,
    /// Innermost first.
    pub calls: Vec<usize>,
    /// The user's own line.
    pub own: Option<usize>,
    /// All frames of the largest stack, innermost first. Empty for a row's smaller paths.
    pub frames: Vec<usize>,
    pub truncated: bool,
}

/// The stacks of one row, each with its amount, largest first.
pub(super) type Members = Vec<(Option<StackId>, u64)>;

/// One stack as a site of its own.
pub(super) fn site_of(stacks: &Stacks, leader: Option<StackId>) -> Site {
    Group { leader, members: Vec::new(), weight: Weight::default(), grouping: Grouping::Row }
        .site(stacks)
}

/// The program's own calls in a site's stack, innermost first.
pub(super) fn own_calls(site: &Site) -> Vec<&Frame> {
    let whole = site.whole().map(|whole| whole.1);
    let inner = match site.site_frame > site.own_frame {
        true => [site.callee(), site.own(), whole],
        false => [whole.or(site.callee()), site.own(), None],
    };
    let mut calls: Vec<_> = inner.into_iter().flatten().chain(site.callers()).collect();
    // A recursion is one call.
    calls.dedup();
    calls
}

impl Calls {
    /// The paths of about `most` stacks in all, the largest ones. Each row gets its largest path.
    pub(super) fn of(rows: &[Members], stacks: &Stacks, most: usize) -> Calls {
        let mut amounts: Vec<u64> = rows.iter().flatten().map(|member| member.1).collect();
        amounts.sort_unstable_by_key(|&amount| Reverse(amount));
        let (least, mut room) = (amounts.get(most).copied().unwrap_or(0), most);

        let mut all = Calls::default();
        for members in rows {
            let mut paths: Vec<(CallPath, Option<StackId>)> = Vec::new();
            let mut places = HashMap::default();
            for &(stack, amount) in members.iter().filter(|member| member.0.is_some()) {
                let path = all.path(&site_of(stacks, stack));
                let place = *places.entry(path.calls.clone()).or_insert(paths.len());
                if place == paths.len() {
                    paths.push((path, stack));
                }
                let path = &mut paths[place].0;
                (path.amount, path.stacks) = (sum([path.amount, amount]), path.stacks + 1);
            }
            paths.sort_by_key(|path| Reverse(path.0.amount));
            let kept = paths.iter().take(room).take_while(|path| path.0.amount >= least).count();
            let (kept, found) = (kept.max(1), paths.len());
            paths.truncate(kept);
            room = room.saturating_sub(kept);
            for (path, stack) in paths.iter_mut().take(PATHS_WITH_FRAMES) {
                path.frames = stacks.frames(*stack).map(|frame| all.number(frame)).collect();
            }

            // `Stacks` keeps each frame once, so its address tells it from the others.
            let mut seen = HashSet::default();
            let frames = members.iter().flat_map(|member| stacks.frames(member.0));
            let frames = frames.filter(|&frame| seen.insert(std::ptr::from_ref(frame)));
            let mut frames: Vec<usize> = frames.map(|frame| all.number(frame)).collect();
            frames.sort_unstable();
            let paths: Vec<CallPath> = paths.into_iter().map(|path| path.0).collect();
            all.rows.push(RowCalls { other_paths: found - paths.len(), paths, frames });
        }
        all
    }

    /// For sites of which only the leading stack is known.
    pub(super) fn of_leaders<'a>(sites: impl Iterator<Item = &'a Site>) -> Calls {
        let mut all = Calls::default();
        for site in sites {
            let frames: Vec<usize> = site.frames.iter().map(|frame| all.number(frame)).collect();
            let path = CallPath { stacks: 1, frames: frames.clone(), ..all.path(site) };
            let paths = Vec::from_iter((!frames.is_empty()).then_some(path));
            all.rows.push(RowCalls { paths, other_paths: 0, frames });
        }
        all
    }

    fn path(&mut self, site: &Site) -> CallPath {
        CallPath {
            calls: own_calls(site).into_iter().map(|frame| self.number(frame)).collect(),
            own: site
                .own_frame
                .max(site.site_frame)
                .and_then(|at| site.frames.get(at))
                .map(|frame| self.number(frame)),
            truncated: site.truncated,
            ..CallPath::default()
        }
    }

    fn number(&mut self, frame: &Frame) -> usize {
        if let Some(&number) = self.numbers.get(frame) {
            return number;
        }
        let place = frame.place(usize::MAX).map(|place| format!(" ({place})"));
        self.frames.push((frame.to_string(), frame.function_label() + &place.unwrap_or_default()));
        self.numbers.insert(frame.clone(), self.frames.len() - 1);
        self.frames.len() - 1
    }
}
