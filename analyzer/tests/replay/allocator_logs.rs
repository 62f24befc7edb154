//! The model against logs of every decision that PyTorch's real allocator made.

use std::io::Read;
use std::path::{Path, PathBuf};

use poolscope::replay::caching::{Caching, DriverCall, MIB, Settings, TieBreak};
use poolscope::replay::policy::{Device, Lane, Policy, Request};

/// Runs a log's commands through the model, and writes the log that the model gives.
fn model_log(log: &str) -> Vec<String> {
    let header =
        |key: &str| log.lines().find_map(|line| line.strip_prefix("# ")?.strip_prefix(key));
    let mut settings: Settings = header("conf").unwrap().parse().unwrap();
    settings.memory_fraction = header("memory_fraction ").map(|share| share.parse().unwrap());
    let capacity = header("capacity_mib ").unwrap().parse::<u64>().unwrap() * MIB;
    let old = header("torch ") == Some("2.11");
    let mut model =
        Caching::new(settings, if old { TieBreak::LowestAddress } else { TieBreak::OldestSegment });
    model.set_device(Device::of(capacity), 0);
    model.take_journal();

    let (mut lines, mut streams, mut requests) = (Vec::new(), Vec::new(), Vec::new());
    for command in log.lines().filter(|line| !line.starts_with([' ', '#'])) {
        let numbers: Vec<u64> = command.split(' ').skip(1).map(|n| n.parse().unwrap()).collect();
        let mut outcome = Vec::new();
        match numbers[..] {
            [id, size_bytes, stream] => {
                if !streams.contains(&stream) {
                    streams.push(stream);
                    model.add_lane(Lane { stream, private_pool: None });
                }
                let lane = streams.iter().position(|&other| other == stream).unwrap() as u16;
                requests.resize(id as usize + 1, (0, 0));
                requests[id as usize] = (size_bytes, stream);
                model.allocate(id as u32, Request { size_bytes, lane });
                outcome.push(match model.block(id as u32) {
                    Some((address, _)) => ("alloc", address, size_bytes, stream),
                    None => {
                        let free = capacity - model.usage().reserved_bytes;
                        ("oom", free, model.settings().round(size_bytes), stream)
                    }
                });
            }
            [id] => {
                if let Some((address, _)) = model.block(id as u32) {
                    let (size_bytes, stream) = requests[id as usize];
                    let actions = ["free_requested", "free_completed"];
                    outcome.extend(actions.map(|action| (action, address, size_bytes, stream)));
                }
                model.free(id as u32);
            }
            _ => model.empty_cache(),
        }
        let calls = model.take_journal().into_iter().map(|call| {
            let (actions, extent) = match call {
                DriverCall::Reserve(extent) => (["segment_alloc", "segment_map"], extent),
                DriverCall::Release(extent) => (["segment_free", "segment_unmap"], extent),
            };
            let action = actions[usize::from(extent.expandable)];
            (action, extent.address, extent.size_bytes, streams[usize::from(extent.lane)])
        });
        lines.push(command.to_owned());
        lines.extend(calls.chain(outcome).map(|(action, address, bytes, stream)| {
            format!("  {action} {address:#x} {bytes} {stream}")
        }));
        let usage = model.usage();
        lines.push(format!("  = {} {}", usage.allocated_bytes, usage.reserved_bytes));
    }
    lines
}

fn check(path: &Path) {
    let mut log = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap())
        .read_to_string(&mut log)
        .unwrap();
    let real: Vec<&str> = log.lines().filter(|line| !line.starts_with('#')).collect();
    let model = model_log(&log);
    for (number, (model, real)) in model.iter().zip(&real).enumerate() {
        assert_eq!(model, real, "{}, line {number} after the header", path.display());
    }
    assert_eq!(model.len(), real.len());
}

#[test]
fn the_model_makes_every_decision_of_the_real_allocator() {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data");
    for data in [own].into_iter().chain(std::env::var_os("POOLSCOPE_TEST_DATA").map(PathBuf::from))
    {
        let logs = std::fs::read_dir(data.join("allocator")).unwrap();
        assert!(logs.map(|entry| check(&entry.unwrap().path())).count() >= 7);
    }
}
