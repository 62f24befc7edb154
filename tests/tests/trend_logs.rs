//! `trend` and `check` on logs in which a leak is easy to miss, or to see where there is none.

use poolscope_tests::imported::{MIB, refused};
use poolscope_tests::logged::{ROUNDS, clock, figures, log, verdict};
use poolscope_tests::recording::Scratch;
use serde_json::{Value, json};

/// What `check --max-growth 0` makes of a log.
fn ruling(text: &str) -> String {
    let scratch = Scratch::default();
    std::fs::write(scratch.path().join("memory.log"), text).unwrap();
    scratch.ruling("memory.log --max-growth 0")
}

#[track_caller]
fn assert_grows(text: &str, part: &str) {
    let said = verdict(text, &[]);
    assert!(said.starts_with("MONOTONIC_GROWTH") && said.contains(part), "{said}");
    assert_eq!(ruling(text), "failed");
}

/// `docker stats` in a loop, with a steady `db`, and with `api` wherever `used` gives its MiB.
fn containers(used: impl Fn(u64) -> Option<u64>) -> String {
    log("", |n| {
        let api = used(n).map(|mib| format!("\napi    {mib}MiB / 512MiB")).unwrap_or_default();
        format!(
            "Mon Mar  2 {} UTC 2026\nNAME   MEM USAGE / LIMIT\ndb     900MiB / 8GiB{api}",
            clock(n)
        )
    })
}

#[test]
fn a_member_that_rises_for_a_few_rows_gets_no_all_clear_from_a_steady_one() {
    let text = containers(|n| (n < 5).then_some(100 + 100 * n));
    assert_eq!(
        verdict(&text, &[]),
        "INSUFFICIENT_EVIDENCE api rose by 400 MiB in only 5 rows, and a verdict takes 30."
    );
    assert_eq!(ruling(&text), "unknown");
    assert_eq!(ruling(&containers(|n| (n < 5).then_some(100))), "passed");
}

#[test]
fn a_life_that_ends_at_the_limit_or_for_good_is_growth_and_a_cycle_below_the_limit_is_not() {
    let restarted = containers(|n| Some(100 + n % 12 * 37));
    assert_grows(
        &restarted,
        "api grew by 37.0 MiB a minute. It reached its limit, 512 MiB, 3 times",
    );
    let crashed = containers(|n| Some(if n < 25 { 100 + 10 * n } else { 1 }));
    assert_grows(&crashed, "api grew by 10.0 MiB a minute. It fell to 1.00 MiB");
    assert_eq!(ruling(&containers(|n| Some(100 + n % 10 * 15))), "passed");
}

#[test]
fn every_column_of_memory_in_use_is_judged() {
    let table = |title: &str| {
        let row = |n| format!("2026-03-02 {},900,{}", clock(n), 300 + 2 * n);
        log(&format!("timestamp,rss_mib,{title}\n"), row)
    };
    assert_grows(&table("gpu_mem_mib"), "by 2.00 MiB a minute");
    for title in ["disk_used_mib", "cached_mib"] {
        assert_eq!(ruling(&table(title)), "passed", "{title}");
    }
}

#[test]
fn a_pod_counts_whatever_its_name_and_however_late_it_starts() {
    for name in ["cache", "rate-limit-7d9f", "free-tier-api", "swap-service"] {
        let row = |n| format!("2026-03-02 {},900 MiB,{} MiB", clock(n), 300 + 2 * n);
        assert_grows(&log(&format!("Time,api,{name}\n"), row), &format!("{name} is still growing"));
    }
    let row = |n: u64| {
        let new = if n < 400 { String::new() } else { format!("{n} MiB") };
        format!("2026-03-02 {:02}:{:02}:00,900 MiB,{new}\n", n / 60, n % 60)
    };
    let late = format!("Time,api-old,api-new\n{}", String::from_iter((0..600).map(row)));
    assert_grows(&late, "api-new is still growing, by 1.00 MiB a minute");
}

#[test]
fn free_memory_that_falls_is_growth_and_free_memory_that_rises_is_not() {
    let logs = |free: fn(u64) -> u64| {
        [
            log("timestamp,mem_available_mib\n", |n| {
                format!("2026-03-02 {},{}", clock(n), free(n))
            }),
            log("", |n| format!("2026-03-02 {} RAM: {} MiB available", clock(n), free(n))),
            log("", |n| format!("2026-03-02 {} free memory: {} MiB", clock(n), free(n))),
            log("", |n| {
                let (time, kib) = (clock(n), 1024 * free(n));
                format!("Mon Mar  2 {time} UTC 2026\nMemFree:  5000 kB\nMemAvailable:  {kib} kB")
            }),
        ]
    };
    for text in logs(|n| 900 - 3 * n) {
        assert_grows(&text, "Memory in use is still growing, by 3.00 MiB a minute");
    }
    logs(|n| 900 + 3 * n).iter().for_each(|text| assert_eq!(ruling(text), "passed", "{text}"));
}

#[test]
fn a_time_that_is_still_to_go_is_not_the_clock() {
    let eta = |n| clock(ROUNDS - n);
    for text in [
        log("", |n| format!("step {n} loss 3.2 eta {} mem {} MiB", eta(n), 300 + n)),
        log("step,eta,mem_mib\n", |n| format!("{n},{},{}", eta(n), 300 + n)),
    ] {
        assert_grows(&text, "by 1.00 MiB a row");
    }
}

#[test]
fn tables_and_objects_take_their_times_from_the_dates_between_them() {
    let dated = |rows: fn(u64) -> String| {
        log("", |n| format!("Mon Mar  2 {} UTC 2026\n{}", clock(n), rows(n)))
    };
    let gpus = dated(|n| format!("index, memory.used\n0, 20000\n1, {}", 300 + n));
    let series = json!([["GPU 1", 40, 300, 339, null], ["GPU 0", 40, 20_000, 20_000, null]]);
    assert_eq!(figures(gpus, &[]), json!([2340, series]));
    let objects = dated(|n| format!(r#"{{"Name":"api","MemUsage":"{}MiB / 1GiB"}}"#, 300 + n));
    assert_grows(&objects, "by 1.00 MiB a minute");
}

#[test]
fn a_message_about_memory_counts_for_more_than_a_field_of_bytes() {
    let line =
        |n| json!({ "msg": format!("memory usage {} MiB", 300 + n), "bytes": 512 }).to_string();
    assert_eq!(figures(log("", line), &[])[1], json!([["memory_usage", 40, 300, 339, null]]));
    let ps =
        log("", |n| format!("  PID    RSS    VSZ COMM\n   17 {} 999999 my app", 1024 * (300 + n)));
    assert_grows(&ps, "by 1.00 MiB");
}

type ByRound = fn(u64) -> i64;

fn prometheus(series: &[(Value, ByRound)]) -> String {
    let result = series.iter().map(|(labels, value)| {
        let values = (0..ROUNDS).map(|n| json!([1_772_445_600 + 60 * n, value(n).to_string()]));
        json!({ "metric": labels, "values": Vec::from_iter(values) })
    });
    let data = json!({ "resultType": "matrix", "result": Vec::from_iter(result) });
    json!({ "status": "success", "data": data }).to_string()
}

#[test]
fn prometheus_counters_are_no_memory_and_each_cgroup_has_its_own_limit() {
    const M: i64 = MIB as i64;
    for name in ["go_memstats_alloc_bytes_total", "node_network_receive_bytes"] {
        let counter = prometheus(&[(json!({ "__name__": name }), |n| n as i64 * M)]);
        refused(counter, &[], "is not a size of memory");
    }
    let labels =
        |name: &str, id: &str| json!({ "__name__": format!("container_{name}_bytes"), "id": id });
    let answer = prometheus(&[
        (labels("memory_working_set", "/a"), |_| 900 * M),
        (labels("memory_working_set", "/b"), |n| (300 + n as i64) * M),
        (labels("memory_working_set", "/c"), |_| 5 * M),
        (labels("spec_memory_limit", "/a"), |_| 2000 * M),
        (labels("spec_memory_limit", "/b"), |_| 400 * M),
        (labels("spec_memory_limit", "/c"), |_| -1),
    ]);
    let series = figures(answer, &[])[1].take();
    let limits = Vec::from_iter(series.as_array().unwrap().iter().map(|own| own[4].as_u64()));
    assert_eq!(limits, [Some(400), Some(2000), None]);
}
