"""Tells the recorder what a process learns of itself only as it runs: its rank and its GPUs."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from . import native
from .native import Detail

DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def watch_rank() -> None:
    """Lightning, Ray and `torch.multiprocessing.spawn` give a rank after the process has begun."""
    groups: Any = sys.modules.get("torch.distributed.distributed_c10d")
    original = getattr(groups, "_update_default_pg", None)
    if original is None:
        return

    @functools.wraps(original)
    def update(*arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        state_rank()

    groups._update_default_pg = update


def state_rank() -> None:
    groups: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        # A group of one says nothing of the job around it.
        if groups and groups.is_initialized() and groups.get_world_size() > 1:
            native.detail(Detail.RANK, "", str(groups.get_rank()))
    except Exception as error:
        native.warn(f"this process's rank is unknown: {error!r}")


def state_gpus(torch: Any) -> None:
    """Call this once CUDA is set up. It has read its variables by then."""
    for name in DEVICE_VARIABLES:
        if name in os.environ:
            native.detail(Detail.VARIABLE, name, os.environ[name])
    for device in range(torch._C._cuda_getDeviceCount()):
        # `torch.cuda.get_device_properties` may not be called while CUDA is being set up.
        uuid = getattr(torch.cuda._get_device_properties(device), "uuid", "")
        native.detail(Detail.GPU, str(device), str(uuid))
