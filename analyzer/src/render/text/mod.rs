//! Text for terminals, spreadsheets and Markdown. Whatever came from a trace or a user passes
//! through here, and stays text.

mod escape;
mod lines;
mod table;

pub use escape::{csv, json, markdown, shell_command, shorten, terminal, terminal_lines, tsv};
pub use lines::{capitalized, file_name, indented, line, paragraph, paragraph_within};
pub use table::{Format, Table};
