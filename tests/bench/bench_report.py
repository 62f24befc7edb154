"""`report` on 100 million events: the file's size, and how soon Chromium has drawn it."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess

import workloads
from harness import MIB, POOLSCOPE, REPOSITORY, report, run

EVENTS = 100_000_000


def main() -> None:
    directory, page = workloads.WORK / "report-run", workloads.WORK / "report.html"
    workloads.churn(EVENTS).under_poolscope(directory)
    cost = run([POOLSCOPE, "report", directory, "-o", page])
    shutil.rmtree(directory)
    size = page.stat().st_size
    report("The report of 100 M events", f"{size / MIB:.2f} MiB", "5 MiB", size < 5 * MIB)
    report("Writing it", f"{cost.wall_s:.1f} s, in {cost.peak_rss_bytes / MIB:.0f} MiB")

    subprocess.run([REPOSITORY / "tests/setup/browser"], check=True)
    browser = shutil.which(os.environ.get("POOLSCOPE_TEST_BROWSER", "chromium"))
    if browser is None:
        report("Opening it", "SKIPPED: no Chromium")
        return
    command = ["node", str(REPOSITORY / "tests/browser/open_time.mjs"), page.resolve().as_uri()]
    env = {**os.environ, "POOLSCOPE_TEST_BROWSER": browser}
    rounds = json.loads(subprocess.check_output(command, env=env))
    open_s, zoom_s = (statistics.median(one[key] for one in rounds) for key in ["open_s", "zoom_s"])
    report("Opening it in Chromium, until all is drawn", f"{open_s:.2f} s", "1 s", open_s < 1)
    report("A zoom", f"{zoom_s * 1000:.0f} ms")


if __name__ == "__main__":
    main()
