"""The programs that the benchmarks record."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peers
from harness import POOLSCOPE, REPOSITORY, Cost, kept, run
from harness import WORK as WORK

NO_BUDGET = ("--max-size", "100GiB")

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
    script: str | None = None
    """The same work from inside Python, the only program that memray records."""
    length: int = 1
    """Tells a workload's longer runs from its shorter ones."""

    def run(self, *prefix: str | Path) -> Cost:
        return run([*prefix, *self.command], self.env)

    def plain(self) -> Cost:
        return self.run()

    def under_poolscope(self, directory: Path, *options: str) -> Cost:
        """Records into `directory`, replacing what it holds."""
        shutil.rmtree(directory, ignore_errors=True)
        return self.run(POOLSCOPE, "record", "-o", directory, *options, "--")

    def under_heaptrack(self, directory: Path) -> Cost:
        """Records into `directory`, replacing what it holds."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        return self.run("heaptrack", "-o", directory / "heaptrack")

    def without_memray(self) -> Cost:
        """What `under_memray` costs less the tracking: the figure to subtract from it."""
        return self._in_python("contextlib.nullcontext()")

    def under_memray(self, directory: Path, native: bool = True) -> Cost:
        """Records into `directory`, replacing what it holds. Not `native` is Python stacks only."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        path = str(directory / "memray.bin")
        return self._in_python(f"memray.Tracker({path!r}, native_traces={native})")

    def _in_python(self, context: str) -> Cost:
        if self.script is None:
            raise ValueError(f"{self.name} cannot run inside Python")
        imports = "import contextlib, ctypes, json, memray, sqlite3"
        program = f"{imports}\nwith {context}: exec({self.script!r})"
        return run([peers.python(), "-c", program], self.env)

    def recording(self, tool: str) -> Path:
        """The file that a tool records, made once. Ours keeps every event."""
        tools: dict[str, Callable[[Path], Cost]] = {
            "poolscope": lambda to: self.under_poolscope(to, *NO_BUDGET),
            "poolscope-all": lambda to: self.under_poolscope(to, *NO_BUDGET, "--stacks", "all"),
            "heaptrack": self.under_heaptrack,
            "memray": self.under_memray,
        }
        name = re.sub(r"\W+", "-", f"{self.name} {self.length} {tool}")
        return only_file(kept(f"recordings/{name}", tools[tool]))


def churn(events: int, threads: int = 1) -> Workload:
    program, library = WORK / "churn", WORK / "churn.so"
    WORK.mkdir(exist_ok=True)
    source = REPOSITORY / "samples/c/churn.c"
    for output, options in [(program, []), (library, ["-shared", "-fPIC"])]:
        subprocess.run(["cc", "-O2", "-g", "-pthread", *options, source, "-o", output], check=True)
    name = "churn" if threads == 1 else f"churn on {threads} threads"
    arguments = f"(ctypes.c_char_p * 3)(b'churn', b'{events}', b'{threads}')"
    script = f"assert ctypes.CDLL({str(library)!r}).main(3, {arguments}) == 0"
    return Workload(name, [program, str(events), str(threads)], script=script, length=events)


def saved(name: str, script: str) -> Path:
    """A script as a file, since a line break in a command would spoil heaptrack's recording."""
    WORK.mkdir(exist_ok=True)
    (WORK / name).write_text(script)
    return WORK / name


def python(repeats: int = 1) -> Workload:
    script = PYTHON_SCRIPT * repeats
    command: list[str | Path] = [peers.SYSTEM_PYTHON, saved(f"records-{repeats}.py", script)]
    return Workload("python", command, {"PYTHONMALLOC": "malloc"}, script, repeats)


def sqlite(repeats: int = 1) -> Workload:
    sql = "drop table item;".join([SQLITE_SCRIPT] * repeats)
    script = f"sqlite3.connect(':memory:').executescript({sql!r})"
    path = saved(f"items-{repeats}.sql", sql)
    command = ["sqlite3", ":memory:", f".read '{path}'"]
    return Workload("sqlite", command, script=script, length=repeats)


class Redis(Workload):
    """A server under `redis-benchmark`. The cost is the server's, and leaves the client out."""

    SOCKET = WORK / "redis.sock"
    TESTS = "set,get,incr,lpush,lpop,sadd,hset,zadd,lrange_100,mset"

    def run(self, *prefix: str | Path) -> Cost:
        self.SOCKET.unlink(missing_ok=True)
        with ThreadPoolExecutor() as client:
            load = client.submit(self.load)
            cost = super().run(*prefix)
            load.result()
        return cost

    def load(self) -> None:
        deadline = time.monotonic() + 30
        while not self.SOCKET.exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        server = ["-s", str(self.SOCKET)]
        requests = ["-n", str(self.length), "-P", "16", "-r", "100000", "-d", "100"]
        try:
            benchmark = ["redis-benchmark", *server, *requests, "-t", self.TESTS]
            subprocess.run(benchmark, check=True, capture_output=True)
        finally:
            subprocess.run(["redis-cli", *server, "shutdown", "nosave"], check=True)


def redis(requests: int = 80_000) -> Workload:
    """`requests` is the number for each of ten commands, which are sent 16 at a time."""
    WORK.mkdir(exist_ok=True)
    options: list[str | Path] = ["--port", "0", "--save", "", "--unixsocket", Redis.SOCKET]
    return Redis("Redis", ["redis-server", *options], length=requests)


def only_file(directory: Path) -> Path:
    (path,) = directory.iterdir()
    return path


def ask(*arguments: str | Path) -> Any:
    """The answer of a poolscope command, as JSON."""
    return json.loads(subprocess.check_output([POOLSCOPE, *arguments, "--json"]))


def events(trace: Path, *filters: str) -> int:
    """How many events the filters select, in a trace that must have all of its own."""
    (summary,) = ask("summary", trace, *filters)["traces"]
    if summary["lost_events"] != 0 or summary["detail_begins_seq"] is not None:
        raise RuntimeError(f"{trace} lacks events")
    return int(summary["events"])
