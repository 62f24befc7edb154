//! `poolscope why` on real programs.

#![cfg(target_os = "linux")]

use poolscope_tests::compile;
use poolscope_tests::recording::{Scratch, number};

#[test]
fn a_ulimit_is_named_with_what_took_most_of_it() {
    let program = compile("limited.c");
    for limit in ["v", "d"] {
        for (taker, cause) in
            [("live", "exhausted"), ("idle", "fragmented"), ("mapping", "outside_pool")]
        {
            let scratch = Scratch::default();
            scratch.record("", &program, &[limit, taker]).exits(1);
            let oom = &scratch.poolscope("why run --json").exits(0).json()["ooms"][0];
            assert_eq!([&oom["cause"], &oom["limit"]], [cause, &format!("ulimit -{limit}")]);
            assert_eq!([&oom["device_bytes"], &oom["parts"]["total_bytes"]], [256 << 20; 2]);
            assert!(number(&oom["parts"]["free_bytes"]) < 2 << 20, "{oom}");
            let text = scratch.poolscope("why run").exits(0).stdout;
            assert!(
                text.contains(&format!("`ulimit -{limit}` allows the process 256 MiB")),
                "{text}"
            );
        }
    }
}

#[test]
fn each_failure_is_judged_by_the_limit_that_refused_it() {
    let scratch = Scratch::default();
    scratch.record("", compile("changing_limit.c"), &[]).exits(1);
    scratch.poolscope("convert run -o copy.pscope").exits(0);
    for input in ["run", "copy.pscope"] {
        let ooms = &scratch.poolscope(&format!("why {input} --json")).exits(0).json()["ooms"];
        for (oom, limit_bytes) in [(&ooms[0], 128 << 20), (&ooms[1], 1 << 30)] {
            assert_eq!([&oom["cause"], &oom["limit"]], ["exhausted", "ulimit -v"], "{input}");
            assert_eq!([&oom["device_bytes"], &oom["parts"]["total_bytes"]], [limit_bytes; 2]);
        }
        assert!(ooms[2]["request_bytes"] == 1u64 << 61 && ooms[2]["limit"].is_null(), "{ooms}");
    }
}
