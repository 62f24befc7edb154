"""The pool API, for allocators written in Python."""

from __future__ import annotations

import struct
from enum import IntEnum

from _poolscope_agent import native

# `poolscope_event` of poolscope.h.
EVENT = struct.Struct("=II7Q")


class Kind(IntEnum):
    ALLOCATE = 0
    FREE = 1
    FAILED = 2
    SEGMENT_RESERVED = 4
    SEGMENT_RELEASED = 5


class Pool:
    """One allocator, by name. Report an allocation after making it, and a free before its block
    can be used again. Sizes are in bytes.

    The recorder keeps the totals: allocated from the blocks, and reserved from the segments. A pool
    made with `own_totals` passes `totals=(allocated, reserved)` instead, as of after the event.
    """

    def __init__(self, name: str, *, own_totals: bool = False) -> None:
        self.name = name
        self._own_totals = own_totals
        self._id: int | None = None
        self._has_history = False

    def allocate(
        self,
        address: int,
        size: int,
        *,
        block: int | None = None,
        stream: int | None = None,
        totals: tuple[int, int] | None = None,
    ) -> None:
        """`block` is what was handed out, where that is more than the `size` asked for."""
        self._report(Kind.ALLOCATE, address, size, block, stream, totals)

    def free(
        self,
        address: int,
        block: int,
        *,
        stream: int | None = None,
        totals: tuple[int, int] | None = None,
    ) -> None:
        self._report(Kind.FREE, address, block, None, stream, totals)

    def fail(
        self,
        size: int,
        *,
        device_free: int | None = None,
        totals: tuple[int, int] | None = None,
    ) -> None:
        """A request could not be served, with `device_free` bytes left outside the pool."""
        self._report(Kind.FAILED, 0, size, None, None, totals, device_free)

    def reserve(self, address: int, size: int) -> None:
        """The pool took a segment from the system."""
        self._report(Kind.SEGMENT_RESERVED, address, size)

    def release(self, address: int, size: int) -> None:
        """The pool gave a segment back."""
        self._report(Kind.SEGMENT_RELEASED, address, size)

    def _report(
        self,
        kind: Kind,
        address: int,
        size: int,
        block: int | None = None,
        stream: int | None = None,
        totals: tuple[int, int] | None = None,
        device_free: int | None = None,
    ) -> None:
        table = native.table
        if table is None:
            self._has_history = True
            return
        if self._id is None:
            flags = self._own_totals | self._has_history << 1
            self._id = table.pool(native.text(self.name), flags)
        optional = (stream, *(totals or (None, None)), device_free)
        known = (native.UNKNOWN if value is None else value for value in optional)
        try:
            event = EVENT.pack(kind, 0, address, size, size if block is None else block, *known)
        except struct.error:
            raise ValueError("addresses and sizes must be whole numbers below 2**64") from None
        table.event(self._id, event)
