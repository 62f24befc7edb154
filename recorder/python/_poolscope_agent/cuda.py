"""What only PyTorch's Python interface tells of a GPU's allocator: its settings and segments."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from . import errors, identity, native
from .native import Flag, Signal

# Another thread can allocate while a snapshot is taken, which makes that one stale.
SNAPSHOT_TRIES = 3
EXACT = 2
CONF = "PYTORCH_CUDA_ALLOC_CONF"
FRACTION = "per_process_memory_fraction"

_is_observing = False
# By device, the share that it might take at its last failure.
_fractions: dict[int, float] = {}


def attach(torch: Any, at_failure: Callable[[], None]) -> None:
    def guarded() -> None:
        try:
            prepare(torch, at_failure)
            identity.state_gpus(torch)
        except Exception as error:
            native.warn(f"the GPU's segments will not be recorded: {error!r}")

    # This runs it as soon as CUDA is set up, which must stay the program's own decision.
    torch.cuda._lazy_call(guarded)


def prepare(torch: Any, at_failure: Callable[[], None]) -> None:
    global _is_observing
    backend = torch.cuda.get_allocator_backend()
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        backend = "uncached"
    if backend != "native":
        native.warn(f"NO GPU TENSORS ARE BEING RECORDED: the {backend} allocator reports none")
        return
    if not _is_observing:
        _is_observing = True
        torch._C._cuda_attach_out_of_memory_observer(partial(observe_failure, torch))
        torch._C._cuda_attach_out_of_memory_observer(lambda *_: at_failure())
        errors.before_end.append(partial(check_reports, torch))
    names_pools = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 10)
    if native.signal(Signal.WANTED) == EXACT and not native.signal(Signal.TRACK, names_pools):
        native.warn("--exact cannot attach to this PyTorch, so the recording is a default one")
    for device in range(torch._C._cuda_getDeviceCount()):
        if native.signal(Signal.GPU_EVENTS, device):
            write_snapshot(torch, device, is_opening=True)


def check_reports(torch: Any) -> None:
    snapshot = None
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if native.signal(Signal.GPU_EVENTS, device):
            snapshot = snapshot or snapshot_of(torch)
            write_settings(device, snapshot)
        elif torch.cuda.max_memory_allocated(device):
            native.warn(
                f"THE TENSORS OF gpu:{device} WERE NOT RECORDED: PyTorch did not report them"
            )


def observe_failure(torch: Any, device: int, _size: int, limit_bytes: int, _free: int) -> None:
    """PyTorch calls this without its lock, just before it raises the error."""
    if not native.signal(Signal.WANTED):
        return
    try:
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        write_snapshot(torch, device, fraction=limit_bytes / total_bytes)
    except Exception as error:
        native.warn(f"the segments of gpu:{device} were not saved at its failure: {error!r}")


def write_snapshot(
    torch: Any, device: int, is_opening: bool = False, fraction: float | None = None
) -> None:
    pool = native.call("gpu", device, False, 0)
    for _ in range(SNAPSHOT_TRIES):
        events = native.signal(Signal.GPU_EVENTS, device)
        snapshot = snapshot_of(torch)
        segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
        listing = listed(segments, is_opening)
        if native.signal(Signal.GPU_EVENTS, device) == events:
            listing.write(pool, is_opening)
            break
    else:
        native.warn(
            f"the segments of gpu:{device} were not saved: other threads kept changing them"
        )
    write_settings(device, snapshot, fraction)


def write_settings(device: int, snapshot: Any, fraction: float | None = None) -> None:
    """The allocator is asked, because it may have ignored a variable or got new settings."""
    if fraction is not None:
        _fractions[device] = fraction
    fraction = _fractions.get(device, 1)
    stated, settings = snapshot.get("allocator_settings", {}), {}
    conf = stated.get(CONF, "")
    if CONF in stated:
        settings[CONF] = conf
    if fraction < 1:
        conf = settings.get(CONF, os.environ.get(CONF, ""))
        settings[CONF] = f"{conf},{FRACTION}:{fraction:.12g}".lstrip(",")
        if FRACTION not in conf:
            settings[f"set_{FRACTION}"] = f"{fraction:.12g}"
    segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
    if stated.get("expandable_segments") or any(own.get("is_expandable") for own in segments):
        settings["expandable_segments"] = "True"
    elif "expandable_segments" in stated:
        settings["expandable_segments"] = "False"
    pool = native.call("gpu", device, False, 0)
    for key, value in settings.items():
        native.call("setting", pool, native.text(key), native.text(value))


def snapshot_of(torch: Any) -> Any:
    """Without the program's own history where PyTorch can leave that out: it may be huge."""
    if "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters:
        return torch._C._cuda_memorySnapshot((0, 0, False))
    return torch.cuda.memory._snapshot()


def listed(segments: list[dict[str, Any]], is_opening: bool) -> native.Listing:
    # The end of a free that is pending at the opening may never be reported.
    unlisted = ("inactive", "active_pending_free") if is_opening else ("inactive",)
    listing = native.Listing()
    for segment in segments:
        address, stream = segment["address"], segment["stream"]
        flags = Flag.SMALL * (segment["segment_type"] == "small")
        flags += Flag.EXPANDABLE * segment.get("is_expandable", False)
        private_pool = segment.get("segment_pool_id", (0, 0))
        listing.segment(address, segment["total_size"], flags, stream, private_pool)
        for block in segment["blocks"]:
            if block["state"] not in unlisted:
                flags = Flag.PENDING * (block["state"] != "active_allocated")
                listing.block(address, block["size"], block["requested_size"], flags, stream)
            address += block["size"]
    return listing
