//! `poolscope fit`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use super::context::{Choice, Context};
use crate::diagnose::fit::{Fit, Question, Run};
use crate::render::text::shell_command;
use crate::trace::Trace;
use crate::{Error, Result, render, units};

const EXAMPLES: &str = "\
Examples:
  poolscope fit --vary batch --capacity 24GiB -- python train.py --batch {batch}
  poolscope fit b2 b3 --vary batch --at 64          runs recorded with --label batch=2 and batch=3
  poolscope fit a.pickle b.pickle c.pickle --vary length --values 16,24,32 --at 2048";

const BATCHES: [u64; 3] = [2, 3, 4];

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Two or more small runs of one job: run directories, traces or PyTorch snapshots
    #[arg(value_name = "INPUT", required_unless_present = "command", conflicts_with = "command")]
    inputs: Vec<PathBuf>,
    /// The label that differs between the runs, such as batch
    #[arg(long, value_name = "LABEL")]
    vary: String,
    /// The value of each input, if they have no labels; or those to run the command with
    /// [default for a batch: 2,3,4]
    #[arg(long, value_name = "VALUES", value_delimiter = ',')]
    values: Vec<u64>,
    /// A value to predict; may be repeated [default: some powers of two]
    #[arg(long, value_name = "VALUE", value_delimiter = ',')]
    at: Vec<u64>,
    /// The memory that tensors may take, to find the largest value that fits
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    capacity: Option<u64>,
    /// Settings as in PYTORCH_CUDA_ALLOC_CONF [default: the recorded ones]
    #[arg(long, value_name = "SETTINGS")]
    conf: Option<String>,
    /// The directory for the command's runs [default: a new one, poolscope-fit-N]
    #[arg(short, long, value_name = "DIR", requires = "command")]
    output: Option<PathBuf>,
    /// End each of the command's runs after this many optimizer steps; 0 lets them finish
    #[arg(long, value_name = "N", default_value_t = 3)]
    steps: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: Choice,
    /// A command to record once for each value, which takes the place of {LABEL} in its arguments
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let question = Question {
        label: args.vary.clone(),
        at: args.at.clone(),
        capacity_bytes: args.capacity,
        settings: args.conf.as_deref().map(str::parse).transpose()?,
    };
    let inputs = if args.command.is_empty() { args.inputs.clone() } else { record(args, context)? };
    if !args.values.is_empty() && args.values.len() != inputs.len() {
        return Err(Error::usage(
            format!("there are {} inputs and {} values", inputs.len(), args.values.len()),
            "give --values one value for each input, in their order",
        ));
    }
    let traces = inputs.iter().map(|input| context.open(input, &args.choice));
    let traces = traces.collect::<Result<Vec<_>>>()?;
    let mut runs = Vec::new();
    for (index, trace) in traces.iter().enumerate() {
        let value =
            args.values.get(index).map_or_else(|| labelled(trace, &args.vary), |&own| Ok(own))?;
        // Only the first choice of a pool is remarked on.
        let chosen = runs.first().and_then(|first: &Run| {
            let name = &first.trace.meta().pool(first.pool)?.name;
            trace.meta().pools.iter().find(|pool| pool.name == *name)
        });
        let pool =
            chosen.map_or_else(|| context.tensor_pool(trace, &args.choice), |pool| Ok(pool.id))?;
        runs.push(Run { value, trace, pool });
    }
    let fit = context.with_progress("Predicting", |_| Fit::of(&runs, &question))?;
    fit.remarks.iter().for_each(|remark| context.remark(remark));
    if args.json { context.print_json(&fit) } else { context.print(render::fit::text(&fit)) }
}

fn labelled(trace: &Trace, label: &str) -> Result<u64> {
    let help = format!(
        "record each run with `--label {label}=N`, or give their values in order: `--values 2,3`"
    );
    let Some(text) = trace.meta().labels.get(label) else {
        return Err(Error::lacks(trace.path(), format!("label `{label}`"), help));
    };
    text.trim().parse().map_err(|_| {
        Error::usage(
            format!(
                "the label `{label}` of {} is `{text}`, not a whole number",
                trace.path().display()
            ),
            help,
        )
    })
}

/// Records the command once for each value, and returns the runs' directories.
fn record(args: &Args, context: &Context) -> Result<Vec<PathBuf>> {
    let (label, placeholder) = (&args.vary, format!("{{{}}}", args.vary));
    if !args.command.iter().any(|word| word.to_string_lossy().contains(&placeholder)) {
        return Err(Error::usage(
            format!("the command does not say where the {label} goes"),
            format!(
                "write {placeholder} there, as in `python train.py --{label} {placeholder}` or `env N={placeholder} python train.py`"
            ),
        ));
    }
    let values = if args.values.is_empty() && label.to_lowercase().contains("batch") {
        &BATCHES
    } else {
        &args.values[..]
    };
    if values.len() < 2 || (1..values.len()).any(|index| values[..index].contains(&values[index])) {
        return Err(Error::usage(
            format!("the command must be run with two or more different values of {label}"),
            "give small ones; a length needs three, as in `--values 16,24,32`",
        ));
    }
    let unused =
        || (1..).map(|n| PathBuf::from(format!("poolscope-fit-{n}"))).find(|path| !path.exists());
    let parent = args.output.clone().or_else(unused).unwrap_or_default();
    let directories: Vec<PathBuf> =
        values.iter().map(|value| parent.join(value.to_string())).collect();
    if let Some(taken) = directories.iter().find(|directory| directory.exists()) {
        return Err(Error::usage(
            format!("{} exists already", taken.display()),
            "give another directory to -o",
        ));
    }
    let executable =
        std::env::current_exe().map_err(|cause| Error::read("poolscope".as_ref(), cause))?;
    for (value, directory) in values.iter().zip(&directories) {
        let filled = |word: &OsString| match word.to_str() {
            Some(text) => text.replace(&placeholder, &value.to_string()).into(),
            None => word.clone(),
        };
        let words: Vec<OsString> = args.command.iter().map(filled).collect();
        let shown =
            shell_command(&words.iter().map(|word| word.display().to_string()).collect::<Vec<_>>());
        context.remark(format!("recording {shown}"));
        let mut command = Command::new(&executable);
        command.args([
            "record",
            "--pools",
            "tensors",
            "--exact",
            &format!("--label={label}={value}"),
            "-o",
        ]);
        command.arg(directory).arg("--").args(words).stdout(std::io::stderr());
        command
            .envs((args.steps > 0).then(|| ("POOLSCOPE_STOP_AFTER_STEPS", args.steps.to_string())));
        let status = command.status().map_err(|cause| Error::read(&executable, cause))?;
        if !status.success() {
            return Err(Error::usage(
                format!("the run with {label} {value} failed ({status})"),
                "its own messages are above; if it ran out of memory, give smaller --values",
            ));
        }
    }
    if args.steps > 0 {
        context.remark(format!(
            "each run was ended after at most {} steps, so a later evaluation is not counted; `--steps 0` lets them finish",
            args.steps
        ));
    }
    Ok(directories)
}
