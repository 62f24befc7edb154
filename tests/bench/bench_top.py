"""`top` against `heaptrack_print`: do they name the same leading sites, and how fast?"""

from __future__ import annotations

import functools
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import (
    ONLY_INPUTS,
    POOLSCOPE,
    REPOSITORY,
    interleave,
    peak_mib,
    report,
    run,
    speedup,
    wall_s,
    warm,
)
from workloads import WORK, Workload, ask, churn, python, sqlite

ROUNDS = 3
SPEED_UP = 3
LEADING_SITES = 5
TOLERANCE = 0.01
"""Of the peak. The tools find it at slightly different events, since heaptrack sums requests."""

Command = Sequence[str | Path]
Stacks = list[tuple[list[str], int]]
"""Function names, innermost first, with the requested bytes that they hold at the peak."""


@dataclass(frozen=True)
class Recording:
    name: str
    ours: Path
    heaptracks: Path


def many_live_blocks(orders: int) -> Workload:
    program = WORK / "shop"
    run(["c++", "-O2", "-g", REPOSITORY / "tests/programs/shop.cpp", "-o", program])
    return Workload(f"{2 * orders:,} live blocks", [program, str(orders)])


def record(workload: Workload) -> Recording:
    ours, theirs = (workload.recording(tool) for tool in ("poolscope-all", "heaptrack"))
    return Recording(workload.name, ours, theirs)


def plain(function: str) -> str:
    """Without arguments and template parameters, which the tools print differently."""
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", function)) != function:
        function = shorter
    return (function.removesuffix(" const").split() or [""])[-1]


def our_stacks(recording: Recording, by: str, from_site: bool = False) -> Stacks:
    stacks: Stacks = []
    for site in ask("top", recording.ours, "--by", by)["sites"]:
        frames = site["frames"][site["own_frame"] if from_site else 0 :]
        names = [plain(frame["function"]) for frame in frames if frame["function"]]
        stacks.append((names, site["requested_bytes"]))
    return stacks


def heaptrack_stacks(recording: Recording) -> Stacks:
    with tempfile.NamedTemporaryFile("r") as folded:
        cost = ["--flamegraph-cost-type", "peak"]
        run(["heaptrack_print", recording.heaptracks, "-F", folded.name, *cost])
        stacks: Stacks = []
        for line in folded:
            frames, _, size = line.rpartition(" ")
            names = [plain(re.sub(r" \([^()]*\)$", "", frame)) for frame in frames.split(";")]
            named = [name for name in reversed(names) if name and not name.startswith("0x")]
            stacks.append((named, int(size)))
        return stacks


def leaders(stacks: Stacks) -> list[str]:
    held: Counter[str] = Counter()
    for names, size in stacks:
        if names:
            held[names[0]] += size
    return [name for name, _ in held.most_common(LEADING_SITES)]


def compare_functions(recording: Recording) -> None:
    """Each tool's leading functions must hold the same bytes by the other's account."""
    ours, theirs = our_stacks(recording, "stack"), heaptrack_stacks(recording)
    functions = {*leaders(our_stacks(recording, "site", from_site=True)), *leaders(theirs)}

    def held(stacks: Stacks, function: str) -> int:
        return sum(size for names, size in stacks if function in names)

    peak = sum(size for _, size in theirs)
    worst = max(abs(held(ours, name) - held(theirs, name)) for name in functions) / peak
    report_agreement(recording, f"{len(functions)} leading functions", worst)


def compare_stacks(recording: Recording) -> None:
    """The largest stacks must hold the same bytes, rank by rank.

    This is for stripped programs, in which the tools name different frames.
    """
    ours, theirs = (
        sorted((size for _, size in stacks), reverse=True)
        for stacks in (our_stacks(recording, "stack"), heaptrack_stacks(recording))
    )
    pairs = zip(ours[:LEADING_SITES], theirs[:LEADING_SITES], strict=True)
    worst = max(abs(our - their) for our, their in pairs) / sum(theirs)
    report_agreement(recording, f"the bytes of the {LEADING_SITES} largest stacks", worst)


def report_agreement(recording: Recording, what: str, worst: float) -> None:
    report(
        f"{recording.name}: `top` against heaptrack on {what}",
        f"within {worst:.2%} of the peak",
        f"within {TOLERANCE:.0%}",
        worst <= TOLERANCE,
    )


def compare_speed(recording: Recording) -> None:
    # `heaptrack_print` reads every event, and so does `top` at the end, but not at an early peak.
    commands: dict[str, Command] = {
        "peak": [POOLSCOPE, "top", recording.ours],
        "end": [POOLSCOPE, "top", recording.ours, "--at", "end"],
        "peer": ["heaptrack_print", recording.heaptracks],
    }
    contenders = {name: functools.partial(run, command) for name, command in commands.items()}
    warm(recording.ours, recording.heaptracks)
    rounds = interleave(contenders, ROUNDS)
    peak, end = (speedup(rounds, moment, over="peer") for moment in ("peak", "end"))
    peer_s, memory_mib = wall_s(rounds, "peer"), peak_mib(rounds, "peak", "end")
    report(
        f"{recording.name}: `heaptrack_print`'s time ({peer_s:.2f} s) over `top`'s",
        f"{peak:.1f} at the peak, {end:.1f} at the end, in {memory_mib:.0f} MiB",
        f"at least {SPEED_UP}",
        min(peak, end) >= SPEED_UP,
    )


def main() -> None:
    named = [record(churn(10_000_000)), record(many_live_blocks(1_000_000))]
    stripped = [record(python()), record(sqlite())]
    # Threads reach another peak in every run, so only the speed can be compared.
    threaded = record(churn(10_000_000, threads=2))
    if ONLY_INPUTS:
        return
    for recording in named:
        compare_functions(recording)
    for recording in stripped:
        compare_stacks(recording)
    for recording in [*named, *stripped, threaded]:
        compare_speed(recording)


if __name__ == "__main__":
    main()
