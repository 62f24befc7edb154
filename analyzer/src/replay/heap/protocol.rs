//! What the player is told when it starts, and what it answers.

use serde::{Deserialize, Serialize};

/// The first argument of the player, which is this same executable.
const COMMAND: &str = "play-heap";

/// The most threads that a script may have at once.
pub const MAX_SEATS: u32 = 2048;

pub struct Orders {
    pub slots: u32,
    pub seats: u32,
    pub has_library: bool,
    pub trim_every_us: Option<u64>,
}

impl Orders {
    pub fn arguments(&self) -> impl Iterator<Item = String> {
        let numbers: [u64; 4] = [
            self.slots.into(),
            self.seats.into(),
            self.has_library.into(),
            self.trim_every_us.unwrap_or(0),
        ];
        [COMMAND.to_owned()].into_iter().chain(numbers.map(|number| number.to_string()))
    }

    /// `None` unless this process was started as the player.
    pub fn of_this_process() -> Option<Orders> {
        let mut words = std::env::args_os().skip(1);
        words.next().filter(|word| word == COMMAND)?;
        let mut number = || words.next()?.to_str()?.parse::<u64>().ok();
        Some(Orders {
            slots: number()?.try_into().ok()?,
            seats: number()?.try_into().ok()?,
            has_library: number()? == 1,
            trim_every_us: Some(number()?).filter(|&us| us > 0),
        })
    }
}

/// What the player says when the script has ended.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub cpu_us: u64,
    /// Requests that got no block.
    pub refused: u64,
    pub follows_clock: bool,
    /// By file name, each with its resident bytes.
    pub libraries: Vec<(String, u64)>,
}
