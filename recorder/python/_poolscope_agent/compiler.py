"""Keeps `torch.compile` from taking the agent's code for part of the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def is_compiling(torch: Any) -> Callable[[], bool]:
    """A function that is true in code that the compiler is taking into its graph."""
    return getattr(getattr(torch, "compiler", None), "is_compiling", bool)


def uncompiled(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler leaves this function alone, but still looks at whatever it calls."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    elif hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, default))
    return function


def hidden(torch: Any, function: Callable[..., None]) -> Callable[..., None]:
    """The same function, with the compiler turned off while it runs."""
    switch = torch._C._dynamo.eval_frame.set_eval_frame

    def call(*arguments: Any) -> None:
        compiler = switch(None)
        try:
            function(*arguments)
        finally:
            switch(compiler)

    return uncompiled(torch, call)
