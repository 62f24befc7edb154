//! Lines of a terminal's width.

use std::path::Path;

use super::{Table, terminal};

const WIDTH: usize = 100;

/// One line, however long.
pub fn line(text: &str) -> String {
    format!("{}\n", terminal(text))
}

/// Breaks a paragraph into lines. The first starts with `lead`, and the others line up after it.
pub fn paragraph(lead: &str, text: &str) -> String {
    paragraph_within(WIDTH, lead, text)
}

/// Like [`paragraph`], for lines of `width` characters.
pub fn paragraph_within(width: usize, lead: &str, text: &str) -> String {
    let (mut out, indent) = (lead.to_owned(), lead.chars().count());
    let mut column = indent;
    for word in terminal(text).split(' ').filter(|word| !word.is_empty()) {
        let length = word.chars().count();
        if column > indent && column + 1 + length > width {
            out += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            out.push(' ');
            column += 1;
        }
        out += word;
        column += length;
    }
    out + "\n"
}

pub fn capitalized(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

pub fn indented(table: &Table) -> String {
    table.to_string().lines().map(|line| format!("  {line}\n")).collect()
}

/// What a title calls a file or a directory: its last component, also where it is given as `.`.
pub fn file_name(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    let whole = path.file_name().is_none().then(|| path.canonicalize().ok()).flatten();
    let name = whole.as_deref().unwrap_or(path).file_name();
    name.unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
