//! What other allocator settings would have done with a trace's requests.
//!
//! A [`Replayer`] follows the recording once, which measures the model's [`Fidelity`] and boils the
//! trace down to a script. The loop in `run` then takes that script through a [`policy::Policy`] as
//! often as needed: [`Comparison`] ranks settings, and [`Remedies`] finds those that get past a
//! failure. [`caching`] is the policy of PyTorch's caching allocator.
//!
//! A heap is not modelled: [`heap`] replays it on real allocators.

pub mod caching;
mod compare;
mod dialect;
mod fidelity;
mod follow;
pub mod heap;
mod opening;
pub mod policy;
mod remedies;
mod replayer;
mod room;
mod run;
mod script;
mod search;

pub use compare::{Comparison, Curves, Question, Trial};
pub use dialect::Dialect;
pub use fidelity::{Fidelity, Trust};
pub use remedies::{Fix, Remedies, Remedy, Shortfall};
pub use replayer::{Replayer, recorded_settings};
pub use room::{Failure, Limits, Room};
