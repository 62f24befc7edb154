"""The longest pause that attaching and leaving cause, and the speed of a process afterwards.

Each target times its own turns, on every thread. `ROUNDS` sets how many new processes of each kind
are joined, each of them twice, and `HEAP_MIB` the size of the large heap.
"""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from harness import ONLY_INPUTS, POOLSCOPE, report

ROUNDS = int(os.environ.get("ROUNDS", "8"))
HEAP_MIB = os.environ.get("HEAP_MIB", "1024")
MOST_PAUSE_MS = 50

# It answers as stalls.c does, and has every module of the standard library loaded.
PYTHON = """
import ctypes, pathlib, signal, sysconfig, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
for file in pathlib.Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so"):
    try:
        ctypes.CDLL(str(file))
    except OSError:
        pass
asked, longest = [0], 0
signal.signal(signal.SIGUSR1, lambda *_: asked.append(0))
while True:
    if asked:
        asked.clear()
        print(longest, "nan", flush=True)
        longest = 0
    start = time.monotonic_ns()
    bytes(20000), sum(range(2000))
    longest = max(longest, time.monotonic_ns() - start)
"""


def ask(target: subprocess.Popen[str]) -> tuple[float, float]:
    """The longest turn since the last answer, in ms, and the cost of a malloc and a free."""
    assert target.stdout
    target.send_signal(signal.SIGUSR1)
    longest_ns, pair_ns = map(float, target.stdout.readline().split())
    return longest_ns / 1e6, pair_ns


def measure(name: str, command: Sequence[str | Path], scratch: Path) -> None:
    quiet, pauses, slowdowns = [], [], []
    for _ in range(ROUNDS):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as target:
            try:
                assert target.stdout and target.stdout.readline()
                ask(target)
                time.sleep(0.4)
                quiet_ms, before_ns = ask(target)
                quiet.append(quiet_ms)
                for _ in range(2):
                    line = [POOLSCOPE, "attach", str(target.pid), "--for", "100ms", "-o", scratch]
                    said = subprocess.run(
                        list(map(str, line)), capture_output=True, text=True, check=True
                    )
                    assert "note: recording" in said.stderr, said.stderr
                    time.sleep(0.2)
                    pause_ms, after_ns = ask(target)
                    pauses.append(pause_ms)
                    slowdowns.append(after_ns / before_ns)
            finally:
                target.kill()
    report(
        f"attach, {name}: longest pause / median of {len(pauses)} visits / longest with no visit",
        f"{max(pauses):.1f} / {statistics.median(pauses):.1f} / {max(quiet):.1f} ms",
        f"{MOST_PAUSE_MS} ms",
        max(pauses) <= MOST_PAUSE_MS,
    )
    if command[0] != sys.executable:
        slowdown = statistics.median(slowdowns)
        report(f"attach, {name}: malloc and free afterwards / before", f"{slowdown:.2f}x")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        program, source = scratch / "stalls", Path(__file__).with_name("stalls.c")
        subprocess.run(["cc", "-O2", "-fno-builtin", "-pthread", source, "-o", program], check=True)
        targets: dict[str, list[str | Path]] = {
            "one busy thread": [program, "1", "1", "0"],
            "64 threads": [program, "64", "1", "5000"],
            f"a fragmented heap of {HEAP_MIB} MiB": [program, "1", HEAP_MIB, "500"],
            "a busy Python": [sys.executable, "-c", PYTHON],
        }
        for name, command in targets.items():
            measure(name, command, scratch / "run")


if __name__ == "__main__" and not ONLY_INPUTS:
    main()
