//! The names of call sites, each kept once and referred to by its number.

use foldhash::HashMap;
use poolscope_schema::StackId;

use crate::analysis::sites::Stacks;
use crate::trace::Trace;

/// Every stack of a trace, resolved once for all parts of a view.
pub(super) struct Owners {
    pub stacks: Stacks,
}

impl Owners {
    pub fn of(trace: &Trace) -> Owners {
        Owners { stacks: Stacks::all(trace) }
    }

    pub fn roster(&self) -> Roster<'_> {
        let (by_stack, by_name) = Default::default();
        Roster { stacks: &self.stacks, names: Vec::new(), by_stack, by_name }
    }
}

/// The sites that one part of a view mentions.
pub(super) struct Roster<'a> {
    stacks: &'a Stacks,
    pub names: Vec<String>,
    by_stack: HashMap<StackId, usize>,
    by_name: HashMap<String, usize>,
}

impl Roster<'_> {
    /// The place of the stack's site in [`Roster::names`].
    pub fn number(&mut self, stack: StackId) -> usize {
        *self.by_stack.entry(stack).or_insert_with(|| {
            *self.by_name.entry(self.stacks.name(Some(stack))).or_insert_with_key(|name| {
                self.names.push(name.clone());
                self.names.len() - 1
            })
        })
    }
}
