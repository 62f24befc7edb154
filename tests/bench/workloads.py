"""The programs that the benchmarks record."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import POOLSCOPE, RELEASE, REPOSITORY, Cost, run

WORK = RELEASE.parent / "bench"

PYTHON_SCRIPT = """
import json
records = [
    {"id": n, "name": f"user {n}", "score": n / 7, "tags": [f"t{n % 13}", f"u{n % 29}"]}
    for n in range(30_000)
]
for _ in range(10):
    records = json.loads(json.dumps(records))
print(len(records))
"""

SQLITE_SCRIPT = """
create table item(id integer primary key, name text, kind integer, price real);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 500000)
insert into item select i, printf('item %d of %s', i, hex(i * 7919 % 65536)), i % 1000, i / 7.0 from n;
create index by_name on item(name);
select count(*), sum(length(names)) from
  (select group_concat(upper(substr(name, 6)) || kind) names from item group by kind);
"""  # noqa: E501


@dataclass(frozen=True)
class Workload:
    name: str
    command: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)

    def plain(self) -> Cost:
        return run(self.command, self.env)

    def under_poolscope(self, directory: Path, *options: str) -> Cost:
        """Records into `directory`, replacing what it holds."""
        shutil.rmtree(directory, ignore_errors=True)
        return run([POOLSCOPE, "record", "-o", directory, *options, "--", *self.command], self.env)

    def under_heaptrack(self, directory: Path) -> Cost:
        """Records into `directory`, replacing what it holds."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        return run(["heaptrack", "-o", directory / "heaptrack", *self.command], self.env)


def churn(events: int, threads: int = 1) -> Workload:
    program = WORK / "churn"
    WORK.mkdir(exist_ok=True)
    source = REPOSITORY / "samples/c/churn.c"
    subprocess.run(["cc", "-O2", "-g", "-pthread", source, "-o", program], check=True)
    name = "churn" if threads == 1 else f"churn on {threads} threads"
    return Workload(name, [program, str(events), str(threads)])


def python() -> Workload:
    # A version manager's shim would add a hundred shells to the recording.
    interpreter = shutil.which("python3", path="/usr/bin") or "python3"
    return Workload("python", [interpreter, "-c", PYTHON_SCRIPT], {"PYTHONMALLOC": "malloc"})


def sqlite() -> Workload:
    return Workload("sqlite", ["sqlite3", ":memory:", SQLITE_SCRIPT])


def only_file(directory: Path) -> Path:
    (path,) = directory.iterdir()
    return path


def ask(*arguments: str | Path) -> Any:
    """The answer of a poolscope command, as JSON."""
    return json.loads(subprocess.check_output([POOLSCOPE, *arguments, "--json"]))
