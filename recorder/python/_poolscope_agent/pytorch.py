"""Tells the recorder of PyTorch's backward passes and optimizer steps."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from . import cuda, errors, native
from .native import Signal

_is_hooked = False
# The backward passes under way. Checkpointing runs one inside another.
_depth = 0
# The optimizers that have stepped since the last of them.
_stepped: set[int] = set()


def attach() -> None:
    global _is_hooked
    torch: Any = sys.modules["torch"]
    if not _is_hooked:
        _is_hooked = True
        native.signal(Signal.MODULE_CALL, id(torch.nn.Module._call_impl.__code__))
        watch_backward(torch)
        watch_optimizers(torch)
    if not native.signal(Signal.SETUP):
        return
    if is_reporting(torch):
        cuda.attach(torch)
    elif not native.came_after_torch:
        native.warn(
            "NO TENSORS ARE BEING RECORDED: this build of PyTorch does not report to a preloaded"
            " library. Open a memory snapshot or a profiler trace of it instead"
        )
    else:
        native.warn(
            "NO TENSORS ARE BEING RECORDED: torch was imported first. Put `import poolscope` above"
            " every import of torch (in a notebook, restart the kernel), or start the program with"
            " `poolscope record --`"
        )


def is_reporting(torch: Any) -> bool:
    native.signal(Signal.MUTE, 1)
    try:
        torch.UntypedStorage(1, device="cpu")
    finally:
        events = native.signal(Signal.MUTE, 0)
    return events > 0


def uncompiled(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` from taking a function for part of the model."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    elif hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, default))
    return function


def watch_backward(torch: Any) -> None:
    # From 2.3, `backward` and `grad` both go through one function.
    name = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
    original = getattr(torch.autograd, name)

    @functools.wraps(original)
    def backward(*arguments: Any, **options: Any) -> Any:
        global _depth
        is_outermost, trains = _depth == 0, int(options.get("accumulate_grad", True))
        _depth += 1
        try:
            if is_outermost:
                errors.forget()
                if trains:
                    _stepped.clear()
                native.signal(Signal.BACKWARD_BEGINS, trains)
            return original(*arguments, **options)
        except BaseException as error:
            if trains:
                errors.passes(error)
            raise
        finally:
            _depth -= 1
            if is_outermost:
                native.signal(Signal.BACKWARD_ENDS, trains)
                # Optimizers that step inside the pass, each for one parameter, make one step.
                if _stepped and trains:
                    native.signal(Signal.OPTIMIZER_ENDS)

    for function in (
        backward,
        errors.forget,
        errors.passes,
        errors.span_of,
        errors.places,
        native.signal,
    ):
        uncompiled(torch, function)
    setattr(torch.autograd, name, backward)


def watch_optimizers(torch: Any) -> None:
    # A compiled `step` takes its hooks into the graph, where these must leave nothing.
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

    def before(optimizer: object, *_: object) -> None:
        if not is_compiling() and not _depth:
            native.signal(Signal.OPTIMIZER_BEGINS, id(optimizer) in _stepped)

    def after(optimizer: object, *_: object) -> None:
        if not is_compiling():
            _stepped.add(id(optimizer))
            if not _depth:
                native.signal(Signal.OPTIMIZER_ENDS)

    optimizers: Any = importlib.import_module("torch.optim.optimizer")
    optimizers.register_optimizer_step_pre_hook(uncompiled(torch, before))
    optimizers.register_optimizer_step_post_hook(uncompiled(torch, after))
