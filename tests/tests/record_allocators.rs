//! The functions that other allocators have beside the malloc family.
#![cfg(target_arch = "x86_64")]

use std::path::{Path, PathBuf};
use std::process::Command;

use poolscope_tests::recording::{Scratch, installed, number, pool};
use poolscope_tests::{Outcome, compile, compile_with, skipped};
use serde_json::Value;

/// The path of an allocator's library, if that and a C++ compiler are installed.
fn allocator(file: &str) -> Option<String> {
    let library = format!("/usr/lib/{}-linux-gnu/{file}", std::env::consts::ARCH);
    if !Path::new(&library).exists() {
        skipped(&format!("{file} is not installed"));
        return None;
    }
    installed("c++").map(|_| library)
}

fn plugin() -> PathBuf {
    compile_with("operators.cpp", ".so", &["-DPLUGIN", "-shared", "-fPIC"])
}

/// Records a build of `operators.cpp`, which must print what it prints unrecorded.
fn record_operators(program: &Path, preload: &str, fails: bool) -> Scratch {
    let plugin = plugin();
    let output = |command: &mut Command| {
        command.arg(&plugin).args(fails.then_some("fail")).env("LD_PRELOAD", preload);
        Outcome::of(command).exits(0).stdout
    };
    let scratch = Scratch::default();
    let recorded = output(scratch.recorder("--stacks all").arg(program));
    assert_eq!(recorded, output(&mut Command::new(program)), "{program:?} with {preload}");
    scratch
}

#[test]
fn another_allocators_own_operators_and_functions_are_recorded() {
    for file in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let Some(library) = allocator(file) else { continue };
        let sealed = ["-Wl,--no-as-needed,-z,now,-z,relro", "-fno-plt", &library];
        let plugin = plugin().display().to_string();
        for (program, preload) in [
            (compile_with("operators.cpp", "-copies", &["-DCOPIES", &plugin]), &*library),
            (compile("operators.cpp"), library.as_str()),
            (compile_with("operators.cpp", "-fixed", &["-no-pie", "-Wl,-z,lazy"]), &library),
            (compile_with("operators.cpp", &format!("-{file}"), &sealed), ""),
        ] {
            // Built as C, mimalloc aborts where it should throw.
            let fails = file != "libmimalloc.so.2";
            let scratch = record_operators(&program, preload, fails);
            let mut expected = vec![7020, 7001, 7002, 7003, 7004, 7005, 7006];
            expected.extend([7168; 6].into_iter().chain([7007, 7030]));
            expected.extend((7040..=7043).filter(|_| file == "libjemalloc.so.2").chain([7099]));
            let sizes =
                scratch.rows("run --kind allocate --size 7001..7168 --columns size").concat();
            assert_eq!(sizes, Vec::from_iter(expected.iter().map(u64::to_string)), "{program:?}");

            let top = scratch.poolscope("top run --at end --json").exits(0).json();
            let is_ours = |site: &&Value| (7001..=8192).contains(&number(&site["bytes"]));
            let left: Vec<_> = top["sites"].as_array().unwrap().iter().filter(is_ours).collect();
            assert!(left.len() == 1 && left[0].to_string().contains("\"leak"), "{left:#?}");
            let (trace, is_jemalloc) = (scratch.trace(), file == "libjemalloc.so.2");
            assert_eq!(number(&pool(&trace, "heap")["ooms"]) >= 4, fails);
            assert_eq!(trace["unseen"], serde_json::json!([]));
            if fails {
                let large = "run --size 1G..2G --kind allocate,free --columns kind";
                assert_eq!(scratch.rows(large).concat(), ["Allocate", "Free"]);
            }
            if is_jemalloc {
                assert_eq!(scratch.allocations_of(123_456), 1);
            }
        }
    }
}

#[test]
fn a_program_with_its_own_new_keeps_it() {
    let Some(library) = allocator("libjemalloc.so.2") else { return };
    let program = compile_with("operators.cpp", "-own", &["-DOWN_NEW", "-Wl,--hash-style=sysv"]);
    let scratch = record_operators(&program, &library, true);
    assert_eq!([7001, 7004, 7040].map(|size| scratch.allocations_of(size)), [1, 1, 1]);
}

#[test]
fn an_unknown_allocator_keeps_its_operators_and_the_trace_says_so() {
    let Some(library) = allocator("libjemalloc.so.2") else { return };
    let folder = tempfile::tempdir().unwrap();
    let renamed = folder.path().join("libother.so");
    std::fs::copy(library, &renamed).unwrap();
    let scratch = record_operators(&compile("operators.cpp"), renamed.to_str().unwrap(), true);
    let sizes = scratch.rows("run --kind allocate --size 7001..7099 --columns size").concat();
    assert_eq!(sizes, ["7041"]);
    scratch.poolscope("summary run").remarks("new, delete and other functions are not recorded");
}
