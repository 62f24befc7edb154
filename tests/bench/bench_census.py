"""What censuses and the hooks on mappings cost.

`BASELINE` names release 1's executable; without it, that is built from the history. `GIB` lists the
sizes at which censuses are measured.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import workloads
from harness import (
    ONLY_INPUTS,
    POOLSCOPE,
    REPOSITORY,
    WORK,
    Cost,
    interleave,
    kept,
    median,
    report,
    run,
)
from workloads import Workload

ROUNDS = int(os.environ.get("ROUNDS", 7))
SIZES_GIB = [float(word) for word in os.environ.get("GIB", "1 10").split()]
HOLD_S = int(os.environ.get("HOLD_S", 12))
RELEASE_1 = "318f002"
CHILDREN = 1000


def build_release_1(path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=WORK) as tree:
        archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", RELEASE_1])
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        build = ["cargo", "build", "-q", "--release", "-p", "poolscope", "--target-dir", "target"]
        subprocess.run(build, cwd=tree, check=True)
        shutil.copy(Path(tree, "target/release/poolscope"), path)


def recorded(executable: Path, workload: Workload, directory: Path) -> Cost:
    shutil.rmtree(directory, ignore_errors=True)
    return run([executable, "record", "-o", directory, "--", *workload.command], workload.env)


def compare(workload: Workload, baseline: Path, scratch: Path) -> None:
    contenders = {
        "old": partial(recorded, baseline, workload, scratch),
        "new": partial(recorded, POOLSCOPE, workload, scratch),
    }
    rounds = interleave({"plain": workload.plain, **contenders}, ROUNDS)
    old_s = median(rounds, lambda costs: costs["old"].cpu_s - costs["plain"].cpu_s)
    more_s = median(rounds, lambda costs: costs["new"].cpu_s - costs["old"].cpu_s)
    measured = f"{more_s / old_s:+.0%} ({old_s:.3f} s, and now {more_s:+.3f} s)"
    report(f"{workload.name}: CPU added, against release 1", measured, "+10%", more_s <= old_s / 10)


def sealer_cpu_s(record_pid: int) -> float:
    """The sealer is the first child of `record`."""
    sealer = Path(f"/proc/{record_pid}/task/{record_pid}/children").read_text().split()[0]
    return int(Path(f"/proc/{sealer}/schedstat").read_text().split()[0]) / 1e9


def sealer_share(executable: Path, program: Path, mib: int, directory: Path) -> float:
    """The share of a core that the sealer takes while a process grows to a size and stays there."""
    shutil.rmtree(directory, ignore_errors=True)
    command: list[str | Path] = [
        executable,
        "record",
        "-o",
        directory,
        "--",
        program,
        "hold",
        str(mib),
        str(HOLD_S),
    ]
    start, cpu_s = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as record:
        while record.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                cpu_s = max(cpu_s, sealer_cpu_s(record.pid))
            time.sleep(0.01)
    return cpu_s / (time.perf_counter() - start)


def censuses(program: Path, gib: float, baseline: Path, scratch: Path) -> None:
    old, new = (
        sealer_share(own, program, int(gib * 1024), scratch) for own in [baseline, POOLSCOPE]
    )
    one_ms = workloads.ask("top", scratch, "--pool", "process")["census_cpu_us"] / 1000
    measured = f"{new - old:.2%} of a core (the whole sealer {new:.2%}); one census {one_ms:.1f} ms"
    report(f"censuses of {gib:g} GiB", measured, "1%", new - old <= 0.01)


def mappings(program: Path, scratch: Path) -> None:
    workload = Workload("mappings", [program, "rate", "2"])
    rounds = interleave(
        {"plain": workload.plain, "new": partial(recorded, POOLSCOPE, workload, scratch)}, ROUNDS
    )
    added_s = median(rounds, lambda costs: costs["new"].cpu_s - costs["plain"].cpu_s)
    (summary,) = workloads.ask("summary", scratch, "--pool", "mapped")["traces"]
    pairs, wall_s = summary["events"] // 2, median(rounds, lambda costs: costs["new"].wall_s)
    report(
        "100,000 maps and unmaps a second",
        f"{added_s / pairs * 1e6:.1f} µs added to each pair, {added_s / 2:.0%} of a core; "
        f"{pairs:,} pairs in {wall_s:.2f} s, {summary['lost_events']} events lost",
    )


def main() -> None:
    WORK.mkdir(exist_ok=True)
    baseline = Path(os.environ.get("BASELINE") or kept("poolscope-1", build_release_1))
    program, source = WORK / "resident", REPOSITORY / "tests/programs/resident.c"
    subprocess.run(
        ["cc", "-O2", "-fno-builtin", "-pthread", "-D_GNU_SOURCE", source, "-o", program],
        check=True,
    )
    if ONLY_INPUTS:
        return
    loop = f"for n in $(seq {CHILDREN}); do /bin/true; done"
    children = Workload(f"{CHILDREN:,} trivial children", ["sh", "-c", loop])
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory, "run")
        for workload in [
            workloads.sqlite(),
            workloads.python(),
            workloads.churn(20_000_000),
            children,
        ]:
            compare(workload, baseline, scratch)
        for gib in SIZES_GIB:
            censuses(program, gib, baseline, scratch)
        mappings(program, scratch)


if __name__ == "__main__":
    main()
