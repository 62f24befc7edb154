"""`summary` and `plot`, for notebooks. The command line computes both."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from . import _recording, paddle
from ._command import Error, flags, run

Input: TypeAlias = "str | os.PathLike[str] | Sequence[paddle.Row]"
"""Whatever the commands take, a `Recording`, or the rows of Paddle's table."""


class Summary(dict[str, Any]):
    """What `poolscope summary --json` prints. It shows itself as the command's text."""

    text: str = ""

    def __repr__(self) -> str:
        return self.text


class Chart:
    """A picture that a notebook shows."""

    def __init__(self, content: bytes, path: Path | None) -> None:
        self.content = content
        """The bytes of a PNG, or of an SVG if that is what `path` names."""
        self.path = path

    def _repr_png_(self) -> bytes | None:
        return self.content if self.content.startswith(b"\x89PNG") else None

    def _repr_svg_(self) -> str | None:
        return None if self._repr_png_() else self.content.decode()

    def __repr__(self) -> str:
        return f"<poolscope.Chart in {self.path}>" if self.path else "<poolscope.Chart>"


def summary(*inputs: Input, **options: object) -> Summary:
    """What happened, by default in the latest recording. Options are the command's:
    `summary("traces", pool="gpu:0", lifetimes=True)`."""
    paths, given = _arguments(inputs)
    command = ["summary", *flags(options)]
    found = Summary(json.loads(run(*command, "--json", "--", *paths, given=given)))
    found.text = run(*command, "--", *paths, given=given, shows_remarks=False).decode().rstrip()
    return found


def plot(
    input: Input | None = None, output: str | os.PathLike[str] | None = None, **options: object
) -> Chart:
    """The paired chart, by default of the latest recording. It is also written to `output`, a PNG
    or SVG file. Options are the command's: `plot("traces", step=3, log=True)`."""
    paths, given = _arguments(() if input is None else (input,))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "chart.png") if output is None else Path(output)
        run("plot", *flags({"output": path, **options}), "--", *paths, given=given)
        return Chart(path.read_bytes(), None if output is None else path)


def _arguments(inputs: Sequence[Input]) -> tuple[list[str], bytes]:
    """The commands' arguments for these inputs, and their standard input."""
    if not inputs:
        directory = _recording.latest or os.environ.get("POOLSCOPE_DIR")
        if not directory:
            raise Error("nothing has been recorded here: name a trace, or call poolscope.record")
        inputs = [directory]
    paths, tables = [], []
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            paths.append(os.fspath(given))
        else:
            paths.append("-")
            tables.append(paddle.table(given).encode())
    if len(tables) > 1:
        raise Error("only one list of rows can be given at a time")
    return paths, b"".join(tables)
