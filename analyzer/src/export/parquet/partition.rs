//! Where a trace's files go: `TABLE/run=RUN/host=HOST/rank=RANK/TRACE.parquet`.

use std::path::PathBuf;

use crate::trace::Trace;

/// Hive's spelling of null, which Spark and DuckDB both read.
const UNKNOWN: &str = "__HIVE_DEFAULT_PARTITION__";
/// File systems take names of 255 bytes, and an escaped byte takes three.
const MOST_VALUE_BYTES: usize = 72;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partition {
    directories: PathBuf,
    /// Names the trace in every table. It is the same each time that the trace is exported, so a
    /// second export replaces the first, and it differs between the traces of a fleet.
    pub key: String,
}

impl Partition {
    /// `run` overrides the trace's own run id. One that has none is a run by itself.
    pub fn of(trace: &Trace, run: Option<&str>) -> Partition {
        let (process, path) = (&trace.meta().process, trace.path());
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let identity = match process.trace_id {
            0 => {
                format!("{:?} {:?}", path.canonicalize().as_deref().unwrap_or(path), trace.whole())
            }
            id => format!("{id} {stem}"),
        };
        // Readers pass over files whose names begin with a dot or an underscore.
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        let name: String = stem.chars().take(MOST_VALUE_BYTES).map(plain).collect();
        let own_run = Some(process.run_id.as_str()).filter(|id| !id.is_empty());
        let rank = process.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let values =
            [("run", run.or(own_run).unwrap_or(&stem)), ("host", &process.host), ("rank", &rank)];
        Partition {
            directories: values
                .iter()
                .map(|(key, value)| format!("{key}={}", escape(value)))
                .collect(),
            key: format!("{name}-{:08x}", checksum(&identity)),
        }
    }

    /// Relative to the export's directory.
    pub fn file(&self, table: &str) -> PathBuf {
        PathBuf::from(table).join(&self.directories).join(format!("{}.parquet", self.key))
    }
}

fn checksum(text: &str) -> u32 {
    let mut sum = flate2::Crc::new();
    sum.update(text.as_bytes());
    sum.sum()
}

fn escape(value: &str) -> String {
    if value.is_empty() {
        return UNKNOWN.to_owned();
    }
    let cut = (0..=MOST_VALUE_BYTES.min(value.len())).rfind(|&at| value.is_char_boundary(at));
    let (kept, rest) = value.split_at(cut.unwrap_or(0));
    let byte = |byte: u8| match byte {
        b'-' | b'_' | b'.' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let ending = (!rest.is_empty()).then(|| format!("-{:08x}", checksum(rest)));
    kept.bytes().map(byte).chain(ending).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_one_short_directory_name() {
        assert_eq!(escape("../a b=é"), "..%2Fa%20b%3D%C3%A9");
        assert_eq!(escape(""), UNKNOWN);
        let [first, second] = ["a", "b"].map(|end| escape(&("é".repeat(300) + end)));
        assert!(first != second && first.len() < 240);
    }
}
