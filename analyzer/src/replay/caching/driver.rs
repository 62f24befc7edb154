//! The device's driver as the allocator sees it: bytes counted against a capacity, and addresses.

use crate::pytorch_settings::GRANULE_BYTES;
use crate::replay::policy::{Device, Extent};

const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;

/// Memory changing hands between the allocator and the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DriverCall {
    Reserve(Extent),
    Release(Extent),
}

pub struct Driver {
    pub device: Device,
    /// Counted as free besides what the device has; negative to take room away.
    pub spare_bytes: i64,
    pub hint: Option<u64>,
    pub calls: u64,
    pub journal: Option<Vec<DriverCall>>,
    pub unseen_bytes: u64,
    held_bytes: u64,
    lowest_address: u64,
}

impl Default for Driver {
    fn default() -> Driver {
        Driver {
            device: Device::UNLIMITED,
            spare_bytes: 0,
            hint: None,
            calls: 0,
            journal: None,
            held_bytes: 0,
            unseen_bytes: 0,
            lowest_address: FIRST_ADDRESS,
        }
    }
}

impl Driver {
    #[inline]
    pub fn reserved_bytes(&self) -> u64 {
        self.held_bytes.saturating_add(self.unseen_bytes)
    }

    /// True if reserving `more_bytes` would go past `ceiling_bytes`.
    pub fn would_pass(&self, ceiling_bytes: u64, more_bytes: u64) -> bool {
        self.reserved_bytes().saturating_add(more_bytes)
            > ceiling_bytes.saturating_add_signed(self.spare_bytes)
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        !self.would_pass(self.device.capacity_bytes, bytes)
    }

    /// The addresses that an expandable segment sets aside.
    pub fn range_bytes(&self, page_bytes: u64) -> u64 {
        let total = self.device.total_bytes.saturating_add_signed(self.spare_bytes);
        let total = total.clamp(1, 1 << 56);
        (total + total / 8).next_multiple_of(page_bytes)
    }

    /// Addresses for a new segment: the recorded ones if there are any, else below all others.
    pub fn addresses(&mut self, bytes: u64) -> u64 {
        let below = self.lowest_address.wrapping_sub(bytes.next_multiple_of(GRANULE_BYTES));
        let address = self.hint.take().unwrap_or(below);
        self.lowest_address = self.lowest_address.min(address);
        address
    }

    pub fn reserve(&mut self, extent: Extent) {
        self.held_bytes = self.held_bytes.saturating_add(extent.size_bytes);
        self.lowest_address = self.lowest_address.min(extent.address);
        self.count(DriverCall::Reserve(extent));
    }

    pub fn release(&mut self, extent: Extent) {
        self.held_bytes = self.held_bytes.saturating_sub(extent.size_bytes);
        self.count(DriverCall::Release(extent));
    }

    fn count(&mut self, call: DriverCall) {
        self.calls += 1;
        if let Some(journal) = &mut self.journal {
            journal.push(call);
        }
    }
}
