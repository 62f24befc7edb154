//! Real programs behave under `record` as they do without it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use poolscope_tests::recording::{Scratch, installed, number, pool, wait_until};
use poolscope_tests::{Outcome, repository};

/// Runs a shell script in two fresh directories, once recorded. Returns the traces' summaries.
fn behaves_alike(program: &Path, script: &str) -> Vec<serde_json::Value> {
    let (plain, recorded) = <(Scratch, Scratch)>::default();
    let run = |command: &mut Command| {
        Outcome::of(
            command
                .args(["-ec", script])
                .arg(program)
                .arg(repository())
                .env_remove("CARGO_TARGET_DIR"),
        )
        .exits(0)
    };
    let expected = run(Command::new("sh").current_dir(plain.path()));
    let found = run(recorded.recorder("").arg("sh"));
    assert!(!expected.stdout.is_empty());
    assert_eq!(found.stdout, expected.stdout);
    // rustc has jemalloc linked in.
    let is_unexpected =
        |line: &str| line.contains("warning") && !line.contains("rustc has its own malloc");
    assert!(!found.stderr.lines().any(is_unexpected), "{}", found.stderr);
    recorded.await_sealer();
    let traces = recorded.traces();
    assert!(traces.iter().all(|trace| trace["lost_events"] == 0));
    traces
}

fn count(traces: &[serde_json::Value], program: &str) -> usize {
    traces
        .iter()
        .filter(|trace| {
            trace["command"][0].as_str().unwrap().contains(program)
                && number(&trace["events"]) > 100
        })
        .count()
}

#[test]
fn a_parallel_make() {
    let Some(make) = installed("make") else { return };
    let script = r#"for n in 1 2 3 4 5 6; do cp "$1/samples/c/churn.c" c$n.c; done
                    "$0" -s -j4 c1.o c2.o c3.o c4.o c5.o c6.o; cksum *.o"#;
    assert_eq!(count(&behaves_alike(&make, script), "cc1"), 6);
}

#[test]
fn cargo_build() {
    let script = r#"mkdir src; printf '[package]\nname = "hi"\nedition = "2021"\n' > Cargo.toml
                    echo 'fn main() { println!("hello"); }' > src/main.rs; "$0" build -q --offline; target/debug/hi"#;
    assert!(count(&behaves_alike(Path::new(env!("CARGO")), script), "cargo") >= 1);
}

#[test]
fn python_multiprocessing() {
    let Some(python) = installed("python3") else { return };
    let script = r#"cat > job.py <<END
import multiprocessing

def work(n):
    return sum(len(bytes(1000 + i)) for i in range(n))

if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with multiprocessing.get_context(method).Pool(2) as workers:
            print(workers.map(work, range(500, 520), 1))
END
"$0" job.py"#;
    assert!(count(&behaves_alike(&python, script), "python") >= 5);
}

#[test]
fn node_with_workers_and_children() {
    let Some(node) = installed("node") else { return };
    let script = r#"cat > job.js <<END
const { Worker, isMainThread, parentPort } = require("worker_threads");
if (isMainThread) {
  console.log(require("child_process").execSync("echo child").toString());
  new Worker(__filename).on("message", console.log);
} else {
  const rows = Array.from({ length: 50000 }, (_, n) => ({ n }));
  parentPort.postMessage(require("zlib").gzipSync(JSON.stringify(rows)).length);
}
END
"$0" job.js"#;
    assert!(count(&behaves_alike(&node, script), "node") >= 1);
}

#[test]
fn redis_under_load() {
    let Some((server, benchmark)) = installed("redis-server").zip(installed("redis-benchmark"))
    else {
        return;
    };
    let scratch = Scratch::default();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let port = address.port().to_string();
    let mut recorder = scratch.recorder("");
    let mut record = recorder
        .arg(server)
        .args(["--bind", "127.0.0.1", "--port", &port])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until(|| TcpStream::connect(address).is_ok());
    let mut connection = BufReader::new(TcpStream::connect(address).unwrap());
    let mut ask = |command: &str| {
        write!(connection.get_mut(), "{command}\r\n").unwrap();
        let mut reply = String::new();
        connection.read_line(&mut reply).unwrap();
        reply.trim().to_owned()
    };

    let load = Outcome::of(Command::new(benchmark).args([
        "-h",
        "127.0.0.1",
        "-p",
        &port,
        "-n",
        "40000",
        "-P",
        "16",
        "-t",
        "set,lpush",
        "-q",
    ]));
    let replies = [ask("LLEN mylist"), ask("BGSAVE")];
    wait_until(|| fs::exists(scratch.path().join("dump.rdb")).unwrap());
    ask("SHUTDOWN NOSAVE");
    assert!(record.wait().unwrap().success());
    assert_eq!(
        (load.code, replies),
        (Some(0), [":40000", "+Background saving started"].map(str::to_owned))
    );
    let traces = scratch.traces();
    assert!(
        traces.len() >= 2
            && traces[0]["lost_events"] == 0
            && number(&pool(&traces[0], "heap")["allocations"]) > 80_000
    );
}
