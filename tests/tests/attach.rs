//! `poolscope attach`, on processes that these tests start.
//!
//! `POOLSCOPE_TEST_ATTACHES` sets the number of rounds of attaching and leaving.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use poolscope_tests::launching::{AS_NOBODY, LOADER, install, is_root, library};
use poolscope_tests::recording::{Scratch, installed, number, pool, signal, wait_until};
use poolscope_tests::running::Running;
use poolscope_tests::{Outcome, binary, compile_with, repository, skipped};
use serde_json::Value;

const RECORDING: &str = "note: recording";

fn build(name: &str, variant: &str, arguments: &[&str]) -> PathBuf {
    compile_with(&format!("tests/programs/attached/{name}.c"), variant, arguments)
}

/// It holds `service`, `fragile` and `plugin.so`, and any user may enter it.
fn workshop() -> Scratch {
    static PROGRAMS: LazyLock<[PathBuf; 3]> = LazyLock::new(|| {
        [
            build("service", "", &[]),
            build("fragile", "", &[]),
            build("plugin", ".so", &["-shared", "-fPIC"]),
        ]
    });
    let scratch = Scratch::default();
    Outcome::of(Command::new("chmod").arg("755").arg(scratch.path())).exits(0);
    PROGRAMS.iter().for_each(|program| install(&scratch, program));
    scratch
}

/// Programs that do not allow tracing themselves need a system that does.
fn may_trace_any() -> bool {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    matches!(scope.trim(), "" | "0") || is_root()
}

fn attach_line(scratch: &Scratch, pid: i32, options: &str) -> String {
    let _ = fs::remove_dir_all(scratch.path().join("run"));
    format!("attach {pid} -o run {options}")
}

#[track_caller]
fn attach(scratch: &Scratch, pid: i32, options: &str) -> Outcome {
    scratch.poolscope(&attach_line(scratch, pid, options)).exits(0)
}

fn start_attach(scratch: &Scratch, pid: i32, options: &str) -> Running {
    Running::start(
        scratch,
        &format!("{} {}", binary("poolscope").display(), attach_line(scratch, pid, options)),
    )
}

/// Records until `trend` puts first a growing site with `name` in its name or its frames.
#[track_caller]
fn assert_trend_names(scratch: &Scratch, pid: i32, name: &str) {
    let mut attached = start_attach(scratch, pid, "");
    attached.await_text(RECORDING);
    let start = Instant::now();
    std::thread::sleep(Duration::from_secs(5));
    loop {
        std::thread::sleep(Duration::from_secs(3));
        let trend = scratch.poolscope("trend run --json").json();
        let first = &trend["sites"][0];
        if first["course"] == "growing" && first.to_string().contains(name) {
            break;
        }
        assert!(start.elapsed() < Duration::from_secs(90), "{trend}");
    }
    assert!(!attached.end(libc::SIGINT).contains("warning"));
}

fn live_bytes_of(scratch: &Scratch, function: &str) -> u64 {
    let top = scratch.poolscope("top run --at end --pool heap --json").exits(0).json();
    let is_meant = |site: &&Value| site["frames"][0]["function"] == function;
    top["sites"]
        .as_array()
        .unwrap()
        .iter()
        .filter(is_meant)
        .map(|site| number(&site["bytes"]))
        .sum()
}

/// The process gets a census, and is otherwise left as it was.
#[track_caller]
fn assert_only_watched(scratch: &Scratch, service: &mut Running, reason: &str) {
    let attached = attach(scratch, service.pid(), "--for 100ms").remarks(reason);
    assert!(attached.stdout.contains("resident"), "{}", attached.stdout);
    assert_eq!(scratch.unseen_causes(), ["not_entered"]);
    assert!(!service.read("maps").contains("poolscope"));
    service.assert_alive();
}

#[test]
fn a_threaded_service_shows_its_leak_and_is_then_left_as_it_was() {
    let scratch = workshop();
    let mut service = Running::ready(&scratch, "./service leak");
    let descriptors = service.descriptors();
    assert_trend_names(&scratch, service.pid(), "remember_session");
    service.await_text("linked\nunlinked\n");
    assert_eq!(service.descriptors(), descriptors);
    wait_until(|| !service.read("maps").contains("spool"));

    attach(&scratch, service.pid(), "--for 1s --heap exact --stacks all").remarks(RECORDING);
    assert_eq!(scratch.unseen(), [] as [Value; 0]);
    // Each block of 3,000 bytes is exactly that large.
    let (blocks, bytes) =
        (scratch.allocations_of(3000), live_bytes_of(&scratch, "remember_session"));
    assert!(blocks > 0 && bytes == 3000 * blocks, "{blocks} {bytes}");
    service.await_text("linked\nunlinked\nlinked\nunlinked\n");
}

#[test]
fn python_shows_the_line_that_leaks() {
    let (Some(python), true) = (installed("python3"), may_trace_any()) else { return };
    let scratch = Scratch::default();
    let source = "import time\nkept = []\ndef remember():\n    kept.append(b'x' * 20000)\n\
                  print('ready', flush=True)\nwhile True:\n    remember()\n    time.sleep(0.01)\n";
    fs::write(scratch.path().join("job.py"), source).unwrap();
    let job = Running::ready(&scratch, &format!("{} job.py", python.display()));
    assert_trend_names(&scratch, job.pid(), "job.py:4");
}

#[test]
fn node_shows_its_leaking_buffers() {
    let (Some(node), true) = (installed("node"), may_trace_any()) else { return };
    let scratch = Scratch::default();
    let source = "const kept = []; setInterval(() => kept.push(Buffer.alloc(40000, 1)), 20); console.log('ready')";
    fs::write(scratch.path().join("job.js"), source).unwrap();
    let job = Running::ready(&scratch, &format!("{} job.js", node.display()));
    assert_trend_names(&scratch, job.pid(), "Buffer");
}

#[test]
fn redis_shows_the_command_that_fills_it() {
    use std::io::{Read, Write};
    let (Some(redis), true) = (installed("redis-server"), may_trace_any()) else { return };
    let scratch = Scratch::default();
    let mut server = Running::start(
        &scratch,
        &format!("{} --port 0 --unixsocket socket --save ''", redis.display()),
    );
    server.await_text("eady to accept");
    let mut client =
        std::os::unix::net::UnixStream::connect(scratch.path().join("socket")).unwrap();
    std::thread::spawn(move || {
        for key in 0.. {
            let sent = client.write_all(format!("SETRANGE key{key} 20000 x\r\n").as_bytes());
            if sent.and_then(|()| client.read_exact(&mut [0; 8])).is_err() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    assert_trend_names(&scratch, server.pid(), "setrangeCommand");
}

#[test]
fn a_library_that_is_opened_later_is_recorded_and_outlives_the_hooks() {
    let scratch = workshop();
    let mut service = Running::ready(&scratch, "./service plugin ./plugin.so");
    let attached = start_attach(&scratch, service.pid(), "--heap-interval 1KiB");
    service.await_text("linked");
    wait_until(|| live_bytes_of(&scratch, "plugin_block") > 0);
    attached.end(libc::SIGTERM);
    service.await_text("unlinked");
}

#[test]
fn a_free_through_an_address_kept_from_before_is_no_leak() {
    let scratch = workshop();
    let service = Running::ready(&scratch, "./service kept-free");
    attach(&scratch, service.pid(), "--for 1s --heap-interval 4KiB").remarks(RECORDING);
    assert!(scratch.allocations_of(40000) > 20);
    // Each worker's last block is still in the table.
    assert!(live_bytes_of(&scratch, "answer_request") <= 4 * 40008);
    assert_eq!(scratch.unseen(), [] as [Value; 0]);
}

#[test]
fn older_blocks_are_the_opening_total_and_their_frees_are_no_fault() {
    let scratch = workshop();
    let mut service = Running::ready(&scratch, "./service older");
    let by_mallinfo: u64 = service.text().lines().next().unwrap().parse().unwrap();
    let attached = start_attach(&scratch, service.pid(), "--heap exact");
    service.await_text("linked");
    assert!(!attached.end(libc::SIGINT).contains("warning"));
    let trace = scratch.trace();
    let heap = pool(&trace, "heap");
    let (peak, last) =
        (number(&heap["peak_allocated_bytes"]), number(&heap["final_allocated_bytes"]));
    assert!(peak.abs_diff(by_mallinfo) < by_mallinfo / 100, "{peak} for {by_mallinfo}");
    assert!(last.abs_diff(by_mallinfo / 5 * 4) < by_mallinfo / 50, "{last} after {by_mallinfo}");
}

#[test]
fn a_cache_that_replaced_its_older_blocks_holds_their_pages() {
    let scratch = workshop();
    let service = Running::ready(&scratch, "./service cache");
    attach(&scratch, service.pid(), "--for 3s");
    let top = scratch.poolscope("top run --pool process --at end --json").json();
    let first = &top["sites"][0];
    assert_eq!(first["frames"][0]["function"], "replace_entry", "{top}");
    assert!(number(&first["bytes"]).abs_diff(24_000_000) < 5_000_000, "{first}");
    let why = scratch.poolscope("why run").stdout;
    let mut rows = why.lines().skip_while(|line| *line != "Largest holders");
    let row = rows.find(|line| line.contains("replace_entry"));
    assert!(row.is_some_and(|row| row.trim_start().starts_with('~')), "{why}");
}

#[test]
fn other_allocators_are_recorded_and_given_back() {
    for file in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let Some(allocator) = library(file) else { continue };
        let scratch = workshop();
        let mut service =
            Running::ready(&scratch, &format!("env LD_PRELOAD={allocator} ./service leak"));
        for _ in 0..2 {
            attach(&scratch, service.pid(), "--for 300ms --heap exact --stacks all")
                .remarks(RECORDING);
            assert!(live_bytes_of(&scratch, "remember_session") > 0, "{file}");
        }
        wait_until(|| service.text().ends_with("unlinked\n"));
        service.assert_alive();
    }
}

#[test]
fn the_trace_ends_as_the_process_does() {
    let scratch = workshop();
    for (mode, remark, status) in
        [("exit", "has ended", "exited with code 7"), ("exec", "another program", "through exec")]
    {
        let service = Running::ready(&scratch, &format!("./service {mode}"));
        attach(&scratch, service.pid(), "").remarks(remark);
        let summary = scratch.poolscope("summary run").exits(0).stdout;
        assert!(summary.contains(status), "{summary}");
    }
}

#[test]
fn a_killed_attach_leaves_a_finished_trace_and_a_second_one_is_turned_away_meanwhile() {
    let (scratch, other) = (workshop(), Scratch::default());
    let mut service = Running::ready(&scratch, "./service leak");
    let mut first = start_attach(&scratch, service.pid(), "--heap exact --stacks all");
    first.await_text(RECORDING);
    attach(&other, service.pid(), "--for 100ms")
        .remarks("another `poolscope attach` is recording it");
    drop(first);
    service.await_text("unlinked");
    scratch.await_sealer();
    assert!(live_bytes_of(&scratch, "remember_session") > 0);
}

#[test]
fn without_pools_the_process_is_not_touched() {
    let scratch = workshop();
    let service = Running::ready(&scratch, "./service older");
    let attached = attach(&scratch, service.pid(), "--pools none --for 100ms");
    assert!(attached.stdout.contains("resident") && !attached.stderr.contains("warning"));
    assert!(!service.read("maps").contains("poolscope") && !service.text().contains("linked"));
    let by_kernel = 4096 * service.read("statm").split(' ').nth(1).unwrap().parse::<u64>().unwrap();
    let counted = number(&scratch.poolscope("why run --json").json()["process"]["rss_bytes"]);
    assert!(counted.abs_diff(by_kernel) < by_kernel / 20, "{counted} for {by_kernel}");
}

#[test]
fn children_that_are_left_out_are_named_and_pass_no_gate() {
    let scratch = workshop();
    let parent = Running::ready(&scratch, "sh -c 'sleep 5 & echo ready; wait'");
    let child = parent.read(&format!("task/{}/children", parent.pid()));
    attach(&scratch, parent.pid(), "--pools none --for 100ms")
        .remarks(&format!("pid {}", child.trim()));
    assert_eq!(scratch.unseen_causes(), ["children"]);
    assert_eq!(scratch.ruling("run --max-rss 1GiB"), "unknown");
}

#[test]
fn static_musl_and_stopped_programs_are_watched_from_outside() {
    let scratch = workshop();
    install(&scratch, &build("service", "-static", &["-static", "-DSTATIC"]));
    assert_only_watched(
        &scratch,
        &mut Running::ready(&scratch, "./service-static"),
        "statically linked",
    );

    let mut stopped = Running::ready(&scratch, "./service");
    signal(stopped.pid(), libc::SIGSTOP);
    wait_until(|| stopped.read("status").contains("stopped"));
    assert_only_watched(&scratch, &mut stopped, "it is stopped");

    let Some(musl) = installed("musl-gcc") else { return };
    let source = repository().join("tests/programs/attached/service.c");
    Outcome::of(Command::new(musl).arg(source).args(["-o", "on-musl"]).current_dir(scratch.path()))
        .exits(0);
    assert_only_watched(&scratch, &mut Running::ready(&scratch, "./on-musl"), "runs on musl");
}

#[test]
fn a_seccomp_filter_is_read_and_obeyed() {
    let scratch = workshop();
    let filtered = |call| Running::ready(&scratch, &format!("./service filter {call}"));
    let refused = attach(&scratch, filtered(libc::SYS_socketpair).pid(), "--for 1ms");
    if refused.stderr.contains("may not read that filter") {
        return skipped("only root, outside any filter, can read a filter");
    }
    assert_only_watched(&scratch, &mut filtered(libc::SYS_socketpair), "needs: socketpair");
    // Stopping a sleeping thread to read its filter must not make it call this.
    assert_only_watched(
        &scratch,
        &mut filtered(libc::SYS_restart_syscall),
        "needs: restart_syscall",
    );
    let mut lenient = filtered(libc::SYS_mount);
    attach(&scratch, lenient.pid(), "--for 100ms").remarks(RECORDING);
    lenient.await_text("unlinked");
}

#[test]
fn another_user_is_entered_by_root_alone_and_gets_none_of_its_files() {
    if !is_root() {
        return;
    }
    let scratch = workshop();
    let mut service = Running::ready(&scratch, &format!("{AS_NOBODY} ./service leak"));
    let descriptors = service.descriptors();
    let mut attached = start_attach(&scratch, service.pid(), "");
    attached.await_text(RECORDING);
    let maps = service.read("maps");
    let shared: Vec<&str> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(shared.len() == 2 && shared.iter().all(|line| line.contains("/memfd:")), "{shared:?}");
    wait_until(|| service.descriptors() == descriptors);
    attached.end(libc::SIGINT);
    service.await_text("unlinked");

    let roots = Running::ready(&scratch, "./service");
    fs::hard_link(binary("poolscope"), scratch.path().join("poolscope"))
        .unwrap_or_else(|_| install(&scratch, &binary("poolscope")));
    Outcome::of(Command::new("chmod").arg("777").arg(scratch.path())).exits(0);
    let mut refused = Running::start(
        &scratch,
        &format!("{AS_NOBODY} ./poolscope attach {} -o theirs --for 100ms", roots.pid()),
    );
    refused.await_text("another user (0). Run `poolscope attach` with sudo");
    assert!(refused.child.wait().unwrap().success() && !roots.read("maps").contains("poolscope"));
}

#[test]
fn a_container_is_joined_from_its_host() {
    let scratch = workshop();
    let unshare = "unshare --map-root-user --mount --pid --net --fork --kill-child --mount-proc";
    if !Command::new("sh")
        .args(["-c", &format!("{unshare} true")])
        .status()
        .is_ok_and(|own| own.success())
    {
        return skipped("namespaces cannot be made here");
    }
    // Neither the traces' directory nor poolscope can be seen in there, nor the program out here.
    let inside = format!(
        "mount -t tmpfs none /mnt && cp service /mnt && mount -t tmpfs none {} && mount -t tmpfs none {} && exec /mnt/service",
        binary("poolscope").parent().unwrap().display(),
        scratch.path().display(),
    );
    let mut container = Running::ready(&scratch, &format!("{unshare} sh -c '{inside}'"));
    let pid = container.read(&format!("task/{}/children", container.pid())).trim().parse().unwrap();
    attach(&scratch, pid, "--for 500ms --heap-interval 1KiB").remarks(RECORDING);
    assert!(!Path::new("/mnt/service").exists() && live_bytes_of(&scratch, "remember_session") > 0);
    container.await_text("unlinked");
}

#[test]
fn a_root_directory_with_nothing_but_glibc_is_enough() {
    if !is_root() || library("libc.so.6").is_none() {
        return;
    }
    let scratch = workshop();
    let copy = format!("mkdir proc && cp --parents {LOADER} {} .", library("libc.so.6").unwrap());
    Outcome::of(Command::new("sh").args(["-c", &copy]).current_dir(scratch.path())).exits(0);
    assert_only_watched(
        &scratch,
        &mut Running::ready(&scratch, "chroot . /service"),
        "it has no /proc",
    );
    if !Command::new("unshare").args(["--mount", "true"]).status().is_ok_and(|own| own.success()) {
        return skipped("namespaces cannot be made here");
    }
    let service = Running::ready(
        &scratch,
        "unshare --mount sh -c 'mount -t proc none proc && exec chroot . /service'",
    );
    attach(&scratch, service.pid(), "--for 300ms --heap-interval 1KiB").remarks(RECORDING);
    assert!(live_bytes_of(&scratch, "remember_session") > 0);
}

#[test]
fn a_wrong_request_gets_a_clear_error() {
    let scratch = Scratch::default();
    scratch.poolscope("attach 4294967295").exits(2).remarks("there is no such process");
    scratch.poolscope("attach 0").exits(2).remarks("there is no such process");
    scratch
        .poolscope("attach 4294967295 --pools tensors")
        .exits(2)
        .remarks("tensors cannot be recorded");
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_lone_thread_goes_on_with_whatever_it_was_doing() {
    let scratch = workshop();
    for job in ["nanosleep", "poll", "select", "epoll", "sigwait", "semaphore", "compute", "fork"] {
        let target = Running::ready(&scratch, &format!("./fragile ./plugin.so {job}"));
        attach(&scratch, target.pid(), "--for 50ms").remarks(RECORDING);
        target.end(libc::SIGTERM);
    }
}

#[test]
fn a_thread_that_libc_has_called_back_is_never_borrowed() {
    let scratch = workshop();
    let mut target = Running::ready(&scratch, "./fragile ./plugin.so callback");
    assert_only_watched(&scratch, &mut target, "none of its threads");
    target.end(libc::SIGTERM);
}

/// Looks without a pause until `holds`, or until `attach` has said what came of entering.
fn catch(attached: &Running, mut holds: impl FnMut() -> bool) {
    (0u32..).find(|turn| {
        holds()
            || turn % 64 == 0
                && ["note: ", "warning: "].iter().any(|own| attached.text().contains(own))
    });
}

#[test]
fn a_signal_during_the_visit_interrupts_a_call_only_if_it_would_have() {
    let scratch = workshop();
    for job in ["interrupt", "restart"] {
        let mut target = Running::ready(&scratch, &format!("./fragile ./plugin.so {job}"));
        let mut attached = start_attach(&scratch, target.pid(), "--for 1ms");
        catch(&attached, || target.read("status").contains("SigBlk:\tfffffffe"));
        signal(target.pid(), libc::SIGUSR1);
        attached.await_text("recorded");
        if job == "interrupt" {
            target.await_text("interrupted");
        }
        // The other one exits with an error if its call fails.
        target.assert_alive();
    }
}

#[test]
fn rounds_of_attaching_and_leaving_harm_nobody() {
    let rounds = std::env::var("POOLSCOPE_TEST_ATTACHES").map_or(20, |own| own.parse().unwrap());
    let mixes = [
        "allocate allocate fork dlopen threads nanosleep poll select epoll sigwait semaphore",
        "fork fork dlopen allocate",
        "poll",
        "semaphore dlopen",
    ];
    let (scratch, mut dice) = (workshop(), 1u64);
    let (mut entered, mut killed) = (0, 0);
    // Most rounds join again, and every fifth loads the recorder into a new process.
    for first in (0..rounds).step_by(5) {
        let mut target = Running::ready(
            &scratch,
            &format!("./fragile ./plugin.so {}", mixes[first / 5 % mixes.len()]),
        );
        for round in first..first + 5 {
            dice = dice.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let options =
                format!("--for {}ms --heap {}", 1 + (dice >> 59), ["light", "exact"][round % 2]);
            if round % 10 != first / 10 % 5 {
                attach(&scratch, target.pid(), &options).remarks(RECORDING);
                entered += 1;
                continue;
            }
            // The kill comes within moments of the helper's start, and takes every other helper too.
            let attached = start_attach(&scratch, target.pid(), &options);
            let children = || attached.read(&format!("task/{}/children", attached.pid()));
            catch(&attached, || children().split_whitespace().count() > 1);
            let helper = children().split_whitespace().nth(1).map(|pid| pid.parse().unwrap());
            let until = Instant::now() + Duration::from_micros((dice >> 33) % 15_000);
            catch(&attached, || Instant::now() >= until);
            // While `attach` is stopped it cannot collect the helper, so that id stays the helper's.
            signal(attached.pid(), libc::SIGSTOP);
            wait_until(|| {
                ["State:\tT", "State:\tZ"].iter().any(|own| attached.read("status").contains(own))
            });
            let is_there =
                |pid: &i32| children().split_whitespace().any(|own| own == pid.to_string());
            helper
                .filter(is_there)
                .filter(|_| killed % 2 == 1)
                .into_iter()
                .for_each(|pid| signal(pid, libc::SIGKILL));
            drop(attached);
            killed += 1;
            scratch.await_sealer();
            target.assert_alive();
        }
        target.end(libc::SIGTERM);
    }
    println!("{entered} rounds ran to their end, and {killed} were killed");
}
