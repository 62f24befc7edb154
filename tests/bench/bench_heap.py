"""A heap's replays against real runs, and their speed: bench_heap.py [PROGRAM... | speed]."""

from __future__ import annotations

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import workloads
from harness import MIB, ONLY_INPUTS, POOLSCOPE, REPOSITORY, interleave, kept, median, report, run
from real_programs import is_installed, lines, python
from workloads import Workload, saved

CONFS = [
    "default",
    "MALLOC_ARENA_MAX=1",
    "MALLOC_MMAP_THRESHOLD_=131072",
    "jemalloc",
    "jemalloc MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0",
    "mimalloc",
    "tcmalloc",
]
SQL = """\
create table item(id integer primary key, name text);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 250000)
insert into item select i, printf('%0100d', i * 7919 % 1000003) from n;
create index by_name on item(name);
"""
PERL = 'my %rows; $rows{"user $_"} = [$_, "name $_"] for 1 .. 300_000; print scalar %rows'
RECORDS = """\
import json
rows = [{"id": n, "name": f"user {n}", "tags": [f"t{n % 13}"]} for n in range(60_000)]
print(len(json.loads(json.dumps(rows))))
"""
# Each worker of a pool takes a turn at a large request, and caches a little of it.
SERVICE = """\
import threading, time
from concurrent.futures import ThreadPoolExecutor
cache, turn, together = [], threading.Lock(), threading.Barrier(8)
def serve(number):
    with turn:
        parts = [b"x" * (2000 + n * 7919 % 6000) for n in range(3000)]
        cache.append(parts[::100])
        del parts
        time.sleep(0.03)
    together.wait()
with ThreadPoolExecutor(8) as pool:
    list(pool.map(serve, range(16)))
"""
BUFFERS = """\
const kept = [];
for (let n = 0; n < 3000; n++) {
  kept.push(Buffer.alloc(20000 + ((n * 7) % 9000), 1));
  Buffer.alloc(30000, 1);
}
"""
CXX = """\
#include <map>
#include <string>
#include <vector>
int size(std::map<std::string, std::vector<int>> &rows) { return rows["a"].size(); }
"""


def text() -> Path:
    """Three MiB of lines."""
    return kept(
        "few-lines.txt",
        lambda path: path.write_bytes(kept("lines.txt", lines).read_bytes()[: 3 * MIB]),
    )


def idle_heap(mode: str, mebibytes: int) -> Workload:
    program, source = workloads.WORK / "idle_heap", REPOSITORY / "tests/programs/idle_heap.c"
    workloads.WORK.mkdir(exist_ok=True)
    subprocess.run(
        ["cc", "-O1", "-g", "-fno-builtin", "-pthread", source, "-o", program], check=True
    )
    return Workload(mode, [program, mode, str(mebibytes)])


def compiler() -> Workload:
    program = subprocess.check_output(["c++", "-print-prog-name=cc1plus"], text=True).strip()
    source = saved(
        "rows.ii", subprocess.check_output(["c++", "-E", "-xc++", "-"], input=CXX, text=True)
    )
    return Workload(
        "cc1plus", [program, "-quiet", "-O1", "-fpreprocessed", source, "-o", os.devnull]
    )


PROGRAMS: dict[str, Callable[[], Workload]] = {
    "sqlite": lambda: Workload("sqlite", ["sqlite3", ":memory:", SQL]),
    "perl": lambda: Workload("perl", ["perl", "-e", PERL]),
    "python": lambda: python("json_rows", RECORDS, PYTHONMALLOC="malloc"),
    "python-threads": lambda: python("service", SERVICE),
    "cc1plus": compiler,
    "xz": lambda: Workload("xz", ["xz", "-9", "-T1", "-c", text()]),
    "sort": lambda: Workload(
        "sort", ["sort", "--parallel=1", kept("lines.txt", lines)], {"LC_ALL": "C"}
    ),
    "zstd-threads": lambda: Workload("zstd", ["zstd", "-T8", "-c", kept("lines.txt", lines)]),
    "node": lambda: Workload("node", ["node", saved("buffers.js", BUFFERS)]),
    "arenas": lambda: idle_heap("arenas", 20),
    "large": lambda: idle_heap("large", 20),
    "exchange": lambda: idle_heap("exchange", 8),
}


def real_peak(workload: Workload, line: str | None) -> int:
    """The kernel's peak for the program, after a shell has run `line`."""
    script = f"{line or ':'}; exec {shlex.join(map(str, workload.command))}"
    # Producers race their consumers, and one run's peak can be a tenth off the next one's.
    runs = range(3 if workload.name == "exchange" else 1)
    return statistics.median_low(
        run(["sh", "-c", script], workload.env).peak_rss_bytes for _ in runs
    )


def measure(
    name: str, workload: Workload, scratch: Path, errors: list[float], shares: list[float]
) -> None:
    workload.under_poolscope(scratch, *workloads.NO_BUDGET)
    replay = workloads.ask("replay", scratch, *(f"--conf={conf}" for conf in CONFS))
    peaks = {result["line"]: real_peak(workload, result["line"]) for result in replay["results"]}
    own = [result["peak_rss_bytes"] / peaks[result["line"]] - 1 for result in replay["results"]]
    errors += own
    cells = (
        f"{peak / MIB:.0f} {error:+.1%}" for peak, error in zip(peaks.values(), own, strict=True)
    )
    report(f"{name}, trust {replay['fidelity']['trust']}", " / ".join(cells))

    fixes: list[dict[str, Any]] = workloads.ask("why", scratch)["process"]["fixes"]
    for fix in fixes:
        peak = peaks.get(fix["line"]) or real_peak(workload, fix["line"])
        shares.append((peaks[None] - peak) / fix["saved_bytes"])
        report(
            f"{name}, the fix `{fix['conf']}`",
            f"{shares[-1]:.0%} of {fix['saved_bytes'] / MIB:.0f} MiB",
        )


def accuracy(names: list[str]) -> None:
    errors: list[float] = []
    shares: list[float] = []
    report(
        "The real peak in MiB, and the prediction's error, under",
        " / ".join(f"`{conf}`" for conf in CONFS),
    )
    for name in names:
        workload = PROGRAMS[name]()
        if not is_installed(workload):
            report(name, f"SKIPPED: {workload.command[0]} is not installed")
        elif not ONLY_INPUTS:
            with tempfile.TemporaryDirectory() as scratch:
                measure(name, workload, Path(scratch, "run"), errors, shares)
    if errors:
        near, worst = sum(abs(error) <= 0.05 for error in errors), max(map(abs, errors))
        report(
            "Predicted peaks within 5%",
            f"{near} of {len(errors)}",
            "9 of 10",
            near >= 0.9 * len(errors),
        )
        typical = statistics.median(map(abs, errors))
        report(
            "The largest error", f"{worst:.1%}; the median is {typical:.1%}", "12%", worst <= 0.12
        )
    if shares:
        report(
            "The least that a fix gave of its stated saving",
            f"{min(shares):.0%}",
            "50%",
            min(shares) >= 0.5,
        )


def speed() -> None:
    many_live = Workload("perl", ["perl", "-e", PERL.replace("300_000", "1_000_000")])
    for workload in [workloads.churn(20_000_000), workloads.sqlite(), many_live]:
        trace = workload.recording("poolscope")
        if ONLY_INPUTS:
            continue
        command: list[str | Path] = [POOLSCOPE, "replay", trace, "--conf=default", "--json"]
        events = json.loads(subprocess.check_output(command))["events"]
        one_core = {"RAYON_NUM_THREADS": "1"}
        contenders = {
            "one": partial(run, command, one_core),
            # These programs have one thread, so this setting does the same work again.
            "two": partial(run, [*command, "--conf=MALLOC_ARENA_MAX=1"], one_core),
        }
        rounds = interleave(contenders, 5)
        for what, seconds in [
            ("each setting", median(rounds, lambda costs: costs["two"].cpu_s - costs["one"].cpu_s)),
            ("reading and the first setting", median(rounds, lambda costs: costs["one"].cpu_s)),
        ]:
            rate = events / seconds / 1e6
            title = f"Replaying {workload.name}, {events / 1e6:.0f} M events, on one core: {what}"
            report(title, f"{rate:.1f} M events/s", "5 M", rate >= 5)


def main() -> None:
    words = [word for word in sys.argv[1:] if word in PROGRAMS or word == "speed"] or [
        *PROGRAMS,
        "speed",
    ]
    if names := [word for word in words if word in PROGRAMS]:
        accuracy(names)
    if "speed" in words:
        speed()


if __name__ == "__main__":
    main()
