//! The logs that monitors and programs write. Each is made here from known figures.

use poolscope_tests::imported::{MIB, piped, refused};
use poolscope_tests::logged::*;
use poolscope_tests::viewed::run;
use serde_json::{Value, json};

fn four_gpus() -> String {
    log(
        "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB]\n",
        |n| {
            let row = |gpu: u64| {
                let used = if gpu == 2 { 1000 + 100 * n } else { 20_000 + gpu };
                format!(
                    "2026/03/02 {}.00{gpu}, {gpu}, Example GPU, 90 %, {used} MiB, 24000 MiB",
                    clock(n)
                )
            };
            (0..4).map(row).collect::<Vec<_>>().join("\n")
        },
    )
}

#[test]
fn each_gpu_is_a_series_and_the_one_that_leaks_leads() {
    let steady = |gpu: u64| json!([format!("GPU {gpu}"), 40, 20_000 + gpu, 20_000 + gpu, 24_000]);
    let leaking = json!(["GPU 2", 40, 1000, 4900, 24_000]);
    reads(&four_gpus(), json!([2340, [leaking, steady(3), steady(1), steady(0)]]));
    assert_eq!(figures(four_gpus(), &["--series", "2"])[1], json!([leaking]));
    assert_eq!(
        verdict(&four_gpus(), &[]),
        "MONOTONIC_GROWTH GPU 2 is still growing, by 100 MiB a minute."
    );
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("gpus.csv"), four_gpus()).unwrap();
    run(&directory, "check gpus.csv --max-growth 0").exits(1);
    run(&directory, "check gpus.csv --max-growth 0 --series 1").exits(0);
    let lost = four_gpus().replacen("1500 MiB", "[Unknown Error]", 1);
    assert_eq!(figures(lost, &[])[1][0], json!(["GPU 2", 39, 1000, 4900, 24_000]));
    refused(four_gpus(), &["--series", "7"], "it has no series `7`");

    let text =
        |args: &[&str]| String::from_utf8(piped(four_gpus().as_bytes(), args).stdout).unwrap();
    let table = text(&["summary", "-"]);
    let first = table.lines().skip_while(|line| !line.starts_with("Series")).nth(1).unwrap();
    assert!(first.starts_with("GPU 2") && first.contains("+3.81 GiB"), "{table}");
    let picture = directory.path().join("gpus.svg");
    text(&["plot", "-", "-o", picture.to_str().unwrap()]);
    let picture = std::fs::read_to_string(picture).unwrap();
    for part in ["Peak of GPU 2: 4.79 GiB", "GPU 0", "limit"] {
        assert!(picture.contains(part), "{part}");
    }
}

#[test]
fn rows_that_take_turns_without_a_name_are_told_apart() {
    let text = log("timestamp, memory.used [MiB]\n", |n| {
        format!("2026/03/02 {0}.001, 9000 MiB\n2026/03/02 {0}.002, {1} MiB", clock(n), 100 + n)
    });
    let series = json!([["GPU 1", 40, 100, 139, null], ["GPU 0", 40, 9000, 9000, null]]);
    assert_eq!(figures(&text, &[])[1], series);
    assert!(remarks(&text, &[]).contains("rounds of 2"));
    assert_eq!(figures(&text, &["--series-by", "none"])[1][0][1], 80);

    let by_step = log("step,used_mib\n", |n| format!("{n},9000\n{n},{}", 100 + n));
    let gpus = |n: u64| format!("[0] T4 | 9000 / 15360 MB\n[1] T4 | {} / 15360 MB", 100 + n);
    let lines = log("", gpus);
    let dated = log("", |n| format!("node7  Mon Mar  2 {} 2026  535.1\n{}", clock(n), gpus(n)));
    for text in [&by_step, &lines, &dated] {
        let first = figures(text, &[])[1][0].take();
        assert_eq!(first.as_array().unwrap()[1..4], [40, 100, 139], "{text}");
    }
    assert_eq!(figures(dated, &[])[0], 2340);
}

/// A table of one series that rises by 2 MiB a minute, whose times `time` spells.
fn timed(name: &str, time: impl Fn(u64) -> String) -> String {
    log(&format!("{name},rss_mib\n"), |n| format!("{},{}", time(n), 500 + 2 * n))
}

fn rising() -> Value {
    json!([2340, [["rss_mib", 40, 500, 578, null]]])
}

#[test]
fn a_log_saved_newest_first_is_turned_round() {
    let epoch = timed("timestamp", |n| (1_711_843_200 + 60 * n).to_string());
    for text in [timed("timestamp", |n| format!("2024-03-31 {}", clock(n))), epoch] {
        let (header, rows) = text.split_once('\n').unwrap();
        let reversed = format!("{header}\n{}\n", rows.lines().rev().collect::<Vec<_>>().join("\n"));
        assert_eq!(figures(&reversed, &[]), rising());
        assert!(remarks(&reversed, &[]).contains("the newest row comes first"));
        assert!(verdict(&reversed, &[]).ends_with("still growing, by 2.00 MiB a minute."));
    }
}

#[test]
fn every_spelling_of_the_times_gives_one_duration() {
    let zoned = |n: u64, hours: [u64; 2]| {
        let hour = hours[usize::from(n >= 20)];
        format!("2024-03-31T{hour:02}:{n:02}:00+{hour:02}:00")
    };
    for text in [
        timed("timestamp", |n| zoned(n, [1, 2])),
        timed("timestamp", |n| zoned(n, [2, 1])),
        timed("timestamp", |n| format!("2024033110{n:02}00")),
        timed("timestamp", |n| format!("{:.8}", 45_382.0 + n as f64 / 1440.0)),
        timed("Time (min)", |n| n.to_string()),
        timed("Relative Time (Process)", |n| (60 * n).to_string()),
        timed("elapsed_ms", |n| (60_000 * n).to_string()),
        timed("time", |n| format!("27.10.2024 {}", clock(n))),
        timed("time", |n| format!("10/27/2024 {} AM", clock(n))),
        timed("time", |n| format!("{}:{:02}:00", if n < 20 { 23 } else { 0 }, (n + 40) % 60)),
    ] {
        assert_eq!(figures(&text, &[]), rising(), "{}", text.lines().nth(2).unwrap());
    }
}

#[test]
fn a_date_that_could_be_two_names_the_option_that_settles_it() {
    let text = "date,rss_mib\n01/02/2026,5\n01/03/2026,6\n01/04/2026,7\n";
    refused(text, &[], "--dates day-first");
    let days = |order| figures(text, &["--dates", order])[0].as_u64().unwrap() / 86_400;
    assert_eq!((days("month-first"), days("day-first")), (2, 59));
}

#[test]
fn rows_of_totals_are_left_out_with_a_remark() {
    let rows = log("shard,rss_mib\n", |n| format!("{n},{}", 500 + 2 * n));
    for totals in [",21560", "Summe,21560", "Max,578\nMin,500", "Mittelwert,539"] {
        let text = format!("{rows}{totals}\n");
        assert_eq!(figures(&text, &[])[1], rising()[1], "{totals}");
        assert!(remarks(&text, &[]).contains("of totals"), "{totals}");
    }
    let rounds = log("time,container,mem_mib\n", |n| {
        format!("{0},db,900\n{0},api,{1}\n{0},TOTAL,{2}", clock(n), 100 + n, 1000 + n)
    });
    let last_in_capitals = rounds.replace("api,139", "API,139");
    assert_eq!(figures(last_in_capitals, &[]), figures(&rounds, &[]));
    reads(&rounds, json!([2340, [["api", 40, 100, 139, null], ["db", 40, 900, 900, null]]]));
}

#[test]
fn a_column_of_percentages_is_never_a_size() {
    let text = log("Timestamp,CPU Usage,Memory Usage\n", |n| {
        format!("2026-03-02 {},{}.85%,{}.5", clock(n), n % 7, 80 + n)
    });
    assert_eq!(
        figures(&text, &["--unit", "MiB"]),
        json!([2340, [["memory_usage", 40, 80, 119, null]]])
    );
    refused("time,Memory Usage\n0,5%\n1,6%\n", &[], "holds percentages");
}

fn kib(round: u64) -> u64 {
    (200 + round) * 1024
}

#[test]
fn pidstat_and_ps_write_kib() {
    let heading = "Linux 6.1.0 (host) \t03/02/2026 \t_x86_64_\t(4 CPU)\n\n\
                   09:59:00      UID       PID  minflt/s  majflt/s     VSZ     RSS   %MEM  Command\n";
    let row = |time: &str, pid, kib, name| {
        format!("{time}     1000      {pid}     12.00      0.00  900000  {kib}   1.20  {name}")
    };
    let rows = log(heading, |n| {
        row(&clock(n), 42, kib(n), "server") + "\n" + &row(&clock(n), 43, 512_000, "db")
    });
    let series =
        json!([["server (pid 42)", 40, 200, 239, null], ["db (pid 43)", 40, 500, 500, null]]);
    reads(&(rows + &row("Average:", 42, 225_000, "server")), json!([2340, series]));

    let text = log("", |n| {
        format!(
            "Mon Mar  2 {} UTC 2026\nUSER PID %CPU %MEM VSZ RSS TTY STAT START TIME COMMAND\n\
             app 42 1.0 1.2 900000 {} ? Sl 09:00 0:05 server\napp 43 0.0 3.1 900000 512000 ? S 09:00 0:01 db",
            clock(n),
            kib(n)
        )
    });
    reads(&text, json!([2340, series]));
    let text = log("TIME RSS VSZ\n", |n| format!("{} {} 900000", clock(n), kib(n)));
    assert_eq!(figures(text, &[])[1][0], json!(["rss", 40, 200, 239, null]));

    // Without a date above them, the processes' own `TIME` is no clock.
    let text = log("", |n| format!("app 42 1.0 1.2 900000 {} ? Sl 09:00 0:{n:02} server", kib(n)));
    assert_eq!(figures(&text, &[]), json!([null, [series[0]]]));
    let odd = text.replacen("app 42", "Ann Lee 42", 1);
    assert!(remarks(&odd, &[]).contains("left out 1 row with too few or too many cells"));
    let ended = text + "app 42 1.0 0.0 0 0 ? Z 09:00 0:40 [server] <defunct>\n";
    assert_eq!(figures(ended, &[]), json!([null, [series[0]]]));
}

#[test]
fn top_gives_each_process_and_the_machines_memory() {
    let text = log("", |n| {
        let res = if n < 39 { ((984 + n) * 1024).to_string() } else { "1.0g".to_owned() };
        format!(
            "top - {} up 1 day,  1 user,  load average: 0.10, 0.10, 0.10\n\
             Tasks:   2 total,   0 running,   2 sleeping,   0 stopped,   0 zombie\n\
             MiB Mem :  16000.0 total,   9000.0 free,   3000.0 used,   4000.0 buff/cache\n\
             MiB Swap:      0.0 total,      0.0 free,      0.0 used.  12000.0 avail Mem\n\n    \
             PID USER      PR  NI    VIRT    RES    SHR S  %CPU  %MEM     TIME+ COMMAND\n   \
             43 app       20   0 2900000   2.0g   7168 S  10.0   4.0   6:00.91 db\n   \
             42 app       20   0 2900000 {res}   7168 S  10.0   4.0   6:00.91 server\n",
            clock(n)
        )
    });
    let series = json!([
        ["server (pid 42)", 40, 984, 1024, 16_000],
        ["db (pid 43)", 40, 2048, 2048, 16_000]
    ]);
    reads(&text, json!([2340, series]));
}

#[test]
fn a_leak_is_seen_through_the_rounding_of_top_and_a_level_stays_one() {
    let top = |mib: &dyn Fn(u64) -> u64| -> String {
        let row = |n| match mib(n) {
            small @ ..976 => (small * 1024).to_string(),
            large => format!("{:.1}g", large as f64 / 1024.0),
        };
        (0..60)
            .map(|n| format!("42 app 20 0 2900000 {} 7168 S 1.0 4.0 6:00.91 server\n", row(n)))
            .collect()
    };
    for first in [500, 684, 900, 1100] {
        let found = verdict(&top(&|n| first + 10 * n), &[]);
        assert!(found.starts_with("MONOTONIC_GROWTH"), "from {first} MiB: {found}");
    }
    for last_round in [20, 35] {
        let found = verdict(&top(&|n| 800 + 10 * n.min(last_round)), &[]);
        assert!(!found.starts_with("MONOTONIC_GROWTH") && !found.is_empty(), "{found}");
    }
}

#[test]
fn docker_stats_gives_each_container_and_its_limit() {
    let expected = json!([null, [["api", 40, 100, 139, 512], ["db", 40, 300, 300, 2048]]]);
    let text = log("", |n| {
        format!(
            "\x1b[2J\x1b[HCONTAINER ID   NAME   CPU %   MEM USAGE / LIMIT   MEM %   NET I/O   BLOCK I/O   PIDS\n\
             ba9876543210   db   0.50%   300MiB / 2GiB   14.65%   108kB / 524kB   2.22GB / 216MB   7\n\
             0123456789ab   api   0.50%   {}MiB / 512MiB   19.53%   108kB / 524kB   2.22GB / 216MB   7",
            100 + n
        )
    });
    reads(&text, expected.clone());
    let row = |name, usage: String| json!({"BlockIO": "0B / 0B", "CPUPerc": "0.4%", "Container": format!("0f{name}"), "MemPerc": "9%", "MemUsage": usage, "Name": name});
    let text = log("", |n| {
        format!(
            "{}\n{}",
            row("db", "300MiB / 2GiB".into()),
            row("api", format!("{}MiB / 512MiB", 100 + n))
        )
    });
    reads(&text, expected);
}

#[test]
fn kubectl_top_gives_each_pod() {
    let text = log("", |n| {
        format!(
            "2026-03-02T{}Z\nNAME     CPU(cores)   MEMORY(bytes)\ndb-0     250m         900Mi\napi-7f   3m           {}Mi",
            clock(n),
            100 + n
        )
    });
    reads(&text, json!([2340, [["api-7f", 40, 100, 139, null], ["db-0", 40, 900, 900, null]]]));
}

#[test]
fn the_boxes_of_nvidia_smi_give_each_gpu() {
    let gpu = |index: u64, used: u64| {
        format!(
            "|   {index}  NVIDIA A100-SXM4-40GB   On  | 00000000:0{index}:00.0 Off |                    0 |\n\
             | N/A   31C    P0    52W / 400W |  {used}MiB / 40960MiB |     97%      Default |\n+---+\n"
        )
    };
    let text = log("", |n| {
        format!(
            "Mon Mar  2 {} 2026\n+---+\n{}{}|    0   N/A  N/A     4242      C   python      700MiB |",
            clock(n),
            gpu(0, 9000),
            gpu(1, 100 + n)
        )
    });
    reads(
        &text,
        json!([2340, [["GPU 1", 40, 100, 139, 40_960], ["GPU 0", 40, 9000, 9000, 40_960]]]),
    );
}

#[test]
fn prometheus_and_grafana_give_each_series() {
    let series = |name: &str, pod: &str, mib: &dyn Fn(u64) -> u64| {
        let values =
            (0..ROUNDS).map(|n| json!([1_711_843_200 + 60 * n, (mib(n) * MIB).to_string()]));
        json!({"metric": {"__name__": name, "pod": pod}, "values": values.collect::<Vec<_>>()})
    };
    let result = [
        series("container_memory_working_set_bytes", "db", &|_| 900),
        series("container_memory_working_set_bytes", "api", &|n| 100 + n),
        series("container_spec_memory_limit_bytes", "api", &|_| 512),
    ];
    let answer = json!({"status": "success", "data": {"resultType": "matrix", "result": result}});
    let db = json!(["db", 40, 900, 900, null]);
    reads(
        &serde_json::to_string_pretty(&answer).unwrap(),
        json!([2340, [["api", 40, 100, 139, 512], db]]),
    );
    refused(
        r#"{"status":"error","errorType":"bad_data","error":"parse error"}"#,
        &[],
        "parse error",
    );

    let expected = json!([2340, [["api", 40, 100, 139, null], db]]);
    let head = "sep=,\n\"Time\",\"db\",\"api\"\n";
    reads(
        &log(head, |n| format!("2026-03-02 {},900 MiB,{} MiB", clock(n), 100 + n)),
        expected.clone(),
    );
    let raw = log(head, |n| {
        format!("{},{},{}", 1_711_843_200_000 + 60_000 * n, 900 * MIB, (100 + n) * MIB)
    });
    assert_eq!(figures(raw, &[]), expected);
}

#[test]
fn lines_with_a_size_in_them_are_a_series() {
    let text = log("Downloaded 90 MB\nDownloaded 12 MB\n", |n| {
        format!("epoch {n}: process memory {}.30 MB\nloss 0.{n}, 7B parameters, 3 MB/s", 230 + n)
    });
    reads(&text, json!([null, [["process_memory", 40, 230, 269, null]]]));
    assert!(remarks(&text, &[]).contains("--column takes another: `downloaded`"));
    assert_eq!(figures(&text, &["--column", "downloaded"])[1][0][1], 2);

    let lines: [(&dyn Fn(u64) -> String, Value); 9] = [
        (
            &|n| format!("{{ rss: {}, heapTotal: 90000000 }}", (230 + n) * MIB),
            json!([null, [["rss", 40, 230, 269, null]]]),
        ),
        (
            &|n| format!("{{'loss': 0.5, 'step': {n}, 'rss_mb': {}}}", 230 + n),
            json!([null, [["rss", 40, 230, 269, null]]]),
        ),
        (
            &|n| {
                format!(
                    "2026-03-02 {},123 INFO job {n:x}f is using {}MiB of 512MiB",
                    clock(n),
                    230 + n
                )
            },
            json!([2340, [["using", 40, 230, 269, 512]]]),
        ),
        (
            &|n| format!("elapsed={}s step={n} rss_mb={} lr=1e-4", 60 * n, 230 + n),
            json!([2340, [["rss", 40, 230, 269, null]]]),
        ),
        (
            &|n| format!("Mon Mar  2 {} UTC 2026\nVmRSS:\t  {} kB", clock(n), (230 + n) * 1024),
            json!([2340, [["vm_rss", 40, 230, 269, null]]]),
        ),
        (
            &|n| format!("iter {n}  time: 0.53  max_mem: {}M", 230 + n),
            json!([null, [["max_mem", 40, 230, 269, null]]]),
        ),
        (
            &|n| format!("after batch {n}, {} MB used", 230 + n),
            json!([null, [["used", 40, 230, 269, null]]]),
        ),
        (
            &|n| format!("Memory (MB): {}, total: 512 MB, free: {} MB", 230 + n, 282 - n),
            json!([null, [["memory", 40, 230, 269, 512]]]),
        ),
        (&|n| format!("{} MB", 230 + n), json!([null, [["size", 40, 230, 269, null]]])),
    ];
    for (line, expected) in lines {
        assert_eq!(figures(log("", line), &[]), expected, "{}", line(1));
    }
}

#[test]
fn lines_of_several_ranks_or_kinds_are_told_apart() {
    let text = log("", |n| {
        format!("[rank0] step {n} memory: 900 MB\n[rank1] step {n} memory: {} MB", 100 + n)
    });
    assert_eq!(
        figures(text, &[])[1],
        json!([["rank 1", 40, 100, 139, null], ["rank 0", 40, 900, 900, null]])
    );
    let text = log("", |n| format!("step {n} | GPU 0: 900 MB, GPU 1: {} MB", 100 + n));
    assert_eq!(figures(text, &[])[1][0], json!(["GPU 1", 40, 100, 139, null]));
    let text = log("", |n| format!("GPU memory 900 MB\nCPU memory {} MB", 100 + n));
    assert_eq!(figures(text, &[])[1][0], json!(["cpu memory", 40, 100, 139, null]));
    for (line, name) in [
        ("service api uses # MB\nservice db uses 900 MB", "api"),
        ("api: #MiB / 512MiB\ndb: 900MiB / 2GiB", "api"),
        ("api-7f   3m   #Mi\ndb-0   250m   900Mi", "api-7f"),
    ] {
        let text = log("", |n| line.replace('#', &(100 + n).to_string()));
        let series = figures(text, &[])[1].take();
        assert_eq!(
            (&series[0][0], &series[0][3], &series[1][3]),
            (&json!(name), &json!(139), &json!(900))
        );
    }
}

#[test]
fn sizes_that_are_not_memory_in_use_are_never_judged_as_that() {
    refused(
        log("", |n| format!("wrote {n} MB")),
        &[],
        "no line says that its size is memory in use",
    );
    refused(log("", |n| format!("Mem:  15Gi  {n}Gi  9Gi")), &[], "help: ");
    refused(log("", |n| format!("10:00:{n:02}, 0, {n} MiB, 900 MiB")), &[], "no header");
    let go = log("", |n| format!("Alloc = 100 MiB\tTotalAlloc = {n}00 MiB"));
    assert_eq!(figures(go, &[])[1], json!([["alloc", 40, 100, 100, null]]));
    let bare = log("", |n| format!("iter {n}  memory: {}  loss: 0.3", 900 + n));
    refused(&bare, &[], "too small to be bytes");
    assert_eq!(figures(&bare, &["--unit", "MiB"])[1], json!([["memory", 40, 900, 939, null]]));
    refused("The model takes 230 MB of memory.\n", &[], "not in a format");
}
