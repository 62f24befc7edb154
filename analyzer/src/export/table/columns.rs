//! The columns of the event table, and their names.

use poolscope_schema::Columns;

use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Column {
    Pool,
    Kind,
    Id,
    Size,
    Allocated,
    Reserved,
    Active,
    Block,
    Address,
    Time,
    Thread,
    Stream,
    Phase,
    Step,
    Stack,
    PrivatePool,
    Flags,
    DeviceFree,
    Event,
}

/// Each column with its heading, its short name, and what must be decoded for it.
const TABLE: [(Column, &str, &str, Columns); 19] = [
    (Column::Pool, "Allocator_Instance", "pool", Columns::NONE),
    (Column::Kind, "Is_Allocate", "kind", Columns::NONE),
    (Column::Id, "Seq_ID", "seq", Columns::SOURCE_ID),
    (Column::Size, "Req_Size", "size", Columns::NONE),
    (Column::Allocated, "Cur_Alloc", "allocated", Columns::NONE),
    (Column::Reserved, "Cur_Rsrv", "reserved", Columns::NONE),
    (Column::Active, "Cur_Active", "active", Columns::NONE),
    (Column::Block, "Block_Size", "block", Columns::NONE),
    (Column::Address, "Address", "address", Columns::ADDRESS),
    (Column::Time, "Time_us", "time", Columns::TIME),
    (Column::Thread, "Thread", "thread", Columns::THREAD),
    (Column::Stream, "Stream", "stream", Columns::STREAM),
    (Column::Phase, "Phase", "phase", Columns::THREAD),
    (Column::Step, "Step", "step", Columns::THREAD),
    (Column::Stack, "Stack_ID", "stack", Columns::STACK),
    (Column::PrivatePool, "Private_Pool", "private-pool", Columns::PRIVATE_POOL),
    (Column::Flags, "Flags", "flags", Columns::NONE),
    (Column::DeviceFree, "Device_Free", "device-free", Columns::DEVICE_FREE),
    (Column::Event, "Event_ID", "event", Columns::NONE),
];

impl Column {
    pub const DEFAULT: [Column; 6] =
        [Column::Pool, Column::Kind, Column::Id, Column::Size, Column::Allocated, Column::Reserved];

    /// Reads a list of short names or headings. `default` and `all` stand for several, and a list
    /// that starts with `+` follows the default columns.
    pub fn list(names: &[String]) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        if names.first().is_none_or(|name| name.starts_with('+')) {
            columns.extend(Column::DEFAULT);
        }
        let plain = |name: &str| name.trim().to_lowercase().replace(['_', '-', '+'], "");
        for name in names {
            let wanted = plain(name);
            let named = TABLE.iter().find(|row| plain(row.1) == wanted || plain(row.2) == wanted);
            match (wanted.as_str(), named) {
                ("default", _) => columns.extend(Column::DEFAULT),
                ("all", _) => columns.extend(TABLE.map(|row| row.0)),
                (_, Some(row)) => columns.push(row.0),
                (_, None) => {
                    let help = format!("choose from {}, or all", TABLE.map(|row| row.2).join(", "));
                    return Err(Error::usage(format!("there is no column `{name}`"), help));
                }
            }
        }
        let mut seen = [false; TABLE.len()];
        columns.retain(|&column| !std::mem::replace(&mut seen[column as usize], true));
        Ok(columns)
    }

    pub fn heading(self) -> &'static str {
        TABLE[self as usize].1
    }

    pub(super) fn needs(self) -> Columns {
        TABLE[self as usize].3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_named_shortly_or_by_their_headings() {
        assert!(TABLE.iter().enumerate().all(|(index, row)| row.0 as usize == index));
        let list =
            |names: &[&str]| Column::list(&names.iter().map(|&n| n.into()).collect::<Vec<_>>());
        assert_eq!(list(&["seq_id", "TIME"]).unwrap(), [Column::Id, Column::Time]);
        assert_eq!(list(&["+address", "size"]).unwrap()[5..], [Column::Reserved, Column::Address]);
        assert!(list(&["colour"]).is_err());
    }
}
