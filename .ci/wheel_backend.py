"""Builds the wheel with maturin. On Linux it is linked for glibc 2.28, whatever this machine has.

The preload library goes into other people's processes, which may run on RHEL 8 or in an old
container. Zig's linker can target an older glibc, but pip has no setting that asks maturin for it.
"""

import os
import platform

from maturin import *  # noqa: F403

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
if platform.libc_ver()[0] == "glibc":
    given = os.environ.get("MATURIN_PEP517_ARGS", "")
    if "--compatibility" not in given:
        os.environ["MATURIN_PEP517_ARGS"] = f"--zig --compatibility manylinux_2_28 {given}"
