"""The commands as functions, for notebooks and tests. The command line computes each answer."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from . import _recording, paddle
from ._command import Error, flags, run

Input: TypeAlias = "str | os.PathLike[str] | Sequence[paddle.Row]"
"""Whatever the commands take, a `Recording`, or the rows of Paddle's table."""


class Report(dict[str, Any]):
    """What a command prints with `--json`. It shows itself as the command's text."""

    text: str = ""

    def __repr__(self) -> str:
        return self.text


class Summary(Report):
    """The report of `summary`."""


class Check(Report):
    """The report of `check`. It is true only if every gate passed, so `assert` can take it."""

    def __bool__(self) -> bool:
        return bool(self["passed"])


Kind = TypeVar("Kind", bound=Report)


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
    return _report(Summary, "summary", inputs, options)


def top(input: Input | None = None, **options: object) -> Report:
    """Who holds the memory: `top(by="role")`, `top("traces", at="oom")`."""
    return _report(Report, "top", () if input is None else (input,), options)


def why(input: Input | None = None, **options: object) -> Report:
    """Why memory ran out, and what would fix it."""
    return _report(Report, "why", () if input is None else (input,), options)


def trend(input: Input | None = None, **options: object) -> Report:
    """Whether memory leaks, is retained, or has levelled off."""
    return _report(Report, "trend", () if input is None else (input,), options)


def check(*inputs: Input, **options: object) -> Check:
    """Holds a run against limits: `assert check(max_peak="2GiB")`."""
    return _report(Check, "check", inputs, options)


def fit(*inputs: Input, vary: str, command: Sequence[object] = (), **options: object) -> Report:
    """Predicts a large run from small ones: `fit("b2", "b3", vary="batch", capacity="24GiB")`.

    A `command` in place of the inputs is recorded once for each of `values`, as in
    `fit(vary="batch", command=["python", "train.py", "--batch", "{batch}"])`.
    """
    if isinstance(command, str):
        raise TypeError("give the command as a list of words")
    if bool(inputs) == bool(command):
        raise TypeError("give either the small runs or a command that makes them")
    options = {"vary": vary, **options}
    if inputs:
        return _report(Report, "fit", inputs, options)
    found = Report(json.loads(run("fit", *flags(options), "--json", "--", *map(str, command))))
    # The text comes from the same runs, which are not recorded again.
    paths = [own["path"] for own in found["runs"]]
    again = flags(options | dict.fromkeys(["values", "output", "steps"]))
    found.text = run("fit", *again, *_as_operands(paths), shows_remarks=False).decode().rstrip()
    return found


def _report(
    kind: type[Kind], command: str, inputs: Sequence[Input], options: Mapping[str, object]
) -> Kind:
    paths, given = _arguments(inputs)
    arguments = [command, *flags(options), *_as_operands(paths)]
    found = kind(json.loads(run(*arguments, "--json", given=given)))
    found.text = run(*arguments, given=given, shows_remarks=False).decode().rstrip()
    return found


def _as_operands(paths: Sequence[str]) -> list[str]:
    """Writes a name that looks like a flag as a path, since to `fit` a `--` means a command."""
    return [f"./{path}" if path.startswith("-") and path != "-" else path for path in paths]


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
