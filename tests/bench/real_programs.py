"""Real programs that hold their memory in different ways, each with a job of a few hundred MiB."""

from __future__ import annotations

import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import peers
from harness import REPOSITORY, kept
from workloads import Workload, saved

DICTS = """\
rows = [{"id": n, "name": f"user {n}", "score": n / 7} for n in range(800_000)]
print(sum(row["id"] for row in rows))
"""
SPIKE = """\
import time
time.sleep(0.6)
len(b"x" * (300 << 20))
time.sleep(0.6)
"""
PANDAS = """\
import numpy as np
import pandas as pd
random = np.random.default_rng(1)
sales = pd.DataFrame({"shop": random.integers(0, 5000, 3_000_000), "sum": random.random(3_000_000)})
sales["note"] = "shop " + sales["shop"].astype(str)
shops = pd.DataFrame({"shop": range(5000), "town": [f"town {n % 70}" for n in range(5000)]})
joined = sales.merge(shops, on="shop")
ordered = joined.sort_values("sum")
print(ordered.groupby("town")["sum"].sum().max())
"""
TORCH = """\
import torch
layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 8)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    loss = model(torch.randn(12, 192, 512)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
NODE = """\
const rows = [];
for (let n = 0; n < 2e6; n++) rows.push({ id: n, name: `user ${n}`, tags: [n, n + 1] });
console.log(rows.length);
"""
JAVA = """\
import java.util.*;
public class Rows {
    public static void main(String[] arguments) {
        Map<Integer, String> rows = new HashMap<>();
        for (int n = 0; n < 2_000_000; n++) rows.put(n, "user " + n);
        System.out.println(rows.size());
    }
}
"""
CXX = """\
#include <bits/stdc++.h>
bool matches(const std::string &text) { return std::regex_match(text, std::regex("a+b")); }
"""
RUBY = 'rows = (1..800_000).map { |n| { id: n, name: "user #{n}" * 4 } }; puts rows.size'
PERL = 'my %rows; $rows{"user $_"} = [$_, "name $_"] for 1 .. 1_000_000; print scalar %rows'
SQL = """\
create table item(id integer primary key, name text);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 900000)
insert into item select i, printf('%0100d', i * 7919 % 1000003) from n;
create index by_name on item(name);
"""
# The server listens only on a socket in a directory of its own.
REDIS = """\
cd "$(mktemp -d)"
redis-server --port 0 --unixsocket socket --save '' --enable-debug-command yes &
until redis-cli -s socket ping; do sleep 0.05; done
redis-cli -s socket debug populate 1500000 key 100
redis-cli -s socket shutdown nosave
wait
rmdir "$PWD"
"""


def lines(path: Path) -> None:
    numbers = random.Random(1)
    with path.open("w") as out:
        out.writelines(
            f"{numbers.getrandbits(64):x} order {n} of shop {n % 977}\n" for n in range(1_600_000)
        )


def history(path: Path) -> None:
    """A repository in which a file of 8 MiB changes 16 times."""
    git = [
        "git",
        "-C",
        str(path),
        "-c",
        "user.name=bench",
        "-c",
        "user.email=bench@example.invalid",
    ]
    subprocess.run(["git", "init", "-q", path], check=True)
    text = kept("lines.txt", lines).read_bytes()
    for version in range(16):
        (path / "orders").write_bytes(text[version << 16 :][: 8 << 20])
        subprocess.run([*git, "add", "orders"], check=True)
        subprocess.run([*git, "commit", "-qm", str(version)], check=True)


def with_pandas(path: Path) -> None:
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--target",
        str(path / "site-packages"),
    ]
    subprocess.run(
        [
            *install,
            "--python-version",
            system_python_version(),
            "--only-binary=:all:",
            "pandas",
            "pyarrow",
        ],
        check=True,
    )


def system_python_version() -> str:
    return subprocess.check_output([peers.SYSTEM_PYTHON, "-V"], text=True).split()[1]


def python(name: str, script: str, **env: str) -> Workload:
    return Workload(name, [peers.SYSTEM_PYTHON, saved(f"{name}.py", script)], env)


TORCH_PYTHON = REPOSITORY / "target/tools/torch-cpu/bin/python"
PROGRAMS: dict[str, Callable[[], Workload]] = {
    "dicts": lambda: python("dicts", DICTS),
    "spike": lambda: python("spike", SPIKE),
    "node": lambda: Workload("node", ["node", saved("rows.js", NODE)]),
    "java": lambda: Workload("java", ["java", saved("Rows.java", JAVA)]),
    "cc1plus": lambda: Workload("c++", ["c++", "-O1", "-S", "-o-", saved("regex.cpp", CXX)]),
    "ruby": lambda: Workload("ruby", ["ruby", "-e", RUBY]),
    "redis": lambda: Workload("redis", ["sh", "-c", REDIS]),
    "sqlite": lambda: Workload("sqlite", ["sqlite3", ":memory:", SQL]),
    "perl": lambda: Workload("perl", ["perl", "-e", PERL]),
    "xz": lambda: Workload(
        "xz", ["sh", "-c", f"head -c 8M {kept('lines.txt', lines)} | xz -9 -T1"]
    ),
    "sort": lambda: Workload("sort", ["sort", kept("lines.txt", lines)]),
    "git": lambda: Workload("git", ["git", "-C", kept("history", history), "repack", "-adfq"]),
    "pandas": lambda: python(
        "pandas_job", PANDAS, PYTHONPATH=str(kept("pandas", with_pandas) / "site-packages")
    ),
    "torch": lambda: Workload("torch", [TORCH_PYTHON, saved("training.py", TORCH)]),
}


def is_installed(workload: Workload) -> bool:
    return shutil.which(workload.command[0]) is not None
