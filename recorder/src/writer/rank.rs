//! A process's rank in its job, from the variables that its launcher set.
//!
//! Some launchers give the rank only later. PyTorch's process group then corrects what is found here.

use crate::sys;

/// A launcher's own word. One that runs inside an MPI or Slurm task comes before those.
const OF_LAUNCHERS: [&str; 2] = ["RANK", "PADDLE_TRAINER_ID"];
/// Whatever a task starts inherits these, also where it starts several workers.
const OF_TASKS: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID"];
const TASK_COUNTS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"];
/// Ray sets these in its workers.
const OF_RAY: [&str; 2] = ["RAY_RAYLET_PID", "RAY_JOB_ID"];

/// The variables that can give a rank, which a trace therefore keeps.
pub fn variables() -> impl Iterator<Item = &'static str> {
    OF_LAUNCHERS.into_iter().chain(OF_TASKS).chain(["NODE_RANK"])
}

pub fn of_this_process() -> Option<u32> {
    rank(|name| sys::variable(name)?.into_string().ok())
}

fn rank(variable: impl Fn(&str) -> Option<String>) -> Option<u32> {
    let number = |name: &str| variable(name)?.trim().parse::<u32>().ok();
    let first = |names: &[&str]| names.iter().find_map(|name| number(name));
    if let Some(rank) = first(&OF_LAUNCHERS) {
        return Some(rank);
    }
    if OF_RAY.iter().any(|name| variable(name).is_some()) {
        return None;
    }
    // Lightning starts the other workers of a node from the first, and gives them no `RANK`.
    match (number("LOCAL_RANK"), number("WORLD_SIZE")) {
        (Some(local), Some(world)) if first(&TASK_COUNTS) != Some(world) => {
            let node = first(&["NODE_RANK", "GROUP_RANK"]).or(first(&OF_TASKS)).unwrap_or(0);
            let before = if node == 0 { 0 } else { node.checked_mul(number("LOCAL_WORLD_SIZE")?)? };
            before.checked_add(local)
        }
        _ => first(&OF_TASKS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_gives_the_right_rank_or_none() {
        for (variables, expected) in [
            ("", None),
            ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 SLURM_PROCID=1", Some(5)),
            ("PADDLE_TRAINER_ID=3 SLURM_PROCID=0", Some(3)),
            ("SLURM_PROCID=6 SLURM_NTASKS=8 LOCAL_RANK=2 WORLD_SIZE=8", Some(6)),
            ("OMPI_COMM_WORLD_RANK=2 SLURM_PROCID=0", Some(2)),
            // Lightning: alone, inside one Slurm task, and on a second node of unknown size.
            ("LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=4", Some(3)),
            ("LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=1", Some(3)),
            ("LOCAL_RANK=3 NODE_RANK=1 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_NTASKS=2", None),
            ("LOCAL_RANK=3 NODE_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", Some(7)),
            ("RAY_RAYLET_PID=77 SLURM_PROCID=1", None),
        ] {
            let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
            let variable = |name: &str| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned());
            assert_eq!(rank(variable), expected, "{variables}");
        }
    }
}
