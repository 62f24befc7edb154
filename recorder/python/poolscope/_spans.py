"""Marks, phases, steps and labels: what the program says about itself."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any, TypeVar, cast

from _poolscope_agent import errors, native
from _poolscope_agent.native import Note

Function = TypeVar("Function", bound=Callable[..., Any])


def _is_compiling() -> bool:
    """In code that `torch.compile` traces, these calls must leave nothing in the graph."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and hasattr(compiler, "is_compiling") and compiler.is_compiling()


class Span:
    """A phase or a step: a context manager, and a decorator."""

    def __init__(self, kind: Note, name: str, number: int) -> None:
        self._note = (kind, name, "", number)
        self._open: list[int] = []

    def __enter__(self) -> None:
        if not _is_compiling():
            errors.forget()
            self._open.append(native.note(*self._note))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not _is_compiling() and self._open and (span := self._open.pop()):
            if error is not None:
                errors.passes(error, span)
            native.note(Note.END, number=span)

    def __call__(self, function: Function) -> Function:
        kind, name, _, number = self._note

        # Each call has a span of its own, since calls may overlap.
        def plain(*arguments: Any, **options: Any) -> Any:
            with Span(kind, name, number):
                return function(*arguments, **options)

        async def awaited(*arguments: Any, **options: Any) -> Any:
            with Span(kind, name, number):
                return await function(*arguments, **options)

        # A generator is in the span while it runs, and not while its consumer does.
        def resumed(*arguments: Any, **options: Any) -> Generator[Any, Any, Any]:
            inner = function(*arguments, **options)
            resume = inner.send
            passed: list[Any] = [None]
            while True:
                # Popping leaves no reference here that would keep a batch alive.
                with Span(kind, name, number):
                    try:
                        passed.append(resume(passed.pop()))
                    except StopIteration as end:
                        return end.value
                try:
                    passed.append((yield passed.pop()))
                    resume = inner.send
                except BaseException as error:
                    passed.append(error)
                    resume = inner.throw

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = awaited
        elif inspect.isgeneratorfunction(function):
            wrapper = resumed
        return cast(Function, functools.wraps(function)(wrapper))


def phase(name: str, *, thread: bool = False) -> Span:
    """A named span of the whole process, or with `thread` of the calling thread. Phases nest."""
    if not isinstance(name, str):
        raise TypeError('a phase needs a name, as in @poolscope.phase("load")')
    return Span(Note.THREAD_PHASE if thread else Note.PHASE, name, 0)


def step(number: int) -> Span:
    """A numbered span, such as one round of a training loop."""
    if not 0 <= operator.index(number) < native.UNKNOWN:
        raise ValueError(f"a step's number must not be negative or huge: {number}")
    return Span(Note.STEP, "", operator.index(number))


def mark(name: str) -> None:
    """Names this instant."""
    if not _is_compiling():
        native.note(Note.MARK, str(name))


def label(key: str, value: object) -> None:
    """Describes the run, as `poolscope record --label` does."""
    if not _is_compiling():
        native.note(Note.LABEL, str(key), str(value))
