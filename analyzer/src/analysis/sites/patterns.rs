//! The frames that the user has asked to pass over, or to look at.

use regex_lite::Regex;

use super::frame::Frame;
use crate::trace::Trace;
use crate::units::ParseError;

/// A regular expression that is looked for in a frame's function, file and module.
#[derive(Debug, Clone)]
pub struct Pattern(Regex);

impl std::str::FromStr for Pattern {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Pattern, ParseError> {
        // People also write `*alloc*`, which then means what they expect.
        let regex = Regex::new(text.trim_start_matches('*')).ok().filter(|_| !text.is_empty());
        let expected = "part of a name, or a regular expression such as 'xmalloc|^pool_'";
        regex.map(Pattern).ok_or(ParseError { expected })
    }
}

impl Pattern {
    /// The pattern that matches this very text.
    pub fn quote(text: &str) -> String {
        regex_lite::escape(text)
    }

    fn matches(&self, frame: &Frame) -> bool {
        let texts = [Some(frame.function_label()), frame.place(usize::MAX), frame.module.clone()];
        texts.iter().flatten().any(|text| self.0.is_match(text))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Patterns {
    /// No frame that matches one of these is a site.
    pub skip: Vec<Pattern>,
    /// If there are any, a stack's site is its innermost frame that matches one.
    pub focus: Vec<Pattern>,
}

impl Patterns {
    /// Makes these the patterns of every later analysis of `trace`. Call it before the first.
    pub fn apply_to(&self, trace: &Trace) {
        trace.derived(|| self.clone());
    }

    pub(super) fn skips(&self, frame: &Frame) -> bool {
        self.skip.iter().any(|pattern| pattern.matches(frame))
    }

    pub(super) fn focuses_on(&self, frame: &Frame) -> bool {
        self.focus.iter().any(|pattern| pattern.matches(frame))
    }
}
