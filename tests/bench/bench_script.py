"""The chart and the table of 5 million events, beside a script in Python and matplotlib."""

from __future__ import annotations

import filecmp
import tempfile
from functools import partial
from pathlib import Path

import peers
import workloads
from harness import (
    ONLY_INPUTS,
    POOLSCOPE,
    WORK,
    Cost,
    interleave,
    kept,
    peak_mib,
    report,
    run,
    speedup,
    wall_s,
    warm,
)

EVENTS = 5_000_000
ROUNDS = 2
SCRIPT = Path(__file__).with_name("script_baseline.py")
# By the script's job: our command, the file that both write, and how much faster we aim to be.
JOBS = {"chart": ("plot", "png", 200), "table": ("table", "tsv", 40)}


def save_rows(trace: Path, rows: Path) -> None:
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        run([POOLSCOPE, "table", trace, "-o", f"{scratch}/events.tsv"])
        run([peers.python(), SCRIPT, "rows", f"{scratch}/events.tsv", rows])


def write(command: list[str | Path], output: Path, *inputs: Path) -> Cost:
    output.unlink(missing_ok=True)
    warm(*inputs)
    return run([*command, output])


def measure(job: str, trace: Path, rows: Path, scratch: Path) -> None:
    command, extension, aim = JOBS[job]
    ours, theirs = scratch / f"ours.{extension}", scratch / f"theirs.{extension}"
    contenders = {
        "ours": partial(write, [POOLSCOPE, command, trace, "-o"], ours, POOLSCOPE, trace),
        "script": partial(write, [peers.python(), SCRIPT, job, rows], theirs, rows),
    }
    rounds = interleave(contenders, ROUNDS)
    if job == "table" and not filecmp.cmp(ours, theirs, shallow=False):
        raise RuntimeError("the two tables differ")
    ratio = speedup(rounds, "ours", over="script")
    own, other = (f"{wall_s(rounds, n):.2f} s, {peak_mib(rounds, n):.0f} MiB" for n in contenders)
    report(
        f"The {job} of 5 M events, to a file, against a Python script ({other})",
        f"{ratio:.0f} times as fast ({own})",
        f"{aim} times",
        ratio >= aim,
    )


def main() -> None:
    trace = workloads.churn(EVENTS).recording("poolscope")
    rows = kept(f"rows-of-{trace.stem}.pickle", partial(save_rows, trace))
    if ONLY_INPUTS:
        return
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        for job in JOBS:
            measure(job, trace, rows, Path(scratch))


if __name__ == "__main__":
    main()
