"""The memory that `why` and `report` take for a job with 20 million live blocks.

BLOCKS sets another number.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from pathlib import Path

from harness import MIB, ONLY_INPUTS, POOLSCOPE, REPOSITORY, report, run

BLOCKS = int(os.environ.get("BLOCKS", 20_000_000))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        program, directory, page = (Path(scratch, name) for name in ["job", "run", "page.html"])
        source = REPOSITORY / "tests/programs/many_blocks.c"
        flags = ["-O2", "-g", "-fno-builtin", "-D_GNU_SOURCE"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        run([POOLSCOPE, "record", "-o", directory, "--", program, str(BLOCKS), "fail"])
        for name, *options in [["why"], ["report", "-o", str(page)]]:
            cost = run([POOLSCOPE, name, directory, *options])
            measured = f"{cost.peak_rss_bytes / MIB:.0f} MiB, in {cost.wall_s:.1f} s"
            met = cost.peak_rss_bytes < 1024 * MIB
            report(f"`{name}` on {BLOCKS / 1e6:g} M live blocks", measured, "1 GiB", met)


if __name__ == "__main__" and not ONLY_INPUTS:
    main()
