//! Tells which of a model's modules an allocation is made in, without a hook on any of them.
//!
//! Every module is called through one Python function, whose first argument is the module. So a
//! stack shows the modules' addresses, and the agent says which path each address has.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use crate::stacks::python::Walk;
use crate::sys;
use crate::writer::{PerTrace, Session};

/// The code object of that function.
pub static CALL: AtomicUsize = AtomicUsize::new(0);
static BY_ADDRESS: PerTrace<Mutex<BTreeMap<usize, Module>>> = PerTrace::new();

#[derive(Clone)]
pub struct Module {
    pub path: Arc<str>,
    /// A hash of the path, never 0.
    pub key: u64,
}

/// Replaces all that is known of the modules.
pub fn name<'a>(session: &Session, paths: impl Iterator<Item = (usize, &'a str)>) {
    let module = |path: &str| {
        let key = path.bytes().fold(1, |hash, byte| sys::mix(hash ^ u64::from(byte))) | 1;
        Module { path: path.into(), key }
    };
    let modules = paths.map(|(address, path)| (address, module(path))).collect();
    *BY_ADDRESS.of(session).lock().unwrap_or_else(PoisonError::into_inner) = modules;
}

/// The innermost named module that is being called. One that is made for a single call, as a loss
/// function often is, has no name.
pub fn innermost(session: &Session, walk: &Walk) -> Option<Module> {
    let call = Some(CALL.load(Relaxed)).filter(|&call| walk.runs(call))?;
    let known = BY_ADDRESS.of(session).lock().unwrap_or_else(PoisonError::into_inner);
    walk.first_arguments(call).find_map(|address| known.get(&address).cloned())
}
