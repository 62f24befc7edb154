//! Block sizes, which no history entry gives: the caching allocator's rules for rounding a request
//! and for splitting a free block, under the snapshot's settings.

use poolscope_schema::Flags;
use poolscope_schema::note::{Block, Segment};

use super::device::{Device, History};
use super::entries::Action;

const MIB: u64 = 1 << 20;
const MIN_BLOCK_BYTES: u64 = 512;
/// The largest block of the small pool, and the largest tail that a large block keeps.
pub const SMALL_BYTES: u64 = MIB;
pub const SMALL_SEGMENT_BYTES: u64 = 2 * MIB;
pub const LARGE_PAGE_BYTES: u64 = 20 * MIB;
/// What Ascend's allocator adds to each request.
const NPU_PADDING_BYTES: u64 = 32;

#[derive(Debug, Clone, Copy)]
pub struct Sizing {
    padding_bytes: u64,
    /// By the request's power of two, from 1 MiB up.
    divisions: [u64; 16],
    max_split_bytes: u64,
    /// With expandable segments on, blocks of ordinary segments are split finely too.
    always_splits: bool,
    /// The pinned host allocator: a block is a whole segment.
    never_splits: bool,
}

impl Sizing {
    pub fn of_pinned_host() -> Sizing {
        Sizing { never_splits: true, ..Sizing::from_settings(&[]) }
    }

    pub fn of_gpu(settings: &[(String, String)], device: &Device, history: History) -> Sizing {
        let mut plain = Sizing::from_settings(settings);
        // The setting is the one at the end, and may have come too late to matter.
        plain.always_splits &= device.segments.iter().any(|s| s.flags.has(Flags::EXPANDABLE));
        let padded = Sizing { padding_bytes: NPU_PADDING_BYTES, ..plain };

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
            let (without, with) = (plain.rounded(request), padded.rounded(request));
            for_plain += u64::from(taken == without && taken != with);
            for_padded += u64::from(taken == with && taken != without);
        }
        let sizing = if for_padded > 8 * for_plain { padded } else { plain };
        if settings.is_empty() { sizing.fitted_to(&device.blocks) } else { sizing }
    }

    /// Before PyTorch 2.3 a snapshot has no settings, but its blocks can betray two of them.
    fn fitted_to(self, blocks: &[Block]) -> Sizing {
        let explains = |sizing: &Sizing| {
            blocks.iter().all(|block| match sizing.rounded(block.size_bytes) {
                rounded @ ..=SMALL_BYTES => block.block_bytes == rounded,
                rounded => block.block_bytes >= rounded,
            })
        };
        let mut candidates =
            [0, 2, 4, 8, 16, 32, 64].into_iter().map(|n| Sizing { divisions: [n; 16], ..self });
        let sizing = candidates.find(explains).unwrap_or(self);
        // Only an oversize block keeps a long tail, so the limit is at most the least of those.
        let sizes =
            blocks.iter().map(|block| (sizing.rounded(block.size_bytes), block.block_bytes));
        let oversize = sizes.filter(|&(rounded, block)| {
            rounded >= LARGE_PAGE_BYTES && block.saturating_sub(rounded) > SMALL_BYTES
        });
        let max_split_bytes = oversize.map(|(rounded, _)| rounded).min().unwrap_or(u64::MAX);
        Sizing { max_split_bytes, ..sizing }
    }

    fn from_settings(settings: &[(String, String)]) -> Sizing {
        let setting = |key: &str| settings.iter().find(|s| s.0 == key).map_or("", |s| &s.1);
        let mut divisions = [0; 16];
        for (mib, count) in
            setting("roundup_power2_divisions").split(',').filter_map(|pair| pair.split_once(':'))
        {
            if let (Ok(mib @ 1..=32768), Ok(count)) = (mib.parse::<u64>(), count.parse()) {
                divisions[mib.ilog2() as usize] = count;
            }
        }
        Sizing {
            padding_bytes: 0,
            divisions,
            // Unlimited is written as -1.
            max_split_bytes: setting("max_split_size").parse().unwrap_or(u64::MAX),
            always_splits: setting("expandable_segments") == "True",
            never_splits: false,
        }
    }

    pub fn allocator(&self) -> &'static str {
        match self {
            Sizing { never_splits: true, .. } => "pytorch-pinned",
            Sizing { padding_bytes: 0, .. } => "pytorch-caching",
            _ => "pytorch-caching-npu",
        }
    }

    #[inline]
    pub fn rounded(&self, request_bytes: u64) -> u64 {
        if self.never_splits {
            return request_bytes;
        }
        let bytes = request_bytes.saturating_add(self.padding_bytes).max(MIN_BLOCK_BYTES);
        let divisions = self.divisions[(bytes.ilog2().clamp(20, 35) - 20) as usize];
        let is_divided = divisions > 1 && bytes > MIN_BLOCK_BYTES.saturating_mul(divisions);
        let unit = if is_divided { (1 << bytes.ilog2()) / divisions } else { MIN_BLOCK_BYTES };
        bytes.checked_next_multiple_of(unit).unwrap_or(bytes)
    }

    /// False if the block is the rounded request wherever it lies.
    #[inline]
    pub fn may_keep_tail(&self, rounded_bytes: u64) -> bool {
        self.never_splits || (rounded_bytes > SMALL_BYTES && !self.always_splits)
    }

    /// The block that is cut for a request from `room_bytes` of free memory in `segment`.
    pub fn block(&self, rounded_bytes: u64, room_bytes: u64, segment: &Segment) -> u64 {
        let keeps_tail = self.may_keep_tail(rounded_bytes)
            && !segment.flags.has(Flags::EXPANDABLE)
            && (self.never_splits
                || rounded_bytes >= self.max_split_bytes
                || room_bytes.saturating_sub(rounded_bytes) <= SMALL_BYTES);
        if keeps_tail { room_bytes.max(rounded_bytes) } else { rounded_bytes }
    }
}
