//! What one job's PyTorch takes as settings. An unknown key stops it at start-up, so a fix must
//! have only keys that its version and its platform accept.

use poolscope_schema::fact::Allocator;
use poolscope_schema::note::Pool;

use super::caching::{Settings, TieBreak};
use crate::input::is_windows_path;
use crate::pytorch_settings::unmodelled_items;
use crate::trace::Trace;

const CUDA_VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";
const HIP_VARIABLE: &str = "PYTORCH_HIP_ALLOC_CONF";
const COMMON_VARIABLE: &str = "PYTORCH_ALLOC_CONF";

type Version = (u32, u32);
const EXPANDABLE_SINCE: Version = (2, 1);
const NON_SPLIT_ROUNDING_SINCE: Version = (2, 6);
const FRACTION_SINCE: Version = (2, 10);
/// 2.9 knows this variable, but its GPU allocator does not read it.
const COMMON_VARIABLE_SINCE: Version = (2, 10);

#[derive(Debug, Clone)]
pub struct Dialect {
    /// The job's version, or for a snapshot the oldest that could have written it.
    version: Option<Version>,
    is_exact: bool,
    is_windows: bool,
    /// The variable to set.
    variable: &'static str,
    /// The program set its memory fraction by a call, which no variable overrides.
    pub fraction_is_fixed: bool,
    /// What the job ran under: the variable that counted, and the allocator's own word.
    pub stated: Vec<(String, String)>,
    /// Only a variable says so, and an older PyTorch would have ignored it.
    pub is_doubtful: bool,
    pub remarks: Vec<String>,
}

impl Dialect {
    pub fn of(trace: &Trace, pool: &Pool) -> Dialect {
        let (meta, process) = (trace.meta(), &trace.meta().process);
        let text = value(&process.versions, "pytorch");
        let version = text.and_then(parse_version);
        let is_exact = text.is_some_and(|text| !text.starts_with('>'));
        let ignores_common = is_exact && version.is_some_and(|own| own < COMMON_VARIABLE_SINCE);

        let variables = [CUDA_VARIABLE, HIP_VARIABLE, COMMON_VARIABLE];
        let first_set = |list| variables.into_iter().find(|name| value(list, name).is_some());
        let list = if pool.settings.is_empty() { &process.environment } else { &pool.settings };
        let counted = first_set(list).filter(|&name| !(ignores_common && name == COMMON_VARIABLE));
        let is_stated = |(key, _): &&(String, String)| {
            counted == Some(&key[..])
                || !(pool.settings.is_empty() || variables.contains(&&key[..]))
        };
        let stated: Vec<_> = list.iter().filter(is_stated).cloned().collect();

        let has = |key| value(&pool.settings, key).is_some();
        let was_set = |name| has(name) || value(&process.environment, name).is_some();
        let is_ascend = meta.description(pool.id).allocator == Allocator::PytorchCachingAscend;
        let is_windows = value(&process.versions, "os") == Some("Windows");
        let mut remarks = Vec::new();
        if let Some(text) = text.filter(|_| ignores_common && was_set(COMMON_VARIABLE)) {
            remarks.push(format!(
                "PyTorch {text} ignored {COMMON_VARIABLE}; before 2.10 it reads only {CUDA_VARIABLE}"
            ));
        }
        if meta.frames.values().any(|frame| is_windows_path(&frame.file)) {
            let what = "PyTorch on Windows has no expandable segments";
            remarks.push(match is_windows {
                true => format!("{what}, so they were not tried"),
                false => format!("the stacks have Windows paths, and {what}"),
            });
        }
        Dialect {
            version,
            is_exact,
            is_windows,
            variable: match counted {
                _ if is_ascend => "PYTORCH_NPU_ALLOC_CONF",
                Some(CUDA_VARIABLE) if value(&process.environment, CUDA_VARIABLE).is_some() => {
                    CUDA_VARIABLE
                }
                _ if was_set(HIP_VARIABLE) => HIP_VARIABLE,
                _ => CUDA_VARIABLE,
            },
            fraction_is_fixed: has("set_per_process_memory_fraction"),
            is_doubtful: counted == Some(COMMON_VARIABLE) && version.is_none(),
            stated,
            remarks,
        }
    }

    /// Every rule for ties, with that of the job's version first.
    pub fn tie_breaks(&self) -> [TieBreak; 3] {
        let own = match self.version.filter(|_| self.is_exact) {
            Some((2, 12)) => TieBreak::OldestBlock,
            Some(version) if version < (2, 12) => TieBreak::LowestAddress,
            _ => TieBreak::OldestSegment,
        };
        let mut all = TieBreak::ALL;
        all.sort_by_key(|&rule| rule != own);
        all
    }

    /// True if this PyTorch is known to take every key that `settings` add to the `recorded` ones.
    pub fn accepts(&self, settings: &Settings, recorded: &Settings) -> bool {
        let since = |version| self.version >= Some(version);
        let expands = !self.is_windows && (self.version.is_none() || since(EXPANDABLE_SINCE));
        type IsSet = fn(&Settings) -> bool;
        let keys: [(IsSet, bool); 3] = [
            (|own| own.expandable_segments, expands),
            (|own| own.max_non_split_rounding_bytes.is_some(), since(NON_SPLIT_ROUNDING_SINCE)),
            (|own| own.memory_fraction.is_some(), since(FRACTION_SINCE)),
        ];
        keys.into_iter().all(|(uses, is_known)| is_known || uses(recorded) || !uses(settings))
            && settings.check().is_ok()
    }

    /// The settings as this PyTorch takes them, with the user's keys that no replay changes.
    pub fn conf(&self, settings: &Settings, recorded: &Settings) -> String {
        let by_variable = |own: &Settings| own.memory_fraction.filter(|_| !self.fraction_is_fixed);
        let modelled = Settings { memory_fraction: by_variable(settings), ..settings.clone() };
        let mut items = vec![modelled.to_string()];
        items.retain(|item| item != "default");
        if by_variable(recorded).is_some() && modelled.memory_fraction.is_none() {
            items.push("per_process_memory_fraction:1.0".to_owned());
        }
        let strings = self.stated.iter().filter(|(key, _)| key.ends_with("ALLOC_CONF"));
        items.extend(strings.flat_map(|(_, text)| unmodelled_items(text)));
        if items.is_empty() { "default".to_owned() } else { items.join(",") }
    }

    /// A line that sets a [`Dialect::conf`], for a POSIX shell or for PowerShell.
    pub fn line(&self, conf: &str) -> String {
        let variable = self.variable;
        match conf {
            "default" if self.is_windows => format!("$env:{variable}=$env:{COMMON_VARIABLE}=$null"),
            "default" => format!("unset {variable} {COMMON_VARIABLE}"),
            _ if self.is_windows => format!("$env:{variable}='{conf}'"),
            _ if conf.contains(['[', ']', '>']) => format!("export {variable}='{conf}'"),
            _ => format!("export {variable}={conf}"),
        }
    }
}

fn value<'a>(list: &'a [(String, String)], key: &str) -> Option<&'a str> {
    list.iter().find(|(own, _)| own == key).map(|(_, value)| &value[..])
}

/// Of `2.9.1+cu128` or `>=2.5`.
fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.trim_start_matches(">=").split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
