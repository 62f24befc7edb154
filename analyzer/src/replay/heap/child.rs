//! Starts the player under one setting, keeps it within a cap, and reads what it measured.

use std::io::{self, Read, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde::Deserialize;

use super::conf::Conf;
use super::protocol::{Orders, Report};
use super::room;
use super::script::Script;

/// How often the player's memory is held against its cap.
const WATCH_EVERY: Duration = Duration::from_millis(10);

/// This executable calls [`play_if_asked`], so it can be started as the player.
static CAN_PLAY: AtomicBool = AtomicBool::new(false);

#[derive(Debug, Default)]
pub struct Played {
    /// For each mark: the most anonymous memory since the one before, and the amount at it.
    pub marks: Vec<[u64; 2]>,
    pub report: Report,
    /// What the allocator or the loader wrote to standard error.
    pub complaint: String,
}

#[derive(Debug)]
pub enum Fault {
    OverCap,
    Failed(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        Fault::Failed(error.to_string())
    }
}

/// If this process was started as the player, plays and never returns. An executable must call this
/// before it allocates anything more, or it cannot replay heaps.
pub fn play_if_asked() {
    CAN_PLAY.store(cfg!(target_os = "linux"), Relaxed);
    #[cfg(target_os = "linux")]
    if let Some(orders) = Orders::of_this_process() {
        super::player::main(&orders);
    }
}

pub fn can_play() -> bool {
    CAN_PLAY.load(Relaxed)
}

/// `advance` is told of the events as they are played.
pub fn play(
    script: &Script,
    conf: &Conf,
    cap_bytes: u64,
    advance: &dyn Fn(u64),
) -> Result<Played, Fault> {
    let mut errors = tempfile::tempfile()?;
    let counts = &script.counts;
    let library = conf.library_path().map_err(|missing| Fault::Failed(missing.to_string()))?;
    let orders = Orders {
        slots: counts.slots,
        seats: counts.seats,
        has_library: library.is_some(),
        trim_every_us: conf.trim_every_us,
    };
    let mut child = Command::new("/proc/self/exe")
        .args(orders.arguments())
        .env_clear()
        .envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
        .envs(library.map(|path| ("LD_PRELOAD", path)))
        .envs(conf.variables.iter().cloned())
        .env("LD_BIND_NOW", "1")
        .stdin(script.file.try_clone()?)
        .stdout(Stdio::piped())
        .stderr(errors.try_clone()?)
        .spawn()?;

    let mut out = child.stdout.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
    let (played, was_stopped) = std::thread::scope(|scope| {
        let (reading, ended) = mpsc::channel::<()>();
        let watcher = scope.spawn(|| watch(&mut child, cap_bytes, ended));
        let played = read(&mut out, script, advance);
        drop((reading, out));
        (played, watcher.join().unwrap_or(false))
    });
    let status = child.wait()?;
    let mut complaint = Vec::new();
    errors.rewind()?;
    errors.take(4096).read_to_end(&mut complaint)?;
    let complaint = String::from_utf8_lossy(&complaint).lines().next().unwrap_or("").to_owned();
    match played {
        _ if was_stopped => Err(Fault::OverCap),
        Ok(played) if played.marks.iter().any(|mark| mark[0] > cap_bytes) => Err(Fault::OverCap),
        Ok(played) if status.success() => Ok(Played { complaint, ..played }),
        _ if complaint.is_empty() => Err(Fault::Failed(format!("the replay ended with {status}"))),
        _ => Err(Fault::Failed(complaint)),
    }
}

fn read(out: &mut impl Read, script: &Script, advance: &dyn Fn(u64)) -> io::Result<Played> {
    let (mut played, mut events, mut out) = (Played::default(), 0, io::BufReader::new(out));
    for mark in &script.marks {
        let mut words = [[0; 8]; 2];
        out.read_exact(words.as_flattened_mut())?;
        played.marks.push(words.map(u64::from_ne_bytes));
        advance(mark.events - std::mem::replace(&mut events, mark.events));
    }
    // An allocator may print its statistics after that.
    played.report = Report::deserialize(&mut serde_json::Deserializer::from_reader(&mut out))?;
    io::copy(&mut out, &mut io::sink())?;
    Ok(played)
}

/// True if it had to stop the child.
fn watch(child: &mut Child, cap_bytes: u64, ended: mpsc::Receiver<()>) -> bool {
    while ended.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
        if room::held_bytes(child.id()).is_some_and(|bytes| bytes > cap_bytes) {
            return child.kill().is_ok();
        }
    }
    false
}
