"""The Python package's own calls."""

import asyncio
import random
import sys

import poolscope
import pytest
from conftest import REPOSITORY

MIB = 1 << 20
ROWS = [
    (94, True, 0, 1000, 0, 2048),
    (94, True, 1, 300, 1024, 2048),
    (94, False, 0, 1024, 512, 2048),
]


def test_calls_do_nothing_when_nothing_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @poolscope.phase("twice")
    async def twice(number):
        return 2 * number

    with poolscope.step(1), poolscope.phase("idle"):
        poolscope.mark("here")
        poolscope.label("model", 7)
        poolscope.Pool("arena").allocate(16, 100)
    assert asyncio.run(twice(4)) == 8 and twice.__name__ == "twice"
    assert not poolscope.is_recording() and poolscope.stop() is None
    assert poolscope.paddle.read() == 0 and not list(tmp_path.iterdir())


POOL = """
    import poolscope
    arena = poolscope.Pool("arena")
    arena.allocate(0x100, 50)

    @poolscope.phase("fill")
    def fill(count):
        for index in range(count):
            arena.allocate(0x1000 + 256 * index, 200, block=256)  # fill
        raise LookupError("caught" if count < 5 else "fatal")

    with poolscope.record("run", stacks="all", labels={"model": "a,b"}):
        poolscope.label("size", 7)
        arena.free(0x100, 50)
        with poolscope.step(3):
            try:
                fill(2)
            except LookupError:
                poolscope.mark("caught")
            for index in range(2):
                arena.free(0x1000 + 256 * index, 256)
        with poolscope.step(4):
            fill(5)
"""


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_pool_its_spans_and_its_error_are_recorded(job, is_inside):
    job.install_package()
    if is_inside:
        done = job.record(sys.executable, POOL, "--stacks all", code=1)
    else:
        done = job.run(sys.executable, POOL, code=1)
    assert "LookupError: fatal" in done.stderr
    (trace,) = job.traces()
    failure = [trace[key] for key in ("status", "error_type", "failed_phase", "failed_step")]
    assert failure == ["failed", "LookupError", "fill", 4]
    assert (trace["labels"], trace["marks"]) == ({"model": "a,b", "size": "7"}, 1)
    assert job.pools()["arena"]["final_allocated_bytes"] == 5 * 256
    assert ("heap" in job.pools()) == is_inside
    assert job.own_frames("--pool arena")[5 * 256][0] == ("fill", job.line("fill"))
    assert [path.suffix for path in (job.path / "run").iterdir()] == [".pscope"]


def test_an_error_does_not_inherit_the_phase_of_one_that_was_caught(job):
    source = """
        import poolscope
        try:
            with poolscope.phase("earlier"):
                raise KeyError
        except KeyError:
            pass
        raise KeyError
    """
    job.install_package().record(sys.executable, source, code=1)
    (trace,) = job.traces()
    assert (trace["error_type"], trace["failed_phase"]) == ("KeyError", None)


def test_a_generator_is_in_its_phase_only_while_it_runs(job):
    job.install_package().run(
        sys.executable,
        """
        import poolscope
        pool = poolscope.Pool("arena")

        @poolscope.phase("load")
        def batches():
            try:
                pool.allocate(64, 1)
                pool.allocate(128, (yield "first"))
                yield "second"
            finally:
                pool.allocate(192, 4)

        with poolscope.record("run"):
            source = batches()
            assert next(source) == "first"
            pool.allocate(256, 2)
            assert source.send(3) == "second"
            source.close()
            assert list(poolscope.phase("count")(lambda: (yield from "ab"))()) == ["a", "b"]
        """,
    )
    assert [row["Phase"] for row in job.rows()] == ["load", "", "load", "load"]


def test_start_and_stop_follow_children_and_leave_no_variables(job):
    source = """
        import multiprocessing, os, poolscope
        def work():
            poolscope.Pool("child").allocate(16, 77)
        if __name__ == "__main__":
            before = dict(os.environ)
            for directory in ["first", "run"]:
                recording = poolscope.start(directory)
                poolscope.Pool(directory).allocate(16, 1000)
                for method in ["fork", "spawn"] * (directory == "run"):
                    child = multiprocessing.get_context(method).Process(target=work)
                    child.start()
                    child.join()
                assert poolscope.summary()["traces"][0]["status"] in ("running", "ok")
                path = poolscope.stop()
                assert path == recording.path and path.parent == recording.directory
                assert poolscope.summary(path)["traces"][0]["status"] == "ok"
            assert dict(os.environ) == before and not poolscope.is_recording()
            print(poolscope.summary("first"))
            assert poolscope.plot(pool="run", log=True)._repr_png_().startswith(b"\\x89PNG")
            assert "<svg" in poolscope.plot("first", "chart.svg")._repr_svg_()
    """
    assert "1000 B allocated" in job.install_package().run(sys.executable, source).stdout
    children = [t for t in job.traces() if any(pool["name"] == "child" for pool in t["pools"])]
    assert [trace["status"] for trace in children] == ["ok", "ok"]


def test_wrong_arguments_say_what_is_wrong(job):
    with pytest.raises(poolscope.Error, match="no-such-trace"):
        poolscope.summary("no-such-trace")
    with pytest.raises(poolscope.Error, match="poolscope record"):
        poolscope.record(pools="heap")
    with pytest.raises(poolscope.Error, match="row 1 is not"):
        poolscope.summary([ROWS[0], (1, "Maybe", 2, 3, 4, 5)])
    with pytest.raises(TypeError, match="needs a name"):
        poolscope.phase(print)
    source = "import poolscope; poolscope.record('run', max_size=5)"
    assert "leaves no room" in job.install_package().run(sys.executable, source, code=1).stderr


def test_the_sample_has_its_own_phases_around_the_automatic_ones(job, cpu):
    sample = REPOSITORY / "samples/pytorch/train.py"
    done = job.install_package().execute(
        cpu, sample, "--record", "run", "--steps", 3, "--device", "cpu"
    )
    assert done.stderr == ""
    phases = {phase["path"]: phase["entered"] for phase in job.pools()["cpu"]["phases"]}
    assert phases == {
        **dict.fromkeys(["build", "train", "evaluate", "evaluate/eval"], 1),
        **dict.fromkeys(["train/forward", "train/backward", "train/optimizer"], 3),
    }
    assert (job.traces()[0]["status"], job.traces()[0]["steps"]) == ("ok", 3)


def test_an_import_after_torch_says_what_to_do(job, cpu):
    source = "import torch, poolscope\nwith poolscope.record('run'): torch.zeros(9)"
    assert "Put `import poolscope` above" in job.install_package().run(cpu, source).stderr
    assert "torch was imported first" in job.traces()[0]["remarks"][0]


class Arena:
    """First fit, in MiB."""

    def __init__(self, size):
        self.size, self.blocks = size, {}

    def gaps(self):
        starts = sorted(self.blocks)
        ends = [0, *(start + self.blocks[start] for start in starts)]
        return [(end, start - end) for end, start in zip(ends, [*starts, self.size], strict=True)]

    def allocate(self, size):
        for start, length in self.gaps():
            if size <= length * MIB:
                self.blocks[start] = size // MIB
                return start
        raise MemoryError

    def probe(self, **options):
        sizes = poolscope.probe(allocate=self.allocate, free=self.blocks.pop, **options)
        return [size // MIB for size in sizes]


def test_a_probe_finds_the_free_blocks_and_gives_them_back():
    arena = Arena(1600)
    first, _ = arena.allocate(512 * MIB), arena.allocate(512 * MIB)
    del arena.blocks[first]
    assert arena.probe() == [576, 512] and arena.probe(most=600 * MIB) == [576, 24]
    dice = random.Random(1)
    for _ in range(50):
        arena.blocks = {start: dice.randint(1, 99) for start in dice.sample(range(0, 1600, 100), 9)}
        before = dict(arena.blocks)
        expected = sorted((length for _, length in arena.gaps() if length >= 10), reverse=True)
        assert arena.probe() == expected and arena.blocks == before


def test_a_probe_releases_what_it_took_when_the_allocator_breaks():
    arena = Arena(100)
    arena.blocks = {40: 1}

    def allocate(size):
        return arena.allocate(size) if len(arena.blocks) < 2 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        poolscope.probe(allocate=allocate, free=arena.blocks.pop)
    assert arena.blocks == {40: 1}
    with pytest.raises(poolscope.Error, match="refuses nothing"):
        poolscope.probe(allocate=lambda size: size)


def test_paddles_rows_are_an_input():
    (pool,) = poolscope.summary(ROWS)["traces"][0]["pools"]
    assert (pool["allocator"], pool["allocations"], pool["frees"]) == ("paddle", 2, 1)


# It has the shape of a CUDA build's interface, which cannot run here.
PADDLE = f"""
    import sys, types, poolscope
    rows = {ROWS}
    core = types.SimpleNamespace()
    sys.modules["paddle"] = types.SimpleNamespace(
        base=types.SimpleNamespace(core=core), __version__="3.3.1", get_device=lambda: "gpu:2"
    )
"""


def test_paddles_records_and_blocks_are_read_once_each(job):
    source = """
    core.get_allocate_record = lambda device: rows[:]
    core.vmm_all_block_info = lambda device: [[(1024, 4096, True), (512, 5120, False), (512, 5632, True)]]
    with poolscope.record("run"):
        with poolscope.phase("first"):
            print(poolscope.paddle.read(2))
        rows += [(94, True, 2, 10, 512, 2048), (94, False, 2, 256, 512, 2048)]
    """  # noqa: E501
    assert job.install_package().run(sys.executable, PADDLE + source).stdout == "3\n"
    columns = ("Allocator_Instance", "Seq_ID", "Req_Size", "Cur_Alloc", "Phase")
    assert [[row[column] for column in columns] for row in job.rows()] == [
        ["gpu:2", "0", "1000", "0", "first"],
        ["gpu:2", "1", "300", "1024", "first"],
        ["gpu:2", "0", "1024", "512", "first"],
        ["gpu:2", "2", "10", "512", ""],
        ["gpu:2", "2", "256", "512", ""],
    ]
    blocks = job.ask("blocks run --at end")
    assert (blocks["allocated_bytes"], blocks["largest_free_bytes"]) == (512, 1024)


def test_a_paddle_without_records_says_so(job):
    source = """
    poolscope.record("run")
    poolscope.paddle.read()
    """
    done = job.install_package().run(sys.executable, PADDLE + source, code=1)
    assert "this build of Paddle (3.3.1) keeps no allocate records" in done.stderr


@pytest.mark.parametrize(
    ("ending", "code", "expected"),
    [
        ("pass", 0, ["ok", None, None]),
        ("sys.exit(5)", 5, ["failed", None, None]),
        ("raise", 3, ["failed", "KeyError", "parse"]),
    ],
)
def test_an_exit_names_its_error_only_if_it_ends_the_program(job, ending, code, expected):
    source = f"""
    import sys, poolscope
    try:
        with poolscope.phase("parse"):
            try:
                {{}}["missing"]
            except KeyError:
                sys.exit(3)
    except SystemExit:
        {ending}
    """
    job.install_package().record(sys.executable, source, code=code)
    (trace,) = job.traces()
    assert [trace[key] for key in ("status", "error_type", "failed_phase")] == expected


def test_the_commands_are_functions():
    snapshot = REPOSITORY / "tests/data/snapshots/oom-fragmented.pickle.gz"
    why = poolscope.why(snapshot)
    assert why["ooms"][0]["cause"] == "fragmented" and "expandable_segments:True" in repr(why)
    assert poolscope.top(snapshot, by="role", at="oom")["sites"][0]["name"] == "activations"
    assert poolscope.trend(snapshot)["verdict"] in repr(poolscope.trend(snapshot))
    assert poolscope.check(ROWS, max_peak="1MiB") and not poolscope.check(ROWS, max_peak=100)
    with pytest.raises(poolscope.Error, match="ran out of memory"):
        poolscope.fit(snapshot, snapshot, vary="batch", values=[2, 3])


@pytest.mark.parametrize(("kept_bytes", "code"), [(4_000_000, 1), (0, 0)])
def test_a_short_run_without_its_heap_passes_no_leak(job, kept_bytes, code):
    job.install_package().run(
        sys.executable,
        f"""
        import poolscope, time
        kept = []
        with poolscope.record("run"):
            arena = poolscope.Pool("arena")
            for number in range(60):
                with poolscope.step(number):
                    arena.allocate(4096, 100)
                    kept.append(b"x" * {kept_bytes})
                    time.sleep(0.015)
                    arena.free(4096, 100)
        """,
    )
    job.execute("poolscope", "check", "run", "--max-growth", "10MiB", code=code)
    assert (job.ask("trend run")["verdict"] == "STABLE_PLATEAU") == (code == 0)
