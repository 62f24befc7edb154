//! Many traces side by side: which ranks of a job stand out.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::TraceSummary;
use crate::analysis::outcome::Weight;
use crate::analysis::process::run_peak;
use crate::analysis::unseen::Blind;

/// An outlier's peak is this share away from the median rank's,
const LEAST_SHARE: f64 = 0.05;
/// and this many times as far from it as ranks usually are.
const LEAST_SPREADS: u64 = 5;

/// What `summary` reports. `check` and `diff` read it back.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Runs {
    pub traces: Vec<TraceSummary>,
    /// Farthest first.
    #[serde(skip_deserializing)]
    pub outliers: Vec<Outlier>,
    /// One for each run of several processes on one host.
    #[serde(skip_deserializing)]
    pub totals: Vec<RunTotal>,
    /// Of all the traces together.
    #[serde(skip_deserializing)]
    pub unseen: Vec<Blind>,
    /// Those that selected the events, in words.
    pub filters: Option<String>,
}

/// The most that the processes of a run held at once. A page that they shared counts once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct RunTotal {
    /// The run's directory.
    pub path: String,
    pub host: Option<String>,
    pub processes: usize,
    pub peak_resident_bytes: u64,
}

/// A rank whose peak of allocated stands apart from those of its job's other ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Outlier {
    pub path: String,
    pub rank: u32,
    pub peak_allocated_bytes: u64,
    pub median_bytes: u64,
    /// How many ranks the job has.
    pub ranks: usize,
}

impl Runs {
    pub fn new(traces: Vec<TraceSummary>) -> Runs {
        let mut outliers: Vec<Outlier> = jobs(&traces).iter().flat_map(outliers_of).collect();
        outliers
            .sort_by_key(|o| std::cmp::Reverse(o.peak_allocated_bytes.abs_diff(o.median_bytes)));
        let mut unseen = Vec::new();
        traces.iter().flat_map(|own| &own.unseen).for_each(|own| own.clone().add_to(&mut unseen));
        Runs { totals: totals(&traces), traces, outliers, unseen, filters: None }
    }
}

fn totals(traces: &[TraceSummary]) -> Vec<RunTotal> {
    let mut runs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for trace in traces {
        let directory = Path::new(&trace.path).parent().unwrap_or(Path::new(""));
        runs.entry((directory, &trace.host)).or_default().extend(trace.footprint.clone());
    }
    let several = runs.into_iter().filter(|(_, footprints)| footprints.len() > 1);
    let totals = several.filter_map(|((directory, host), footprints)| {
        Some(RunTotal {
            path: directory.display().to_string(),
            host: host.clone(),
            processes: footprints.len(),
            peak_resident_bytes: run_peak(&footprints)?,
        })
    });
    totals.collect()
}

/// By rank: its weightiest pool, and the trace that has it. A rank's helper processes share its number.
type Job<'a> = BTreeMap<u32, (Weight, &'a str)>;

/// A job may be recorded in parts, host by host. So all ranks are of one job, unless a rank occurs
/// in two recordings.
fn jobs(traces: &[TraceSummary]) -> Vec<Job<'_>> {
    let mut recordings: BTreeMap<_, Job> = BTreeMap::new();
    for trace in traces {
        let weight = trace.main_pool().and_then(|pool| trace.weight(pool));
        if let Some((rank, weight)) = trace.rank.zip(weight) {
            let job =
                recordings.entry((Path::new(&trace.path).parent(), &trace.run_id)).or_default();
            let own = job.entry(rank).or_insert((weight, &trace.path));
            *own = (*own).max((weight, &trace.path));
        }
    }
    let joined: Job = recordings.values().flatten().map(|(&rank, &own)| (rank, own)).collect();
    if joined.len() == recordings.values().map(Job::len).sum::<usize>() {
        return vec![joined];
    }
    recordings.into_values().collect()
}

fn outliers_of(job: &Job) -> Vec<Outlier> {
    let peaks: Vec<u64> = job.values().map(|(weight, _)| weight.peak_bytes).collect();
    let Some((median_bytes, apart)) = stand_apart(&peaks) else { return Vec::new() };
    let outlier = |(&rank, &(weight, path)): (&u32, &(Weight, &str))| Outlier {
        path: path.to_owned(),
        rank,
        peak_allocated_bytes: weight.peak_bytes,
        median_bytes,
        ranks: job.len(),
    };
    job.iter().zip(apart).filter(|(_, apart)| *apart).map(|(rank, _)| outlier(rank)).collect()
}

/// The median of `peaks`, and for each whether it is an outlier. `None` for fewer than three, of
/// which none can be called the odd one.
pub fn stand_apart(peaks: &[u64]) -> Option<(u64, Vec<bool>)> {
    let median = |mut values: Vec<u64>| {
        values.sort_unstable();
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    };
    let middle = (peaks.len() >= 3).then(|| median(peaks.to_vec()))?;
    let distances: Vec<u64> = peaks.iter().map(|peak| peak.abs_diff(middle)).collect();
    let usual = median(distances.clone()).saturating_mul(LEAST_SPREADS);
    let limit = usual.max((middle as f64 * LEAST_SHARE) as u64);
    Some((middle, distances.into_iter().map(|distance| distance > limit).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peak_far_from_the_rest_stands_apart() {
        let apart = |peaks: &[u64]| stand_apart(peaks).map(|(_, apart)| apart);
        assert_eq!(apart(&[100, 101, 140, 99]), Some(vec![false, false, true, false]));
        assert_eq!(apart(&[100, 100, 103]), Some(vec![false; 3]));
        assert_eq!(apart(&[100, 120, 140, 160, 180]), Some(vec![false; 5]));
        assert_eq!(apart(&[100, 900]), None);
    }
}
