"""A billion events under `--max-size 64MiB`, beside the same run with room for all of them."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
import threading
from pathlib import Path

import workloads
from harness import MIB, ONLY_INPUTS, REPOSITORY, report
from workloads import Workload

# Each round is a free and an allocation, and the program adds a tenth to its argument.
ROUNDS_OF_CHURN = 455_000_000
LIMIT_BYTES = 64 * MIB


def disk_bytes(directory: Path) -> int:
    total = 0
    # Files come and go meanwhile.
    with contextlib.suppress(FileNotFoundError):
        for path in directory.rglob("*"):
            total += path.stat().st_blocks * 512
    return total


def holders(directory: Path, moment: str) -> list[tuple[str, int, int]]:
    sites = workloads.ask("top", directory, "--at", moment)["sites"]
    return [(site["frames"][0]["function"], site["bytes"], site["blocks"]) for site in sites]


def main() -> None:
    workloads.WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=workloads.WORK) as scratch:
        program, budgeted, whole = (
            Path(scratch, name) for name in ["holders", "budgeted", "whole"]
        )
        source = REPOSITORY / "tests/programs/holders.c"
        subprocess.run(["cc", "-O2", "-g", "-fno-builtin", source, "-o", program], check=True)
        workload = Workload("holders", [program, str(ROUNDS_OF_CHURN)])

        seen, is_over = [0], threading.Event()

        def watch() -> None:
            while not is_over.wait(0.005):
                seen.append(disk_bytes(budgeted))

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            tight = workload.under_poolscope(
                budgeted, "--stacks", "all", "--max-size", str(LIMIT_BYTES)
            )
        finally:
            is_over.set()
            watcher.join()
        roomy = workload.under_poolscope(whole, "--stacks", "all", *workloads.NO_BUDGET)

        cut, full = (workloads.ask("summary", path)["traces"][0] for path in (budgeted, whole))
        most = max(seen)
        report(
            f"{cut['events'] / 1e9:.2f} billion events under a budget: most disk seen",
            f"{most / MIB:.1f} MiB",
            "64 MiB",
            most <= LIMIT_BYTES,
        )
        report(
            "Their time, against a run with no budget", f"{tight.wall_s / roomy.wall_s:.2f} times"
        )
        keys = ["allocations", "frees", "peak_allocated_bytes", "peak_seq", "final_allocated_bytes"]
        is_same = all(cut["pools"][0][key] == full["pools"][0][key] for key in keys) and all(
            holders(budgeted, moment) == holders(whole, moment) for moment in ["peak", "end"]
        )
        report(
            "Their counts, peak, and `top` at the peak and the end",
            "equal" if is_same else "different",
            "equal",
            is_same,
        )


if __name__ == "__main__" and not ONLY_INPUTS:
    main()
