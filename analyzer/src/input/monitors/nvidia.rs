//! The boxed table that `nvidia-smi` prints by default, and the report of `nvidia-smi -q`.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::Monitor;
use crate::input::series::table::Dialect;
use crate::input::text::{dates, pattern};

/// `|   0  NVIDIA A100   On | 00000000:E3:00.0 Off |`. The GPU's memory is on the next line.
static GPU: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\|\s*(\d+)\s[^|]*\|\s*[0-9a-f]+:[0-9a-f]+:"));
/// `|  0    2   0   1  |`: a part of a GPU that is split with MIG. Its memory is on the same line.
static SLICE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\|\s*(\d+)\s+\d+\s+\d+\s+(\d+)\s*\|"));
static MEMORY: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\|\s*(\d+\s?[MG]i?B)\s*/\s*(\d+\s?[MG]i?B)"));

#[derive(Default)]
pub struct Report {
    time: String,
    /// The GPU whose memory comes next.
    gpu: Option<String>,
    /// In `nvidia-smi -q`: how many GPUs this round has had, and the latest one's total.
    gpus_in_round: u32,
    total: String,
}

impl Report {
    pub fn find(head: &[String]) -> Option<Report> {
        let mut trial = Report::default();
        head.iter().any(|line| trial.read(line).is_some()).then(Report::default)
    }

    fn read_box(&mut self, line: &str) -> Option<Vec<String>> {
        if let Some(found) = SLICE.captures(line) {
            self.gpu = Some(format!("GPU {} MIG {}", &found[1], &found[2]));
        } else if let Some(found) = GPU.captures(line) {
            self.gpu = Some(found[1].to_owned());
        }
        self.gpu.as_ref()?;
        let memory = MEMORY.captures(line)?;
        Some(vec![self.time.clone(), self.gpu.take()?, memory[1].to_owned(), memory[2].to_owned()])
    }

    fn read_query(&mut self, line: &str) -> Option<Vec<String>> {
        let (key, value) =
            line.split_once(':').map_or((line, ""), |(key, value)| (key.trim(), value.trim()));
        match key.to_lowercase().as_str() {
            "attached gpus" => self.gpus_in_round = 0,
            "fb memory usage" => {
                self.gpu = Some(self.gpus_in_round.to_string());
                self.gpus_in_round = self.gpus_in_round.saturating_add(1);
            }
            "total" => value.clone_into(&mut self.total),
            "used" => {
                return Some(vec![
                    self.time.clone(),
                    self.gpu.take()?,
                    value.to_owned(),
                    self.total.clone(),
                ]);
            }
            _ => {}
        }
        None
    }
}

impl Monitor for Report {
    fn dialect(&self) -> Dialect {
        Dialect::monitor("nvidia-smi", "memory.used")
    }

    fn columns(&self) -> Vec<(String, &'static str)> {
        let columns =
            [("timestamp", ""), ("index", ""), ("memory.used", "MiB"), ("memory.total", "MiB")];
        columns.map(|(name, unit)| (name.to_owned(), unit)).into()
    }

    fn read(&mut self, line: &str) -> Option<Vec<String>> {
        let line = line.trim();
        if line.starts_with('|') {
            return self.read_box(line);
        }
        // `nvidia-smi -q` also says when a GPU's firmware was last written.
        let is_now = |place: &std::ops::Range<usize>| {
            !line[..place.start].contains(" :") || line.to_lowercase().starts_with("timestamp")
        };
        if let Some(place) = dates::find(line).filter(is_now) {
            line[place].clone_into(&mut self.time);
        }
        self.read_query(line)
    }
}
