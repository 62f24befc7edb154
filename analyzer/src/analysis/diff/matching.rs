//! Finds the same call site in two builds of a program.
//!
//! Addresses, line numbers and directories all change, so a site is known by its function and file.
//! An edit keeps the order of the lines that it leaves, so the sites within one function are aligned
//! in order, preferring pairs that call the same things, hold the same sizes, and moved alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::sites::{Frame, Site};

/// A function with more pairs of sites than this is matched by equal lines alone.
const MOST_PAIRS: usize = 1 << 18;

pub type Pair<'a> = [Option<&'a Site>; 2];

/// Every site appears in exactly one pair.
pub fn pair<'a>(before: &[&'a Site], after: &[&'a Site]) -> Vec<Pair<'a>> {
    let files = [before, after]
        .map(|sites| sites.iter().map(|site| file_name(site)).collect::<BTreeSet<_>>());
    let in_both = |site: &Site| files.iter().all(|files| files.contains(file_name(site)));
    // From the surest to the least sure: the same path, the same file name, a renamed file.
    let places: [&dyn Fn(&'a Site) -> &'a str; 3] =
        [&path, &file_name, &|site| if in_both(site) { file_name(site) } else { "" }];
    let (mut pairs, mut left) = (Vec::new(), [before.to_vec(), after.to_vec()]);
    for place in places {
        let mut functions: BTreeMap<(&str, Vec<String>), [Vec<&Site>; 2]> = BTreeMap::new();
        for (side, sites) in std::mem::take(&mut left).into_iter().enumerate() {
            for site in sites {
                let frames = site.own().into_iter().chain(site.whole().map(|whole| whole.1));
                let function = frames.map(function_name).collect();
                functions.entry((place(site), function)).or_default()[side].push(site);
            }
        }
        for mut sides in functions.into_values() {
            if sides.iter().any(Vec::is_empty) {
                left.iter_mut().zip(sides).for_each(|(left, sites)| left.extend(sites));
            } else {
                sides
                    .iter_mut()
                    .for_each(|sites| sites.sort_by_key(|&site| (position(site), &site.name)));
                pairs.extend(with_moved_lines(align(&sides[0], &sides[1])));
            }
        }
    }
    pairs.extend(left[0].iter().map(|&gone| [Some(gone), None]));
    pairs.extend(left[1].iter().map(|&new| [None, Some(new)]));
    pairs
}

fn path(site: &Site) -> &str {
    site.own().and_then(|frame| frame.file.as_deref().or(frame.module.as_deref())).unwrap_or("")
}

fn file_name(site: &Site) -> &str {
    path(site).rsplit(['/', '\\']).next().unwrap_or("")
}

/// The line, or in code without names the address.
fn position(site: &Site) -> i128 {
    site.own().and_then(|frame| frame.line.map(u64::from).or(frame.offset)).unwrap_or(0).into()
}

/// A function's name without what compilers add, which differs from build to build.
fn function_name(frame: &Frame) -> String {
    if frame.function.is_none() {
        return "?".to_owned();
    }
    let name = frame.short_function();
    let marks = [" [clone ", ".constprop.", ".isra.", ".part.", ".cold", ".llvm.", ".lto_priv."];
    let name = &name[..marks.iter().filter_map(|mark| name.find(mark)).min().unwrap_or(name.len())];
    match name.rsplit_once("::h") {
        Some((plain, hash)) if hash.len() == 16 && hash.chars().all(|c| c.is_ascii_hexdigit()) => {
            plain
        }
        _ => name,
    }
    .to_owned()
}

/// What tells one site of a function from another, besides its line.
struct Traits {
    position: i128,
    calls: Vec<String>,
    block_bytes: u64,
    blocks: u64,
}

impl Traits {
    fn of(site: &&Site) -> Traits {
        let inner = site.frames.iter().take(site.own_frame.unwrap_or(0));
        Traits {
            position: position(site),
            calls: inner.rev().take(3).map(function_name).collect(),
            block_bytes: site.bytes / site.blocks.max(1),
            blocks: site.blocks,
        }
    }

    fn likeness(&self, other: &Traits) -> u32 {
        1 + 2 * u32::from(self.calls == other.calls)
            + 4 * u32::from(self.block_bytes == other.block_bytes)
            + 2 * u32::from(self.blocks == other.blocks)
    }
}

/// The pairing that keeps the order of both lists and is likest overall.
fn align<'a>(before: &[&'a Site], after: &[&'a Site]) -> Vec<Pair<'a>> {
    if before.len().saturating_mul(after.len()) > MOST_PAIRS {
        return by_equal_lines(before, after);
    }
    let [was, is] = [before, after].map(|sites| sites.iter().map(Traits::of).collect::<Vec<_>>());
    let mut votes: BTreeMap<i128, u32> = BTreeMap::new();
    for (old, new) in was.iter().flat_map(|old| is.iter().map(move |new| (old, new))) {
        *votes.entry(new.position - old.position).or_default() += old.likeness(new);
    }
    let usual_shift = votes.iter().max_by_key(|&(shift, votes)| (votes, Reverse(shift.abs())));
    let usual_shift = usual_shift.map_or(0, |(&shift, _)| shift);
    let score = |old: &Traits, new: &Traits| {
        old.likeness(new) + 3 * u32::from(new.position - old.position == usual_shift)
    };
    // best[i][j] is the highest total for the sites from i and from j on.
    let mut best = vec![vec![0; is.len() + 1]; was.len() + 1];
    for (i, old) in was.iter().enumerate().rev() {
        for (j, new) in is.iter().enumerate().rev() {
            best[i][j] =
                (best[i + 1][j + 1] + score(old, new)).max(best[i + 1][j]).max(best[i][j + 1]);
        }
    }
    let (mut pairs, mut i, mut j) = (Vec::new(), 0, 0);
    while i < was.len() || j < is.len() {
        let both = i < was.len()
            && j < is.len()
            && best[i][j] == best[i + 1][j + 1] + score(&was[i], &is[j]);
        let takes_old = both || i < was.len() && best[i][j] == best[i + 1][j];
        let takes_new = both || !takes_old;
        pairs.push([takes_old.then(|| before[i]), takes_new.then(|| after[j])]);
        (i, j) = (i + usize::from(takes_old), j + usize::from(takes_new));
    }
    pairs
}

/// Joins a site that is gone with a new one that holds exactly the same: its line changed places.
fn with_moved_lines(pairs: Vec<Pair>) -> Vec<Pair> {
    let (mut joined, mut lone): (Vec<Pair>, _) = (Vec::new(), BTreeMap::new());
    for pair in pairs {
        let ([Some(site), None] | [None, Some(site)]) = pair else {
            joined.push(pair);
            continue;
        };
        let (side, holds) = (usize::from(pair[1].is_some()), (site.bytes, site.blocks));
        if let Some(index) = lone.remove(&(1 - side, holds)) {
            let other: &mut Pair = &mut joined[index];
            other[side] = Some(site);
        } else {
            lone.insert((side, holds), joined.len());
            joined.push(pair);
        }
    }
    joined
}

fn by_equal_lines<'a>(before: &[&'a Site], after: &[&'a Site]) -> Vec<Pair<'a>> {
    let (mut was, mut is) = (before.iter().copied().peekable(), after.iter().copied().peekable());
    let next = || {
        let least =
            [was.peek(), is.peek()].into_iter().flatten().map(|site| position(site)).min()?;
        let is_least = |site: &&Site| position(site) == least;
        Some([was.next_if(is_least), is.next_if(is_least)])
    };
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    type Line = (&'static str, &'static str, u32, u64);

    /// The lines of the pairs, with 0 for no site.
    fn matched(before: &[Line], after: &[Line]) -> Vec<[u32; 2]> {
        let site = |&(function, file, line, bytes): &Line| {
            let (function, file) = (Some(function.to_owned()), Some(file.to_owned()));
            let frames = vec![Frame { function, file, line: Some(line), ..Default::default() }];
            Site { bytes, blocks: 1, own_frame: Some(0), frames, ..Default::default() }
        };
        let [was, is] = [before, after].map(|lines| lines.iter().map(site).collect::<Vec<_>>());
        let pairs = pair(&Vec::from_iter(&was), &Vec::from_iter(&is));
        let lines = |pair: Pair| pair.map(|site| site.map_or(0, |site| position(site) as u32));
        let mut lines: Vec<_> = pairs.into_iter().map(lines).collect();
        lines.sort_unstable();
        lines
    }

    #[test]
    fn a_line_that_moved_onto_another_s_number_is_not_taken_for_it() {
        let before = [("f", "a/m.py", 10, 100), ("f", "a/m.py", 11, 200), ("f", "a/m.py", 12, 300)];
        let after = [("f", "b/m.py", 11, 100), ("f", "b/m.py", 12, 900), ("f", "b/m.py", 13, 300)];
        assert_eq!(matched(&before, &after), [[10, 11], [11, 12], [12, 13]]);
    }

    #[test]
    fn an_inserted_and_a_deleted_line_stand_alone() {
        let before = [("f", "m.c", 10, 100), ("f", "m.c", 11, 200), ("f", "m.c", 12, 300)];
        let after = [("f", "m.c", 10, 777), ("f", "m.c", 11, 100), ("f", "m.c", 12, 200)];
        assert_eq!(matched(&before, &after), [[0, 10], [10, 11], [11, 12], [12, 0]]);
    }

    #[test]
    fn two_lines_that_changed_places_are_both_found() {
        let before =
            [("f", "m.c", 1, 100), ("f", "m.c", 2, 5), ("f", "m.c", 3, 6), ("f", "m.c", 4, 7)];
        let after =
            [("f", "m.c", 1, 5), ("f", "m.c", 2, 6), ("f", "m.c", 3, 7), ("f", "m.c", 4, 100)];
        assert_eq!(matched(&before, &after), [[1, 4], [2, 1], [3, 2], [4, 3]]);
    }

    #[test]
    fn compilers_suffixes_and_a_renamed_file_do_not_part_a_site() {
        let before =
            [("load.constprop.0", "v1.c", 5, 1), ("a::b::h0123456789abcdef", "l.rs", 7, 1)];
        let after = [("load.isra.1", "v2.c", 9, 2), ("a::b::hfedcba9876543210", "l.rs", 8, 2)];
        assert_eq!(matched(&before, &after), [[5, 9], [7, 8]]);
    }

    #[test]
    fn one_name_in_two_files_that_both_runs_have_is_two_sites() {
        let before = [("forward", "a.py", 1, 5), ("g", "b.py", 2, 5)];
        let after = [("forward", "b.py", 3, 5), ("h", "a.py", 4, 5)];
        assert_eq!(matched(&before, &after), [[0, 3], [0, 4], [1, 0], [2, 0]]);
    }
}
