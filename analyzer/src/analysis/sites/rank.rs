//! Tells the user's own frames from those of libraries, runtimes and allocators.
//!
//! A stack's site is its innermost frame of the highest rank. Nothing in a trace says whose code
//! a frame is, so the rules go by where files are installed and by well-known names.

use poolscope_schema::note::COMPILED_CODE;

use super::frame::{Frame, base_name, without_return_type};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// Allocators and their thin wrappers, and what starts a process, a thread or an import.
    Plumbing,
    /// A function that the trace shows to pass requests on to the allocator.
    Wrapper,
    /// A language's standard library, or a framework's core.
    Runtime,
    /// An address in a program or a library that has no symbol for it.
    Nameless,
    /// Installed code of others.
    Library,
    Own,
    /// The user's JavaScript or Java, which says more than the runtime's native code.
    Script,
    /// Under an interpreter, any Python frame says more than a native one.
    PythonRuntime,
    PythonLibrary,
    PythonOwn,
}

#[rustfmt::skip]
const PLUMBING: &[&str] = &[
    "malloc", "calloc", "realloc", "reallocarray", "aligned_alloc", "posix_memalign", "memalign",
    "strdup", "strndup", "xmalloc", "xcalloc", "xrealloc", "xstrdup", "xmemdup", "zmalloc",
    "zcalloc", "zrealloc", "_start", "start_thread", "clone", "clone3", "__clone", "__clone3",
];
#[rustfmt::skip]
const PLUMBING_PREFIXES: &[&str] = &[
    "operator new", "__libc_", "__rust_", "__rustc", "__rdl_", "__rg_", "poolscope_recorder::",
    "g_malloc", "g_realloc", "ztrymalloc", "ztrycalloc", "ztryrealloc", "zmalloc_", "zcalloc_",
    "zrealloc_", "CRYPTO_malloc", "CRYPTO_zalloc", "PyMem_", "_PyMem_", "PyObject_Malloc",
    "PyObject_Calloc", "PyObject_Realloc", "_PyObject_Malloc", "_PyObject_Calloc",
    "_PyObject_Realloc", "torch::unwind", "torch::CapturedTraceback", "torch::cuda::", "c10::",
    "c10_npu::", "at::detail::", "at::native::empty", "at::native::resize", "at::empty",
    "at::_ops::empty", "aten::empty", "aten::resize_", "at::(anonymous namespace)::",
    "alloc::raw_vec::", "alloc::alloc::",
];
#[rustfmt::skip]
const RUNTIME_PREFIXES: &[&str] = &[
    "std::", "core::", "alloc::", "hashbrown::", "__gnu_cxx::", "torch::", "at::", "aten::", "_IO_",
    "__GI_", "_dl_", "_nl_",
];
#[rustfmt::skip]
const RUNTIME_PATHS: &[&str] = &[
    "/rustc/", "/rustlib/", "/rust/deps/", "/include/c++/", "/libstdc++", "/sysdeps/", "/python-3.",
    "/Python-3.", "/python-split", "library/alloc/src/", "library/core/src/", "library/std/src/",
];
#[rustfmt::skip]
const RUNTIME_MODULES: &[&str] = &[
    "libc.", "libc-", "libc++", "libstdc++", "libgcc_s", "libpthread", "libdl.", "libm.", "ld-",
    "libstd-", "libjemalloc", "libtcmalloc", "libmimalloc",
];
#[rustfmt::skip]
const LIBRARY_PATHS: &[&str] = &[
    "/usr/include/", "/usr/local/include/", "/registry/src/", "/git/checkouts/", "/third_party/",
    "/vendor/", "/_deps/", "/site-packages/", "/dist-packages/",
];
const LIBRARY_DIRECTORIES: &[&str] =
    &["/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/local/lib/", "/usr/local/cuda"];
/// Python packages that do the allocating on everybody's behalf.
const FRAMEWORKS: &[&str] =
    &["torch/", "torch_npu/", "paddle/", "numpy/", "triton/", "einops/", "poolscope/"];

pub(super) fn rank(frame: &Frame) -> Rank {
    let file = frame.file.as_deref().unwrap_or("").replace('\\', "/");
    let is_python = [".py", ".pyx", ".ipynb"].iter().any(|ending| file.ends_with(ending))
        || (file.starts_with('<') && frame.module.is_none());
    if is_python { python(&file) } else { native(frame, &file) }
}

fn python(file: &str) -> Rank {
    if file.starts_with("<frozen importlib") {
        return Rank::Plumbing;
    }
    let in_framework = |path: &str| FRAMEWORKS.iter().any(|package| path.starts_with(package));
    if let Some((_, installed)) = file.rsplit_once("-packages/") {
        return if in_framework(installed) { Rank::PythonRuntime } else { Rank::PythonLibrary };
    }
    let lower = file.to_ascii_lowercase();
    let standard = lower.contains("/lib/python3")
        || lower.contains("/lib64/python3")
        || (lower.contains("/python3") || lower.contains("conda")) && lower.contains("/lib/");
    let made_up = ["<frozen", "<built-in", "<eval_with_key", "<poolscope>"];
    let generated = made_up.iter().any(|p| file.starts_with(p))
        || file.contains("/_poolscope_agent/")
        || file.contains("/torchinductor_");
    // The profiler cuts off the directory of installed packages.
    if standard || generated || in_framework(file) || file.contains("/pytorch/torch/") {
        Rank::PythonRuntime
    } else {
        Rank::PythonOwn
    }
}

fn native(frame: &Frame, file: &str) -> Rank {
    let function = owner(frame.function.as_deref().unwrap_or(""));
    let module = frame.module.as_deref().unwrap_or("");
    let starts = |text: &str, list: &[&str]| list.iter().any(|prefix| text.starts_with(prefix));
    let holds = |text: &str, list: &[&str]| list.iter().any(|part| text.contains(part));

    if is_recorder(frame) || PLUMBING.contains(&function) || starts(function, PLUMBING_PREFIXES) {
        Rank::Plumbing
    } else if function.starts_with("torch::autograd::generated::") && function.contains("::apply(")
        || function.starts_with("torch::autograd::AccumulateGrad::")
    {
        // A backward pass has no Python frames; its node at least names the operation.
        Rank::Library
    } else if is_runtime_module(module)
        || holds(file, RUNTIME_PATHS)
        || starts(function, RUNTIME_PREFIXES) && !(file.ends_with(".rs") && frame.line.is_some())
    {
        Rank::Runtime
    } else if module.is_empty() && frame.line.is_none() {
        if function.is_empty() { Rank::Plumbing } else { Rank::Runtime }
    } else if module == COMPILED_CODE {
        compiled(function, file)
    } else if function.is_empty() && file.is_empty() {
        Rank::Nameless
    } else if holds(file, LIBRARY_PATHS)
        || module.contains(".so")
            && (starts(module, LIBRARY_DIRECTORIES) || holds(module, LIBRARY_PATHS))
    {
        Rank::Library
    } else {
        Rank::Own
    }
}

/// The rank of a frame that Node or Java compiled while it ran.
fn compiled(function: &str, file: &str) -> Rank {
    let is_javas = ["java.", "javax.", "jdk.", "sun."].iter().any(|own| function.starts_with(own));
    let is_stub = file.is_empty() && (!function.contains('.') || function.contains([':', ' ']));
    if is_stub {
        Rank::Plumbing
    } else if is_javas || file.starts_with("node:") || file.contains("/node_modules/") {
        Rank::Library
    } else {
        Rank::Script
    }
}

/// The type that a native method belongs to, and whether its name says that it allocates.
pub(super) fn method(frame: &Frame) -> Option<(String, bool)> {
    frame.function.as_deref().filter(|name| name.contains("::"))?;
    let function = frame.short_function();
    let (owner, name) = function.rsplit_once("::")?;
    let allocates = ["allocate", "alloc"].iter().any(|word| name.eq_ignore_ascii_case(word));
    Some((owner.to_owned(), allocates))
}

/// True for the frames of our own Rust allocator and C header, which are no part of the program.
pub(super) fn is_recorder(frame: &Frame) -> bool {
    let is_ours = |name: &str| {
        owner(name).starts_with("poolscope_recorder::")
            || name.starts_with("poolscope_") && !name.contains("::")
    };
    frame.function.as_deref().is_some_and(is_ours)
}

pub(super) fn is_runtime_module(path: &str) -> bool {
    let name = base_name(path);
    name.contains(".so") && RUNTIME_MODULES.iter().any(|prefix| name.starts_with(prefix))
}

/// Beyond this frame lies only the `main` that the compiler wrote.
pub(super) fn starts_rust_program(frame: &Frame) -> bool {
    frame.function.as_deref().is_some_and(|name| name.starts_with("std::rt::lang_start"))
}

/// True if autograd itself asked for the memory. `frames` begin at the allocator.
pub(super) fn makes_autograd_nodes(frames: &[Frame]) -> bool {
    let mut functions = frames.iter().filter_map(|frame| frame.function.as_deref()).map(owner);
    let is_passed = |name: &&str| {
        ["operator new", "malloc", "std::", "__gnu_cxx::"].iter().any(|p| name.starts_with(p))
    };
    let asker = functions
        .find(|name| !is_passed(name))
        .and_then(|name| name.strip_prefix("torch::autograd::"));
    let makers = ["VariableType::", "Node::", "SavedVariable::", "collect_next_edges"];
    asker.is_some_and(|name| makers.iter().any(|maker| name.starts_with(maker)))
}

pub(super) fn is_compiled(frame: &Frame) -> bool {
    frame.module.as_deref() == Some(COMPILED_CODE)
}

/// True for the entry to one of PyTorch's operators.
pub(super) fn is_operator(frame: &Frame) -> bool {
    let function = frame.function.as_deref().unwrap_or("");
    function.starts_with("at::_ops::") || function.starts_with("aten::")
}

/// The path that says whose a function is. For Rust's `<Type as Trait>::f` that is the type's,
/// or the trait's where the type is generic or built in.
fn owner(function: &str) -> &str {
    let Some(inner) = function.strip_prefix('<') else { return without_return_type(function) };
    let inner = inner.trim_start_matches(['<', '&']).trim_start_matches("mut ");
    match inner.split_once(" as ") {
        Some((own_type, of_trait)) if !own_type.contains("::") => of_trait,
        _ => inner,
    }
}
