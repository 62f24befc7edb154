//! Gathers what went unseen in all the traces that a command reads, and warns of it once.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::analysis::unseen::{self, Blind};
use crate::trace::Trace;
use crate::units;

/// This many are spelt out, and the rest are counted.
const MOST_WARNINGS: usize = 8;

#[derive(Default)]
pub struct Unseen(Mutex<Gathered>);

#[derive(Default)]
struct Gathered {
    all: Vec<Blind>,
    /// A command may open a trace more than once.
    paths: std::collections::HashSet<std::path::PathBuf>,
    has_warned: bool,
}

impl Unseen {
    fn gathered(&self) -> MutexGuard<'_, Gathered> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, trace: &Trace) {
        self.note_found(trace.path(), unseen::of(trace));
    }

    pub fn note_found(&self, path: &Path, mut found: Vec<Blind>) {
        found.retain(|blind| !blind.is_slight());
        let mut gathered = self.gathered();
        if !found.is_empty() && gathered.paths.insert(path.to_owned()) {
            found.into_iter().for_each(|blind| blind.add_to(&mut gathered.all));
        }
    }

    pub fn all(&self) -> Vec<Blind> {
        self.gathered().all.clone()
    }

    /// Only the first call gives any.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut gathered = self.gathered();
        if std::mem::replace(&mut gathered.has_warned, true) {
            return Vec::new();
        }
        let rest = gathered.all.len().saturating_sub(MOST_WARNINGS) as u64;
        let more = format!(
            "{} more went unseen; `poolscope summary --json` lists all",
            units::count(rest)
        );
        let warning = |blind: &Blind| format!("{}. {}", blind.detail, blind.remedy);
        gathered
            .all
            .iter()
            .take(MOST_WARNINGS)
            .map(warning)
            .chain((rest > 0).then_some(more))
            .collect()
    }
}
