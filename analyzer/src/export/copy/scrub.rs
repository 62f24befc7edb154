//! Takes out of a trace's notes what tells who ran it, and where.
//!
//! A user's name can be anywhere in a path, so a path keeps only its file name, or the part that
//! lies within installed software. Names of users and hosts are also replaced wherever they appear.

use std::collections::BTreeSet;

use poolscope_schema::note::Process;
use poolscope_schema::{Body, Note};

use crate::trace::Trace;

const REMOVED: &str = "[removed]";
/// Stands for the directories that were taken out of a path.
const SOMEWHERE: &str = "/...";
/// Paths that begin so are the same on every machine.
#[rustfmt::skip]
const SYSTEM: &[&str] = &[
    "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/bin/", "/usr/include/", "/usr/local/lib/",
    "/usr/local/include/", "/usr/local/cuda", "/rustc/", "/rust/deps/",
];
/// Where installed software begins within a path. Call sites are ranked by these parts.
#[rustfmt::skip]
const INSTALLED: &[&str] = &[
    "/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3", "/Python-3.",
    "/python-3.", "/python-split", "/registry/src/", "/git/checkouts/", "/rustlib/",
    "/include/c++/", "/sysdeps/", "/pytorch/torch/", "/third_party/", "/vendor/", "/_deps/",
];
/// The directory of `torch.compile`'s code, which ends in the user's name.
const INDUCTOR: &str = "/torchinductor_";
const HOMES: &[&str] = &["/home/", "/Users/", "/users/"];
/// Labels and variables with such a word in their key name a person or a machine.
#[rustfmt::skip]
const IDENTITY_KEYS: &[&str] = &[
    "user", "username", "logname", "owner", "email", "host", "hostname", "computername", "node",
    "nodename", "nodelist", "addr",
];
const COMMAND_KEYS: &[&str] = &["command", "cmd", "cmdline", "argv", "args"];
/// Names that identify nobody, and are too common as words to replace.
const GENERIC: &[&str] = &["root", "user", "localhost"];
/// Bounds the work on each text. Paths are cleaned whatever names are known.
const MAX_NAMES: usize = 256;

pub struct Scrubber {
    /// In lower case, the longest first.
    names: Vec<String>,
}

impl Scrubber {
    /// `more_names` are users and hosts to look for, besides those that the trace gives away.
    pub fn new(trace: &Trace, more_names: impl Iterator<Item = String>) -> Scrubber {
        let (meta, process) = (trace.meta(), &trace.meta().process);
        let environment = process.environment.iter().map(|(key, value)| (key, value));
        let pairs = || environment.clone().chain(&meta.labels);
        let stated = pairs().filter(|pair| has_word(pair.0, IDENTITY_KEYS)).map(|pair| pair.1);
        let mut names: Vec<String> = more_names.chain(stated.cloned()).collect();
        names.push(process.host.clone());
        let short: Vec<_> =
            names.iter().filter_map(|n| Some(n.split_once('.')?.0.to_owned())).collect();
        names.extend(short);

        let paths = [&process.executable, &process.working_directory].into_iter();
        let paths = paths.chain(&process.command).chain(pairs().map(|pair| pair.1));
        let paths = paths.chain(meta.frames.values().map(|frame| &frame.file));
        let paths = paths.chain(meta.modules.values().map(|module| &module.path));
        names.extend(paths.filter_map(|path| owner(path)).collect::<BTreeSet<_>>());

        names.iter_mut().for_each(|name| name.make_ascii_lowercase());
        let is_number = |name: &String| name.bytes().all(|byte| byte.is_ascii_digit());
        names
            .retain(|name| name.len() > 1 && !is_number(name) && !GENERIC.contains(&name.as_str()));
        names.truncate(MAX_NAMES);
        names.sort_by(|a, b| (b.len(), a).cmp(&(a.len(), b)));
        names.dedup();
        Scrubber { names }
    }

    /// `None` if nothing of the note may stay.
    pub fn note(&self, mut note: Note) -> Option<Note> {
        let clean = |text: &mut String| *text = self.text(text);
        // No catch-all: a new kind of note must be looked at here.
        match &mut note.body {
            Body::Process(process) => **process = self.process(process),
            Body::Label { key, .. } if is_private(key) => return None,
            Body::Label { key, value } => [key, value].into_iter().for_each(clean),
            Body::Error { type_name, message, .. } => {
                [type_name, message].into_iter().for_each(clean)
            }
            Body::Pool(pool) => {
                clean(&mut pool.name);
                pool.settings.iter_mut().for_each(|setting| clean(&mut setting.1));
            }
            Body::Mark { name } | Body::SpanBegin { name, .. } | Body::PrivatePool { name, .. } => {
                clean(name);
            }
            Body::Remark { text } => clean(text),
            Body::Gap(gap) => clean(&mut gap.cause),
            Body::Module(module) => module.path = self.file(&module.path),
            Body::Frame(frame) => {
                frame.file = self.file(&frame.file);
                clean(&mut frame.function);
            }
            Body::Series { name, points } => {
                let texts =
                    points.iter_mut().flat_map(|point| [&mut point.label, &mut point.marker]);
                texts.chain([name]).for_each(clean);
            }
            Body::SpanEnd { .. }
            | Body::Sample(_)
            | Body::Ending(_)
            | Body::Stack(_)
            | Body::Symbol { .. }
            | Body::Checkpoint(_) => {}
        }
        Some(note)
    }

    /// Names what stays, so that a field added later is left out.
    fn process(&self, process: &Process) -> Process {
        let cleaned = |pairs: &[(String, String)]| {
            let public = pairs.iter().filter(|pair| !is_private(&pair.0));
            public.map(|(key, value)| (self.text(key), self.text(value))).collect()
        };
        Process {
            run_id: self.text(&process.run_id),
            source: process.source.clone(),
            pid: process.pid,
            parent_pid: process.parent_pid,
            rank: process.rank,
            start_unix_us: process.start_unix_us,
            labels: cleaned(&process.labels),
            versions: cleaned(&process.versions),
            ..Default::default()
        }
    }

    /// A text that is all one path, which may then hold spaces.
    fn file(&self, path: &str) -> String {
        let is_rooted = is_rooted(path) || path.starts_with("../") || path.starts_with("..\\");
        if is_rooted { self.without_names(&shortened(path)) } else { self.text(path) }
    }

    /// Any text, in which paths, URLs and addresses end at a space or a bracket.
    pub(super) fn text(&self, text: &str) -> String {
        // A name with a space in it would otherwise cut its path in two.
        let text = self.without_names(text).replace(REMOVED, "\0");
        let is_break = |c: char| c.is_whitespace() || "\"'`()[]<>{},;=".contains(c);
        let words = text.split_inclusive(is_break).map(|piece| {
            let word = piece.trim_end_matches(is_break);
            let is_address = word.split_once('@').is_some_and(|(_, host)| host.contains('.'));
            let cleaned = match (word.split_once("://"), word.find(":/")) {
                _ if is_rooted(word) => shortened(word),
                (Some((scheme, _)), _) => format!("{scheme}://{REMOVED}"),
                _ if is_address => REMOVED.to_owned(),
                (_, Some(colon)) => format!("{}:{}", &word[..colon], shortened(&word[colon + 1..])),
                _ => word.to_owned(),
            };
            cleaned + &piece[word.len()..]
        });
        words.collect::<String>().replace('\0', REMOVED)
    }

    fn without_names(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for name in &self.names {
            let lower = text.to_ascii_lowercase();
            for (at, _) in lower.rmatch_indices(name) {
                let (before, after) = (&lower[..at], &lower[at + name.len()..]);
                if !before.ends_with(char::is_alphanumeric)
                    && !after.starts_with(char::is_alphanumeric)
                {
                    text.replace_range(at..at + name.len(), REMOVED);
                }
            }
        }
        text
    }
}

fn has_word(key: &str, words: &[&str]) -> bool {
    let mut own = key.split(|c: char| !c.is_alphanumeric());
    own.any(|own| words.iter().any(|word| own.eq_ignore_ascii_case(word)))
}

fn is_private(key: &str) -> bool {
    has_word(key, IDENTITY_KEYS) || has_word(key, COMMAND_KEYS)
}

fn is_rooted(path: &str) -> bool {
    match path.as_bytes() {
        [b'/', _, ..] | [b'\\', b'\\', ..] => true,
        [b'~', ..] => path.contains('/'),
        [drive, b':', b'\\' | b'/', ..] => drive.is_ascii_alphabetic(),
        _ => false,
    }
}

/// The user whose home holds `path`.
fn owner(path: &str) -> Option<String> {
    let path = path.replace('\\', "/");
    let rest = HOMES.iter().chain([&INDUCTOR]).find_map(|home| Some(path.split_once(home)?.1))?;
    rest.split(['/', ':']).next().map(str::to_owned)
}

fn shortened(path: &str) -> String {
    let path = path.replace('\\', "/");
    if SYSTEM.iter().any(|root| path.starts_with(root))
        && !path.contains(':')
        && !path.contains("/../")
    {
        return path;
    }
    let name = path.rsplit('/').next().unwrap_or_default();
    match INSTALLED.iter().find_map(|part| path.rfind(part)) {
        Some(at) if !path[at..].contains(":/") => format!("{SOMEWHERE}{}", &path[at..]),
        _ if path.contains(INDUCTOR) => format!("{SOMEWHERE}{INDUCTOR}/{name}"),
        _ => format!("{SOMEWHERE}/{name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubber() -> Scrubber {
        Scrubber { names: vec!["ann lee".to_owned(), "node17".to_owned(), "ann".to_owned()] }
    }

    #[test]
    fn a_path_keeps_its_file_name_or_its_installed_part() {
        for (path, expected) in [
            ("/scratch/unknown/project/train.py", "/.../train.py"),
            (
                "C:\\Users\\Some One\\env\\Lib\\site-packages\\torch\\nn.py",
                "/.../site-packages/torch/nn.py",
            ),
            ("../../unknown/train.py", "/.../train.py"),
            ("/tmp/torchinductor_unknown/ab/c.py", "/.../torchinductor_/c.py"),
            ("/usr/lib/libc.so.6", "/usr/lib/libc.so.6"),
            ("torch/nn/module.py", "torch/nn/module.py"),
            ("runs/ann/ann_model.py", "runs/[removed]/[removed]_model.py"),
        ] {
            assert_eq!(scrubber().file(path), expected);
        }
    }

    #[test]
    fn text_loses_paths_names_and_addresses_and_keeps_the_rest() {
        for (text, expected) in [
            ("cannot open '/data/unknown/x.pt' on NODE17", "cannot open '/.../x.pt' on [removed]"),
            ("in C:\\Users\\Ann Lee\\secret\\a.py", "in /.../a.py"),
            ("tcp://10.0.0.7:29500 as me@example.org", "tcp://[removed] as [removed]"),
            ("ckpt:/mnt/unknown/a.pt", "ckpt:/.../a.pt"),
            ("train/forward, channel 3 / 4", "train/forward, channel 3 / 4"),
        ] {
            assert_eq!(scrubber().text(text), expected);
        }
    }
}
