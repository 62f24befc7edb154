"""What recording costs the recorded program, beside its peers: bench_record.py [WORKLOAD...]."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import workloads
from harness import MIB, ONLY_INPUTS, POOLSCOPE, Cost, Round, interleave, median, report
from workloads import Workload

ROUNDS = int(os.environ.get("ROUNDS", 5))
MEMRAY_ROUNDS = 2
CHURN_EVENTS = 10_000_000
# By mode of stacks, the share of heaptrack's added CPU time that may be added.
TARGETS = {"off": 15, "sampled": 12, "all": 5}


def added_s(name: str, costs: Round) -> float:
    return costs[name].cpu_s - costs["plain"].cpu_s


def share(name: str, costs: Round) -> float:
    return added_s(name, costs) / added_s("heaptrack", costs)


def measure(workload: Workload, scratch: Path) -> None:
    contenders: dict[str, Callable[[], Cost]] = {
        mode: partial(workload.under_poolscope, scratch / mode, "--stacks", mode)
        for mode in TARGETS
    }
    contenders["heaptrack"] = partial(workload.under_heaptrack, scratch / "heaptrack")
    contenders["plain"] = workload.plain
    rounds = interleave(contenders, ROUNDS)
    (summary,) = workloads.ask("summary", scratch / "off")["traces"]
    events = summary["events"]
    if summary["lost_events"]:
        raise RuntimeError("the recording dropped events")

    def per_event(name: str) -> str:
        return f"{median(rounds, partial(added_s, name)) / events * 1e9:.0f} ns"

    memray_ns = "not tried"
    if workload.script is not None:
        memray = partial(workload.under_memray, scratch / "memray")
        pair: dict[str, Callable[[], Cost]] = {"plain": workload.without_memray, "memray": memray}
        memray_s = median(interleave(pair, MEMRAY_ROUNDS), partial(added_s, "memray"))
        memray_ns = f"{memray_s / events * 1e9:.0f} ns"
    report(
        f"{workload.name}, {events / 1e6:.1f} M events: CPU added to each by heaptrack / memray",
        f"{per_event('heaptrack')} / {memray_ns}",
    )
    for mode, divisor in TARGETS.items():
        ratio = median(rounds, partial(share, mode))
        measured = f"{ratio:.3f} of heaptrack's ({per_event(mode)})"
        report(
            f"{workload.name}: CPU added, stacks {mode}",
            measured,
            f"1/{divisor}",
            ratio <= 1 / divisor,
        )

    sizes = [workloads.only_file(scratch / mode).stat().st_size / events for mode in TARGETS]
    is_real = not workload.name.startswith("churn")
    report(
        f"{workload.name}: bytes per event, stacks off / sampled / all",
        " / ".join(f"{size:.2f}" for size in sizes),
        "0.25 when sampled" if is_real else "",
        sizes[1] <= 0.25 if is_real else None,
    )
    # The peak is that of the largest process, which with these workloads is the host.
    added = max(median(rounds, partial(added_rss, mode)) for mode in TARGETS)
    report(
        f"{workload.name}: memory added to the process, in any mode",
        f"{added / MIB:.1f} MiB",
        "16 MiB",
        added <= 16 * MIB,
    )


def added_rss(name: str, costs: Round) -> float:
    return costs[name].peak_rss_bytes - costs["plain"].peak_rss_bytes


def measure_starts(scratch: Path) -> None:
    script = "i=0; while [ $i -lt 1000 ]; do /bin/true; i=$((i + 1)); done"
    workload = Workload("starts", ["sh", "-c", script])
    rounds = interleave(
        {
            "plain": workload.plain,
            "recorded": partial(workload.under_poolscope, scratch / "starts"),
        },
        ROUNDS,
    )
    added_ms = median(rounds, lambda costs: costs["recorded"].wall_s - costs["plain"].wall_s)
    ratio = median(rounds, lambda costs: costs["recorded"].wall_s / costs["plain"].wall_s)
    sizes = sorted(path.stat().st_size for path in (scratch / "starts").iterdir())
    report(
        "1,000 runs of `true`",
        f"{ratio:.1f} times as long, {added_ms:.2f} ms more and {sizes[len(sizes) // 2]} B each",
    )


def measure_pauses(scratch: Path) -> None:
    program, source = scratch / "pauses", Path(__file__).with_name("pauses.c")
    subprocess.run(["cc", "-O2", source, "-o", program], check=True)
    prefixes: dict[str, list[str | Path]] = {
        "unrecorded": [],
        "poolscope": [POOLSCOPE, "record", "-o", scratch / "paused", "--"],
        "heaptrack": ["heaptrack", "-o", scratch / "paused-heaptrack"],
    }

    def pauses(prefix: list[str | Path]) -> list[int]:
        output = subprocess.run([*prefix, program], capture_output=True, text=True, check=True)
        return [int(word) for word in output.stdout.partition("\tns\t")[2].split()[:3]]

    rounds = [{name: pauses(prefix) for name, prefix in prefixes.items()} for _ in range(3)]
    for name in prefixes:
        means, rare, longest = zip(*(figures[name] for figures in rounds), strict=True)
        report(
            f"A free and a malloc, {name}: mean / 99.99th percentile / worst of 15 M",
            f"{statistics.median(means)} ns / {statistics.median(rare) / 1e3:.1f} µs"
            f" / {max(longest) / 1e6:.1f} ms",
        )


def main() -> None:
    if ONLY_INPUTS:
        return
    by_name = {
        "churn": workloads.churn(CHURN_EVENTS),
        "churn2": workloads.churn(CHURN_EVENTS, threads=2),
        "python": workloads.python(),
        "sqlite": workloads.sqlite(),
        "redis": workloads.redis(),
    }
    with tempfile.TemporaryDirectory(dir=workloads.WORK) as scratch:
        for name in sys.argv[1:] or [*by_name, "starts", "pauses"]:
            if name == "starts":
                measure_starts(Path(scratch))
            elif name == "pauses":
                measure_pauses(Path(scratch))
            else:
                measure(by_name[name], Path(scratch))


if __name__ == "__main__":
    main()
