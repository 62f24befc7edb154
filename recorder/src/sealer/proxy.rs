//! Makes the files of processes that may not make them themselves. [`crate::writer::proxy`] asks.

use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use poolscope_schema::note::Process;
use poolscope_schema::record::{Header, RECORD_HEADER_BYTES, RecordKind};
use poolscope_schema::{Body, decode_notes};

use super::procfs;
use crate::options::Options;
use crate::spool::{SpoolDir, private_file};
use crate::sys::{self, socket};
use crate::writer::{Files, identity, proxy};

/// Any user can connect, so both the connections and what they send are bounded.
const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: u64 = 256 << 10;

/// Answers requests on threads of its own, for as long as the sealer's process lives.
pub fn serve(spool_dir: &Arc<SpoolDir>, options: &Options) -> io::Result<()> {
    let Some(key) = options.key else { return Ok(()) };
    let listener = UnixListener::bind_addr(&proxy::address(options)?)?;
    let shared = Arc::new(spool_dir.clone());
    sys::spawn::thread(move || {
        for client in listener.incoming().map_while(Result::ok) {
            if Arc::strong_count(&shared) <= MAX_CONNECTIONS {
                let spool_dir = shared.clone();
                // A client that gets no answer reports itself as unrecorded.
                let _ = sys::spawn::thread(move || drop(answer(&client, key.secret, &spool_dir)));
            }
        }
    })
}

fn answer(mut client: &UnixStream, secret: u128, spool_dir: &SpoolDir) -> io::Result<()> {
    client.set_read_timeout(Some(proxy::PATIENCE))?;
    let (mut given, mut request) = ([0; 16], Vec::new());
    client.read_exact(&mut given)?;
    if u128::from_le_bytes(given) != secret {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.take(MAX_REQUEST_BYTES).read_to_end(&mut request)?;
    let mut process = description(&request).ok_or(io::ErrorKind::InvalidData)?;
    let (pid, _) = socket::peer(client)?;
    (process.pid, process.host) = (Some(pid), sys::host_and_kernel().0);
    // Under another root, the process could not read these itself.
    if process.executable.is_empty() {
        process.command = identity::shown_command(procfs::command(pid.into()));
        process.executable = procfs::executable(pid.into()).unwrap_or_default();
    }

    let _hold = spool_dir.hold()?;
    let files = Files::create_when_there_is_room(spool_dir, process)?;
    let name = files.trace_path.file_name().unwrap_or_default();
    let spool = private_file().open(spool_dir.path.join(name).with_extension("spool"))?;
    let control = spool_dir.open_to_keep_sealer()?;
    socket::send_files(client, name.as_encoded_bytes(), [&control, &spool])
}

fn description(record: &[u8]) -> Option<Process> {
    let payload = record.get(RECORD_HEADER_BYTES..)?;
    Header::parse(record).ok()?.verify(payload).ok()?;
    match decode_notes(RecordKind::NOTES, payload).ok()?.pop()?.body {
        Body::Process(process) => Some(*process),
        _ => None,
    }
}
