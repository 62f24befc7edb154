"""Paddle's allocate records and block lists.

Only a CUDA build of Paddle 3.3 or later keeps them, and only when it is started with
FLAGS_use_virtual_memory_auto_growth=1 and FLAGS_record_alloc_event=1.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from _poolscope_agent import errors, native

from ._command import Error

__all__ = ["Row", "read", "table"]

Row: TypeAlias = Sequence[Any]
"""Paddle's six columns. The second is a bool, or `Allocate` or `Free`."""

COLUMNS = ("Allocator_Instance", "Is_Allocate", "Seq_ID", "Req_Size", "Cur_Alloc", "Cur_Rsrv")
FLAGS = ("FLAGS_use_virtual_memory_auto_growth", "FLAGS_record_alloc_event")
KINDS: dict[object, bool] = {True: True, False: False, "allocate": True, "free": False}

# Paddle's list only grows. By device, how much of it has been read.
_offsets: dict[int, int] = {}


def read(
    device: int = 0,
    *,
    rows: Iterable[Row] | None = None,
    blocks: Iterable[Iterable[tuple[int, int, bool]]] | None = None,
) -> int:
    """Adds a device's new allocate records and its block lists to the recording, as the pool
    `gpu:DEVICE`. Returns how many records that was.

    Records have no time, so they fall into the phase that is open now. `rows` and `blocks` are
    taken in place of Paddle's own: the results of `get_allocate_record` and `vmm_all_block_info`.
    """
    if not native.is_recording():
        return 0
    if rows is None and blocks is None:
        rows, blocks = _ask_paddle(device)
    records = [record[1:] for record in _records(rows or ())]
    if not records and not blocks:
        return 0
    # Allocated is read before an allocation, and after a free.
    is_allocate, _, size, allocated, _ = records[0] if records else (1, 0, 0, 0, 0)
    pool = native.call("gpu", device, True, allocated + (0 if is_allocate else size))
    for record in records:
        native.call("paddle_row", pool, native.words(record))
    _listed(blocks or ()).write(pool)
    return len(records)


def table(rows: Iterable[Row]) -> str:
    """The rows as the text of Paddle's table, which every command reads."""
    lines = [(a, "Allocate" if b else "Free", *rest) for a, b, *rest in _records(rows)]
    return "".join("\t".join(map(str, line)) + "\n" for line in [COLUMNS, *lines])


def _records(rows: Iterable[Row]) -> list[tuple[int, ...]]:
    records = []
    for number, row in enumerate(rows):
        if number == 0 and isinstance(row, Sequence) and tuple(row) == COLUMNS:
            continue
        try:
            instance, kind, *numbers = row
            record = (int(instance), KINDS[kind.lower() if isinstance(kind, str) else kind])
            records.append((*record, *map(int, numbers)))
            is_sound = len(numbers) == 4 and all(0 <= n < native.UNKNOWN for n in records[-1])
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise Error(f"row {number} is not Paddle's {', '.join(COLUMNS)}: {row!r}")
    return records


def _listed(pools: Iterable[Iterable[tuple[int, int, bool]]]) -> native.Listing:
    """Each run of adjoining blocks becomes a segment."""
    listing = native.Listing()
    for blocks in pools:
        runs: list[list[int]] = []
        for size, address, is_free in sorted(blocks, key=lambda block: block[1]):
            if not runs or sum(runs[-1]) != address:
                runs.append([address, 0])
            runs[-1][1] += size
            if not is_free:
                listing.block(address, size, size, 0, native.UNKNOWN)
        for address, size in runs:
            listing.segment(address, size, 0, native.UNKNOWN, (0, 0))
    return listing


def _ask_paddle(device: int) -> tuple[list[Row], Any]:
    try:
        paddle: Any = importlib.import_module("paddle")
    except ImportError as error:
        raise Error(f"Paddle cannot be imported: {error}") from None
    core = paddle.base.core
    if not hasattr(core, "get_allocate_record"):
        raise Error(
            f"this build of Paddle ({paddle.__version__}) keeps no allocate records: that takes a"
            " CUDA build of 3.3 or later. Export a trace of"
            " paddle.profiler.Profiler(profile_memory=True) instead, which every command reads"
        )
    rows = core.get_allocate_record(device)
    if not rows and not all(paddle.get_flags(list(FLAGS)).values()):
        raise Error(f"Paddle keeps no allocate records: start it with {'=1 '.join(FLAGS)}=1")
    new, _offsets[device] = rows[_offsets.get(device, 0) :], len(rows)
    lists = getattr(core, "all_block_info", None) or getattr(core, "vmm_all_block_info", None)
    return new, lists(device) if lists else None


def _read_the_rest() -> None:
    """A recording of a program that uses Paddle ends with what has not been read."""
    paddle: Any = sys.modules.get("paddle")
    if paddle is not None:
        kind, _, index = paddle.get_device().partition(":")
        try:
            for device in list(_offsets) or [int(index) if kind == "gpu" else 0]:
                read(device)
        except Error as error:
            native.warn(str(error))


errors.before_end.append(_read_the_rest)
