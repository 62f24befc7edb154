//! Text as people really save it: in any common encoding, with any line ends, and for tables with
//! any separator, number style and clutter around the rows.

pub mod dates;
mod header;
mod lines;
pub mod number;
pub mod records;
mod rows;
mod table;

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use regex_lite::{Regex, RegexBuilder};
use unicode_normalization::UnicodeNormalization;

pub use self::header::{Column, words};
pub use self::lines::Lines;
pub use self::rows::Row;
pub use self::table::Table;
use super::fault::{Fault, Result};
use super::source::Source;

/// What the decoder puts in place of bytes that are not UTF-8, such as Windows-1252's accents and
/// its no-break space. Digits and separators are the same in both encodings.
pub const UNDECODED: char = char::REPLACEMENT_CHARACTER;

/// `source` in UTF-8. It is read as UTF-8 unless it begins with the byte-order mark of UTF-16.
pub fn decoded(source: Source) -> Result<Source> {
    let decoder = DecodeReaderBytesBuilder::new()
        .encoding(Some(UTF_8))
        .bom_override(true)
        .build_with_buffer(source, vec![0; 64 << 10])?;
    let source = Source::new(decoder)?;
    let head = source.head();
    let controls = head.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26 | 28..=31 | 127));
    if head.trim_ascii().is_empty() && source.is_all_in_head() {
        Err(Fault::Empty)
    } else if controls.count() > 2 + head.iter().filter(|byte| byte.is_ascii()).count() / 20 {
        Err(Fault::NotText)
    } else {
        Ok(source)
    }
}

/// One of our own patterns, which matches letters of either case.
pub fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text).case_insensitive(true).build().expect("the pattern is a constant")
}

/// Text that a person may have typed or pasted, with one spelling for accents and for spaces.
pub fn plain(text: &str) -> String {
    if text.is_ascii() {
        return text.to_owned();
    }
    text.nfc().map(|c| if c.is_whitespace() && !c.is_ascii() { ' ' } else { c }).collect()
}
