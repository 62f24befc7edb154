//! `replay` and `why`, against what PyTorch's real allocator did.

use poolscope_schema::{Body, TraceWriter};
use poolscope_tests::imported::import;
use poolscope_tests::known::{Known, known, own_data, own_snapshot};
use poolscope_tests::{Outcome, poolscope, public_data};

fn replay<'a>(file: &'a str, confs: impl IntoIterator<Item = &'a str>) -> Outcome {
    let confs = confs.into_iter().flat_map(|conf| ["--conf", conf]);
    poolscope(own_data(), ["replay", file, "--json", "--quick"].into_iter().chain(confs))
}

#[test]
fn the_model_places_every_allocation_of_real_histories() {
    for Known { path, answers } in known("snapshots/") {
        let fidelity = &replay(&path, ["default"]).exits(0).json()["fidelity"];
        let allocations = answers["pools"]["gpu:0"]["allocations"].as_u64().unwrap();
        assert_eq!(fidelity["allocations"], allocations, "{path}");
        // A ring begins with blocks whose sizes, and segments whose ages, can only be guessed.
        let is_ring = path.rsplit('/').next().unwrap().contains("ring");
        let least = if is_ring { (allocations * 99).div_ceil(100) } else { allocations };
        assert!(fidelity["matched"].as_u64().unwrap() >= least, "{path}: {fidelity}");
    }
}

#[test]
fn other_settings_do_what_they_do_in_the_real_allocator() {
    let mut checked = 0;
    for Known { path, answers } in known("snapshots/") {
        for (question, key) in
            [("replayed_peak_reserved_bytes", "peak_reserved_bytes"), ("fits", "fits")]
        {
            let Some(answers) = answers[question].as_object() else { continue };
            let found = replay(&path, answers.keys().map(String::as_str)).exits(0).json();
            for result in found["results"].as_array().unwrap() {
                let conf = result["conf"].as_str().unwrap();
                assert_eq!(result[key], answers[conf], "{path}: {result}");
                checked += 1;
            }
        }
    }
    assert!(checked >= 12, "{checked}");
}

#[test]
fn why_tells_fragmentation_from_exhaustion() {
    for (cause, fixes) in [("fragmented", &["expandable_segments:True"][..]), ("exhausted", &[])] {
        for Known { path, answers } in known(&format!("oom-{cause}")) {
            let oom = &poolscope(own_data(), ["why", &path, "--json"]).exits(0).json()["ooms"][0];
            for (key, value) in answers["pools"]["gpu:0"]["at_ooms"][0].as_object().unwrap() {
                assert_eq!(&oom[key], value, "{path}: {key}");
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
}

#[test]
fn the_search_ranks_the_fix_first_and_draws_it() {
    let (file, out) = (own_snapshot("oom-fragmented"), tempfile::tempdir().unwrap());
    let found = poolscope(&out, ["replay", &file, "--json", "-o", "curves.svg"]).exits(0).json();
    let best = &found["results"][0];
    assert_eq!((&best["conf"], &best["fits"]), (&"expandable_segments:True".into(), &true.into()));
    let smallest = best["smallest_capacity_bytes"].as_u64().unwrap();
    for (capacity, fits) in [(smallest, true), (smallest - (2 << 20), false)] {
        let args = [
            "replay",
            &file,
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
    let names = ["profiler/step", "h100-bert", "mi300-bert"];
    let is_wanted = |file: &Known| names.iter().any(|name| file.path.contains(name));
    for Known { path, answers } in known("profiler/").into_iter().filter(is_wanted) {
        let found = replay(&path, ["default"]).exits(0).json();
        assert_ne!(found["fidelity"]["trust"], "high");
        let recorded = &answers["pools"]["gpu:0"];
        assert_eq!(found["fidelity"]["allocations"], recorded["allocations"]);
        assert_eq!(found["recorded_peak_reserved_bytes"], recorded["peak_reserved_bytes"]);
    }
}

#[test]
fn what_cannot_be_replayed_is_refused_with_a_reason() {
    let (data, train) = (own_data(), &*own_snapshot("train"));
    replay(train, ["max_split_size:64"]).exits(2).remarks("the settings are");
    replay(train, ["per_process_memory_fraction:0.5"]).exits(2).remarks("--capacity");
    poolscope(&data, ["replay", train, "--capacity", "24"]).exits(2).remarks("with its unit");
    replay("../format-1/finished.pscope", []).exits(2).remarks("not PyTorch's caching allocator");
    poolscope(&data, ["why", train, "--failure", "1"]).exits(2).remarks("no failure 1");
    let small = poolscope(&data, ["replay", train, "--quick", "--capacity", "100MiB"]).exits(0);
    assert!(small.stdout.contains("No setting can fit"));
}

/// `why` and `replay` on the fragmented snapshot, as if this PyTorch had been recorded with these
/// variables. Returns the first fix's line, all the settings that were tried, and the remarks.
fn advised(versions: &[(&str, &str)], variables: &[(&str, &str)]) -> (String, String, String) {
    let owned = |pairs: &[(&str, &str)]| pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect();
    let mut contents = import(std::fs::read(own_snapshot("oom-fragmented")).unwrap(), &[]);
    let mut writer = TraceWriter::new(Vec::new());
    for note in &mut contents.notes {
        match &mut note.body {
            Body::Process(own) => {
                (own.versions, own.environment) = (owned(versions), owned(variables))
            }
            Body::Pool(pool) => pool.settings.clear(),
            _ => {}
        }
        writer.note(note).unwrap();
    }
    contents.events.iter().for_each(|event| writer.event(event).unwrap());
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("job.pscope"), writer.finish().unwrap()).unwrap();
    let why = poolscope(&directory, ["why", "job.pscope", "--json"]).exits(0);
    let line = why.json()["ooms"][0]["fixes"][0]["line"].as_str().unwrap_or_default().to_owned();
    let tried = poolscope(&directory, ["replay", "job.pscope", "--json", "--quick"]).exits(0);
    (line, tried.json()["results"].to_string(), why.stderr)
}

#[test]
fn a_fix_has_only_keys_that_the_jobs_pytorch_accepts() {
    let (old, new) = (("pytorch", "2.5.1+cu121"), ("pytorch", "2.10.0"));
    let pinned = [("PYTORCH_CUDA_ALLOC_CONF", "pinned_num_register_threads:4")];
    let (line, tried, _) = advised(&[old], &pinned);
    let expected = "expandable_segments:True,pinned_num_register_threads:4";
    assert_eq!(line, format!("export PYTORCH_CUDA_ALLOC_CONF={expected}"));
    assert!(!tried.contains("max_non_split_rounding_mb") && !tried.contains("fraction"), "{tried}");
    let (_, tried, _) = advised(&[new, ("os", "Windows")], &[]);
    assert!(
        tried.contains("max_non_split_rounding_mb") && !tried.contains("expandable"),
        "{tried}"
    );
}

#[test]
fn a_variable_that_the_jobs_pytorch_ignores_is_not_believed() {
    let common = [("PYTORCH_ALLOC_CONF", "expandable_segments:True")];
    let (line, _, remarks) = advised(&[("pytorch", "2.9.1")], &common);
    assert_eq!(line, "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True");
    assert!(remarks.contains("PyTorch 2.9.1 ignored PYTORCH_ALLOC_CONF"), "{remarks}");
}

#[test]
fn every_key_that_pytorch_takes_is_accepted() {
    let keys = "backend:native,release_lock_on_cudamalloc:True,release_lock_on_hipmalloc:True,\
        pinned_use_cuda_host_register:True,pinned_use_background_threads:True,\
        pinned_reserve_segment_size_mb:64,graph_capture_record_stream_reuse:True,\
        throw_on_cudamalloc_oom:True,expandable_segments_reserve:2,large_segment_size_mb:20";
    let results = &replay(&own_snapshot("train"), [keys, "default"]).exits(0).json()["results"];
    assert_eq!(results[0]["peak_reserved_bytes"], results[1]["peak_reserved_bytes"]);
}

#[test]
fn a_public_trace_without_addresses_is_refused() {
    let Some(data) = public_data() else { return };
    let old = ["replay", "profiler/v100-2021-old.json.gz"];
    poolscope(data, old).exits(2).remarks("no block addresses");
}
