//! A ranking of call sites, with the paths that lead to each and the flame graph of them all.

use std::cmp::Reverse;

use serde::Serialize;

use super::Detail;
use super::calls::{Calls, Members};
use super::flame::Flame;
use crate::analysis::sites::{Site, Splits, Stacks, Weights};
use crate::analysis::top::{By, Row, Top};
use crate::trace::Trace;

/// A table has room for this many stacks for each of its rows.
pub(super) const STACKS_PER_ROW: usize = 10;

#[derive(Debug, Clone, Serialize)]
pub struct Holders {
    /// Its `sites` are the finer rows, and keep only the frame that titles each. The others are in `calls`.
    pub top: Top,
    pub calls: Option<Calls>,
    pub flame: Option<Flame>,
}

impl Holders {
    /// `weights` are those that `top` ranks.
    pub(super) fn of(
        trace: &Trace,
        mut top: Top,
        weights: &Weights,
        stacks: &Stacks,
        detail: Detail,
    ) -> Holders {
        top.sites = std::mem::take(&mut top.rows);
        (top.other_sites, top.other_bytes) = (top.other_rows, top.other_row_bytes);
        if top.by != By::Site {
            return Holders { top, calls: None, flame: None };
        }
        let split = (top.splits != Splits::default()).then(|| {
            let mut stacks = Stacks::resolve(trace, weights.stack_ids());
            stacks.split_like(&top.splits);
            stacks
        });
        let stacks = split.as_ref().unwrap_or(stacks);
        let members = |row: &Row| {
            let mut members: Members =
                row.members.iter().map(|&stack| (stack, weights.get(stack).bytes())).collect();
            members.sort_by_key(|member| Reverse(member.1));
            members
        };
        let rows: Vec<Members> = top.sites.iter().map(members).collect();
        top.sites.iter_mut().for_each(|row| keep_title(&mut row.site));

        let all = weights.largest_first().into_iter();
        let all: Members = all.map(|(stack, weight)| (stack, weight.bytes())).collect();
        let most = detail.rows * STACKS_PER_ROW;
        let flame = Flame::of("all live blocks", &all, stacks, most);
        Holders { top, calls: Some(Calls::of(&rows, stacks, most)), flame }
    }
}

/// Leaves a row its full name, and the frame that titles it.
pub(super) fn keep_title(site: &mut Site) {
    site.name = site.full_name();
    keep_own_frame(site);
}

pub(super) fn keep_own_frame(site: &mut Site) {
    site.site_frame = None;
    site.frames = site.own().cloned().into_iter().collect();
    site.own_frame = site.own_frame.map(|_| 0);
}
