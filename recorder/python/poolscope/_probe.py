"""Finds the largest blocks that can be allocated right now, by trying."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Callable
from typing import Any

from _poolscope_agent import native

from ._command import Error
from ._spans import phase

MIB = 1 << 20
# An allocator that grants this much grants anything.
BOUNDLESS_BYTES = 1 << 56


def probe(
    device: object = None,
    *,
    allocate: Callable[[int], Any] | None = None,
    free: Callable[[Any], object] | None = None,
    refusals: tuple[type[BaseException], ...] = (MemoryError,),
    least: int = 10 * MIB,
    most: int | None = None,
    resolution: int = MIB,
) -> list[int]:
    """The sizes in bytes of the blocks that can be had at once, from largest to smallest.

    It bisects for the largest request that succeeds, holds that block, and repeats until less than
    `least` can be had or `most` is held. Then it releases everything, also after an exception.
    Sizes are multiples of `resolution`.

    It asks a torch `device` (by default the current GPU), and empties its cache. Or it asks
    `allocate(size)`, which returns a block, and refuses by returning None or raising one of
    `refusals`. Blocks are released by `free(block)`, or else by being dropped.
    """
    if resolution < 1 or least < 1:
        raise ValueError("least and resolution must be positive")
    if allocate is not None and device is not None:
        raise ValueError("give a device or an allocate function, not both")
    with phase("probe"):
        if allocate is not None:
            return Probe(allocate, free, refusals, resolution).run(least, most)
        return _probe_torch("cuda" if device is None else device, least, most, resolution)


def _probe_torch(name: object, least: int, most: int | None, resolution: int) -> list[int]:
    torch: Any = importlib.import_module("torch")
    device = torch.device(name)
    if device.type in ("cpu", "meta") and most is None:
        raise Error("the system grants more host memory than it has, so say how much: most=BYTES")

    def allocate(size: int) -> object:
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            if "out of memory" in str(error) or "can't allocate memory" in str(error):
                return None
            raise

    # The cache is empty before and after, so a recording misses nothing by leaving this out.
    empty_cache = getattr(getattr(torch, device.type, None), "empty_cache", bool)
    allocate(0)
    empty_cache()
    native.signal(native.Signal.MUTE, 1)
    # The program's garbage must not be freed while its frees go unrecorded.
    collects = gc.isenabled()
    gc.disable()
    try:
        return Probe(allocate, None, (), resolution).run(least, most)
    finally:
        empty_cache()
        native.signal(native.Signal.MUTE, 0)
        if collects:
            gc.enable()


class Probe:
    """Counts in units of the resolution."""

    def __init__(
        self,
        allocate: Callable[[int], Any],
        free: Callable[[Any], object] | None,
        refusals: tuple[type[BaseException], ...],
        resolution: int,
    ) -> None:
        self.allocate, self.free, self.refusals = allocate, free, refusals
        self.resolution = resolution
        self.held: list[Any] = []

    def take(self, units: int) -> bool:
        try:
            block = self.allocate(units * self.resolution)
        except self.refusals:
            return False
        self.held += [] if block is None else [block]
        return block is not None

    def release(self) -> None:
        block = self.held.pop()
        if self.free is not None:
            self.free(block)

    def fits(self, units: int) -> bool:
        if taken := self.take(units):
            self.release()
        return taken

    def largest(self, low: int, high: int) -> int | None:
        """It doubles from below, so that no request is far above what can be had."""
        if low > high or not self.fits(low):
            return None
        while low < high:
            trial = min(2 * low, (low + high + 1) // 2)
            low, high = (trial, high) if self.fits(trial) else (low, trial - 1)
        return low

    def run(self, least: int, most: int | None) -> list[int]:
        low = -(-least // self.resolution)
        room = high = (BOUNDLESS_BYTES if most is None else most) // self.resolution
        sizes = []
        try:
            while (units := self.largest(low, min(high, room))) is not None:
                if most is None and units == BOUNDLESS_BYTES // self.resolution:
                    raise Error("this allocator refuses nothing, so say how much: most=BYTES")
                # What fitted a moment ago may have gone to someone else.
                if self.take(units):
                    sizes.append(units * self.resolution)
                    room, high = room - units, units
                else:
                    high = units - 1
        finally:
            while self.held:
                self.release()
        return sizes
