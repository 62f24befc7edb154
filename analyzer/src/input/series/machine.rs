//! The system-sample CSV, whose rows are also samples of the machine. Its GB are 10^9 bytes.

use poolscope_schema::Body;
use poolscope_schema::note::Sample;

use super::columns::SizeColumn;
use crate::input::fault::Result;
use crate::input::sink::{Sink, clipped};
use crate::input::text::{Row, Table};
use crate::units;

struct Reading {
    rss: Option<u64>,
    used: Option<u64>,
    available: Option<u64>,
    marker: String,
}

pub struct Machine {
    used: SizeColumn,
    available: SizeColumn,
    percent: Option<usize>,
    /// `poolscope table --samples` can add it.
    rss: Option<SizeColumn>,
    samples: Vec<Reading>,
    /// The sums of the available bytes, and of their share of the whole.
    available_sums: (f64, f64),
}

impl Machine {
    pub fn find(table: &Table) -> Option<Machine> {
        table.find("time_s")?;
        let column = |name| Some(SizeColumn::new(table, table.find(name)?, 1000));
        Some(Machine {
            used: column("used_gb")?,
            available: column("available_gb")?,
            percent: table.find("percent"),
            rss: column("rss_bytes"),
            samples: Vec::new(),
            available_sums: (0.0, 0.0),
        })
    }

    /// False for the samples of a process alone.
    pub fn has_used(&self, table: &Table) -> bool {
        self.rss.is_none() || table.sample().iter().any(|row| !row.cell(self.used.index).is_empty())
    }

    pub fn add(&mut self, table: &Table, row: &Row, marker: Option<usize>) -> Result<()> {
        let marker = marker.map(|column| clipped(row.cell(column))).unwrap_or_default();
        let (used, available) = (self.used.read(table, row)?, self.available.read(table, row)?);
        let percent = self.percent.map(|column| table.number(row, column)).transpose()?.flatten();
        if let Some((available, (percent, _))) = available.zip(percent) {
            self.available_sums.0 += available as f64;
            self.available_sums.1 += 1.0 - percent.to_f64() / 100.0;
        }
        let rss = self.rss.as_ref().map_or(Ok(None), |rss| rss.read(table, row))?;
        self.samples.push(Reading { rss, used, available, marker });
        Ok(())
    }

    /// `times` has the time of each row that was added.
    pub fn write(self, times: impl Iterator<Item = Option<u64>>, sink: &mut Sink) -> Result<()> {
        // The percentage is that of all memory which is not available.
        let (bytes, shares) = self.available_sums;
        let machine_total_bytes = (shares > 0.0).then(|| (bytes / shares) as u64);
        if let Some(total) = machine_total_bytes {
            let total = units::size(total);
            sink.remark(format!(
                "the machine's memory, about {total}, is inferred from `percent`"
            ))?;
        }
        for (Reading { rss, used, available, marker }, time_us) in
            self.samples.into_iter().zip(times)
        {
            for name in marker.split(';').map(str::trim).filter(|name| !name.is_empty()) {
                sink.timed_note(time_us, None, Body::Mark { name: name.to_owned() })?;
            }
            let sample = Sample {
                rss_bytes: rss,
                machine_used_bytes: used,
                machine_available_bytes: available,
                machine_total_bytes,
                ..Default::default()
            };
            sink.timed_note(time_us, None, Body::Sample(Box::new(sample)))?;
        }
        Ok(())
    }
}
