//! The calls that a borrowed thread makes to load the recorder, as a table for the stub to work through.
//!
//! The thread gets the library, the spool and the control page as open files through a socket, so
//! it needs no path of ours and no right of ours. It reports through the same socket. If the files
//! do not come, it only closes the socket.

use std::ffi::{CStr, CString, c_int};
use std::time::{Duration, SystemTime};

use super::glibc::Glibc;
use super::stub::{ERRAND_BYTES, GATE, STEP_WORDS};
use crate::writer::attached::{ENTRY, LOADED_NAME, LOADING_PATH, Request};

/// How long the thread may wait for another one that is loading a library.
const LOCK_PATIENCE: Duration = Duration::from_millis(10);
const ERROR_BYTES: usize = 512;
const NONE: u64 = u64::MAX;

/// The address of a word in the target, whose value is read when a step needs it.
#[derive(Clone, Copy)]
struct Cell(u64);

/// A step is taken if a cell has any of these bits, or if it has none.
#[derive(Clone, Copy)]
struct When(Cell, u64, bool);

impl Cell {
    fn is_zero(self) -> When {
        When(self, u32::MAX.into(), false)
    }

    fn is_null(self) -> When {
        When(self, u64::MAX, false)
    }

    fn is_set(self) -> When {
        When(self, u64::MAX, true)
    }

    fn is_open(self) -> When {
        When(self, 1 << 31, false)
    }
}

pub struct Errand {
    region: u64,
    /// The region's first half holds the steps, and its second what they use.
    steps: Vec<u64>,
    data: Vec<u64>,
    /// Where the thread gets the descriptor of our end of the socket.
    pub our_socket: u64,
}

/// What the thread reports.
pub enum Report {
    Entered,
    /// Another thread had the loader's lock, or the files did not come.
    NotNow,
    NotLoaded(String),
    /// The recorder was loaded, and answered with this `errno`.
    NotStarted(c_int),
}

impl Errand {
    fn put(&mut self, words: &[u64]) -> u64 {
        self.data.extend(words);
        self.region + (ERRAND_BYTES / 2 + 8 * (self.data.len() - words.len())) as u64
    }

    fn value(&mut self, value: u64) -> Cell {
        Cell(self.put(&[value]))
    }

    /// A cell that points at `words`.
    fn pointer(&mut self, words: &[u64]) -> Cell {
        let address = self.put(words);
        self.value(address)
    }

    fn text(&mut self, text: &CStr) -> Cell {
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        self.pointer(&text.to_bytes_with_nul().chunks(8).map(word).collect::<Vec<_>>())
    }

    /// Adds a step, and returns the cell of its result, which is `otherwise` if it is not taken.
    fn call(
        &mut self,
        When(cell, mask, has_any): When,
        function: Cell,
        arguments: &[Cell],
        otherwise: u64,
    ) -> Cell {
        self.steps.extend([cell.0, mask, has_any.into(), function.0]);
        self.steps
            .extend((0..STEP_WORDS - 5).map(|index| arguments.get(index).unwrap_or(&function).0));
        self.steps.push(otherwise);
        Cell(self.region + 8 * (self.steps.len() as u64 - 1))
    }

    /// A `msghdr` of these parts, each an address and a length, and of this control message.
    fn message(&mut self, parts: &[u64], control: [u64; 2]) -> Cell {
        let vector = self.put(parts);
        self.pointer(&[0, 0, vector, parts.len() as u64 / 2, control[0], control[1], 0])
    }

    pub fn new(region: u64, glibc: &Glibc, request: &Request) -> Errand {
        let found = &glibc.functions;
        let steps = vec![region + 16, found.errno];
        let mut own = Errand { region, steps, data: Vec::new(), our_socket: 0 };
        let [
            zero,
            syscall,
            format,
            lock_until,
            unlock,
            add_fork_handler,
            remove_handlers,
            open,
            symbol,
        ] = [
            0,
            found.syscall,
            found.format,
            found.lock_until,
            found.unlock,
            found.add_fork_handler,
            found.remove_handlers,
            found.open,
            found.symbol,
        ]
        .map(|value| own.value(value));
        let [pair, receive, send, close] =
            [libc::SYS_socketpair, libc::SYS_recvmsg, libc::SYS_sendmsg, libc::SYS_close]
                .map(|call| own.value(call as u64));
        let [family, kind, receiving, sending, if_loaded, for_good] = [
            libc::AF_UNIX,
            libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC,
            libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC,
            libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            libc::RTLD_NOW | libc::RTLD_NOLOAD,
            libc::RTLD_NOW | libc::RTLD_NODELETE,
        ]
        .map(|flags| own.value(flags as u64));
        let always = zero.is_null();

        // Descriptors are half a word each. The other half of their cells is ignored.
        let sockets = own.put(&[NONE, NONE]);
        let (socket, other_end, sockets) = (Cell(sockets), Cell(sockets + 4), own.value(sockets));
        own.our_socket = other_end.0;
        own.call(always, syscall, &[pair, family, kind, zero, sockets], 0);
        own.call(other_end.is_open(), syscall, &[close, other_end], 0);
        let (byte, rights) = (own.put(&[0]), own.put(&[0, 0, NONE, NONE, NONE]));
        let files @ [spool, control, library] = [16, 20, 24].map(|offset| Cell(rights + offset));
        let message = own.message(&[byte, 1], [rights, 28]);
        own.call(socket.is_open(), syscall, &[receive, socket, message, receiving], 0);

        let deadline = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()) + LOCK_PATIENCE;
        let deadline = own.pointer(&[deadline.as_secs(), deadline.subsec_nanos().into()]);
        let (lock, gate) = (own.value(glibc.loader_lock), own.value(glibc.stub + GATE));
        let busy = own.call(library.is_open(), lock_until, &[lock, deadline], 1);
        let locked = busy.is_zero();
        // A child that another thread forked meanwhile would inherit a loader that is half-way.
        own.call(locked, add_fork_handler, &[gate, zero, zero, gate], 0);

        let name = own.text(LOADED_NAME);
        let is_new = own.call(locked, open, &[name, if_loaded], 1).is_null();
        let (path, room) = (own.pointer(&[0; ERROR_BYTES / 8]), own.value(ERROR_BYTES as u64));
        let pattern = own.text(&CString::new(format!("{LOADING_PATH}%d")).unwrap_or_default());
        own.call(is_new, format, &[path, room, pattern, library], 0);
        own.call(is_new, open, &[path, for_good], 0);
        let (error_text, last_error) =
            (own.put(&[0; ERROR_BYTES / 8]), found.error.map(|at| own.value(at)));
        if let Some(last_error) = last_error {
            let (copy, pattern) = (own.value(error_text), own.text(c"%s"));
            let error = own.call(is_new, last_error, &[], 0);
            own.call(error.is_set(), format, &[copy, room, pattern, error], 0);
        }
        let handle = own.call(locked, open, &[name, if_loaded], 0);
        let (entry, request) = (own.text(ENTRY), own.pointer(&request.words()));
        let entry = own.call(handle.is_set(), symbol, &[handle, entry], 0);
        let answer = own.call(entry.is_set(), entry, &[request, handle, spool, control], NONE);
        if let Some(last_error) = last_error {
            own.call(locked, last_error, &[], 0);
        }
        own.call(locked, unlock, &[lock], 0);
        own.call(locked, remove_handlers, &[gate], 0);

        for file in files {
            own.call(file.is_open(), syscall, &[close, file], 0);
        }
        let report = own.message(&[busy.0, 4, answer.0, 4, error_text, ERROR_BYTES as u64], [0, 0]);
        own.call(socket.is_open(), syscall, &[send, socket, report, sending], 0);
        own.call(socket.is_open(), syscall, &[close, socket], 0);
        own
    }

    /// The start of the region. Its first word must be written last: it tells the stub to go ahead.
    pub fn words(&self) -> Vec<u64> {
        let mut words = self.steps.clone();
        assert!(words.len().max(self.data.len()) < ERRAND_BYTES / 16);
        words.resize(ERRAND_BYTES / 16, 0);
        words.extend(&self.data);
        words
    }
}

impl Report {
    pub const BYTES: usize = 8 + ERROR_BYTES;

    pub fn read(bytes: &[u8; Report::BYTES]) -> Report {
        let number = |index: usize| c_int::from_ne_bytes(bytes.as_chunks().0[index]);
        let error = CStr::from_bytes_until_nul(&bytes[8..]).unwrap_or_default();
        match (number(0), number(1)) {
            (0, 0) => Report::Entered,
            (0, -1) => Report::NotLoaded(error.to_string_lossy().into_owned()),
            (0, errno) => Report::NotStarted(errno),
            _ => Report::NotNow,
        }
    }
}
