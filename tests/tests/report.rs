//! `poolscope report`: the file, the server, and the page in a real browser.
//!
//! What the browser does with each page is in `tests/browser/scenarios.mjs`.

#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use poolscope_schema::note::{Gap, Pool, Process, StackMode};
use poolscope_schema::{Body, TraceWriter};
use poolscope_tests::recording::Scratch;
use poolscope_tests::story::{MIB, Story};
use poolscope_tests::{Outcome, binary, compile, poolscope, public_data, repository, skipped};

const MARKUP: &str = "</script><img src=x onerror=console.log(1)>{{data}}";

fn browse(scratch: &Scratch, scenario: &str, url: &str, input: &str) {
    let name = std::env::var_os("POOLSCOPE_TEST_BROWSER").unwrap_or("chromium".into());
    let directories = std::env::var_os("PATH").unwrap_or_default();
    let browser =
        std::env::split_paths(&directories).map(|own| own.join(&name)).find(|p| p.is_file());
    let has_driver = repository().join("target/tools/page/node_modules/playwright-core").is_dir();
    let Some(browser) = browser.filter(|_| has_driver) else {
        return skipped("no Chromium, or no driver for it (tests/setup/browser installs them)");
    };
    let mut node = Command::new("node");
    node.arg(repository().join("tests/browser/scenarios.mjs")).args([scenario, url, input]);
    node.env("POOLSCOPE", binary("poolscope")).env("POOLSCOPE_TEST_BROWSER", browser);
    Outcome::of(node.current_dir(scratch.path())).exits(0);
}

fn report_and_browse(scratch: &Scratch, scenario: &str, input: &str) {
    poolscope(scratch.path(), ["report", input, "-o", "page.html"]).exits(0);
    browse(scratch, scenario, &format!("file://{}/page.html", scratch.path().display()), input);
}

fn story(path: &Path, process: Process) -> Story {
    let stacks = StackMode::All;
    let pool = Pool { name: "arena".into(), has_request_sizes: true, stacks, ..Pool::default() };
    let mut story = Story::new(path, pool);
    story.note(Body::Process(Box::new(process)));
    story
}

/// A child that ends with the test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The server, and the address that it printed.
fn serve(scratch: &Scratch, input: &str) -> (Running, String) {
    let mut command = Command::new(binary("poolscope"));
    command.current_dir(scratch.path()).args(["report", input, "--serve"]);
    let mut server = Running(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let mut url = String::new();
    BufReader::new(server.0.stdout.take().unwrap()).read_line(&mut url).unwrap();
    (server, url.trim().to_owned())
}

#[test]
fn a_public_snapshot_shows_what_the_commands_say() {
    let Some(data) = public_data() else { return };
    let snapshot = data.join("snapshots/made-oom-fragmented.pickle");
    report_and_browse(&Scratch::default(), "snapshot", snapshot.to_str().unwrap());
}

#[test]
fn record_leaves_the_page_of_a_failed_run() {
    let scratch = Scratch::default();
    scratch.record("--report", binary("training"), &["4", "700"]).exits(1).remarks(".html");
    let page = scratch.files().into_iter().find(|path| path.extension() == Some("html".as_ref()));
    browse(&scratch, "failed", &format!("file://{}", page.unwrap().display()), "run");
}

#[test]
fn a_run_of_many_ranks_can_be_switched_and_sorted() {
    let scratch = Scratch::default();
    std::fs::create_dir(scratch.path().join("run")).unwrap();
    for rank in 0..70 {
        let process = Process { rank: Some(rank), ..Process::default() };
        let mut story = story(&scratch.path().join(format!("run/rank-{rank}.pscope")), process);
        story.declare(1, &[("load", "data.py", rank + 1)]);
        story.stack = Some(1);
        story.allocate(0x1000, if rank == 33 { 300 } else { 100 } * MIB + u64::from(rank));
        story.free(0x1000);
        story.finish();
    }
    report_and_browse(&scratch, "ranks", "run");
}

#[test]
fn a_long_recording_zooms_in_the_file_and_from_the_server() {
    let scratch = Scratch::default();
    scratch.record("", compile("samples/c/churn.c"), &["200000"]).exits(0);
    std::thread::scope(|scope| {
        scope.spawn(|| report_and_browse(&scratch, "program", "run"));
        let (_server, url) = serve(&scratch, "run");
        browse(&scratch, "served", &url, "run");
    });
}

#[test]
fn an_empty_trace_and_a_series_leave_out_what_they_cannot_fill() {
    let scratch = Scratch::default();
    TraceWriter::new(std::fs::File::create(scratch.path().join("empty.pscope")).unwrap())
        .finish()
        .unwrap();
    report_and_browse(&scratch, "empty", "empty.pscope");
    let rows: String = (0..100).map(|step| format!("{step},{}\n", (500 + step) * MIB)).collect();
    std::fs::write(scratch.path().join("peaks.csv"), format!("step,rss_bytes\n{rows}")).unwrap();
    report_and_browse(&scratch, "series", "peaks.csv");
}

#[test]
fn markup_in_names_stays_text() {
    let (scratch, name) = (Scratch::default(), "<img src=x>.pscope");
    let process = Process { command: vec![MARKUP.into()], ..Process::default() };
    let mut story = story(&scratch.path().join(name), process);
    story.declare(1, &[(MARKUP, "a\tb.py", 1), ("main", MARKUP, 2)]);
    story.stack = Some(1);
    story.note(Body::SpanBegin {
        id: 1,
        name: format!("={MARKUP}"),
        step: None,
        thread_only: false,
    });
    story.note(Body::Mark { name: MARKUP.into() });
    (1..=20).for_each(|block| story.allocate(block * MIB, MIB));
    story.note(Body::Gap(Gap { events: Some(5), cause: MARKUP.into() }));
    story.finish();
    report_and_browse(&scratch, "markup", name);
    let page = std::fs::read_to_string(scratch.path().join("page.html")).unwrap();
    assert!(page.contains("&lt;img src=x") && !page.contains("<img"));
}

#[test]
fn a_running_job_is_followed_to_its_end() {
    let scratch = Scratch::default();
    let script = "import os, time\nopen('up', 'w')\nfor _ in range(6000):\n  if os.path.exists('go'): break\n  time.sleep(0.05)\nexit(7)";
    let python = Path::new("/usr/bin/python3");
    if !python.exists() {
        return skipped("no Python");
    }
    let mut job =
        Running(scratch.recorder("--stacks off").arg(python).args(["-c", script]).spawn().unwrap());
    let deadline = Instant::now() + Duration::from_secs(120);
    while !scratch.path().join("up").exists() {
        assert!(Instant::now() < deadline, "the job did not start");
        std::thread::sleep(Duration::from_millis(20));
    }
    let (_server, url) = serve(&scratch, "run");
    let browsed = std::panic::catch_unwind(|| browse(&scratch, "following", &url, "run"));
    std::fs::write(scratch.path().join("go"), "").unwrap();
    assert_eq!(job.0.wait().unwrap().code(), Some(7));
    browsed.unwrap();
}

#[test]
fn the_file_stays_small_whatever_the_trace_holds() {
    let scratch = Scratch::default();
    let mut story = story(&scratch.path().join("names.pscope"), Process::default());
    let mut random = 1u64;
    let mut letter = || {
        random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        char::from(b'0' + (random >> 58) as u8)
    };
    // Six megabytes of names that do not compress.
    for stack in 1..=60 {
        let name: String = std::iter::repeat_with(&mut letter).take(100_000).collect();
        story.declare(stack, &[("load", "data.py", stack), (&name, "main.py", 1)]);
        story.stack = Some(stack);
        story.allocate(u64::from(stack) * MIB, MIB);
    }
    story.finish();
    scratch.poolscope("report names.pscope").exits(0).remarks("wrote names.html");
    let page = std::fs::read_to_string(scratch.path().join("names.html")).unwrap();
    assert!(page.len() < 5 << 20, "{} bytes", page.len());
    assert!(page.contains("id=\"data-0-0\"") && page.contains("peaked at 60.0 MiB"));
}

#[test]
fn bad_requests_write_nothing() {
    let scratch = Scratch::default();
    story(&scratch.path().join("one.pscope"), Process::default()).finish();
    std::fs::write(scratch.path().join("junk.pscope"), [0xfe; 64]).unwrap();
    scratch.poolscope("report junk.pscope").exits(2).remarks("help:");
    scratch.poolscope("report one.pscope --pool gpu:3").exits(2).remarks("gpu:3");
    scratch.poolscope("report one.pscope -o one.pscope").exits(2);
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 2);
    scratch.poolscope("report one.pscope junk.pscope").exits(3).remarks("wrote one.html");
}

#[test]
fn the_server_wants_its_host_and_its_token_and_serves_only_its_traces() {
    let scratch = Scratch::default();
    story(&scratch.path().join("one.pscope"), Process::default()).finish();
    let (_server, url) = serve(&scratch, "one.pscope");
    let (host, query) = url.strip_prefix("http://").unwrap().split_once("/?").unwrap();
    assert!(host.starts_with("127.0.0.1:"));
    let send = |line: &str, named_host: &str| {
        let mut stream = TcpStream::connect(host).unwrap();
        write!(stream, "{line} HTTP/1.1\r\nHost: {named_host}\r\n\r\n").unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    let status = |line: &str, named_host: &str| send(line, named_host)[9..12].to_owned();
    assert_eq!(status(&format!("GET /?{query}"), host), "200");
    assert_eq!(status(&format!("GET /?{query}"), "elsewhere.invalid"), "403");
    assert_eq!(status("GET /", host), "403");
    assert_eq!(status("GET /view?run=0&pool=0&token=", host), "403");
    assert_eq!(status(&format!("GET /?token={:032}", 0), host), "403");
    assert_eq!(status(&format!("POST /?{query}"), host), "405");
    assert_eq!(status(&format!("GET /one.pscope?{query}"), host), "404");
    assert!(send(&format!("GET /view?{query}&run=0&pool=0"), host).contains("\"arena\""));
    assert!(send(&format!("GET /view?{query}&run=1&pool=0"), host).contains("no trace 1"));
    assert!(send(&format!("GET /view?{query}&run=one.pscope&pool=0"), host).contains("malformed"));
    let backward = format!("GET /window?{query}&run=0&pool=0&from={}&to=0", u64::MAX);
    assert_eq!(status(&backward, host), "200");
    let port = host.rsplit(':').next().unwrap();
    scratch
        .poolscope(&format!("report one.pscope --serve --port {port}"))
        .exits(2)
        .remarks("--port");
}
