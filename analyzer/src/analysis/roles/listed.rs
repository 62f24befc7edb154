//! What the recorder's agent listed of one pool's tensors.

use foldhash::HashMap;
use poolscope_schema::fact::{Role, Tensor};
use poolscope_schema::{Fact, PoolId, StackId};

use crate::trace::Meta;

/// One tensor of a list.
#[derive(Debug, Clone, Copy)]
pub struct Entry<'a> {
    /// It was live just before this event.
    pub seq: u64,
    /// The number of its list.
    pub list: usize,
    pub role: Role,
    pub tensor: &'a Tensor,
}

#[derive(Debug, Default)]
pub struct Listed<'a> {
    /// In order of `seq`.
    pub entries: Vec<Entry<'a>>,
    /// Each list's place and role, in order, whichever pools its tensors are in.
    lists: Vec<(u64, Role)>,
    pub modules: HashMap<StackId, &'a str>,
}

impl<'a> Listed<'a> {
    pub fn of(meta: &'a Meta, pool: PoolId) -> Listed<'a> {
        let (mut listed, space) = (Listed::default(), meta.description(pool).space);
        for (at, fact) in &meta.facts {
            match fact {
                Fact::StackModule { stack, path } => _ = listed.modules.insert(*stack, path),
                Fact::Tensors(list) => {
                    if !list.continues || listed.lists.is_empty() {
                        listed.lists.push((at.seq, list.role));
                    }
                    let (seq, number, role) = (at.seq, listed.lists.len() - 1, list.role);
                    let here = list.tensors.iter().filter(|tensor| tensor.space == space);
                    listed.entries.extend(here.map(|tensor| Entry {
                        seq,
                        list: number,
                        role,
                        tensor,
                    }));
                }
                _ => {}
            }
        }
        listed
    }

    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    /// The entries of the list with this number.
    pub fn list(&self, number: usize) -> impl Iterator<Item = &Entry<'a>> {
        let first = self.entries.partition_point(|entry| entry.list < number);
        self.entries[first..].iter().take_while(move |entry| entry.list == number)
    }

    /// True if a list of this role was made at an event from `first` to `last`.
    pub fn has_list(&self, role: Role, first: u64, last: u64) -> bool {
        let later = &self.lists[self.lists.partition_point(|list| list.0 < first)..];
        later.iter().take_while(|list| list.0 <= last).any(|list| list.1 == role)
    }

    /// The number of the latest list of this role before the event `seq`.
    pub fn latest(&self, role: Role, seq: u64) -> Option<usize> {
        self.lists.iter().rposition(|list| list.1 == role && list.0 <= seq)
    }
}
