//! What a Unix socket can do beyond bytes: carry open files, and say who is at the other end.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;

/// A control message with descriptors, laid out as `CMSG_DATA` has it on 64-bit Linux.
#[repr(C)]
struct Files<const N: usize> {
    header: libc::cmsghdr,
    descriptors: [c_int; N],
}

/// Runs `transfer` on a message of these bytes and this control message.
fn with_message<const N: usize>(
    bytes: *mut [u8],
    files: &mut Files<N>,
    transfer: impl Fn(*mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut data = libc::iovec { iov_base: bytes.cast(), iov_len: bytes.len() };
    // SAFETY: zeroes are a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    message.msg_control = std::ptr::from_mut(files).cast();
    message.msg_controllen = size_of::<Files<N>>() as _;
    loop {
        match usize::try_from(transfer(&raw mut message)).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// Sends a few bytes, which must not be none, and open files with them.
pub fn send_files<const N: usize>(
    socket: &UnixStream,
    bytes: &[u8],
    files: [&File; N],
) -> io::Result<()> {
    // SAFETY: zeroes are a valid `cmsghdr`.
    let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
    (header.cmsg_level, header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    header.cmsg_len = (size_of::<libc::cmsghdr>() + N * size_of::<c_int>()) as _;
    let mut files = Files { header, descriptors: files.map(File::as_raw_fd) };
    // SAFETY: the message points at the bytes and the files, which the kernel only reads.
    let send =
        |message| unsafe { libc::sendmsg(socket.as_raw_fd(), message as _, libc::MSG_NOSIGNAL) };
    with_message(std::ptr::from_ref(bytes).cast_mut(), &mut files, send).map(drop)
}

/// Receives what [`send_files`] sent: the number of bytes, and two files if both came.
pub fn receive_files(
    socket: &UnixStream,
    bytes: &mut [u8],
) -> io::Result<(usize, Option<[File; 2]>)> {
    // SAFETY: zeroes are a valid `cmsghdr`.
    let mut files = Files { header: unsafe { std::mem::zeroed() }, descriptors: [-1; 2] };
    // SAFETY: the message points at writable memory of the stated sizes.
    let receive =
        |message| unsafe { libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC) };
    let length = with_message(bytes, &mut files, receive)?;
    let are_files =
        (files.header.cmsg_level, files.header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    let own = |descriptor| {
        // SAFETY: the kernel has just opened these descriptors for us.
        (are_files && descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })
    };
    let [first, second] = files.descriptors.map(own);
    Ok((length, first.zip(second).map(<[File; 2]>::from)))
}

/// The process at the other end, and its user, as the kernel knows them.
pub fn peer(socket: &UnixStream) -> io::Result<(u32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    let code = unsafe {
        let place = (&raw mut peer).cast();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            place,
            &mut length,
        )
    };
    if code == 0 { Ok((peer.pid as u32, peer.uid)) } else { Err(io::Error::last_os_error()) }
}
