//! A station: the directory where one run's processes on one host meet their sealer.
//!
//! It holds their spools, a file for marks, and a control page with the doorbell and the budget's
//! ledger. The sealer keeps the control file locked, which is how others know that there is one.
//! Whoever adds to a station holds a shared lock on the directory; the sealer needs it exclusively
//! to remove the station, so nobody is left with a spool that no sealer will look at.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use poolscope_schema::spool;

use crate::Options;
use crate::sys::{self, Mapping};

/// The words of the control page. It lasts one run, and is not part of the trace format.
#[derive(Clone, Copy)]
pub enum Counter {
    /// Raised to wake the sealer.
    Doorbell,
    /// Raised for each new spool.
    Arrivals,
    /// All that the run has on disk or has set aside.
    UsedBytes,
    SpoolBytes,
    Traces,
    /// Set once the traces of this run's earlier stations are in the ledger.
    Adopted,
    /// Processes that could not be recorded, and the `errno` of the last.
    Unrecorded,
    UnrecordedCause,
    /// Traces that could not be finished, and the `errno` of the last.
    Unfinished,
    UnfinishedCause,
    /// `record`'s own process, the one that it started, and that one's wait status plus one.
    RecordPid,
    CommandPid,
    CommandStatus,
    /// Whoever waits for traces raises the first; the sealer copies it to the second after its next full round.
    SyncAsked,
    SyncDone,
    /// Spools that the sealer has open.
    Live,
    /// Raised with every round of the sealer.
    Rounds,
    /// How much of the marks file has been read.
    MarksRead,
    /// Set when the sealer has finished its last trace and removed the station.
    Retired,
    /// Set once a process has recorded a framework's tensors.
    HasTensors,
    /// The events that finished traces count as lost.
    LostEvents,
}

/// Files take whole blocks.
pub const BLOCK_BYTES: u64 = 4096;
/// The control page, the marks file and the directories.
const STATION_BYTES: u64 = 4 * BLOCK_BYTES;
/// The ledger never passes this percentage of the budget. The rest is room to rewrite a trace.
pub const LEDGER_PERCENT: u64 = 70;
/// What a trace is assumed to take once it has been made as small as it can be.
pub const LEAST_TRACE_BYTES: u64 = 2 * BLOCK_BYTES;

/// NFS, Lustre, SMB (three kinds), FUSE, Ceph, GPFS, BeeGFS, 9p and PanFS.
const NETWORK_FILE_SYSTEMS: [u32; 11] = [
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
];

pub struct Station {
    pub path: PathBuf,
    pub trace_directory: PathBuf,
    pub max_bytes: u64,
    control: Mapping,
}

/// Keeps a station in being.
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

impl Station {
    pub const MARKS: &str = "marks";

    /// Where the station for `options` is on this host. Its directory of traces must exist.
    pub fn locate(options: &Options) -> PathBuf {
        let name = format!(
            "spool-{}-{}",
            name_part(&options.run_id),
            name_part(&sys::host_and_kernel().0)
        );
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

    /// Finds or makes the station for `options`.
    pub fn join(options: &Options) -> io::Result<(Station, Hold)> {
        fs::create_dir_all(&options.directory)?;
        if sys::file_size_limit() < spool::file_bytes(*spool::SLOTS.start()) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let path = Station::locate(options);
        // A sealer may remove the station between any two of these steps, until the lock is ours.
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for _ in 0..100 {
            outcome = Station::join_at(&path, options);
            if !outcome.as_ref().is_err_and(|e| {
                matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::WouldBlock)
            }) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        outcome
    }

    fn join_at(path: &Path, options: &Options) -> io::Result<(Station, Hold)> {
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
        let control = private_file().create(true).open(path.join("control"))?;
        if control.metadata()?.len() < BLOCK_BYTES {
            sys::preallocate(&control, BLOCK_BYTES)?;
        }
        let station = Station {
            path: path.to_owned(),
            trace_directory: options.directory.clone(),
            max_bytes: options.max_bytes.max(Options::LEAST_MAX_BYTES),
            control: Mapping::shared(&control, BLOCK_BYTES)?,
        };
        let _ =
            station.counter(Counter::UsedBytes).compare_exchange(0, STATION_BYTES, SeqCst, SeqCst);
        Ok((station, hold))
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
        sys::futex_wake(self.counter(Counter::Doorbell));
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

    pub fn count_unrecorded(&self, cause: &io::Error) {
        self.set(Counter::UnrecordedCause, cause.raw_os_error().unwrap_or(libc::EIO) as u64);
        self.add(Counter::Unrecorded, 1);
    }

    /// True if spools are not beside their traces, and so are lost with this host.
    pub fn is_apart(&self) -> bool {
        self.path.parent() != Some(&self.trace_directory)
    }

    pub fn marks_path(&self) -> PathBuf {
        self.path.join(Station::MARKS)
    }

    /// This percentage of the budget.
    pub fn share(&self, percent: u64) -> u64 {
        self.max_bytes / 100 * percent
    }

    /// Sets disk space aside, if the run then uses at most `percent` of its budget.
    pub fn reserve(&self, bytes: u64, percent: u64) -> bool {
        let fits = |used: u64| {
            used.checked_add(bytes).filter(|&sum| bytes == 0 || sum <= self.share(percent))
        };
        self.counter(Counter::UsedBytes).fetch_update(SeqCst, SeqCst, fits).is_ok()
    }

    /// Sets aside a new trace's first `trace_bytes` and its spool, and returns the spool's slots.
    ///
    /// Spools share a quarter of the budget, each taking at most half of what is left of that. The
    /// number of traces is capped so that the smallest that they can get is a further fifth.
    pub fn admit(&self, trace_bytes: u64) -> io::Result<u64> {
        let room = (self.share(25).saturating_sub(self.get(Counter::SpoolBytes)) / 2)
            .min(sys::file_size_limit());
        let halves = std::iter::successors(Some(*spool::SLOTS.end()), |slots| Some(slots / 2));
        let mut sizes = halves.take_while(|slots| spool::SLOTS.contains(slots));
        let has_place = self.get(Counter::Traces) < self.share(20) / LEAST_TRACE_BYTES;
        let slots = sizes.find(|&slots| {
            let bytes = spool::file_bytes(slots);
            has_place
                && (bytes <= room || slots == *spool::SLOTS.start())
                && self.reserve(bytes + trace_bytes, LEDGER_PERCENT)
        });
        let slots = slots.ok_or(io::Error::from_raw_os_error(libc::EDQUOT))?;
        self.add(Counter::SpoolBytes, spool::file_bytes(slots));
        self.add(Counter::Traces, 1);
        Ok(slots)
    }

    pub fn release_spool(&self, slots: u64) {
        self.subtract(Counter::SpoolBytes, spool::file_bytes(slots));
        self.subtract(Counter::UsedBytes, spool::file_bytes(slots));
    }

    /// Tries to become the station's sealer, for as long as the returned file is open.
    pub fn lock_as_sealer(&self) -> Option<File> {
        File::open(self.path.join("control")).ok().filter(|control| control.try_lock().is_ok())
    }

    pub fn has_sealer(&self) -> bool {
        let control = File::open(self.path.join("control"));
        control
            .is_ok_and(|control| matches!(control.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Starts `poolscope seal` for this station, from inside a recorded process.
    pub fn start_sealer(executable: &Path, options: &Options) -> io::Result<()> {
        let mut variables = options.variables();
        variables.extend(sys::variable("LD_LIBRARY_PATH").map(|value| ("LD_LIBRARY_PATH", value)));
        let entry = |(name, value): (&str, std::ffi::OsString)| {
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
        };
        let environment = variables.into_iter().map(entry).collect::<Result<Vec<_>, _>>()?;
        sys::spawn::orphan(
            &[CString::new(executable.as_os_str().as_bytes())?, c"seal".into()],
            &environment,
        )
    }
}
