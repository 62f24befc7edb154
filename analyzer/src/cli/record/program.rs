//! Looks at the program that is to be recorded, to say what the recording cannot see of it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::cli::context::Context;

/// Program headers and a script's first line are within this much of a file.
const START_BYTES: u64 = 64 << 10;
const SET_ID_BITS: u32 = 0o6000;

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

    /// Why the loader would not preload anything into it.
    fn obstacle(&self) -> Option<&'static str> {
        let start = self.start();
        let (own, found) = (Path::new("/proc/self").metadata().ok()?, self.path.metadata().ok()?);
        let changes_user =
            found.mode() & SET_ID_BITS != 0 && (found.uid(), found.gid()) != (own.uid(), own.gid());
        if changes_user {
            return Some(
                "is setuid or setgid, and the loader preloads nothing into such a program",
            );
        }
        let Ok(header) = FileHeader64::<object::NativeEndian>::parse(&*start) else {
            return start
                .starts_with(b"\x7fELF")
                .then_some("is not a 64-bit program of this machine");
        };
        let headers = header.program_headers(object::NativeEndian, &*start).ok()?;
        let is_dynamic =
            headers.iter().any(|header| header.p_type(object::NativeEndian) == PT_INTERP);
        (!is_dynamic).then_some("is statically linked, so its malloc cannot be replaced")
    }

    /// Tells the user, after the run, what was not recorded and why.
    pub fn explain(&self, nothing_was_recorded: bool, context: &Context) {
        let interpreter = self.interpreter();
        let executable = interpreter.first().map_or(self.path.clone(), PathBuf::from);
        let obstacle = Program { path: executable.clone() }.obstacle();
        let advice = "`--pools none` samples any program from outside, and a Rust one can link poolscope-recorder";
        match obstacle {
            Some(why) if nothing_was_recorded => context.warn(format!("nothing was recorded: {} {why}. {advice}", executable.display())),
            Some(why) => context.remark(format!("the malloc of the command itself was not recorded: {} {why}", executable.display())),
            None if nothing_was_recorded => context.warn(format!(
                "nothing was recorded: {} did not load the preload library, as happens with file capabilities or another C library. {advice}",
                executable.display()
            )),
            None => {}
        }

        let is_python = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
        };
        let uses_malloc =
            std::env::var("PYTHONMALLOC").is_ok_and(|value| value.starts_with("malloc"));
        if !uses_malloc
            && (is_python(&self.path) || interpreter.iter().any(|word| is_python(Path::new(word))))
        {
            context.remark("Python keeps objects of up to 512 bytes in its own pools; they show only with PYTHONMALLOC=malloc");
        }
    }
}
