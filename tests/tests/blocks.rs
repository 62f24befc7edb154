//! `poolscope blocks`.

use std::fs;

use poolscope_schema::note::Pool;
use poolscope_schema::{Flags, Kind, Totals};
use poolscope_tests::known::{Known, known, own_data};
use poolscope_tests::poolscope;
use poolscope_tests::story::{MIB, Story};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const BASE: u64 = 1 << 40;

fn gpu() -> Pool {
    Pool {
        name: "gpu:0".into(),
        allocator: "pytorch-caching".into(),
        opening: Totals { reserved_bytes: Some(0), ..Default::default() },
        has_request_sizes: true,
        ..Default::default()
    }
}

/// With 1,600 MiB free: take 512 twice, free the first, and ask for 1,024. Meanwhile another
/// stream has a small segment with a pending block.
fn puzzle() -> TempDir {
    let directory = tempdir().unwrap();
    let mut story = Story::new(&directory.path().join("t.pscope"), gpu());
    story.declare(1, &[("keep<b>\x1b[2J", "/app/model.py", 9)]);
    story.stream = Some(7);
    story.event(Kind::SegmentReserved, Flags::SMALL, BASE / 2, 2 * MIB);
    story.allocate(BASE / 2, 512);
    story.event(Kind::Free, Flags::PENDING, BASE / 2, 512);
    story.stream = Some(0);
    story.event(Kind::SegmentReserved, Flags::NONE, BASE, 1600 * MIB);
    story.allocate(BASE, 512 * MIB);
    story.stack = Some(1);
    story.allocate(BASE + 512 * MIB, 512 * MIB);
    story.free(BASE);
    story.event(Kind::Failed, Flags::NONE, 0, 1024 * MIB);
    story.finish();
    directory
}

fn blocks(directory: &TempDir, args: &str) -> poolscope_tests::Outcome {
    poolscope(directory, ["blocks", "t.pscope"].into_iter().chain(args.split_whitespace()))
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn the_classic_puzzle_has_room_but_no_block() {
    let report = blocks(&puzzle(), "--at oom --json").exits(0).json();
    let free = 1090 * MIB - 512;
    for (key, expected) in [
        ("allocated_bytes", 512 * MIB),
        ("pending_bytes", 512),
        ("peak_allocated_bytes", 1024 * MIB),
        ("reserved_bytes", 1602 * MIB),
        ("free_bytes", free),
        ("largest_free_bytes", 576 * MIB),
        ("failed_request_bytes", 1024 * MIB),
    ] {
        assert_eq!(report[key], expected, "{key}");
    }
    let near = |key: &str, share: f64| (report[key].as_f64().unwrap() - share).abs() < 1e-9;
    assert!(near("idle_share", free as f64 / (1602 * MIB) as f64));
    assert!(near("fragmentation", 1.0 - (576 * MIB) as f64 / free as f64));

    let sizes = json!([576 * MIB, 512 * MIB, 2 * MIB - 512]);
    assert_eq!(column(&report["free_blocks"], "size_bytes"), sizes);
    assert_eq!(column(&report["parts"], "name"), json!(["large, stream 0", "small, stream 7"]));
    assert_eq!(column(&report["parts"], "total_blocks"), json!([3, 2]));
    assert_eq!(column(&report["parts"], "pending_blocks"), json!([0, 1]));
    let free_by_range = json!([0, 1, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0]);
    assert_eq!(column(&report["distribution"], "free_blocks"), free_by_range);
    assert_eq!(column(&report["pins"], "idle_bytes"), json!([1088 * MIB]));
    assert_eq!(report["pins"][0]["blocks"][0]["site"]["line"], 9);
}

#[test]
fn lists_are_whole_and_filters_narrow_only_them() {
    let directory = puzzle();
    let all = blocks(&directory, "--at end --list all --format tsv").exits(0).stdout;
    let states: Vec<_> = all.lines().map(|line| line.split('\t').nth(2).unwrap()).collect();
    assert_eq!(states, ["state", "pending", "free", "free", "used", "free"]);

    let report = blocks(&directory, "--at end --list free --stream 7 --json").exits(0).json();
    assert_eq!(column(&report["free_blocks"], "size_bytes"), json!([2 * MIB - 512]));
    assert_eq!(report["largest_free_bytes"], 576 * MIB);
}

#[test]
fn the_map_is_drawn_and_text_stays_text() {
    let directory = puzzle();
    let text = blocks(&directory, "--at oom -o map.svg").exits(0).stdout;
    assert!(text.contains(r"keep<b>\u{1b}[2J (app/model.py:9)"), "{text}");
    let svg = fs::read_to_string(directory.path().join("map.svg")).unwrap();
    for part in ["576 MiB", "large, stream 0", "the failed request of 1.00 GiB", "keep&lt;b&gt;"] {
        assert!(svg.contains(part), "{part}");
    }
    blocks(&directory, "--at start -o map.png").exits(0);
    assert!(fs::read(directory.path().join("map.png")).unwrap().starts_with(b"\x89PNG"));
    blocks(&directory, "-o map.gif").exits(2).remarks(".png or .svg");
}

#[test]
fn a_heap_gets_finer_ranges_and_no_invented_free_blocks() {
    let directory = tempdir().unwrap();
    let heap = Pool { name: "heap".into(), ..Default::default() };
    let mut story = Story::new(&directory.path().join("t.pscope"), heap);
    for n in 0..20_000 {
        story.allocate(BASE + n * 512, 16 << (n % 4));
    }
    story.finish();
    let report = blocks(&directory, "--json -o map.svg").exits(0).json();
    for key in ["reserved_bytes", "largest_free_bytes", "fragmentation", "free_blocks", "pins"] {
        assert_eq!(report.get(key), Some(&Value::Null), "{key}");
    }
    assert_eq!(column(&report["distribution"], "to_bytes"), json!([32, 64, 128, null]));
    assert_eq!(column(&report["distribution"], "used_blocks"), json!([5000, 5000, 5000, 5000]));
    assert!(fs::metadata(directory.path().join("map.svg")).unwrap().len() < MIB);
    blocks(&directory, "--list free").exits(2).remarks("no segments");
}

#[test]
fn absurd_numbers_do_no_harm() {
    for has_segments in [true, false] {
        let directory = tempdir().unwrap();
        let mut story = Story::new(&directory.path().join("t.pscope"), gpu());
        for (address, bytes) in [(8, u64::MAX), (16, 0), (u64::MAX - 9, u64::MAX), (u64::MAX, 5)] {
            if has_segments {
                story.event(Kind::SegmentReserved, Flags::EXPANDABLE, address, bytes);
            }
            story.allocate(address, bytes / 4);
            story.allocate(address - 1, bytes);
        }
        story.finish();
        blocks(&directory, "--at end -o map.svg").exits(0);
        blocks(&directory, "--at end --list all").exits(0);
        poolscope(&directory, ["top", "t.pscope", "--since", "1"]).exits(0);
    }
}

#[test]
fn real_snapshots_have_their_known_free_blocks() {
    let (mut ends, mut failures) = (0, 0);
    for Known { path: file, answers: figures } in known("snapshots/") {
        for (pool, figures) in figures["pools"].as_object().into_iter().flatten() {
            let Some(largest) = figures.get("final_largest_free_bytes") else { continue };
            let at = |moment: &str| {
                let args = ["blocks", &file, "--pool", pool, "--at", moment, "--json"];
                poolscope(own_data(), args).exits(0).json()
            };
            let end = at("end");
            assert_eq!(&end["largest_free_bytes"], largest, "{file}");
            assert_eq!(end["allocated_bytes"], figures["final_allocated_bytes"], "{file}");
            assert_eq!(end["reserved_bytes"], figures["final_reserved_bytes"], "{file}");
            assert_eq!(end["free_is_estimated"], false, "{file}");
            ends += 1;
            for (number, known) in (1..).zip(figures["at_ooms"].as_array().unwrap()) {
                let found = at(&format!("oom:{number}"));
                assert_eq!(found["failed_request_bytes"], known["request_bytes"], "{file}");
                for key in ["allocated_bytes", "reserved_bytes", "largest_free_bytes"] {
                    assert_eq!(found[key], known[key], "{file}: {key}");
                }
                failures += 1;
            }
        }
    }
    assert!(ends >= 4 && failures >= 2, "{ends} ends, {failures} failures");
}
