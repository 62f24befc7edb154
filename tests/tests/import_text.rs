//! Event tables and series of sizes, as people really save them.

use poolscope_schema::Body;
use poolscope_schema::note::Basis;
use poolscope_tests::imported::{MIB, import, piped, refused};

const PADDLE: &str = "Allocator_Instance\tIs_Allocate\tSeq_ID\tReq_Size\tCur_Alloc\tCur_Rsrv
94247477149696\tFree\t0\t512\t1024\t2097152
94247477149696\tAllocate\t0\t1000\t1024\t2097152
94247477149696\tAllocate\t5\t3000000\t2048\t6291456
94247477149696\tFree\t0\t1024\t3000064\t6291456";

const OURS: &str = "Allocator_Instance\tIs_Allocate\tSeq_ID\tReq_Size\tCur_Alloc\tCur_Rsrv
gpu:0\tAllocate\t1\t1000\t1024\t2097152
'=heap\tAllocate\t2\t24\t24\t
gpu:0\tAllocate\t4\t10\t1536\t2097152
gpu:0\tFree\t5\t1024\t512\t2097152
";

const SAMPLES: &str = "time_s,used_gb,available_gb,percent,marker
0.00,10.125,48.000,25.0,
0.50,11.500,32.000,50.0,\"load, decode;start\"
1.00,12.750,16.000,75.0,
";

const SHARDS: &str = "shard_id,split,shard_index,peak_rss_mb,peak_rss_bytes
eval-00000-of-00001,eval,0,1.5,1572864
train-00000-of-00002,train,0,2.25,2359296
train-00001-of-00002,train,1,1024.5,1074266112
";

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

/// A table whose cells hold no separator, saved in many ways.
fn savings(clean: &str, separator: char) -> Vec<(&'static str, Vec<u8>)> {
    let (header, rows) = clean.split_once('\n').unwrap();
    let cells = |change: &dyn Fn(Vec<&str>) -> String| {
        each_line(clean, |line| change(line.split(separator).collect()))
    };
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let blank = separator.to_string().repeat(3);
    let texts = [
        ("a byte-order mark", format!("\u{feff}{clean}")),
        ("CRLF", clean.replace('\n', "\r\n")),
        ("CR", clean.replace('\n', "\r")),
        ("no last line end", clean.trim_end_matches('\n').to_owned()),
        ("blank rows", each_line(clean, |line| format!("{line}\n\n  \n{blank}"))),
        ("a title", format!("Memory use, in MB\nExported{separator}2024\n\n{clean}")),
        ("a fence", format!("```csv\n{}\n```\n", clean.trim_end_matches('\n'))),
        ("capitals", format!("{}\n{rows}", header.to_uppercase())),
        ("words", format!("{}\n{rows}", header.replace('_', " "))),
        ("quotes", cells(&|cells| format!("\"{}\"", cells.join("\",\"")))),
        ("spaces", cells(&|cells| cells.join(" , "))),
        ("decimal commas", cells(&|cells| cells.join(";").replace('.', ","))),
        ("a last separator", cells(&|cells| cells.join(",") + ",")),
        (
            "reversed columns",
            cells(&|cells| cells.into_iter().rev().collect::<Vec<_>>().join("\t")),
        ),
    ];
    let mut all: Vec<_> = texts.into_iter().map(|(name, text)| (name, text.into_bytes())).collect();
    all.push(("UTF-16", utf16(&format!("\u{feff}{clean}"), u16::to_le_bytes)));
    all.push(("big-endian UTF-16", utf16(&format!("\u{feff}{clean}"), u16::to_be_bytes)));
    all
}

#[test]
fn every_way_of_saving_gives_the_clean_files_result() {
    let samples = SAMPLES.replace("\"load, decode;start\"", "start");
    for (clean, separator) in [(PADDLE, '\t'), (OURS, '\t'), (&samples, ','), (SHARDS, ',')] {
        let expected = import(clean, &[]);
        for (way, saved) in savings(clean, separator) {
            assert_eq!(import(saved, &[]), expected, "with {way}: {clean}");
        }
    }
}

#[test]
fn a_table_read_and_written_again_has_the_same_rows() {
    for table in [PADDLE, OURS] {
        let written = piped(table.as_bytes(), &["table", "-"]).stdout;
        let written = String::from_utf8(written).unwrap();
        assert_eq!(written.lines().collect::<Vec<_>>(), table.lines().collect::<Vec<_>>());
    }
}

#[test]
fn our_tables_further_columns_come_back_too() {
    let table = "Allocator_Instance,Is_Allocate,Seq_ID,Req_Size,Cur_Alloc,Cur_Rsrv,Cur_Active,\
                 Block_Size,Address,Time_us,Thread,Stream,Flags,Device_Free
gpu:0,Allocate,0,10,512,2048,512,512,0x1000,5,7,16,inferred,
gpu:0,Free,1,512,0,2048,512,512,0x1000,6,7,16,pending,
gpu:0,Failed,2,4096,0,2048,512,4096,,8,9,0,,77
";
    let columns = "+active,block,address,time,thread,stream,flags,device-free";
    let args = ["table", "-", "--format=csv", "--kind=allocate,free,failed", "--columns", columns];
    assert_eq!(String::from_utf8(piped(table.as_bytes(), &args).stdout).unwrap(), table);
}

#[test]
fn an_instance_is_its_number_however_a_spreadsheet_wrote_it() {
    for written in ["94247477149696.0", "9.4247477149696E+13", "94,247,477,149,696"] {
        assert_eq!(import(PADDLE.replacen("94247477149696", written, 2), &[]), import(PADDLE, &[]));
    }
    let odd = import(PADDLE.replacen("94247477149696", "#REF!", 1), &[]);
    assert!(odd.remarks().contains("line 2 names a pool `#REF!`"));
}

#[test]
fn accents_and_spaces_compare_however_they_are_encoded() {
    let table = "run,rss_bytes\ncafé 1,5\ncafe\u{301}\u{a0}1,6\nother,7\n";
    assert_eq!(import(table, &["--rows", "run=café 1"]).sizes(), [5, 6]);
}

#[test]
fn windows_1252_gives_the_same_figures_and_what_cannot_be_decoded_is_named() {
    let table = "Durée;time (µs);Mémoire\u{a0}(KiB)\ncafé;0;1\u{a0}234,5\ncafé;7;2\u{a0}MiB\n";
    let saved: Vec<u8> = table.chars().map(|c| c as u8).collect();
    for trace in [import(table, &[]), import(&saved, &[])] {
        let points: Vec<_> = trace.series()[0].1.iter().map(|p| (p.time_us, p.bytes)).collect();
        assert_eq!(points, [(Some(0), 1_264_128), (Some(7), 2 * MIB)]);
    }
    refused(b"run,rss_bytes\ncaf\xe9,5\n", &["--rows", "run=café"], "not in UTF-8");
    let unmarked: Vec<u8> = SHARDS.encode_utf16().flat_map(u16::to_le_bytes).collect();
    refused(unmarked, &[], "UTF-16 without a byte-order mark");
    let wide = format!("\u{feff}{SHARDS}");
    refused(Vec::from_iter(wide.chars().flat_map(|c| (c as u32).to_le_bytes())), &[], "UTF-32");
}

#[test]
fn repeated_ids_or_a_numeric_instance_mark_a_table_as_paddles() {
    let basis = |table: &str| import(table, &[]).pools()[0].basis;
    assert_eq!(basis(OURS), Basis::Reported);
    assert_eq!(basis(&OURS.replace("gpu:0", "1234")), Basis::Paddle);
    assert_eq!(basis(&OURS.replace("\t5\t", "\t1\t")), Basis::Paddle);
    let ours = import(OURS, &[]);
    assert_eq!((ours.events[2].seq, ours.events[2].shape.block_bytes), (4, 512));
    assert_eq!((&*ours.pools()[1].name, ours.events[1].totals.reserved_bytes), ("=heap", None));
    assert_eq!(ours.gaps(), []);
    assert_eq!(import(OURS.replace("\t512\t", "\t100\t"), &[]).gaps(), [(5, None)]);
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let spaced = PADDLE.replace('\n', "\r\n\r\n");
    refused(spaced.replace("3000000", "3 MB?"), &[], "line 7: `3 MB?` in column `Req_Size`");
    refused(PADDLE.replace("Free", "Gone"), &[], "line 2: `Gone`");
    refused(PADDLE.replace("1000\t", "-1\t"), &[], "line 3: `-1`");
    refused(
        PADDLE.replace("Cur_Rsrv", "Other"),
        &[],
        "line 1: the header has no column `Cur_Rsrv`",
    );
    refused(&PADDLE[..PADDLE.len() - 12], &[], "line 5: it has 5 cells, but the header has 6");
    refused(
        &PADDLE[..PADDLE.len() - 2],
        &[],
        "line 5: `62914` in column `Cur_Rsrv` seems to be cut",
    );
    refused(SHARDS.replace("2.25", "2,25"), &[], "line 3: it has 6 cells");
    refused(SHARDS.replace("2359296", "#REF!"), &[], "line 3: `#REF!`");
    refused(format!("{SAMPLES}2,1,1,1,\"open\n3,1,1,1,\n"), &[], "line 5: a quotation mark");
    refused(format!("{SHARDS}{}", "9".repeat(2 << 20)), &[], "line 5: it is over the limit");
    refused("x".repeat(2 << 20), &[], "line 1: it is over the limit");
    refused(SHARDS.lines().next().unwrap(), &[], "has no values");
}

#[test]
fn what_is_no_table_says_what_it_is() {
    refused("", &[], "it is empty");
    refused("\u{feff}\r\n", &[], "it is empty");
    refused("Dear reader,\nthis is a letter.\n", &[], "not in a format");
    refused((0..=255).collect::<Vec<u8>>(), &[], "not in a format");
    refused("\n```json\n{\"a\": 1}\n```", &[], "line 2: the JSON has a comment or a code fence");
    refused("1,2\n3,4\n", &[], "no header");
    refused("step,loss\n1,0.5\n", &[], "choose one with --column; it has `step`, `loss`");
}

#[test]
fn system_samples_give_a_series_samples_and_marks() {
    let trace = import(SAMPLES, &[]);
    assert_eq!(trace.sizes(), [10_125_000_000, 11_500_000_000, 12_750_000_000]);
    assert_eq!(trace.marks(), [(Some(500_000), "load, decode"), (Some(500_000), "start")]);
    let samples = trace.pick(|_, body| if let Body::Sample(own) = body { Some(own) } else { None });
    let machine = (samples[2].machine_available_bytes, samples[2].machine_total_bytes);
    assert_eq!(machine, (Some(16_000_000_000), Some(64_000_000_000)));
    assert_eq!(piped(SAMPLES.as_bytes(), &["table", "-", "--samples"]).stdout, SAMPLES.as_bytes());
    let own = "time_s,used_gb,available_gb,percent,marker,rss_bytes\n0.00,,,,,5\n";
    assert_eq!(import(own, &[]).sizes(), [5]);
}

#[test]
fn peaks_by_shard_are_the_same_from_csv_and_json() {
    let json = r#"{"done": ["x"], "memory": {"limit": 9, "shard_rss_peaks_bytes": {
        "train-00001-of-00002": 1074266112, "eval-00000-of-00001": 1572864.0,
        "train-00000-of-00002": "2359296"}}}"#;
    for input in [SHARDS, json] {
        let all = import(input, &[]);
        assert_eq!((all.series().len(), all.sizes().len()), (1, 3));
        assert!(all.remarks().contains("--rows split=NAME"));
        let train = import(input, &["--rows", "Split=TRAIN"]);
        assert_eq!(train.sizes(), [2_359_296, 1_074_266_112]);
        assert_eq!(train.series()[0].1[1].label, "train-00001-of-00002");
        refused(input, &["--rows", "split=test"], "`eval`, `train`");
    }
    assert_eq!(
        import(r#"{"run": {"peakMiB": [1, null, 2.5]}}"#, &["--column", "peak_mib"]).sizes(),
        [MIB, 5 * MIB / 2]
    );
    refused(json.replace("1572864.0", "\"big\""), &[], "`eval-00000-of-00001` of");
    refused(r#"{"other": 1}"#, &[], "neither a profiler's `traceEvents` nor");
}

#[test]
fn units_come_from_the_name_the_cells_or_the_option() {
    let sizes = |table: &str, args: &[&str]| import(table, args).sizes();
    assert_eq!(sizes(SHARDS, &["--column", "Peak RSS (MB)"])[0], 3 * MIB / 2);
    assert_eq!(sizes(SHARDS, &["--column", "peak_rss_mb", "--unit", "MB"])[0], 1_500_000);
    assert_eq!(sizes("step,rss\n,KiB\n1,2\n", &[]), [2048]);
    assert_eq!(sizes("step,rss\n1,2 MiB\n2,1.5GiB\n", &[]), [2 * MIB, 1536 * MIB]);
    assert_eq!(sizes("rss_bytes\n5\n6\n", &[]), [5, 6]);
    assert_eq!(sizes("| step | rss_bytes |\n|---|---|\n| 1 | 5 |\n", &[]), [5]);
    assert_eq!(sizes("step   rss_bytes\n   1           5\n", &[]), [5]);
    assert!(import("step,rss_mb\n1,2\n", &[]).remarks().contains("was read as MiB"));
    refused("step,rss\n1,2.5\n", &[], "--unit MiB");
    refused(SHARDS, &["--unit", "parsec"], "not a unit");
    refused(SHARDS, &["--column", "heap"], "no column `heap`");
}

#[test]
fn a_number_that_could_be_two_is_never_guessed() {
    let table = "step;rss_kib\n1;1,500\n";
    refused(table, &[], "line 2: `1,500` in column `rss_kib` could hold a fraction or thousands");
    assert_eq!(import(table, &["--decimal", "comma"]).sizes(), [1536]);
    assert_eq!(import(table, &["--decimal", "point"]).sizes(), [1_536_000]);
    assert_eq!(import(format!("{table}2;0,5\n"), &[]).sizes(), [1536, 512]);
}

#[test]
fn a_log_keeps_its_times_and_owns_up_to_rows_left_out() {
    let log = "timestamp, memory.total [MiB], memory.used [MiB]
2024/02/28 23:59:59.500, 80 MiB, 1 MiB
2024/02/29 00:00:00.000, 80 MiB, N/A
2024/03/01 00:00:00.000, 80 MiB, 3 MiB
Total, 240 MiB, 4 MiB
";
    let trace = import(log, &[]);
    let series = trace.series();
    assert_eq!((series[0].0, series[1].0), ("memory_used_mib", "memory_total_mib"));
    let points: Vec<_> = series[0].1.iter().map(|point| (point.time_us, point.bytes)).collect();
    assert_eq!(points, [(Some(0), MIB), (Some(86_400_500_000), 3 * MIB)]);
    assert!(trace.remarks().contains("line 3, a row with no value"), "{}", trace.remarks());
    assert!(trace.remarks().contains("line 5, a row of totals"));

    let epoch = import("time,rss_bytes\n1700000000500,1\n1700000001000,2\n", &[]);
    assert_eq!(epoch.process().start_unix_us, Some(1_700_000_000_500_000));
    assert_eq!(epoch.series()[0].1[1].time_us, Some(500_000));
    let durations = import("time_s,rss_bytes\n0.3,1\n0.2,2\n", &[]);
    assert!(durations.series()[0].1.iter().all(|point| point.time_us.is_none()));
}

#[test]
fn aligned_columns_may_have_names_of_several_words_in_a_comment() {
    let clean = import("Elapsed time,CPU (%),Real (MB),Virtual (MB)\n0.5,9,1.5,4\n1,9,2,4\n", &[]);
    let header = "Elapsed time   CPU (%)     Real (MB)   Virtual (MB)\n";
    let (first, second) = ("  0.500  9.000  1.500  4.000\n", "  1.000  9.000  2.000  4.000\n");
    for table in [
        format!("# {header}{first}{second}"),
        format!(" {header}{first}{header}{second}"),
        format!("# four words of title\n# elapsed_time cpu real_mb virtual_mb\n{first}{second}"),
    ] {
        assert_eq!(import(&table, &[]).series(), clean.series(), "{table}");
    }
    assert_eq!(clean.sizes(), [3 * MIB / 2, 2 * MIB]);
}

#[test]
fn json_lines_are_a_table() {
    let log = r#"{"step": 1, "loss": NaN, "memory": {"rss_mb": 1.5}, "time_s": 0, "split": "train"}

{"time_s": 1, "step": 2, "split": "eval", "shapes": [1, {"rss_mb": 7}], "memory": {"rss_mb": null}}
{"memory": {"gpu_gib": 1, "rss_mb": 2e0}, "split": "train", "step": 3, "time_s": 2.5}"#;
    let table = "step,memory_rss_mb,memory_gpu_gib,time_s\n1,1.5,,0\n2,,,1\n3,2,1,2.5\n";
    for saved in [log.to_owned(), format!("\u{feff}{}\r\n", log.replace('\n', "\r\n"))] {
        assert_eq!(import(&saved, &[]).series(), import(table, &[]).series());
    }
    assert!(import(log, &[]).remarks().contains("line 3, a row with no value"));
    assert_eq!(
        import(log, &["--rows", "split=train", "--column", "memory.gpu_gib"]).sizes(),
        [1 << 30]
    );
    refused(&log[..log.len() - 2], &[], "line 4: it is not one whole JSON object");
    refused(log.replace("2e0", "\"big\""), &[], "line 4: `big` in column `memory.rss_mb`");

    let long: String =
        (0..9000).map(|n| format!("{{\"rss_bytes\": {n}, \"k{n}\": 0}}\n")).collect();
    assert_eq!(import(long, &[]).sizes(), Vec::from_iter(0..9000));
    let joined = "{\"shard_rss_peaks_bytes\": {\"a\": 1}}\n".repeat(2);
    refused(joined, &[], "more text follows");
}

#[test]
fn an_mprof_file_gives_its_command_children_and_functions() {
    let file = "CMDLINE python train.py --fast
MEM 1.500000 1700000000.2500
CHLD 0 4.000000 1700000000.3000
MEM 2.000000 1700000000.7500
FUNC main.load 1.5000 1700000000.5000 2.0000 1700000000.7000 0
";
    let trace = import(file, &[]);
    assert_eq!(trace.process().command, ["python", "train.py", "--fast"]);
    assert_eq!(trace.sizes(), [3 * MIB / 2, 2 * MIB]);
    assert_eq!(trace.series()[0].1[1].marker, "main.load;main.load returns");
    assert_eq!((trace.series()[1].0, trace.series()[1].1[0].bytes), ("child 0", 4 * MIB));
    assert_eq!(trace.marks()[0], (Some(250_000), "main.load"));
    assert_eq!(import(file.replace('\n', "\r\n\r\n"), &[]), trace);
    refused(format!("{file}MEM 2.0"), &[], "line 6: `MEM 2.0` lacks a field");
    refused(format!("{file}MEM 2.0 17000"), &[], "line 6");
    refused("CMDLINE true\n", &[], "no `MEM` lines");
}
