//! Shortens the paths of modules, and joins those of repeated layers.

use foldhash::{HashMap, HashSet};

/// The lists of a model whose numbered members are blocks with modules of their own, such as
/// `transformer.h`. The members of a plain `Sequential` of single layers are not alike.
#[derive(Debug, Default)]
pub struct Repeats<'a>(HashSet<&'a str>);

impl<'a> Repeats<'a> {
    pub fn among(paths: impl Iterator<Item = &'a str>) -> Repeats<'a> {
        let mut members: HashMap<&str, HashSet<&str>> = HashMap::default();
        for path in paths.collect::<HashSet<_>>() {
            let mut parts = parts(path);
            parts.next_back();
            for (list, number) in parts.filter(|(_, part)| is_number(part)) {
                members.entry(list).or_default().insert(number);
            }
        }
        Repeats(members.into_iter().filter(|own| own.1.len() > 1).map(|own| own.0).collect())
    }

    /// The path with `*` for the number of each repeated layer.
    pub fn joined(&self, path: &str) -> String {
        let is_repeated = |list, part| is_number(part) && self.0.contains(list);
        let parts =
            parts(path).map(|(list, part)| if is_repeated(list, part) { "*" } else { part });
        parts.collect::<Vec<_>>().join(".")
    }
}

/// The first `depth` parts of a path.
pub fn shortened(path: &str, depth: usize) -> &str {
    path.match_indices('.').nth(depth.saturating_sub(1)).map_or(path, |(at, _)| &path[..at])
}

/// Each part of a path, with all that comes before it.
fn parts(path: &str) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    path.split('.').map(move |part| (&path[..part.as_ptr().addr() - path.as_ptr().addr()], part))
}

fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_blocks_count_as_repeated_layers() {
        let paths = ["h.0.mlp.0", "h.0.mlp.2", "h.1.mlp.0", "h.1", "head.0", "head.1", ""];
        let repeats = Repeats::among(paths.into_iter());
        assert_eq!(
            paths.map(|path| repeats.joined(path)),
            ["h.*.mlp.0", "h.*.mlp.2", "h.*.mlp.0", "h.*", "head.0", "head.1", ""]
        );
        assert_eq!([1, 3, 9].map(|depth| shortened(paths[0], depth)), ["h", "h.0.mlp", paths[0]]);
    }
}
