//! Counts and bytes in ranges that grow by a fixed factor.

use serde::Serialize;

/// The blocks whose value lies in `from..below`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bin {
    pub from: u64,
    /// `None` where the range has no end below 2^64.
    pub below: Option<u64>,
    pub count: u64,
    pub total_bytes: u64,
}

/// Bin 0 holds the value 0, and bin `n` the values from `FACTOR^(n-1)` up to `FACTOR^n`.
#[derive(Debug, Clone)]
pub struct Histogram<const FACTOR: u64> {
    bins: [(u64, u64); 65],
}

impl<const FACTOR: u64> Default for Histogram<FACTOR> {
    fn default() -> Self {
        Histogram { bins: [(0, 0); 65] }
    }
}

impl<const FACTOR: u64> Histogram<FACTOR> {
    #[inline]
    pub fn add(&mut self, value: u64, count: u64, bytes: u64) {
        let bin = &mut self.bins[value.checked_ilog(FACTOR).map_or(0, |power| power as usize + 1)];
        *bin = (bin.0.saturating_add(count), bin.1.saturating_add(bytes));
    }

    /// The bins that hold something, in order.
    pub fn bins<T: From<Bin>>(&self) -> Vec<T> {
        let filled = self.bins.iter().zip(0u32..).filter(|(bin, _)| bin.0 > 0);
        let bin = |(&(count, total_bytes), number): (&(u64, u64), u32)| Bin {
            from: number.checked_sub(1).map_or(0, |power| FACTOR.pow(power)),
            below: FACTOR.checked_pow(number),
            count,
            total_bytes,
        };
        filled.map(bin).map(T::from).collect()
    }
}

/// Declares a [`Bin`] whose bounds carry their unit in their names.
macro_rules! bin_in_unit {
    ($(#[$doc:meta])* $name:ident, $from:ident, $below:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
        pub struct $name {
            pub $from: u64,
            pub $below: Option<u64>,
            pub count: u64,
            pub total_bytes: u64,
        }

        impl From<Bin> for $name {
            fn from(Bin { from, below, count, total_bytes }: Bin) -> $name {
                $name { $from: from, $below: below, count, total_bytes }
            }
        }

        impl From<$name> for Bin {
            fn from(bin: $name) -> Bin {
                let $name { $from: from, $below: below, count, total_bytes } = bin;
                Bin { from, below, count, total_bytes }
            }
        }
    };
}

bin_in_unit!(
    /// The requests of a range of sizes.
    SizeBin, from_bytes, below_bytes
);
bin_in_unit!(
    /// The blocks that lived for a range of times.
    TimeBin, from_us, below_us
);
bin_in_unit!(
    /// The blocks whose free came a range of sequence ids after their allocation.
    EventBin, from_events, below_events
);
