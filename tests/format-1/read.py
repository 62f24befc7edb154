"""A second reader of format 1, which goes by docs/format.md and shares no code with poolscope.

`read.py TRACE` prints its events as `poolscope table` does with the columns of `Event`, then its
marks. It is for intact traces: it checks every checksum and summary, and stops at any fault.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")
WRAP = 1 << 64
UNKNOWN = WRAP - 1
ALLOCATE, FREE, FAILED, FREE_COMPLETED, SEGMENT_RESERVED, SEGMENT_RELEASED = range(6)
PENDING, UNCOUNTED = 2, 4
ZSTD = ctypes.CDLL(ctypes.util.find_library("zstd"))
ZSTD.ZSTD_getFrameContentSize.restype = ctypes.c_uint64


def unpacked(frame: bytes) -> bytes:
    length = ctypes.c_size_t(len(frame))
    size = ZSTD.ZSTD_getFrameContentSize(frame, length)
    out = ctypes.create_string_buffer(size)
    assert ZSTD.ZSTD_decompress(out, ctypes.c_size_t(size), frame, length) == size
    return out.raw


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, count: int) -> bytes:
        self.at += count
        assert self.at <= len(self.data)
        return self.data[self.at - count : self.at]

    def fixed(self, width: int = 1) -> int:
        return int.from_bytes(self.take(width), "little")

    def frame(self) -> bytes:
        return self.take(self.fixed(4))

    def number(self) -> int:
        first = self.fixed()
        return first if first < 251 else self.fixed(2 << first - 251)

    def text(self) -> str:
        return self.take(self.number()).decode()

    def maybe(self) -> int | None:
        return self.number() if self.fixed() else None

    def several(self, read: Callable[[], T]) -> list[T]:
        return [read() for _ in range(self.number())]

    def totals(self) -> Totals:
        return Totals(self.number(), self.number(), self.maybe())

    def varint(self) -> int:
        first = self.fixed()
        if first == 0:
            return self.fixed(8)
        width = (first & -first).bit_length()
        return (first + (self.fixed(width - 1) << 8)) >> width

    def difference(self) -> int:
        zigzag = self.varint()
        return zigzag >> 1 ^ -(zigzag & 1)


class Shape(NamedTuple):
    pool: int
    kind: int
    flags: int
    size: int
    block: int


@dataclass(frozen=True)
class Totals:
    allocated: int = 0
    pending: int = 0
    reserved: int | None = None

    def after(self, shape: Shape) -> Totals:
        counted = 0 if shape.flags & UNCOUNTED else shape.block
        allocated, pending, reserved = {
            ALLOCATE: (shape.block, 0, 0),
            FREE: (-counted, counted if shape.flags & PENDING else 0, 0),
            FAILED: (0, 0, 0),
            FREE_COMPLETED: (0, -counted, 0),
            SEGMENT_RESERVED: (0, 0, shape.block),
            SEGMENT_RELEASED: (0, 0, -shape.block),
        }[shape.kind]
        return self.plus(allocated, pending, 0 if self.reserved is None else reserved)

    def plus(self, allocated: int, pending: int, reserved: int) -> Totals:
        reserved = (reserved + (UNKNOWN if self.reserved is None else self.reserved)) % WRAP
        return Totals(
            (self.allocated + allocated) % WRAP,
            (self.pending + pending) % WRAP,
            None if reserved == UNKNOWN else reserved,
        )


@dataclass
class Event:
    seq: int
    shape: Shape
    totals: Totals
    address: int | None
    time_us: int | None
    thread: int | None
    stream: int | None
    stack: int | None


def runs(column: Cursor, count: int, of_differences: bool) -> list[int | None]:
    values: list[int] = []
    value = UNKNOWN
    while column:
        values += [value] * column.varint()
        value = (value + column.difference() if of_differences else column.varint() - 1) % WRAP
        values.append(value)
    return [None if v == UNKNOWN else v for v in values + [value] * (count - len(values))]


def addresses(column: Cursor, shapes: list[Shape]) -> Iterator[int | None]:
    shift, last = column.fixed(), [0] * 128
    for shape in shapes:
        size_class = shape.block // 16 if shape.block < 1024 else 53 + shape.block.bit_length()
        last[size_class] = (last[size_class] + column.difference()) % WRAP
        yield last[size_class] << shift or None


def summary(frame: Cursor) -> tuple[int, int, dict[int, tuple[Totals, Totals]]]:
    """The first id, the number of events, and each pool's opening and closing totals."""
    first, _, count = frame.number(), frame.number(), frame.number()
    if frame.fixed():
        assert frame.number() <= frame.number()
    frame.number()
    pools = {}
    for _ in range(frame.number()):
        pool, counts = frame.fixed(), [frame.number() for _ in range(6)]
        pools[pool] = (frame.totals(), frame.totals())
        frame.number(), frame.maybe()
        for is_optional in (False, False, True):
            if not is_optional or frame.fixed():
                frame.number(), frame.number(), frame.maybe()
        classes = frame.several(lambda: [frame.number() for _ in range(4)])
        assert sum(size_class[2] for size_class in classes) == counts[ALLOCATE]
    return first, count, pools


def chunk(payload: Cursor) -> Iterator[Event]:
    first, count, pools = summary(Cursor(payload.frame()))
    columns = {number: Cursor(b"") for number in range(12)}
    while payload:
        number = payload.fixed()
        columns[number] = Cursor(unpacked(payload.frame()))

    distinct = columns[0].varint()
    pool_ids, kinds, flags = (columns[0].take(distinct) for _ in range(3))
    blocks = [columns[0].varint() for _ in range(distinct)]
    sizes = [(block - columns[0].difference()) % WRAP for block in blocks]
    table = list(map(Shape, pool_ids, kinds, flags, sizes, blocks))
    low, high = columns[1].take(count), columns[1].take(count) if distinct > 256 else bytes(count)
    shapes = [table[low[index] + 256 * high[index]] for index in range(count)]

    corrections, index = {}, -1
    while columns[2]:
        index += 1 + columns[2].varint()
        corrections[index] = [columns[2].difference() for _ in range(3)]
    places = list(addresses(columns[3], shapes)) if columns[3] else [None] * count
    skipped, times, threads, streams, stacks = (runs(columns[n], count, n < 6) for n in range(4, 9))

    totals = {pool: opening for pool, (opening, _) in pools.items()}
    for i, shape in enumerate(shapes):
        own = totals[shape.pool] = (
            totals[shape.pool].after(shape).plus(*corrections.get(i, [0] * 3))
        )
        seq = first + i + (skipped[i] or 0)
        yield Event(seq, shape, own, places[i], times[i], threads[i], streams[i], stacks[i])
    assert totals == {pool: closing for pool, (_, closing) in pools.items()}


def records(data: bytes) -> list[tuple[int, bytes]]:
    file, found = Cursor(data), []
    assert (file.take(8), file.fixed(4)) == (b"\x89PSCOPE\n", 1)
    while file:
        header = file.take(16)
        marker, kind, length, of_payload, of_header = struct.unpack("<3sBIII", header)
        payload = file.take(length)
        assert marker == b"\xf5PR"
        assert (of_payload, of_header) == (zlib.crc32(payload), zlib.crc32(header[:12]))
        found.append((kind, payload))
    return found


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    marks: list[tuple[int, str]] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    spool_path: str = ""
    # Where the sealing has got to.
    totals: dict[int, Totals] = field(default_factory=dict)
    position: int | None = None
    next_seq: int = 0
    time_us: int = 0

    def add_record(self, kind: int, payload: bytes) -> None:
        data = Cursor(unpacked(payload) if kind == 2 else payload)
        if kind in (1, 2):
            while data:
                self.add_note(Cursor(data.frame()), None)
        elif kind == 3:
            self.events += chunk(data)
        elif kind == 4:
            summary(Cursor(data.frame()))
        elif kind == 5:
            self.position, self.next_seq, self.time_us = (data.number() for _ in range(3))
            self.totals.update(data.several(lambda: (data.fixed(), data.totals())))

    def add_note(self, note: Cursor, seq: int | None) -> None:
        stored_seq, _, _, choice = note.number(), note.maybe(), note.maybe(), note.number()
        if choice == 0:
            note.number(), note.text(), note.text(), note.several(note.text)
            note.text(), note.text(), note.text(), note.maybe(), note.maybe()
            note.text(), note.maybe(), note.maybe()
            for _ in range(3):
                note.several(lambda: (note.text(), note.text()))
            self.spool_path = note.text()
        elif choice == 1:
            pool = note.fixed()
            self.names[pool], _, basis = note.text(), note.text(), note.number()
            assert basis != 2, "this reader does not follow addresses"
            self.totals.setdefault(pool, note.totals())
        elif choice == 2:
            self.marks.append((stored_seq if seq is None else seq, note.text()))

    def add_spool(self, spool: bytes) -> None:
        words = struct.unpack(f"<{len(spool) // 8}Q", spool)
        assert spool[:8] == b"PSPOOL\0\x01" and words[49] == 0
        size, stack = words[2], None
        late_to: dict[int, Event] = {}

        def slot(position: int) -> tuple[int, int]:
            at = 512 + 2 * (position % size)
            return words[at], words[at + 1]

        def carried(position: int, length: int) -> Cursor:
            parts = (slot(position + 1 + n) for n in range(-(-length // 15)))
            return Cursor(b"".join(struct.pack("<QQ", data, tag >> 8)[:15] for data, tag in parts))

        for position in range(self.position or size, words[16]):
            data, tag = slot(position)
            form, control = tag >> 2 & 3, tag >> 4 & 15
            stack, own_stack = None, stack
            if tag & 3 != position // size % 4 or form == 3:
                continue
            if form < 2:
                block = tag >> 18 & 0xFFFFFF
                shape = Shape(tag >> 5 & 1, form, tag >> 4 & 1, block - (tag >> 6 & 0xFFF), block)
                late_to[shape.pool] = self.add_event(shape, data, tag >> 42, None, own_stack)
            elif control == 1:
                self.time_us = max(self.time_us, data)
            elif control == 2:
                pool = tag >> 8 & 255
                self.totals[pool] = self.totals[pool].plus(0, 0, data)
                if tag >> 16 & 1 and pool in late_to:
                    late_to[pool].totals = late_to[pool].totals.plus(0, 0, data)
            elif control == 3:
                stack = data
            elif control == 4:
                event = self.add_carried_event(carried(position, data))
                late_to[event.shape.pool] = event
            elif control == 5:
                self.add_note(carried(position, data), self.next_seq)

    def add_carried_event(self, raw: Cursor) -> Event:
        shape = Shape(raw.fixed(), raw.number(), raw.fixed(), raw.number(), raw.number())
        address, time_us, thread = raw.number(), raw.number(), raw.number()
        stream, stack, allocated, reserved = (raw.maybe() for _ in range(4))
        assert (allocated, reserved) == (None, None), "this reader derives all totals"
        self.time_us = max(self.time_us, time_us)
        return self.add_event(shape, address, thread, stream, stack)

    def add_event(
        self, shape: Shape, address: int, thread: int, stream: int | None, stack: int | None
    ) -> Event:
        before = self.totals[shape.pool]
        if shape.kind == FREE and shape.block > before.allocated:
            shape = shape._replace(flags=shape.flags | UNCOUNTED)
        if shape.kind == SEGMENT_RESERVED and before.reserved is None:
            before = replace(before, reserved=0)
        after = self.totals[shape.pool] = before.after(shape)
        seq, self.next_seq = self.next_seq, self.next_seq + 1
        event = Event(seq, shape, after, address or None, self.time_us, thread, stream, stack)
        self.events.append(event)
        return event


def read(path: Path) -> Trace:
    found, trace = records(path.read_bytes()), Trace()
    kinds = [kind for kind, _ in found]
    is_finished = kinds[-1] == 6
    if not is_finished:
        del found[max((n for n, kind in enumerate(kinds) if kind == 5), default=0) + 1 :]
    for kind, payload in found:
        trace.add_record(kind, payload)
    if not is_finished:
        trace.add_spool((path.parent / trace.spool_path).read_bytes())
    return trace


def main(path: Path) -> None:
    trace = read(path)
    kinds = ["Allocate", "Free", "Failed", "FreeCompleted", "SegmentReserved", "SegmentReleased"]
    for e in trace.events:
        cells = [trace.names[e.shape.pool], kinds[e.shape.kind], e.seq, e.shape.size]
        cells += [e.totals.allocated, e.totals.reserved, e.shape.block]
        cells += [e.address and hex(e.address), e.time_us, e.thread, e.stream, e.stack]
        print("\t".join("" if cell is None else str(cell) for cell in cells))
    for seq, name in trace.marks:
        print(f"mark {name} before {seq}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
