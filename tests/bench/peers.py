"""A Python with memray and matplotlib, installed on first use."""

from __future__ import annotations

import functools
import shutil
import subprocess
from pathlib import Path

from harness import WORK

PINS = ("memray==1.21.0", "matplotlib==3.11.2")
# A version manager's shim would add a hundred shells to a recording.
SYSTEM_PYTHON = shutil.which("python3", path="/usr/bin") or "python3"


@functools.cache
def python() -> Path:
    home = WORK / "venv"
    stamp = home / ",".join(PINS)
    if not stamp.exists():
        subprocess.run([SYSTEM_PYTHON, "-m", "venv", home], check=True)
        install = ["install", "--quiet", "--disable-pip-version-check", *PINS]
        subprocess.run([home / "bin/pip", *install], check=True)
        stamp.touch()
    return home / "bin/python"
