//! Lines of text with a tone each, which a terminal shows in colour and a pipe as they are.

use unicode_width::UnicodeWidthChar;

use crate::render::text;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Tone {
    #[default]
    Plain,
    Heading,
    Faint,
    Chart,
    Good,
    Warning,
    Alarm,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Line {
    /// It has no control characters.
    text: String,
    pub tone: Tone,
    pub is_selected: bool,
}

impl Line {
    pub fn new(tone: Tone, text: &str) -> Line {
        Line { text: text::terminal(text).into_owned(), tone, is_selected: false }
    }

    /// A paragraph, broken at spaces.
    pub fn wrapped(tone: Tone, lead: &str, words: &str, width: usize) -> Vec<Line> {
        text::paragraph_within(width, lead, words)
            .lines()
            .map(|line| Line::new(tone, line))
            .collect()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text in at most `width` cells. An ellipsis shows where it was cut.
    pub fn clipped(&self, width: usize) -> String {
        let ends = self.text.chars().scan(0, |cells, letter| {
            *cells += letter.width().unwrap_or(0);
            Some((letter, *cells))
        });
        if ends.clone().all(|(_, cells)| cells <= width) {
            return self.text.clone();
        }
        let kept = ends.take_while(|&(_, cells)| cells < width).map(|(letter, _)| letter);
        kept.chain((width > 0).then_some('…')).collect()
    }
}

/// A bar of `width` cells, in which each glyph has its share of `whole`, and `rest` what remains.
pub fn bar(amounts: &[(char, u64)], whole: u64, rest: char, width: usize) -> String {
    let (mut cells, mut sum) = (Vec::new(), 0.0);
    for &(glyph, amount) in amounts {
        sum += amount as f64;
        let end = (sum / whole.max(1) as f64 * width as f64).round() as usize;
        cells.resize(end.clamp(cells.len(), width), glyph);
    }
    cells.resize(width, rest);
    cells.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_never_takes_more_cells_than_it_has() {
        let line = Line::new(Tone::Plain, "日本語\x1b");
        assert_eq!(
            [0, 1, 4, 5, 12].map(|width| line.clipped(width)),
            ["", "…", "日…", "日本…", r"日本語\u{1b}"]
        );
        assert_eq!(bar(&[('a', 30), ('b', 200)], 100, '.', 10), "aaabbbbbbb");
    }
}
