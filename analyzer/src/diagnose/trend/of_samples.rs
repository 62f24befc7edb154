//! Makes a series of the samples of the system.

use poolscope_schema::note::Sample;

use super::series::{Row, Series};
use super::stretches::{By, Stretches};
use crate::scan::Filter;
use crate::trace::Trace;
use crate::{Error, Result};

/// Which of a trace's figures to judge, as a bare series, in place of a pool's live bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Reserved,
    Rss,
    Cgroup,
    Machine,
    /// The memory in use on the fullest GPU.
    Device,
}

impl Measure {
    pub(super) fn name(self) -> &'static str {
        match self {
            Measure::Reserved => "reserved",
            Measure::Rss => "RSS",
            Measure::Cgroup => "cgroup memory",
            Measure::Machine => "machine memory",
            Measure::Device => "device memory",
        }
    }

    /// A sample's value and limit. `device` picks a GPU.
    fn read(self, sample: &Sample, device: Option<u32>) -> Option<(u64, Option<u64>)> {
        let limits = [sample.cgroup_limit_bytes, sample.machine_total_bytes];
        let limit = limits.into_iter().flatten().min();
        match self {
            Measure::Reserved => None,
            Measure::Rss => Some((sample.rss_bytes?, limit)),
            Measure::Cgroup => Some((sample.cgroup_used_bytes?, limit)),
            Measure::Machine => Some((sample.machine_used_bytes?, sample.machine_total_bytes)),
            Measure::Device => {
                let devices = sample.devices.iter().filter(|d| device.is_none_or(|i| i == d.index));
                devices.map(|device| (device.used_bytes, Some(device.total_bytes))).max()
            }
        }
    }
}

/// Timed values in order of time, and the last limit that came with one.
pub(super) struct Readings {
    pub values: Vec<(u64, u64)>,
    pub limit_bytes: Option<u64>,
}

impl Readings {
    pub fn of(trace: &Trace, measure: Measure, device: Option<u32>, filter: &Filter) -> Readings {
        let mut readings = Readings { values: Vec::new(), limit_bytes: None };
        for (at, sample) in trace.meta().samples.iter().filter(|(at, _)| filter.matches_note(at)) {
            if let Some((time_us, (bytes, limit))) = at.time_us.zip(measure.read(sample, device)) {
                readings.values.push((time_us, bytes));
                readings.limit_bytes = limit.or(readings.limit_bytes);
            }
        }
        readings.values.sort_by_key(|value| value.0);
        readings
    }

    pub fn highest(&self, time_us: Option<&std::ops::Range<u64>>) -> Option<u64> {
        let index = |time_us| self.values.partition_point(|value| value.0 < time_us);
        let within = self.values.get(index(time_us?.start)..index(time_us?.end))?;
        within.iter().map(|value| value.1).max()
    }
}

impl Series {
    /// The samples of one measure, or of the first that the trace has: each a point, unless `by`
    /// says otherwise.
    pub fn of_samples(
        trace: &Trace,
        measure: Option<Measure>,
        by: &By,
        filter: &Filter,
    ) -> Result<Series> {
        let usual = [Measure::Rss, Measure::Cgroup, Measure::Machine, Measure::Device];
        let wanted = usual.into_iter().filter(|&one| measure.is_none_or(|own| own == one));
        let mut found = wanted.map(|one| (one, Readings::of(trace, one, None, filter)));
        let (measure, readings) =
            found.find(|found| !found.1.values.is_empty()).ok_or_else(|| {
                let needed = measure.map_or("events, samples or series".to_owned(), |measure| {
                    format!("samples of {}", measure.name())
                });
                Error::lacks(
                    trace.path(),
                    needed,
                    "`poolscope record` samples memory twice a second",
                )
            })?;
        let has_steps = trace.meta().step_count() >= 2;
        let row =
            |label, time_us, peak_bytes| Row { label, time_us, peak_bytes, ..Default::default() };
        let (point, each, rows) = if *by == By::Auto && !has_steps {
            let values = readings.values.iter().enumerate();
            let rows =
                values.map(|(index, &(time, bytes))| row(index.to_string(), Some(time), bytes));
            ("sample", "sample".to_owned(), rows.collect())
        } else {
            let stretches = Stretches::of(trace, by, filter)?;
            let rows = stretches.all.into_iter().filter_map(|stretch| {
                let peak_bytes = readings.highest(stretch.time_us.as_ref())?;
                Some(row(stretch.label, stretch.time_us.map(|times| times.start), peak_bytes))
            });
            (stretches.noun, stretches.description, rows.collect())
        };
        let name = format!("{} of each {each}", measure.name());
        Ok(Series { name, point, rows, limit_bytes: readings.limit_bytes, ..Default::default() })
    }
}
