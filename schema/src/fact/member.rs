//! One of the things that a monitor's log follows.

use serde::{Deserialize, Serialize};

/// Says that a series stands for one GPU, container or process, which is to be judged by itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The name of the series.
    pub series: String,
    /// The most that it may hold, where the log says so.
    pub limit_bytes: Option<u64>,
    /// Its values are the memory that is free, so a leak makes them fall.
    pub is_free: bool,
}
