//! Splits a site that holds most of the memory into rows that differ.
//!
//! Each stack has a *path*: its site, then the frames by which it could be told from the site's
//! other stacks, the most telling first. A row is the stacks whose paths begin alike.

use foldhash::{HashMap, HashSet};

use super::rank::Rank;

/// A path takes in at most this many of the site's callers.
const MOST_CALLERS: usize = 12;

/// The places of a stack's path, given its frames' ranks and its site's place.
///
/// The path goes inward first, to the innermost frame of each lower rank: from the user's line to an
/// installed package's, and on to the framework's. It never goes from a script to native code. If the
/// site `is_own_line`, that is all. Otherwise its callers follow, for want of anything better.
pub(super) fn path(ranks: &[Rank], site: usize, is_own_line: bool) -> Vec<usize> {
    let lowest = if ranks[site] >= Rank::Script { Rank::Script } else { Rank::Nameless };
    let mut path = vec![site];
    while let Some(inner) = path.last().map(|&last| &ranks[..last])
        && let Some(&highest) = inner.iter().max().filter(|&&rank| rank >= lowest)
    {
        path.extend(inner.iter().position(|&rank| rank == highest));
    }
    if !is_own_line {
        let named = (site + 1..ranks.len()).filter(|&at| ranks[at] >= lowest.max(Rank::Library));
        let nameless = (site + 1..ranks.len()).filter(|&at| ranks[at] == Rank::Nameless);
        let nameless = nameless.filter(|_| ranks[site] == Rank::Nameless);
        path.extend(nameless.chain(named).take(MOST_CALLERS));
    }
    path
}

/// A path, as numbers that are equal for equal frames, and the weight of its stack.
pub(super) type Weighed<'a> = (&'a [usize], u64);

/// The beginnings of paths that are too short to be a row. A site is split only if that leaves its
/// largest row with less than `evenness` of it.
pub(super) fn too_short(paths: &[Weighed], whole: u64, evenness: f64) -> HashSet<Vec<usize>> {
    let sites = by_frame(paths, 0).into_values().filter(|site| weight(site) > whole as f64 / 2.0);
    sites.flat_map(|site| divide(&site, 1, whole, evenness).0).collect()
}

fn weight(paths: &[Weighed]) -> f64 {
    paths.iter().map(|path| path.1 as f64).sum()
}

fn by_frame<'a>(paths: &[Weighed<'a>], depth: usize) -> HashMap<Option<usize>, Vec<Weighed<'a>>> {
    let mut parts: HashMap<_, Vec<_>> = HashMap::default();
    paths.iter().for_each(|&path| parts.entry(path.0.get(depth).copied()).or_default().push(path));
    parts
}

/// Divides paths that agree in their first `depth` frames. Returns the beginnings that it went
/// past, and the weight of the largest row that results.
fn divide(paths: &[Weighed], depth: usize, whole: u64, evenness: f64) -> (Vec<Vec<usize>>, f64) {
    let Some(beginning) = paths[0].0.get(..depth) else { return (Vec::new(), weight(paths)) };
    let (mut passed, mut largest) = (vec![beginning.to_vec()], 0.0f64);
    for (frame, part) in by_frame(paths, depth) {
        let (more, rest) = match frame {
            Some(_) if weight(&part) > whole as f64 / 3.0 => {
                divide(&part, depth + 1, whole, evenness)
            }
            _ => (Vec::new(), weight(&part)),
        };
        passed.extend(more);
        largest = largest.max(rest);
    }
    if largest < evenness * weight(paths) { (passed, largest) } else { (Vec::new(), weight(paths)) }
}
