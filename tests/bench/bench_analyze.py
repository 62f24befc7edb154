"""`summary`, `plot` and `table` on 100 million events, beside heaptrack_print."""

from __future__ import annotations

from functools import partial

import workloads
from harness import MIB, POOLSCOPE, Round, interleave, median, report, run

EVENTS = 100_000_000
ROUNDS = 3


def speedup(name: str, costs: Round) -> float:
    return costs["heaptrack_print"].wall_s / costs[name].wall_s


def wall_s(name: str, costs: Round) -> float:
    return costs[name].wall_s


def main() -> None:
    workload = workloads.churn(EVENTS)
    ours, theirs = workloads.WORK / "analyze-poolscope", workloads.WORK / "analyze-heaptrack"
    workload.under_poolscope(ours)
    # heaptrack takes a minute, and its file does not change with our code.
    if not theirs.exists():
        workload.under_heaptrack(theirs)
    commands = {
        "heaptrack_print": partial(run, ["heaptrack_print", workloads.only_file(theirs)]),
        "summary": partial(run, [POOLSCOPE, "summary", ours]),
        "plot": partial(run, [POOLSCOPE, "plot", ours, "-o", workloads.WORK / "analyze.png"]),
        "table": partial(run, [POOLSCOPE, "table", ours]),
    }
    rounds = interleave(commands, ROUNDS)
    for name in ["summary", "plot"]:
        ratio, seconds = (median(rounds, partial(figure, name)) for figure in (speedup, wall_s))
        measured = f"{ratio:.0f} times as fast as heaptrack_print ({seconds:.2f} s)"
        report(f"`{name}` of 100 M events", measured, "20 times", ratio >= 20)
    rows_per_s = EVENTS / median(rounds, partial(wall_s, "table"))
    report(
        "`table` to /dev/null",
        f"{rows_per_s / 1e6:.0f} M rows a second",
        "20 M",
        rows_per_s >= 20e6,
    )
    peak = max(
        costs[name].peak_rss_bytes for costs in rounds for name in ["summary", "plot", "table"]
    )
    size = workloads.only_file(ours).stat().st_size
    report(
        f"Their peak memory, on a trace of {size / MIB:.0f} MiB",
        f"{peak / MIB:.0f} MiB",
        "256 MiB",
        peak < 256 * MIB,
    )


if __name__ == "__main__":
    main()
