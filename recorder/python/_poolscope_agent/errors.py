"""Records the exception that ends a program, with the phase in which it was raised.

A phase ends as an exception passes through it, long before anyone knows whether the program will
catch that. So the phase is remembered, and the exception recorded only once it proves fatal.
"""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, TracebackType
from typing import Any, NoReturn

from . import native
from .native import Note, Signal

Place = tuple[CodeType, int]
TOP_LEVEL_CODE = ("<module>", "_run_module_as_main")

# The exception's id, a place in its traceback, and the span. A reference to the exception would
# keep its frames and their tensors alive, and its id alone is soon used again.
_raised: tuple[int, Place, int] | None = None
_reported: tuple[int, type] | None = None
_is_watching = False

before_end: list[Callable[[], None]] = []
"""Called before a recording ends, or its program."""


def forget() -> None:
    """Call this as a span begins: whatever was raised before has been caught."""
    global _raised
    _raised = None


def places(error: BaseException) -> Iterator[Place]:
    """Outermost first."""
    entry = error.__traceback__
    while entry:
        yield entry.tb_frame.f_code, entry.tb_lasti
        entry = entry.tb_next


def span_of(error: BaseException) -> int | None:
    is_same = _raised and _raised[0] == id(error) and _raised[1] in places(error)
    return _raised[2] if _raised and is_same else None


def passes(error: BaseException, span: int = 0) -> None:
    """Call this before a span ends because of an exception."""
    global _raised
    if span_of(error) is None and (place := next(places(error), None)):
        # Of two open spans, the inner one has the higher id.
        _raised = (id(error), place, max(span, native.signal(Signal.TRAINING_SPAN)))


def report(error: BaseException) -> None:
    global _reported
    _reported = (id(error), type(error))
    native.note(Note.ERROR, type(error).__name__, message_of(error), span_of(error) or 0)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def exit_code(status: object) -> int:
    """The code with which `sys.exit(status)` ends a process."""
    return status & 0xFF if isinstance(status, int) else int(status is not None)


def report_exit(error: BaseException, code: int) -> None:
    """The exit may yet be caught, so the error counts only if the process ends with `code`."""
    number = ((span_of(error) or 0) << 8 | code) % 2**64
    native.note(Note.EXIT_ERROR, type(error).__name__, message_of(error), number)


def finish() -> None:
    for action in before_end if native.is_recording() else ():
        try:
            action()
        except Exception as error:
            native.warn(f"the recording lacks its last part: {error!r}")


def watch() -> None:
    global _is_watching
    if _is_watching:
        return
    _is_watching = True
    previous, leave = sys.excepthook, sys.exit

    def is_interactive() -> bool:
        return hasattr(sys, "ps1") or bool(sys.flags.inspect)

    def uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not is_interactive():
            report(error)
        previous(kind, error, traceback)

    @functools.wraps(leave)
    def giving_up(status: Any = None, /) -> NoReturn:
        # A launcher that catches everything, as `torch.multiprocessing.spawn` does, ends this way.
        error = sys.exc_info()[1]
        if isinstance(error, Exception) and exit_code(status) and not is_interactive():
            report_exit(error, exit_code(status))
        del error
        leave(status)

    def exiting() -> None:
        # The program may have put its own hook in the place of ours. Test runners and shells leave
        # their last exception here too, but only one that reached the top has no outer frame.
        error = getattr(sys, "last_value", None)
        frame = getattr(getattr(sys, "last_traceback", None), "tb_frame", None)
        is_fatal = frame and frame.f_back is None and frame.f_code.co_name in TOP_LEVEL_CODE
        if error and is_fatal and _reported != (id(error), type(error)) and not is_interactive():
            report(error)
        finish()
        native.signal(Signal.WATCH_END, 0)

    sys.excepthook, sys.exit = uncaught, giving_up
    atexit.register(exiting)
    native.signal(Signal.WATCH_END, 1)
