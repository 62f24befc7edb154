//! Block sizes, which no history entry gives. They follow from the allocator's settings, and this
//! works out which settings a snapshot was made under.

use poolscope_schema::Flags;
use poolscope_schema::note::{Block, Segment};

use super::device::{Device, History};
use super::entries::Action;
use crate::pytorch_settings::{
    ASCEND_PADDING_BYTES, DEFAULT_LARGE_SEGMENT_BYTES, SMALL_REQUEST_BYTES, Settings,
};

#[derive(Debug, Clone)]
pub enum Sizing {
    Caching(Box<Settings>),
    /// The allocator of pinned host memory, in which a block is a whole segment.
    Pinned,
}

impl Sizing {
    pub fn of_gpu(stated: &[(String, String)], device: &Device, history: History) -> Sizing {
        let mut plain = Settings::recorded(stated).unwrap_or_default();
        // The setting is the one at the end, and may have come too late to matter.
        plain.expandable_segments &= device.segments.iter().any(|s| s.flags.has(Flags::EXPANDABLE));
        let padded = Settings { padding_bytes: ASCEND_PADDING_BYTES, ..plain.clone() };

        // The file does not name its hardware. The blocks that it lists show the padding, and so
        // does the distance between two allocations in a row.
        let listed = device.blocks.iter().map(|block| (block.size_bytes, block.block_bytes));
        let entries = || history.iter().take(1 << 20).map(|(_, entry)| entry);
        let in_a_row = entries()
            .zip(entries().skip(1))
            .filter(|(first, second)| {
                first.action == Action::Alloc && second.action == Action::Alloc
            })
            .map(|(first, second)| (first.size_bytes, second.address.wrapping_sub(first.address)));
        let (mut for_plain, mut for_padded) = (0u64, 0u64);
        for (request, taken) in listed.chain(in_a_row) {
            let (without, with) = (plain.round(request), padded.round(request));
            for_plain += u64::from(taken == without && taken != with);
            for_padded += u64::from(taken == with && taken != without);
        }
        let settings = if for_padded > 8 * for_plain { padded } else { plain };
        let settings = if stated.is_empty() { fitted(settings, &device.blocks) } else { settings };
        Sizing::Caching(Box::new(settings))
    }

    pub fn allocator(&self) -> &'static str {
        match self {
            Sizing::Pinned => "pytorch-pinned",
            Sizing::Caching(settings) if settings.padding_bytes == 0 => "pytorch-caching",
            Sizing::Caching(_) => "pytorch-caching-npu",
        }
    }

    #[inline]
    pub fn rounded(&self, request_bytes: u64) -> u64 {
        match self {
            Sizing::Caching(settings) => settings.round(request_bytes),
            Sizing::Pinned => request_bytes,
        }
    }

    /// False if the block is the rounded request wherever it lies.
    #[inline]
    pub fn may_keep_tail(&self, rounded_bytes: u64) -> bool {
        match self {
            Sizing::Caching(settings) => settings.may_keep_tail(rounded_bytes),
            Sizing::Pinned => true,
        }
    }

    /// The block that is cut for a request from `room_bytes` of free memory in `segment`.
    pub fn block(&self, rounded_bytes: u64, room_bytes: u64, segment: &Segment) -> u64 {
        match self {
            _ if segment.flags.has(Flags::EXPANDABLE) || !self.may_keep_tail(rounded_bytes) => {
                rounded_bytes
            }
            Sizing::Caching(settings) => settings.share(rounded_bytes, room_bytes),
            Sizing::Pinned => room_bytes.max(rounded_bytes),
        }
    }
}

/// Before PyTorch 2.3 a snapshot has no settings, but its blocks can betray two of them.
fn fitted(plain: Settings, blocks: &[Block]) -> Settings {
    let explains = |settings: &Settings| {
        blocks.iter().all(|block| match settings.round(block.size_bytes) {
            rounded @ ..=SMALL_REQUEST_BYTES => block.block_bytes == rounded,
            rounded => block.block_bytes >= rounded,
        })
    };
    let divided = |n| Settings { roundup_divisions: [n; _], ..plain.clone() };
    let settings =
        [0, 2, 4, 8, 16, 32, 64].map(divided).into_iter().find(explains).unwrap_or(plain);
    // Only an oversize block keeps a long tail, so the limit is at most the least of those.
    let sizes = blocks.iter().map(|block| (settings.round(block.size_bytes), block.block_bytes));
    let oversize = sizes.filter(|&(rounded, block)| {
        rounded >= DEFAULT_LARGE_SEGMENT_BYTES
            && block.saturating_sub(rounded) > SMALL_REQUEST_BYTES
    });
    Settings { max_split_bytes: oversize.map(|(rounded, _)| rounded).min(), ..settings }
}
