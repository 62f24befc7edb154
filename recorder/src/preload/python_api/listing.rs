//! Writes an allocator's own list of its segments and blocks as a checkpoint.

use poolscope_schema::note::{Block, Checkpoint, CheckpointReason, Segment};
use poolscope_schema::{Flags, PoolId};

use super::calls::recording;
use crate::preload::torch::trace_state::private_pool_id;
use crate::writer::Session;

/// So many fit in one note of the smallest spool.
const ROWS_PER_NOTE: usize = 150;
const UNKNOWN: u64 = u64::MAX;

/// A segment, or a live block.
#[repr(C)]
struct Row {
    is_segment: u64,
    address: u64,
    bytes: u64,
    requested_bytes: u64,
    flags: u64,
    stream: u64,
    private_pool: [u64; 2],
}

/// # Safety
/// `rows` must point at `count` rows.
#[unsafe(no_mangle)]
unsafe extern "C" fn poolscope_v1_listing(
    pool: u8,
    is_opening: bool,
    rows: *const Row,
    count: usize,
) {
    // SAFETY: the caller's promise.
    let rows = unsafe { std::slice::from_raw_parts(rows, count) };
    let reason = if is_opening { CheckpointReason::Opening } else { CheckpointReason::Snapshot };
    recording(|session, _| {
        for (number, rows) in rows.chunks(ROWS_PER_NOTE).enumerate() {
            let mut part = Checkpoint { pool: PoolId(pool), reason, ..Default::default() };
            rows.iter().for_each(|row| row.add_to(&mut part, session));
            session.checkpoint(part, number > 0);
        }
    });
}

impl Row {
    fn add_to(&self, part: &mut Checkpoint, session: &Session) {
        let (address, flags) = (self.address, Flags(self.flags as u8));
        let stream = Some(self.stream).filter(|&stream| stream != UNKNOWN);
        if self.is_segment != 0 {
            let (size_bytes, private_pool) =
                (self.bytes, private_pool_id(session, self.private_pool));
            part.segments.push(Segment {
                address,
                size_bytes,
                flags,
                seq: None,
                stream,
                private_pool,
            });
        } else {
            let (size_bytes, block_bytes) = (self.requested_bytes, self.bytes);
            part.blocks.push(Block {
                address,
                size_bytes,
                block_bytes,
                flags,
                stream,
                ..Default::default()
            });
        }
    }
}
