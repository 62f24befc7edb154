//! What the end-to-end tests share. They run the binaries that `tests/run` has built.

pub mod imported;
pub mod job;
pub mod known;
#[cfg(target_os = "linux")]
pub mod launching;
pub mod logged;
#[cfg(target_os = "linux")]
pub mod recording;
#[cfg(target_os = "linux")]
pub mod running;
#[cfg(target_os = "linux")]
pub mod service;
pub mod story;
pub mod viewed;

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// A binary of this workspace, built with the same profile as the test.
pub fn binary(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is not built: run the tests with tests/run", path.display());
    path
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// What a command did.
#[derive(Debug)]
pub struct Outcome {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Outcome {
        let output =
            command.stdin(Stdio::null()).output().unwrap_or_else(|e| panic!("{command:?}: {e}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let outcome = Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        };
        assert!(!outcome.stderr.contains("panicked"), "{command:?}: {}", outcome.stderr);
        outcome
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn remarks(self, text: &str) -> Outcome {
        assert!(self.stderr.contains(text), "no {text:?} in: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|e| panic!("{e}: {}{}", self.stdout, self.stderr))
    }
}

/// Runs `poolscope` in `directory`.
pub fn poolscope<S: AsRef<OsStr>>(
    directory: impl AsRef<Path>,
    args: impl IntoIterator<Item = S>,
) -> Outcome {
    Outcome::of(Command::new(binary("poolscope")).current_dir(directory).args(args))
}

/// Says that a test cannot run here. The test harness does not capture this line.
pub fn skipped(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}

/// The folder of public traces with known answers, which is kept outside the repository and named
/// by `POOLSCOPE_TEST_DATA`. Without it, the calling test is reported as skipped.
pub fn public_data() -> Option<PathBuf> {
    let folder = std::env::var_os("POOLSCOPE_TEST_DATA").map(PathBuf::from);
    if folder.is_none() {
        skipped("no public data (POOLSCOPE_TEST_DATA is not set)");
    }
    folder
}

/// Builds a C or C++ file of `tests/programs` (or a path from the repository's root), optimized and
/// without frame pointers, as released programs are.
pub fn compile(source: &str) -> PathBuf {
    compile_with(source, "", &[])
}

/// Like [`compile`], with more arguments. `variant` keeps this build apart from others of `source`.
pub fn compile_with(source: &str, variant: &str, arguments: &[&str]) -> PathBuf {
    let path = if source.contains('/') {
        repository().join(source)
    } else {
        repository().join("tests/programs").join(source)
    };
    let directory = binary("poolscope").with_file_name("programs");
    std::fs::create_dir_all(&directory).unwrap();
    let program = directory.join(format!("{}{variant}", path.file_stem().unwrap().display()));
    // Tests run at once, and one may be running the program that another builds.
    let draft = tempfile::tempdir_in(&directory).unwrap();
    let mut compiler = Command::new(if source.ends_with(".c") { "cc" } else { "c++" });
    compiler.args([
        "-O2",
        "-g",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fomit-frame-pointer",
        "-fno-builtin",
        "-pthread",
        "-D_GNU_SOURCE",
    ]);
    compiler.arg("-I").arg(repository().join("recorder/include")).arg(&path).args(arguments);
    Outcome::of(compiler.arg("-ldl").arg("-o").arg(draft.path().join("program"))).exits(0);
    std::fs::rename(draft.path().join("program"), &program).unwrap();
    program
}
