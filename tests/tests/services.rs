//! Life as a service: one budget for a directory, and the recipes of `samples/services`.
//!
//! The recipes' own command lines run in namespaces that stand in for systemd and for containers.

#![cfg(target_os = "linux")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use poolscope_tests::recording::{Scratch, installed, number, pool, signal, wait_until};
use poolscope_tests::service::{Service, await_text, check_metrics, metric, tool};
use poolscope_tests::{Outcome, binary, compile, repository, skipped};

const REDIS_UNIT: &str = "/lib/systemd/system/redis-server.service";

fn recipe(name: &str) -> PathBuf {
    repository().join("samples/services").join(name)
}

fn traces(scratch: &Scratch) -> Vec<PathBuf> {
    let mut files = scratch.files();
    files.retain(|path| path.extension().is_some_and(|own| own == "pscope"));
    files
}

/// Records a shell command, and pads its trace to one MiB.
fn record_life(scratch: &Scratch, line: &str) -> PathBuf {
    let before = traces(scratch);
    scratch.record("--max-size 1MiB", "/bin/sh", &["-c", line]);
    let trace = traces(scratch).into_iter().find(|path| !before.contains(path)).unwrap();
    fs::File::options().write(true).open(&trace).unwrap().set_len(1 << 20).unwrap();
    trace
}

#[test]
fn a_directory_drops_its_oldest_clean_runs_first_and_nothing_that_is_not_an_ended_run() {
    let scratch = Scratch::default();
    let lines = ["exit 3", "true", "kill -SEGV $$", "kill -TERM $$", "true"];
    let lives = lines.map(|line| record_life(&scratch, line));
    let run = scratch.path().join("run");
    fs::copy(&lives[1], run.join("incident.pscope")).unwrap();
    fs::write(run.join("notes.pscope"), vec![b'x'; 3 << 20]).unwrap();
    std::os::unix::fs::symlink(run.join("incident.pscope"), run.join("link.pscope")).unwrap();
    let mut live =
        Service::start(scratch.recorder("--exec --max-size 1MiB").arg(compile("service.c")));
    let is_live =
        |path: &PathBuf| path.to_string_lossy().ends_with(&format!("-{}.pscope", live.0.id()));
    wait_until(|| traces(&scratch).iter().any(is_live));

    // Each limit leaves room for the live run, for one MiB of the new run, and for one life fewer.
    let left = || lives.each_ref().map(|path| path.exists());
    let limit = |mib: f64| format!("env -o run --max-size 1MiB --max-dir-size {mib}MiB");
    for (mib, expected) in [
        (6.9, [true; 5]),
        (5.9, [true, false, true, true, true]),
        (4.9, [true, false, true, false, true]),
        (3.9, [true, false, true, false, false]),
        (2.9, [false, false, true, false, false]),
    ] {
        scratch.poolscope(&limit(mib)).exits(0);
        assert_eq!(left(), expected, "{mib}");
    }
    let last = scratch.poolscope(&limit(1.0)).exits(0).remarks("1 earlier run (1.00 MiB)");
    last.remarks("had not ended cleanly").remarks("may exceed --max-dir-size");
    assert!(
        traces(&scratch).iter().any(is_live) && traces(&scratch).len() == 4,
        "{:?}",
        traces(&scratch)
    );
    assert_eq!(live.end_with(libc::SIGTERM), Some(0));

    scratch
        .poolscope("record -o run --max-dir-size 1MiB --max-size 2MiB -- true")
        .exits(2)
        .remarks("larger than");
    scratch.poolscope("record --max-dir-size 1GiB -- true").exits(2).remarks("--output");
}

#[test]
fn under_env_the_sealer_keeps_the_directory_s_budget() {
    let scratch = Scratch::default();
    let variables = scratch
        .poolscope("env -o run --max-size 1MiB --max-dir-size 2.5MiB --json")
        .exits(0)
        .json();
    let lives = ["true", "true"].map(|line| record_life(&scratch, line));
    let variables =
        variables.as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap()));
    let variables: Vec<_> = variables.collect();
    // A budget that is left over from another recording deletes nothing.
    Outcome::of(Command::new("/bin/true").envs(variables.clone()).env("POOLSCOPE_RUN", "next"))
        .exits(0);
    scratch.await_sealer();
    assert!(lives[0].exists());
    Outcome::of(Command::new("/bin/true").envs(variables)).exits(0);
    wait_until(|| !lives[0].exists());
    scratch.await_sealer();
    assert!(lives[1].exists());
}

#[test]
fn exec_keeps_the_pid_and_the_exit_code_also_with_nothing_preloaded() {
    for options in ["--exec", "--exec --pools none"] {
        let scratch = Scratch::default();
        Outcome::of(Command::new("mkfifo").arg(scratch.path().join("fifo"))).exits(0);
        let mut service = Service::start(scratch.recorder(options).args([
            "/bin/sh",
            "-c",
            "echo $$ >pid; read line <fifo; exit 7",
        ]));
        std::thread::sleep(std::time::Duration::from_millis(200));
        fs::write(scratch.path().join("fifo"), "\n").unwrap();
        assert_eq!(service.0.wait().unwrap().code(), Some(7));
        scratch.await_sealer();
        let peak_bytes = scratch.trace()["system"]["peak_rss_bytes"].as_u64();
        assert!(peak_bytes < Some(8 << 20), "{peak_bytes:?} is the launcher's, not the shell's");
        let pid = fs::read_to_string(scratch.path().join("pid")).unwrap();
        assert_eq!(
            [pid.trim().parse().unwrap(), number(&scratch.trace()["pid"])],
            [u64::from(service.0.id()); 2]
        );
    }
    let scratch = Scratch::default();
    scratch.record("--exec", "/etc/passwd", &[]).exits(126).remarks("cannot run /etc/passwd");
    scratch.await_sealer();
}

/// A shell in new namespaces, where poolscope is in /usr/local/bin and `script` has yet to run.
/// Their network has nothing but a loopback that is down.
fn in_namespaces(scratch: &Scratch, flags: &str, script: &str) -> Option<Command> {
    let command = |script: &str| {
        let mut command = Command::new(installed("unshare")?);
        command
            .args(["--user", "--map-root-user", "--mount", "--net"])
            .args(flags.split_whitespace());
        let install = "mount -t tmpfs none /usr/local/bin; touch /usr/local/bin/poolscope
                       mount --bind \"$0\" /usr/local/bin/poolscope";
        command.args(["sh", "-ec", &format!("{install}\n{script}")]).arg(binary("poolscope"));
        command.current_dir(scratch.path());
        Some(command)
    };
    if Outcome::of(&mut command("true")?).code != Some(0) {
        skipped("namespaces are not allowed here");
        return None;
    }
    command(script)
}

#[test]
fn the_systemd_recipe_keeps_the_pid_of_a_confined_redis() {
    let scratch = Scratch::default();
    let (Some(python), Some(_)) = (installed("python3"), installed("systemd-analyze")) else {
        return;
    };
    if !Path::new(REDIS_UNIT).exists() {
        return skipped("Debian's unit for Redis is not installed");
    }
    let units = scratch.path().join("units");
    fs::create_dir_all(units.join("redis-server.service.d")).unwrap();
    fs::copy(REDIS_UNIT, units.join("redis-server.service")).unwrap();
    fs::copy(recipe("redis-server.conf"), units.join("redis-server.service.d/poolscope.conf"))
        .unwrap();
    fs::copy(recipe("poolscope-metrics.service"), units.join("poolscope-metrics.service")).unwrap();
    fs::copy(
        repository().join("tests/programs/service_manager.py"),
        scratch.path().join("manager.py"),
    )
    .unwrap();
    // As under the unit's NoExecPaths=, no temporary directory allows executable files.
    let script = format!(
        "mount -t tmpfs none /run; mkdir -p /run/systemd/system poolscope
         systemd-analyze verify --man=no units/*.service 2>verdict
         mount -t tmpfs none /etc/redis; printf 'port 0\\nunixsocket /run/redis\\nsave \"\"\\n' >/etc/redis/redis.conf
         mount --bind . /var/lib; cd /var/lib
         mount -t tmpfs -o noexec none /tmp; mount -t tmpfs -o noexec none /var/tmp
         {} manager.py units/redis-server.service units/*.d/poolscope.conf",
        python.display()
    );
    let Some(mut command) = in_namespaces(&scratch, "", &script) else { return };
    std::os::unix::fs::symlink("poolscope/redis", scratch.path().join("run")).unwrap();
    let facts = Outcome::of(&mut command).exits(0).json();
    let verdict = fs::read_to_string(scratch.path().join("verdict")).unwrap();
    assert!(!verdict.contains("poolscope"), "{verdict}");
    assert_eq!(
        (&facts["ready_pid"], number(&facts["children"]), number(&facts["code"])),
        (&facts["pid"], 0, 0)
    );
    scratch.await_sealer();
    let trace = scratch.trace();
    assert_eq!((&trace["pid"], &trace["status"]), (&facts["pid"], &"ok".into()));
    assert!(number(&pool(&trace, "heap")["peak_allocated_bytes"]) > 0);
}

/// The list of words after `key` in a recipe, as a line for a shell in which the volume is /mnt.
fn command_line(name: &str, key: &str) -> String {
    let text = fs::read_to_string(recipe(name)).unwrap();
    let list = text.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap();
    let words: Vec<String> = serde_json::from_str(list).unwrap();
    shlex::try_join(words.iter().map(|word| if word == "/traces" { "/mnt" } else { word })).unwrap()
}

#[test]
fn a_container_is_recorded_across_restarts_and_watched_from_another() {
    const CONTAINER: &str = "--pid --fork --kill-child --mount-proc";
    let scratch = Scratch::default();
    let Some(_) = installed("redis-server") else { return };
    fs::create_dir(scratch.path().join("run")).unwrap();
    let [entry, service] = ["ENTRYPOINT", "CMD"].map(|key| command_line("Dockerfile", key));
    let script = format!(
        "mount --bind run /mnt; for place in /tmp /var/tmp; do mount -t tmpfs -o ro none $place; done; cd /mnt
         HOME=/nonexistent TMPDIR=/tmp exec {entry} {service} --port 0 --unixsocket /mnt/ready >/dev/null 2>&1"
    );
    let Some(mut container) = in_namespaces(&scratch, CONTAINER, &script) else { return };
    let sidecar = command_line("deployment.yaml", "command:");
    let script = format!(
        "mount --bind -o ro run /mnt; exec {sidecar} -o job.prom --interval 200ms >/dev/null"
    );
    let _sidecar = Service::start(&mut in_namespaces(&scratch, CONTAINER, &script).unwrap());
    let read = || fs::read_to_string(scratch.path().join("job.prom")).unwrap_or_default();

    for (number, status) in [(libc::SIGKILL, "killed"), (libc::SIGTERM, "\"ok\"")] {
        let _ = fs::remove_file(scratch.path().join("run/ready"));
        let mut container = Service::start(&mut container);
        wait_until(|| scratch.path().join("run/ready").exists());
        let is_seen = |text: &str| {
            metric(text, "running", "redis") == Some(1.0)
                && metric(text, "rss_bytes", "") > Some(4e6)
        };
        check_metrics(&await_text(read, is_seen));
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.0.id())).unwrap();
        signal(children.trim().parse().unwrap(), number);
        assert_eq!(container.0.wait().unwrap().success(), number == libc::SIGTERM);
        await_text(read, |text| metric(text, "processes", status) == Some(1.0));
    }
    // The first life left its spool behind. It is deleted with its trace, and after the clean life.
    scratch
        .poolscope("env -o run --max-size 1MiB --max-dir-size 1MiB")
        .exits(0)
        .remarks("2 earlier runs");
    assert!(traces(&scratch).is_empty());
    scratch.await_sealer();
}

#[test]
fn the_manifest_and_the_alerts_pass_their_tools() {
    if let Some(checker) = tool("kubernetes/bin/kubernetes-validate") {
        Outcome::of(Command::new(checker).arg("--strict").arg(recipe("deployment.yaml"))).exits(0);
    }
    if let Some(promtool) = tool("promtool") {
        Outcome::of(Command::new(promtool).args(["check", "rules"]).arg(recipe("alerts.yaml")))
            .exits(0);
    }
}
