//! Recording a command that takes this process's place, and so keeps its pid.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::{CommandExt, parent_id};

use super::{Run, SEALER_TIMEOUT, signals};
use crate::options::Options;
use crate::spool::{Counter, SealerCommand};
use crate::sys;

/// A recording whose sealer is nobody's child, so that the command's `wait` never finds it.
pub struct Handover(Run);

impl Handover {
    /// Makes the directory, and starts the sealer.
    pub fn new(options: Options) -> io::Result<Handover> {
        let run = Run::without_sealer(options)?;
        run.spool_dir.set(Counter::CommandPid, std::process::id().into());
        run.spool_dir.set(Counter::IsHandingOver, 1);
        let sealer = SealerCommand::new(&run.options);
        if !sealer.is_some_and(|sealer| sealer.start_if_needed(&run.spool_dir)) {
            return Err(io::Error::other("the sealer could not be started"));
        }
        // Until the sealer has its lock, the command would start another.
        run.spool_dir.sync(SEALER_TIMEOUT, &|| run.spool_dir.has_sealer());
        Ok(Handover(run))
    }

    /// Returns only if the command cannot be started.
    pub fn exec(self, program: &OsStr, arguments: &[OsString]) -> io::Result<Infallible> {
        let (run, pid) = (self.0, std::process::id());
        let (mut command, outlook) = run.command(program, arguments);
        signals::hand_on_inherited(&mut command);
        run.announce((pid, parent_id()), (program, arguments), outlook, sys::monotonic_us());
        let cause = command.exec();
        run.spool_dir.launches().for_each(|launch| _ = run.spool_dir.strike(launch.ticket));
        Err(cause)
    }
}
