//! Text as people really save it: in any common encoding, with any line ends, and for tables with
//! any separator, number style and clutter around the rows.

mod header;
mod lines;
pub mod number;
pub mod records;
mod table;

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use unicode_normalization::UnicodeNormalization;

pub use self::header::{Column, words};
pub use self::lines::Lines;
pub use self::table::{Row, Table};
use super::fault::{Fault, Result};
use super::source::Source;

/// `source` without its byte-order mark, and in UTF-8 if it was in UTF-16.
pub fn decoded(source: Source) -> Result<Source> {
    if let [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] = source.head() {
        return Err(Fault::OtherFormat { what: "text in UTF-32", help: "save it as UTF-8" });
    }
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(unmarked_utf16(source.head())).bom_override(true);
    let source = Source::new(builder.utf8_passthru(true).strip_bom(true).build(source))?;
    let head = source.head();
    if head.trim_ascii().is_empty() && source.is_all_in_head() {
        return Err(Fault::Empty);
    }
    let controls =
        head.iter().filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    if controls.count() > 2 + head.len() / 20 { Err(Fault::Unrecognised) } else { Ok(source) }
}

/// In UTF-16, every other byte of mostly Latin text is zero.
fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let units = head.chunks_exact(2);
    let is_mostly_zero = |half: usize| {
        let latin = units.clone().filter(|unit| unit[half] == 0 && unit[1 - half] != 0);
        2 * latin.count() > units.len()
    };
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|e| is_mostly_zero(e.0)).map(|e| e.1)
}

/// Text that a person may have typed or pasted, with one spelling for accents and for spaces.
pub fn plain(text: &str) -> String {
    if text.is_ascii() {
        return text.to_owned();
    }
    text.nfc().map(|c| if c.is_whitespace() && !c.is_ascii() { ' ' } else { c }).collect()
}

/// Bytes that are not UTF-8 most likely come from a Windows program.
pub fn to_text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes)
        .map_or_else(|_| WINDOWS_1252.decode_without_bom_handling(bytes).0, Cow::Borrowed)
}
