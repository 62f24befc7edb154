//! Describes a process for its trace, leaving out what could be secret.

use std::fs;

use poolscope_schema::note::Process;

use super::{rank, redact};
use crate::options::Options;
use crate::sys;

/// A longer command is cut, so that a trace's first record fits the smallest spool's file limit.
const MAX_COMMAND_BYTES: usize = 32 << 10;
const MAX_VALUE_BYTES: usize = 512;

/// Besides those of the rank, only these variables are kept. They change how memory is allocated,
/// or place a process within a job.
const KEPT_VARIABLES: [&str; 20] = [
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTHONMALLOC",
    "GLIBC_TUNABLES",
    "OMP_NUM_THREADS",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_LOCALID",
    "SLURM_NTASKS",
];

/// So are the settings of glibc's malloc, jemalloc, mimalloc and tcmalloc, which start like this.
const KEPT_PREFIXES: [&str; 3] = ["MALLOC_", "MIMALLOC_", "TCMALLOC_"];
const MAX_SETTINGS: usize = 24;
const MAX_NAME_BYTES: usize = 64;

/// The start of `text` that fits in `bytes`.
pub fn clipped(text: &str, bytes: usize) -> &str {
    &text[..(0..=bytes.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
}

#[inline(never)]
pub fn of_this_process(options: &Options) -> Process {
    let line = fs::read("/proc/self/cmdline").unwrap_or_default();
    let line = line.strip_suffix(b"\0").unwrap_or(&line);
    let command =
        line.split(|&byte| byte == 0).map(|word| String::from_utf8_lossy(word).into_owned());
    Process {
        source: if cfg!(feature = "preload") { "preload" } else { "library" }.to_owned(),
        executable: sys::executable().unwrap_or_default().to_string_lossy().into_owned(),
        pid: Some(std::process::id()),
        parent_pid: Some(std::os::unix::process::parent_id()),
        ..of_command(command.collect(), options)
    }
}

/// What is the same for this process and for a command that it starts.
pub fn of_command(command: Vec<String>, options: &Options) -> Process {
    of_command_with(command, options, |visit| sys::for_each_variable(visit))
}

/// The same for a command with another environment, whose names and values `variables` visits.
pub fn of_command_with(
    command: Vec<String>,
    options: &Options,
    variables: impl FnOnce(&mut dyn FnMut(&[u8], &[u8])),
) -> Process {
    let mut environment = Vec::new();
    let mut settings = 0;
    variables(&mut |name, value| {
        let is_setting = name.len() <= MAX_NAME_BYTES
            && KEPT_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
        settings += usize::from(is_setting);
        if (is_setting && settings <= MAX_SETTINGS)
            || KEPT_VARIABLES
                .into_iter()
                .chain(rank::variables())
                .any(|kept| kept.as_bytes() == name)
        {
            environment.push((
                String::from_utf8_lossy(name).into_owned(),
                clipped(&String::from_utf8_lossy(value), MAX_VALUE_BYTES).to_owned(),
            ));
        }
    });
    let (host, kernel) = sys::host_and_kernel();
    let mut versions = vec![
        ("poolscope".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        ("linux".to_owned(), kernel),
    ];
    versions.extend(sys::libc_version().map(|version| ("glibc".to_owned(), version)));
    Process {
        run_id: options.run_id.clone(),
        command: shown_command(command),
        working_directory: std::env::current_dir()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        host,
        rank: rank::of_this_process(),
        labels: options.labels.clone(),
        environment,
        versions,
        ..Default::default()
    }
}

/// A command as its trace keeps it: without secrets, and not too long.
pub fn shown_command(command: Vec<String>) -> Vec<String> {
    let mut command = redact::command(command);
    let mut room = MAX_COMMAND_BYTES;
    for (index, word) in command.iter_mut().enumerate() {
        if word.len() >= room {
            *word = format!("{}[cut]", clipped(word, room));
            command.truncate(index + 1);
            break;
        }
        room -= word.len() + 1;
    }
    command
}
