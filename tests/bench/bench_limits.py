"""Each limit of docs/limits.md: an input far beyond it must be refused soon, under a cap on memory.

Most inputs are endless, so a reader that checks too late never ends.
"""

from __future__ import annotations

import contextlib
import os
import resource
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, repeat

from harness import MIB, POOLSCOPE, report

MEMORY_CAP_BYTES = 1024 * MIB
CPU_CAP_S = 20
PICKLE = b"\x80\x04"
EVENTS = b'{"traceEvents":['
TABLE = b"Allocator_Instance,Is_Allocate,Seq_ID,Req_Size,Cur_Alloc,Cur_Rsrv\n"
RANGE = b'{"ph":"X","cat":"cpu_op","name":"%s","pid":1,"tid":%d,"ts":1,"dur":1},'
MEMORY = b'{"ph":"i","name":"[memory]","ts":1,"args":{"Bytes":1,"Device Type":1,"Device Id":%d}},'
TRACE = b"\x89PSCOPE\n\x01\0\0\0"


def endless(start: bytes, unit: bytes) -> Iterator[bytes]:
    return chain([start], repeat(unit * (65536 // len(unit) + 1)))


def numbered(start: bytes, unit: Callable[[int], bytes]) -> Iterator[bytes]:
    return chain([start], map(unit, count()))


def gzipped(parts: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=31)
    yield from map(compressor.compress, parts)
    yield compressor.flush()


def record(kind: int, payload: bytes, length: int | None = None) -> bytes:
    header = b"\xf5PR" + struct.pack("<BII", kind, length or len(payload), zlib.crc32(payload))
    return header + struct.pack("<I", zlib.crc32(header)) + payload


def packed_marks(size_bytes: int) -> bytes:
    marks = b"\x05\0\0\0\0\0\0\x02\0" * (size_bytes // 9)
    zstd = ["zstd", "-c", f"--stream-size={len(marks)}"]
    return record(2, subprocess.run(zstd, input=marks, capture_output=True, check=True).stdout)


def cases() -> list[tuple[str, Iterable[bytes], str]]:
    """What is tried, the input, and what the message must hold."""
    segment = b"}(\x8c\x07addressK\x01\x8c\x0atotal_sizeK\x01\x8c\x06blocks]("
    blocks = b"}\x8c\x04sizeK\x01sq\x00" + b"h\x00" * 10**5
    shared = PICKLE + b"](" + segment + blocks + b"euq\x01" + b"h\x01" * 10**5 + b"e."
    return [
        ("nesting in a pickle", endless(PICKLE, b"]("), "128 levels"),
        ("nesting in JSON", endless(b"", b'{"a":'), "128 levels"),
        ("a string in a pickle", endless(PICKLE + b"X\xff\xff\xff\x7f", b"a"), "1 MiB"),
        ("a JSON value", endless(EVENTS + b'{"name":"', b"a"), "1 MiB"),
        ("a line", endless(b"rss_bytes\n1\n", b"1"), "1 MiB"),
        ("a row", endless(b"rss_bytes,note\n" + b"1,a\n" * 20_000 + b'1,"', b"a\n"), "1 MiB"),
        ("layers of compression", gzipped(gzipped(gzipped([TABLE]))), "2 layers"),
        ("decompressed size", gzipped(endless(EVENTS, b" ")), "500 times"),
        ("a pickle's objects", endless(PICKLE + b"](", b"N\x85\x94"), "4 times"),
        ("a snapshot's shared blocks", [shared], "number of blocks"),
        ("pools in a table", numbered(TABLE, lambda n: b"p%d,Allocate,%d,1,1,1\n" % (n, n)), "256"),
        ("pools in a profiler trace", numbered(EVENTS, lambda n: MEMORY % n), "256"),
        ("threads", numbered(EVENTS, lambda n: RANGE % (b"a", n)), "number of threads"),
        ("distinct names", numbered(EVENTS, lambda n: RANGE % (b"%999d" % n, 1)), "64 MiB"),
        ("values in a table", endless(b"rss_bytes\n", b"1\n"), "2,000,000"),
        ("values in an mprof file", endless(b"CMDLINE a\n", b"MEM 1.0 1.0\n"), "2,000,000"),
        ("a record", [TRACE, record(1, b"", 2**32 - 1)], "a record"),
        ("a record's unpacked notes", [TRACE, packed_marks(64 * MIB)], "compressed data"),
        ("a trace's unpacked notes", [TRACE, packed_marks(8 * MIB) * 1000], "500 times"),
    ]


def cap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP_S, CPU_CAP_S))


def attempt(what: str, parts: Iterable[bytes], expected: str) -> None:
    with tempfile.TemporaryFile() as remarks, tempfile.NamedTemporaryFile("r") as costs:
        process = subprocess.Popen(
            ["time", "-f", "%U %S %M", "-o", costs.name, POOLSCOPE, "summary", "-"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=remarks,
            env={**os.environ, "RAYON_NUM_THREADS": "2"},
            preexec_fn=cap,
        )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
            pipe.writelines(parts)
        code = process.wait()
        remarks.seek(0)
        said = remarks.read().decode()
        user_s, system_s, peak_kib = map(float, costs.read().split()[-3:])
    met = code in (2, 3) and expected in said
    measured = f"exit code {code} in {user_s + system_s:.2f} s and {peak_kib / 1024:.0f} MiB"
    target = f"refused within {CPU_CAP_S} s and {MEMORY_CAP_BYTES // MIB} MiB"
    report(f"Beyond the limit: {what}", measured if met else f"{measured}: {said!r}", target, met)


if __name__ == "__main__":
    for case in cases():
        attempt(*case)
