"""Starting and stopping a recording from inside the program."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Literal

import _poolscope_agent as agent
from _poolscope_agent import errors, native

from . import _library
from ._command import Error, flags, run
from ._spans import label

latest: Recording | None = None


class Recording:
    """A recording that is on until `stop`, the end of its `with` block, or the program's end."""

    directory: Path
    """Holds the traces of this process and of the children that it starts meanwhile."""
    path: Path | None
    """This process's trace, once it is finished."""

    def __init__(self, directory: Path, replaced: Mapping[str, str | None] | None) -> None:
        self.directory, self.path = directory, None
        # The variables' earlier values; None if the recording is not this object's to stop.
        self._replaced = replaced
        self._pid = os.getpid()

    def stop(self) -> Path | None:
        """Finishes this process's trace and returns its path. Under `poolscope record` the
        recording goes on, and this returns None."""
        replaced, self._replaced = self._replaced, None
        if replaced is not None and self._pid == os.getpid():
            errors.finish()
            path = native.stop()
            self.path = Path(path) if path else None
            _restore(replaced)
        return self.path

    def __enter__(self) -> Recording:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, SystemExit) and errors.exit_code(error.code):
            # The trace ends before the process does, so it cannot wait to see the exit code.
            error = error.__context__
        # In an outer recording the exception may yet be caught.
        if isinstance(error, Exception | KeyboardInterrupt) and self._replaced is not None:
            errors.report(error)
        self.stop()

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return f"<poolscope.Recording in {self.directory}>"


def record(
    directory: str | os.PathLike[str] | None = None,
    *,
    stacks: Literal["off", "sampled", "all"] = "sampled",
    pools: Literal["auto", "tensors", "none"] = "auto",
    heap: Literal["light"] | None = None,
    heap_interval: int | str | None = None,
    exact: bool = False,
    max_size: int | str | None = None,
    labels: Mapping[str, object] | None = None,
) -> Recording:
    """Starts recording PyTorch's tensors and the program's own pools, with the options of
    `poolscope record`. With `heap="light"` it also samples malloc from now on, and records the
    mappings. Only that command can record an exact heap.

    If a recording is on already, it takes the labels, and the other options are not used.
    """
    global latest
    if is_recording():
        for key, value in (labels or {}).items():
            label(key, value)
        return Recording(Path(os.environ.get("POOLSCOPE_DIR", ".")), None)
    if "heap" in pools or heap not in (None, "light"):
        raise Error(
            "an exact heap is recorded only from the start: use `poolscope record -- COMMAND`,"
            ' or give heap="light"'
        )
    _library.load()
    options = {"stacks": stacks, "pools": pools, "exact": exact, "max_size": max_size}
    arguments = flags({"output": directory and os.fspath(directory), **options})
    arguments += flags({"heap": heap, "heap_interval": heap_interval})
    arguments += [f"--label={key}={value}" for key, value in (labels or {}).items()]
    variables = json.loads(run("env", "--json", "--this-host", *arguments, shows_remarks=False))
    replaced = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    if code := native.call("start"):
        _restore(replaced)
        if heap and code == errno.ENOTSUP:
            raise Error(
                "a light heap can begin here only with glibc's own malloc on x86-64:"
                " use `poolscope record --heap light -- COMMAND`"
            )
        raise Error(f"cannot record in {variables['POOLSCOPE_DIR']}: {os.strerror(code)}")
    latest = Recording(Path(variables["POOLSCOPE_DIR"]), replaced)
    agent.attach()
    return latest


start = record


def stop() -> Path | None:
    """Stops the recording that `start` began, and returns the path of this process's trace."""
    return latest.stop() if latest else None


def is_recording() -> bool:
    return native.is_recording()


def _restore(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
