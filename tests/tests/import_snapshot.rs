//! PyTorch memory snapshots: true block sizes, rebuilt openings, and a pickle reader that runs nothing.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::process::Command;

use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{CheckpointReason, Segment};
use poolscope_schema::{Flags, Kind};
use poolscope_tests::imported::{MIB, convert, gzip, import, pickle, piped, refused};
use poolscope_tests::{known, poolscope, skipped};
use serde_json::{Value, json};

const BASE: u64 = 0x7f00_0000_0000;

fn entry(action: &str, offset: u64, size: u64) -> Value {
    json!({"action": action, "addr": BASE + offset, "size": size, "stream": 0})
}

fn with(mut fields: Value, key: &str, value: impl Into<Value>) -> Value {
    fields[key] = value.into();
    fields
}

fn free(offset: u64, size: u64) -> [Value; 2] {
    [entry("free_requested", offset, size), entry("free_completed", offset, size)]
}

/// Blocks are a size and, if live, a request.
fn segment(offset: u64, blocks: &[(u64, Option<u64>)]) -> Value {
    let total: u64 = blocks.iter().map(|block| block.0).sum();
    let block = |&(size, request): &(u64, Option<u64>)| {
        let state = if request.is_some() { "active_allocated" } else { "inactive" };
        json!({"size": size, "requested_size": request.unwrap_or(7), "state": state})
    };
    json!({
        "device": 0, "address": BASE + offset, "total_size": total, "stream": 0,
        "segment_type": if total == 2 * MIB { "small" } else { "large" },
        "blocks": blocks.iter().map(block).collect::<Vec<_>>(),
    })
}

fn snapshot(segments: &[Value], history: &[Value]) -> Value {
    json!({"segments": segments, "device_traces": [history]})
}

fn one_block() -> Value {
    let frames = json!([{"name": "forward", "filename": "model.py", "line": 7}]);
    let history =
        [entry("segment_alloc", 0, 2 * MIB), with(entry("alloc", 0, 1000), "frames", frames)];
    snapshot(&[segment(0, &[(1024, Some(1000)), (2 * MIB - 1024, None)])], &history)
}

#[test]
fn a_freed_block_keeps_the_tail_that_was_not_split_off() {
    let mut history = vec![entry("segment_alloc", 0, 12 * MIB), entry("alloc", 0, 11 * MIB)];
    history.extend(free(0, 11 * MIB));
    history.push(entry("alloc", 0, MIB + 1));
    history.extend(free(0, MIB + 1));
    let trace = import(pickle(&snapshot(&[segment(0, &[(12 * MIB, None)])], &history)), &[]);
    assert_eq!(trace.allocated(), [0, 12 * MIB, 0, MIB + 512, 0]);
    assert_eq!(trace.events[1].shape.size_bytes, 11 * MIB);
    assert_eq!((trace.remarks(), trace.gaps()), (String::new(), vec![]));
}

#[test]
fn ascends_workspace_is_a_private_pool_and_no_gap() {
    let made_up = ["workspace_snapshot", "segment_alloc", "alloc"];
    let mut history = made_up.map(|action| entry(action, 64 * MIB, 30 * MIB)).to_vec();
    history.extend([entry("segment_alloc", 0, 2 * MIB), entry("alloc", 0, 512)]);
    let own = segment(0, &[(1024, Some(512)), (2 * MIB - 1024, None)]);
    let file = pickle(&snapshot(&[own, segment(64 * MIB, &[(30 * MIB, None)])], &history));
    let trace = import(&file, &[]);
    assert_eq!((trace.allocated(), trace.gaps()), (vec![0, 1024], vec![]));
    assert_eq!(trace.events[1].totals.reserved_bytes, Some(32 * MIB));
    assert!(
        trace.remarks().contains("30.0 MiB of operators'") && !trace.remarks().contains("mid-run")
    );
    let replay = piped(&file, &["replay", "-", "--json", "--conf", "max_split_size_mb:64"]);
    let replay: Value = serde_json::from_slice(&replay.stdout).unwrap();
    assert_eq!(replay["results"][0]["peak_reserved_bytes"], 32 * MIB);
    assert_eq!(replay["results"][0]["relaid"], false);
}

#[test]
fn unmapped_pages_are_of_the_pool_of_the_blocks_that_were_in_them() {
    for (block_bytes, pages_bytes) in [(MIB, 40 * MIB), (3 * MIB, 32 * MIB)] {
        let mut history = free(0, block_bytes).to_vec();
        history.push(entry("segment_unmap", 0, pages_bytes));
        let trace = import(pickle(&snapshot(&[], &history)), &[]);
        let opening = trace.checkpoint(CheckpointReason::Opening, 0);
        let are_small: Vec<bool> = opening.segments().map(|s| s.flags.has(Flags::SMALL)).collect();
        assert_eq!(are_small, [block_bytes == MIB]);
    }
}

#[test]
fn a_history_that_begins_mid_run_gets_its_opening_state() {
    // Four old blocks: one that stays, one that fills its room, one whose end a later allocation
    // shows, and one with free memory behind it.
    let mut history = vec![entry("alloc", 12 * MIB + MIB / 2, 2 * MIB)];
    for (offset, size) in [(4, 5 * MIB + 1), (10, 2 * MIB), (16, 2 * MIB)] {
        history.extend(free(offset * MIB, size));
    }
    history.extend(free(12 * MIB + MIB / 2, 2 * MIB));
    history.push(entry("segment_free", 32 * MIB, 2 * MIB));
    let last = segment(0, &[(4 * MIB, Some(4 * MIB)), (16 * MIB, None)]);
    let trace = import(pickle(&snapshot(&[last], &history)), &[]);

    let opening = trace.checkpoint(CheckpointReason::Opening, 0);
    let block = |mib| opening.block(BASE + mib * MIB).map(|b| (b.block_bytes, b.flags)).unwrap();
    let exact = |bytes| (bytes, Flags::NONE);
    assert_eq!([0, 4, 10].map(block), [4 * MIB, 6 * MIB, 2 * MIB + MIB / 2].map(exact));
    assert_eq!(block(16), (2 * MIB, Flags::INFERRED));
    assert_eq!(
        opening.segments().map(|s| s.flags).collect::<Vec<_>>(),
        [Flags::NONE, Flags::SMALL]
    );
    assert_eq!(trace.pools()[0].opening.reserved_bytes, Some(22 * MIB));
    assert_eq!(trace.allocated().last(), Some(&(4 * MIB)));
    assert!(
        trace.remarks().contains("begins mid-run") && trace.remarks().contains("1 older block")
    );
}

#[test]
fn a_delayed_free_stays_active_until_it_completes() {
    let [requested, completed] = free(0, 512);
    let failure = json!({"action": "oom", "size": 9 * MIB, "device_free": 77, "stream": 0});
    let history =
        [entry("segment_alloc", 0, 2 * MIB), entry("alloc", 0, 512), requested, failure, completed];
    let trace = import(pickle(&snapshot(&[segment(0, &[(2 * MIB, None)])], &history)), &[]);
    let seen: Vec<_> =
        trace.events[2..].iter().map(|e| (e.shape.kind, e.totals.pending_bytes)).collect();
    assert_eq!(seen, [(Kind::Free, 512), (Kind::Failed, 512), (Kind::FreeCompleted, 0)]);
    assert_eq!((trace.events[3].device_free_bytes, trace.events[3].address), (Some(77), None));
}

#[test]
fn either_half_of_a_free_may_be_skipped() {
    for half in ["free_requested", "free_completed"] {
        let twice = [entry("alloc", 0, 512), entry(half, 0, 512)];
        let history = [&[entry(half, 0, 1024)][..], &twice, &twice].concat();
        let trace = import(pickle(&snapshot(&[segment(0, &[(2 * MIB, None)])], &history)), &[]);
        assert_eq!(trace.pools()[0].opening.allocated_bytes, 1024, "{half}");
        assert_eq!(trace.allocated(), [0, 512, 0, 512, 0], "{half}");
        assert!(trace.events.iter().all(|event| event.totals.pending_bytes == 0));
        assert_eq!(trace.gaps(), []);
    }
}

#[test]
fn a_history_that_does_not_add_up_says_so() {
    let history = [entry("segment_alloc", 0, 2 * MIB), entry("alloc", 0, 512)];
    let trace = import(pickle(&snapshot(&[segment(0, &[(2 * MIB, None)])], &history)), &[]);
    assert_eq!(trace.gaps(), [(2, None)]);
    let listed = trace.checkpoint(CheckpointReason::Snapshot, 2);
    assert_eq!((listed.blocks().len(), listed.segments().len()), (0, 1));
}

#[test]
fn padding_is_found_from_addresses_alone() {
    for (distance, allocator) in [(512, "pytorch-caching"), (1024, "pytorch-caching-npu")] {
        let made = [entry("alloc", 0, 512), entry("alloc", distance, 4)];
        let history = [made, free(0, 512), free(distance, 4)].concat();
        let trace = import(pickle(&snapshot(&[segment(0, &[(2 * MIB, None)])], &history)), &[]);
        assert_eq!((&*trace.pools()[0].allocator, trace.allocated()[0]), (allocator, distance));
    }
}

#[test]
fn settings_that_an_old_snapshot_lacks_are_read_from_its_blocks() {
    let first_block = |segment: Value, request: u64, offset: u64| {
        let history = [&[entry("alloc", offset, request)][..], &free(offset, request)].concat();
        let empty = self::segment(offset, &[(offset / 2, None)]);
        import(pickle(&snapshot(&[segment, empty], &history)), &[]).events[0].shape.block_bytes
    };
    let in_quarters = segment(0, &[(81_920, Some(70_000)), (2 * MIB - 81_920, None)]);
    assert_eq!(first_block(in_quarters, 9000, 4 * MIB), 10_240);
    let unsplit = segment(0, &[(50 * MIB, Some(40 * MIB))]);
    assert_eq!(first_block(unsplit, 45 * MIB, 120 * MIB), 60 * MIB);
}

#[test]
fn devices_merge_by_time_with_their_phases_pools_and_settings() {
    let at = |entry: Value, time_us: u64| with(entry, "time_us", 5000 + time_us);
    let note = |name: &str, stage: &str, time_us: u64| json!({"name": name, "stage": stage, "device": 0, "time_us": 5000 + time_us - 100});
    let full = || segment(0, &[(512, Some(8)), (512, Some(8)), (2 * MIB - 1024, None)]);
    let tagged = with(at(entry("alloc", 512, 8), 30), "user_metadata", "cache");
    let trace = import(
        pickle(&json!({
            "segments": [full(), with(with(full(), "device", 2), "segment_pool_id", json!([0, 3]))],
            "device_traces": [
                [at(entry("alloc", 0, 8), 0), at(entry("alloc", 512, 8), 20), json!({"action": "new"})],
                [],
                [with(at(entry("alloc", 0, 8), 10), "stream", 99), tagged],
            ],
            "host_segments": [with(segment(0, &[(4096, Some(3000))]), "device", -1)],
            "external_annotations": [
                note("before", "START", 1), note("before", "END", 2), note("older", "END", 105),
                note("ProfilerStep#4", "START", 110), note("ProfilerStep#4", "END", 120),
                note("open", "START", 125),
            ],
            "allocator_settings": {
                "max_split_size": -1, "expandable_segments": false,
                "garbage_collection_threshold": 0.0, "roundup_power2_divisions": {"1": 0, "2": 4},
            },
        })),
        &[],
    );
    let pools = trace.pools();
    assert_eq!(pools.iter().map(|p| &*p.name).collect::<Vec<_>>(), ["gpu:0", "gpu:2", "pinned"]);
    assert_eq!(pools[2].opening.allocated_bytes, 4096);
    let setting = |key: &str| &*pools[0].settings.iter().find(|s| s.0 == key).unwrap().1;
    assert_eq!(
        ["expandable_segments", "roundup_power2_divisions"].map(setting),
        ["False", "1:0,2:4"]
    );
    let seen = trace.events.iter().map(|e| (e.shape.pool.0, e.time_us.unwrap(), e.private_pool));
    let expected = [(0, 0, None), (1, 10, Some(1)), (0, 20, None), (1, 30, Some(1))];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
    assert_eq!((trace.events[1].stream, trace.process().start_unix_us), (Some(99), Some(5000)));
    assert_eq!(trace.spans(), ["older 0..1", "step#4 1..3", "open 3..", "cache 3.."]);
    assert!(trace.remarks().contains("unknown kinds"));
}

#[test]
fn a_bare_list_of_old_segments_is_a_snapshot() {
    let mut old = segment(0, &[(512, None), (1024, None), (2 * MIB - 1536, None)]);
    let frames = json!([{"name": "f", "filename": "??", "line": 0}]);
    old["blocks"][1] = json!({"size": 1024, "state": "active_awaiting_free", "history": [{"real_size": 600, "frames": frames}]});
    let trace = import(pickle(&json!([old])), &[]);
    let opening = trace.checkpoint(CheckpointReason::Opening, 0);
    let block = opening.block(BASE + 512).unwrap();
    assert_eq!((block.size_bytes, block.flags), (600, Flags::PENDING));
    assert_eq!(trace.frames(block.stack), ["f"]);
    assert!(trace.remarks().contains("no history"));
}

#[test]
fn pythons_protocols_and_shared_objects_all_read_alike() {
    const SCRIPT: &str = "
import pickle, pickletools, sys
frames = [{'name': f'f{n}', 'filename': 'é.py', 'line': n + 1} for n in range(300)]
stacks = [frames[n:n + 2] for n in range(299)]
history = [{'action': action, 'addr': 2**63 + 512, 'size': 100, 'stream': 2**63,
            'frames': stacks[n % 299], 'pool_id': (0, 0), 'fork': [1.5, None, (), (1, 2, 3, 4)]}
           for n in range(700) for action in ('alloc', 'free_requested', 'free_completed')]
data = {'segments': [], 'device_traces': [history]}
protocol, how = int(sys.argv[1]), sys.argv[2]
out = pickle._dumps(data, protocol) if how == 'pure' else pickle.dumps(data, protocol)
sys.stdout.buffer.write(pickletools.optimize(out) if how == 'optimized' else out)";
    let mut first = None;
    for (protocol, how) in [("2", ""), ("3", "pure"), ("4", ""), ("4", "optimized"), ("5", "")] {
        let Ok(made) = Command::new("python3").args(["-c", SCRIPT, protocol, how]).output() else {
            return skipped("no python3");
        };
        let trace = import(made.stdout, &[]);
        let event = trace.events[2 * 400];
        assert_eq!((trace.events.len(), event.address), (1400, Some((1 << 63) + 512)));
        assert_eq!(event.stream, Some(1 << 63));
        assert_eq!(trace.frames(event.stack), ["f101 é.py 102", "f102 é.py 103"]);
        assert_eq!(*first.get_or_insert_with(|| trace.events.clone()), trace.events);
    }
}

#[test]
fn code_and_checkpoints_are_refused_as_such() {
    refused(b"\x80\x02ccollections\nOrderedDict\n)R.", &[], "global `collections.OrderedDict`");
    refused(b"\x80\x04\x8c\x05torch\x94\x8c\x06Tensor\x94\x93.", &[], "global `torch.Tensor`");
    refused(b"\x80\x04\x8c\x05torch\x8c\x06Tensor\x93.", &[], "model checkpoint");
    refused(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", &[], "torch.save");
    refused(b"PK\x03\x04....archive/data.pkl", &[], "model checkpoint");
    refused(b"(dp0\n.", &[], "protocol 0 or 1");
    refused(pickle(&json!({"weights": [1, 2]})), &[], "not a PyTorch memory snapshot");
    refused(pickle(&snapshot(&[], &[json!({"action": "alloc"})])), &[], "entry 0 lacks");
}

#[test]
fn a_pickle_past_a_limit_is_refused() {
    let framed = |parts: &[&[u8]]| [b"\x80\x04", &parts.concat()[..], b"."].concat();
    refused(framed(&[&b"](".repeat(200)]), &[], "nesting is over the limit");
    refused(framed(&[b"N", &[0x85; 200]]), &[], "nesting is over the limit");
    refused(framed(&[&[b']'; 200], &[b'a'; 199]]), &[], "nesting is over the limit");
    refused(framed(&[&[b']'; 100_000]]), &[], "nesting is over the limit");
    refused(framed(&[b"\x8d", &u64::MAX.to_le_bytes()]), &[], "over the limit of 1 MiB");
    refused(framed(&[b"Nr\xff\xff\xff\x7f"]), &[], "far out of order");
    refused(framed(&[b"]\x94h\x00a"]), &[], "contains itself");

    // One segment of 2,000 blocks, 2,000 times: four million blocks from 8 kB.
    let body = |value: Value| pickle(&value)[2..].strip_suffix(b".").unwrap().to_vec();
    let (block, again) = (body(json!({"size": 1})), |index| [b'h', index].repeat(2000));
    let opening = body(json!({"address": 1, "total_size": 1}));
    let blocks = [&b"\x8c\x06blocks]("[..], &block, b"q\x00", &again(0), b"esq\x01"].concat();
    refused(framed(&[b"](", &opening, &blocks, &again(1), b"e"]), &[], "number of blocks");
}

#[test]
fn a_cut_pickle_is_refused_and_a_damaged_one_never_crashes() {
    let whole = pickle(&one_block());
    for end in (1..whole.len()).step_by(11).chain([whole.len() - 1]) {
        refused(&whole[..end], &[], &format!("cut short: it ends at byte {end}"));
    }
    let mut refusals = 0;
    for at in (0..whole.len()).step_by(5) {
        let mut damaged = whole.clone();
        damaged[at] = [0xff, 0x00, b'(', b'h'][at % 4];
        refusals += usize::from(convert(damaged, &[]).status.code() == Some(2));
    }
    assert!(refusals > 20, "{refusals}");
}

#[test]
fn compression_is_taken_off_within_limits() {
    let plain = pickle(&one_block());
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let (front, back) = plain.split_at(100);
    let trace = convert(&plain, &[]).stdout;
    let expected = import(&plain, &[]);
    assert_eq!(expected.frames(expected.events[1].stack), ["forward model.py 7"]);
    for input in
        [zstd(&plain), [gzip(front), gzip(back)].concat(), gzip(&zstd(&plain)), gzip(&trace), trace]
    {
        assert_eq!(import(input, &[]), expected);
    }

    for (name, packed) in [("gzip", gzip(&plain)), ("zstd", zstd(&plain))] {
        refused(&packed[..packed.len() - 3], &[], &format!("{name} data is damaged or cut short"));
    }
    let mut wrong_checksum = gzip(&plain);
    *wrong_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    refused(wrong_checksum, &[], "gzip data is damaged");
    refused(gzip(&gzip(&gzip(&plain))), &[], "2 layers");
    let bomb = [zstd(&plain), zstd(&vec![0; 16 << 20]).repeat(100)].concat();
    refused(bomb, &[], "500 times its size");
}

#[test]
fn a_directory_of_snapshots_is_a_run() {
    let directory = tempfile::tempdir().unwrap();
    let plain = pickle(&one_block());
    for (name, bytes) in [("1.pkl.gz", &gzip(&plain)), ("0.pickle", &plain), ("notes.txt", &plain)]
    {
        std::fs::write(directory.path().join(name), bytes).unwrap();
    }
    let summary = poolscope(&directory, ["summary", ".", "--json"]).exits(0).json();
    let traces = summary["traces"].as_array().unwrap();
    let seen = traces.iter().map(|t| json!([t["path"], t["pools"][0]["peak_allocated_bytes"]]));
    assert_eq!(Value::from_iter(seen), json!([["./0.pickle", 1024], ["./1.pkl.gz", 1024]]));
}

/// Each log has the real allocator's events, and its totals after every command. They become a
/// snapshot, whose entries give no block sizes, and the totals must come back.
#[test]
fn block_sizes_are_those_of_the_real_allocator() {
    let in_folder = |data: std::path::PathBuf| data.join("allocator").read_dir().unwrap();
    let logs: Vec<_> = known::folders().flat_map(in_folder).collect();
    assert!(!logs.is_empty());
    for path in logs.into_iter().map(|log| log.unwrap().path()) {
        let mut log = String::new();
        let file = std::fs::File::open(&path).unwrap();
        flate2::read::GzDecoder::new(file).read_to_string(&mut log).unwrap();
        let (mut whole, totals) = snapshot_of(&log);
        let entries = whole["device_traces"][0].as_array().unwrap().clone();
        for first in [0, totals[totals.len() / 2].0] {
            whole["device_traces"][0] = entries[first..].into();
            let trace = import(pickle(&whole), &[]);
            assert!(trace.gaps().is_empty() && !trace.remarks().contains("depart"), "{path:?}");
            let opening = trace.checkpoint(CheckpointReason::Opening, 0);
            let doubt = opening.blocks().filter(|b| b.flags.has(Flags::INFERRED)).count() as u64;
            let mut events = trace.events.iter();
            let mut reached = first;
            for &(end, allocated, reserved) in totals.iter().filter(|total| total.0 > first) {
                let own = entries[reached..end].iter().filter(|e| e["action"] != "free_completed");
                reached = end;
                let Some(event) = events.by_ref().take(own.count()).last() else { continue };
                assert_eq!(event.totals.reserved_bytes, Some(reserved), "{path:?} at {end}");
                let off = event.totals.allocated_bytes.abs_diff(allocated);
                assert!(off <= doubt * MIB, "{path:?}: {off} bytes off at entry {end}");
            }
        }
    }
}

/// The snapshot, and the totals after each command with the number of entries until then.
fn snapshot_of(log: &str) -> (Value, Vec<(usize, u64, u64)>) {
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).unwrap(),
        None => word.parse().unwrap(),
    };
    let (mut history, mut totals) = (Vec::new(), vec![(0, 0, 0)]);
    let (mut ranges, mut live, mut newest) = (LiveSet::default(), BTreeMap::new(), None);
    let mut conf = HashMap::new();
    for line in log.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#", "conf", pairs] => conf.extend(pairs.split(',').filter_map(|p| p.split_once(':'))),
            ["=", allocated, reserved] => {
                if let Some((address, request)) = newest.take() {
                    live.insert(address, (request, number(allocated) - totals.last().unwrap().1));
                }
                totals.push((history.len(), number(allocated), number(reserved)));
            }
            [action, address, size, stream] if line.starts_with(' ') => {
                let (address, size_bytes, stream) = (number(address), number(size), number(stream));
                history.push(json!({"action": action, "addr": address, "size": size_bytes, "stream": stream}));
                let flags = Flags::NONE.with(Flags::EXPANDABLE, action == "segment_map");
                match action {
                    "alloc" => newest = Some((address, size_bytes)),
                    "free_completed" => drop(live.remove(&address)),
                    "segment_alloc" | "segment_map" => {
                        ranges.reserve(Segment {
                            address,
                            size_bytes,
                            flags,
                            ..Default::default()
                        });
                    }
                    "segment_free" | "segment_unmap" => ranges.release(address, size_bytes),
                    _ => {}
                }
            }
            _ => {}
        }
    }
    let segments = ranges.segments().map(|segment| {
        let inside = live.range(segment.address..segment.address + segment.size_bytes);
        let blocks = inside.map(|(address, (request, size))| {
            json!({"address": address, "size": size, "requested_size": request, "state": "active_allocated"})
        });
        json!({
            "address": segment.address, "total_size": segment.size_bytes,
            "is_expandable": segment.flags.has(Flags::EXPANDABLE), "blocks": blocks.collect::<Vec<_>>(),
        })
    });
    let mut snapshot = snapshot(&segments.collect::<Vec<_>>(), &history);
    let divisions = conf.get("roundup_power2_divisions").map_or(0, |count| number(count));
    snapshot["allocator_settings"] = json!({
        "expandable_segments": conf.contains_key("expandable_segments"),
        "max_split_size": conf.get("max_split_size_mb").map_or(-1, |mib| (number(mib) * MIB) as i64),
        "roundup_power2_divisions": Value::from_iter((0..16).map(|n| ((1 << n).to_string(), divisions))),
    });
    (snapshot, totals)
}
