//! What this process must hand on for its children to be recorded. It is gathered at the start,
//! before the program can change its environment.

use std::ffi::CString;

use crate::spool::{Counter, SpoolDir};
use crate::sys::program::{self, Library};
use crate::sys::{self, Mapping, Published};
use crate::writer::current;

pub struct Inheritance {
    pub library: Library<'static>,
    /// Each `POOLSCOPE_*` variable, as `NAME=value`.
    pub variables: Vec<CString>,
    /// False under `--no-follow`.
    pub restores: bool,
    pub spool_dir: Option<&'static SpoolDir>,
}

static INHERITANCE: Published<Inheritance> = Published::empty();

/// `None` unless the process was started under the recording's variables.
pub fn inheritance() -> Option<&'static Inheritance> {
    INHERITANCE.get()
}

/// Call this once the process has tried to open its trace.
pub fn prepare() -> Option<()> {
    let options = current::options().filter(|options| options.sealer.is_some())?;
    let path = sys::file_at(prepare as fn() -> Option<()> as usize)?;
    if !sys::variable_holds("LD_PRELOAD", path.to_str().ok()?.rsplit('/').next()?) {
        return None;
    }
    let mut variables = Vec::new();
    sys::for_each_variable(|name, value| {
        if name.starts_with(b"POOLSCOPE_")
            && name != sys::FILTER_VARIABLE.as_bytes()
            && !value.is_empty()
        {
            variables.extend(CString::new([name, b"=", value].concat()));
        }
    });
    unsafe extern "C" {
        /// The loader defines it.
        static __libc_stack_end: usize;
    }
    let loader = sys::file_at((&raw const __libc_stack_end).addr())
        .and_then(|path| program::identity(&path));
    let spool_dir = current::open_session().map(|session| &*session.spool_dir);
    spool_dir.inspect(|spool_dir| spool_dir.set(Counter::WatchesChildren, 1));
    // Only root's children can become another user.
    if let Some(Ok(control)) =
        spool_dir.filter(|_| sys::user_id() == 0).map(SpoolDir::open_to_keep_sealer)
    {
        let _ = Mapping::shared(&control, 8).map(Mapping::leak);
    }
    let (library, restores) =
        (Library { path: Box::leak(path.into_boxed_c_str()), loader }, options.follows_children);
    INHERITANCE.get_or_publish(|| Inheritance { library, variables, restores, spool_dir });
    Some(())
}
