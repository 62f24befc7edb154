"""Python stacks on the malloc heap, against the interpreter's own account of them."""

import json
import sys

import pytest
from conftest import tool

SCRIPT = """
    import ctypes, json, sys, threading
    malloc = ctypes.CDLL(None).malloc  # This one runs without the GIL.
    held, told = [], {}

    def take(size, with_gil):
        frame, frames = sys._getframe(1), []
        while frame:
            name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
            frames += [[name, frame.f_code.co_filename, frame.f_lineno]]
            frame = frame.f_back
        told[size] = frames
        held.append(bytearray(size) if with_gil else malloc(size))

    class Größe:
        def __init__(self, size):
            for 大小 in self.生成(size):
                sorted([0], key=lambda _: take(大小, True))

        def 生成(self, size):
            take(
                size,
                False,
            )
            yield size + 4096

    # Far lines and long instructions, in code objects that die and leave their addresses to others.
    for n in range(300):
        source = "x = 1\\n" * n + "\\n" * 5 * n + f"take({500_000 + 4096 * n}, True)"
        exec(compile(source, f"made-{n}.py", "exec"))
    # The interpreter specializes code that is called often.
    for n in range(100):
        Größe(2_000_000 + 8192 * n)
    thread = threading.Thread(target=Größe, args=(4_000_000,))
    thread.start()
    thread.join()
    json.dump(told, open("told.json", "w"))
    ctypes.CDLL(None)._exit(0)
"""


@pytest.mark.parametrize(
    "name", [None, "python-3.10", "python-3.12", "python-3.13", "torch-cpu", "python-3.15"]
)
def test_heap_blocks_have_the_stack_that_python_itself_reports(job, name):
    job.record(tool(name) if name else sys.executable, SCRIPT, "--stacks all")
    sites = job.ask("top run --at end --by stack --limit 1000 --size 400K..")["sites"]
    found = [
        [[f["function"], f["file"], f["line"]] for f in site["frames"] if "module" not in f]
        for site in sites
    ]
    told = json.loads((job.path / "told.json").read_text())
    assert len(told) == 502
    callers = {json.dumps(frames[1:]) for frames in found if frames and frames[0][0] == "take"}
    assert callers == {json.dumps(frames) for frames in told.values()}


def test_an_unknown_interpreter_is_recorded_without_python_stacks(job):
    job.record(tool("python-3.9"), "held = bytearray(9_000_000)", "--stacks all")
    (trace,) = job.traces()
    assert ["no Python stacks" in text and "3.9." in text for text in trace["remarks"]] == [True]
    site = job.ask("top run")["sites"][0]
    assert site["bytes"] >= 9_000_000 and all("module" in frame for frame in site["frames"])


def test_daemon_threads_that_allocate_survive_the_interpreters_end(job):
    source = """
        import ctypes, threading, time
        libc = ctypes.CDLL(None)
        def churn():
            while True:
                libc.getpwnam_r(b"root", *buffers())
        buffers = lambda: [*map(ctypes.create_string_buffer, (99, 999)), 999, ctypes.byref(ctypes.c_void_p())]
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.05)
    """  # noqa: E501
    for _ in range(10):
        job.record(sys.executable, source, "--stacks all")
    assert [trace["status"] for trace in job.traces()] == ["ok"] * 10
