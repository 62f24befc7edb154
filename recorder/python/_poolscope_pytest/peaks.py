"""Makes each test a phase of the recording, and reads its peak from there."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Generator, Mapping
from typing import Any

import poolscope
import pytest
from poolscope._command import run

PREFIX = "test "
MOST_NAME_CHARACTERS = 100
UNITS = ["B", "KiB", "MiB", "GiB", "TiB"]

Rises = dict[str, "int | None"]
"""By pool, how far its total rose above where it began. None if the recording cannot tell."""


def phase_of(node_id: str) -> str:
    """A unique name that is short enough for a trace, and has no `/`, which nests phases."""
    name = re.sub(r"[/,\s]", "_", node_id)
    # `test[a,b]` and `test[a b]` would otherwise be one phase.
    if len(name) > MOST_NAME_CHARACTERS or re.search(r"[,\s]|::.*/", node_id):
        name = f"{name[:MOST_NAME_CHARACTERS]}#{hashlib.sha256(node_id.encode()).hexdigest()[:8]}"
    return PREFIX + name


def read_traces(*options: str) -> list[Any]:
    directory = os.environ["POOLSCOPE_DIR"]
    report = json.loads(run("summary", directory, "--json", *options, shows_remarks=False))
    return list(report["traces"])


def exact_pools(trace: Any) -> list[Any]:
    """A light heap's figures are estimates, which a test must not pass or fail by."""
    return [pool for pool in trace["pools"] if not pool["estimated"]]


def rises_by_phase(traces: list[Any]) -> dict[str, Rises]:
    found: dict[str, Rises] = {}
    for trace in traces:
        for pool in exact_pools(trace):
            for phase in pool["phases"]:
                if phase["name"].startswith(PREFIX):
                    rises = found.setdefault(phase["name"], {})
                    rises.setdefault(pool["name"], rise_of(phase, trace["lost_events"] == 0))
    return found


def rise_of(phase: Mapping[str, Any], is_whole: bool) -> int | None:
    peak, opening = phase["peak_allocated_bytes"], phase["opening_allocated_bytes"]
    if phase["incomplete"] or not is_whole or peak is None or opening is None:
        return None
    return max(0, int(peak - opening))


def parse_size(size: object) -> int:
    """As the command line reads it: MB is a million bytes, and M and MiB are 1,048,576."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?b?)|b?)\s*", str(size).lower())
    if not match:
        pytest.fail(f"{size!r} is not a size such as '200MiB' or '1.5 GB'", pytrace=False)
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def shown(size: int | None) -> str:
    if size is None:
        return "unknown"
    power = min(max(size.bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{size / 1024**power:.{min(power, 1)}f} {UNITS[power]}"


class Peaks:
    def __init__(self, config: pytest.Config, marker: str, shows_table: bool) -> None:
        self.config, self.marker, self.shows_table = config, marker, shows_table
        self.tests: dict[str, str] = {}
        self.runs: dict[str, int] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        # A test that is run again gets a phase of its own.
        self.runs[item.nodeid] = number = self.runs.get(item.nodeid, 0) + 1
        name = phase_of(item.nodeid) + (f" ({number})" if number > 1 else "")
        with poolscope.phase(name):
            result = yield
        limits = {
            own.kwargs.get("pool"): own for own in reversed([*item.iter_markers(self.marker)])
        }
        if limits:
            traces = read_traces(f"--process={os.getpid()}", f"--phase={name}")
            if not any(pool["name"] == "heap" for own in traces for pool in exact_pools(own)):
                pytest.fail(
                    f"{self.marker} cannot be checked: the heap is not being recorded in full."
                    " Give `poolscope record` the option --heap exact",
                    pytrace=False,
                )
            rises = rises_by_phase(traces).get(name, {})
            for marker in limits.values():
                self.enforce(rises, *marker.args, **marker.kwargs)
        return result

    def enforce(self, rises: Rises, size: object = None, pool: str | None = None) -> None:
        limit = parse_size(size)
        # A test that leaves one of the usual pools alone is within any limit there.
        if (
            pool is not None
            and pool not in rises
            and not re.fullmatch(r"heap|cpu|gpu:\d+|pinned", pool)
        ):
            names = ", ".join(rises)
            pytest.fail(f"the test did not use pool {pool!r}, only {names}", pytrace=False)
        for name, rise in rises.items():
            if pool in (None, name) and rise is None:
                pytest.fail(f"the recording lacks some of this test's events in {name}", False)
            if pool in (None, name) and rise is not None and rise > limit:
                pytest.fail(
                    f"the test took {shown(rise)} in {name}, above its limit of {shown(limit)}",
                    pytrace=False,
                )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.tests[phase_of(report.nodeid)] = report.nodeid

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self.shows_table and self.tests):
            return
        found = {
            self.tests[name]: own
            for name, own in rises_by_phase(read_traces()).items()
            if name in self.tests
        }
        tests = sorted(found, key=lambda test: -max(own or 0 for own in found[test].values()))
        most = self.config.getoption("poolscope_top") or len(tests)
        pools = sorted({pool for test in tests[:most] for pool in found[test]})
        terminalreporter.section("peak memory, above each test's start")
        terminalreporter.line("".join(f"{pool:>12}" for pool in pools) + "  test")
        for test in tests[:most]:
            cells = (shown(found[test][pool]) if pool in found[test] else "" for pool in pools)
            terminalreporter.line("".join(f"{cell:>12}" for cell in cells) + f"  {test}")
        if len(tests) > most:
            terminalreporter.line(f"and {len(tests) - most} more; --poolscope-top=0 shows all")
