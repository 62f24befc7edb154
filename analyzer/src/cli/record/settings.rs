//! The options that `record` and `env` share.

use std::path::PathBuf;

use poolscope_recorder::{Options, Pools, Stacks};

use crate::{Error, Result, units};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The directory for the traces [default: a new one, poolscope-PROGRAM-N]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Which allocations carry a call stack: off, sampled or all. Events are exact in every mode
    #[arg(long, value_name = "MODE", default_value = "sampled")]
    stacks: Stacks,
    /// What to record: auto (malloc's heap until PyTorch's tensors appear, then those), heap,
    /// tensors, heap,tensors, or none (only samples and marks, with nothing preloaded)
    #[arg(long, value_name = "POOLS", default_value = "auto")]
    pools: Pools,
    /// Also keep the streams, request sizes and segments of PyTorch's GPU pools
    #[arg(long)]
    exact: bool,
    /// The most to keep on disk on each host. Past it, old events give way to an outline
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = units::parse_size)]
    max_size: u64,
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

    /// `name` goes into the name of the directory, if none was given.
    pub fn options(&self, name: &str) -> Result<Options> {
        if self.max_size < Options::LEAST_MAX_BYTES {
            let message =
                format!("--max-size {} leaves no room for a trace", units::size(self.max_size));
            return Err(Error::usage(
                message,
                format!("give at least {}", units::round_size(Options::LEAST_MAX_BYTES)),
            ));
        }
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
        let unused = || {
            (1u64..)
                .map(|n| PathBuf::from(format!("poolscope-{name}-{n}")))
                .find(|path| !path.exists())
        };
        let mut options = Options::new(self.output.clone().or_else(unused).unwrap_or_default());
        (options.stacks, options.pools, options.max_bytes) =
            (self.stacks, self.pools, self.max_size);
        options.exact = self.exact;
        options.labels.clone_from(&self.label);
        Ok(options)
    }
}
