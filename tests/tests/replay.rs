//! `replay` and `why` on public traces with known answers.

use std::path::Path;

use poolscope_tests::{Outcome, poolscope, public_data};
use serde_json::Value;

fn expected(data: &Path) -> serde_json::Map<String, Value> {
    serde_json::from_slice(&std::fs::read(data.join("expected.json")).unwrap()).unwrap()
}

fn replay<'a>(data: &Path, file: &'a str, confs: impl IntoIterator<Item = &'a str>) -> Outcome {
    let confs = confs.into_iter().flat_map(|conf| ["--conf", conf]);
    poolscope(data, ["replay", file, "--json", "--quick"].into_iter().chain(confs))
}

#[test]
fn the_model_places_every_allocation_of_real_histories() {
    let Some(data) = public_data() else { return };
    for (file, answers) in expected(&data).iter().filter(|(file, _)| file.starts_with("snapshots"))
    {
        let fidelity = &replay(&data, file, ["default"]).exits(0).json()["fidelity"];
        let allocations = answers["pools"]["gpu:0"]["allocations"].as_u64().unwrap();
        assert_eq!(fidelity["allocations"], allocations, "{file}");
        // That ring begins with blocks whose sizes, and segments whose ages, can only be guessed.
        let least =
            if file.contains("ring") { (allocations * 99).div_ceil(100) } else { allocations };
        assert!(fidelity["matched"].as_u64().unwrap() >= least, "{file}: {fidelity}");
    }
}

#[test]
fn other_settings_do_what_they_do_in_the_real_allocator() {
    let Some(data) = public_data() else { return };
    let mut checked = 0;
    for (file, answers) in &expected(&data) {
        for (question, key) in
            [("replayed_peak_reserved_bytes", "peak_reserved_bytes"), ("fits", "fits")]
        {
            let Some(answers) = answers[question].as_object() else { continue };
            let found = replay(&data, file, answers.keys().map(String::as_str)).exits(0).json();
            for result in found["results"].as_array().unwrap() {
                assert_eq!(
                    result[key],
                    answers[result["conf"].as_str().unwrap()],
                    "{file}: {result}"
                );
                checked += 1;
            }
        }
    }
    assert_eq!(checked, 20);
}

#[test]
fn why_tells_fragmentation_from_exhaustion() {
    let Some(data) = public_data() else { return };
    for (cause, fixes) in [("fragmented", &["expandable_segments:True"][..]), ("exhausted", &[])] {
        let file = format!("snapshots/made-oom-{cause}.pickle");
        let answers = &expected(&data)[&file];
        let oom = &poolscope(&data, ["why", &file, "--json"]).exits(0).json()["ooms"][0];
        for (key, value) in answers["pools"]["gpu:0"]["at_ooms"][0].as_object().unwrap() {
            assert_eq!(&oom[key], value, "{file}: {key}");
        }
        assert_eq!(
            (&oom["cause"], &oom["capacity_bytes"]),
            (&cause.into(), &answers["capacity_bytes"])
        );
        let confs: Vec<_> =
            oom["fixes"].as_array().unwrap().iter().map(|fix| &fix["conf"]).collect();
        assert_eq!(confs, fixes);
    }
}

#[test]
fn the_search_ranks_the_fix_first_and_draws_it() {
    let Some(data) = public_data() else { return };
    let (file, out) =
        (data.join("snapshots/made-oom-fragmented.pickle"), tempfile::tempdir().unwrap());
    let found = poolscope(&out, ["replay", file.to_str().unwrap(), "--json", "-o", "curves.svg"])
        .exits(0)
        .json();
    let best = &found["results"][0];
    assert_eq!((&best["conf"], &best["fits"]), (&"expandable_segments:True".into(), &true.into()));
    let smallest = best["smallest_capacity_bytes"].as_u64().unwrap();
    for (capacity, fits) in [(smallest, true), (smallest - (2 << 20), false)] {
        let args = [
            "replay",
            file.to_str().unwrap(),
            "--json",
            "--quick",
            "--conf",
            "expandable_segments:True",
            "--capacity",
            &capacity.to_string(),
        ];
        assert_eq!(poolscope(&out, args).exits(0).json()["results"][0]["fits"], fits);
    }
    assert!(
        std::fs::read_to_string(out.path().join("curves.svg"))
            .unwrap()
            .contains("expandable_segments:True")
    );
}

#[test]
fn profiler_traces_replay_with_less_trust() {
    let Some(data) = public_data() else { return };
    for file in ["profiler/h100-bert.json.gz", "profiler/mi300-bert.json.gz"] {
        let found = replay(&data, file, ["default"]).exits(0).json();
        assert_ne!(found["fidelity"]["trust"], "high");
        let recorded = &expected(&data)[file]["pools"]["gpu:0"];
        assert_eq!(found["fidelity"]["allocations"], recorded["allocations"]);
        assert_eq!(found["recorded_peak_reserved_bytes"], recorded["peak_reserved_bytes"]);
    }
}

#[test]
fn what_cannot_be_replayed_is_refused_with_a_reason() {
    let Some(data) = public_data() else { return };
    let train = "snapshots/complete-train.pickle";
    replay(&data, train, ["max_split_size:64"]).exits(2).remarks("the settings are");
    replay(&data, train, ["per_process_memory_fraction:0.5"]).exits(2).remarks("--capacity");
    poolscope(&data, ["replay", train, "--capacity", "24"]).exits(2).remarks("with its unit");
    replay(&data, "profiler/cpu-only.json", []).exits(2).remarks("not PyTorch's caching allocator");
    replay(&data, "profiler/v100-2021-old.json.gz", []).exits(2).remarks("no block addresses");
    poolscope(&data, ["why", train, "--failure", "1"]).exits(2).remarks("no failure 1");
    let small = poolscope(&data, ["replay", train, "--quick", "--capacity", "100MiB"]).exits(0);
    assert!(small.stdout.contains("No setting can fit"));
}
