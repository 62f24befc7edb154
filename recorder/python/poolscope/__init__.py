"""A flight recorder for memory allocators.

Import this before torch. Its calls do nothing unless a recording is on, by `record` or under
`poolscope record`.

    import poolscope
    import torch

    with poolscope.record("traces") as recording:
        for number, batch in enumerate(batches):
            with poolscope.step(number):
                train(batch)
    print(poolscope.summary(recording))
"""

from . import _library, paddle
from ._command import Error
from ._pool import Pool
from ._probe import probe
from ._recording import Recording, is_recording, record, start, stop
from ._spans import Span, label, mark, phase, step
from ._views import Chart, Check, Report, Summary, check, fit, plot, summary, top, trend, why

__all__ = [
    "Chart",
    "Check",
    "Error",
    "Pool",
    "Recording",
    "Report",
    "Span",
    "Summary",
    "check",
    "fit",
    "is_recording",
    "label",
    "mark",
    "paddle",
    "phase",
    "plot",
    "probe",
    "record",
    "start",
    "step",
    "stop",
    "summary",
    "top",
    "trend",
    "why",
]

_library.prepare()
