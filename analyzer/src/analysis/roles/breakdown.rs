//! The value behind `top --by role` and `top --by module`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use poolscope_schema::fact::Role;
use serde::Serialize;

use super::classifier::{Held, Roles};
use super::module_paths::{Repeats, shortened};
use super::split::{ByRole, Split};
use crate::analysis::moment::Position;
use crate::analysis::sites::Frame;
use crate::analysis::state::{Caveat, Selection, sum};
use crate::{Error, Result, units};

const LARGEST_TENSORS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    Role,
    /// By the first `depth` parts of the path.
    Module {
        depth: usize,
        joins_layers: bool,
    },
}

impl Grouping {
    /// Enough for `transformer.h.3.mlp`.
    pub const USUAL_DEPTH: usize = 4;
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Breakdown {
    pub pool: String,
    /// `role` or `module`.
    pub by: &'static str,
    pub at: Position,
    /// The earlier moment. With it, each row's `bytes` are its growth, and 0 if it shrank.
    pub since: Option<Position>,
    pub filter: Option<String>,
    /// The pool's own total.
    pub allocated_bytes: u64,
    /// All that was selected, with the parameters outside the pool.
    pub live_bytes: u64,
    pub roles: Split,
    /// Largest first.
    pub sites: Vec<Row>,
    /// The rows beyond the limit.
    pub other_sites: usize,
    pub other_bytes: u64,
    pub remarks: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Row {
    pub name: String,
    pub bytes: u64,
    pub blocks: u64,
    /// Always empty. The rows of `top` all have this key.
    pub frames: Vec<Frame>,
    pub before_bytes: Option<u64>,
    pub after_bytes: u64,
    pub roles: ByRole,
    /// The repeated layers that the row sums, with their bytes.
    pub layers: BTreeMap<String, u64>,
    /// The largest kinds of tensor whose shape is known.
    pub tensors: Vec<LargeTensor>,
}

/// Tensors of one name, type and shape, in one module or in its repeats.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct LargeTensor {
    pub name: String,
    pub role: Role,
    /// Such as `float32[768, 3072]`.
    pub form: String,
    pub count: u64,
    pub bytes: u64,
}

impl Breakdown {
    pub fn of(
        roles: &Roles,
        grouping: Grouping,
        (since, at): (Option<Position>, Position),
        selection: &Selection,
        limit: usize,
    ) -> Result<Breakdown> {
        if grouping != Grouping::Role && roles.module_paths().next().is_none() {
            return Err(Error::lacks(
                roles.trace.path(),
                "names of modules, which only a recording of the job has",
                "use `poolscope record -- python train.py`; `--by role` and `--by site` work here",
            ));
        }
        let is_selected = |held: &Held| match &held.block {
            Some(block) => selection.takes(block),
            None => selection.description().is_none(),
        };
        let repeats = Repeats::among(roles.module_paths());
        let (state, mut held) = roles.held_at(at.next_seq)?;
        let split = Split::of(roles, at.next_seq, &held);
        held.retain(is_selected);
        let mut rows = tally(&held, grouping, &repeats);
        if let Some(since) = &since {
            let mut earlier = roles.held_at(since.next_seq)?.1;
            earlier.retain(is_selected);
            rows.values_mut().for_each(|row| row.before_bytes = Some(0));
            for (name, before) in tally(&earlier, grouping, &repeats) {
                let row = rows.entry(name).or_insert(Row { name: before.name, ..Row::default() });
                row.before_bytes = Some(before.bytes);
                row.bytes = row.bytes.saturating_sub(before.bytes);
                row.blocks = row.blocks.saturating_sub(before.blocks);
            }
        }
        let mut sites: Vec<Row> = rows.into_values().collect();
        sites.sort_by_key(|row| Reverse((row.bytes, row.after_bytes)));
        let others = sites.split_off(limit.min(sites.len()));

        let mut remarks: Vec<String> = state.caveats.iter().map(Caveat::to_string).collect();
        if split.inferred {
            remarks.push("the roles are inferred from stacks and lifetimes; a recording by `poolscope record` asks the model itself".to_owned());
        } else if roles.trace.detail_begins().is_some_and(|first| at.next_seq < first) {
            remarks.push("the size budget took this moment's events, so temporaries of a forward pass are counted as activations".to_owned());
        }
        if split.mapped_bytes > 0 {
            remarks.push(format!(
                "{} of the parameters lie in no block of this pool: they are mapped from a file, or older than the recording",
                units::size(split.mapped_bytes)
            ));
        }
        Ok(Breakdown {
            pool: roles.pool_name(),
            by: if grouping == Grouping::Role { "role" } else { "module" },
            at,
            since,
            filter: selection.description().map(str::to_owned),
            allocated_bytes: state.totals.allocated_bytes,
            live_bytes: sum(held.iter().map(|own| own.bytes)),
            roles: split,
            sites,
            other_sites: others.len(),
            other_bytes: sum(others.iter().map(|row| row.bytes)),
            remarks,
        })
    }
}

fn tally(held: &[Held], grouping: Grouping, repeats: &Repeats) -> BTreeMap<String, Row> {
    let mut rows: BTreeMap<String, Row> = BTreeMap::new();
    let mut kinds: BTreeMap<(String, String, Role, &str), (u64, u64)> = BTreeMap::new();
    for &Held { bytes, blocks, purpose, .. } in held {
        let (name, layer) = match (grouping, purpose.module) {
            (Grouping::Role, _) => (purpose.role.name().to_owned(), None),
            (_, None) => ("(outside any module)".to_owned(), None),
            (_, Some("")) => ("(the model's own code)".to_owned(), None),
            (Grouping::Module { depth, joins_layers }, Some(path)) => {
                let path = shortened(path, depth);
                let name = if joins_layers { repeats.joined(path) } else { path.to_owned() };
                let layer = (name != path).then_some(path);
                (name, layer)
            }
        };
        if let Some(tensor) = purpose.tensor {
            let module = purpose.module.map(|path| repeats.joined(path)).unwrap_or_default();
            let own = format!("{module}.{}", tensor.name).trim_matches('.').to_owned();
            let kind = kinds.entry((name.clone(), own, purpose.role, &tensor.form)).or_default();
            *kind = (kind.0 + 1, sum([kind.1, bytes]));
        }
        let row = rows.entry(name.clone()).or_insert_with(|| Row { name, ..Row::default() });
        (row.bytes, row.blocks) = (sum([row.bytes, bytes]), sum([row.blocks, blocks]));
        row.after_bytes = row.bytes;
        row.roles.add(purpose.role, bytes);
        if let Some(layer) = layer {
            let total = row.layers.entry(layer.to_owned()).or_default();
            *total = total.saturating_add(bytes);
        }
    }
    let mut kinds: Vec<_> = kinds.into_iter().collect();
    kinds.sort_by_key(|(_, (_, bytes))| Reverse(*bytes));
    for ((row, name, role, form), (count, bytes)) in kinds {
        if let Some(row) = rows.get_mut(&row).filter(|row| row.tensors.len() < LARGEST_TENSORS) {
            row.tensors.push(LargeTensor { name, role, form: form.to_owned(), count, bytes });
        }
    }
    rows
}
