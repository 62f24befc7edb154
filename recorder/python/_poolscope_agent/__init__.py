"""What poolscope runs inside a recorded Python. It is not an interface: import `poolscope`.

The preload library carries a copy, for Pythons that have nothing installed. So these modules use
only the standard library, and their source is ASCII.
"""

from __future__ import annotations

import sys

from . import errors, native, pytorch


def attach() -> None:
    """Tells a recording that is on of this program's failures, and of its PyTorch."""
    if native.find() and native.is_recording():
        errors.watch()
        if "torch" in sys.modules and native.signal(native.Signal.WANTED):
            pytorch.attach()
