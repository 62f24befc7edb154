//! Spools: the shared rings that carry events from a process to the sealer, and the directory that
//! holds a run's spools.

mod counter;
mod directory;
mod launches;
mod ledger;
pub mod ring;
mod sealer_starter;

pub use counter::Counter;
pub use directory::{BLOCK_BYTES, CONTROL_BYTES, Hold, SpoolDir, name_part, private_file};
pub use launches::{Launch, Outlook, Ticket};
pub use ledger::{LEAST_TRACE_BYTES, LEDGER_PERCENT};
pub use sealer_starter::{SealerCommand, SealerStarts};
