//! A pool's bytes by role: at one moment, or along the run.

use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use poolscope_schema::fact::Role;
use serde::Serialize;

use super::classifier::{Held, Roles};
use crate::Result;
use crate::analysis::sites::Stacks;
use crate::analysis::state::sum;

/// Bytes for each role. In JSON it is an object with the keys `parameters_bytes` and so on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ByRole([u64; Role::ALL.len()]);

impl ByRole {
    pub fn add(&mut self, role: Role, bytes: u64) {
        self[role] = self[role].saturating_add(bytes);
    }

    pub fn total(&self) -> u64 {
        sum(self.0)
    }

    /// The roles that hold anything, largest first.
    pub fn ranked(&self) -> Vec<(Role, u64)> {
        let mut roles: Vec<_> = Role::ALL.into_iter().zip(self.0).filter(|own| own.1 > 0).collect();
        roles.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        roles
    }
}

impl Index<Role> for ByRole {
    type Output = u64;

    fn index(&self, role: Role) -> &u64 {
        &self.0[role as usize]
    }
}

impl IndexMut<Role> for ByRole {
    fn index_mut(&mut self, role: Role) -> &mut u64 {
        &mut self.0[role as usize]
    }
}

impl Serialize for ByRole {
    fn serialize<S: serde::Serializer>(
        &self,
        serializer: S,
    ) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_map(Role::ALL.map(|role| (format!("{}_bytes", role.name()), self[role])))
    }
}

/// One moment.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Split {
    #[serde(flatten)]
    pub bytes: ByRole,
    /// Of the parameters, those outside the pool: mapped from a file, or older than the recording.
    pub mapped_bytes: u64,
    /// Of `other`, what the allocator has added to the tensors' own sizes.
    pub padding_bytes: u64,
    /// What earlier forward passes made, and the program keeps piling up.
    pub piled_bytes: u64,
    /// The line that made most of that.
    pub piled_site: Option<String>,
    /// Most of that was made with gradients, so that its graphs are kept too.
    pub piles_graphs: bool,
    /// The roles rest on stacks and lifetimes alone.
    pub inferred: bool,
}

impl Split {
    /// Just before the event `seq`.
    pub fn at(roles: &Roles, seq: u64) -> Result<Split> {
        Ok(Split::of(roles, seq, &roles.held_at(seq)?.1))
    }

    /// False if half of the memory or more has no known role.
    pub fn is_telling(&self) -> bool {
        let known_bytes = self.piled_bytes.saturating_add(self.padding_bytes);
        self.bytes[Role::Other].saturating_sub(known_bytes) < self.bytes.total() / 2
    }

    pub(super) fn of(roles: &Roles, seq: u64, held: &[Held]) -> Split {
        let (mut bytes, mut piled) = (ByRole::default(), ByRole::default());
        let mut piles: HashMap<_, u64> = HashMap::default();
        for own in held {
            bytes.add(own.purpose.role, own.bytes);
            if own.purpose.piles_up {
                piled.add(own.purpose.role, own.bytes);
                let pile = piles.entry(own.block.and_then(|block| block.stack)).or_default();
                *pile = pile.saturating_add(own.bytes);
            }
        }
        let largest = piles.into_iter().max_by_key(|&(stack, bytes)| (bytes, stack));
        let stack = largest.and_then(|(stack, _)| stack);
        Split {
            bytes,
            mapped_bytes: sum(roles.mapped_at(seq).map(|tensor| tensor.bytes)),
            padding_bytes: sum(held.iter().filter(|own| own.is_padding).map(|own| own.bytes)),
            piled_bytes: piled.total(),
            piled_site: stack.map(|id| Stacks::resolve(roles.trace, [id]).name(stack)),
            piles_graphs: piled[Role::Activations] > piled[Role::Other],
            inferred: roles.are_inferred(),
        }
    }

    /// The pool's own tensors by role, without their padding, just before each of `seqs`, which must
    /// rise. A moment whose events a budget took has only the blocks that outlived them.
    pub fn along(roles: &Roles, seqs: &[u64]) -> Result<Vec<ByRole>> {
        let mut changes = vec![ByRole::default(); seqs.len() + 1];
        roles.for_each_life(|life, purpose| {
            let first = seqs.partition_point(|&seq| Some(seq) <= life.block.seq);
            let end = life.died.map_or(seqs.len(), |died| seqs.partition_point(|&seq| seq <= died));
            let (role, bytes) = (purpose.role, purpose.bytes_in(&life.block));
            if first < end {
                changes[first][role] = changes[first][role].wrapping_add(bytes);
                changes[end][role] = changes[end][role].wrapping_sub(bytes);
            }
        })?;
        let running = changes[..seqs.len()].iter().scan(ByRole::default(), |total, change| {
            Role::ALL
                .into_iter()
                .for_each(|role| total[role] = total[role].wrapping_add(change[role]));
            Some(*total)
        });
        Ok(running.collect())
    }
}
