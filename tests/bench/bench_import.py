"""Importing large PyTorch snapshots and profiler traces: time, memory, and how both grow."""

from __future__ import annotations

import functools
import pickle
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import MIB, ONLY_INPUTS, POOLSCOPE, Round, interleave, kept, median, report, run

MB = 10**6
SMALL_MB, LARGE_MB = 100, 1000
ROUNDS = 3
# Time per byte at 1 GB, over that at 100 MB. Quadratic work would give 10.
LINEAR = 1.25
START_US = 1_760_000_000_000_000
LOAD = "import os, pickle, sys; data = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"

Fields = dict[str, Any]


def training_step(rng: random.Random) -> tuple[list[Fields], list[tuple[int, int, int]]]:
    """Segments, and one step's blocks as address, request and block size, packed into them."""
    segments: list[Fields] = []
    blocks = []
    free = {True: (0, 0), False: (0, 0)}
    for _ in range(4000):
        small = rng.random() < 0.5
        request = rng.randrange(4, MIB) if small else rng.randrange(MIB + 1, 10 * MIB)
        size = -(-request // 512) * 512
        address, room = free[small]
        if room < size:
            address = 0x7F00_0000_0000 + len(segments) * 32 * MIB
            room = 2 * MIB if small else 20 * MIB
            segments.append(
                {
                    "device": 0,
                    "address": address,
                    "total_size": room,
                    "stream": 0,
                    "segment_type": "small" if small else "large",
                    "blocks": [{"address": address, "size": room, "state": "inactive"}],
                }
            )
        size = room if not small and room - size <= MIB else size
        free[small] = (address + size, room - size)
        blocks.append((address, request, size))
    return segments, blocks


def write_snapshot(path: Path, size_bytes: int) -> None:
    """Shares objects as PyTorch does: frames are shared, and each stack is a new list of them."""
    rng = random.Random(1)
    frames = [
        {"name": f"forward_{n}", "filename": f"/env/site-packages/torch/m{n % 70}.py", "line": n}
        for n in range(600)
    ]
    stacks = [rng.sample(frames, rng.randrange(15, 45)) for _ in range(2000)]
    segments, blocks = training_step(rng)

    def step(number: int) -> Iterator[Fields]:
        time_us = START_US + number * 100_000
        work = [(("alloc",), block) for block in blocks]
        frees = [(("free_requested", "free_completed"), block) for block in reversed(blocks)]
        for index, (actions, (address, request, _)) in enumerate([*work, *frees]):
            stack = list(stacks[index % len(stacks)])
            for action in actions:
                yield {
                    "action": action,
                    "addr": address,
                    "size": request,
                    "stream": 0,
                    "time_us": time_us + index * 10,
                    "compile_context": "N/A",
                    "frames": stack,
                }

    def snapshot(steps: int) -> Fields:
        entries = [entry for number in range(steps) for entry in step(number)]
        return {"segments": segments, "device_traces": [entries]}

    one, two = (len(pickle.dumps(snapshot(steps), protocol=4)) for steps in (1, 2))
    with path.open("wb") as out:
        pickle.dump(snapshot(size_bytes // (two - one) + 1), out, protocol=4)


def write_profile(path: Path, size_bytes: int) -> None:
    """Has Kineto's order: all ranges first, and then all memory events."""
    where = '"pid": 77, "tid": 77'

    def ranges(n: int) -> str:
        time_us = 1_000_000 + n * 100
        step = [("user_annotation", f"ProfilerStep#{n // 2000}", 200_000)] * (n % 2000 == 0)
        layer = [("user_annotation", f"layer {n // 20 % 100}", 2000)] * (n % 20 == 0)
        call = ("python_function", f"model.py({n % 500}): forward", 95)
        return "".join(
            f'  {{\n    "ph": "X", "cat": "{cat}", "name": "{name}", {where},\n'
            f'    "ts": {time_us}.125, "dur": {duration}.000,\n    "args": {{\n'
            f'      "External id": {n}, "Input Dims": [[64, 768], []], "Ev Idx": {n}\n'
            "    }\n  },\n"
            for cat, name, duration in [*step, *layer, call, ("cpu_op", f"aten::op{n % 40}", 90)]
        )

    def memory(n: int) -> str:
        size = 512 * (1 + n % 997)
        return "".join(
            f'  {{\n    "ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[memory]", '
            f'{where},\n    "ts": {1_000_000 + n * 100 + offset_us}.500,\n    "args": {{\n'
            f'      "Total Reserved": {64 * MIB}, "Total Allocated": {MIB + max(change, 0)}, '
            f'"Bytes": {change}, "Addr": {0x7F00_0000_0000 + n % 64 * MIB}, "Device Id": 0, '
            f'"Device Type": 1, "Ev Idx": {n}\n    }}\n  }},\n'
            for offset_us, change in [(10, size), (80, -size)]
        )

    sample = range(5 * 10**4, 5 * 10**4 + 2000)
    count = size_bytes * len(sample) // sum(len(ranges(n) + memory(n)) for n in sample) + 1
    with path.open("w") as out:
        out.write('{\n  "schemaVersion": 1,\n  "traceEvents": [\n')
        out.writelines(map(ranges, range(count)))
        out.writelines(map(memory, range(count)))
        out.write('  {}\n  ],\n  "baseTimeNanoseconds": 1751410836000000000\n}\n')


def generated(write: Callable[[Path, int], None], extension: str, size_mb: int) -> Path:
    return kept(f"import-{size_mb}mb.{extension}", lambda path: write(path, size_mb * MB))


def measure(kind: str, small: Path, large: Path, peer: list[str | Path] | None) -> list[Round]:
    """Times `summary` on both files, and reports how its time grows."""
    # The events must really be read, and without complaint. This also warms the page cache.
    checked = subprocess.run(
        [POOLSCOPE, "summary", "--json", large], capture_output=True, check=True, text=True
    )
    if '"allocations": 0' in checked.stdout or "warning" in checked.stderr:
        raise RuntimeError(f"{large} was not read whole: {checked.stderr}")
    contenders = {
        "small": functools.partial(run, [POOLSCOPE, "summary", small]),
        "large": functools.partial(run, [POOLSCOPE, "summary", large]),
    }
    if peer:
        contenders["peer"] = functools.partial(run, peer)
    rounds = interleave(contenders, ROUNDS)
    sizes = large.stat().st_size / small.stat().st_size
    growth = median(rounds, lambda costs: costs["large"].wall_s / costs["small"].wall_s) / sizes
    report(f"`summary` of a {large.stat().st_size // MB} MB {kind}", cost(rounds, "large"))
    report(
        f"{kind}: time per byte at 1 GB over that at 100 MB",
        f"{growth:.2f}",
        f"at most {LINEAR}",
        growth <= LINEAR,
    )
    return rounds


def cost(rounds: list[Round], name: str) -> str:
    wall_s = median(rounds, lambda costs: costs[name].wall_s)
    peak_bytes = median(rounds, lambda costs: costs[name].peak_rss_bytes)
    return f"{wall_s:.2f} s, {peak_bytes / MIB:.0f} MiB"


def main() -> None:
    snapshots = [generated(write_snapshot, "pickle", size) for size in (SMALL_MB, LARGE_MB)]
    profiles = [generated(write_profile, "json", size) for size in (SMALL_MB, LARGE_MB)]
    if ONLY_INPUTS:
        return

    peer: list[str | Path] = [sys.executable, "-c", LOAD, snapshots[1]]
    rounds = measure("snapshot", snapshots[0], snapshots[1], peer)
    report("`pickle.load` of the same", cost(rounds, "peer"))
    time = median(rounds, lambda costs: costs["large"].wall_s / costs["peer"].wall_s)
    memory = median(rounds, lambda c: c["large"].peak_rss_bytes / c["peer"].peak_rss_bytes)
    report("snapshot: time over `pickle.load`'s", f"{time:.2f}", "at most 0.5", time <= 0.5)
    report("snapshot: memory over `pickle.load`'s", f"{memory:.2f}", "at most 0.25", memory <= 0.25)

    rounds = measure("profiler trace", profiles[0], profiles[1], None)
    peak_mib = max(costs["large"].peak_rss_bytes for costs in rounds) / MIB
    report("profiler trace: peak memory", f"{peak_mib:.0f} MiB", "under 256 MiB", peak_mib < 256)


if __name__ == "__main__":
    main()
