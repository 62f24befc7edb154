//! Looks at the program that is to be recorded, to say what the recording cannot see of it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::cli::context::Context;

/// A script's first line is within this much of its file.
const START_BYTES: u64 = 4 << 10;

pub struct Program {
    path: PathBuf,
}

impl Program {
    /// Searches as a shell would. `None` only if there is surely no such file.
    pub fn find(name: &OsStr) -> Option<Program> {
        let path = if name.as_encoded_bytes().contains(&b'/') {
            Some(PathBuf::from(name)).filter(|path| !matches!(path.try_exists(), Ok(false)))
        } else {
            let search = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
            let files: Vec<_> = std::env::split_paths(&search)
                .map(|directory| directory.join(name))
                .filter(|path| path.is_file())
                .collect();
            files
                .iter()
                .find(|path| path.metadata().is_ok_and(|found| found.mode() & 0o111 != 0))
                .or(files.first())
                .cloned()
        };
        Some(Program { path: path? })
    }

    /// Its name, as part of a directory's.
    pub fn short_name(&self) -> String {
        let name = self.path.file_stem().unwrap_or_default().to_string_lossy();
        name.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).take(32).collect()
    }

    fn start(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        // A program may be executable and not readable; then nothing can be said of it.
        let _ =
            File::open(&self.path).and_then(|file| file.take(START_BYTES).read_to_end(&mut bytes));
        bytes
    }

    /// The words after `#!`, if it is a script.
    fn interpreter(&self) -> Vec<String> {
        let start = self.start();
        let line =
            start.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next());
        String::from_utf8_lossy(line.unwrap_or_default())
            .split_whitespace()
            .map(str::to_owned)
            .collect()
    }

    /// Tells the user, after the run, what the heap of a Python leaves out.
    pub fn explain(&self, context: &Context) {
        let interpreter = self.interpreter();
        let is_python = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
        };
        let uses_malloc =
            std::env::var("PYTHONMALLOC").is_ok_and(|value| value.starts_with("malloc"));
        if !uses_malloc
            && (is_python(&self.path) || interpreter.iter().any(|word| is_python(Path::new(word))))
        {
            context.remark("Python keeps objects of up to 512 bytes outside the heap; `poolscope top --pool process` shows them, and PYTHONMALLOC=malloc records each one");
        }
    }
}
