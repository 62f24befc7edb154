//! What is learnt about a process and its GPUs only after the trace has begun.

use serde::{Deserialize, Serialize};

use crate::note::Process;

/// Adds to the note that describes the process, or corrects it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Detail {
    /// The rank that the program's own process group gave it.
    Rank(u32),
    Version {
        name: String,
        version: String,
    },
    /// The value that a variable had when it took effect.
    Variable {
        name: String,
        value: String,
    },
}

impl Detail {
    pub fn apply_to(&self, process: &mut Process) {
        let (list, name, value) = match self {
            Detail::Rank(rank) => return process.rank = Some(*rank),
            Detail::Version { name, version } => (&mut process.versions, name, version),
            Detail::Variable { name, value } => (&mut process.environment, name, value),
        };
        list.retain(|(other, _)| other != name);
        list.push((name.clone(), value.clone()));
    }

    pub(super) fn texts_mut(&mut self) -> Vec<&mut String> {
        match self {
            Detail::Rank(_) => Vec::new(),
            Detail::Version { version: text, .. } | Detail::Variable { value: text, .. } => {
                vec![text]
            }
        }
    }
}

/// Which GPU has a number. The program and the samples each number the GPUs in their own way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// The number is that of the samples, and not the program's.
    pub is_sampled: bool,
    pub index: u32,
    /// See [`Gpu::id_of`].
    pub id: u32,
}

impl Gpu {
    /// The first eight digits of a UUID such as `GPU-5ebe9f43-ac33-...`. They tell a machine's GPUs
    /// apart, and are too few to name the machine.
    pub fn id_of(uuid: &str) -> Option<u32> {
        let digits = uuid.strip_prefix("GPU-").unwrap_or(uuid).get(..8)?;
        u32::from_str_radix(digits, 16).ok()
    }
}
