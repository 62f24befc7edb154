//! `poolscope report`: the file, the server, and the page in a real browser.
//!
//! What the browser does with each page is in `tests/browser`.

#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError};

use poolscope_schema::note::{Gap, Pool, Process, StackMode};
use poolscope_schema::{Body, Flags, Kind, Totals, TraceWriter};
use poolscope_tests::job::Job;
use poolscope_tests::launching::build;
use poolscope_tests::recording::Scratch;
use poolscope_tests::story::{MIB, Story};
use poolscope_tests::viewed::training;
use poolscope_tests::{binary, compile, poolscope, public_data, repository, skipped};
use serde_json::json;

const MARKUP: &str = "</script><img src=x onerror=console.log(1)>{{data}}\x1b[2J\u{202e}\x07";
const BASE: u64 = 1 << 40;

type Browser = Mutex<(ChildStdin, BufReader<ChildStdout>)>;

/// The one browser that all tests take turns at. It closes when its standard input does.
fn start_browser() -> Option<Browser> {
    let name = std::env::var_os("POOLSCOPE_TEST_BROWSER").unwrap_or("chromium".into());
    let directories = std::env::var_os("PATH").unwrap_or_default();
    let browser =
        std::env::split_paths(&directories).map(|own| own.join(&name)).find(|p| p.is_file());
    let has_driver = repository().join("target/tools/page/node_modules/playwright-core").is_dir();
    let mut node = Command::new("node");
    node.arg(repository().join("tests/browser/scenarios.mjs"));
    node.env("POOLSCOPE", binary("poolscope"));
    node.env("POOLSCOPE_TEST_BROWSER", browser.filter(|_| has_driver)?);
    #[expect(clippy::zombie_processes, reason = "it ends with this process, when its input closes")]
    let node = node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    Some(Mutex::new((node.stdin?, BufReader::new(node.stdout?))))
}

/// With an empty `url`, the scenario serves the page itself.
fn browse(scratch: &Scratch, scenario: &str, url: &str, input: &str) {
    static BROWSER: OnceLock<Option<Browser>> = OnceLock::new();
    let Some(browser) = BROWSER.get_or_init(start_browser) else {
        return skipped("no Chromium, or no driver for it (tests/setup/browser installs them)");
    };
    let request =
        json!({"scenario": scenario, "url": url, "input": input, "directory": scratch.path()});
    let mut answer = String::new();
    let (requests, answers) = &mut *browser.lock().unwrap_or_else(PoisonError::into_inner);
    writeln!(requests, "{request}").unwrap();
    answers.read_line(&mut answer).unwrap();
    let fault: Option<String> = serde_json::from_str(&answer).expect("the browser has ended");
    assert!(fault.is_none(), "{}", fault.unwrap_or_default());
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
fn an_idle_heap_gets_its_fix_and_the_comparison() {
    let scratch = Scratch::default();
    scratch.record("", compile("idle_heap.c"), &["arenas"]).exits(0);
    report_and_browse(&scratch, "heap", "run");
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
    report_and_browse(&scratch, "program", "run");
    browse(&scratch, "served", "", "run");
}

#[test]
fn the_whole_process_is_stacked_over_time_and_the_unseen_is_told() {
    let scratch = Scratch::default();
    let (job, hog) = (compile("footprint.c"), build("hog", "-static", &["-static"]));
    scratch.record_line("", &format!("{} 1; {} mapped 60", hog.display(), job.display()));
    report_and_browse(&scratch, "resident", "run");
}

#[test]
fn each_series_of_a_log_has_its_verdict_and_the_worst_leads() {
    let scratch = Scratch::default();
    let row = |minute: u64, gpu: u64| {
        let used = if gpu == 2 { 1000 + 100 * minute } else { 5000 + gpu };
        format!("2026/03/02 10:{minute:02}:00.00{gpu}, {gpu}, {used} MiB, 8000 MiB\n")
    };
    let rows: String = (0..400).map(|at| row(at / 10, at % 10)).collect();
    let header = "timestamp, index, memory.used [MiB], memory.total [MiB]\n";
    std::fs::write(scratch.path().join("gpus.csv"), header.to_owned() + &rows).unwrap();
    report_and_browse(&scratch, "members", "gpus.csv");
}

#[test]
fn a_refresh_carries_the_chart_and_the_holders_on() {
    let scratch = Scratch::default();
    std::fs::copy(compile("stepwise.c"), scratch.path().join("stepwise")).unwrap();
    browse(&scratch, "carrying", "", "run");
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
fn call_sites_are_ranked_by_bytes_or_by_their_calls() {
    let scratch = Scratch::default();
    scratch.record("--stacks all", poolscope_tests::compile("wrapped_sites.c"), &[]).exits(0);
    report_and_browse(&scratch, "churn", "run");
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
fn the_address_keeps_the_view() {
    let scratch = Scratch::default();
    std::fs::create_dir(scratch.path().join("run")).unwrap();
    for rank in 0..2 {
        let mut script = training(Some(rank), 2 - u64::from(rank));
        for size in 1..40 {
            script.event(1, Kind::Allocate, size * MIB);
        }
        script.event(1, Kind::Free, 39 * MIB);
        script.save(None, scratch.path().join(format!("run/{rank}.pscope")));
    }
    report_and_browse(&scratch, "address", "run");
}

/// A story of PyTorch's allocator on a card of this size.
fn gpu_story(path: &Path, capacity_bytes: u64) -> Story {
    let pool = Pool {
        name: "gpu:0".into(),
        allocator: "pytorch-caching".into(),
        opening: Totals { reserved_bytes: Some(0), ..Totals::default() },
        has_request_sizes: true,
        capacity_bytes: Some(capacity_bytes),
        ..Pool::default()
    };
    let mut story = Story::new(path, pool);
    story.stream = Some(0);
    story
}

#[test]
fn a_pin_narrower_than_a_pixel_is_marked_and_linked_with_its_row() {
    let scratch = Scratch::default();
    let mut story = gpu_story(&scratch.path().join("pins.pscope"), 1000 * MIB);
    story.declare(
        1,
        &[("app::Cache<std::string, int>::insert(std::string const&)", "/src/cache.cpp", 12)],
    );
    story.stack = Some(1);
    for segment in 1..=3 {
        story.event(Kind::SegmentReserved, Flags::NONE, segment * BASE, (60 + 2 * segment) * MIB);
        story.allocate(segment * BASE + segment * 7 * MIB + 1536, 512);
    }
    story.finish();
    report_and_browse(&scratch, "pins", "pins.pscope");
}

#[test]
fn a_holder_is_searched_and_unfolded_through_all_its_stacks() {
    let scratch = Scratch::default();
    let mut story = story(&scratch.path().join("stacks.pscope"), Process::default());
    let module = "/site-packages/torch/nn/module.py";
    let framework: Vec<_> = (0..35).map(|line| ("call", module, line + 1)).collect();
    let callees =
        [("linear", module, 99), ("_init_group", "/site-packages/torch/optim/adam.py", 7)];
    for (stack, callee) in (1..).zip(callees) {
        let (own, main) = ([("train", "/app/train.py", 20)], [("main", "/app/train.py", 90)]);
        story.declare(stack, &[&[callee][..], &framework, &own, &framework, &main].concat());
    }
    story.declare(3, &[("load", "/app/data.py", 3)]);
    for (stack, mebibytes) in [(1, 30), (2, 10), (3, 60), (3, 1)] {
        story.stack = Some(stack);
        story.allocate(mebibytes * BASE, mebibytes * MIB);
    }
    story.free(BASE);
    story.finish();
    report_and_browse(&scratch, "stacks", "stacks.pscope");
}

#[test]
fn a_zoomed_chart_keeps_its_stretch_and_draws_no_guess() {
    let scratch = Scratch::default();
    let mut story = story(&scratch.path().join("spikes.pscope"), Process::default());
    story.declare(1, &[("keep", "main.py", 1)]);
    story.declare(2, &[("spike", "main.py", 2)]);
    story.stack = Some(1);
    story.allocate(BASE, 100 * MIB);
    story.stack = Some(2);
    for round in 0..10_000 {
        story.allocate(2 * BASE, if round == 4_321 { 90 * MIB } else { 10 * MIB });
        story.free(2 * BASE);
    }
    story.finish();
    report_and_browse(&scratch, "zooming", "spikes.pscope");
}

#[test]
fn the_fix_can_be_copied_by_keyboard_and_read_without_scripts() {
    let scratch = Scratch::default();
    let mut story = gpu_story(&scratch.path().join("oom.pscope"), 1700 * MIB);
    story.event(Kind::SegmentReserved, Flags::NONE, BASE, 1600 * MIB);
    story.allocate(BASE, 1600 * MIB);
    story.free(BASE);
    story.allocate(BASE, 600 * MIB);
    story.allocate(BASE + 600 * MIB, 400 * MIB);
    story.free(BASE);
    story.event(Kind::Failed, Flags::NONE, 0, 1024 * MIB);
    story.finish();
    report_and_browse(&scratch, "fix", "oom.pscope");
}

#[test]
fn every_process_is_followed_to_its_end_and_a_late_one_appears() {
    if !Path::new("/usr/bin/python3").exists() {
        return skipped("no Python");
    }
    let scratch = Scratch::default();
    Job { leak_bytes: MIB, rank: Some(5), ..Job::default() }
        .write(scratch.path().join("late.pscope"));
    browse(&scratch, "following", "", "run");
}

#[test]
fn a_refresh_keeps_every_choice_and_a_stale_page_says_so() {
    if !Path::new("/usr/bin/python3").exists() {
        return skipped("no Python");
    }
    browse(&Scratch::default(), "refreshing", "", "run");
}

#[test]
fn a_long_log_reads_true_values_and_is_followed_as_it_is_written() {
    browse(&Scratch::default(), "log", "", "log.csv");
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
        write!(stream, "{line} HTTP/1.1\r\nHost: {named_host}\r\nConnection: close\r\n\r\n")
            .unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    let status = |line: &str, named_host: &str| send(line, named_host)[9..12].to_owned();
    assert_eq!(status(&format!("GET /?{query}"), host), "200");
    assert_eq!(status(&format!("GET /?{query}"), "elsewhere.invalid"), "403");
    assert_eq!(status("GET /", host), "403");
    assert_eq!(status(&format!("GET /?{query}"), &format!("{host}\r\nHost: {host}")), "400");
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
