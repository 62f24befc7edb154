//! Real files, against the figures of PyTorch itself or of a separate reference program.

use poolscope_tests::known::{Known, known, own_data};
use poolscope_tests::poolscope;

/// The tests of `blocks` check the first two. The third tells how exact the peaks can be.
const NOT_IN_SUMMARY: [&str; 3] = ["final_largest_free_bytes", "at_ooms", "inferred_blocks"];

#[test]
fn summaries_match_the_reference() {
    let data = own_data();
    for Known { path: file, answers: expected } in known("") {
        let summary = poolscope(&data, ["summary", "--json", &file]).exits(0).json();
        let (found, expected) = (&summary["traces"][0], expected["pools"].as_object().unwrap());
        let pools = found["pools"].as_array().unwrap();
        assert_eq!((pools.len(), &found["lost_events"]), (expected.len(), &0.into()), "{file}");
        for (name, figures) in expected {
            let pool = pools.iter().find(|pool| pool["name"] == **name).unwrap();
            let is_inferred = figures["inferred_blocks"].as_u64() > Some(0);
            let figures = figures.as_object().unwrap().iter();
            for (key, figure) in figures.filter(|(key, _)| !NOT_IN_SUMMARY.contains(&key.as_str()))
            {
                let (found, figure) = (pool[key].as_u64().unwrap(), figure.as_u64().unwrap());
                let may_differ =
                    is_inferred && ["peak_allocated_bytes", "peak_active_bytes"].contains(&&**key);
                let allowed = if may_differ { figure / 500 } else { 0 };
                assert!(
                    found.abs_diff(figure) <= allowed,
                    "{file} {name} {key}: {found}, not {figure}"
                );
            }
        }
    }
}

#[test]
fn a_converted_file_has_the_same_summary() {
    let data = own_data();
    let directory = tempfile::tempdir().unwrap();
    let copy = directory.path().join("copy.pscope");
    let copy = copy.to_str().unwrap();
    for Known { path, .. } in known("ring").into_iter().chain(known("profiler/")) {
        let file = path.as_str();
        poolscope(&data, ["convert", file, "-o", copy]).exits(0);
        let summary = |path| poolscope(&data, ["summary", "--json", path]).exits(0).json();
        let [original, converted] =
            [file, copy].map(|path| summary(path)["traces"][0]["pools"].take());
        assert!(original[0]["allocations"].as_u64() > Some(0));
        assert_eq!(original, converted);
        std::fs::remove_file(copy).unwrap();
    }
}
