//! What to record and where, and how that travels to other processes in environment variables.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

use crate::sys;

/// Which allocations carry a call stack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Stacks {
    Off,
    /// About one for every 64 KiB allocated. Events and totals stay exact.
    #[default]
    Sampled,
    All,
}

/// Which pools to record. All but `None` include those that the program reports itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pools {
    /// The heap until a framework's tensors appear, then those instead.
    #[default]
    Auto,
    Heap,
    Tensors,
    HeapAndTensors,
    /// Only samples and marks.
    None,
}

impl Pools {
    const NAMES: [(&str, Pools); 6] = [
        ("auto", Pools::Auto),
        ("heap", Pools::Heap),
        ("tensors", Pools::Tensors),
        ("heap,tensors", Pools::HeapAndTensors),
        ("tensors,heap", Pools::HeapAndTensors),
        ("none", Pools::None),
    ];

    pub(crate) fn has_tensors(self) -> bool {
        !matches!(self, Pools::Heap | Pools::None)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Where traces go. It is made if it is missing.
    pub directory: PathBuf,
    pub stacks: Stacks,
    pub pools: Pools,
    /// Also keeps the streams, request sizes and segments of PyTorch's GPU pools.
    pub exact: bool,
    /// The most that the recording may keep on disk, spools included.
    pub max_bytes: u64,
    pub labels: Vec<(String, String)>,
    /// Keeps spools here instead of beside the traces. By default that happens only where the
    /// traces are on a network file system.
    pub spool_directory: Option<PathBuf>,
    /// Processes of one run on one host share a sealer and a budget.
    pub(crate) run_id: String,
    /// The `poolscope` executable that seals from outside. Without one, a thread does.
    pub(crate) sealer: Option<PathBuf>,
}

pub(crate) const DIRECTORY: &str = "POOLSCOPE_DIR";
const STACKS: &str = "POOLSCOPE_STACKS";
const POOLS: &str = "POOLSCOPE_POOLS";
const EXACT: &str = "POOLSCOPE_EXACT";
const MAX_BYTES: &str = "POOLSCOPE_MAX_BYTES";
const LABELS: &str = "POOLSCOPE_LABELS";
const SPOOL_DIRECTORY: &str = "POOLSCOPE_SPOOL_DIR";
const RUN: &str = "POOLSCOPE_RUN";
const SEALER: &str = "POOLSCOPE_SEALER";

impl Options {
    pub const DEFAULT_MAX_BYTES: u64 = 1 << 30;
    /// A smaller budget is raised to this.
    pub const LEAST_MAX_BYTES: u64 = 1 << 20;

    pub fn new(directory: impl Into<PathBuf>) -> Options {
        Options {
            directory: directory.into(),
            stacks: Stacks::default(),
            pools: Pools::default(),
            exact: false,
            max_bytes: Options::DEFAULT_MAX_BYTES,
            labels: Vec::new(),
            spool_directory: sys::variable(SPOOL_DIRECTORY).map(PathBuf::from),
            run_id: format!("{:08x}", sys::random() as u32),
            sealer: None,
        }
    }

    /// The options that the environment asks for, if it asks for a recording. A value that cannot
    /// be understood leaves the default, because there is nobody to tell.
    pub(crate) fn from_environment() -> Option<Options> {
        let text = |name| sys::variable(name).and_then(|value| value.into_string().ok());
        let defaults = Options::new(std::path::absolute(sys::variable(DIRECTORY)?).ok()?);
        Some(Options {
            stacks: text(STACKS).and_then(|value| value.parse().ok()).unwrap_or_default(),
            pools: text(POOLS).and_then(|value| value.parse().ok()).unwrap_or_default(),
            exact: text(EXACT).is_some_and(|value| value == "1"),
            max_bytes: text(MAX_BYTES)
                .and_then(|value| value.parse().ok())
                .unwrap_or(defaults.max_bytes),
            labels: decode_labels(&text(LABELS).unwrap_or_default()),
            run_id: text(RUN).unwrap_or(defaults.run_id.clone()),
            sealer: sys::variable(SEALER).map(PathBuf::from),
            ..defaults
        })
    }

    /// What [`Options::from_environment`] reads. Empty values override inherited ones.
    pub(crate) fn variables(&self) -> Vec<(&'static str, OsString)> {
        let stacks = match self.stacks {
            Stacks::Off => "off",
            Stacks::Sampled => "sampled",
            Stacks::All => "all",
        };
        let pools = Pools::NAMES.into_iter().find(|&(_, pools)| pools == self.pools);
        vec![
            (DIRECTORY, self.directory.clone().into()),
            (RUN, self.run_id.clone().into()),
            (SEALER, self.sealer.clone().unwrap_or_default().into()),
            (STACKS, stacks.into()),
            (POOLS, pools.map_or("", |(name, _)| name).into()),
            (EXACT, if self.exact { "1" } else { "" }.into()),
            (MAX_BYTES, self.max_bytes.to_string().into()),
            (LABELS, encode_labels(&self.labels).into()),
            (SPOOL_DIRECTORY, self.spool_directory.clone().unwrap_or_default().into()),
        ]
    }
}

impl FromStr for Stacks {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Stacks, Self::Err> {
        match text {
            "off" => Ok(Stacks::Off),
            "sampled" => Ok(Stacks::Sampled),
            "all" => Ok(Stacks::All),
            _ => Err("expected off, sampled or all"),
        }
    }
}

impl FromStr for Pools {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Pools, Self::Err> {
        let found = Pools::NAMES.into_iter().find(|&(name, _)| name == text);
        found.map(|(_, pools)| pools).ok_or("expected auto, none, heap, tensors or heap,tensors")
    }
}

/// `key=value,key=value`, with these characters escaped as in a URL.
const ESCAPES: [(&str, &str); 4] = [("%", "%25"), (",", "%2C"), ("=", "%3D"), ("\n", "%0A")];

fn encode_labels(labels: &[(String, String)]) -> String {
    let escape = |text: &str| {
        ESCAPES.iter().fold(text.to_owned(), |text, (plain, code)| text.replace(plain, code))
    };
    labels
        .iter()
        .map(|(key, value)| format!("{}={}", escape(key), escape(value)))
        .collect::<Vec<_>>()
        .join(",")
}

fn decode_labels(text: &str) -> Vec<(String, String)> {
    let unescape = |text: &str| {
        ESCAPES.iter().rfold(text.to_owned(), |text, (plain, code)| text.replace(code, plain))
    };
    text.split(',')
        .filter_map(|label| label.split_once('='))
        .map(|(key, value)| (unescape(key), unescape(value)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_survive_the_environment() {
        let labels = [("a,b", "x=1\n%2C"), ("model", "")]
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(decode_labels(&encode_labels(&labels)), labels);
    }
}
