//! Memory as a tree of calls, with the frames that `top` shows: the program's own.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use super::calls::{Members, own_calls, site_of};
use crate::analysis::sites::Stacks;
use crate::analysis::state::sum;

/// A call with less than this fraction of the bytes is too narrow to draw.
const LEAST_DIVISOR: u64 = 2_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Flame {
    /// Each call's depth, name and bytes. It is followed by its callees, largest first. The first is
    /// the root, which holds everything.
    pub calls: Vec<(usize, String, u64)>,
}

#[derive(Default)]
struct Node {
    bytes: u64,
    children: HashMap<String, usize>,
}

impl Flame {
    /// The tree of the `most` largest of `all`. `None` if none of them is a stack.
    pub(super) fn of(root: &str, all: &Members, stacks: &Stacks, most: usize) -> Option<Flame> {
        all.iter().find_map(|member| member.0)?;
        let bytes = sum(all.iter().map(|member| member.1));
        let mut nodes = vec![Node { bytes, ..Node::default() }];
        for &(stack, amount) in all.iter().take(most) {
            let site = site_of(stacks, stack);
            let mut path: Vec<String> = own_calls(&site).iter().map(ToString::to_string).collect();
            path.extend(path.is_empty().then_some(site.name));
            let mut at = 0;
            for name in path.into_iter().rev() {
                let new = nodes.len();
                at = *nodes[at].children.entry(name).or_insert(new);
                nodes.resize_with(nodes.len().max(at + 1), Node::default);
                nodes[at].bytes = sum([nodes[at].bytes, amount]);
            }
        }

        let (mut calls, mut open) = (Vec::new(), vec![(0, root, 0)]);
        while let Some((depth, name, index)) = open.pop() {
            calls.push((depth, name.to_owned(), nodes[index].bytes));
            let first = open.len();
            let children = nodes[index].children.iter();
            let wide = children.filter(|(_, child)| nodes[**child].bytes > bytes / LEAST_DIVISOR);
            open.extend(wide.map(|(name, &child)| (depth + 1, name.as_str(), child)));
            open[first..].sort_by_key(|&(_, name, child)| (nodes[child].bytes, Reverse(name)));
        }
        Some(Flame { calls })
    }
}
