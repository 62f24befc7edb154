"""Runs every command of the README and the guide, and follows every link of the manual."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import pytest
from conftest import PACKAGE, REPOSITORY

PAGES = ["README.md", "docs/guide.md"]
BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# CI runs these itself: .ci/run calls tests/run, and tests/ship installs with cargo and with pip.
RUN_BY_CI = ("tests/run", "cargo install ", "pip install ")
# The executable is built already.
PRELUDE = 'cargo() { [ "$1 $2 $3" = "run --release --" ] && poolscope "${@:4}"; }\n'


def sections():
    for page in PAGES:
        for section in re.split(r"^(?=## )", (REPOSITORY / page).read_text(), flags=re.MULTILINE):
            if blocks := BLOCK.findall(section):
                yield pytest.param(blocks, id=f"{page}: {section.splitlines()[0].strip('# ')}")


def commands(blocks):
    """Each command, with the first line of what the page shows it to print."""
    for kind, text in blocks:
        lines = text.splitlines()
        for line, after in zip(lines, [*lines[1:], ""], strict=True):
            if kind == "console" and line.startswith("$ "):
                yield line[2:], "" if after.startswith("$ ") else after
            elif kind == "sh" and line and not line.startswith(("#", *RUN_BY_CI)):
                yield line, ""


def words(text):
    """The words that do not change from run to run."""
    return [word for word in re.findall(r"\S+", text) if word.isalpha() and not word.endswith("iB")]


@pytest.mark.parametrize("blocks", list(sections()))
def test_the_commands_do_what_the_page_shows(blocks, tmp_path, request):
    steps = list(commands(blocks))
    shutil.copytree(REPOSITORY / "samples", tmp_path / "samples")
    shutil.copytree(REPOSITORY / "tests/data/snapshots", tmp_path / "tests/data/snapshots")
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(PACKAGE)}
    if any("train.py" in command for command, _ in steps):
        env["PATH"] = f"{request.getfixturevalue('cpu').parent}:{env['PATH']}"
    script = PRELUDE + "".join(
        f"{{ {command}\n}} >{n}.out 2>{n}.err; echo $? >{n}.code\n"
        for n, (command, _) in enumerate(steps)
    )
    shell = subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=env, start_new_session=True)
    try:
        shell.wait(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    for n, (command, shown) in enumerate(steps):
        out, err, code = ((tmp_path / f"{n}.{end}").read_text() for end in ["out", "err", "code"])
        stated = re.search(r"# .*exits with (\d+)", command)
        assert int(code) == (int(stated[1]) if stated else 0), f"{command}\n{out}{err}"
        start = words(shown)[:4]
        assert words(out)[: len(start)] == start, f"{command}\n{out}"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").rglob("*.md")]
    broken = []
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert len(pages) > 20
    assert not broken
