//! Whatever happens to the recording, the host goes on, and every event is kept or counted.
//!
//! `POOLSCOPE_TEST_KILLS` sets how many times the kill test runs.

use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use poolscope_tests::recording::{
    Scratch, installed, number, pool, sealer_in, signal, wait_until, words,
};
use poolscope_tests::{Outcome, binary, compile, skipped};

/// `tally.c` under `record`, in a process group of its own.
struct Tally {
    scratch: Scratch,
    record: Child,
    /// Holds the spool directory.
    spools: PathBuf,
}

fn program() -> &'static PathBuf {
    static PROGRAM: std::sync::OnceLock<PathBuf> = std::sync::OnceLock::new();
    PROGRAM.get_or_init(|| compile("tally.c"))
}

impl Tally {
    fn start(options: &str, prepare: impl FnOnce(&mut Command)) -> Tally {
        let scratch = Scratch::default();
        let mut command = scratch.recorder(options);
        prepare(command.arg(program()));
        Tally::spawn(scratch, command)
    }

    /// With no `record` around it.
    fn start_under_env() -> Tally {
        let scratch = Scratch::default();
        let variables = scratch.poolscope("env -o run --json").exits(0).json();
        let variables = variables.as_object().unwrap().iter();
        let mut command = Command::new(program());
        command
            .current_dir(scratch.path())
            .envs(variables.map(|(name, value)| (name, value.as_str().unwrap())));
        Tally::spawn(scratch, command)
    }

    fn spawn(scratch: Scratch, mut command: Command) -> Tally {
        command.arg("tally").process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let apart = command
            .get_envs()
            .find(|(name, _)| *name == "POOLSCOPE_SPOOL_DIR")
            .and_then(|(_, value)| value);
        let spools =
            apart.filter(|path| !path.is_empty()).map_or(scratch.path().join("run"), PathBuf::from);
        let tally = Tally { record: command.spawn().unwrap(), scratch, spools };
        tally.await_calls(1);
        tally
    }

    /// By thread, the calls that have returned.
    fn calls(&self) -> Vec<u64> {
        words(&self.scratch.path().join("tally")).into_iter().take(3).collect()
    }

    fn await_calls(&self, more: u64) {
        let wanted = self.calls().iter().sum::<u64>() + more;
        wait_until(|| self.calls().iter().sum::<u64>() >= wanted && !self.calls().contains(&0));
    }

    fn sealer(&self) -> i32 {
        sealer_in(&self.spools)
    }

    /// Kills the sealer, and waits until another has taken its place and made room in the spool.
    fn kill_sealer(&self) {
        let killed = self.sealer();
        signal(killed, libc::SIGKILL);
        wait_until(|| self.sealer() != killed);
        self.await_calls(300_000);
    }

    fn ask_to_finish(&self) {
        fs::File::options()
            .write(true)
            .open(self.scratch.path().join("tally"))
            .unwrap()
            .write_all_at(&[1], 24)
            .unwrap();
    }

    /// Waits for `record`, and for the program, which shares its pipes.
    fn wait(self) -> (Scratch, u64, std::process::Output) {
        let output = self.record.wait_with_output().unwrap();
        let calls = words(&self.scratch.path().join("tally"))[..3].iter().sum();
        (self.scratch, calls, output)
    }

    /// Lets the program finish. Returns the trace's summary, once it accounts for every call.
    fn finish(self) -> serde_json::Value {
        self.ask_to_finish();
        let (scratch, calls, output) = self.wait();
        assert_eq!(output.stdout, b"finished\n");
        wait_until(|| scratch.trace()["status"] != "running");
        let trace = scratch.trace();
        // Besides the calls, there are a block for each thread and one for standard output.
        assert_eq!(
            number(&trace["events"]) + number(&trace["lost_events"]),
            calls + 4,
            "{trace:#}"
        );
        assert!(number(&pool(&trace, "heap")["final_allocated_bytes"]) < 20_000);
        trace
    }
}

/// Keeps a process stopped.
struct Stopper(i32);

impl Drop for Stopper {
    fn drop(&mut self) {
        signal(self.0, libc::SIGCONT);
    }
}

fn stop(pid: i32) -> Stopper {
    signal(pid, libc::SIGSTOP);
    Stopper(pid)
}

#[test]
fn a_kill_at_any_moment_loses_no_call_that_had_returned() {
    const AT_ONCE: u64 = 3;
    let kills = std::env::var("POOLSCOPE_TEST_KILLS").map_or(20, |kills| kills.parse().unwrap());
    // A round spends much of its time waiting.
    std::thread::scope(|scope| {
        for first in 0..AT_ONCE {
            scope.spawn(move || (first..kills).step_by(AT_ONCE as usize).for_each(kill_and_count));
        }
    });
}

/// Each round waits for another time, from none to long enough for several commits.
fn kill_and_count(round: u64) {
    let tally = Tally::start("", |_| ());
    let (group, sealer) = (tally.record.id() as i32, tally.sealer());
    std::thread::sleep(Duration::from_micros((round * 7919 % 40_000) >> (round / 2 % 4)));
    signal(-group, libc::SIGKILL);
    // A container's end takes the sealer too, perhaps in the middle of a commit.
    if round.is_multiple_of(2) {
        // SAFETY: `kill` takes plain numbers. The sealer may have finished already.
        unsafe { libc::kill(sealer, libc::SIGKILL) };
    }
    let (scratch, ..) = tally.wait();
    let mut trace = serde_json::Value::Null;
    wait_until(|| {
        trace = scratch.trace();
        trace["status"] != "running"
    });
    assert_eq!((&trace["status"], number(&trace["lost_events"])), (&"killed".into(), 0));
    for (thread, returned) in words(&scratch.path().join("tally")).into_iter().take(3).enumerate() {
        // A free has the size of its block, which is a little over the request.
        let size = 3001 + 16 * thread;
        let summary = scratch
            .poolscope(&format!("summary run --json --size {size}..{}", size + 15))
            .exits(0)
            .json();
        let recorded = number(&summary["traces"][0]["events"]);
        assert!(
            (returned..=returned + 1).contains(&recorded),
            "round {round}: {returned} returned, {recorded} recorded"
        );
    }
    if round % 2 == 1 {
        scratch.await_sealer();
    }
}

#[test]
fn a_trace_can_be_read_while_it_is_written() {
    let tally = Tally::start("--max-size 2MiB --stacks off", |_| ());
    for _ in 0..10 {
        tally.await_calls(100_000);
        let returned: u64 = tally.calls().iter().sum();
        let trace = tally.scratch.trace();
        assert_eq!(trace["status"], "running");
        assert!(number(&trace["events"]) >= returned);
    }
    assert_eq!(tally.finish()["lost_events"], 0);
}

#[test]
fn a_stopped_sealer_leaves_a_counted_gap_and_the_recording_resumes() {
    let tally = Tally::start("", |_| ());
    let stopped = stop(tally.sealer());
    tally.await_calls(1_000_000);
    let before = number(&tally.scratch.trace()["events"]);
    drop(stopped);
    wait_until(|| number(&tally.scratch.trace()["events"]) > before + 300_000);
    let trace = tally.finish();
    assert!(number(&trace["lost_events"]) > 500_000, "{trace}");
    assert!(trace["gaps"][0]["cause"].as_str().unwrap().contains("sealer"), "{}", trace["gaps"]);
}

#[test]
fn a_killed_sealer_is_replaced_any_number_of_times() {
    for tally in [Tally::start("", |_| ()), Tally::start_under_env()] {
        (0..12).for_each(|_| tally.kill_sealer());
        assert_eq!(tally.finish()["status"], "ok");
    }
}

#[test]
fn the_recording_outlives_record_and_the_sealer() {
    let tally = Tally::start("", |_| ());
    signal(tally.record.id() as i32, libc::SIGKILL);
    tally.kill_sealer();
    let returned: u64 = tally.calls().iter().sum();
    tally.await_calls(1_000_000);
    assert!(number(&tally.finish()["events"]) > returned + 900_000);
}

#[test]
fn the_program_outlives_its_directory() {
    let tally = Tally::start("", |_| ());
    wait_until(|| fs::remove_dir_all(tally.scratch.path().join("run")).is_ok());
    tally.await_calls(1_000_000);
    tally.ask_to_finish();
    let (_, _, output) = tally.wait();
    assert_eq!((output.status.code(), &*output.stdout), (Some(0), &b"finished\n"[..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("was removed"));
}

#[test]
fn sigterm_is_passed_on_and_the_trace_is_sealed_before_record_ends() {
    let tally = Tally::start("", |_| ());
    signal(tally.record.id() as i32, libc::SIGTERM);
    let (scratch, _, output) = tally.wait();
    assert_eq!(output.status.signal(), Some(libc::SIGTERM));
    assert_eq!(scratch.files().len(), 1);
    assert_eq!(scratch.trace()["signal"], libc::SIGTERM);
}

#[test]
fn a_spool_out_of_reach_is_a_missing_tail() {
    let local = Scratch::default();
    let tally = Tally::start("", |command| _ = command.env("POOLSCOPE_SPOOL_DIR", local.path()));
    tally.await_calls(500_000);
    assert_eq!(
        (tally.scratch.files().len(), &tally.scratch.trace()["status"]),
        (1, &"running".into())
    );
    let sealer = tally.sealer();
    signal(sealer, libc::SIGSTOP);
    signal(-(tally.record.id() as i32), libc::SIGKILL);
    signal(sealer, libc::SIGKILL);
    let (scratch, ..) = tally.wait();
    drop(local);
    let summary = scratch.poolscope("summary run --json").exits(3).remarks("missing").json();
    assert!(number(&summary["traces"][0]["events"]) > 200_000);
}

/// The traces of `churn` account for all its events, some as a gap with this cause.
fn has_gap_because(summary: &serde_json::Value, cause: &str) {
    let trace = &summary["traces"][0];
    assert_eq!(number(&trace["events"]) + number(&trace["lost_events"]), 4_000_001, "{trace:#}");
    assert!(trace["gaps"][0]["cause"].as_str().unwrap().contains(cause), "{trace:#}");
}

#[test]
fn a_full_disk_leaves_a_counted_gap() {
    let (scratch, Some(unshare)) = (Scratch::default(), installed("unshare")) else { return };
    // The small disk is mounted in a namespace of its own, and goes with it.
    let on_small_disk = |script: &str| {
        let script =
            format!("mkdir -p disk && mount -t tmpfs -o size=6m tmpfs disk && cd disk && {script}");
        let mut command = Command::new(&unshare);
        command
            .args(["--map-root-user", "--mount", "sh", "-c", &script])
            .arg(binary("poolscope"))
            .arg(compile("samples/c/churn.c"));
        Outcome::of(command.current_dir(scratch.path()))
    };
    if on_small_disk("true").code != Some(0) {
        return skipped("this user cannot mount a small file system");
    }
    let outcome =
        on_small_disk(r#""$0" record -o run -- "$1" 4000000 >&2 && "$0" summary --json run"#);
    let outcome = outcome.exits(0).remarks("4000000 events").remarks("No space left");
    has_gap_because(&outcome.json(), "full");
    let full = on_small_disk(r#"head -c 4m /dev/zero > filler; "$0" record -o run -- "$1" 1000"#);
    let stderr = full.exits(0).remarks("could not get a trace: No space left").stderr;
    assert_eq!(stderr.matches("ran unrecorded").count(), 1, "{stderr}");
}

#[test]
fn a_limit_on_file_size_does_not_kill_the_host() {
    let scratch = Scratch::default();
    let churn = compile("samples/c/churn.c");
    scratch
        .record("", "sh", &["-c", "ulimit -f 300; exec \"$0\" 1000", churn.to_str().unwrap()])
        .exits(0);
    assert_eq!(scratch.traces()[1]["events"], 1001);
    scratch
        .record("", "sh", &["-c", "ulimit -f 1; exec \"$0\" 1000", churn.to_str().unwrap()])
        .exits(0);
}
