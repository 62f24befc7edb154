//! Finds the rows that sum up the others, which spreadsheets and some monitors add.

use super::same_text;
use crate::input::text::Row;

/// These name such a row wherever a row's name can stand.
const PLAIN: [&str; 6] = ["total", "totals", "grand total", "sum", "average", "mean"];
/// These could also be a container's name, so they count only among numbers or dates.
const OTHERS: [&str; 30] = [
    "subtotal",
    "avg",
    "median",
    "max",
    "maximum",
    "min",
    "minimum",
    "peak",
    "count",
    "stdev",
    "stddev",
    "std",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "ergebnis",
    "mittelwert",
    "durchschnitt",
    "somme",
    "moyenne",
    "suma",
    "promedio",
    "media",
    "totale",
    "totaal",
    "итого",
    "合计",
    "合計",
    "总计",
    "平均",
];
/// Rows without a name are looked for among this many last ones.
const LAST_ROWS: usize = 6;

/// True if the cell in column `axis` calls the row a total. `is_numbered` says that the other rows
/// have a number or a date there. Elsewhere in a row, `total` may well be a value.
pub fn is_named(row: &Row, axis: usize, is_numbered: bool) -> bool {
    let is_among = |words: &[&str], cell: &str| {
        let word = cell.trim_end_matches([':', '.', ' ']);
        word.starts_with(char::is_alphabetic) && words.iter().any(|known| same_text(word, known))
    };
    let mut texts = row.cells.iter().filter(|cell| cell.starts_with(char::is_alphabetic));
    is_among(&PLAIN, row.cell(axis))
        || is_numbered && is_among(&OTHERS, row.cell(axis))
        || is_among(&PLAIN, row.cell(0)) && texts.nth(1).is_none()
}

/// True for the name of a series that sums the others, as a row `TOTAL` in each round does.
pub fn is_series_of_totals(name: &str) -> bool {
    PLAIN.iter().any(|known| same_text(name.trim_end_matches(':'), known))
}

/// How a row's step, time or name compares with those of the other rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Usual,
    Empty,
    /// Text, among numbers or dates.
    Word,
}

/// The rows, at the end or at the very top, whose size is the sum or another figure of the others.
pub fn by_value(sizes: &[Option<u64>], axes: &[Axis]) -> Vec<usize> {
    let Some(last) = sizes.len().checked_sub(1) else { return Vec::new() };
    let is_odd = |&row: &usize| axes[row] != Axis::Usual;
    let mut suspects: Vec<usize> = (0..=last).rev().take(LAST_ROWS).take_while(is_odd).collect();
    if suspects.is_empty() {
        suspects.push(last);
    }
    suspects.extend(Some(0).filter(|first| is_odd(first) && !suspects.contains(first)));
    suspects.sort_unstable();
    let others = || (0..=last).filter(|row| !suspects.contains(row));
    let mut values: Vec<u64> = others().filter_map(|row| sizes[row]).collect();
    if values.len() < 3 || 10 * others().filter(is_odd).count() > values.len() {
        return Vec::new();
    }
    values.sort_unstable();
    let (count, most) = (values.len(), values[values.len() - 1] as f64);
    let sum: f64 = values.iter().map(|&value| value as f64).sum();
    let median = (values[count / 2] as f64 + values[(count - 1) / 2] as f64) / 2.0;
    suspects.retain(|&row| {
        let Some(size) = sizes[row].map(|size| size as f64) else { return false };
        let is = |figure: f64| (size - figure).abs() <= figure / 500.0;
        match axes[row] {
            // A series that doubles also ends on the sum of its other values.
            Axis::Usual => is(sum) && size > 4.0 * most,
            Axis::Word => is(sum) && sum > most,
            Axis::Empty => {
                [sum, sum / count as f64, median, most, values[0] as f64].into_iter().any(is)
            }
        }
    });
    suspects
}
