//! Chrome traces of the PyTorch and Paddle profilers.

use poolscope_schema::note::Basis;
use poolscope_schema::{Flags, Kind};
use poolscope_tests::imported::{convert, import, refused};
use serde_json::{Value, json};

fn range(cat: &str, name: &str, tid: u32, ts: f64, dur: f64) -> Value {
    json!({"ph": "X", "cat": cat, "name": name, "pid": 7, "tid": tid, "ts": ts, "dur": dur})
}

fn memory(tid: u32, ts: f64, bytes: i64, total: u64) -> Value {
    json!({"ph": "i", "name": "[memory]", "pid": 7, "tid": tid, "ts": ts, "args": {
        "Bytes": bytes, "Addr": -4096, "Total Allocated": total, "Total Reserved": 9000,
        "Device Type": 1, "Device Id": 1,
    }})
}

fn profile(events: &[Value]) -> String {
    json!({"traceEvents": events}).to_string()
}

fn training() -> String {
    let mut failure = memory(7, 95.0, 1 << 30, 1000);
    failure["name"] = "[OutOfMemory]".into();
    json!({
        "deviceProperties": [{"id": 0, "totalGlobalMem": 1}, {"id": 1, "totalGlobalMem": 16000}],
        "traceEvents": [
            range("cpu_op", "aten::empty", 7, 21.0, 2.0),
            range("cpu_op", "aten::linear", 7, 20.5, 5.0),
            range("python_function", "my (copy)/model.py(12): forward", 7, 20.5, 9.0),
            range("user_annotation", "backward", 7, 50.0, 30.0),
            range("user_annotation", "ProfilerStep#3", 7, 10.0, 80.0),
            range("gpu_user_annotation", "backward", 0, 55.0, 90.0),
            range("cpu_op", "AddmmBackward0", 8, 55.0, 10.0),
            range("user_annotation", "reduce", 8, 56.0, 5.0),
            memory(8, 60.0, -512, 1000),
            failure,
            memory(7, 22.25, 512, 1512),
        ],
        "distributedInfo": {"rank": 3},
        "baseTimeNanoseconds": 1_751_410_836_000_000_001u64,
    })
    .to_string()
}

#[test]
fn events_are_sorted_and_get_their_ranges_as_phases_and_stacks() {
    let trace = import(training(), &[]);
    let seen = trace.events.iter().map(|e| (e.shape.kind, e.time_us.unwrap(), e.thread.unwrap()));
    let expected = [(Kind::Allocate, 12, 7), (Kind::Free, 50, 8), (Kind::Failed, 85, 7)];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
    assert_eq!(trace.events[0].address, Some(-4096i64 as u64));
    assert_eq!(trace.spans(), ["step#3 0..2", "backward 1..2", "reduce@8 1..2"]);
    let forward = ["aten::empty", "aten::linear", "forward my (copy)/model.py 12"];
    assert_eq!(trace.frames(trace.events[0].stack), forward);
    assert_eq!(trace.frames(trace.events[1].stack), ["AddmmBackward0"]);
    assert_eq!(trace.events[2].stack, None);

    let (pool, process) = (trace.pools()[0], trace.process());
    assert_eq!(
        (&*pool.name, pool.capacity_bytes, pool.basis),
        ("gpu:1", Some(16000), Basis::Reported)
    );
    assert_eq!((pool.opening.allocated_bytes, trace.allocated()), (1000, vec![1512, 1000, 1000]));
    assert_eq!((process.rank, process.start_unix_us), (Some(3), Some(1_751_410_836_000_010)));
    assert_eq!(trace.remarks(), "");
}

#[test]
fn events_of_one_instant_follow_their_index() {
    let indexed = |index: u64, bytes, total| {
        let mut event = memory(7, 1.0, bytes, total);
        event["args"]["Ev Idx"] = index.into();
        event
    };
    let trace =
        import(profile(&[indexed(9, -512, 0), indexed(8, 512, 512), memory(7, 2.0, 1, 600)]), &[]);
    assert_eq!(trace.allocated(), [512, 0, 600]);
    assert!(trace.remarks().contains("at 1 event, the total moved"), "{}", trace.remarks());
}

#[test]
fn an_old_trace_without_totals_or_addresses_is_summed() {
    let old = |ts: u64, bytes: i64| {
        json!({"ph": "i", "name": "[memory]", "pid": 7, "tid": 7, "ts": ts,
               "args": {"Device Type": 0, "Device Id": -1, "Bytes": bytes}})
    };
    let operator = json!({"ph": "X", "cat": "Operator", "name": "aten::add", "pid": 7, "tid": "7",
        "ts": 1, "dur": 1, "args": {"Call stack": "a.py(3): inner;b.py(4): <module>"}});
    let step = range("Operator", "Optimizer.step#SGD.step", 7, 3.0, 1.0);
    let trace =
        import(json!([old(2, 40), operator, old(3, -8), old(4, -40), step]).to_string(), &[]);
    assert_eq!((trace.allocated(), trace.pools()[0].basis), (vec![40, 40, 0], Basis::SinceStart));
    assert_eq!(trace.events[1].shape.flags, Flags::UNCOUNTED);
    assert_eq!(trace.events[0].totals.reserved_bytes, None);
    assert_eq!(
        trace.frames(trace.events[0].stack),
        ["aten::add", "inner a.py 3", "<module> b.py 4"]
    );
    assert_eq!(trace.spans(), ["Optimizer.step#SGD.step 1..3"]);
}

#[test]
fn paddles_memory_events_are_read_by_their_own_fields() {
    let event = |cat: &str, ts: u64, bytes: i64, allocated: u64, reserved: u64| {
        json!({"name": "[memory]", "ph": "i", "cat": cat, "pid": 7, "tid": "7(C++)", "ts": ts, "args": {
            "place": "Place(gpu:2)", "addr": "4096", "increase_bytes": bytes,
            "current_allocated": allocated, "current_reserved": reserved,
        }})
    };
    let mut step = range("ProfileStep", "ProfileStep#0[1.500 ms]", 7, 0.0, 1500.0);
    step["tid"] = "7(Python)".into();
    let events = [
        step,
        event("Free", 30, -400, 0, 2048),
        range("Operator", "matmul dygraph[15.000 us]", 7, 10.0, 15.0),
        event("ReservedAllocate", 19, 2048, 0, 2048),
        event("Allocate", 20, 400, 400, 100),
        json!({}),
    ];
    let trace = import(profile(&events), &[]);
    assert_eq!((&*trace.pools()[0].name, trace.allocated()), ("gpu:2", vec![400, 0]));
    // A reserved total below the allocated one is stale.
    let reserved: Vec<_> = trace.events.iter().map(|event| event.totals.reserved_bytes).collect();
    assert_eq!((reserved, trace.events[0].address), (vec![None, Some(2048)], Some(4096)));
    assert_eq!(trace.frames(trace.events[0].stack), ["matmul dygraph"]);
    assert_eq!(trace.spans(), ["step#0 0..2"]);
}

#[test]
fn what_profilers_get_wrong_about_json_is_let_pass() {
    let sloppy = [
        br#"{"traceEvents": [{"ph": "X", "cat": "python_function", "pid": 7, "tid": 7, "ts": 0,
            "dur": 9, "name": "C:\new\model.py(1): f", "args": {"rate": nan, "in": [""a"", "#
            as &[u8],
        b"\"\xff\x01\"]}},, ",
        memory(7, 1.0, 512, 512).to_string().as_bytes(),
        b",],}",
    ]
    .concat();
    let trace = import(sloppy, &[]);
    assert_eq!(trace.frames(trace.events[0].stack), [r"f C:\new\model.py 1"]);
}

#[test]
fn bare_quotation_marks_and_missing_values_are_read_as_kineto_means_them() {
    let memory = memory(7, 1.0, 512, 512).to_string();
    let pid = &serde_json::from_str::<serde_json::Value>(&memory).unwrap()["pid"];
    for name in [r#"layer "a" fwd"#, r#"{"op": "mm", "n": 3}"#, r#"say "hi""#, r#"5" disk"#, "ab"] {
        let text = format!(
            r#"{{"note": "a /"b/", c", "traceEvents": [
            {{ "ph": "X" , "cat": "cpu_op", "name": "{name}", "pid": {pid}, "tid": 7,
              "ts": 0, "dur": 9, "args": {{"Process Group Description": , "last": }} }}, {memory}]}}"#
        );
        let trace = import(&text, &[]);
        assert_eq!(trace.frames(trace.events[0].stack)[0].trim_end(), name);
        refused(text.replace(r#""cpu_op","#, r#""cpu_op""#), &[], "a comma");
    }
}

#[test]
fn any_encoding_and_any_split_of_the_stream_give_the_same_trace() {
    let text = training().replace("forward", r#"f\u00f6r\"ward"#);
    let expected = import(&text, &[]);
    assert!(expected.frames(expected.events[0].stack)[2].starts_with("för\"ward"));
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(import(utf16, &[]), expected);
    // The first 64 KiB arrive apart from the rest, so padding moves that edge through an event.
    let name = text.find("my (copy)").unwrap();
    for edge in name..name + 70 {
        let padded = format!("{{{}{}", " ".repeat((64 << 10) - edge), &text[1..]);
        assert_eq!(import(padded, &[]), expected, "{edge}");
    }
}

#[test]
fn a_trace_without_memory_events_names_the_option() {
    refused(profile(&[range("cpu_op", "aten::add", 7, 0.0, 1.0)]), &[], "profile_memory=True");
    refused(profile(&[]), &[], "profile_memory=True");
}

#[test]
fn cut_damaged_and_oversized_json_is_refused() {
    let whole = training();
    for end in (1..whole.len()).step_by(37).chain([whole.len() - 1]) {
        refused(&whole[..end], &[], "the JSON is cut short");
    }
    refused(whole.replacen("},{", "}{", 1), &[], "damaged at byte");
    refused(whole.replace("\"Bytes\":512", "\"Bytes\":\"x\""), &[], "has no size");
    refused(whole.repeat(2), &[], "more text follows");
    refused(format!("{{\"a\": {}", "[".repeat(200)), &[], "nesting is over the limit");
    refused("[".repeat(100_000), &[], "nesting is over the limit");
    refused(whole.replace("aten::empty", &"x".repeat(2 << 20)), &[], "over the limit of 1 MiB");
    for extreme in ["9223372036854775", "-9223372036854775", "1e300"] {
        convert(whole.replace("20.5", extreme).replace("80.0", extreme), &[]);
    }
}
