//! The parts into which RSS is split.

use serde::{Deserialize, Serialize};

use crate::analysis::state::sum;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The live blocks of the heap, of tensors, and of the program's own pools.
    Live,
    /// Pages that the heap's allocator keeps, and that hold no live block.
    Idle,
    /// Memory that the program mapped itself, other than files.
    Mapped,
    /// The program, its libraries, their variables, and mapped files.
    Files,
    Stacks,
    Recorder,
    Unexplained,
}

impl Part {
    pub const ALL: [Part; 7] = [
        Part::Live,
        Part::Idle,
        Part::Mapped,
        Part::Files,
        Part::Stacks,
        Part::Recorder,
        Part::Unexplained,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Part::Live => "live blocks",
            Part::Idle => "idle heap",
            Part::Mapped => "mappings",
            Part::Files => "files",
            Part::Stacks => "stacks",
            Part::Recorder => "recorder",
            Part::Unexplained => "unexplained",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts {
    pub live_bytes: u64,
    pub idle_bytes: u64,
    pub mapped_bytes: u64,
    pub files_bytes: u64,
    pub stacks_bytes: u64,
    pub recorder_bytes: u64,
    pub unexplained_bytes: u64,
}

impl Parts {
    fn field(&mut self, part: Part) -> &mut u64 {
        match part {
            Part::Live => &mut self.live_bytes,
            Part::Idle => &mut self.idle_bytes,
            Part::Mapped => &mut self.mapped_bytes,
            Part::Files => &mut self.files_bytes,
            Part::Stacks => &mut self.stacks_bytes,
            Part::Recorder => &mut self.recorder_bytes,
            Part::Unexplained => &mut self.unexplained_bytes,
        }
    }

    pub fn get(&self, part: Part) -> u64 {
        *{ *self }.field(part)
    }

    pub fn total(&self) -> u64 {
        sum(Part::ALL.map(|part| self.get(part)))
    }
}

impl FromIterator<(Part, u64)> for Parts {
    fn from_iter<T: IntoIterator<Item = (Part, u64)>>(amounts: T) -> Parts {
        let mut parts = Parts::default();
        for (part, bytes) in amounts {
            *parts.field(part) = parts.get(part).saturating_add(bytes);
        }
        parts
    }
}
