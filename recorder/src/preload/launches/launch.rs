//! What happens around one launch. All but [`before_shell`] may run in a `vfork` child or in a signal
//! handler, and so take no lock and do not allocate.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;

use poolscope_schema::note::Ending;

use super::environment::{Change, Environment, Strings};
use super::inheritance::{Inheritance, inheritance};
use super::scratch;
use crate::spool::{Outlook, Ticket};
use crate::sys;
use crate::sys::program::{Obstacle, ShortPath};
use crate::writer::current;

unsafe extern "C" {
    static mut environ: Strings;
}

pub fn own_environment() -> Strings {
    // SAFETY: as with `getenv`, the program must not change it from another thread meanwhile.
    unsafe { environ }
}

/// The program, as the launcher names it.
#[derive(Clone, Copy)]
pub enum Target {
    Path(*const c_char),
    /// A name to look for in `PATH`.
    Name(*const c_char),
    /// A path from an open directory, or if it is empty, an open program.
    At(c_int, *const c_char),
}

impl Target {
    /// # Safety
    /// Its pointer must be null or a C string that lasts for `'a`.
    unsafe fn name<'a>(self) -> &'a [u8] {
        let (Target::Path(name) | Target::Name(name) | Target::At(_, name)) = self;
        // SAFETY: the caller's promise.
        if name.is_null() { b"" } else { unsafe { CStr::from_ptr(name) }.to_bytes() }
    }

    fn path(self, name: &[u8], own: &Inheritance) -> Option<ShortPath> {
        match self {
            Target::Name(_) => {
                // SAFETY: this process's environment is such an array.
                ShortPath::search(
                    name,
                    unsafe { Environment::new(own_environment(), own) }.value(b"PATH="),
                )
            }
            Target::At(descriptor, _)
                if descriptor != libc::AT_FDCWD && !name.starts_with(b"/") =>
            {
                let (mut link, slash) = ([0; 32], if name.is_empty() { "" } else { "/" });
                write!(&mut link[..], "/proc/self/fd/{descriptor}{slash}").ok()?;
                ShortPath::joined(&[CStr::from_bytes_until_nul(&link).ok()?.to_bytes(), name])
            }
            _ => ShortPath::joined(&[name]),
        }
    }
}

/// What is to be done about one launch.
struct Plan {
    outlook: Outlook,
    change: Option<Change>,
    /// The end of the program's path, where the launcher gave only a descriptor.
    found_name: [u8; 96],
}

#[inline(never)]
fn plan(target: Target, name: &[u8], given: Environment, own: &Inheritance) -> Plan {
    let mut found_name = [0; _];
    let mut inspect = || {
        let path = target.path(name, own);
        if let Some(found) = path.as_ref().filter(|_| name.is_empty()).and_then(ShortPath::target) {
            let found = found.as_c_str().to_bytes();
            let end = &found[found.len().saturating_sub(95)..];
            found_name[..end.len()].copy_from_slice(end);
        }
        (path.and_then(|path| own.library.obstacle_in(&path)), own.library.is_readable())
    };
    let found = sys::may_call_kernel().then(|| sys::preserving_errno(&mut inspect));
    let restore = Some(if own.restores { Change::Restore } else { Change::Keep });
    let (outlook, change) = match found {
        // The filter lasts into the program, and was not written with our start in mind.
        None => (Outlook::Sandboxed, Some(Change::Withdraw)),
        Some((Some(own @ Obstacle::Privileged), _)) => (Outlook::Obstacle(own), None),
        Some((Some(own @ Obstacle::OtherLibc), _)) => {
            (Outlook::Obstacle(own), Some(Change::Withdraw))
        }
        // A static program has no use for the variables, but its children may.
        Some((Some(own @ Obstacle::Static), true)) => (Outlook::Obstacle(own), restore),
        Some((_, false)) => (Outlook::NoLibrary, Some(Change::Withdraw)),
        _ if !own.restores && !given.is_sufficient() => (Outlook::Cleared, restore),
        _ => (Outlook::Good, restore),
    };
    Plan { outlook, change: change.filter(|&change| given.needs(change)), found_name }
}

/// Tells the sealer to expect a trace from the process with this id.
type Expect<'a> = &'a dyn Fn(u32) -> Option<Ticket>;

/// `start` gets the environment to use, if that is not the launcher's own, and returns an `errno`
/// or 0.
///
/// # Safety
/// `target` and `given` must be fit for `execve`.
unsafe fn launch(
    target: Target,
    given: Strings,
    start: &dyn Fn(Option<Strings>, Expect) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let (name, given) =
        unsafe { (target.name(), inheritance().map(|own| (own, Environment::new(given, own)))) };
    let Some((own, given)) = given.filter(|(_, given)| !given.is_of_another_run()) else {
        return start(None, &|_| None);
    };
    let (plan, time_us) = (plan(target, name, given, own), sys::monotonic_us());
    let found_name = CStr::from_bytes_until_nul(&plan.found_name).unwrap_or_default().to_bytes();
    let name = if name.is_empty() { found_name } else { name };
    let expect =
        |pid| sys::preserving_errno(|| own.spool_dir?.expect(pid, time_us, name, plan.outlook));
    let Some(change) = plan.change else { return start(None, &expect) };
    match scratch::with_words(given.word_count(), |words| {
        start(Some(given.write(change, words)), &expect)
    }) {
        // Our variables must not be what makes a launch fail.
        libc::E2BIG => start(None, &expect),
        errno => errno,
    }
}

/// Runs a function of the `exec` family, which returns only if it fails.
///
/// # Safety
/// As for [`launch`].
pub unsafe fn replace(
    target: Target,
    given: Strings,
    call: &dyn Fn(Option<Strings>) -> c_int,
) -> c_int {
    let start = |changed, expect: Expect| {
        let ticket = expect(sys::process_id());
        current::announce(Some(Ending::Replaced));
        call(changed);
        current::announce(None);
        let spool_dir = inheritance().and_then(|own| own.spool_dir);
        spool_dir.zip(ticket).map(|(spool_dir, ticket)| spool_dir.strike(ticket));
        std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
    };
    // SAFETY: the caller's promise.
    unsafe { launch(target, given, &start) };
    -1
}

/// Runs `posix_spawn` or `posix_spawnp`. `call` gets a place for the child's id.
///
/// # Safety
/// As for [`launch`], and `pid` must be null or writable.
pub unsafe fn spawn(
    pid: *mut libc::pid_t,
    target: Target,
    given: Strings,
    call: &dyn Fn(*mut libc::pid_t, Strings) -> c_int,
) -> c_int {
    let start = |changed: Option<Strings>, expect: Expect| {
        let mut own = 0;
        let place = if pid.is_null() { &raw mut own } else { pid };
        let errno = call(place, changed.unwrap_or(given));
        if errno == 0 {
            // SAFETY: the call has just written it.
            expect(unsafe { *place } as u32);
        }
        errno
    };
    // SAFETY: the caller's promise.
    unsafe { launch(target, given, &start) }
}

/// Prepares for `system` or `popen`. They start a shell with the process's own environment, by a way
/// that passes no hook, so the change is made there and stays.
pub fn before_shell() {
    let Some(own) = inheritance() else { return };
    // SAFETY: this process's environment is such an array.
    let given = unsafe { Environment::new(own_environment(), own) };
    if given.is_of_another_run() {
        return;
    }
    let shell = c"/bin/sh";
    let plan = plan(Target::Path(shell.as_ptr()), shell.to_bytes(), given, own);
    sys::preserving_errno(|| {
        if let Some(change) = plan.change {
            let changed = given.write(change, vec![0; given.word_count()].leak());
            // SAFETY: libc allows a program to replace the array, and the new one is never freed.
            unsafe { environ = changed };
        }
        if let Some(spool_dir) = own.spool_dir.filter(|_| plan.outlook != Outlook::Good) {
            spool_dir.expect(0, sys::monotonic_us(), shell.to_bytes(), plan.outlook);
        }
    });
}
