//! Starts a sealer for a spool directory that has none: the first, or one in place of a lost one.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::counter::Counter;
use super::directory::SpoolDir;
use crate::options::Options;
use crate::sys::{self, Need};

/// After this many sealers in a row have died before finishing a round, no more are started.
const MAX_FRUITLESS_STARTS: u64 = 10;

/// One process's count of the sealers that it has started.
#[derive(Default)]
pub struct SealerStarts {
    /// Those since a sealer last finished a round, and the number of rounds back then.
    fruitless: AtomicU64,
    rounds: AtomicU64,
}

impl SealerStarts {
    /// True if the caller should start a sealer now. The start is counted.
    pub fn is_due(&self, spool_dir: &SpoolDir) -> bool {
        let rounds = spool_dir.get(Counter::Rounds);
        if self.rounds.swap(rounds, Relaxed) != rounds {
            self.fruitless.store(0, Relaxed);
        }
        let is_due = self.fruitless.load(Relaxed) < MAX_FRUITLESS_STARTS
            && spool_dir.get(Counter::Retired) == 0
            && !spool_dir.has_sealer();
        self.fruitless.fetch_add(is_due.into(), Relaxed);
        is_due
    }
}

/// `poolscope seal`, ready to be started from inside a recorded process. It is put together
/// beforehand, because the program may be changing its environment when a hook needs it.
pub struct SealerCommand {
    arguments: [CString; 2],
    environment: Vec<CString>,
    starts: SealerStarts,
}

impl SealerCommand {
    /// `None` if the options name no sealer.
    pub fn new(options: &Options) -> Option<SealerCommand> {
        let executable = CString::new(options.sealer.as_ref()?.as_os_str().as_bytes()).ok()?;
        let mut variables = options.variables();
        variables.extend(sys::variable("LD_LIBRARY_PATH").map(|value| ("LD_LIBRARY_PATH", value)));
        let entry = |(name, value): (&str, OsString)| {
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok()
        };
        let environment = variables.into_iter().map(entry).collect::<Option<_>>()?;
        Some(SealerCommand {
            arguments: [executable, c"seal".into()],
            environment,
            starts: SealerStarts::default(),
        })
    }

    /// True if a sealer was needed and has been started. Without one, a spool keeps what fits and
    /// counts the rest.
    pub fn start_if_needed(&self, spool_dir: &SpoolDir) -> bool {
        sys::may_call_kernel()
            && sys::allows(Need::Spawn)
            && self.starts.is_due(spool_dir)
            && sys::spawn::orphan(&self.arguments, &self.environment).is_ok()
    }
}
