//! An allocator with its settings, read as people type them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::library::{self, Family, NotInstalled};
use crate::{Error, Result, units};

const HELP: &str = "give variables such as `MALLOC_ARENA_MAX=1` or `glibc.malloc.mmap_threshold=131072`; \
                    or `jemalloc`, `mimalloc`, `tcmalloc` or a library's path, followed by its own \
                    variables; or `malloc_trim=1s`; or `default`";

pub const GLIBC_VARIABLES: [&str; 8] = [
    "MALLOC_ARENA_MAX",
    "MALLOC_ARENA_TEST",
    "MALLOC_MMAP_MAX_",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
    "MALLOC_TRIM_THRESHOLD_",
    "MALLOC_PERTURB_",
    "MALLOC_CHECK_",
];
/// Each follows `glibc.malloc.`.
pub const GLIBC_TUNABLES: [&str; 13] = [
    "arena_max",
    "arena_test",
    "mmap_max",
    "mmap_threshold",
    "top_pad",
    "trim_threshold",
    "perturb",
    "check",
    "mxfast",
    "tcache_count",
    "tcache_max",
    "tcache_unsorted_limit",
    "hugetlb",
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Conf {
    pub(super) family: Family,
    /// The library that the user named. Without it, the installed one of the family is used.
    pub(super) path: Option<PathBuf>,
    pub(super) variables: Vec<(String, String)>,
    /// The program also calls `malloc_trim(0)` this often.
    pub(super) trim_every_us: Option<u64>,
}

impl Conf {
    pub(super) fn of(family: Family) -> Conf {
        Conf { family, ..Conf::default() }
    }

    /// Sets a variable, or adds to one that is a list of settings.
    pub(super) fn set(&mut self, name: &str, value: &str) {
        let separator = match name {
            "GLIBC_TUNABLES" => Some(":"),
            "MALLOC_CONF" => Some(","),
            _ => None,
        };
        match (self.variables.iter_mut().find(|own| own.0 == name), separator) {
            (Some((_, list)), Some(separator)) => {
                let key = |item: &str| item.split([':', '=']).next().map(str::to_owned);
                let is_kept = |old: &&str| value.split(separator).all(|new| key(new) != key(old));
                let items: Vec<&str> =
                    list.split(separator).filter(is_kept).chain([value]).collect();
                *list = items.join(separator);
            }
            (Some((_, old)), None) => value.clone_into(old),
            (None, _) => self.variables.push((name.to_owned(), value.to_owned())),
        }
    }

    /// With the limit on arenas that the allocator would choose on so many processors.
    pub(super) fn as_on(&self, processors: u32) -> Conf {
        let (mut conf, processors) = (self.clone(), processors.min(1000));
        match self.family {
            _ if self
                .variables
                .iter()
                .any(|own| assignment(own).to_lowercase().contains("arena")) => {}
            // glibc does not count the processors before it has nine arenas.
            Family::Glibc => conf.set("MALLOC_ARENA_MAX", &(8 * processors).max(9).to_string()),
            Family::Jemalloc if processors <= 1 => conf.set("MALLOC_CONF", "narenas:1"),
            Family::Jemalloc => conf.set("MALLOC_CONF", &format!("narenas:{}", 4 * processors)),
            _ => {}
        }
        conf
    }

    /// The library to preload, which glibc does not need.
    pub(super) fn library_path(&self) -> std::result::Result<Option<PathBuf>, NotInstalled> {
        match &self.path {
            None if self.family != Family::Glibc => self.family.find().map(Some),
            path => Ok(path.clone()),
        }
    }

    /// The variables whose names are nowhere in the installed mimalloc or tcmalloc. Both pass over
    /// such a variable in silence, and their versions differ in what they read.
    pub(super) fn unknown_variables(&self) -> Vec<&str> {
        let is_silent = matches!(self.family, Family::Mimalloc | Family::Tcmalloc)
            && !self.variables.is_empty();
        let path = self.library_path().ok().flatten().filter(|_| is_silent);
        let Some(library) = path.and_then(|path| std::fs::read(path).ok()) else {
            return Vec::new();
        };
        let is_unknown = |name: &&str| {
            let stored =
                name.strip_prefix("MIMALLOC_").map_or((*name).to_owned(), str::to_lowercase) + "\0";
            memchr::memmem::find(&library, stored.as_bytes()).is_none()
        };
        self.variables.iter().map(|own| own.0.as_str()).filter(is_unknown).collect()
    }

    /// A sentence for each of those.
    pub(super) fn ignored(&self) -> Vec<String> {
        let remark = |name| format!("this version of {} does not read {name}", self.family.name());
        self.unknown_variables().into_iter().map(remark).collect()
    }

    /// A line for a shell that takes a program from the `recorded` settings to these. `None` if that
    /// needs a change to the program.
    pub(super) fn line(&self, recorded: &Conf) -> Option<String> {
        self.trim_every_us.is_none().then_some(())?;
        let has_changed = self.family != recorded.family || self.path.is_some();
        let library = self.library_path().ok()?.filter(|_| has_changed);
        let preload = library.map(|path| ("LD_PRELOAD".to_owned(), path.to_string_lossy().into()));
        let is_dropped = |name: &&str| self.variables.iter().all(|own| own.0 != *name);
        let mut dropped: Vec<&str> =
            recorded.variables.iter().map(|own| own.0.as_str()).filter(is_dropped).collect();
        dropped.extend((has_changed && preload.is_none()).then_some("LD_PRELOAD"));
        let set: Vec<String> = preload.iter().chain(&self.variables).map(assignment).collect();
        let unset = (!dropped.is_empty()).then(|| format!("unset {}", dropped.join(" ")));
        let export = (!set.is_empty()).then(|| format!("export {}", set.join(" ")));
        Some(unset.into_iter().chain(export).collect::<Vec<_>>().join("; "))
            .filter(|own| !own.is_empty())
    }

    fn take_library(
        &mut self,
        family: Family,
        path: Option<PathBuf>,
    ) -> std::result::Result<(), String> {
        if (self.family != Family::Glibc && self.family != family) || self.path.is_some() {
            return Err("it names two allocators; give each its own --conf".to_owned());
        }
        (self.family, self.path) = (family, path);
        Ok(())
    }

    fn take_path(&mut self, text: &str) -> std::result::Result<(), String> {
        let home = text.strip_prefix("~/").zip(std::env::home_dir()).map(|own| own.1.join(own.0));
        let given = home.unwrap_or_else(|| text.into());
        let installed = library::find_file(text).filter(|_| !text.contains('/'));
        let path =
            installed.or_else(|| std::path::absolute(&given).ok().filter(|own| own.is_file()));
        let path = path.ok_or_else(|| format!("there is no library {text}"))?;
        if path.to_string_lossy().contains([' ', ':']) {
            return Err("LD_PRELOAD cannot take a path with a space or a colon".to_owned());
        }
        self.take_library(Family::of_file(text), Some(path))
    }

    fn take_word(&mut self, word: &str) -> std::result::Result<(), String> {
        let (name, value) = word.split_once('=').map_or((word, None), |own| (own.0, Some(own.1)));
        let (head, rest) = word.split_once([':', ',']).unwrap_or((word, ""));
        let named = [Family::Glibc]
            .into_iter()
            .chain(Family::PRELOADED)
            .find(|own| head.eq_ignore_ascii_case(own.name()));
        let is_variable = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_uppercase())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match (named, name, value) {
            (_, "" | "export" | "env" | "default", None) => Ok(()),
            (Some(family), ..) => {
                self.take_library(family, None).and_then(|()| self.take_word(rest))
            }
            (_, "malloc_trim" | "malloc_trim(0)" | "trim", every) => {
                let every_us =
                    units::parse_duration_us(every.unwrap_or("1s")).ok().filter(|&us| us > 0);
                self.trim_every_us =
                    Some(every_us.ok_or("malloc_trim takes a time, as in malloc_trim=1s")?);
                Ok(())
            }
            (_, "LD_PRELOAD", Some(path)) => self.take_path(path),
            (_, _, Some(_)) if name.starts_with("glibc.") => {
                self.set("GLIBC_TUNABLES", word);
                Ok(())
            }
            (_, _, Some(value)) if is_variable(name) => {
                self.set(name, value);
                Ok(())
            }
            _ if word.contains('/') || word.contains(".so") || Path::new(word).is_file() => {
                self.take_path(word)
            }
            (_, _, None) if word.contains(':') && self.family == Family::Jemalloc => {
                self.set("MALLOC_CONF", word);
                Ok(())
            }
            _ => Err(format!("`{word}` is no setting of a heap's allocator")),
        }
    }

    /// Allocators pass over a setting that they do not know, which would look like one that does nothing.
    fn check(&mut self) -> std::result::Result<(), String> {
        let readers = || self.variables.iter().map(|own| (own, Family::of_variable(&own.0)));
        let implied = readers().filter_map(|own| own.1).max().unwrap_or_default();
        let family = if self.family == Family::Glibc { implied } else { self.family };
        for ((name, value), reader) in readers().filter(|_| family != Family::Other) {
            match reader {
                None => return Err(format!("{} does not read {name}", family.name())),
                Some(reader) if reader != family => {
                    return Err(format!(
                        "{name} is for {}, and does nothing under {}",
                        reader.name(),
                        family.name()
                    ));
                }
                Some(Family::Glibc) if name == "GLIBC_TUNABLES" => {
                    value.split(':').try_for_each(check_tunable)?
                }
                Some(Family::Glibc) if GLIBC_VARIABLES.contains(&name.as_str()) => {
                    check_number(name, value)?
                }
                Some(Family::Glibc) => {
                    let bare = |own: &str| own.trim_end_matches('_').to_owned();
                    return Err(match GLIBC_VARIABLES.iter().find(|own| bare(own) == bare(name)) {
                        Some(meant) => format!("glibc ignores {name}; it is spelled {meant}"),
                        None => format!("glibc has no {name}, only {}", GLIBC_VARIABLES.join(", ")),
                    });
                }
                Some(_) => {}
            }
        }
        if self.trim_every_us.is_some() && family != Family::Glibc {
            return Err(format!(
                "malloc_trim is glibc's, and does nothing under {}",
                family.name()
            ));
        }
        self.family = family;
        Ok(())
    }
}

pub(super) fn check_tunable(item: &str) -> std::result::Result<(), String> {
    let (name, value) = item.split_once('=').unwrap_or((item, ""));
    match name.strip_prefix("glibc.malloc.") {
        Some(own) if GLIBC_TUNABLES.contains(&own) => check_number(name, value),
        None if name.starts_with("glibc.") => Ok(()),
        _ => Err(format!("glibc has no tunable {name}")),
    }
}

pub(super) fn check_number(name: &str, value: &str) -> std::result::Result<(), String> {
    let hexadecimal =
        value.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16).is_ok());
    if hexadecimal.unwrap_or_else(|| value.parse::<i128>().is_ok()) {
        return Ok(());
    }
    Err(match units::parse_size(value) {
        Ok(bytes) => format!("glibc takes only a plain number: write {name}={bytes}"),
        Err(_) => format!("{name} takes a plain number"),
    })
}

fn assignment((name, value): &(String, String)) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+./:,=".contains(c);
    match value.chars().all(is_plain) {
        true => format!("{name}={value}"),
        false => format!("{name}='{}'", value.replace('\'', r"'\''")),
    }
}

/// Splits a word at each comma or semicolon that ends it, or that another variable follows.
fn pieces(word: &str) -> Vec<&str> {
    let begins_setting = |rest: &str| {
        let name = rest.split(['=', ',', ';']).next().unwrap_or_default();
        let is_upper =
            name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        is_upper || name.starts_with("glibc.") || name.starts_with("malloc_trim")
    };
    let cuts = word
        .match_indices([',', ';'])
        .map(|own| own.0)
        .filter(|&at| begins_setting(&word[at + 1..]));
    let mut start = 0;
    cuts.chain([word.len()]).map(|end| &word[std::mem::replace(&mut start, end + 1)..end]).collect()
}

impl FromStr for Conf {
    type Err = Error;

    fn from_str(text: &str) -> Result<Conf> {
        let read = || {
            let mut conf = Conf::default();
            let words = shlex::split(text)
                .filter(|_| !text.contains('\0'))
                .ok_or("a quote is not closed")?;
            words.iter().flat_map(|word| pieces(word)).try_for_each(|word| conf.take_word(word))?;
            conf.check().map(|()| conf)
        };
        read().map_err(|cause: String| {
            Error::usage(format!("cannot use --conf `{text}`: {cause}"), HELP)
        })
    }
}

/// As `--conf` takes it.
impl fmt::Display for Conf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let library = match &self.path {
            Some(path) => Some(path.to_string_lossy().into_owned()),
            None => (self.family != Family::Glibc).then(|| self.family.name().to_owned()),
        };
        let trim = self
            .trim_every_us
            .map(|us| format!("malloc_trim={}s", units::trimmed(us as f64 / 1e6, 6)));
        let words: Vec<String> =
            library.into_iter().chain(self.variables.iter().map(assignment)).chain(trim).collect();
        f.write_str(&if words.is_empty() { "default".to_owned() } else { words.join(" ") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_people_type_them() {
        for (typed, meant) in [
            ("", "default"),
            ("glibc", "default"),
            ("export MALLOC_ARENA_MAX='2';", "MALLOC_ARENA_MAX=2"),
            ("MALLOC_ARENA_MAX=1,MALLOC_TOP_PAD_=0x10", "MALLOC_ARENA_MAX=1 MALLOC_TOP_PAD_=0x10"),
            (
                "glibc.malloc.mxfast=0:glibc.malloc.top_pad=1 glibc.malloc.mxfast=8",
                "GLIBC_TUNABLES=glibc.malloc.top_pad=1:glibc.malloc.mxfast=8",
            ),
            ("MALLOC_CONF=narenas:1,tcache:false", "jemalloc MALLOC_CONF=narenas:1,tcache:false"),
            ("jemalloc:narenas:1,tcache:false", "jemalloc MALLOC_CONF=narenas:1,tcache:false"),
            (
                "jemalloc,MALLOC_CONF=narenas:1 tcache:false",
                "jemalloc MALLOC_CONF=narenas:1,tcache:false",
            ),
            ("MIMALLOC_PURGE_DELAY=0", "mimalloc MIMALLOC_PURGE_DELAY=0"),
            ("malloc_trim=250ms MALLOC_ARENA_MAX=1", "MALLOC_ARENA_MAX=1 malloc_trim=0.25s"),
        ] {
            let conf: Conf = typed.parse().unwrap();
            assert_eq!(conf.to_string(), meant);
            assert_eq!(meant.parse::<Conf>().unwrap(), conf);
        }
    }

    #[test]
    fn a_setting_that_would_be_ignored_is_refused() {
        for (typed, cause) in [
            ("MALLOC_TRIM_THRESHOLD=1", "it is spelled MALLOC_TRIM_THRESHOLD_"),
            ("MALLOC_MMAP_THRESHOLD_=128k", "MALLOC_MMAP_THRESHOLD_=131072"),
            ("glibc.malloc.arenas=1", "no tunable"),
            ("jemalloc MALLOC_ARENA_MAX=1", "does nothing under jemalloc"),
            ("jemalloc tcmalloc", "two allocators"),
            ("expandable_segments:True", "no setting of a heap"),
            ("/no/such.so", "no library"),
        ] {
            let error = typed.parse::<Conf>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
