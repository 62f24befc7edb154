//! Finds what the visit needs in the target's own glibc, or says why it has none.

use std::ffi::CStr;
use std::ops::Range;

use super::super::refusal::{RECORD_INSTEAD, Refusal};
use super::super::target::Target;
use super::image::{Image, Module, PAGE_BYTES};
use super::stub;
use crate::sys::{MUTEX_WORDS, loader_lock_word};

pub struct Functions {
    pub errno: u64,
    pub syscall: u64,
    pub format: u64,
    pub lock: u64,
    pub lock_until: u64,
    pub unlock: u64,
    pub add_fork_handler: u64,
    pub remove_handlers: u64,
    pub open: u64,
    pub symbol: u64,
    /// Before glibc 2.34, only a program that has libdl has `dlerror`.
    pub error: Option<u64>,
}

pub struct Glibc {
    pub functions: Functions,
    pub loader: Range<u64>,
    /// libc, and before 2.34 also libpthread and libdl.
    pub libraries: Vec<Range<u64>>,
    pub executable: Range<u64>,
    /// `_dl_load_lock`. The lock of the list of modules follows it.
    pub loader_lock: u64,
    /// Unused bytes behind the code of a module that is never unloaded.
    pub stub: u64,
}

fn is_named(module: &Module, stem: &str) -> bool {
    let rest = module.name.strip_prefix(stem).unwrap_or_default();
    rest.starts_with(".so.") || rest.starts_with("-2.")
}

impl Glibc {
    pub fn find(target: &Target, image: &Image) -> Result<Glibc, Refusal> {
        let vector = std::fs::read(target.path("auxv")).unwrap_or_default();
        let vector: Vec<u64> =
            vector.as_chunks().0.iter().map(|own| u64::from_ne_bytes(*own)).collect();
        let module_by =
            |key| image.module_at(vector.as_chunks::<2>().0.iter().find(|own| own[0] == key)?[1]);
        // Where the loader was run as a command, the kernel knows it as the program.
        let (executable, interpreter) = (module_by(libc::AT_ENTRY), module_by(libc::AT_BASE));
        let loader = interpreter
            .or(executable)
            .and_then(|own| Some((own, image.symbol(own, c"_rtld_global")?)));
        let (Some(executable), Some((loader, state))) = (executable, loader) else {
            let is_static = executable.is_some() && interpreter.is_none();
            return Err(
                match interpreter
                    .is_some_and(|own| own.name.contains("musl") || own.name == "libc.so")
                {
                    true => Refusal::new(
                        "it runs on musl, and the recorder needs glibc",
                        "Use a build for glibc to get call sites",
                    ),
                    false if is_static => Refusal::new(
                        "it is statically linked, so it cannot load the recorder",
                        "Link it dynamically against glibc to get call sites",
                    ),
                    false => Refusal::new(
                        "it is not a 64-bit program on glibc",
                        "Use such a build to get call sites",
                    ),
                },
            );
        };
        let unknown = |what: &str| Refusal::new(what, RECORD_INSTEAD);
        let named = |stem| image.modules().iter().filter(move |own| is_named(own, stem));
        let [libc] = named("libc").collect::<Vec<_>>()[..] else {
            return Err(unknown("it does not have exactly one copy of glibc"));
        };
        // libpthread comes first, because an old libc has stand-ins for its functions.
        let libraries: Vec<&Module> =
            named("libpthread").chain(named("libdl")).chain([libc]).collect();
        let find =
            |name: &CStr| libraries.iter().find_map(|own| Some(image.symbol(own, name)?.start));
        let functions = || {
            let (open, symbol) = (find(c"dlopen").zip(find(c"dlsym")))
                .or_else(|| find(c"__libc_dlopen_mode").zip(find(c"__libc_dlsym")))?;
            Some(Functions {
                errno: find(c"__errno_location")?,
                // A process that is still linked to the hooks has `syscall` lead to one, which is as good.
                syscall: find(c"syscall")?,
                format: find(c"snprintf")?,
                lock: find(c"pthread_mutex_lock")?,
                lock_until: find(c"pthread_mutex_timedlock")?,
                unlock: find(c"pthread_mutex_unlock")?,
                add_fork_handler: find(c"__register_atfork")?,
                remove_handlers: find(c"__cxa_finalize")?,
                open,
                symbol,
                error: find(c"dlerror"),
            })
        };
        let room =
            [libc, loader, executable].into_iter().find_map(|own| room_behind_code(image, own));
        Ok(Glibc {
            functions: functions().ok_or_else(|| {
                unknown("its glibc is older than 2.34, and it has not loaded libpthread, which the recorder needs")
            })?,
            loader: loader.range.clone(),
            libraries: libraries.iter().map(|own| own.range.clone()).collect(),
            executable: executable.range.clone(),
            loader_lock: loader_lock(image, state).ok_or_else(|| unknown("its loader's locks could not be found"))?,
            stub: room.ok_or_else(|| unknown("there is no room behind its code for the instructions that load the recorder"))?,
        })
    }

    /// True while a library is being loaded or unloaded, or the list of them is being read.
    pub fn is_loader_busy(&self, image: &Image) -> bool {
        let locks = image.words(self.loader_lock, 2 * MUTEX_WORDS as u64).unwrap_or_default();
        locks.iter().step_by(MUTEX_WORDS).any(|&state| state as u32 != 0)
    }

    /// The threads that hold those locks, by their ids in the target's namespace.
    pub fn loader_owners(&self, image: &Image) -> Vec<u32> {
        let locks = image.words(self.loader_lock, 2 * MUTEX_WORDS as u64).unwrap_or_default();
        locks.iter().skip(1).step_by(MUTEX_WORDS).map(|&owner| owner as u32).collect()
    }
}

fn loader_lock(image: &Image, state: Range<u64>) -> Option<u64> {
    let words = image.words(state.start, (state.end - state.start) / 8)?;
    Some(state.start + 8 * loader_lock_word(&words)? as u64)
}

/// The rest of the last page of a module's code is mapped with it, and nothing uses it.
fn room_behind_code(image: &Image, module: &Module) -> Option<u64> {
    let loaded = || image.segments(module, libc::PT_LOAD);
    loaded().filter(|own| own.flags & libc::PF_X != 0).find_map(|code| {
        let end = code.range.end.checked_next_multiple_of(PAGE_BYTES)?;
        let start = end.checked_sub(stub::BYTES)?;
        loaded().all(|own| own.range.end <= start || own.range.start >= end).then_some(start)
    })
}
