//! Tells an input's format from its first bytes. File names play no part.

use poolscope_schema::record::MAGIC;

use super::fault::{Fault, Result, SNAPSHOT_HELP};
use super::json::{Json, JsonType};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Trace,
    Pickle,
    /// Anything else that could be text, in any encoding.
    Text,
}

const UNPACK: &str = "unpack it first: gzip and zstd are the compressions that poolscope reads";

pub fn of(head: &[u8]) -> Result<Format> {
    let (what, help) = match head {
        [] => return Err(Fault::Empty),
        _ if MAGIC.starts_with(&head[..head.len().min(MAGIC.len())]) => return Ok(Format::Trace),
        [0x80] | [0x80, 2..=9, ..] => return Ok(Format::Pickle),
        [b'(', b'd' | b'l', b'p', b'0' | b'1', b'\n', ..] | [b'}' | b']', b'q', 0 | 1, ..] => (
            "a pickle of protocol 0 or 1",
            "save it again with pickle.dump's default protocol: poolscope reads 2 to 5",
        ),
        [b'P', b'K', 3, 4, ..] if contains(head, b"/data.pkl") => {
            ("a file from torch.save", SNAPSHOT_HELP)
        }
        [b'P', b'K', 3, 4, ..] if contains(head, b"xl/") => {
            ("a spreadsheet", "save the sheet as CSV")
        }
        [b'P', b'K', 3, 4, ..] => ("a zip archive", UNPACK),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("compressed with xz", UNPACK),
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => ("compressed with bzip2", UNPACK),
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => ("a safetensors file", SNAPSHOT_HELP),
        _ if head.get(257..262) == Some(b"ustar") => ("a tar archive", "unpack it first"),
        _ if head.starts_with(b"version https://git-lfs") => {
            ("a Git LFS pointer", "fetch the real file with `git lfs pull`")
        }
        _ => return Ok(Format::Text),
    };
    Err(Fault::OtherFormat { what, help })
}

/// True for text that begins as `poolscope summary --json` does, in whatever order a tool that it
/// passed through has left the keys.
pub fn is_saved_summary(head: &[u8]) -> bool {
    let (mut json, mut key) = (Json::of_slice(head), Vec::new());
    let mut find_traces = || -> Result<bool> {
        if json.shape()? != JsonType::Object {
            return Ok(false);
        }
        json.enter()?;
        while json.next_member(&mut key)? && key != b"traces" {
            json.skip()?;
        }
        Ok(key == b"traces" && json.shape()? == JsonType::Array)
    };
    find_traces().unwrap_or(false) && contains(head, b"\"pools\"")
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}
