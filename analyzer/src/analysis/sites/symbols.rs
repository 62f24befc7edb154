//! Names, files, lines and inlined calls for native frames, read from the binaries.

use std::collections::{BTreeMap, BTreeSet};

use addr2line::Loader;
use foldhash::HashMap;
use poolscope_schema::note::{self, COMPILED_CODE, FrameRef, Module};
use poolscope_schema::{Body, Note};
use rayon::prelude::*;

use super::debug_files::{self, DebugFiles};
use super::demangle::demangle;
use super::frame::Frame;
use super::perf_map;
use super::rank::is_runtime_module;
use crate::trace::Trace;
use crate::units::counted;

/// What was learned about the places that the trace itself does not name.
#[derive(Default)]
pub(super) struct Found {
    /// By module and offset, innermost first.
    pub frames: HashMap<(u32, u64), Vec<Frame>>,
    pub remarks: Vec<String>,
}

pub(super) fn look_up<'a>(trace: &Trace, places: impl Iterator<Item = &'a FrameRef>) -> Found {
    let meta = trace.meta();
    let places: foldhash::HashSet<&FrameRef> = places.collect();
    let mut wanted: BTreeMap<u32, BTreeSet<u64>> = BTreeMap::new();
    for place in places {
        if let FrameRef::Code { module, offset } = *place
            && !meta.symbols.contains_key(&(module, offset))
        {
            wanted.entry(module).or_default().insert(offset);
        }
    }
    let mut directories = debug_files::search_path(trace.path());
    // A process that `attach` has joined may be in a container, and may still be running.
    let pid = meta.process.pid.filter(|_| meta.is_attached());
    directories.extend(pid.map(|pid| format!("/proc/{pid}/root").into()));
    let per_module: Vec<Found> = wanted
        .par_iter()
        .filter_map(|(id, offsets)| {
            let module = meta.modules.get(id)?;
            if module.path == COMPILED_CODE {
                let named = perf_map::frames(&meta.process, &directories, offsets).into_iter();
                let frames = named.map(|(address, frame)| ((*id, address), vec![frame])).collect();
                return Some(Found { frames, remarks: Vec::new() });
            }
            Some(in_module(module, debug_files::find(module, &directories), offsets))
        })
        .collect();
    let mut all = Found::default();
    for found in per_module {
        all.frames.extend(found.frames);
        all.remarks.extend(found.remarks);
    }
    all.remarks.sort();
    all.remarks.dedup();
    // No library of a conda environment has one.
    let lacks_id = |remark: &String| remark.ends_with(debug_files::NO_BUILD_ID);
    if let Some(first) = all.remarks.iter().position(lacks_id) {
        let others = all.remarks.extract_if(first + 1.., |remark| lacks_id(remark)).count();
        if others > 0 {
            all.remarks[first] +=
                &format!("; likewise for {}", counted(others as u64, "other module"));
        }
    }
    all
}

fn in_module(module: &Module, files: DebugFiles, offsets: &BTreeSet<u64>) -> Found {
    let mut found = Found { remarks: files.remark.into_iter().collect(), ..Default::default() };
    // Nobody's site is in the C library, and unpacking its debug information would take longer
    // than following millions of events.
    if is_runtime_module(&module.path) {
        for file in files.usable.iter().rev() {
            let named = debug_files::symbol_names(&file.path, offsets).unwrap_or_default();
            found.frames.extend(named.into_iter().map(|(offset, name)| {
                let frame = Frame { function: Some(demangle(&name)), ..Default::default() };
                ((module.id, offset), vec![frame])
            }));
        }
        return found;
    }
    let mut loaders = Vec::new();
    for file in &files.usable {
        match Loader::new_with_sup(&file.path, file.supplement.as_ref()) {
            Ok(loader) => loaders.push(loader),
            Err(cause) => found
                .remarks
                .push(format!("cannot read the symbols of {}: {cause}", file.path.display())),
        }
    }
    // addr2line looks at `offset + 1`.
    for &offset in offsets.range(..u64::MAX) {
        let mut answers = loaders.iter().map(|loader| frames_at(loader, offset));
        if let Some(frames) = answers.find(|frames| !frames.is_empty()) {
            found.frames.insert((module.id, offset), frames);
        }
    }
    found
}

fn frames_at(loader: &Loader, offset: u64) -> Vec<Frame> {
    let mut frames = Vec::new();
    if let Ok(mut inlined) = loader.find_frames(offset) {
        while let Ok(Some(frame)) = inlined.next() {
            let name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            frames.push(Frame {
                function: name.map(|name| demangle(&name)),
                file: frame.location.as_ref().and_then(|place| place.file).map(str::to_owned),
                line: frame.location.and_then(|place| place.line).filter(|&line| line != 0),
                ..Default::default()
            });
        }
    }
    // The symbol table names the outermost function, and in full where debug information that
    // is limited to lines gives only the last part of its path.
    if let Some(symbol) = loader.find_symbol(offset).map(demangle) {
        frames.resize(frames.len().max(1), Frame::default());
        let last = frames.len() - 1;
        let function = &mut frames[last].function;
        if function.as_ref().is_none_or(|name| !name.contains("::") && symbol.contains("::")) {
            *function = Some(symbol);
        }
    }
    frames
}

/// What to add to a copy of a trace so that its stacks can be read on another machine.
#[derive(Debug, Default)]
pub struct Embedding {
    /// [`Body::Frame`] notes with ids that the trace does not use, and [`Body::Symbol`] notes.
    pub notes: Vec<Note>,
    /// Why some frames have no names.
    pub remarks: Vec<String>,
}

/// Resolves every native frame that the trace does not already name.
pub fn embed_symbols(trace: &Trace) -> Embedding {
    let meta = trace.meta();
    let Found { frames, remarks } = look_up(trace, meta.stacks.values().flat_map(|s| &s.frames));
    let mut unused = (0..=u32::MAX).filter(|id| !meta.frames.contains_key(id));
    let mut ids: HashMap<Frame, u32> = HashMap::default();
    let mut notes = Vec::new();
    for ((module, offset), frames) in BTreeMap::from_iter(frames) {
        let mut declare = |frame: &Frame| {
            let id = unused.next().unwrap_or(u32::MAX);
            let body = Body::Frame(note::Frame {
                id,
                function: frame.function.clone().unwrap_or_default(),
                file: frame.file.clone().unwrap_or_default(),
                line: frame.line,
            });
            notes.push(Note::at(0, body));
            id
        };
        let frames = frames.into_iter().map(|f| *ids.entry(f).or_insert_with_key(&mut declare));
        let body = Body::Symbol { module, offset, frames: frames.collect() };
        notes.push(Note::at(0, body));
    }
    Embedding { notes, remarks }
}
