//! A small table, written as aligned text, TSV, CSV or Markdown.

use std::fmt;

use comfy_table::CellAlignment;

use super::escape;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Tsv,
    Csv,
    Markdown,
}

/// Cells are given as they are, and escaped for the format. `Display` gives aligned text.
#[derive(Debug, Clone, Default)]
pub struct Table {
    header: Vec<String>,
    right_aligned: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that starts with `>` makes its column right-aligned, as numbers should be.
    pub fn new<S: AsRef<str>>(header: impl IntoIterator<Item = S>) -> Table {
        let mut table = Table::default();
        for heading in header {
            let numeric = heading.as_ref().strip_prefix('>');
            table.right_aligned.push(numeric.is_some());
            table.header.push(numeric.unwrap_or(heading.as_ref()).to_owned());
        }
        table
    }

    pub fn row<S: Into<String>>(&mut self, cells: impl IntoIterator<Item = S>) {
        let mut row: Vec<String> = cells.into_iter().map(Into::into).collect();
        row.resize(self.header.len(), String::new());
        self.rows.push(row);
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Leaves out the columns in which no row has anything.
    #[must_use]
    pub fn without_empty_columns(mut self) -> Table {
        for column in (0..self.header.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.header.remove(column);
                self.right_aligned.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    /// The table, with a line break after every row.
    pub fn render(&self, format: Format) -> String {
        let lines = |line: &dyn Fn(&[String]) -> String| -> Vec<String> {
            [&self.header].into_iter().chain(&self.rows).map(|row| line(row) + "\n").collect()
        };
        let joined = |cells: &[String], escape: &dyn Fn(&str) -> String, between| {
            cells.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(between)
        };
        match format {
            Format::Text => self.aligned(),
            Format::Tsv => lines(&|row| joined(row, &|c| escape::tsv(c).into(), "\t")).concat(),
            Format::Csv => lines(&|row| joined(row, &|c| escape::csv(c).into(), ",")).concat(),
            Format::Markdown => {
                let mut lines =
                    lines(&|row| format!("| {} |", joined(row, &escape::markdown, " | ")));
                let rule = |&right: &bool| if right { " ---: |" } else { " --- |" };
                let rules: String = self.right_aligned.iter().map(rule).collect();
                lines.insert(1, format!("|{rules}\n"));
                lines.concat()
            }
        }
    }

    fn aligned(&self) -> String {
        let safe = |row: &[String]| -> Vec<String> {
            row.iter().map(|cell| escape::terminal(cell).into()).collect()
        };
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::NOTHING).set_header(safe(&self.header));
        table.add_rows(self.rows.iter().map(|row| safe(row)));
        for (column, &right) in table.column_iter_mut().zip(&self.right_aligned) {
            column.set_padding((0, 2));
            column.set_cell_alignment(if right {
                CellAlignment::Right
            } else {
                CellAlignment::Left
            });
        }
        table.trim_fmt() + "\n"
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.aligned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_table_is_written_in_each_format() {
        let mut table = Table::new(["Pool", ">Peak"]);
        table.row(["a|b,c", "7"]);
        assert_eq!(table.to_string(), "Pool   Peak\na|b,c     7\n");
        assert_eq!(table.render(Format::Tsv), "Pool\tPeak\na|b,c\t7\n");
        assert_eq!(table.render(Format::Csv), "Pool,Peak\n\"a|b,c\",7\n");
        let markdown = "| Pool | Peak |\n| --- | ---: |\n| a\\|b,c | 7 |\n";
        assert_eq!(table.render(Format::Markdown), markdown);
    }
}
