//! The agent: the Python code that tells the recorder of steps, phases and exceptions, and of what
//! only a framework's Python interface knows. Its source travels in this library, so a recorded
//! Python needs nothing installed.

use std::ffi::{CString, c_char, c_int, c_void};

use poolscope_schema::Body;

use crate::stacks::python;
use crate::sys;
use crate::sys::thread::Entered;
use crate::writer::current;

macro_rules! modules {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../python/_poolscope_agent/", $name, ".py")))),*]
    };
}

const MODULES: &[(&str, &str)] = &modules![
    "__init__", "compiler", "cuda", "errors", "identity", "loader", "native", "pytorch", "roles",
    "tensors"
];

/// Runs the agent's loader, if the caller is Python code. Only a thread that is outside the recorder
/// and holds no lock may call this.
pub fn inject() {
    type Run = unsafe extern "C" fn(*const c_char, *mut c_void) -> c_int;
    let prepared = Entered::new().and_then(|thread| {
        notice_python(&thread);
        // SAFETY: these are the functions' types.
        let (is_running, holds_lock, run) = unsafe {
            (
                sys::function::<extern "C" fn() -> c_int>(None, c"Py_IsInitialized")?,
                sys::function::<extern "C" fn() -> c_int>(None, c"PyGILState_Check")?,
                sys::function::<Run>(None, c"PyRun_SimpleStringFlags")?,
            )
        };
        // Of ASCII text, Rust's debug form is also a Python literal.
        let script = format!(
            "(lambda sources: exec(compile(sources['loader'], '<poolscope>/loader.py', 'exec'), \
             {{'__name__': 'injected', 'SOURCES': sources}}))(dict({MODULES:?}))"
        );
        Some((run, CString::new(script).ok()?)).filter(|_| is_running() != 0 && holds_lock() != 0)
    });
    if let Some((run, script)) = &prepared {
        // SAFETY: this thread holds the GIL, and the script is a C string.
        unsafe { run(script.as_ptr(), std::ptr::null_mut()) };
    }
    let _thread = Entered::new();
    drop(prepared);
}

/// Looks for an interpreter, and tells the trace if its stacks cannot be read.
pub fn notice_python(thread: &Entered) {
    let was_known = python::remark().is_some();
    let session = current::session(thread);
    sys::preserving_errno(python::find);
    if let Some((session, text)) = session.zip(python::remark()).filter(|_| !was_known) {
        session.note(None, Body::Remark { text });
    }
}
