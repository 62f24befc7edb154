"""What the benchmarks share: running a command, and comparing commands in interleaved rounds."""

from __future__ import annotations

import ctypes
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")) / "release"
POOLSCOPE = RELEASE / "poolscope"
WORK = RELEASE.parent / "bench"
"""Scratch files, and inputs that are kept from one run to the next."""
MIB = 1 << 20
ONLY_INPUTS = "--generate" in sys.argv
"""Make the inputs that are kept, and measure nothing."""
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    """User and system time of the command and all that it started, daemons included."""
    peak_rss_bytes: int
    """Of the largest single process."""


Round = Mapping[str, Cost]


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Cost:
    """Runs a command to its end, and its orphans too. Its output is thrown away."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryFile() as errors, tempfile.NamedTemporaryFile("r") as peak:
        start = time.perf_counter()
        # A child's peak starts at its parent's size, so the small `time` is the parent.
        process = subprocess.Popen(
            ["time", "-f", "%M", "-o", peak.name, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env={**os.environ, **(env or {})},
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            errors.seek(0)
            raise RuntimeError(f"{command} failed: {errors.read().decode(errors='replace')}")
        cpu_s = usage.ru_utime + usage.ru_stime
        try:
            while True:
                orphan = os.wait4(-1, 0)[2]
                cpu_s += orphan.ru_utime + orphan.ru_stime
        except ChildProcessError:
            return Cost(wall_s, cpu_s, int(peak.read()) * 1024)


def rehearsed(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Cost:
    """The second of two runs: while a slow peer runs, a machine may drop the pages it needs."""
    run(command, env)
    return run(command, env)


def kept(name: str, make: Callable[[Path], object]) -> Path:
    """A file or directory that `make` writes on first use. Delete it to have it made again."""
    path = WORK / name
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)
        draft.parent.mkdir(parents=True, exist_ok=True)
        make(draft)
        draft.rename(path)
    return path


def warm(*inputs: Path) -> None:
    """Finishes pending writes and reads `inputs` into the page cache, so that no disk is timed."""
    os.sync()
    files = [path for root in inputs for path in [root, *root.rglob("*")] if path.is_file()]
    run(["cat", *files])


def interleave(contenders: Mapping[str, Callable[[], Cost]], rounds: int) -> list[Round]:
    """Runs every contender once per round, so that the machine's noise falls on all alike."""
    return [{name: contender() for name, contender in contenders.items()} for _ in range(rounds)]


def median(rounds: Sequence[Round], figure: Callable[[Round], float]) -> float:
    """The median over rounds of a figure, usually a ratio, computed within each round."""
    return statistics.median(figure(costs) for costs in rounds)


def wall_s(rounds: Sequence[Round], name: str) -> float:
    return median(rounds, lambda costs: costs[name].wall_s)


def speedup(rounds: Sequence[Round], name: str, over: str) -> float:
    return median(rounds, lambda costs: costs[over].wall_s / costs[name].wall_s)


def peak_mib(rounds: Sequence[Round], *names: str) -> float:
    return max(costs[name].peak_rss_bytes for costs in rounds for name in names) / MIB


def report(what: str, measured: str, target: str = "", met: bool | None = None) -> None:
    """Prints one row of the results, as Markdown."""
    verdict = {True: "met", False: "MISSED", None: ""}[met]
    print(f"| {what} | {measured} | {target} | {verdict} |", flush=True)
