"""Brings the preload library into a process that `poolscope record` did not start."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

import _poolscope_agent as agent
from _poolscope_agent import native

from ._command import Error, run


def load() -> None:
    if sys.platform != "linux":
        raise Error("recording needs Linux")
    if not native.find():
        native.load(os.fsdecode(run("library").rstrip(b"\n")))
        native.signal(native.Signal.STAND_BY)
        os.register_at_fork(after_in_child=announce_exit)


def announce_exit() -> None:
    """multiprocessing's children leave by `_exit`, which a library loaded late cannot see."""
    leave = os._exit

    def announcing(status: int) -> NoReturn:
        native.signal(native.Signal.EXIT, status & 0xFF)
        leave(status)

    if native.table is not None:
        os._exit = announcing


class BeforeTorch:
    """A finder that finds nothing. It loads the library just before PyTorch's own."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            try:
                load()
            except (Error, OSError):
                # `record` tries again, and has someone to tell.
                return


def prepare() -> None:
    if native.find():
        agent.attach()
    elif sys.platform == "linux" and os.environ.get("POOLSCOPE_SEALER"):
        # This is `--pools none`, where marks and phases are still wanted.
        load()
        agent.attach()
    elif sys.platform == "linux":
        finder: Any = BeforeTorch()
        sys.meta_path.insert(0, finder)
