//! What to record and where, and how that travels to other processes in environment variables.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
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

/// How the heap is recorded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeapMode {
    /// Exact. Under [`Pools::Auto`] it turns light when a framework's tensors appear.
    #[default]
    Auto,
    /// Every allocation and free, also beside tensors.
    Exact,
    /// Only sampled blocks, large blocks and failures. Totals and call sites are estimates.
    Light,
}

impl HeapMode {
    const NAMES: [(&str, HeapMode); 3] =
        [("auto", HeapMode::Auto), ("exact", HeapMode::Exact), ("light", HeapMode::Light)];
}

/// Which pools to record. All but `None` include those that the program reports itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pools {
    /// The heap, and a framework's tensors once they appear.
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
    pub heap: HeapMode,
    /// The mean number of bytes between the samples of a light heap. By default it is 512 KiB, and
    /// 64 KiB or less where the heap turns light beside tensors.
    pub heap_interval_bytes: Option<u64>,
    /// Also keeps the streams, request sizes and segments of PyTorch's GPU pools.
    pub exact: bool,
    /// The most that the recording may keep on disk, spools included.
    pub max_bytes: u64,
    pub labels: Vec<(String, String)>,
    /// Keeps spools here instead of beside the traces. By default that happens only where the
    /// traces are on a network file system.
    pub spool_directory: Option<PathBuf>,
    /// Puts the recording's variables back for a child whose launcher has removed them.
    pub follows_children: bool,
    /// Processes of one run on one host share a sealer and a budget.
    pub(crate) run_id: String,
    /// The `poolscope` executable that seals from outside. Without one, a thread does.
    pub(crate) sealer: Option<PathBuf>,
    pub(crate) key: Option<Key>,
    /// The budget of all the runs in the directory, which a sealer outside the process keeps.
    pub(crate) max_directory_bytes: Option<u64>,
}

/// What shows the sealer that a process of another user belongs to the run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    /// The user who began the recording.
    pub owner: u32,
    pub secret: u128,
}

impl Key {
    pub fn new() -> std::io::Result<Key> {
        let mut bytes = [0; _];
        std::io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes)?;
        Ok(Key { owner: sys::user_id(), secret: u128::from_le_bytes(bytes) })
    }

    fn parse(text: &str) -> Option<Key> {
        let (owner, secret) = text.split_once('-')?;
        Some(Key { owner: owner.parse().ok()?, secret: u128::from_str_radix(secret, 16).ok()? })
    }
}

/// How the preload library's file name begins.
pub(crate) const LIBRARY_PREFIX: &str = "libpoolscope-";

pub(crate) const DIRECTORY: &str = "POOLSCOPE_DIR";
const STACKS: &str = "POOLSCOPE_STACKS";
const POOLS: &str = "POOLSCOPE_POOLS";
const HEAP: &str = "POOLSCOPE_HEAP";
const HEAP_INTERVAL: &str = "POOLSCOPE_HEAP_INTERVAL";
const EXACT: &str = "POOLSCOPE_EXACT";
const MAX_BYTES: &str = "POOLSCOPE_MAX_BYTES";
const MAX_DIRECTORY_BYTES: &str = "POOLSCOPE_MAX_DIR_BYTES";
const LABELS: &str = "POOLSCOPE_LABELS";
const SPOOL_DIRECTORY: &str = "POOLSCOPE_SPOOL_DIR";
const RUN: &str = "POOLSCOPE_RUN";
const SEALER: &str = "POOLSCOPE_SEALER";
const NO_FOLLOW: &str = "POOLSCOPE_NO_FOLLOW";
const KEY: &str = "POOLSCOPE_KEY";

impl Options {
    pub const DEFAULT_MAX_BYTES: u64 = 1 << 30;
    /// A smaller budget is raised to this.
    pub const LEAST_MAX_BYTES: u64 = 1 << 20;
    /// An interval outside these is moved to the nearest.
    pub const HEAP_INTERVALS: std::ops::RangeInclusive<u64> = 1 << 10..=1 << 30;

    pub fn new(directory: impl Into<PathBuf>) -> Options {
        Options {
            directory: directory.into(),
            stacks: Stacks::default(),
            pools: Pools::default(),
            heap: HeapMode::default(),
            heap_interval_bytes: None,
            exact: false,
            max_bytes: Options::DEFAULT_MAX_BYTES,
            labels: Vec::new(),
            spool_directory: sys::variable(SPOOL_DIRECTORY).map(PathBuf::from),
            run_id: format!("{:08x}", sys::random() as u32),
            follows_children: true,
            sealer: None,
            key: None,
            max_directory_bytes: None,
        }
    }

    /// The interval of this recording's light heap, if it gets one.
    pub(crate) fn sample_interval_bytes(&self) -> u64 {
        // A training job's heap is quiet, so it can afford more samples.
        let usual = if self.heap == HeapMode::Light { 512 << 10 } else { 64 << 10 };
        let (least, most) = Options::HEAP_INTERVALS.into_inner();
        self.heap_interval_bytes.unwrap_or(usual).clamp(least, most)
    }

    /// The options that the environment asks for, if it asks for a recording. A value that cannot
    /// be understood leaves the default, because there is nobody to tell.
    pub(crate) fn from_environment() -> Option<Options> {
        let text = |name| sys::variable(name).and_then(|value| value.into_string().ok());
        let defaults = Options::new(std::path::absolute(sys::variable(DIRECTORY)?).ok()?);
        Some(Options {
            stacks: text(STACKS).and_then(|value| value.parse().ok()).unwrap_or_default(),
            pools: text(POOLS).and_then(|value| value.parse().ok()).unwrap_or_default(),
            heap: text(HEAP).and_then(|value| value.parse().ok()).unwrap_or_default(),
            heap_interval_bytes: text(HEAP_INTERVAL).and_then(|value| value.parse().ok()),
            exact: text(EXACT).is_some_and(|value| value == "1"),
            max_bytes: text(MAX_BYTES)
                .and_then(|value| value.parse().ok())
                .unwrap_or(defaults.max_bytes),
            labels: decode_labels(&text(LABELS).unwrap_or_default()),
            run_id: text(RUN).unwrap_or(defaults.run_id.clone()),
            sealer: sys::variable(SEALER).map(PathBuf::from),
            follows_children: text(NO_FOLLOW).is_none_or(|value| value != "1"),
            key: text(KEY).and_then(|value| Key::parse(&value)),
            max_directory_bytes: text(MAX_DIRECTORY_BYTES).and_then(|value| {
                let scope = budget_scope(&text(RUN)?, &defaults.directory);
                value.strip_suffix(&scope)?.parse().ok()
            }),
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
        let heap = HeapMode::NAMES.into_iter().find(|&(_, heap)| heap == self.heap);
        let interval = self.heap_interval_bytes.map(|bytes| bytes.to_string());
        vec![
            (DIRECTORY, self.directory.clone().into()),
            (RUN, self.run_id.clone().into()),
            (SEALER, self.sealer.clone().unwrap_or_default().into()),
            (STACKS, stacks.into()),
            (POOLS, pools.map_or("", |(name, _)| name).into()),
            (HEAP, heap.map_or("", |(name, _)| name).into()),
            (HEAP_INTERVAL, interval.unwrap_or_default().into()),
            (EXACT, if self.exact { "1" } else { "" }.into()),
            (MAX_BYTES, self.max_bytes.to_string().into()),
            (
                MAX_DIRECTORY_BYTES,
                self.max_directory_bytes
                    .map(|bytes| format!("{bytes}{}", budget_scope(&self.run_id, &self.directory)))
                    .unwrap_or_default()
                    .into(),
            ),
            (LABELS, encode_labels(&self.labels).into()),
            (SPOOL_DIRECTORY, self.spool_directory.clone().unwrap_or_default().into()),
            (NO_FOLLOW, if self.follows_children { "" } else { "1" }.into()),
            (
                KEY,
                self.key
                    .map(|key| format!("{}-{:x}", key.owner, key.secret))
                    .unwrap_or_default()
                    .into(),
            ),
        ]
    }
}

/// A directory's budget deletes files, so its variable names the one recording that it is for. It
/// then does nothing where it is left over in a shell, or inherited by another recording.
fn budget_scope(run_id: &str, directory: &Path) -> String {
    format!(":{run_id}:{}", directory.display())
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

impl FromStr for HeapMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<HeapMode, Self::Err> {
        let found = HeapMode::NAMES.into_iter().find(|&(name, _)| name == text);
        found.map(|(_, heap)| heap).ok_or("expected auto, exact or light")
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
