//! The spool directory, `spool-RUN-HOST`, where a run's processes on one host meet their sealer.
//!
//! It holds their spools, a file for marks, and a control page of shared counters. The sealer keeps
//! the control file locked, which is how the others know that there is a sealer. A process holds a
//! shared lock on the directory while it adds a spool, and the sealer needs that lock exclusively to
//! remove the directory. So no process is left with a spool that no sealer will look at.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use poolscope_schema::spool;

use super::counter::Counter;
use crate::options::Options;
use crate::sys::{self, Mapping};

/// Files take whole blocks.
pub const BLOCK_BYTES: u64 = 4096;
/// A page of counters, and then the table of launches.
pub const CONTROL_BYTES: u64 = 5 * BLOCK_BYTES;
/// The control file, the marks file and the directories.
const OVERHEAD_BYTES: u64 = CONTROL_BYTES + 3 * BLOCK_BYTES;
/// NFS, Lustre, SMB (three kinds), FUSE, Ceph, GPFS, BeeGFS, 9p, PanFS and WekaFS.
const NETWORK_FILE_SYSTEMS: [u32; 12] = [
    0x6969,
    0x0bd0_0bd0,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x6573_5546,
    0x00c3_6400,
    0x4750_4653,
    0x1983_0326,
    0x0102_1997,
    0xaad7_aaea,
    0x1803_1977,
];

pub struct SpoolDir {
    pub path: PathBuf,
    pub trace_directory: PathBuf,
    pub max_bytes: u64,
    control: Mapping,
}

/// While this exists, the sealer does not remove the spool directory.
pub struct Hold(File);

impl Drop for Hold {
    fn drop(&mut self) {
        // Closing is not enough: a child forked meanwhile would have a copy.
        let _ = self.0.unlock();
    }
}

/// `text` as part of a file name.
pub fn name_part(text: &str) -> String {
    text.chars()
        .take(48)
        .map(|c| if c.is_ascii_alphanumeric() || "._-+".contains(c) { c } else { '_' })
        .collect()
}

/// Opens files that only their owner can read.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

impl SpoolDir {
    pub const CONTROL: &str = "control";
    pub const MARKS: &str = "marks";

    pub fn name(run_id: &str, host: &str) -> String {
        format!("spool-{}-{}", name_part(run_id), name_part(host))
    }

    /// Where the spool directory for `options` is on this host. Its directory of traces must exist.
    pub fn locate(options: &Options) -> PathBuf {
        let name = SpoolDir::name(&options.run_id, &sys::host_and_kernel().0);
        let is_remote = |path: &Path| {
            sys::file_system(path).is_none_or(|magic| NETWORK_FILE_SYSTEMS.contains(&magic))
        };
        let local = || {
            ["/var/tmp", "/tmp", "/dev/shm"]
                .map(PathBuf::from)
                .into_iter()
                .find(|path| !is_remote(path))
        };
        match options
            .spool_directory
            .clone()
            .or_else(|| is_remote(&options.directory).then(local)?)
        {
            Some(elsewhere) => elsewhere.join(format!("poolscope-{name}")),
            None => options.directory.join(name),
        }
    }

    /// Finds or makes the spool directory for `options`.
    pub fn join(options: &Options) -> io::Result<(SpoolDir, Hold)> {
        fs::create_dir_all(&options.directory)?;
        if sys::file_size_limit() < spool::file_bytes(*spool::SLOTS.start()) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let path = SpoolDir::locate(options);
        // A sealer may remove the directory between any two of these steps, until the lock is ours.
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for _ in 0..100 {
            outcome = SpoolDir::join_at(&path, options);
            if !outcome.as_ref().is_err_and(|e| {
                matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::WouldBlock)
            }) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        outcome
    }

    fn join_at(path: &Path, options: &Options) -> io::Result<(SpoolDir, Hold)> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let hold = Hold(File::open(path)?);
        hold.0.try_lock_shared()?;
        let (held, named) = (hold.0.metadata()?, fs::symlink_metadata(path)?);
        if named.uid() != sys::user_id() || !named.is_dir() {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        if held.ino() != named.ino() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let control = private_file().create(true).open(path.join(SpoolDir::CONTROL))?;
        if control.metadata()?.len() < CONTROL_BYTES {
            sys::preallocate(&control, CONTROL_BYTES)?;
        }
        let spool_dir = SpoolDir::with_control(path.to_owned(), options, &control)?;
        let _ = spool_dir.counter(Counter::UsedBytes).compare_exchange(
            0,
            OVERHEAD_BYTES,
            SeqCst,
            SeqCst,
        );
        Ok((spool_dir, hold))
    }

    /// The spool directory at `path`, whose control file is open already.
    pub fn with_control(path: PathBuf, options: &Options, control: &File) -> io::Result<SpoolDir> {
        Ok(SpoolDir {
            path,
            trace_directory: options.directory.clone(),
            max_bytes: options.max_bytes.max(Options::LEAST_MAX_BYTES),
            control: Mapping::shared(control, CONTROL_BYTES)?,
        })
    }

    /// Lets go of the control file. The counters are this process's own from now on.
    pub fn detach(&self) {
        self.control.detach();
    }

    /// Keeps the directory from being removed, unless it has been.
    pub fn hold(&self) -> io::Result<Hold> {
        let hold = Hold(File::open(&self.path)?);
        hold.0.lock_shared()?;
        if self.control_path().exists() { Ok(hold) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Opens the control file so that the sealer stays for as long as a mapping of it lasts. Forked
    /// children inherit mappings, and one that has become another user could not start a new sealer.
    pub fn open_to_keep_sealer(&self) -> io::Result<File> {
        private_file().open(self.control_path()).inspect(sys::mark_in_use)
    }

    pub fn is_sealer_kept(&self) -> bool {
        File::open(self.control_path()).is_ok_and(|control| sys::is_marked_in_use(&control))
    }

    pub fn control_path(&self) -> PathBuf {
        self.path.join(SpoolDir::CONTROL)
    }

    pub(super) fn launch_words(&self) -> &[AtomicU64] {
        &self.control.words()[BLOCK_BYTES as usize / 8..]
    }

    pub fn counter(&self, counter: Counter) -> &AtomicU64 {
        &self.control.words()[counter as usize]
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counter(counter).load(SeqCst)
    }

    pub fn set(&self, counter: Counter, value: u64) {
        self.counter(counter).store(value, SeqCst);
    }

    pub fn add(&self, counter: Counter, amount: u64) -> u64 {
        self.counter(counter).fetch_add(amount, SeqCst)
    }

    pub fn subtract(&self, counter: Counter, amount: u64) {
        let _ = self
            .counter(counter)
            .fetch_update(SeqCst, SeqCst, |value| Some(value.saturating_sub(amount)));
    }

    pub fn ring_doorbell(&self) {
        self.add(Counter::Doorbell, 1);
        if !sys::futex_wake(self.counter(Counter::Doorbell)) {
            self.set(Counter::PollUntilUs, sys::monotonic_us() + 1_000_000);
        }
    }

    /// For the sealer: sleeps until the doorbell is no longer at `seen`, or for `timeout`.
    pub fn await_doorbell(&self, seen: u64, timeout: Duration) {
        let is_polled = sys::monotonic_us() < self.get(Counter::PollUntilUs);
        let timeout = if is_polled { Duration::from_millis(1) } else { timeout };
        sys::futex_wait(self.counter(Counter::Doorbell), seen, timeout);
    }

    /// Waits until `is_done`. False if the sealer makes no round for `timeout`.
    pub fn sync(&self, timeout: Duration, is_done: &dyn Fn() -> bool) -> bool {
        let (mut rounds, mut since) = (self.get(Counter::Rounds), Instant::now());
        while !is_done() {
            if since.elapsed() > timeout {
                return false;
            }
            sys::futex_wait(self.counter(Counter::Rounds), rounds, Duration::from_millis(10));
            if self.get(Counter::Rounds) != rounds {
                (rounds, since) = (self.get(Counter::Rounds), Instant::now());
            }
        }
        true
    }

    /// Asks the sealer to finish the traces that have ended. Returns what `has_settled` takes.
    pub fn ask_to_settle(&self) -> u64 {
        let asked = self.add(Counter::SyncAsked, 1) + 1;
        self.ring_doorbell();
        asked
    }

    pub fn has_settled(&self, asked: u64) -> bool {
        self.get(Counter::SyncDone) >= asked || self.get(Counter::Retired) != 0
    }

    /// True if spools are not beside their traces, and so are lost with this host.
    pub fn is_apart(&self) -> bool {
        self.path.parent() != Some(&self.trace_directory)
    }

    pub fn marks_path(&self) -> PathBuf {
        self.path.join(SpoolDir::MARKS)
    }

    /// Tries to become the spool directory's sealer, for as long as the returned file is open.
    pub fn lock_as_sealer(&self) -> Option<File> {
        File::open(self.control_path()).ok().filter(|control| control.try_lock().is_ok())
    }

    pub fn has_sealer(&self) -> bool {
        let control = File::open(self.control_path());
        control
            .is_ok_and(|control| matches!(control.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}
