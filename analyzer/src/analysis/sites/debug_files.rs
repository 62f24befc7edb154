//! Finds the files that hold a module's symbols, and checks that they belong to the recorded build.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection, ObjectSymbol, ReadCache, SymbolKind};
use poolscope_schema::note::Module;

use super::debuginfod::{self, URLS_VARIABLE, hex};
use super::frame::base_name;
use super::rank::is_runtime_module;

/// Names more directories to search, separated as in `PATH`.
const SEARCH_VARIABLE: &str = "POOLSCOPE_DEBUG_PATH";
const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";

#[derive(Default)]
pub(super) struct DebugFiles {
    /// The most informative first.
    pub usable: Vec<DebugFile>,
    pub remark: Option<String>,
}

/// How the remark on a module without a build id ends.
pub(super) const NO_BUILD_ID: &str =
    " has no build id: its names are wrong if it was rebuilt since";

pub(super) struct DebugFile {
    pub path: PathBuf,
    /// The file into which `dwz` moved what several debug files share.
    pub supplement: Option<PathBuf>,
}

/// What an object file says about itself.
struct Identity {
    path: PathBuf,
    build_id: Vec<u8>,
    has_lines: bool,
    /// The name and the checksum of its separate debug file.
    debug_link: Option<(String, u32)>,
    /// The path and the build id of its supplement.
    supplement: Option<(String, Vec<u8>)>,
}

/// The directories in which binaries and debug files are looked for, besides their own places.
pub(super) fn search_path(trace: &Path) -> Vec<PathBuf> {
    let listed = std::env::var_os(SEARCH_VARIABLE).unwrap_or_default();
    let listed = std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty());
    listed.chain(trace.parent().map(Path::to_owned)).chain([SYSTEM_DIRECTORY.into()]).collect()
}

pub(super) fn find(module: &Module, directories: &[PathBuf]) -> DebugFiles {
    // Code that has no file, such as `[vdso]`.
    if !module.path.contains(['/', '\\']) && module.build_id.is_empty() {
        return DebugFiles::default();
    }
    let (path, name) = (Path::new(&module.path), base_name(&module.path));
    let in_place = identify(path);
    let was_there = in_place.is_some();
    let is_build = |file: &Identity| file.build_id == module.build_id;
    // The recorder cannot find every file's id.
    let may_be_build = |file: &Identity| is_build(file) || module.build_id.is_empty();
    let mut found: Vec<Identity> = in_place.into_iter().filter(may_be_build).collect();

    if !found.iter().any(|file| file.has_lines) {
        let link = found.first().and_then(|file| file.debug_link.clone());
        let link_name = link.as_ref().map(|link| base_name(&link.0).to_owned());
        let beside = path.parent().unwrap_or(path);
        let mut places = vec![beside.to_owned(), beside.join(".debug")];
        for directory in directories {
            places.push(directory.clone());
            places.push(directory.join(beside.strip_prefix("/").unwrap_or(beside)));
        }
        let names = [link_name, Some(format!("{name}.debug")), Some(name.to_owned())];
        let by_name = places.iter().flat_map(|at| names.iter().flatten().map(|n| at.join(n)));
        let by_id = directories.iter().filter_map(|at| by_build_id(at, &module.build_id));
        // Without a build id, only the debug link's checksum can vouch for another file.
        let vouched = |file: &Identity| {
            !module.build_id.is_empty()
                || link.as_ref().is_some_and(|link| checksum(&file.path) == Some(link.1))
        };
        let others = by_id.chain(by_name).filter(|other| other != path);
        for other in others.filter_map(|other| identify(&other)).filter(is_build).filter(vouched) {
            if other.has_lines {
                found.insert(0, other);
                break;
            }
            found.push(other);
        }
    }

    // The runtime libraries' frames are never sites, so they are not worth a download.
    if !found.iter().any(|file| file.has_lines) && !is_runtime_module(&module.path) {
        found.splice(..0, fetch(&module.build_id));
    }

    let remark = match (found.is_empty(), was_there) {
        (false, _) => module.build_id.is_empty().then(|| format!("{}{NO_BUILD_ID}", module.path)),
        (true, was_there) => Some(format!(
            "{} {}, so its frames have no names: put that build{} or its debug file in a directory \
             named by {SEARCH_VARIABLE}, or run `poolscope convert` where it is{}",
            module.path,
            if was_there { "is not the build that was recorded" } else { "cannot be read here" },
            build_id_in_brackets(module),
            fetch_failure(module).unwrap_or_default(),
        )),
    };
    let usable = found
        .into_iter()
        .map(|file| DebugFile { supplement: find_supplement(&file, directories), path: file.path });
    DebugFiles { usable: usable.collect(), remark }
}

/// The remark on a module that is here, but lacks the names of some frames.
pub(super) fn lacks_symbols(module: &Module) -> String {
    let lead =
        format!("{}{} lacks the names of some frames", module.path, build_id_in_brackets(module));
    if module.build_id.is_empty() {
        return format!("{lead}: build it with -g, and do not strip it");
    }
    let or_fetch = fetch_failure(module).unwrap_or_else(|| format!(", or set {URLS_VARIABLE}"));
    format!("{lead}: install its debug package (-dbgsym or -debuginfo){or_fetch}")
}

fn build_id_in_brackets(module: &Module) -> String {
    if module.build_id.is_empty() {
        String::new()
    } else {
        format!(" (build id {})", hex(&module.build_id))
    }
}

fn fetch_failure(module: &Module) -> Option<String> {
    debuginfod::failure(&module.build_id).map(|reason| format!("; debuginfod failed: {reason}"))
}

fn fetch(build_id: &[u8]) -> Option<Identity> {
    let is_right = |path: &Path| identify(path).is_some_and(|file| file.build_id == build_id);
    identify(&debuginfod::fetch(build_id, is_right)?)
}

fn find_supplement(file: &Identity, directories: &[PathBuf]) -> Option<PathBuf> {
    let (path, build_id) = file.supplement.as_ref()?;
    let linked = file.path.canonicalize().ok()?.parent()?.join(path);
    let by_id = directories.iter().filter_map(|directory| by_build_id(directory, build_id));
    let mut places = std::iter::once(linked).chain(by_id);
    let is_right = |place: &PathBuf| identify(place).is_some_and(|own| own.build_id == *build_id);
    places.find(is_right).or_else(|| Some(fetch(build_id)?.path))
}

fn by_build_id(directory: &Path, build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    let rest = hex(rest);
    Some(directory.join(format!(".build-id/{first:02x}/{rest}.debug")))
}

/// Paths come from the trace, and opening a pipe or a device could wait forever.
fn open_regular(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok()).flatten()
}

fn identify(path: &Path) -> Option<Identity> {
    let cache = ReadCache::new(open_regular(path)?);
    let object = object::File::parse(&cache).ok()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let lines = object.section_by_name(".debug_line");
    Some(Identity {
        path: path.to_owned(),
        build_id: object.build_id().ok().flatten().unwrap_or_default().to_vec(),
        has_lines: lines.is_some_and(|section| section.file_range().is_some()),
        debug_link: object.gnu_debuglink().ok().flatten().map(|(name, crc)| (text(name), crc)),
        supplement: object
            .gnu_debugaltlink()
            .ok()
            .flatten()
            .map(|(name, build_id)| (text(name), build_id.to_vec())),
    })
}

/// The names that a file's symbol table has for these offsets.
pub(super) fn symbol_names(path: &Path, offsets: &BTreeSet<u64>) -> Option<Vec<(u64, String)>> {
    let cache = ReadCache::new(open_regular(path)?);
    let object = object::File::parse(&cache).ok()?;
    let symbols = object.symbols().chain(object.dynamic_symbols());
    let mut names: BTreeMap<u64, &str> = BTreeMap::new();
    for symbol in symbols.filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let code = symbol.address()..symbol.address().saturating_add(symbol.size());
        for &offset in offsets.range(code) {
            // Of a function's aliases, the public one has the fewest leading underscores.
            let Ok(name) = symbol.name() else { continue };
            let obscurity = |name: &str| (name.find(|c| c != '_'), name.len());
            let best = names.entry(offset).or_insert(name);
            *best = std::cmp::min_by_key(*best, name, |name| obscurity(name));
        }
    }
    Some(names.into_iter().map(|(offset, name)| (offset, name.to_owned())).collect())
}

fn checksum(path: &Path) -> Option<u32> {
    let mut reader = flate2::CrcReader::new(open_regular(path)?);
    io::copy(&mut reader, &mut io::sink()).ok()?;
    Some(reader.crc().sum())
}
