//! Changes a trace where checksums and compression would otherwise stop a fuzzer.

use poolscope::schema::record::{self, FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};

use crate::dice::Edit;

/// A summary, an unpacked column with its number, or another record's unpacked payload.
struct Part {
    kind: RecordKind,
    column: Option<u8>,
    bytes: Vec<u8>,
}

/// `trace`, which must be intact, with each edit made in one of its parts.
pub fn edited(trace: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut parts = parts(&trace[FILE_HEADER_BYTES..]);
    for edit in edits {
        let index = edit.part(parts.len());
        edit.apply(&mut parts[index].bytes);
    }
    let mut out = trace[..FILE_HEADER_BYTES].to_vec();
    for record in parts.chunk_by(|_, next| next.column.is_some()) {
        record::append(&mut out, record[0].kind, |out| record.iter().for_each(|p| p.append(out)));
    }
    out
}

impl Part {
    fn append(&self, out: &mut Vec<u8>) {
        let packed = || zstd::bulk::compress(&self.bytes, 1).unwrap();
        let frame = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
        out.extend(self.column);
        out.extend(match self.kind {
            _ if self.column.is_some() => frame(&packed()),
            RecordKind::CHUNK | RecordKind::OUTLINE => frame(&self.bytes),
            RecordKind::PACKED_NOTES => packed(),
            _ => self.bytes.clone(),
        });
    }
}

fn parts(mut records: &[u8]) -> Vec<Part> {
    let unpacked = |bytes: &[u8]| zstd::decode_all(bytes).unwrap();
    let mut parts = Vec::new();
    while let Ok(Header { kind, payload_bytes, .. }) = Header::parse(records) {
        let mut payload;
        (payload, records) = records[RECORD_HEADER_BYTES..].split_at(payload_bytes);
        let bytes = match kind {
            RecordKind::CHUNK | RecordKind::OUTLINE => take_frame(&mut payload).to_vec(),
            RecordKind::PACKED_NOTES => unpacked(std::mem::take(&mut payload)),
            _ => std::mem::take(&mut payload).to_vec(),
        };
        parts.push(Part { kind, column: None, bytes });
        while let Some(&number) = payload.split_off_first() {
            let bytes = unpacked(take_frame(&mut payload));
            parts.push(Part { kind, column: Some(number), bytes });
        }
    }
    parts
}

fn take_frame<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let frame;
    (frame, *bytes) = rest.split_at(u32::from_le_bytes(*length) as usize);
    frame
}
