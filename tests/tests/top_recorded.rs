//! `top` on programs that are really recorded.

use std::ffi::OsStr;
use std::fs;

use poolscope_tests::{binary, compile, poolscope, repository};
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
