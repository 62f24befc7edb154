"""These tests run real programs, in the Pythons that tests/setup/pytorch installs."""

import csv
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).absolute()
PACKAGE = REPOSITORY / "recorder/python"
os.environ["PATH"] = f"{TARGET / 'debug'}:{os.environ['PATH']}"
sys.path.insert(0, str(PACKAGE))


def tool(*names):
    """The first of these environments' Pythons that is installed."""
    for name in names:
        folder = TARGET / "tools" / name
        if (folder / "done").exists() or any(folder.glob("fake-*")):
            return folder / "bin/python"
    pytest.skip(f"{names[0]} is not installed")


@pytest.fixture
def cpu():
    return tool("torch-cpu", "torch-cuda")


@pytest.fixture
def cuda():
    return tool("torch-cuda")


class Job:
    """A scratch directory, with a script and the traces in its `run`."""

    def __init__(self, path):
        self.path = path
        self.env = {"OMP_NUM_THREADS": "1"}
        self.source = ""

    def install_package(self):
        self.env["PYTHONPATH"] = str(PACKAGE)
        return self

    def write(self, source):
        self.source = textwrap.dedent(source)
        (self.path / "job.py").write_text(self.source)

    def execute(self, *command, code=0):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.path,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=600,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def run(self, python, source, code=0):
        self.write(source)
        return self.execute(python, "job.py", code=code)

    def record(self, python, source, options="--pools tensors", code=0):
        self.write(source)
        record = ["poolscope", "record", "-o", "run", *options.split(), "--"]
        return self.execute(*record, python, "job.py", code=code)

    def ask(self, line):
        return json.loads(self.execute("poolscope", *line.split(), "--json").stdout)

    def traces(self):
        return sorted(self.ask("summary run")["traces"], key=lambda trace: trace["start_unix_us"])

    def pools(self, index=0):
        return {pool["name"]: pool for pool in self.traces()[index]["pools"]}

    def rows(self, options=""):
        table = self.execute("poolscope", "table", "run", "--columns", "all", *options.split())
        return list(csv.DictReader(table.stdout.splitlines(), delimiter="\t"))

    def line(self, tag):
        """The number of the script's line that ends in `# tag`."""
        (number,) = (n for n, s in enumerate(self.source.split("\n"), 1) if s.endswith(f"# {tag}"))
        return number

    def own_frames(self, options):
        """By their bytes, the script's functions and lines in the stacks that `top` shows."""
        sites = self.ask(f"top run --by stack --limit 1000 {options}")["sites"]
        own = lambda frame: (frame["file"] or "").endswith("job.py")  # noqa: E731
        return {
            site["bytes"]: [(f["function"], f["line"]) for f in site["frames"] if own(f)]
            for site in sites
        }


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
