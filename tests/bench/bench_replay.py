"""How fast `replay` runs one setting, and how that depends on the number of live blocks.

A setting's cost is what it adds to the command, on one thread: reading the trace and measuring
the fidelity are paid once, however many settings follow.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

from harness import (
    MIB,
    ONLY_INPUTS,
    POOLSCOPE,
    RELEASE,
    Cost,
    Round,
    interleave,
    kept,
    median,
    report,
    run,
)

EVENTS = 3_000_000
LIVE_BLOCKS = (1_000, 10_000, 100_000)
PATTERNS = ("layers", "random")
ROUNDS = 3
TARGET_EVENTS_PER_S = 5e6
FLAT_RATIO = 2.0
OTHER_SETTINGS = (
    "expandable_segments:True",
    "max_split_size_mb:32",
    "max_split_size_mb:128",
    "roundup_power2_divisions:4",
    "expandable_segments:True,roundup_power2_divisions:16",
)


def history(pattern: str, blocks: int) -> Path:
    def make(path: Path) -> None:
        run([RELEASE / "examples/made_history", path, str(EVENTS), str(blocks), pattern])

    return kept(f"replay-{pattern}-{blocks}-{EVENTS}.pscope", make)


def replay(path: Path, settings: tuple[str, ...]) -> Cost:
    confs = [word for conf in ("default", *settings) for word in ("--conf", conf)]
    return run([POOLSCOPE, "replay", path, "--quick", *confs], {"RAYON_NUM_THREADS": "1"})


def event_s(blocks: int, costs: Round) -> float:
    added_s = costs[f"all {blocks}"].cpu_s - costs[f"one {blocks}"].cpu_s
    return added_s / len(OTHER_SETTINGS) / EVENTS


def measure(pattern: str) -> None:
    contenders = {
        f"{name} {blocks}": partial(replay, history(pattern, blocks), settings)
        for blocks in LIVE_BLOCKS
        for name, settings in (("one", ()), ("all", OTHER_SETTINGS))
    }
    if ONLY_INPUTS:
        return
    rounds = interleave(contenders, ROUNDS)
    for blocks in LIVE_BLOCKS:
        each_s = median(rounds, partial(event_s, blocks))
        report(
            f"replay, each setting: {pattern}, {blocks:,} live blocks",
            f"{1e-6 / each_s:.1f} M events/s ({each_s * 1e9:.0f} ns)",
            "at least 5 M events/s",
            1 / each_s >= TARGET_EVENTS_PER_S,
        )
    fewest, most = LIVE_BLOCKS[0], LIVE_BLOCKS[-1]
    ratio = median(rounds, lambda costs: event_s(most, costs) / event_s(fewest, costs))
    report(
        f"replay, time per event with {most:,} live blocks against {fewest:,}: {pattern}",
        f"{ratio:.2f}x",
        f"nearly flat (at most {FLAT_RATIO:.0f}x)",
        ratio <= FLAT_RATIO,
    )
    whole_s = median(rounds, lambda costs: costs[f"one {most}"].cpu_s)
    peak_bytes = median(rounds, lambda costs: costs[f"all {most}"].peak_rss_bytes)
    report(
        f"replay, reading, fidelity and the first setting: {pattern}, {most:,} live blocks",
        f"{EVENTS / whole_s / 1e6:.1f} M events/s, {peak_bytes / MIB:.0f} MiB",
    )


if __name__ == "__main__":
    for name in PATTERNS:
        measure(name)
