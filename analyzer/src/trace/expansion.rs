//! Keeps a small file from unpacking to more notes than memory holds.

use poolscope_schema::record::{MAX_PAYLOAD_BYTES, RecordKind};
use zstd::zstd_safe::get_frame_content_size;

use crate::limits::{EXPANSION_GRACE_BYTES, EXPANSION_RATIO};

/// The sizes of the packed notes that were admitted so far.
#[derive(Default)]
pub struct Expansion {
    packed_bytes: u64,
    unpacked_bytes: u64,
}

impl Expansion {
    /// Counts a record of notes, or says why it must be left out.
    pub fn admit(&mut self, kind: RecordKind, payload: &[u8]) -> Result<(), String> {
        let stated = get_frame_content_size(payload).ok().flatten();
        // A frame with no size, or one too large for any record, is refused when it is decoded.
        let stated = stated.filter(|&bytes| bytes <= MAX_PAYLOAD_BYTES as u64);
        let (RecordKind::PACKED_NOTES, Some(bytes)) = (kind, stated) else { return Ok(()) };
        let packed_bytes = self.packed_bytes + payload.len() as u64;
        let unpacked_bytes = self.unpacked_bytes + bytes;
        if unpacked_bytes > EXPANSION_GRACE_BYTES.max(packed_bytes * EXPANSION_RATIO) {
            return Err(format!("the notes unpack to over {EXPANSION_RATIO} times their size"));
        }
        *self = Expansion { packed_bytes, unpacked_bytes };
        Ok(())
    }
}
