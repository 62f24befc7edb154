//! A stretch of single events, column by column.

use std::ops::Range;

use poolscope_schema::{Columns, PoolId};
use serde::{Serialize, Serializer};

use super::owners::Owners;
use crate::scan::kind_name;
use crate::trace::Trace;

/// All of one pool's events with ids in `seqs`. Columns that change little are serialized as
/// differences from the last known value, which compress far better.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Events {
    pub seqs: Range<u64>,
    #[serde(serialize_with = "differences")]
    pub seq: Vec<Option<u64>>,
    #[serde(serialize_with = "differences")]
    pub time_us: Vec<Option<u64>>,
    pub kind: Vec<&'static str>,
    pub size_bytes: Vec<u64>,
    #[serde(serialize_with = "differences")]
    pub allocated_bytes: Vec<Option<u64>>,
    #[serde(serialize_with = "differences")]
    pub reserved_bytes: Vec<Option<u64>>,
    /// Indexes into `sites`.
    pub site: Vec<Option<usize>>,
    pub sites: Vec<String>,
}

impl Events {
    pub(super) fn of(trace: &Trace, pool: PoolId, seqs: Range<u64>, owners: &Owners) -> Events {
        let mut all = Events { seqs: seqs.clone(), ..Events::default() };
        let mut roster = owners.roster();
        trace.for_each_event(seqs, Columns::TIME | Columns::STACK, |event| {
            if event.shape.pool == pool {
                all.seq.push(Some(event.seq));
                all.time_us.push(event.time_us);
                all.kind.push(kind_name(event.shape.kind));
                all.size_bytes.push(event.shape.size_bytes);
                all.allocated_bytes.push(Some(event.totals.allocated_bytes));
                all.reserved_bytes.push(event.totals.reserved_bytes);
                all.site.push(event.stack.map(|stack| roster.number(stack)));
            }
        });
        Events { sites: roster.names, ..all }
    }
}

fn differences<S: Serializer>(values: &[Option<u64>], serializer: S) -> Result<S::Ok, S::Error> {
    let mut last = 0;
    serializer.collect_seq(values.iter().map(|value| {
        let value = i128::from((*value)?);
        Some(value - std::mem::replace(&mut last, value))
    }))
}
