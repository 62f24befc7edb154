"""The table of runs: its time for each trace, and its memory, at 64 and at 1,024 ranks."""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

from harness import (
    MIB,
    ONLY_INPUTS,
    POOLSCOPE,
    RELEASE,
    WORK,
    interleave,
    kept,
    median,
    report,
    run,
    warm,
)

INPUTS = WORK / "fleet"
FEW, MANY = 64, 1024
STEPS = 200
ROUNDS = 5


def record_ranks(draft: Path) -> None:
    """Records the training sample as every rank of one job. The small job is its first ranks."""
    (draft / str(FEW)).mkdir(parents=True)
    for rank in range(MANY):
        subprocess.run(
            [RELEASE / "training", str(STEPS)],
            env={**os.environ, "POOLSCOPE_DIR": str(draft / str(MANY)), "RANK": str(rank)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        if rank == FEW - 1:
            for trace in (draft / str(MANY)).glob("*.pscope"):
                shutil.copy(trace, draft / str(FEW))


def check_every_rank_is_read(ranks: int) -> None:
    output = subprocess.check_output([POOLSCOPE, "summary", INPUTS / str(ranks), "--json"])
    traces = json.loads(output)["traces"]
    if sorted(trace["rank"] for trace in traces if trace["events"]) != list(range(ranks)):
        raise RuntimeError(f"the summary does not have each of {ranks} ranks once")


def measure(name: str, options: list[str]) -> None:
    command = [str(POOLSCOPE), "summary", *options]
    jobs = {str(n): functools.partial(run, [*command, INPUTS / str(n)]) for n in (FEW, MANY)}
    rounds = interleave(jobs, ROUNDS)
    few, many = str(FEW), str(MANY)
    ratio = median(rounds, lambda r: (r[many].wall_s / MANY) / (r[few].wall_s / FEW))
    few_s = median(rounds, lambda r: r[few].wall_s)
    many_s = median(rounds, lambda r: r[many].wall_s)
    memory = max(costs[many].peak_rss_bytes for costs in rounds)
    report(
        f"`{name}`, time per trace at {MANY:,} ranks over that at {FEW}",
        f"{ratio:.2f} ({many_s:.3f} s and {few_s:.3f} s)",
        "at most 1.2",
        ratio <= 1.2,
    )
    report(
        f"`{name}`, memory at {MANY:,} ranks",
        f"{memory / MIB:.0f} MiB",
        "within 256 MiB",
        memory <= 256 * MIB,
    )


def main() -> None:
    kept(INPUTS.name, record_ranks)
    if ONLY_INPUTS:
        return
    warm(INPUTS)
    for ranks in (FEW, MANY):
        check_every_rank_is_read(ranks)
    measure("summary", [])
    measure("summary --json", ["--json"])


if __name__ == "__main__":
    main()
