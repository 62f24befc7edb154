"""Runs the `poolscope` executable that came with this package."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping


class Error(Exception):
    """poolscope could not do what was asked. The message says why, and what to try."""


@functools.cache
def executable() -> str:
    # This is slow to import, and most programs never get here.
    from importlib import metadata

    # An environment need not be activated, so PATH is only the last resort.
    for distribution in metadata.distributions(name="poolscope"):
        for file in distribution.files or ():
            if file.stem == "poolscope" and os.path.isfile(path := str(file.locate())):
                return os.path.realpath(path)
    if found := shutil.which("poolscope"):
        return found
    raise Error("the poolscope executable is missing: install the package again")


def flags(options: Mapping[str, object]) -> list[str]:
    """`max_size="1GiB"` as `--max-size=1GiB`. True is a switch, None and False are left out, and a
    list repeats its flag."""
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, given in options.items()
        for value in (given if isinstance(given, list | tuple | range) else [given])
        if value is not None and value is not False
    ]


def run(*arguments: str, given: bytes = b"", shows_remarks: bool = True) -> bytes:
    """Returns the command's output. The command itself is not recorded."""
    environment = {k: v for k, v in os.environ.items() if k != "POOLSCOPE_DIR"}
    done = subprocess.run(
        [executable(), *arguments], input=given, capture_output=True, env=environment
    )
    remarks = done.stderr.decode(errors="replace").strip()
    # 1 is a check that failed, and 3 a result from a damaged trace. The report says so.
    if done.returncode not in (0, 3) and (done.returncode, arguments[0]) != (1, "check"):
        raise Error(remarks.removeprefix("error: ") or f"poolscope ended with {done.returncode}")
    if remarks and shows_remarks:
        print(remarks, file=sys.stderr)
    return done.stdout
