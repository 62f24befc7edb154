//! What the processes of a run tell one another through the control page of their spool directory.

/// The words of the control page. It lasts one run, and is not part of the trace format.
#[derive(Clone, Copy)]
pub enum Counter {
    /// Raised to wake the sealer.
    Doorbell,
    /// Raised for each new spool.
    Arrivals,
    /// All that the run has on disk or has set aside.
    UsedBytes,
    SpoolBytes,
    Traces,
    /// Set once the traces of this run's earlier spool directories are in the ledger.
    Adopted,
    /// Unrecorded processes that no trace tells of, and the `errno` of the last.
    Unrecorded,
    UnrecordedCause,
    /// Traces that could not be finished, and the `errno` of the last.
    Unfinished,
    UnfinishedCause,
    /// `record`'s own process, the one that it started, and that one's wait status plus one.
    RecordPid,
    CommandPid,
    CommandStatus,
    /// The peak RSS that `wait4` gives for the command, and 1 if that may be a child's.
    CommandPeakBytes,
    CommandHadChildren,
    /// A process that waits for traces raises the first. The sealer copies it to the second once it
    /// has finished the trace of every process that had ended.
    SyncAsked,
    SyncDone,
    /// Spools that the sealer has open.
    Live,
    /// Raised with every round of the sealer.
    Rounds,
    /// Raised for each trace that the sealer takes on, finishes or folds. After a burst of short
    /// processes a round can take seconds, and this shows a waiting writer that it moves.
    Steps,
    /// How much of the marks file has been read.
    MarksRead,
    /// Set when the sealer has finished its last trace and removed the spool directory.
    Retired,
    /// Set once a process has recorded a framework's tensors.
    HasTensors,
    /// The events that finished traces count as lost.
    LostEvents,
    /// Until this monotonic time the sealer polls, for a sandboxed process that cannot wake it.
    PollUntilUs,
    /// The sealer's thread id, which the kernel replaces with a mark when the sealer dies.
    SealerLife,
    /// Set once the run's children are meant to be recorded, so that any which is not is a stray.
    WatchesChildren,
    /// Launches for which the table had no entry.
    UnwatchedLaunches,
    /// One more than the round at which a process last waited in vain for the sealer to make room.
    StalledAt,
    /// 1 while `record --exec` is still itself, and has not become the command.
    IsHandingOver,
    /// The highest peak RSS of the process images that have ended.
    EndedPeakBytes,
    /// Set once a process has been found that runs unrecorded.
    HasStrays,
}
