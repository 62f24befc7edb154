//! Makes the files of `record --report` in a process of their own.
//!
//! The report shares the job's limits on memory and files, and a process cannot catch its own abort
//! or kill. `record` must outlive both, so that it can end as its command did.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use super::report_files;
use crate::cli::context::{Context, draft_prefix};
use crate::{Error, Result};

/// Has the report of `traces` written, or warns that it was not.
pub fn start_and_wait(traces: &[PathBuf], directory: &Path, context: &Context) {
    let fault = match run_apart(traces, directory) {
        // An ordinary error has been explained already.
        Ok(status) if status.code().is_some_and(|code| code <= 3) => return,
        Ok(status) => status.to_string(),
        Err(cause) => cause.to_string(),
    };
    context.warn(format!(
        "the report could not be finished ({fault}). The traces are whole: where the limits are \
         higher, run `poolscope report` on {}",
        directory.display()
    ));
}

fn run_apart(traces: &[PathBuf], directory: &Path) -> io::Result<ExitStatus> {
    // This name still works if the executable was replaced while the job ran.
    let mut child =
        Command::new("/proc/self/exe").arg("record-report").stdin(Stdio::piped()).spawn()?;
    // A run can have more traces than a command line has room for.
    let paths: Vec<&[u8]> = traces.iter().map(|path| path.as_os_str().as_bytes()).collect();
    // If the child does not read them all, its status says why.
    let _ = child.stdin.take().map(|mut input| input.write_all(&paths.join(&0)));
    let status = child.wait()?;
    let prefix = draft_prefix(child.id());
    for entry in directory.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
    Ok(status)
}

/// The other process's side. Standard input has the traces' paths, with zero bytes between them.
pub fn run(context: &Context) -> Result<()> {
    let mut paths = Vec::new();
    io::stdin().read_to_end(&mut paths).map_err(|cause| {
        Error::usage(cause.to_string(), "`poolscope record --report` starts this command itself")
    })?;
    let traces: Vec<PathBuf> =
        paths.split(|&byte| byte == 0).map(|path| OsStr::from_bytes(path).into()).collect();
    let files = report_files::write(&traces, context)?;
    for file in &files {
        context.remark(format!("wrote {}", file.display()));
    }
    let page = files[0].with_extension("html");
    crate::cli::report::write(&traces, &page, context)?;
    context.remark(format!("wrote {}", page.display()));
    Ok(())
}
