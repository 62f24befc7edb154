"""What a light heap costs, beside jemalloc's own profiler: bench_light.py [WORKLOAD...].

The costs are small beside a machine's noise, so each comes with the middle half of its rounds.
"""

from __future__ import annotations

import dataclasses
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import workloads
from harness import MIB, ONLY_INPUTS, Cost, Round, interleave, median, report
from workloads import Workload

ROUNDS = int(os.environ.get("ROUNDS", 7))
CHURN_EVENTS = int(os.environ.get("CHURN_EVENTS", 20_000_000))
JEMALLOC = Path(f"/usr/lib/{platform.machine()}-linux-gnu/libjemalloc.so.2")
# The light heap's own interval, 512 KiB. The profiler writes nothing, which is in its favour.
PROFILER = {"MALLOC_CONF": "prof:true,lg_prof_sample:19,abort_conf:true"}
LIGHT = ("--heap", "light")
DAY_S = 86_400


def with_env(workload: Workload, env: dict[str, str]) -> Workload:
    return dataclasses.replace(workload, env={**workload.env, **env})


def added_s(name: str, over: str, costs: Round) -> float:
    return costs[name].cpu_s - costs[over].cpu_s


def spread(values: Sequence[float], form: str) -> str:
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{form.format(middle)} ({form.format(low)} to {form.format(high)})"


def measure(workload: Workload, scratch: Path) -> None:
    is_real = not workload.name.startswith("churn")
    has_jemalloc = isinstance(workload, workloads.Redis)
    on_jemalloc = workload if has_jemalloc else with_env(workload, {"LD_PRELOAD": str(JEMALLOC)})
    contenders: dict[str, Callable[[], Cost]] = {
        "light": partial(workload.under_poolscope, scratch / "light", *LIGHT),
        "plain": workload.plain,
    }
    if not has_jemalloc:
        contenders["light on jemalloc"] = partial(
            on_jemalloc.under_poolscope, scratch / "other", *LIGHT
        )
        contenders["jemalloc"] = on_jemalloc.plain
    contenders["profiler"] = with_env(on_jemalloc, PROFILER).plain

    workload.under_poolscope(scratch / "exact", "--stacks", "off")
    events = workloads.ask("summary", scratch / "exact")["traces"][0]["events"]
    rounds = list(interleave(contenders, ROUNDS))
    if has_jemalloc:
        rounds = [{**r, "jemalloc": r["plain"], "light on jemalloc": r["light"]} for r in rounds]

    def per_event(name: str, over: str) -> list[float]:
        return [added_s(name, over, costs) / events * 1e9 for costs in rounds]

    added_ns = per_event("light", "plain")
    report(
        f"{workload.name}, {events / 1e6:.1f} M events: CPU added to each by a light heap",
        spread(added_ns, "{:.1f} ns"),
        "5 ns",
        statistics.median(added_ns) <= 5,
    )
    shares = [added_s("light", "plain", costs) / costs["plain"].cpu_s for costs in rounds]
    report(
        f"{workload.name}: the same, as a share of its CPU time",
        spread(shares, "{:.1%}"),
        "3%" if is_real else "",
        statistics.median(shares) <= 0.03 if is_real else None,
    )
    ours, theirs = per_event("light on jemalloc", "jemalloc"), per_event("profiler", "jemalloc")
    report(
        f"{workload.name} on jemalloc: a light heap / jemalloc's profiler",
        f"{spread(ours, '{:.1f} ns')} / {spread(theirs, '{:.1f} ns')}",
        "No dearer",
        median(rounds, partial(added_s, "light on jemalloc", "profiler")) <= 0,
    )
    if has_jemalloc:
        size = workloads.only_file(scratch / "light").stat().st_size
        wall_s = rounds[-1]["light"].wall_s
        report(
            f"{workload.name}: disk for a day with no budget, extrapolated from {wall_s:.1f} s",
            f"{size / wall_s * DAY_S / MIB:,.0f} MiB",
            "100 MiB",
            size / wall_s * DAY_S <= 100 * MIB,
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
        for name in sys.argv[1:] or by_name:
            measure(by_name[name], Path(scratch))


if __name__ == "__main__":
    main()
