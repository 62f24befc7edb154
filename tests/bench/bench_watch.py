"""What following a service costs, young and old: bench_watch.py [EVENTS SECONDS]."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ONLY_INPUTS, POOLSCOPE, REPOSITORY, report

INTERVAL_S = 0.1


def cpu_s(pid: int) -> tuple[float, float]:
    """The CPU time of the threads that refresh, and of the one that judges."""
    times = [0.0, 0.0]
    for task in Path(f"/proc/{pid}/task").iterdir():
        times[(task / "comm").read_text() == "judge\n"] += (
            int((task / "schedstat").read_text().split()[0]) / 1e9
        )
    return times[0], times[1]


def events_in(run: Path) -> int:
    summary = subprocess.run(
        [POOLSCOPE, "summary", run, "--json"], capture_output=True, check=False
    )
    return int(json.loads(summary.stdout)["traces"][0]["events"]) if summary.returncode == 0 else 0


def measure(service: Path, events: int, seconds: float) -> tuple[float, float]:
    """The CPU seconds of one refresh, and the share of a core that judging takes."""
    run, metrics = service.with_name(f"run-{events}"), service.with_name(f"{events}.prom")
    started = [
        subprocess.Popen([POOLSCOPE, "record", "-o", run, "--", service, "leak", str(events // 2)])
    ]
    try:
        while events_in(run) < events:
            time.sleep(0.5)
        options = ["--prometheus", "--interval", str(INTERVAL_S), "-o", str(metrics)]
        started.append(
            subprocess.Popen([POOLSCOPE, "watch", run, *options], stderr=subprocess.DEVNULL)
        )
        while not metrics.exists():
            time.sleep(0.1)
        time.sleep(1)
        before = cpu_s(started[1].pid)
        time.sleep(seconds)
        after = cpu_s(started[1].pid)
        return (after[0] - before[0]) / (seconds / INTERVAL_S), (after[1] - before[1]) / seconds
    finally:
        for process in started:
            process.terminate()
            process.wait()


def main() -> None:
    events, seconds = map(int, sys.argv[1:] or (200_000_000, 40))
    with tempfile.TemporaryDirectory() as scratch:
        service = Path(scratch) / "service"
        subprocess.run(
            ["cc", "-O2", "-fno-builtin", REPOSITORY / "tests/programs/service.c", "-o", service],
            check=True,
        )
        short, long = (measure(service, count, seconds) for count in (events // 1000, events))
    ratio = long[0] / short[0]
    report(
        f"watch: one refresh after {events:,} events, against a thousandth of them",
        f"{long[0] * 1e3:.2f} ms against {short[0] * 1e3:.2f} ms of CPU: {ratio:.2f}x",
        "under 1.5x",
        ratio < 1.5,
    )
    report(
        f"watch: share of a core for verdicts in the first {seconds} s, with many and few events",
        f"{long[1]:.1%} and {short[1]:.1%}",
        "5% in the long run, after a start of 2 s and one pass",
    )


if __name__ == "__main__" and not ONLY_INPUTS:
    main()
