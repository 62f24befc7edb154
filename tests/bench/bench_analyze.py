"""`summary`, `plot` and `table` on 100 million events, beside heaptrack and memray."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import peers
import workloads
from harness import (
    MIB,
    ONLY_INPUTS,
    POOLSCOPE,
    WORK,
    Cost,
    interleave,
    peak_mib,
    rehearsed,
    report,
    run,
    speedup,
    wall_s,
    warm,
)

EVENTS = 100_000_000
ROUNDS = 2
SPEED_UP = 20


def run_peer(command: list[str | Path], recording: Path) -> Cost:
    warm(recording)
    return run([*command, recording])


def main() -> None:
    workload = workloads.churn(EVENTS)
    ours, heaptracks, memrays = map(workload.recording, ["poolscope", "heaptrack", "memray"])
    if ONLY_INPUTS:
        return
    commands = {
        "heaptrack_print": partial(run_peer, ["heaptrack_print"], heaptracks),
        "summary": partial(rehearsed, [POOLSCOPE, "summary", ours]),
        "plot": partial(rehearsed, [POOLSCOPE, "plot", ours, "-o", WORK / "analyze.png"]),
        "table": partial(rehearsed, [POOLSCOPE, "table", ours]),
        "memray stats": partial(run_peer, [peers.python(), "-m", "memray", "stats"], memrays),
    }
    rounds = interleave(commands, ROUNDS)
    for peer in ["heaptrack_print", "memray stats"]:
        cost = f"{wall_s(rounds, peer):.1f} s, {peak_mib(rounds, peer):.0f} MiB"
        report(f"`{peer}` of 100 M events", cost)
    for name in ["summary", "plot"]:
        ratio = speedup(rounds, name, over="heaptrack_print")
        report(
            f"`{name}` of 100 M events",
            f"{wall_s(rounds, name):.2f} s: {ratio:.0f} times as fast as `heaptrack_print`, "
            f"{speedup(rounds, name, over='memray stats'):.0f} times as `memray stats`",
            f"{SPEED_UP} times `heaptrack_print`",
            ratio >= SPEED_UP,
        )
    rate = workloads.events(ours) / wall_s(rounds, "table") / 1e6
    report("`table` to /dev/null", f"{rate:.0f} M rows a second", "20 M", rate >= 20)
    peak = peak_mib(rounds, "summary", "plot", "table")
    what = f"Their peak memory, on a trace of {ours.stat().st_size / MIB:.0f} MiB"
    report(what, f"{peak:.0f} MiB", "256 MiB", peak < 256)


if __name__ == "__main__":
    main()
