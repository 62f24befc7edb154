"""Makes the files of this folder, with PyTorch's real caching allocator on the fake GPU.

    target/tools/torch-cuda/bin/python tests/data/make.py

Every figure in expected.json is PyTorch's own: its statistics, its list of blocks, or what it did
when it was given the same requests under other settings. poolscope takes no part in this.
"""

from __future__ import annotations

import contextlib
import ctypes
import gzip
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "python"))
from models import Transformer, batch_for  # noqa: E402

MIB = 1 << 20
CONFS = [
    "default",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "roundup_power2_divisions:4",
]
LOGGED_CONFS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "expandable-max-split": "expandable_segments:True,max_split_size_mb:64",
    "garbage-collection": "garbage_collection_threshold:0.6",
    "max-split": "max_split_size_mb:64",
    "non-split-rounding": "max_split_size_mb:32,max_non_split_rounding_mb:64",
    "roundup": "roundup_power2_divisions:4",
}
CAPACITY_MIB = {"oom-fragmented": 640, "oom-exhausted": 400}
LENGTHS = {
    "train": (96, 160, 128),
    "oom-fragmented": (96, 160, 128, 224, 272),
    "oom-exhausted": (96, 2560),
}
Figures = dict[str, Any]


def save(name: str, content: bytes) -> None:
    (HERE / name).parent.mkdir(exist_ok=True)
    (HERE / name).write_bytes(gzip.compress(content, mtime=0))


def portable(path: str) -> str:
    """A frame's file, without the directories of the machine that made it."""
    _, found, inside = path.partition("site-packages/")
    return f"/venv/site-packages/{inside}" if found else Path(path).name


def largest_free_bytes() -> int:
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    return max((block["size"] for block in blocks if block["state"] == "inactive"), default=0)


def save_snapshot(name: str, at_ooms: list[Figures], is_whole: bool = True) -> Figures:
    snapshot = torch.cuda.memory._snapshot()
    history = snapshot["device_traces"][0]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    for entry in history + blocks + snapshot["segments"]:
        for frame in entry.get("frames", ()):
            frame["filename"] = portable(frame["filename"])
    save(f"snapshots/{name}.pickle.gz", pickle.dumps(snapshot))
    stats, actions = torch.cuda.memory_stats(0), [entry["action"] for entry in history]
    figures = {
        "allocations": actions.count("alloc"),
        "frees": actions.count("free_requested"),
        "ooms": actions.count("oom"),
        "final_allocated_bytes": stats["allocated_bytes.all.current"],
        "final_reserved_bytes": stats["reserved_bytes.all.current"],
        "final_largest_free_bytes": largest_free_bytes(),
        "at_ooms": at_ooms,
    }
    for total in ("allocated", "active", "reserved") if is_whole else ():
        figures[f"peak_{total}_bytes"] = stats[f"{total}_bytes.all.peak"]
    return figures


def trainer() -> Callable[[int], None]:
    model = Transformer().cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(length: int) -> None:
        inputs, targets = (tensor.cuda() for tensor in batch_for("transformer", 64, length))
        with torch.profiler.record_function("forward"):
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        with torch.profiler.record_function("backward"):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def train(name: str) -> Figures:
    """Ever longer sequences, which end in a failure on a small device."""
    torch.cuda.memory._record_memory_history(stacks="python", global_record_annotations=True)
    step, at_ooms = trainer(), []

    def note_failure(*_: int) -> None:
        history = torch.cuda.memory._snapshot()["device_traces"][0]
        request_bytes = next(entry["size"] for entry in history if entry["action"] == "oom")
        at_ooms.append(
            {
                "request_bytes": request_bytes,
                "allocated_bytes": torch.cuda.memory_allocated(),
                "reserved_bytes": torch.cuda.memory_reserved(),
                "largest_free_bytes": largest_free_bytes(),
            }
        )

    torch._C._cuda_attach_out_of_memory_observer(note_failure)
    with contextlib.suppress(torch.OutOfMemoryError):
        for length in LENGTHS[name]:
            step(length)
    return save_snapshot(name, at_ooms)


def ring(name: str) -> Figures:
    """A history that has wrapped, with two streams, delayed frees and flushes of the cache."""
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=1500)
    busy = ctypes.c_int.in_dll(ctypes.CDLL("libfake_device.so"), "fake_cuda_busy")
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    dice, held = random.Random(3), []
    for _ in range(1500):
        busy.value = dice.random() < 0.6
        if len(held) > dice.randrange(40):
            dice.shuffle(held)
            if dice.random() < 0.2:
                held[-1].record_stream(dice.choice(streams))
            held.pop()
        elif dice.random() < 0.02:
            torch.cuda.empty_cache()
        else:
            with torch.cuda.stream(dice.choice(streams)):
                held.append(take(int(2 ** dice.uniform(8, 25))))
    return save_snapshot(name, [], is_whole=False)


def profile(name: str) -> Figures:
    """The profiler's trace of a step in the middle of a run, with only its memory events."""
    step = trainer()
    step(96)
    before = torch.cuda.memory_stats(0)["allocation.all.allocated"]
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        step(128)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    kept = [e for e in events if e.get("name") == "[memory]" and e["args"]["Device Type"] == 1]
    save(f"profiler/{name}.json.gz", json.dumps({"traceEvents": kept}).encode())
    return {
        "allocations": torch.cuda.memory_stats(0)["allocation.all.allocated"] - before,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
    }


def take(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def repeat(name: str) -> Figures:
    """Makes a snapshot's requests again."""
    snapshot = pickle.loads(gzip.decompress((HERE / f"snapshots/{name}.pickle.gz").read_bytes()))
    held = {}
    try:
        for entry in snapshot["device_traces"][0]:
            if entry["action"] == "alloc":
                held[entry["addr"]] = take(entry["size"])
            elif entry["action"] == "oom":
                take(entry["size"])
            elif entry["action"] == "free_requested":
                del held[entry["addr"]]
    except torch.OutOfMemoryError:
        return {"fits": False}
    return {"fits": True, "replayed_peak_reserved_bytes": torch.cuda.max_memory_reserved()}


def log(name: str) -> Figures:
    """Every decision on random requests: each command, its events, and the totals after it."""
    lines = ["# torch 2.16", "# capacity_mib 1024", f"# conf {LOGGED_CONFS[name]}"]
    if "garbage" in name:
        torch.cuda.set_per_process_memory_fraction(0.9)
        lines.append("# memory_fraction 0.9")
    torch.cuda.memory._record_memory_history(context=None)
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    dice, held, seen = random.Random(name), dict[int, torch.Tensor](), 0
    for number in range(400):
        if len(held) > dice.randrange(60):
            del held[freed := dice.choice(sorted(held))]
            lines.append(f"free {freed}")
        elif dice.random() < 0.02:
            torch.cuda.empty_cache()
            lines.append("empty_cache")
        else:
            size, stream = int(2 ** dice.triangular(6, 28.5, 26)), dice.choice(streams)
            with torch.cuda.stream(stream), contextlib.suppress(torch.OutOfMemoryError):
                held[number] = take(size)
            lines.append(f"allocate {number} {size} {stream.cuda_stream}")
        history = torch.cuda.memory._snapshot()["device_traces"][0]
        for entry in history[seen:]:
            if entry["action"] != "snapshot":
                address = entry.get("addr", entry.get("device_free"))
                lines.append(f"  {entry['action']} {address:#x} {entry['size']} {entry['stream']}")
        seen = len(history)
        lines.append(f"  = {torch.cuda.memory_allocated()} {torch.cuda.memory_reserved()}")
    save(f"allocator/{name}.txt.gz", "\n".join([*lines, ""]).encode())
    return {}


def in_new_process(maker: Callable[[str], Figures], name: str, conf: str = "") -> Figures:
    """The allocator reads its settings once, and never forgets its peaks."""
    settings = {
        "PYTORCH_CUDA_ALLOC_CONF": conf.removeprefix("default"),
        "FAKE_CUDA_MIB": str(CAPACITY_MIB.get(name, 1024)),
    }
    command = [sys.executable, __file__, maker.__name__, name]
    figures: Figures = json.loads(subprocess.check_output(command, env=os.environ | settings))
    return figures


def main() -> None:
    expected = {}
    for name in LENGTHS:
        answers: Figures = {"pools": {"gpu:0": in_new_process(train, name)}}
        key = "fits" if name in CAPACITY_MIB else "replayed_peak_reserved_bytes"
        answers[key] = {conf: in_new_process(repeat, name, conf)[key] for conf in CONFS}
        if name in CAPACITY_MIB:
            answers["capacity_bytes"] = CAPACITY_MIB[name] * MIB
        expected[f"snapshots/{name}.pickle.gz"] = answers
    for file, maker in [("snapshots/ring.pickle.gz", ring), ("profiler/step.json.gz", profile)]:
        name = Path(file).name.partition(".")[0]
        expected[file] = {"pools": {"gpu:0": in_new_process(maker, name)}}
    for name, conf in LOGGED_CONFS.items():
        in_new_process(log, name, conf)
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        torch.cuda.init()
        print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
