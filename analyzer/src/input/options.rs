//! What the user can say about an input that leaves something open.

use super::text::dates::DateOrder;
use super::text::number::Decimal;

/// How to read inputs that are not our own traces.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// The column, or the JSON key, that holds the sizes
    pub column: Option<String>,
    /// Keep the rows that have this value in this column, such as split=train
    pub rows: Vec<String>,
    /// The unit of the sizes, such as B, MiB or GB, in place of the one in the column's name
    pub unit: Option<String>,
    /// The decimal mark, for a table whose numbers leave it open, as 1,234 does
    pub decimal: Option<Decimal>,
    /// Of a log of several GPUs, containers or processes, keep the one with this name or pid
    pub series: Option<String>,
    /// The column that says which GPU, container or process a row is about, or `none`
    pub series_by: Vec<String>,
    /// The column that holds the times
    pub time_column: Option<String>,
    /// The unit of times that are plain numbers: ns, us, ms, s, min, h or d
    pub time_unit: Option<String>,
    /// How to read dates that leave it open, as 03/02/2026 does
    pub dates: Option<DateOrder>,
}
