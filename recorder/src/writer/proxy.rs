//! Has the sealer make the files of a process that may not make them itself: one that has become
//! another user, has changed its root, or has a low `ulimit -f`.
//!
//! The process connects to the sealer's socket, and sends the run's key and its own description. It
//! gets back two open files, the control file and its own spool. No permission changes, so the traces
//! and the other spools stay closed to its user.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use poolscope_schema::note::Process;
use poolscope_schema::spool::word;
use poolscope_schema::{Body, Note, record};

use super::files::Files;
use crate::options::Options;
use crate::spool::{SpoolDir, name_part};
use crate::sys::{self, Mapping, Need, socket};

/// How long either side waits for the other.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// The name is abstract, so it can be reached from under any root and by any user.
pub fn address(options: &Options) -> io::Result<SocketAddr> {
    let directory = options.directory.as_os_str().as_encoded_bytes().iter();
    let directory = directory.fold(0, |hash, &byte| sys::mix(hash ^ u64::from(byte)));
    SocketAddr::from_abstract_name(format!(
        "poolscope-{}-{directory:x}",
        name_part(&options.run_id)
    ))
}

/// True for the errors that the sealer would not meet in this process's place.
pub fn could_help(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    sys::allows(Need::Socket)
        && matches!(
            error.kind(),
            PermissionDenied | NotFound | NotADirectory | ReadOnlyFilesystem | FileTooLarge
        )
}

pub fn ask_for_files(options: &Options, process: Process) -> io::Result<(SpoolDir, Files)> {
    let refused = || io::Error::from_raw_os_error(libc::EACCES);
    let key = options.key.as_ref().ok_or_else(refused)?;
    let mut sealer = UnixStream::connect_addr(&address(options)?)?;
    // Anybody can take a free name, and must not learn the key by that.
    if ![0, key.owner].contains(&socket::peer(&sealer)?.1) {
        return Err(refused());
    }
    sealer.set_read_timeout(Some(PATIENCE))?;
    sealer.set_write_timeout(Some(PATIENCE))?;
    let mut request = key.secret.to_le_bytes().to_vec();
    record::append_notes(&mut request, &[Note::at(0, Body::Process(Box::new(process)))]);
    sealer.write_all(&request)?;
    sealer.shutdown(Shutdown::Write)?;

    let mut name = vec![0; 512];
    let (length, files) = socket::receive_files(&sealer, &mut name)?;
    let [control, spool] = files.ok_or_else(refused)?;
    let spool_dir = SpoolDir::with_control(SpoolDir::locate(options), options, &control)?;
    let spool = Mapping::shared(&spool, spool.metadata()?.len())?;
    spool.keep_from_children();
    spool.touch_pages_singly();
    let start_us = spool.words().get(word::START_MONOTONIC_US).ok_or_else(refused)?.load(Acquire);
    let name = PathBuf::from(String::from_utf8_lossy(&name[..length]).into_owned());
    Ok((spool_dir, Files { trace_path: options.directory.join(name), spool, start_us }))
}
