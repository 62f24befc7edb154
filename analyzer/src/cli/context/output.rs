//! Where results go. Files appear whole or not at all, and never replace an input or a trace.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use poolscope_schema::Error::UnsupportedFormat;
use poolscope_schema::record::{FILE_HEADER_BYTES, check_file_header};
use serde::Serialize;
use tempfile::TempPath;

use super::Context;
use crate::render::canvas::{Canvas, ImageFormat};
use crate::render::text;
use crate::{Error, Result};

const STANDARD_OUTPUT: &str = "standard output";

/// The input's name with another extension, in the current directory.
pub fn default_output(input: &Path, extension: &str) -> PathBuf {
    let name =
        if input == Path::new("-") { "poolscope".to_owned() } else { text::file_name(input) };
    let name = Path::new(name.trim_end_matches(".gz").trim_end_matches(".zst"));
    let stem = name.file_stem().filter(|_| !input.is_dir()).unwrap_or(name.as_os_str());
    format!("{}.{extension}", stem.to_string_lossy().trim_start_matches('/')).into()
}

/// An output that is being written. A file gets its name only in [`Output::finish`].
pub struct Output<'a> {
    context: &'a Context,
    /// As the user gave it.
    name: PathBuf,
    writer: BufWriter<Box<dyn Write + Send>>,
    /// The temporary file, and the path that it will take.
    pending: Option<(TempPath, PathBuf)>,
}

impl<'a> Output<'a> {
    fn new(context: &'a Context, name: &Path, writer: impl Write + Send + 'static) -> Self {
        let writer: Box<dyn Write + Send> = Box::new(writer);
        let writer = BufWriter::with_capacity(1 << 16, writer);
        Output { context, name: name.to_owned(), writer, pending: None }
    }

    fn standard(context: &'a Context) -> Self {
        Output::new(context, STANDARD_OUTPUT.as_ref(), io::stdout())
    }

    /// True if this is standard output, and a person is looking at it.
    pub fn is_terminal(&self) -> bool {
        self.name == Path::new(STANDARD_OUTPUT) && io::stdout().is_terminal()
    }

    /// The error for a failed write to this output.
    pub fn error(&self, cause: io::Error) -> Error {
        Error::write(&self.name, cause)
    }

    /// Writes a whole report. A closed pipe is no error.
    pub fn finish_with(mut self, report: &[u8]) -> Result<()> {
        self.context.state().check_unchanged()?;
        let written = self.write_all(report).map_err(|cause| self.error(cause));
        match written.and_then(|()| self.finish()) {
            Err(Error::Write { cause, .. }) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            other => other,
        }
    }

    pub fn finish_with_json(self, report: &impl Serialize) -> Result<()> {
        let json =
            serde_json::to_string_pretty(report).map_err(|cause| self.error(cause.into()))?;
        self.finish_with(text::json(json + "\n").as_bytes())
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush().map_err(|cause| self.error(cause))?;
        let Output { context, name, writer, pending } = self;
        context.state().check_unchanged()?;
        drop(writer);
        let Some((temporary, path)) = pending else { return Ok(()) };
        temporary.persist(path).map_err(|failure| Error::write(&name, failure.error))
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl Context {
    /// Writes a report to standard output. Control characters other than tabs and line breaks are
    /// escaped, and a closed pipe is no error.
    pub fn print(&self, report: impl Display) -> Result<()> {
        let cells: Vec<String> = report.to_string().split('\t').map(text::terminal_lines).collect();
        Output::standard(self).finish_with(cells.join("\t").as_bytes())
    }

    pub fn print_json(&self, report: &impl Serialize) -> Result<()> {
        Output::standard(self).finish_with_json(report)
    }

    /// Starts an output. `-` is standard output.
    pub fn create(&self, path: &Path) -> Result<Output<'_>> {
        self.create_with_mode(path, 0o666)
    }

    /// Starts a file that only its owner can read, as a trace must be.
    pub fn create_private(&self, path: &Path) -> Result<Output<'_>> {
        self.create_with_mode(path, 0o600)
    }

    /// Writes a whole output. `-` is standard output.
    pub fn write_file<T>(
        &self,
        path: &Path,
        write: impl FnOnce(&mut Output) -> io::Result<T>,
    ) -> Result<T> {
        let mut output = self.create(path)?;
        let value = write(&mut output).map_err(|cause| output.error(cause))?;
        output.finish().map(|()| value)
    }

    /// Writes a picture as PNG or SVG, by the path's extension.
    pub fn write_image(&self, path: &Path, canvas: &Canvas) -> Result<()> {
        let format = ImageFormat::of(path)?;
        self.write_file(path, |output| canvas.write(format, output))
    }

    /// Keeps outputs from replacing `input`. The methods that open inputs call this.
    pub fn protect(&self, input: &Path) {
        self.state().inputs.extend(input.canonicalize());
    }

    #[cfg_attr(not(unix), expect(unused_variables, unused_mut))]
    fn create_with_mode(&self, path: &Path, mode: u32) -> Result<Output<'_>> {
        if path == Path::new("-") {
            return Ok(Output::standard(self));
        }
        let failed = |cause| Error::write(path, cause);
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            // A device or a pipe is written in place. A directory fails here.
            return Ok(Output::new(
                self,
                path,
                File::options().write(true).open(path).map_err(failed)?,
            ));
        }
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let is_input = self.state().inputs.contains(&target);
        if is_input || is_trace(&target) {
            let what = if is_input { "an input of this command" } else { "an existing trace" };
            let message = format!("will not replace {}: it is {what}", path.display());
            return Err(Error::usage(message, "give the output another name"));
        }
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
        let directory = target.parent().unwrap_or(Path::new(""));
        let (file, temporary) = tempfile::Builder::new()
            .prefix(&draft_prefix(std::process::id()))
            .make_in(directory, |path| options.write(true).create_new(true).open(path))
            .map_err(failed)?
            .into_parts();
        Ok(Output { pending: Some((temporary, target)), ..Output::new(self, path, file) })
    }
}

/// How the names of the files begin that a process has not finished writing.
pub fn draft_prefix(pid: u32) -> String {
    format!(".poolscope-{pid}-")
}

fn is_trace(path: &Path) -> bool {
    let mut header = [0; FILE_HEADER_BYTES];
    match File::open(path).and_then(|mut file| file.read_exact(&mut header)) {
        Ok(()) if matches!(check_file_header(&header), Ok(_) | Err(UnsupportedFormat { .. })) => {
            true
        }
        // It may be a trace that is damaged, or that only its owner can read.
        _ => {
            path.extension().is_some_and(|extension| extension == "pscope")
                && path.metadata().is_ok_and(|existing| existing.len() > 0)
        }
    }
}
