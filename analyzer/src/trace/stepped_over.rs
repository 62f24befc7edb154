//! The parts of a trace that a newer poolscope wrote, and that this build does not know.

use crate::units::counted;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SteppedOver {
    pub events: u64,
    pub notes: u64,
    pub records: u64,
    pub columns: u64,
    /// Items that an older sealer or copier left out, before this trace was written.
    pub left_out: u64,
    /// The names of the pools whose totals or stacks have a meaning that is not known.
    pub pools: Vec<String>,
}

impl SteppedOver {
    /// How many items there are in all.
    pub fn count(&self) -> u64 {
        let counts = [self.events, self.notes, self.records, self.columns, self.left_out];
        counts.into_iter().fold(self.pools.len() as u64, u64::saturating_add)
    }

    /// What to tell the reader, unless everything was understood.
    pub fn remark(&self) -> Option<String> {
        let kinds = [
            (self.events, "event"),
            (self.notes, "note"),
            (self.records, "record"),
            (self.columns, "column"),
            (self.left_out, "item"),
        ];
        let present = kinds.into_iter().filter(|&(count, _)| count > 0);
        let counts = present.map(|(count, noun)| counted(count, noun));
        let pools = self.pools.iter().map(|name| format!("what the figures of pool {name} mean"));
        let parts: Vec<String> = counts.chain(pools).collect();
        (!parts.is_empty()).then(|| {
            format!(
                "a newer poolscope recorded this, and some of it was not understood ({}), so the \
                 answer may be incomplete; upgrade poolscope and open the original trace",
                parts.join(", ")
            )
        })
    }
}
