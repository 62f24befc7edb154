//! `why` on pasted text: PyTorch's error, its memory summary, and the kernel's report of a kill.

use poolscope_tests::imported::{MIB, piped, refused};
use serde_json::{Value, json};

const GIB: u64 = 1 << 30;

const ERROR: &str = "Traceback (most recent call last):
  File \"train.py\", line 12, in <module>
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB. GPU 0 has a total capacity of \
24.00 GiB of which 4.50 GiB is free. Including non-PyTorch memory, this process has 19.50 GiB memory in \
use. Of the allocated memory 9.00 GiB is allocated by PyTorch, and 10.00 GiB is reserved by PyTorch but \
unallocated.
";

const SUMMARY: &str = "\
|===========================================================================|
|                  PyTorch CUDA memory summary, device ID 1                 |
|---------------------------------------------------------------------------|
|            CUDA OOMs: 0            |        cudaMalloc retries: 0         |
|===========================================================================|
|        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed  |
|---------------------------------------------------------------------------|
| Allocated memory      |   5090 MiB |   5203 MiB |   5510 MiB | 430080 KiB |
|       from large pool |   5000 MiB |   5203 MiB |   5510 MiB | 430080 KiB |
| Active memory         |   5090 MiB |   5203 MiB |   5510 MiB | 430080 KiB |
| GPU reserved memory   |   5220 MiB |   5220 MiB |   5220 MiB |      0 B   |
| Non-releasable memory |  10240 KiB | 921600 KiB |   1710 MiB |   1700 MiB |
| Allocations           |       4    |       7    |     107    |     103    |
|===========================================================================|
";

const CGROUP_KILL: &str = "\
[  891.1] python3 invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0
[  891.2] memory: usage 524288kB, limit 524288kB, failcnt 93
[  891.2] swap: usage 0kB, limit 0kB, failcnt 0
[  891.2] Memory cgroup stats for /system.slice/api.service:
[  891.2] anon 530579456
[  891.2] kernel 2097152
[  891.2] shmem 0
[  891.3] Tasks state (memory values in pages):
[  891.3] [  pid  ]   uid  tgid total_vm      rss pgtables_bytes swapents oom_score_adj name
[  891.3] [   4241]  1000  4241     2000     1536    53248        0             0 start up.sh
[  891.3] [   4242]  1000  4242   225000   130560  1114112        0             0 python3
[  891.4] oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),oom_memcg=/system.slice/api.service,task=python3,pid=4242,uid=1000
[  891.4] Memory cgroup out of memory: Killed process 4242 (python3) total-vm:900000kB, anon-rss:512000kB, file-rss:10240kB, shmem-rss:0kB, UID:1000 pgtables:1088kB oom_score_adj:0
[  891.5] oom_reaper: reaped process 4242 (python3), now anon-rss:0kB, file-rss:0kB, shmem-rss:0kB
";

fn why(text: impl AsRef<[u8]>, args: &[&str]) -> String {
    let output = piped(text.as_ref(), &[&["why", "-"], args].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The words that `why` prints, without its line breaks.
fn words(text: &str) -> String {
    why(text, &[]).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// These values of the last item of the list `list`.
fn values(text: impl AsRef<[u8]>, list: &str, keys: &[&str]) -> Value {
    let answer: Value = serde_json::from_str(&why(text, &["--json"])).unwrap();
    keys.iter().map(|&key| answer[list].as_array().unwrap().last().unwrap()[key].clone()).collect()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    let said = words(text);
    parts.iter().for_each(|part| assert!(said.contains(part), "no {part:?} in: {said}"));
}

fn savings(text: &str) -> [Vec<u8>; 5] {
    let utf16 = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.to_uppercase().into(),
        format!("From the night run\n```\n{}```", text.replace('\n', "\n\n")).into(),
        format!("{}\n", json!({ "log": text })).into(),
    ]
}

#[test]
fn pytorchs_error_gives_its_cause_however_it_was_pasted() {
    let keys = [
        "pool",
        "cause",
        "request_bytes",
        "allocated_bytes",
        "reserved_bytes",
        "largest_free_bytes",
        "fixes",
    ];
    let expected = json!(["gpu:0", "fragmented", 6 * GIB, 9 * GIB, 19 * GIB, null, []]);
    let wrapped = |width| ERROR.as_bytes().chunks(width).collect::<Vec<_>>().join(&b"\n> "[..]);
    for saved in savings(ERROR).into_iter().chain([7, 61, 80].map(wrapped)) {
        assert_eq!(values(&saved, "ooms", &keys), expected, "{}", String::from_utf8_lossy(&saved));
    }
    assert_says(
        ERROR,
        &[
            "10.0 GiB lay idle",
            "could not be tested",
            "=expandable_segments:True",
            "poolscope record",
        ],
    );
    refused(ERROR, &[], "`poolscope why` explains it");
}

#[test]
fn each_wording_and_each_cause_is_told() {
    let lead = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB";
    for (rest, cause, allocated_mib, said) in [
        (
            " (GPU 0; 16.00 GiB total capacity; 14.50 GiB already allocated; 512.00 MiB free; 14.75 GiB reserved in total by PyTorch)",
            "exhausted",
            Some(14_848),
            "at least 1.25 GiB less",
        ),
        (
            " (GPU 0; 16.00 GiB total capacity; 11.00 GiB already allocated; 0 bytes free; 4.00 GiB cached)",
            "fragmented",
            Some(11_264),
            "4.00 GiB lay idle",
        ),
        (
            " (GPU 0; 16.00 GiB total capacity; 7.00 GiB already allocated; 8.00 GiB free; 8.00 GiB allowed; 7.00 GiB reserved in total by PyTorch)",
            "exhausted",
            Some(7168),
            "memory fraction",
        ),
        (
            ". GPU 0 has a total capacty of 16.00 GiB of which 1.00 GiB is free. Process 77 has 11.00 GiB memory in use. Including non-PyTorch memory, this process has 4.00 GiB memory in use. Of the allocated memory 3.50 GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated.",
            "outside_pool",
            Some(3584),
            "Stop the other processes",
        ),
        (
            ". GPU 0 has a total capacity of 16.00 GiB of which 9.00 GiB is free. Of the allocated memory 3.50 GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated.",
            "unknown",
            Some(3584),
            "shows room for it",
        ),
        (". GPU ", "unknown", None, "lacks the figures"),
    ] {
        let text = format!("{lead}{rest}\n");
        let expected = json!([cause, 2 * GIB, allocated_mib.map(|mib: u64| mib * MIB)]);
        assert_eq!(
            values(&text, "ooms", &["cause", "request_bytes", "allocated_bytes"]),
            expected,
            "{rest}"
        );
        assert_says(&text, &[said]);
        assert_eq!(words(&text).contains("expandable"), cause == "fragmented");
    }
    let host = "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.";
    assert_eq!(values(host, "ooms", &["pool", "request_bytes"]), json!(["cpu", 4096]));
}

#[test]
fn a_log_gives_its_series_to_trend_and_its_errors_to_why() {
    let steps: String =
        (0..3000).map(|n| format!("step {n}: memory allocated {n} MiB\n")).collect();
    let other = ERROR.replace("torch.Out", "[rank3]: torch.Out").replace("GPU 0", "GPU 3");
    let log = format!("{steps}{ERROR}{other}");
    assert_eq!(values(&log, "ooms", &["pool", "rank", "line"]), json!(["gpu:3", 3, 3006]));
    assert!(why(&log, &["--failure", "1"]).starts_with("A request for 6.00 GiB failed on gpu:0,"));
    let output = piped(log.as_bytes(), &["summary", "-", "--json"]);
    let trace = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["traces"][0];
    assert_eq!(
        (trace["series"].as_array().unwrap().len(), &trace["series"][0]["points"]),
        (1, &json!(3000))
    );
    assert!(trace["remarks"].to_string().contains("line 3006 has PyTorch's out-of-memory error"));
}

#[test]
fn a_memory_summary_is_one_moment() {
    let keys = [
        "pool",
        "allocated_bytes",
        "peak_allocated_bytes",
        "reserved_bytes",
        "pinned_bytes",
        "ooms",
    ];
    for saved in savings(SUMMARY) {
        let expected = json!(["gpu:1", 5090 * MIB, 5203 * MIB, 5220 * MIB, 10 * MIB, 0]);
        assert_eq!(values(saved, "summaries", &keys), expected);
    }
    assert_says(
        SUMMARY,
        &["4.97 GiB allocated and 5.10 GiB reserved", "5.08 GiB", "No allocation had failed"],
    );
    assert!(!words(SUMMARY).contains("expandable"));
    assert_says(
        &SUMMARY.replace("OOMs: 0", "OOMs: 2"),
        &["2 allocations had failed", "expandable"],
    );

    let series = |text: &str| {
        let output = piped(text.as_bytes(), &["summary", "-", "--json"]).stdout;
        let all = serde_json::from_slice::<Value>(&output).unwrap()["traces"][0]["series"].take();
        let figures = |own: &Value| json!([own["name"], own["points"], own["last_bytes"]]);
        all.as_array().unwrap().iter().map(figures).collect::<Value>()
    };
    assert_eq!(
        series(SUMMARY),
        json!([["GPU 1 reserved", 1, 5220 * MIB], ["GPU 1 allocated", 1, 5090 * MIB]])
    );
    assert_eq!(series(&SUMMARY.repeat(3))[1], json!(["GPU 1 allocated", 3, 5090 * MIB]));
}

#[test]
fn the_kernels_report_gives_the_victim_the_limit_and_the_others() {
    let keys = ["pid", "culprit", "rss_bytes", "limit_bytes", "limit_is_cgroup", "other_bytes"];
    let expected = json!([4242, "victim", 510 * MIB, 512 * MIB, true, 6 * MIB]);
    let from_syslog = CGROUP_KILL.replace("[  891.", "Mar  2 10:00:00 web kernel: [  891.");
    for saved in savings(CGROUP_KILL).into_iter().chain([from_syslog.into()]) {
        assert_eq!(values(saved, "kills", &keys), expected);
    }
    assert_says(
        CGROUP_KILL,
        &[
            "killed python3 (pid 4242)",
            "limit of 512 MiB",
            "start up.sh",
            "/system.slice/api.service",
            "poolscope record",
        ],
    );
    refused(CGROUP_KILL, &[], "the kernel's report of an OOM kill");

    let small = CGROUP_KILL.replace("anon-rss:512000kB", "anon-rss:51200kB");
    assert_says(
        &small.replace("shmem 0", "shmem 471859200"),
        &["450 MiB, was shared memory", "/dev/shm"],
    );
    assert_says(
        &small.replace("     1536 ", "   115200 "),
        &["other processes held more: 450 MiB"],
    );
    let last = CGROUP_KILL.lines().nth(12).unwrap();
    assert_eq!(values(last, "kills", &keys), json!([4242, "unknown", 510 * MIB, null, true, 0]));
    assert_says(&CGROUP_KILL.repeat(2), &["All 2 kills"]);
}

#[test]
fn a_machines_report_counts_in_its_own_pages() {
    let report = "java invoked oom-killer: gfp_mask=0x201da, order=0, oom_score_adj=0
 mapped:30 shmem:16 pagetables:90 bounce:0
Node 0 active_anon:64kB shmem:999999kB
66536 pages RAM
1000 pages reserved
[ pid ]   uid  tgid total_vm      rss nr_ptes swapents oom_score_adj name
[  700]     0   700      400      160      12        0         -1000 sshd
[  900]     0   900   100000    60000     200        0             0 java
Out of memory: Kill process 900 (java) score 950 or sacrifice child
Killed process 900 (java) total-vm:6400000kB, anon-rss:3840000kB, file-rss:0kB
";
    let keys = ["culprit", "limit_bytes", "limit_is_cgroup", "all_shared_bytes", "other_bytes"];
    assert_eq!(values(report, "kills", &keys), json!(["victim", 4 * GIB, false, MIB, 10 * MIB]));
}

#[test]
fn a_report_is_read_through_the_escapes_of_a_logger_and_the_marks_of_a_comment() {
    let keys = ["pid", "cause", "limit_bytes"];
    let clean = values(CGROUP_KILL, "kills", &keys);
    assert_eq!(clean[2], 512 * MIB);
    let objects =
        CGROUP_KILL.lines().map(|line| format!("{}\n", json!({ "MESSAGE": &line[10..] })));
    for saved in [CGROUP_KILL.replace("\n[  891.2] ", "#012"), objects.collect()] {
        assert_eq!(values(&saved, "kills", &keys), clean, "{saved}");
    }
    let comment = ERROR.as_bytes().chunks(70).collect::<Vec<_>>().join(&b"\n# "[..]);
    assert_eq!(values(comment, "ooms", &["reserved_bytes"]), json!([19 * GIB]));
    refused("RuntimeError: CUDA error: out of memory\n", &[], "this error gives no figures");
}

#[test]
fn other_processes_that_hold_more_than_lies_idle_come_first() {
    let shared = ERROR.replace("24.00 GiB", "80.00 GiB");
    assert_says(&shared, &["Other processes held 56.0 GiB", "Stop the other processes"]);
    assert!(!words(ERROR).contains("ther processes held"));
}
