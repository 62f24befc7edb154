"""The preload library's functions. Until it is found or loaded, they do nothing."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

UNKNOWN = 2**64 - 1
"""The value of an event's field that is not known."""


class Note(IntEnum):
    MARK = 0
    PHASE = 1
    THREAD_PHASE = 2
    STEP = 3
    END = 4
    LABEL = 5
    ERROR = 6
    EXIT_ERROR = 7


class Signal(IntEnum):
    SETUP = 0
    """Answers with 1 the first time in each trace."""
    BACKWARD_BEGINS = 1
    """The number is 1 if it is a training step's backward pass. The next has the same."""
    BACKWARD_ENDS = 2
    OPTIMIZER_BEGINS = 3
    """The number is 1 if this optimizer has stepped since the last backward pass."""
    OPTIMIZER_ENDS = 4
    TRAINING_SPAN = 5
    """Answers with the innermost of the spans that these signals have opened."""
    MODULE_CALL = 6
    """The number is the address of the code that calls every module."""
    MUTE = 7
    """While the number is 1, this thread's tensors are only counted. Answers with that count."""
    GPU_EVENTS = 8
    """Answers with how many events that GPU has had."""
    WANTED = 9
    """Answers with 1 if this thread's tensors are recorded, and 2 if they are recorded exactly."""
    TRACK = 10
    """Attaches to the CUDA allocator, and answers with 1. The number is 1 if entries name pools."""
    STAND_BY = 11
    WATCH_END = 12
    """With 1, promises the same with 0 before the interpreter ends."""
    EXIT = 13
    MODULE_ENTRY = 14
    """The number is the address of the code whose first argument is each module that is called."""
    FOLLOW_PINNED = 15


class Detail(IntEnum):
    RANK = 0
    VERSION = 1
    VARIABLE = 2
    GPU = 3
    """The name is the GPU's number, and the value its UUID."""


class Role(IntEnum):
    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    INPUTS = 5


class Flag(IntEnum):
    PENDING = 2
    EXPANDABLE = 16
    SMALL = 32


class Text(ctypes.Structure):
    _fields_ = (("start", c_char_p), ("length", c_size_t))


def text(value: str) -> Text:
    encoded = value.encode(errors="replace")
    return Text(encoded, len(encoded))


class Table(ctypes.Structure):
    """`poolscope_v1`, as poolscope.h has it. These calls keep the GIL: they are short."""

    _fields_ = (
        ("size", c_size_t),
        ("is_recording", ctypes.PYFUNCTYPE(c_int)),
        ("pool", ctypes.PYFUNCTYPE(c_uint32, Text, c_uint32)),
        ("event", ctypes.PYFUNCTYPE(None, c_uint32, c_void_p)),
        ("note", ctypes.PYFUNCTYPE(c_uint64, c_uint32, Text, Text, c_uint64)),
    )


Receiver = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "start": (c_int,),
    "stop": (None, Receiver),
    "signal": (c_uint64, c_uint32, c_uint64),
    "remark": (None, Text),
    "detail": (None, c_uint32, Text, Text),
    "gpu": (c_uint32, c_uint32, c_bool, c_uint64),
    "setting": (None, c_uint8, Text, Text),
    "paddle_row": (None, c_uint8, c_void_p),
    "listing": (None, c_uint8, c_bool, c_void_p, c_size_t),
    "modules": (None, c_char_p, c_size_t),
    "tensors": (None, c_uint32, c_char_p, c_size_t),
}

table: Table | None = None
came_after_torch = False
_functions: dict[str, Any] = {}


def find() -> bool:
    """True if the library is in this process."""
    global table
    if table is None and sys.platform == "linux":
        process = ctypes.PyDLL(None)
        if hasattr(process, "poolscope_v1_signal"):
            for name, (result, *arguments) in SIGNATURES.items():
                prototype = ctypes.PYFUNCTYPE(result, *arguments)
                # The library of an earlier release lacks some.
                if hasattr(process, f"poolscope_v1_{name}"):
                    _functions[name] = prototype((f"poolscope_v1_{name}", process))
            table = Table.in_dll(process, "poolscope_v1")
    return table is not None


def load(path: str) -> None:
    """Loads the library. Of PyTorch's libraries, only those loaded later report to it."""
    global came_after_torch
    came_after_torch = "torch" in sys.modules
    ctypes.CDLL(path, os.RTLD_GLOBAL)
    find()


def call(name: str, *arguments: object) -> int:
    return (_functions[name](*arguments) or 0) if name in _functions else 0


def send(name: str, lines: str, *arguments: object) -> None:
    """Calls a function whose last arguments are a text and its length."""
    encoded = lines.encode(errors="replace")
    call(name, *arguments, encoded, len(encoded))


def signal(which: Signal, number: int = 0) -> int:
    return _functions["signal"](which, number) if table else 0


def detail(kind: Detail, name: str, value: str) -> None:
    call("detail", kind, text(name), text(value))


def is_recording() -> bool:
    return table is not None and bool(table.is_recording())


def note(kind: Note, first: str = "", second: str = "", number: int = 0) -> int:
    """Returns the span that it opened, or 0."""
    return table.note(kind, text(first), text(second), number) if table else 0


def words(values: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(values))(*values)


def stop() -> str | None:
    """Finishes the trace, and returns its path."""
    paths = []
    call("stop", Receiver(lambda start, length: paths.append(ctypes.string_at(start, length))))
    return os.fsdecode(paths[0]) if paths else None


def warn(message: str) -> None:
    """Tells both whoever watches the program and whoever reads its trace."""
    call("remark", text(message))
    if sys.stderr:
        print(f"poolscope: warning: {message}", file=sys.stderr)


class Listing:
    """What an allocator holds, by its own account."""

    ROW_WORDS = 8

    def __init__(self) -> None:
        self.segments: list[int] = []
        self.blocks: list[int] = []

    def segment(
        self, address: int, size: int, flags: int, stream: int, private_pool: Sequence[int]
    ) -> None:
        self.segments += (1, address, size, 0, flags, stream, *private_pool)

    def block(self, address: int, size: int, requested: int, flags: int, stream: int) -> None:
        self.blocks += (0, address, size, requested, flags, stream, 0, 0)

    def write(self, pool: int, is_opening: bool = False) -> None:
        rows = words(self.segments + self.blocks)
        call("listing", pool, is_opening, rows, len(rows) // self.ROW_WORDS)
