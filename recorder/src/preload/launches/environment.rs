//! The environment that a launcher gives to a program, and the one that the program gets instead.

use std::ffi::{CStr, c_char};

use super::inheritance::Inheritance;
use crate::sys;

pub type Strings = *const *const c_char;

const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// These say where a recording goes.
const PLACE: [&[u8]; 2] = [b"POOLSCOPE_DIR=", b"POOLSCOPE_RUN="];
/// How the file names of allocators start. One that is missing here stays ahead of the recorder, and
/// the trace says that its heap went unseen.
const ALLOCATORS: [&str; 10] = [
    "libjemalloc",
    "libtcmalloc",
    "libmimalloc",
    "libsnmalloc",
    "librpmalloc",
    "libhardened_malloc",
    "libtbbmalloc",
    "libhoard",
    "libscudo",
    "libc.so",
];
const FILTER_BYTES: usize = 32;
const SEALER: &[u8] = b"POOLSCOPE_SEALER=";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Puts the library into `LD_PRELOAD` ahead of any allocator, and lost variables back.
    Restore,
    /// Takes the library out of `LD_PRELOAD`.
    Withdraw,
    /// Leaves `LD_PRELOAD` as it is. Like the others, it names the seccomp filters that are inherited.
    Keep,
}

#[derive(Clone, Copy)]
pub struct Environment<'a> {
    entries: &'a [*const c_char],
    own: &'a Inheritance,
}

impl<'a> Environment<'a> {
    /// # Safety
    /// `strings` must be null or a null-terminated array of C strings, which last for `'a`.
    pub unsafe fn new(strings: Strings, own: &'a Inheritance) -> Environment<'a> {
        if strings.is_null() {
            return Environment { entries: &[], own };
        }
        // SAFETY: the caller's promise.
        let entries = unsafe {
            let count = (0..).take_while(|&index| !(*strings.add(index)).is_null()).count();
            std::slice::from_raw_parts(strings, count)
        };
        Environment { entries, own }
    }

    fn texts(self) -> impl DoubleEndedIterator<Item = &'a CStr> {
        // SAFETY: the promise made to `new`.
        self.entries.iter().map(|&entry| unsafe { CStr::from_ptr(entry) })
    }

    /// `name` ends in `=`.
    pub fn value(self, name: &[u8]) -> Option<&'a [u8]> {
        self.texts().find_map(|text| text.to_bytes().strip_prefix(name))
    }

    /// The libraries in `LD_PRELOAD`. Of several such variables, the loader takes the last.
    fn preloads(self) -> impl Iterator<Item = &'a [u8]> {
        let list = self.texts().rev().find_map(|text| text.to_bytes().strip_prefix(PRELOAD));
        list.unwrap_or_default().split(|byte| b" :".contains(byte)).filter(|path| !path.is_empty())
    }

    fn is_ours(self, library: &[u8]) -> bool {
        let name = |path| <[u8]>::rsplit(path, |&byte| byte == b'/').next();
        name(library) == name(self.own.library.path.to_bytes())
    }

    /// True if the launcher names a recording of its own, as a `poolscope record` inside ours does.
    pub fn is_of_another_run(self) -> bool {
        PLACE.into_iter().any(|name| {
            let own = self.own.variables.iter().find_map(|own| own.to_bytes().strip_prefix(name));
            self.value(name).is_some_and(|value| !value.is_empty() && Some(value) != own)
        })
    }

    fn has_variables(self) -> bool {
        PLACE
            .into_iter()
            .chain([SEALER])
            .all(|name| self.value(name).is_some_and(|value| !value.is_empty()))
    }

    /// True if a program would get a trace from this, even if another malloc came first.
    pub fn is_sufficient(self) -> bool {
        self.has_variables() && self.preloads().any(|library| self.is_ours(library))
    }

    /// True if the library is preloaded, and no allocator comes before it. Other libraries may: a
    /// tool that wraps malloc passes the calls on, and a sanitizer insists on being first.
    fn is_in_place(self) -> bool {
        let is_allocator = |path: &[u8]| {
            let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            ALLOCATORS.iter().any(|start| name.starts_with(start.as_bytes()))
        };
        let first = self.preloads().find(|path| self.is_ours(path) || is_allocator(path));
        first.is_some_and(|path| self.is_ours(path))
    }

    /// False where `change` would make no difference.
    pub fn needs(self, change: Change) -> bool {
        match change {
            Change::Restore | Change::Keep if sys::filter_variable().is_some() => true,
            Change::Keep => false,
            Change::Restore => !self.has_variables() || !self.is_in_place(),
            Change::Withdraw => self.preloads().any(|library| self.is_ours(library)),
        }
    }

    fn pointer_count(self) -> usize {
        self.entries.len() + self.own.variables.len() + 3
    }

    /// The room that [`Environment::write`] needs.
    pub fn word_count(self) -> usize {
        let paths = self.preloads().chain([self.own.library.path.to_bytes()]);
        let bytes = FILTER_BYTES + PRELOAD.len() + paths.map(|path| path.len() + 1).sum::<usize>();
        self.pointer_count() + bytes.div_ceil(size_of::<usize>())
    }

    /// Writes the changed environment into zeroed `words`. It points at the old one's strings.
    pub fn write(self, change: Change, words: &mut [usize]) -> Strings {
        let (pointers, rest) = words.split_at_mut(self.pointer_count());
        // SAFETY: any words can be seen as bytes.
        let (_, text, _) = unsafe { rest.align_to_mut::<u8>() };
        let (filter, text) = text.split_at_mut(FILTER_BYTES);
        filter.copy_from_slice(&sys::filter_variable().unwrap_or_default());
        let filter = CStr::from_bytes_until_nul(filter).ok().filter(|entry| !entry.is_empty());
        let keeps = change == Change::Keep || change == Change::Restore && self.is_in_place();
        let first = (change == Change::Restore && !keeps).then(|| self.own.library.path.to_bytes());
        let paths =
            first.into_iter().chain(self.preloads().filter(|path| keeps || !self.is_ours(path)));
        let list = paths.flat_map(|path| b":".iter().chain(path)).skip(1);
        text.iter_mut().zip(PRELOAD.iter().chain(list)).for_each(|(place, &byte)| *place = byte);
        let preload = (text[PRELOAD.len()] != 0).then_some(text.as_ptr().cast::<c_char>());

        // A launcher that keeps the place of the recording may change its other settings.
        let restores = change == Change::Restore && !self.has_variables();
        let restored =
            self.own.variables.iter().filter(|_| restores).map(|own| &**own).chain(filter);
        let is_replaced = |entry: &CStr| {
            let name =
                entry.to_bytes().split_inclusive(|&byte| byte == b'=').next().unwrap_or_default();
            name == PRELOAD
                || (name.ends_with(b"=")
                    && restored.clone().any(|own| own.to_bytes().starts_with(name)))
        };
        let kept = self.texts().filter(|entry| !is_replaced(entry)).map(CStr::as_ptr);
        let all = kept.chain(restored.clone().map(CStr::as_ptr)).chain(preload);
        pointers.iter_mut().zip(all).for_each(|(place, entry)| *place = entry.expose_provenance());
        pointers.as_ptr().cast()
    }
}
