//! A scratch directory with a worker and launchers in it, which any user can run.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::Value;

use crate::recording::Scratch;
use crate::{Outcome, compile_with, skipped};

/// The ways in which `./launcher` starts a program through libc.
pub const WAYS: [&str; 16] = [
    "execve",
    "execv",
    "execvp",
    "execvpe",
    "execl",
    "execlp",
    "execle",
    "fexecve",
    "execveat",
    "system",
    "popen",
    "posix_spawn",
    "posix_spawnp",
    "vfork",
    "null",
    "crowded",
];
pub const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
pub const AS_NOBODY: &str = "/usr/bin/setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Builds a file of `programs/unseen`.
pub fn build(name: &str, variant: &str, arguments: &[&str]) -> PathBuf {
    compile_with(&format!("tests/programs/unseen/{name}.c"), variant, arguments)
}

/// It holds `hog`, `launcher`, and a static build of each.
pub fn workshop() -> Scratch {
    static PROGRAMS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let both = |name| [build(name, "", &[]), build(name, "-static", &["-static"])];
        ["hog", "launcher"].into_iter().flat_map(both).collect()
    });
    let scratch = Scratch::default();
    fs::set_permissions(scratch.path(), Permissions::from_mode(0o755)).unwrap();
    PROGRAMS.iter().for_each(|program| install(&scratch, program));
    scratch
}

/// Copies a program in. A process that this one forked could keep the copy open for writing, and so
/// from running, if it were made here.
pub fn install(scratch: &Scratch, program: &Path) {
    Outcome::of(std::process::Command::new("cp").arg(program).arg(scratch.path())).exits(0);
}

/// Without root, the calling test is reported as skipped.
pub fn is_root() -> bool {
    // SAFETY: `geteuid` has no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    if !is_root {
        skipped("only root can become another user");
    }
    is_root
}

/// The path of a library of the system's, if it is installed.
pub fn library(file: &str) -> Option<String> {
    let path = format!("/usr/lib/{}-linux-gnu/{file}", std::env::consts::ARCH);
    if !Path::new(&path).exists() {
        skipped(&format!("{file} is not installed"));
        return None;
    }
    Some(path)
}

impl Scratch {
    /// Records a line of `sh`, which must succeed, in place of any earlier run.
    #[track_caller]
    pub fn record_line(&self, options: &str, line: &str) -> Outcome {
        let _ = fs::remove_dir_all(self.path().join("run"));
        self.record(options, "sh", &["-ec", line]).exits(0)
    }

    /// The worst outcome of `check` with these arguments.
    #[track_caller]
    pub fn ruling(&self, arguments: &str) -> String {
        let check = self.poolscope(&format!("check --json {arguments}"));
        let json = check.json();
        let has = |word: &&str| {
            json["checks"].as_array().unwrap().iter().any(|own| own["outcome"] == *word)
        };
        let worst = ["failed", "unknown", "passed"].into_iter().find(has).unwrap();
        check.exits((worst != "passed").into());
        worst.to_owned()
    }

    /// What `summary` says went unseen in the run.
    #[track_caller]
    pub fn unseen(&self) -> Vec<Value> {
        self.poolscope("summary run --json").exits(0).json()["unseen"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn unseen_causes(&self) -> Vec<String> {
        self.unseen().iter().map(|own| own["cause"].as_str().unwrap().to_owned()).collect()
    }
}
