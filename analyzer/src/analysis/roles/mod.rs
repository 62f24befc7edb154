//! What a training job's memory is for: the role and the module of each tensor.
//!
//! [`passes`] finds the forward, backward and optimizer passes, [`lives`] follows the blocks through
//! them, and [`rules`] gives each its role. [`Split`] sums one moment, and [`Breakdown`] ranks it.

mod breakdown;
mod classifier;
mod comparison;
mod listed;
mod lives;
mod module_paths;
mod origin;
mod passes;
mod rules;
mod split;

pub use breakdown::{Breakdown, Grouping, LargeTensor, Row};
pub use classifier::{Held, Roles};
pub use comparison::Comparison;
pub use lives::Life;
pub use poolscope_schema::fact::Role;
pub use rules::Purpose;
pub use split::{ByRole, Split};
