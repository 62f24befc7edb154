//! Describes a process for its trace, leaving out what could be secret.

use std::fs;

use poolscope_schema::note::Process;

use super::redact;
use crate::{Options, sys};

/// A longer command is cut, so that a trace's first record fits the smallest spool's file limit.
const MAX_COMMAND_BYTES: usize = 32 << 10;
const MAX_VALUE_BYTES: usize = 512;

/// In order of trust: a launcher inside a Slurm task sets the first.
const RANK_VARIABLES: [&str; 6] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
];

/// The only other variables that are kept: those that change how memory is allocated, or that place
/// a process within a job.
const KEPT_VARIABLES: [&str; 24] = [
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTHONMALLOC",
    "GLIBC_TUNABLES",
    "MALLOC_ARENA_MAX",
    "MALLOC_CONF",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
    "MALLOC_TRIM_THRESHOLD_",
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

/// The start of `text` that fits in `bytes`.
pub fn clipped(text: &str, bytes: usize) -> &str {
    &text[..(0..=bytes.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
}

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
    let mut environment = Vec::new();
    sys::for_each_variable(|name, value| {
        if let Some(name) =
            KEPT_VARIABLES.iter().chain(&RANK_VARIABLES).find(|kept| kept.as_bytes() == name)
        {
            environment.push((
                (*name).to_owned(),
                clipped(&String::from_utf8_lossy(value), MAX_VALUE_BYTES).to_owned(),
            ));
        }
    });
    let rank = |name: &&str| environment.iter().find(|entry| entry.0 == *name)?.1.parse().ok();
    let (host, kernel) = sys::host_and_kernel();
    let mut versions = vec![
        ("poolscope".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        ("linux".to_owned(), kernel),
    ];
    versions.extend(sys::libc_version().map(|version| ("glibc".to_owned(), version)));
    Process {
        run_id: options.run_id.clone(),
        command: shortened(redact::command(command)),
        working_directory: std::env::current_dir()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        host,
        rank: RANK_VARIABLES.iter().find_map(rank),
        labels: options.labels.clone(),
        environment,
        versions,
        ..Default::default()
    }
}

fn shortened(mut command: Vec<String>) -> Vec<String> {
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
