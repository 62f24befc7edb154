//! Tells apart lines such as `service api uses 100 MB` and `service db uses 900 MB`, whose sizes
//! have one name and belong to different things.

use foldhash::HashMap;

use crate::input::text::number;

/// Lines in more wordings than this have ids or paths in them.
const MOST_WORDINGS: usize = 64;
const MOST_WORDS: usize = 24;

/// The words of `line` that are no figures, such as `step=12` or `0.5%`.
pub fn of(line: &str) -> String {
    let is_figure = |word: &str| {
        let value = word
            .trim_end_matches([':', ')', ']'])
            .rsplit(['=', ':', '(', '['])
            .next()
            .unwrap_or(word);
        !word.contains(char::is_alphabetic)
            || number::is_numeric(value)
            || number::is_unit(value)
            || value.starts_with(|c: char| c.is_ascii_digit()) && value.contains('.')
    };
    let words = line.split([' ', '\t', ',', ';', '|']).filter(|word| !is_figure(word));
    words.take(MOST_WORDS).map(|word| word.trim_end_matches(':')).collect::<Vec<_>>().join(" ")
}

/// A name for each wording, if the wordings take turns and each one's sizes are far steadier than
/// they are together. `lines` has the wording and the bytes of each.
pub fn names<'a>(lines: &[(&'a str, f64)]) -> Option<HashMap<&'a str, String>> {
    let (mut latest, mut apart) = (HashMap::default(), 0.0);
    for &(wording, bytes) in lines {
        apart += latest.insert(wording, bytes).map_or(0.0, |before: f64| (bytes - before).abs());
        if latest.len() > MOST_WORDINGS {
            return None;
        }
    }
    let together: f64 = lines.windows(2).map(|two| (two[1].1 - two[0].1).abs()).sum();
    let turns = lines.windows(2).filter(|two| two[0].0 != two[1].0).count();
    if turns < 2 * latest.len() || apart >= together / 2.0 {
        return None;
    }
    let is_shared =
        |word: &&str| latest.keys().all(|other| other.split(' ').any(|own| own == *word));
    let name = |wording: &'a str| {
        (wording, wording.split(' ').filter(|word| !is_shared(word)).collect::<Vec<_>>().join(" "))
    };
    Some(latest.keys().copied().map(name).collect())
}
