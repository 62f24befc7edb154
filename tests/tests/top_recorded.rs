//! `top` on programs that are really recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use poolscope_tests::recording::installed;
use poolscope_tests::viewed::{read, run};
use poolscope_tests::{Outcome, binary, compile, compile_with, poolscope, repository};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

fn record(stacks: &str, command: &[&OsStr]) -> TempDir {
    let directory = tempdir().unwrap();
    let options = ["record", "-o", "run", "--stacks", stacks, "--"].map(OsStr::new);
    poolscope(&directory, options.iter().chain(command)).exits(0);
    directory
}

fn top(directory: &TempDir, at: &str) -> Value {
    poolscope(directory, ["top", "run", "--at", at, "--json"]).exits(0).json()
}

fn own(site: &Value) -> &Value {
    &site["frames"][site["own_frame"].as_u64().unwrap() as usize]
}

fn marked_line(mark: &str) -> usize {
    let source = fs::read_to_string(repository().join("tests/programs/shop.cpp")).unwrap();
    source.lines().position(|line| line.ends_with(&format!("site: {mark}"))).unwrap() + 1
}

#[test]
fn a_cpp_programs_own_lines_come_before_the_standard_library() {
    let program = compile("shop.cpp");
    let exact = record("all", &[program.as_os_str()]);
    let peak = top(&exact, "peak");
    let sites = &peak["sites"].as_array().unwrap()[..3];
    for (site, mark) in sites.iter().zip(["rows", "orders", "names"]) {
        assert_eq!(own(site)["line"], marked_line(mark), "{mark}");
    }
    assert_eq!(own(&sites[0])["function"], "shop::Cache<double>::put(int)");
    assert_eq!(sites[2]["blocks"], 20_000);
    assert_eq!(sites[2]["requested_bytes"], (0..20_000).map(|n| 101 + n % 50).sum::<u64>());

    // Only the cache is never freed.
    let end = top(&exact, "end");
    assert_eq!(end["sites"][0]["bytes"], sites[0]["bytes"]);
    assert!(end["sites"].as_array().unwrap().iter().all(|site| site["name"] != sites[1]["name"]));

    let sampled = top(&record("sampled", &[program.as_os_str()]), "peak");
    assert_eq!(sampled["estimated"], true);
    for site in &sites[..2] {
        let mut estimates = sampled["sites"].as_array().unwrap().iter();
        let estimate = estimates.find(|other| other["name"] == site["name"]).unwrap();
        let figure = |site: &Value, key: &str| site[key].as_u64().unwrap();
        let miss = figure(estimate, "bytes").abs_diff(figure(site, "bytes"));
        assert!(miss < 6 * figure(estimate, "error_bytes"), "{estimate}");
    }
}

#[test]
fn a_c_programs_sites_hold_all_of_its_peak() {
    let program = compile("samples/c/churn.c");
    let peak = top(&record("all", &[program.as_os_str(), "100000".as_ref()]), "peak");
    let sites = peak["sites"].as_array().unwrap();
    let mut names: Vec<_> = sites[..8].iter().map(|s| own(s)["function"].to_string()).collect();
    names.sort();
    assert_eq!(names, (0..8).map(|n| format!("\"site_{n}\"")).collect::<Vec<_>>());
    let total: u64 = sites.iter().map(|site| site["bytes"].as_u64().unwrap()).sum();
    assert_eq!(peak["allocated_bytes"], total);
}

#[test]
fn a_rust_programs_site_is_in_its_own_crate() {
    let program = binary("word-index");
    let peak = top(&record("all", &[program.as_os_str(), "1000".as_ref()]), "peak");
    let leader = &peak["sites"][0];
    assert!(leader["name"].as_str().unwrap().starts_with("word_index::"), "{leader}");
    assert!(!leader["frames"].to_string().contains("poolscope_recorder"), "{leader}");
}

/// The functions that title a list of sites, each with one of its figures.
fn figures(sites: &Value, key: &str) -> Vec<(String, u64)> {
    let function =
        |site: &Value| site["name"].as_str().unwrap().split(' ').next().unwrap().to_owned();
    sites
        .as_array()
        .unwrap()
        .iter()
        .map(|site| (function(site), site[key].as_u64().unwrap()))
        .collect()
}

fn functions(sites: &Value) -> Vec<String> {
    figures(sites, "bytes").into_iter().map(|own| own.0).collect()
}

#[test]
fn a_wrapper_is_known_by_its_callers_and_patterns_move_the_site() {
    let program = compile("wrapped_sites.c");
    let directory = record("all", &[program.as_os_str()]);
    let ask = |line: &str| run(&directory, &format!("{line} --json")).exits(0).json();
    // All callers of `new_node` get the same size, so it is a site and not a wrapper.
    assert_eq!(functions(&ask("top run -n 3")["sites"]), ["add_row", "add_name", "new_node"]);
    assert_eq!(
        functions(&ask("top run -n 4 --skip ^new_")["sites"])[2..],
        ["add_leaf", "add_branch"]
    );
    let focused = ask("top run --focus add_name");
    assert_eq!(functions(&focused["sites"]), ["add_name"]);
    assert!(focused["unfocused_bytes"].as_u64().unwrap() > 5_000_000);
    assert_eq!(functions(&ask("why run --skip add_row")["peak"]["holder_rows"])[0], "main");
    run(&directory, "top run --skip (").exits(2).remarks("regular expression");

    let later = ["record", "-o", "later", "--stacks", "all", "--", program.to_str().unwrap(), "3"];
    poolscope(&directory, later).exits(0);
    assert_eq!(
        figures(&ask("diff run later")["rows"], "after_blocks"),
        [("add_name".into(), 3000)]
    );
}

#[test]
fn calls_and_temporaries_are_counted_as_heaptrack_counts_them() {
    let program = compile("wrapped_sites.c");
    let directory = record("all", &[program.as_os_str()]);
    let temporary = run(&directory, "top run --sort temporary --json").exits(0).json();
    let expected = [("format_line", 5000), ("grow_text", 2000), ("replace_config", 999)];
    assert_eq!(
        figures(&temporary["sites"], "temporary"),
        expected.map(|own| (own.0.into(), own.1))
    );
    let text = run(&directory, "top run --sort allocations").exits(0).stdout;
    assert!(
        text.contains("lifetimes: 100.0% freed at once") && text.contains("100.0% not freed"),
        "{text}"
    );

    let (Some(recorder), Some(printer)) = (installed("heaptrack"), installed("heaptrack_print"))
    else {
        return;
    };
    let succeed = |command: &mut Command| Outcome::of(command.current_dir(&directory)).exits(0);
    succeed(Command::new(recorder).args(["-o", "witness"]).arg(&program));
    let files = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().file_name());
    let witness =
        files.into_iter().find(|name| name.to_string_lossy().starts_with("witness")).unwrap();
    // The counts by the function that `main` called.
    let by_function = |folded: &str| {
        let mut counts = BTreeMap::new();
        for (stack, count) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
            let names = stack.split(';').filter_map(|frame| frame.split(' ').next());
            let called = names.skip_while(|name| *name != "main").nth(1);
            called.into_iter().for_each(|name| {
                *counts.entry(name.to_owned()).or_insert(0) += count.parse::<u64>().unwrap()
            });
        }
        counts.retain(|_, count| *count > 0);
        counts
    };
    for sort in ["allocations", "temporary"] {
        succeed(Command::new(&printer).arg(&witness).args([
            "--flamegraph-cost-type",
            sort,
            "-F",
            sort,
        ]));
        let ours = run(&directory, &format!("export run --format folded --sort {sort} -o -"))
            .exits(0)
            .stdout;
        assert!(by_function(&ours).len() >= 3, "{ours}");
        assert_eq!(by_function(&ours), by_function(&read(&directory, sort)));
    }
}

#[test]
fn a_stripped_program_has_rows_that_differ_and_no_wrapper_among_them() {
    let Some(sqlite) = installed("sqlite3") else { return };
    let script = "create table t(name); with recursive c(x) as (select 1 union all select x + 1 from c where x < 3000) \
                  insert into t select hex(randomblob(200)) from c; create index i on t(name)";
    let directory = record("all", &[sqlite.as_os_str(), ":memory:".as_ref(), script.as_ref()]);
    let peak = top(&directory, "peak");
    let rows = &peak["rows"].as_array().unwrap()[..5];
    let names: BTreeSet<&str> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    let is_wrapper = |name: &&str| name.to_lowercase().contains("alloc");
    assert!(names.len() == 5 && !names.iter().any(is_wrapper), "{names:?}");
    // The shell's own few blocks have no frame in the library, which alone has names.
    let is_named = |row: &Value| row["name"].as_str().unwrap().ends_with("(libsqlite3.so.0)");
    assert!(rows[..3].iter().all(is_named), "{names:?}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn nodes_own_functions_are_named_by_its_perf_map() {
    let Some(node) = installed("node") else { return };
    let directory = tempdir().unwrap();
    let script = "const kept = [];\nfunction loadImages() { kept.push(new ArrayBuffer(1 << 20)); }\n\
                  for (let i = 0; i < 40; i++) loadImages();\nconsole.log(`${process.pid}`);";
    fs::write(directory.path().join("app.js"), script).unwrap();
    let options = ["--perf-basic-prof", "--interpreted-frames-native-stack", "app.js"];
    let record = ["record", "-o", "run", "--", node.to_str().unwrap()];
    let pid = poolscope(&directory, record.iter().chain(&options)).exits(0).stdout;
    let name = format!("perf-{}.map", pid.trim());
    let map = fs::read(format!("/tmp/{name}")).unwrap();
    fs::remove_file(format!("/tmp/{name}")).unwrap();
    run(&directory, "top run").exits(0).remarks("--perf-basic-prof");
    fs::write(directory.path().join("run").join(name), map).unwrap();
    assert_eq!(top(&directory, "peak")["sites"][0]["name"], "loadImages (app.js:2)");
}

/// The loader describes such an executable one segment at a time. Node's own builds are like this.
#[test]
fn an_executable_with_holes_between_its_segments_has_whole_stacks() {
    let flags = ["-no-pie", "-Wl,-z,max-page-size=0x200000,-z,separate-code"];
    let program = compile_with("tests/programs/wrapped_sites.c", "-holes", &flags);
    let peak = top(&record("all", &[program.as_os_str()]), "peak");
    let frames = peak["sites"][0]["frames"].to_string();
    assert!(frames.contains("\"add_row\"") && frames.contains("\"main\""), "{frames}");
}
