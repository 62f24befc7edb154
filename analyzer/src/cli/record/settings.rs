//! The options that `record` and `env` share.

use std::path::PathBuf;

use poolscope_recorder::{HeapMode, Options, Pools, Stacks, launch};

use crate::cli::context::Context;
use crate::{Error, Result, units};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The directory for the traces [default: a new one, poolscope-PROGRAM-N]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Which allocations carry a call stack: off, sampled or all
    #[arg(long, value_name = "MODE", default_value = "sampled")]
    stacks: Stacks,
    /// What to record: auto (malloc's heap, and PyTorch's tensors once they appear), heap,
    /// tensors, heap,tensors, or none (only samples and marks, with nothing preloaded)
    #[arg(long, value_name = "POOLS", default_value = "auto")]
    pools: Pools,
    /// How to record the heap: exact (every call), light (a sample, cheap enough to leave on), or
    /// auto (exact, and light once tensors appear)
    #[arg(long, value_name = "MODE", default_value = "auto")]
    heap: HeapMode,
    /// The mean distance between a light heap's samples [default: 512KiB; beside tensors, 64KiB or less]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    heap_interval: Option<u64>,
    /// Also keep the streams, request sizes and segments of PyTorch's GPU pools
    #[arg(long)]
    exact: bool,
    /// The most to keep on disk on each host. Past it, old events give way to an outline
    /// [default: 1GiB, or a quarter of --max-dir-size if that is less]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_size: Option<u64>,
    /// The most that all runs in the directory may take together. Runs that have ended are deleted
    /// to make room, the oldest clean ones first
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, requires = "output")]
    max_dir_size: Option<u64>,
    /// Leave a child unrecorded if its launcher clears the environment or changes LD_PRELOAD
    #[arg(long)]
    no_follow: bool,
    /// Describe the run. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
}

/// Labels are in every trace's first record, and in every process's environment.
const MAX_LABELS_BYTES: usize = 16 << 10;

fn parse_label(text: &str) -> std::result::Result<(String, String), &'static str> {
    let label =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((label.0.to_owned(), label.1.to_owned()))
}

impl Settings {
    pub fn records_pools(&self) -> bool {
        self.pools != Pools::None
    }

    pub fn asks_for_tensors(&self) -> bool {
        self.exact || matches!(self.pools, Pools::Tensors | Pools::HeapAndTensors)
    }

    fn check_heap(&self) -> Result<()> {
        let (least, most) = Options::HEAP_INTERVALS.into_inner();
        let is_asked_for = self.heap != HeapMode::Auto || self.heap_interval.is_some();
        let may_be_light = self.heap == HeapMode::Light
            || (self.heap, self.pools) == (HeapMode::Auto, Pools::Auto);
        match self.heap_interval {
            _ if is_asked_for && matches!(self.pools, Pools::Tensors | Pools::None) => {
                Err(Error::usage(
                    "--heap and --heap-interval are about the heap, which --pools leaves out",
                    "use --pools auto, heap or heap,tensors",
                ))
            }
            Some(_) if !may_be_light => {
                Err(Error::usage("an exact heap has no interval", "use --heap light"))
            }
            Some(bytes) if !(least..=most).contains(&bytes) => Err(Error::usage(
                format!("--heap-interval {} is out of range", units::size(bytes)),
                format!("give {} to {}", units::round_size(least), units::round_size(most)),
            )),
            _ => Ok(()),
        }
    }

    /// The budget of this run.
    fn max_bytes(&self) -> Result<u64> {
        let least = Options::LEAST_MAX_BYTES;
        for (option, bytes) in
            [("--max-size", self.max_size), ("--max-dir-size", self.max_dir_size)]
        {
            if let Some(bytes) = bytes.filter(|&bytes| bytes < least) {
                let message = format!("{option} {} leaves no room for a trace", units::size(bytes));
                return Err(Error::usage(
                    message,
                    format!("give at least {}", units::round_size(least)),
                ));
            }
        }
        let whole = self.max_dir_size.unwrap_or(u64::MAX);
        let bytes = self.max_size.unwrap_or((whole / 4).clamp(least, Options::DEFAULT_MAX_BYTES));
        if bytes > whole {
            let message = "--max-size, which is for one run, is larger than --max-dir-size";
            return Err(Error::usage(message, "lower --max-size, or leave it out"));
        }
        Ok(bytes)
    }

    /// Like [`Settings::options`], but it also deletes the runs that `--max-dir-size` has no room for.
    pub fn make_room(&self, name: &str, context: &Context) -> Result<Options> {
        let options = self.options(name)?;
        let (room, directory) = (launch::make_room(&options), options.directory.display());
        if room.deleted_runs > 0 {
            let unclean = match room.deleted_unclean_runs {
                0 => String::new(),
                count => format!(", of which {} had not ended cleanly", units::count(count)),
            };
            context.remark(format!(
                "to stay within --max-dir-size, deleted {} ({}) from {directory}{unclean}",
                units::counted(room.deleted_runs, "earlier run"),
                units::size(room.deleted_bytes)
            ));
        }
        if room.missing_bytes > 0 {
            context.warn(format!(
                "{directory} may exceed --max-dir-size by {}: its other runs are live, or cannot be deleted",
                units::size(room.missing_bytes)
            ));
        }
        Ok(options)
    }

    /// `name` goes into the name of the directory, if none was given.
    pub fn options(&self, name: &str) -> Result<Options> {
        let max_bytes = self.max_bytes()?;
        if self.label.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
            > MAX_LABELS_BYTES
        {
            return Err(Error::usage("the labels are too long", "keep them under 16 KiB in all"));
        }
        if self.exact && matches!(self.pools, Pools::Heap | Pools::None) {
            return Err(Error::usage(
                "--exact is about tensors, which --pools leaves out",
                "use --pools auto, tensors or heap,tensors",
            ));
        }
        self.check_heap()?;
        let unused = || {
            (1u64..)
                .map(|n| PathBuf::from(format!("poolscope-{name}-{n}")))
                .find(|path| !path.exists())
        };
        let mut options = Options::new(self.output.clone().or_else(unused).unwrap_or_default());
        (options.stacks, options.pools, options.max_bytes) = (self.stacks, self.pools, max_bytes);
        launch::limit_directory(&mut options, self.max_dir_size);
        (options.exact, options.follows_children) = (self.exact, !self.no_follow);
        (options.heap, options.heap_interval_bytes) = (self.heap, self.heap_interval);
        options.labels.clone_from(&self.label);
        Ok(options)
    }
}
