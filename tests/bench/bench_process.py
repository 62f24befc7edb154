"""How much of real programs' resident memory is explained: bench_process.py [PROGRAM...]."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import workloads
from harness import MIB, ONLY_INPUTS, POOLSCOPE, report, run
from real_programs import PROGRAMS, is_installed
from workloads import Workload


def measure(name: str, workload: Workload, scratch: Path) -> None:
    # `time` is inside the recording, so its figure is the kernel's for the very same process.
    witness: list[str | Path] = ["time", "-f", "%M", "-o", scratch / "peak"]
    run(
        [POOLSCOPE, "record", "-o", scratch / "run", "--", *witness, *workload.command],
        workload.env,
    )
    kernel_bytes = int((scratch / "peak").read_text()) * 1024
    traces = workloads.ask("summary", scratch / "run")["traces"]
    largest = max(traces, key=lambda trace: (trace["system"] or {}).get("peak_rss_bytes") or 0)
    top = workloads.ask("top", largest["path"], "--pool", "process")

    peak, rows = top["peak_rss_bytes"] / kernel_bytes, sum(row["bytes"] for row in top["sites"])
    unexplained, sited = top["parts"]["unexplained_bytes"] / rows, top["sited_bytes"] / rows
    first = top["sites"][0]
    report(
        f"{name}, {kernel_bytes / MIB:.0f} MiB: peak / rows / unexplained / with a call site",
        f"{peak:.1%} / {rows / kernel_bytes:.1%} / {unexplained:.1%} / {sited:.0%}; "
        f"{top['estimated_bytes'] / rows:.0%} estimated; first: `{first['name']}`",
        "±1% / ±5% / 5% / 75%",
        abs(peak - 1) <= 0.01
        and abs(rows / kernel_bytes - 1) <= 0.05
        and unexplained < 0.05
        and sited >= 0.75,
    )


def main() -> None:
    for name in [word for word in sys.argv[1:] if word in PROGRAMS] or PROGRAMS:
        workload = PROGRAMS[name]()
        if not is_installed(workload):
            report(name, f"SKIPPED: {workload.command[0]} is not installed")
        elif not ONLY_INPUTS:
            with tempfile.TemporaryDirectory() as scratch:
                measure(name, workload, Path(scratch))


if __name__ == "__main__":
    main()
