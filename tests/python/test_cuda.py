"""PyTorch's real CUDA caching allocator, on a GPU that only counts."""

import gzip
import json
import pickle
import textwrap
from pathlib import Path

import pytest

MIB = 1 << 20

RANDOM_WORK = """
    import contextlib, ctypes, json, random, torch
    torch.cuda.init()
    busy = ctypes.c_int.in_dll(ctypes.CDLL("libfake_device.so"), "fake_cuda_busy")
    torch.cuda.memory._record_memory_history(context=None)
    streams, private = [torch.cuda.default_stream(), torch.cuda.Stream()], torch.cuda.MemPool()
    dice, held, totals = random.Random(5), [], []
    def note():
        stats = torch.cuda.memory_stats(0)
        totals.append([stats[f"{name}_bytes.all.current"] for name in ("allocated", "reserved", "active")])
    other = torch.empty(333, dtype=torch.uint8, device="cuda:1")
    for _ in range(1500):
        busy.value = dice.random() < 0.7
        if held and dice.random() < 0.45:
            if dice.random() < 0.2:
                held[-1].record_stream(dice.choice(streams))
            held.pop()
            dice.shuffle(held)
        else:
            if dice.random() < 0.02:
                torch.cuda.empty_cache()
            pool = torch.cuda.use_mem_pool(private) if dice.random() < 0.03 else contextlib.nullcontext()
            with torch.cuda.stream(dice.choice(streams)), pool, contextlib.suppress(torch.OutOfMemoryError):
                held.append(torch.empty(int(2 ** dice.uniform(5, 26)), dtype=torch.uint8, device="cuda"))
        note()
    json.dump([totals, torch.cuda.memory._snapshot()["device_traces"][0]], open("theirs.json", "w"))
    ctypes.CDLL(None)._exit(0)
"""  # noqa: E501


def test_totals_equal_the_allocators_own_after_every_event(job, cuda):
    job.env["FAKE_CUDA_MIB"] = "400"
    job.record(cuda, RANDOM_WORK)
    totals, _ = json.loads((job.path / "theirs.json").read_text())
    rows = job.rows("--pool gpu:0 --kind allocate,free,failed")
    assert [[int(r["Cur_Alloc"]), int(r["Cur_Rsrv"])] for r in rows] == [t[:2] for t in totals]
    pools = job.pools()
    assert pools["gpu:0"]["ooms"] > 5 and pools["gpu:0"]["capacity_bytes"] == 400 * MIB
    assert pools["gpu:1"]["peak_allocated_bytes"] == 512


@pytest.mark.parametrize("conf", ["", "expandable_segments:True"])
def test_an_exact_recording_equals_the_allocators_own_history(job, cuda, conf):
    job.env |= {"FAKE_CUDA_MIB": "400", "PYTORCH_CUDA_ALLOC_CONF": conf}
    job.record(cuda, RANDOM_WORK, "--pools tensors --exact")
    totals, history = json.loads((job.path / "theirs.json").read_text())
    rows = job.rows("--pool gpu:0 --kind allocate,free,failed")
    assert [
        [int(r[key]) for key in ("Cur_Alloc", "Cur_Rsrv", "Cur_Active")] for r in rows
    ] == totals
    theirs = [
        (e["addr"], e["size"], e["stream"], e["pool_id"] != [0, 0])
        for e in history
        if e["action"] == "alloc"
    ]
    ours = [
        (int(r["Address"], 16), int(r["Req_Size"]), int(r["Stream"]), bool(r["Private_Pool"]))
        for r in rows
        if r["Is_Allocate"] == "Allocate"
    ]
    assert ours == theirs and len({row[2:] for row in ours}) == 4
    actions, pool = [entry["action"] for entry in history], job.pools()["gpu:0"]
    assert pool["segments_reserved"] == actions.count("segment_alloc") + actions.count(
        "segment_map"
    )
    assert pool["segments_released"] == actions.count("segment_free") + actions.count(
        "segment_unmap"
    )
    fidelity = job.ask("replay run --pool gpu:0 --conf default")["fidelity"]
    assert fidelity["matched"] >= 0.99 * len(ours)


REQUESTS = """
    import json, torch
    held = {}
    for action, address, size in json.load(open("requests.json")):
        if action == "free_requested":
            del held[address]
        elif action in ("alloc", "oom"):
            held[address] = torch.empty(size, dtype=torch.uint8, device="cuda")  # request
"""


def failure(job, run):
    (oom,) = job.ask(f"why {run}")["ooms"]
    keys = ("cause", "request_bytes", "allocated_bytes", "reserved_bytes", "largest_free_bytes")
    return [*(oom[key] for key in keys), [fix["conf"] for fix in oom["fixes"]]]


@pytest.mark.parametrize(("cause", "mib"), [("fragmented", 640), ("exhausted", 400)])
def test_a_default_recording_gets_the_cause_and_fixes_of_the_snapshot(job, cuda, cause, mib):
    snapshot = Path(__file__).parents[1] / f"data/snapshots/oom-{cause}.pickle.gz"
    theirs = pickle.loads(gzip.decompress(snapshot.read_bytes()))
    history = theirs["device_traces"][0]
    job.env["PYTORCH_CUDA_ALLOC_CONF"] = theirs["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    requests = [(entry["action"], entry.get("addr"), entry["size"]) for entry in history]
    (job.path / "requests.json").write_text(json.dumps(requests))
    job.env["FAKE_CUDA_MIB"] = str(mib)
    job.record(cuda, REQUESTS, options="", code=1)
    ours = failure(job, "run")
    assert ours == failure(job, snapshot) and ours[0] == cause
    assert bool(ours[-1]) == (cause == "fragmented")
    for fix in ours[-1]:
        job.env["PYTORCH_CUDA_ALLOC_CONF"] = fix
        job.run(cuda, REQUESTS)


PINNED = """
    import os
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:999"
    import torch
    take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction(0.5)
    pins = []
    for _ in range(3):
        take(150)
        pins.append(take(2))  # pin
        big = take(148)
        pins.append(big)
    del big, pins[1::2]
    take(300)
"""


def test_a_failure_saves_the_true_map_and_settings(job, cuda):
    done = job.record(cuda, PINNED, "--pools heap,tensors", code=1)
    assert done.stderr.count("Traceback") == 1 and "torch.OutOfMemoryError: CUDA" in done.stderr
    (trace,) = job.traces()
    assert (trace["status"], trace["error_type"]) == ("oom", "OutOfMemoryError")
    blocks = job.ask("blocks run --at oom")
    assert (blocks["reserved_bytes"], blocks["largest_free_bytes"]) == (450 * MIB, 148 * MIB)
    (oom,) = job.ask("why run")["ooms"]
    assert (oom["cause"], oom["capacity_bytes"]) == ("fragmented", 512 * MIB)
    assert "max_split_size_mb:999" in oom["recorded_conf"]
    assert any("expandable_segments:True" in fix["conf"] for fix in oom["fixes"])
    assert not any("fraction:1" in fix["conf"] for fix in oom["fixes"])


def test_autograds_threads_name_the_line_that_called_backward(job, cuda):
    source = """
        import torch
        held = []
        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(_, x):
                return torch.empty_like(x)
            @staticmethod
            def backward(_, gradient):
                held.append(torch.empty(7 << 10, device="cuda"))  # custom
                return gradient
        x = torch.empty(5 << 10, device="cuda", requires_grad=True)
        def train():
            y = Custom.apply(x)[: 1 << 10]
            y.backward(torch.empty_like(y))  # backward
        train()
        torch.empty(1 << 20, device="cuda")
        # PyTorch aborts if Python ends while an autograd thread still lets go of a custom function.
        __import__("os")._exit(0)
    """
    job.record(cuda, source)
    rows = job.rows("--pool gpu:0 --phase backward --kind allocate")
    assert rows and str(job.traces()[0]["pid"]) not in {row["Thread"] for row in rows}
    frames = job.own_frames("--pool gpu:0 --phase backward")
    caller = ("train", job.line("backward"))
    assert frames[20 << 10][0] == caller
    assert frames[28 << 10][:2] == [("Custom.backward", job.line("custom")), caller]


def test_an_allocator_that_reports_nothing_is_named_loudly(job, cuda):
    job.env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    done = job.record(cuda, "import torch; torch.empty(9, device='cuda')")
    assert "NO GPU TENSORS ARE BEING RECORDED" in done.stderr


def test_a_recording_that_starts_late_knows_what_was_there(job, cuda):
    source = """
        import poolscope, torch
        take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        old = [take(30), take(3), take(3)]
        with poolscope.record("earlier", exact=True):
            take(7)
        take(7)
        with poolscope.record("run", exact=True):
            del old[1]
            new = [take(2), take(50)]
            before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            print([size >> 20 for size in poolscope.probe("cuda:0")])
        assert before == (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    """
    assert job.install_package().run(cuda, source).stdout == "[924, 14]\n"
    pool = job.pools()["gpu:0"]
    assert (pool["opening_allocated_bytes"], pool["final_allocated_bytes"]) == (36 * MIB, 86 * MIB)
    assert (pool["ooms"], pool["peak_reserved_bytes"], pool["has_request_sizes"]) == (
        0,
        100 * MIB,
        True,
    )
    assert job.ask("blocks run --at end")["largest_free_bytes"] == 14 * MIB
    fidelity = job.ask("replay run --conf default")["fidelity"]
    assert (fidelity["allocations"], fidelity["matched"]) == (2, 2)


def test_a_late_import_keeps_stacks_and_a_small_request_gets_no_false_hope(job, cuda):
    source = """
        import torch
        take = lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")
        held = take(4 << 20)  # held
        import poolscope
        take(512 << 10)
    """
    job.env["FAKE_CUDA_MIB"] = "21"
    job.install_package().record(cuda, source, code=1)
    assert job.own_frames("--at oom")[4 * MIB][-1] == ("<module>", job.line("held"))
    (oom,) = job.ask("why run")["ooms"]
    assert (oom["largest_free_bytes"], oom["largest_usable_free_bytes"]) == (16 * MIB, 0)


def test_the_smallest_budget_still_keeps_the_failure(job, cuda):
    source = """
        import torch
        held = []
        for number in range(10**6):
            passing = [torch.empty(100 + n * number % 9973, device="cuda") for n in range(30)]
            held.append(torch.empty(32 << 10, device="cuda"))  # leak
    """
    job.record(cuda, source, "--max-size 1MiB", code=1)
    (trace,) = job.traces()
    assert (trace["status"], trace["lost_events"]) == ("oom", 0) and trace["detail_begins_seq"]
    assert (
        job.ask("top run --at oom")["sites"][0]["name"] == f"<module> (job.py:{job.line('leak')})"
    )


TAKE = """
    import os, torch
    take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""
FRAGMENTS = """
    pins = []
    for _ in range(3):
        take(300)
        pins += [take(2), take(298)]
    del pins[1::2]
    take(600)
"""


@pytest.mark.parametrize(
    ("message", "library", "is_certain"),
    [
        ("CUDA error: out of memory", "CUDA", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(h)`", "cuBLAS", True),
        ("GET was unable to find an engine to execute this computation", "cuDNN", False),
    ],
)
def test_a_librarys_failure_is_outside_the_pool(job, forker, message, library, is_certain):
    source = f"""
    held = take(400)
    take(600)
    raise RuntimeError({message!r})
    """
    forker.record(job, TAKE + source, code=1)
    why = job.ask("why run")
    (oom,) = why["ooms"]
    assert (why["status"], why["kill"]) == ("oom", None)
    assert (oom["pool"], oom["cause"], oom["request_bytes"]) == ("gpu:0", "outside_pool", None)
    assert oom["library_error"] == {"library": library, "is_certain": is_certain}
    assert (oom["allocated_bytes"], oom["reserved_bytes"]) == (400 * MIB, 1000 * MIB)
    assert "600 MiB idle" in " ".join(job.execute("poolscope", "why", "run").stdout.split())


@pytest.mark.parametrize("ending", ["raise KeyError", "os.abort()", "os._exit(1)"])
def test_a_failure_that_was_survived_does_not_make_a_later_crash_an_oom(job, forker, ending):
    source = f"""
    __import__("resource").setrlimit(4, (0, 0))
    try:
        take(2000)
    except torch.OutOfMemoryError:
        take(20)
    {ending}
    """
    job.write(TAKE + source)
    assert forker.run(job, "job.py", record="run")[0] != 0
    (trace,) = job.traces()
    assert trace["status"] in ("failed", "killed") and job.pools()["gpu:0"]["ooms"] == 1


def test_a_fix_keeps_the_users_other_keys_and_works(job, forker):
    others = "pinned_num_register_threads:2,throw_on_cudamalloc_oom:False"
    source = f"""
    torch._C._accelerator_setAllocatorSettings(os.environ["CONF"])
    {FRAGMENTS}
    """
    job.env["CONF"] = others
    forker.record(job, TAKE + source, code=1)
    fixes = job.ask("why run")["ooms"][0]["fixes"]
    assert fixes and all(fix["line"].endswith(others) for fix in fixes)
    for fix in fixes:
        job.env["CONF"] = fix["conf"]
        assert forker.run(job, "job.py")[0] == 0


def test_a_variable_that_pytorch_ignored_is_not_believed(job, forker):
    source = """
    take(1)
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    with __import__("poolscope").record("run"):
    """
    job.write(TAKE + source.rstrip() + textwrap.indent(FRAGMENTS, "    "))
    assert forker.run(job, "job.py")[0] == 1
    (oom,) = job.ask("why run")["ooms"]
    assert oom["recorded_conf"] == "default"
    assert "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in str(oom["fixes"])


def test_pinned_host_memory_is_a_pool(job, forker):
    source = """
    torch.cuda.init()
    held = torch.empty(3 << 20, dtype=torch.uint8, pin_memory=True)  # pinned
    print(torch.cuda.host_memory_stats()["allocated_bytes.peak"])
    """
    theirs = int(forker.record(job, TAKE + source))
    assert job.pools()["pinned"]["peak_allocated_bytes"] == theirs == 4 * MIB
    assert job.own_frames("--pool pinned")[4 * MIB] == [("<module>", job.line("pinned"))]


def test_nvmls_figures_are_of_the_gpu_with_the_same_uuid(job, forker, cuda):
    (nvml,) = cuda.parents[1].glob("lib/*/site-packages/torch/lib/libfake_device.so")
    (job.path / "libnvidia-ml.so.1").symlink_to(nvml)
    job.env["LD_LIBRARY_PATH"] = str(job.path)
    source = """
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    held = take(100)
    __import__("time").sleep(1.5)
    raise RuntimeError("CUDA error: out of memory")
    """
    forker.record(job, TAKE + source, code=1)
    # The fake NVML lists the second GPU first, and says that 700 MiB of it is in use.
    assert job.ask("why run")["ooms"][0]["parts"]["outside_pool_bytes"] == 600 * MIB


def test_a_rank_that_comes_late_is_taken_from_the_process_group(job, forker):
    source = """
    from torch.testing._internal.distributed.fake_pg import FakeStore
    torch.distributed.init_process_group("fake", rank=5, world_size=8, store=FakeStore())
    """
    job.env["SLURM_PROCID"] = "1"
    forker.record(job, TAKE + source)
    assert job.traces()[0]["rank"] == 5
