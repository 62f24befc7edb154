//! `watch` in a real terminal, as text and as metrics, and moments as an alert gives them.

#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use poolscope_schema::note::{Ending, Pool, Process, Sample};
use poolscope_schema::{Body, Event, Kind, Note, Shape, Totals, TraceWriter};
use poolscope_tests::recording::{Scratch, installed, number, signal, wait_until};
use poolscope_tests::service::{Service, await_text, check_metrics, get, metric};
use poolscope_tests::viewed::assert_holds;
use poolscope_tests::{Outcome, binary, compile};

const MIB: u64 = 1 << 20;
const MINUTE_US: u64 = 60_000_000;
/// 2026-03-01 05:00:00 UTC.
const FIVE_US: u64 = 1_772_341_200_000_000;

/// A tmux server of the test's own, with a shell in its one window.
struct Terminal {
    tmux: PathBuf,
    socket: PathBuf,
}

impl Terminal {
    fn open(directory: &Path) -> Option<Terminal> {
        let terminal = Terminal { tmux: installed("tmux")?, socket: directory.join("tmux") };
        let directory = directory.to_str().unwrap();
        terminal.tmux(&["new-session", "-d", "-x", "100", "-y", "36", "-c", directory, "sh"]);
        Some(terminal)
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(&self.tmux);
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(&self.socket).env("LC_ALL", "C.UTF-8");
        Outcome::of(command.args(arguments)).stdout
    }

    fn keys(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    #[track_caller]
    fn shows(&self, parts: &[&str]) -> String {
        await_text(
            || self.tmux(&["capture-pane", "-p"]),
            |text| parts.iter().all(|part| text.contains(part)),
        )
    }

    /// Checks that the shell has its screen, its cursor and its settings back.
    #[track_caller]
    fn is_given_back(&self, code: u8) {
        self.shows(&[&format!("ended with {code}, settings kept")]);
        assert_eq!(
            self.tmux(&["display", "-p", "#{alternate_on}#{cursor_flag}#{wrap_flag}"]),
            "011\n"
        );
    }

    fn watch(&self, arguments: &str) {
        let watch = format!(
            "sh -c 'echo $$ >pid; exec {} watch {arguments}'",
            binary("poolscope").display()
        );
        let after = r#"c=$?; [ "$s" = "$(stty -g)" ] && echo "ended with $c, settings" kept"#;
        self.keys(&[&format!("s=$(stty -g); {watch}; {after}"), "Enter"]);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

fn start(scratch: &Scratch, mode: &str) -> Service {
    Service::start(scratch.recorder("--exec").arg(compile("service.c")).arg(mode))
}

#[test]
fn the_terminal_follows_services_as_they_start_leak_and_die() {
    let scratch = Scratch::default();
    let Some(terminal) = Terminal::open(scratch.path()) else { return };
    fs::create_dir(scratch.path().join("run")).unwrap();
    terminal.watch("run --limit 2GiB");
    terminal.shows(&["No process has been recorded here yet."]);

    let (mut level, mut leak) = (start(&scratch, "level"), start(&scratch, "leak"));
    let [level_name, leak_name] =
        [&level, &leak].map(|own| format!("service (pid {})", own.0.id()));
    let growing = format!("{leak_name} is growing by");
    let screen =
        terminal.shows(&[&growing, "Sites that grow", "keep_session", "live blocks", "latest"]);
    assert_holds(&screen, &["At this pace it reaches", "% of 2.00 GiB", "Time left"]);

    terminal.keys(&["Down"]);
    terminal.shows(&[&format!("{level_name} has been recorded"), "Largest holders", " level"]);
    terminal.keys(&["Space"]);
    terminal.shows(&["PAUSED"]);
    terminal.keys(&["Space", "Home"]);
    for (width, height) in [("3", "2"), ("80", "24")] {
        terminal.tmux(&["resize-window", "-x", width, "-y", height]);
    }
    await_text(
        || terminal.shows(&[&growing, "keep_session", "q quits", "Time left"]),
        |screen| !screen.contains("Last minute"),
    );

    leak.end_with(libc::SIGKILL);
    terminal.shows(&[&format!("{level_name} is level."), "killed"]);
    assert_eq!(level.end_with(libc::SIGTERM), Some(0));
    terminal.shows(&["No process is being recorded."]);
    terminal.keys(&["q"]);
    terminal.is_given_back(0);

    terminal.watch("run");
    terminal.shows(&["q quits"]);
    signal(
        fs::read_to_string(scratch.path().join("pid")).unwrap().trim().parse().unwrap(),
        libc::SIGTERM,
    );
    terminal.is_given_back(143);
}

fn proc_figure(pid: u32, file: &str, name: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn metrics_on_a_port_and_in_a_file_agree_with_the_kernel() {
    let scratch = Scratch::default();
    fs::create_dir(scratch.path().join("run")).unwrap();
    let mut command = Command::new(binary("poolscope"));
    command.args(
        "watch run --prometheus --port 0 -o job.prom --interval 500ms --limit 1GiB".split(' '),
    );
    let mut watch = Service::start(command.current_dir(scratch.path()).stdout(Stdio::piped()));
    let url = BufReader::new(watch.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let port = url
        .strip_prefix("http://127.0.0.1:")
        .unwrap()
        .strip_suffix("/metrics")
        .unwrap()
        .parse()
        .unwrap();
    let scrape = || get(port, "localhost", "/metrics").split_once("\r\n\r\n").unwrap().1.to_owned();
    assert_eq!(metric(&scrape(), "processes", "running"), Some(0.0));
    assert!(get(port, "rebound.example", "/metrics").starts_with("HTTP/1.1 403"));
    assert!(get(port, "127.0.0.1", "/").starts_with("HTTP/1.1 404"));
    let first_file = File::open(scratch.path().join("job.prom")).unwrap();

    let mut leak = start(&scratch, "leak");
    let metrics = await_text(scrape, |text| {
        metric(text, "site_growth_bytes_per_second", "keep_session").is_some()
            && metric(text, "growing", "") == Some(1.0)
    });
    check_metrics(&metrics);
    let value = |name| metric(&metrics, name, r#"program="service",slot="0""#).unwrap();
    assert_eq!((value("pid"), value("limit_bytes")), (leak.0.id().into(), (1 << 30).into()));
    // It can leak 6.25 MiB a second at most, and less on a busy machine.
    let pace = value("growth_bytes_per_second");
    assert!((1e6..7e6).contains(&pace), "{pace}");
    let left_bytes = value("time_left_seconds") * pace;
    assert!((left_bytes + value("rss_bytes") - value("limit_bytes")).abs() < 4e6, "{left_bytes}");
    assert!(metric(&metrics, "part_bytes", "live") > metric(&metrics, "part_bytes", "files"));

    signal(leak.0.id() as i32, libc::SIGSTOP);
    let kernel_bytes = || Some(proc_figure(leak.0.id(), "status", "VmRSS:") * 1024.0);
    await_text(scrape, |text| metric(text, "rss_bytes", "") == kernel_bytes());

    // A restart takes over the series of the life before it.
    leak.end_with(libc::SIGKILL);
    await_text(scrape, |text| metric(text, "running", "") == Some(0.0));
    let again = start(&scratch, "level");
    let read = || fs::read_to_string(scratch.path().join("job.prom")).unwrap();
    let file =
        await_text(read, |text| metric(text, "pid", r#"slot="0""#) == Some(again.0.id().into()));
    check_metrics(&file);
    assert_eq!(metric(&file, "processes", "killed"), Some(1.0));
    assert_eq!(first_file.metadata().unwrap().nlink(), 0, "the file is replaced, not written over");
}

/// A process that starts at `start_us`, and takes one more MiB in each minute until it ends.
fn write_life(path: &Path, name: &str, start_us: u64, minutes: u64, ending: Ending) {
    let mut writer = TraceWriter::new(File::create(path).unwrap());
    let process =
        Process { command: vec![name.into()], start_unix_us: Some(start_us), ..Default::default() };
    writer.note(&Note::at(0, Body::Process(Box::new(process)))).unwrap();
    writer
        .note(&Note::at(
            0,
            Body::Pool(Box::new(Pool { name: "heap".into(), ..Default::default() })),
        ))
        .unwrap();
    let (mut totals, shape) =
        (Totals::default(), Shape::new(Default::default(), Kind::Allocate, MIB));
    for seq in 0..minutes {
        let time_us = Some(seq * MINUTE_US + MINUTE_US / 2);
        totals = totals.after(&shape);
        let address = Some((seq + 1) * MIB);
        writer
            .event(&Event { seq, shape, totals, time_us, address, ..Default::default() })
            .unwrap();
        let sample = Sample {
            rss_bytes: Some(totals.allocated_bytes),
            cgroup_used_bytes: Some(totals.allocated_bytes + 10 * MIB),
            cgroup_limit_bytes: Some(100 * MIB),
            ..Default::default()
        };
        writer
            .note(&Note { time_us, ..Note::at(seq + 1, Body::Sample(Box::new(sample))) })
            .unwrap();
    }
    writer.note(&Note::at(2, Body::Mark { name: "12:00".into() })).unwrap();
    writer
        .note(&Note {
            time_us: Some(minutes * MINUTE_US),
            ..Note::at(minutes, Body::Ending(ending))
        })
        .unwrap();
    writer.finish().unwrap();
}

/// A service that ran out of memory from 05:00 to 06:30, and then ran until 07:00.
fn two_lives() -> Scratch {
    let (scratch, killed) =
        (Scratch::default(), Ending::Signalled { signal: 9, out_of_memory: true });
    let run = scratch.path().join("run");
    fs::create_dir(&run).unwrap();
    write_life(&run.join("first.pscope"), "shop", FIVE_US, 90, killed);
    write_life(
        &run.join("second.pscope"),
        "shop",
        FIVE_US + 91 * MINUTE_US,
        29,
        Ending::Exited { code: 0 },
    );
    scratch
}

#[test]
fn a_moment_counts_back_or_goes_by_the_clock_to_the_life_that_it_falls_in() {
    let scratch = two_lives();
    let run = |zone: &str, line: &str| {
        let mut command = Command::new(binary("poolscope"));
        Outcome::of(command.current_dir(scratch.path()).env("TZ", zone).args(line.split(' ')))
    };
    let held_mib = |zone, options: &str| {
        let top = run(zone, &format!("top run --json {options}")).exits(0).json();
        top["sites"].as_array().unwrap().iter().map(|site| number(&site["bytes"])).sum::<u64>()
            / MIB
    };
    for (zone, options, mib) in [
        ("UTC", "--at 05:50", 50),
        ("UTC", "--at 06:41", 10),
        ("CET-1", "--at 06:50", 50),
        ("CET-1", "--at 2026-03-01T05:50:45Z", 51),
        ("UTC", "--since 05:10 --at 05:15", 5),
        ("UTC", "--at -10min", 80),
        ("UTC", "--since -10min", 10),
        ("UTC", "--since=-5h", 90),
        ("UTC", "--at 12:00", 2),
    ] {
        assert_eq!(held_mib(zone, options), mib, "{options}");
    }
    let blocks =
        run("UTC", "blocks run --at 06:41").exits(0).remarks("second.pscope, the only one");
    assert_holds(&blocks.stdout, &["2026-03-01 06:41:00+00:00"]);
    run("UTC", "diff run/first.pscope run/second.pscope --at -1min").exits(0);
    run("UTC", "export run --format folded --at -1min -o -").exits(0);
    run("UTC", "top run --at 09:00")
        .exits(2)
        .remarks("runs from 2026-03-01 05:00:00+00:00 to 2026-03-01 06:30");
}

#[test]
fn once_leads_with_the_life_that_ran_out_and_gives_a_command_that_works() {
    let scratch = two_lives();
    let text = scratch.poolscope("watch run").exits(0).remarks("needs a terminal").stdout;
    assert!(
        text.starts_with(
            "No process is being recorded. shop was killed by the kernel's OOM killer"
        ),
        "{text}"
    );
    assert_holds(&text, &["90% of 100 MiB", "out of memory", "growing, by 1.00 MiB a minute"]);
    let next = text.lines().find_map(|line| line.strip_prefix("Next: poolscope ")).unwrap();
    assert_eq!(next, "why run/first.pscope");
    scratch.poolscope(next).exits(0);
    let view = scratch.poolscope("watch run --json").exits(0).json();
    assert_eq!(number(&view["processes"][0]["limit"]["used_bytes"]), 100 * MIB);

    fs::write(scratch.path().join("run/broken.pscope"), [0xff; 100]).unwrap();
    scratch.poolscope("watch run --once").exits(3).remarks("broken.pscope");
    scratch.poolscope("watch run/broken.pscope --once").exits(2);
    scratch.poolscope("watch missing --once").exits(2).remarks("cannot read missing");
    scratch
        .poolscope("watch run/first.pscope --once --process nobody")
        .exits(2)
        .remarks("no process `nobody`");
    scratch
        .poolscope("watch run --prometheus -o run/first.pscope")
        .exits(2)
        .remarks("will not replace");
}

#[test]
fn a_log_s_series_get_a_row_each() {
    let scratch = Scratch::default();
    let row = |second: u64| format!("{second},0,500,1000\n{second},1,{},1000\n", 100 + second);
    let log = "time [s], index, memory.used [MiB], memory.total [MiB]\n".to_owned();
    fs::write(scratch.path().join("gpus.csv"), log + &(0..300).map(row).collect::<String>())
        .unwrap();
    let view = scratch.poolscope("watch gpus.csv --json").exits(0).json();
    let [leak, level] = &view["processes"].as_array().unwrap()[..] else { panic!("{view}") };
    assert_eq!(
        (number(&leak["bytes"]), &level["time_left"]),
        (399 * MIB, &serde_json::Value::Null)
    );
    assert!(number(&leak["time_left"]["time_us"]).abs_diff(601_000_000) < 2_000_000, "{leak}");
}

#[test]
fn series_are_bounded_and_names_stay_text() {
    let scratch = Scratch::default();
    fs::create_dir(scratch.path().join("run")).unwrap();
    let count = |from: u64, to: u64| {
        for life in from..to {
            let (path, name) =
                (scratch.path().join(format!("run/{life}.pscope")), "a\"b\\c\n} 1\x1b[2J");
            write_life(&path, name, FIVE_US + life, 3, Ending::Exited { code: 0 });
        }
        let metrics = scratch.poolscope("watch run --prometheus").exits(0).stdout;
        check_metrics(&metrics);
        assert_eq!(metric(&metrics, "processes", "\"ok\""), Some(to as f64));
        metrics.lines().count()
    };
    assert_eq!(count(0, 40), count(40, 200));
    assert!(!scratch.poolscope("watch run --once").exits(0).stdout.contains('\x1b'));
}

#[test]
fn a_trace_that_its_budget_rewrites_is_still_followed() {
    let scratch = Scratch::default();
    let Some(python) = installed("python3") else { return };
    let churn = "import random, time\nwhile True:\n [bytes(random.randrange(600, 9000)) for _ in range(500)]; time.sleep(.005)";
    let service =
        Service::start(scratch.recorder("--exec --max-size 1MiB").arg(python).args(["-c", churn]));
    wait_until(|| {
        scratch.files().iter().any(|path| path.extension().is_some_and(|own| own == "spool"))
    });
    let mut command = Command::new(binary("poolscope"));
    command.args("watch run --prometheus -o job.prom --interval 200ms".split(' '));
    let _watch = Service::start(command.current_dir(scratch.path()));
    let trace = scratch
        .files()
        .into_iter()
        .find(|path| path.extension().is_some_and(|own| own == "pscope"));
    let first = File::open(trace.unwrap()).unwrap();
    wait_until(|| first.metadata().unwrap().nlink() == 0);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let read = || fs::read_to_string(scratch.path().join("job.prom")).unwrap_or_default();
    let metrics =
        await_text(read, |text| metric(text, "reading_timestamp_seconds", "") > Some(now));
    let value = |name| metric(&metrics, name, "").unwrap();
    assert_eq!(
        (value("pid"), value("running"), value("read_errors")),
        (service.0.id().into(), 1.0, 0.0)
    );
}
