"""`top` against `heaptrack_print`: do they name the same leading sites, and how fast?

With `--generate` it only records the workloads, whose traces it keeps for later runs.
"""

from __future__ import annotations

import functools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import MIB, POOLSCOPE, RELEASE, REPOSITORY, interleave, median, report, run

INPUTS = RELEASE.parent / "bench" / "top"
ROUNDS = 5
SPEED_UP = 3
LEADING_SITES = 5
TOLERANCE = 0.01
"""Of the peak. The tools find it at slightly different events, since heaptrack sums requests."""

Command = Sequence[str | Path]
Stacks = list[tuple[list[str], int]]
"""Function names, innermost first, with the requested bytes that they hold at the peak."""

SQL = """
create table t(id integer primary key, name text, score real);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 600000)
insert into t select i, printf('name-%d', i * 7919 % 100003), i % 997 from n;
create index by_name on t(name);
select count(*) from (select name, sum(score) from t group by name);
"""


@dataclass(frozen=True)
class Recording:
    name: str
    ours: Path
    heaptracks: Path
    repeatable: bool
    """Both runs reach the same peak, which threads do not."""


def compiled(compiler: str, source: str) -> Path:
    program = INPUTS / Path(source).stem
    if not program.exists():
        INPUTS.mkdir(parents=True, exist_ok=True)
        run([compiler, "-O2", "-g", "-pthread", REPOSITORY / source, "-o", program])
    return program


def record(name: str, command: Command, repeatable: bool = True) -> Recording:
    directory = INPUTS / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.run"
    if not directory.exists():
        partial = directory.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        # A budget would leave `top` fewer events to follow than heaptrack has.
        options = ["--stacks", "all", "--max-size", "64GiB"]
        run([POOLSCOPE, "record", "-o", partial / "ours", *options, "--", *command])
        run(["heaptrack", "-o", partial / "heaptrack", *command])
        partial.rename(directory)
    return Recording(name, directory / "ours", next(directory.glob("heaptrack.*")), repeatable)


def plain(function: str) -> str:
    """Without arguments and template parameters, which the tools print differently."""
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", function)) != function:
        function = shorter
    return (function.removesuffix(" const").split() or [""])[-1]


def our_stacks(recording: Recording, by: str, from_site: bool = False) -> Stacks:
    command: Command = [POOLSCOPE, "top", recording.ours, "--by", by, "--json"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    stacks: Stacks = []
    for site in json.loads(printed)["sites"]:
        frames = site["frames"][site["own_frame"] if from_site else 0 :]
        names = [plain(frame["function"]) for frame in frames if frame["function"]]
        stacks.append((names, site["requested_bytes"]))
    return stacks


def heaptrack_stacks(recording: Recording) -> Stacks:
    with tempfile.NamedTemporaryFile("r") as folded:
        cost = ["--flamegraph-cost-type", "peak"]
        run(["heaptrack_print", recording.heaptracks, "-F", folded.name, *cost])
        stacks: Stacks = []
        for line in folded:
            frames, _, size = line.rpartition(" ")
            names = [plain(re.sub(r" \([^()]*\)$", "", frame)) for frame in frames.split(";")]
            named = [name for name in reversed(names) if name and not name.startswith("0x")]
            stacks.append((named, int(size)))
        return stacks


def leaders(stacks: Stacks) -> list[str]:
    held: Counter[str] = Counter()
    for names, size in stacks:
        if names:
            held[names[0]] += size
    return [name for name, _ in held.most_common(LEADING_SITES)]


def compare_sites(recording: Recording) -> None:
    """Each tool's leading functions must hold the same bytes by the other's account."""
    ours, theirs = our_stacks(recording, "stack"), heaptrack_stacks(recording)
    functions = {*leaders(our_stacks(recording, "site", from_site=True)), *leaders(theirs)}

    def held(stacks: Stacks, function: str) -> int:
        return sum(size for names, size in stacks if function in names)

    peak = sum(size for _, size in theirs)
    worst = max(abs(held(ours, name) - held(theirs, name)) for name in functions) / peak
    report(
        f"{recording.name}: `top` against heaptrack on {len(functions)} leading functions",
        f"within {worst:.2%} of the peak",
        f"within {TOLERANCE:.0%}",
        worst <= TOLERANCE,
    )


def compare_speed(recording: Recording) -> None:
    # `heaptrack_print` reads every event, and so does `top` at the end, but not at an early peak.
    commands: dict[str, Command] = {
        "peak": [POOLSCOPE, "top", recording.ours],
        "end": [POOLSCOPE, "top", recording.ours, "--at", "end"],
        "peer": ["heaptrack_print", recording.heaptracks],
    }
    contenders = {name: functools.partial(run, command) for name, command in commands.items()}
    rounds = interleave(contenders, ROUNDS)
    peak = median(rounds, lambda costs: costs["peer"].wall_s / costs["peak"].wall_s)
    end = median(rounds, lambda costs: costs["peer"].wall_s / costs["end"].wall_s)
    peer_s = median(rounds, lambda costs: costs["peer"].wall_s)
    memory = max(costs[name].peak_rss_bytes for costs in rounds for name in ("peak", "end"))
    report(
        f"{recording.name}: `heaptrack_print`'s time ({peer_s:.2f} s) over `top`'s",
        f"{peak:.1f} at the peak, {end:.1f} at the end, in {memory / MIB:.0f} MiB",
        f"at least {SPEED_UP}",
        min(peak, end) >= SPEED_UP,
    )


def main() -> None:
    churn, shop = compiled("cc", "samples/c/churn.c"), compiled("c++", "tests/programs/shop.cpp")
    recordings = [
        record("churn", [churn, "10000000"]),
        record("churn, 2 threads", [churn, "10000000", "2"], repeatable=False),
        record("sqlite3", ["sqlite3", ":memory:", SQL]),
        record("2 million live blocks", [shop, "1000000"]),
    ]
    if "--generate" in sys.argv:
        return
    for recording in recordings:
        if recording.repeatable:
            compare_sites(recording)
        compare_speed(recording)


if __name__ == "__main__":
    main()
