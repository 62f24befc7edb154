//! Native frames get their names from real binaries, and only from the build that was recorded.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use poolscope_schema::note::{FrameRef, Module, Pool, Stack, StackMode};
use poolscope_schema::{Body, StackId};
use poolscope_tests::recording::installed;
use poolscope_tests::story::Story;
use poolscope_tests::{Outcome, binary, poolscope};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// Prints an address inside its own call of `here`, which is inlined into `shop::fill`.
const PROGRAM: &str = r#"#include <cstdio>
__attribute__((noipa)) void here() { std::printf("%lu", (unsigned long)__builtin_return_address(0) - 1); }
namespace shop {
__attribute__((always_inline)) inline void grab() { here(); }
__attribute__((noipa)) int fill(int n) { grab(); return n - 1; }
}
int main(int count, char **) { return shop::fill(count); }
"#;
const BUILD_ID: [u8; 4] = [0xab, 0xcd, 0xef, 0x01];

struct Recorded(TempDir);

impl Recorded {
    /// Builds the program as `bin/app`, and writes a trace with one block from that call.
    fn new() -> Recorded {
        let recorded = Recorded(tempdir().unwrap());
        let path = |name| recorded.0.path().join(name);
        fs::write(path("app.cc"), PROGRAM).unwrap();
        recorded.shell("mkdir bin debug");
        recorded.build("abcdef01");
        let offset = recorded.shell("bin/app").parse().unwrap();

        let pool = Pool { name: "heap".into(), stacks: StackMode::All, ..Default::default() };
        let mut story = Story::new(&path("t.pscope"), pool);
        let app = path("bin/app").to_str().unwrap().to_owned();
        story.note(Body::Module(Module { id: 0, path: app, build_id: BUILD_ID.into() }));
        let frames = vec![FrameRef::Code { module: 0, offset }];
        story.note(Body::Stack(Stack { id: StackId(0), frames, truncated: false }));
        story.stack = Some(0);
        story.allocate(4096, 10);
        story.finish();
        recorded
    }

    fn build(&self, build_id: &str) {
        self.shell(&format!("g++ -O2 -g -no-pie -Wl,--build-id=0x{build_id} app.cc -o bin/app"));
    }

    fn shell(&self, script: &str) -> String {
        Outcome::of(Command::new("sh").args(["-ec", script]).current_dir(&self.0)).exits(0).stdout
    }

    fn top(&self, trace: &str) -> Outcome {
        let mut command = Command::new(binary("poolscope"));
        command.args(["top", trace, "--json"]).current_dir(&self.0);
        Outcome::of(command.env("POOLSCOPE_DEBUG_PATH", "debug").env_remove("DEBUGINFOD_URLS"))
            .exits(0)
    }
}

fn frames(outcome: &Outcome) -> Value {
    let report = outcome.json();
    let frames = report["sites"][0]["frames"].as_array().unwrap().iter();
    frames.map(|frame| json!([frame["function"], frame["line"]])).collect()
}

fn with_lines() -> Value {
    json!([["shop::grab()", 4], ["shop::fill(int)", 5]])
}

#[test]
fn debug_information_is_found_inside_beside_and_by_build_id() {
    let recorded = Recorded::new();
    let outcome = recorded.top("t.pscope");
    assert_eq!(frames(&outcome), with_lines());
    assert_eq!(outcome.json()["sites"][0]["name"], "shop::grab (app.cc:4)");

    recorded.shell(
        "objcopy --only-keep-debug --compress-debug-sections bin/app bin/lines
         objcopy --strip-debug --add-gnu-debuglink=bin/lines bin/app",
    );
    assert_eq!(frames(&recorded.top("t.pscope")), with_lines());

    recorded.shell("mv bin/lines aside");
    assert_eq!(frames(&recorded.top("t.pscope")), json!([["shop::fill(int)", null]]));

    recorded.shell("strip bin/app");
    let outcome = recorded.top("t.pscope");
    assert_eq!(frames(&outcome), json!([[null, null]]));
    assert!(outcome.json()["sites"][0]["name"].as_str().unwrap().starts_with("app+0x"));

    recorded
        .shell("mkdir -p debug/.build-id/ab; mv aside debug/.build-id/ab/cdef01.debug; rm bin/*");
    assert_eq!(frames(&recorded.top("t.pscope")), with_lines());
}

#[test]
fn another_build_lends_no_names_and_a_converted_trace_needs_none() {
    let recorded = Recorded::new();
    poolscope(&recorded.0, ["convert", "t.pscope", "-o", "named.pscope"]).exits(0);
    recorded.build("12345678");
    let outcome = recorded.top("t.pscope").remarks("is not the build that was recorded");
    assert_eq!(frames(&outcome), json!([[null, null]]));

    recorded.shell("rm bin/app; mkfifo bin/app");
    recorded.top("t.pscope").remarks("cannot be read here");
    let outcome = recorded.top("named.pscope");
    assert_eq!((frames(&outcome), outcome.stderr.as_str()), (with_lines(), ""));
}

/// A server on the loopback address that gives every request this answer. Returns its URL, and the
/// first lines of the requests.
fn server(status: &'static str, body: Vec<u8>) -> (String, Receiver<String>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head[0].clone()).unwrap();
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
        }
    });
    (url, requests)
}

#[test]
fn a_debug_file_is_fetched_once_and_only_from_the_servers_that_are_named() {
    if installed("curl").is_none() {
        return;
    }
    let recorded = Recorded::new();
    recorded.shell("objcopy --only-keep-debug bin/app aside; strip bin/app");
    let top = |urls: &str| {
        let mut command = Command::new(binary("poolscope"));
        command.args(["top", "t.pscope", "--json"]).current_dir(&recorded.0);
        let variables =
            [("DEBUGINFOD_URLS", urls), ("DEBUGINFOD_CACHE_PATH", "cache"), ("no_proxy", "*")];
        Outcome::of(command.envs(variables)).exits(0)
    };
    let unnamed = top("").remarks("(build id abcdef01) lacks the names").remarks("DEBUGINFOD_URLS");
    assert_eq!(unnamed.stderr.matches("abcdef01").count(), 1);

    let (empty, _kept) = server("404 Not Found", Vec::new());
    top(&empty).remarks("the server does not have it");
    let (wrong, _kept) = server("200 OK", b"<html>Please sign in</html>".to_vec());
    top(&wrong).remarks("the server sent another file");

    let (right, requests) = server("200 OK", fs::read(recorded.0.path().join("aside")).unwrap());
    for _ in 0..2 {
        assert_eq!(frames(&top(&format!("{empty} {right}/"))), with_lines());
    }
    assert_eq!(Vec::from_iter(requests.try_iter()), ["GET /buildid/abcdef01/debuginfo HTTP/1.1"]);
}
