"""A filtered scan that must decode every event, and `summary` and `plot` of a billion."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import workloads
from harness import (
    MIB,
    ONLY_INPUTS,
    POOLSCOPE,
    WORK,
    interleave,
    peak_mib,
    report,
    run,
    speedup,
    wall_s,
    warm,
)

ROUNDS = 21
# Summaries do not have the sizes of frees, so this skips no chunk and is answered from none.
FILTER = ("--size", "48..4096")
ONE_CORE = {"RAYON_NUM_THREADS": "1"}


def measure_scan(name: str, trace: Path) -> None:
    warm(trace)
    events = workloads.events(trace)
    share = workloads.events(trace, *FILTER) / events
    command: list[str | Path] = [POOLSCOPE, "summary", trace, *FILTER]
    cores = {count: partial(run, command, {"RAYON_NUM_THREADS": count}) for count in "12"}
    # What the machine gives to work that shares nothing.
    apart = partial(run, ["sh", "-c", '"$@" & "$@"; wait', "-", *command], ONE_CORE)
    rounds = interleave({**cores, "apart": apart}, ROUNDS)
    rate, gain = events / wall_s(rounds, "2") / 1e6, speedup(rounds, "2", over="1")
    what = f"{name}: a scan of {events / 1e6:.0f} M events that selects {share:.0%} by size"
    report(what, f"{rate:.0f} M events a second on 2 cores", "400 M", rate >= 400)
    report(f"{name}: the same on 2 cores against 1", f"{gain:.2f} times", "1.8", gain >= 1.8)
    most = 2 * speedup(rounds, "apart", over="1")
    report(f"{name}: two separate scans at once, each on 1 core, against one", f"{most:.2f} times")


def measure_billion(trace: Path) -> None:
    warm(trace)
    events, size_mib = workloads.events(trace), trace.stat().st_size / MIB
    commands = {
        "summary": partial(run, [POOLSCOPE, "summary", trace]),
        "plot": partial(run, [POOLSCOPE, "plot", trace, "-o", WORK / "billion.png"]),
    }
    rounds = interleave(commands, ROUNDS)
    for name in commands:
        seconds, peak = wall_s(rounds, name), peak_mib(rounds, name)
        report(
            f"`{name}` of {events / 1e9:.1f} billion events of churn ({size_mib:,.0f} MiB)",
            f"{seconds:.2f} s, {peak:.0f} MiB",
            "1 s, 256 MiB",
            seconds <= 1 and peak <= 256,
        )


def main() -> None:
    scanned = [
        workloads.churn(100_000_000),
        workloads.churn(100_000_000, threads=2),
        workloads.python(repeats=5),
        workloads.sqlite(repeats=10),
    ]
    traces = {workload.name: workload.recording("poolscope") for workload in scanned}
    billion = workloads.churn(1_000_000_000).recording("poolscope")
    if ONLY_INPUTS:
        return
    for name, trace in traces.items():
        measure_scan(name, trace)
    measure_billion(billion)


if __name__ == "__main__":
    main()
