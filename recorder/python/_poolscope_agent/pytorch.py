"""Tells the recorder of PyTorch's backward passes and optimizer steps."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections import Counter
from typing import Any

from . import compiler, cuda, errors, identity, native
from .compiler import hidden, uncompiled
from .native import Detail, Signal
from .roles import Surveyor

STOP_VARIABLE = "POOLSCOPE_STOP_AFTER_STEPS"
"""`poolscope fit` sets this, because it needs only the first few steps of a job."""
MOST_ROUNDS = 10
"""A job goes on for at most this many times those steps, until each optimizer has had its turn."""

_surveyor: Surveyor | None = None
# The backward passes under way. Checkpointing runs one inside another.
_depth = 0
# The optimizers that have stepped since the last of them.
_stepped: set[int] = set()


def attach() -> None:
    global _surveyor
    torch: Any = sys.modules["torch"]
    if _surveyor is None:
        _surveyor = Surveyor(torch)
        module = torch.nn.Module
        native.signal(Signal.MODULE_CALL, id(module._call_impl.__code__))
        entry = getattr(module, "_wrapped_call_impl", module._call_impl)
        native.signal(Signal.MODULE_ENTRY, id(entry.__code__))
        native.signal(Signal.FOLLOW_PINNED)
        watch_backward(torch, _surveyor)
        watch_optimizers(torch, _surveyor)
        _surveyor.watch()
        identity.watch_rank()
        errors.before_end.append(_surveyor.at_failure)
    if not native.signal(Signal.SETUP):
        return
    native.detail(Detail.VERSION, "pytorch", str(torch.__version__))
    identity.state_rank()
    if is_reporting(torch):
        _surveyor.begin_trace()
        cuda.attach(torch, hidden(torch, _surveyor.at_failure))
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


def watch_backward(torch: Any, surveyor: Surveyor) -> None:
    # From 2.3, `backward` and `grad` both go through one function.
    name = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
    original = getattr(torch.autograd, name)
    before, after = hidden(torch, surveyor.before_backward), hidden(torch, surveyor.after_backward)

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
                    before(arguments[:1])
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
                if trains:
                    after()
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


def watch_optimizers(torch: Any, surveyor: Surveyor) -> None:
    # A compiled `step` takes its hooks into the graph, where these must leave nothing.
    is_compiling = compiler.is_compiling(torch)
    survey = hidden(torch, surveyor.after_optimizer)
    wanted_steps = os.environ.get(STOP_VARIABLE, "")
    enough = int(wanted_steps) if wanted_steps.isdecimal() else 0
    steps, steps_by_optimizer = 0, Counter[int]()

    def has_enough() -> bool:
        # A GAN's generator may step only after several steps of its critic, or never.
        turns = min((steps_by_optimizer[own] for own in surveyor.optimizers), default=enough)
        return steps >= enough and (turns >= min(enough, 2) or steps >= MOST_ROUNDS * enough)

    def before(optimizer: object, *_: object) -> None:
        if not is_compiling() and not _depth:
            native.signal(Signal.OPTIMIZER_BEGINS, id(optimizer) in _stepped)

    def after(optimizer: object, *_: object) -> None:
        nonlocal steps
        if not is_compiling():
            steps += not _stepped
            if enough:
                steps_by_optimizer[id(optimizer)] += 1
            _stepped.add(id(optimizer))
            if not _depth:
                native.signal(Signal.OPTIMIZER_ENDS)
                survey()
                if enough and has_enough():
                    raise SystemExit(0)

    optimizers: Any = importlib.import_module("torch.optim.optimizer")
    optimizers.register_optimizer_step_pre_hook(uncompiled(torch, before))
    optimizers.register_optimizer_step_post_hook(uncompiled(torch, after))
