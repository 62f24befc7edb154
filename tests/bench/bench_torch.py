"""What a default recording, of tensors, the light heap and mappings, costs a step on the CPU."""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import workloads
from harness import MIB, ONLY_INPUTS, POOLSCOPE, REPOSITORY, WORK, report

PYTHON = WORK.parent / "tools/torch-cpu/bin/python"
PAIRS = 3
LONG_STEPS = 100_000

# For each number that it reads, it trains that many steps and prints their time and its RSS.
TRAINER = """
import os, sys, time, torch
from torch import nn
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.manual_seed(0)
if sys.argv[1] == "transformer":
    model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(2)))
    shape = (64, 16, 256)
else:
    model, shape = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)), (4, 8)
optimizer = torch.optim.AdamW(model.parameters())
for line in sys.stdin:
    start = time.perf_counter()
    for _ in range(int(line)):
        model(torch.randn(shape)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    pages = int(open("/proc/self/statm").read().split()[1])
    print(time.perf_counter() - start, pages * os.sysconf("SC_PAGESIZE"), flush=True)
"""


class Trainer:
    def __init__(self, model: str, directory: Path | None = None) -> None:
        record = [str(POOLSCOPE), "record", "-o", str(directory), "--"] if directory else []
        self.process = subprocess.Popen(
            [*record, str(PYTHON), "-c", TRAINER, model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            # Otherwise glibc's trimming, which differs from run to run, moves a step by a tenth.
            env=os.environ
            | {"OMP_NUM_THREADS": "1"}
            | dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"], str(256 * MIB)),
        )

    def train(self, steps: int) -> tuple[float, int]:
        """Seconds for each step, and the RSS afterwards."""
        assert self.process.stdin and self.process.stdout
        print(steps, file=self.process.stdin, flush=True)
        seconds, rss = self.process.stdout.readline().split()
        return float(seconds) / steps, int(rss)

    def finish(self) -> None:
        self.process.communicate()


def measure_step(model: str, steps: int, turns: int, scratch: Path, target: float | None) -> None:
    """A plain and a recorded process take turns on one core."""
    pairs = []
    for number in range(PAIRS):
        trainers = [Trainer(model), Trainer(model, scratch / f"{model}-{number}")]
        times = [[trainer.train(steps)[0] for trainer in trainers] for _ in range(turns)]
        pairs += times[2:]
        for trainer in trainers:
            trainer.finish()
    (trace,) = workloads.ask("summary", scratch / f"{model}-0", "--pool", "cpu")["traces"]
    events = trace["events"] / trace["steps"]
    slowdown = statistics.median(recorded / plain for plain, recorded in pairs) - 1
    step_s = statistics.median(plain for plain, _ in pairs)
    report(
        f"PyTorch, {model}: a step of {step_s * 1e3:.2f} ms and {events:.0f} events is slower by",
        f"{slowdown:.1%}",
        f"{target:.0%}" if target else "",
        slowdown <= target if target else None,
    )


def measure_memory(scratch: Path) -> None:
    trainer = Trainer("tiny model", scratch / "long")
    early, late = (trainer.train(steps)[1] for steps in (LONG_STEPS // 20, LONG_STEPS * 19 // 20))
    trainer.finish()
    size = workloads.only_file(scratch / "long").stat().st_size
    report(
        f"PyTorch: RSS gained from step {LONG_STEPS // 20:,} to step {LONG_STEPS:,}",
        f"{(late - early) / MIB:.1f} MiB, with a trace of {size / MIB:.1f} MiB",
        "flat",
        late - early < MIB,
    )


def main() -> None:
    subprocess.run([REPOSITORY / "tests/setup/pytorch"], check=True)
    if ONLY_INPUTS:
        return
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        measure_step("transformer", 1, 30, Path(scratch), 0.01)
        measure_step("tiny model", 100, 40, Path(scratch), 0.12)
        measure_memory(Path(scratch))


if __name__ == "__main__":
    main()
