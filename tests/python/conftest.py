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
# Without compiled modules, each `import torch` takes ten seconds longer.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("PYTHONPYCACHEPREFIX", str(TARGET / "tools/pycache"))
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


class Forker:
    """One Python that has imported PyTorch's CUDA build, and runs each script in a fork."""

    def __init__(self, *modules):
        self.process = subprocess.Popen(
            [tool("torch-cuda"), Path(__file__).with_name("forked.py"), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ
            | {"OMP_NUM_THREADS": "1"}
            | {"PYTHONPATH": os.pathsep.join([str(PACKAGE), os.environ.get("PYTHONPATH", "")])},
        )

    def run(self, job, *command, record=None, **options):
        """Returns the exit code and the output. `record` is the directory of a recording."""
        output = job.path / "output.txt"
        asked = {
            "command": list(map(str, command)),
            "directory": str(job.path),
            "env": job.env,
            "output": str(output),
            "record": record and {"directory": record, **options},
        }
        print(json.dumps(asked), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline()), output.read_text()

    def record(self, job, source, directory="run", code=0, **options):
        job.write(source)
        found, output = self.run(job, "job.py", record=directory, **options)
        assert found == code, output
        return output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


@pytest.fixture(scope="session")
def forker():
    with Forker() as own:
        yield own
