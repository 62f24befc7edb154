"""`report` on 100 million events: the file's size, how soon Chromium has drawn it, and what a
refresh of the served page costs.

EVENTS sets another number.
"""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import workloads
from harness import MIB, POOLSCOPE, REPOSITORY, report, run

EVENTS = int(os.environ.get("EVENTS", 100_000_000))
REFRESHES = 7


def serving_s(events: int) -> tuple[float, float]:
    """The seconds for the first view of a running job, and for a refresh after 201 more events."""
    with tempfile.TemporaryDirectory() as scratch:
        program, directory = Path(scratch, "stepwise"), Path(scratch, "run")
        source = REPOSITORY / "tests/programs/stepwise.c"
        subprocess.run(["cc", "-O2", "-g", "-fno-builtin", source, "-o", program], check=True)

        def start(*words: str | Path) -> tuple[subprocess.Popen[str], str]:
            pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
            child = subprocess.Popen(
                [POOLSCOPE, *words], stdin=pipe, stdout=pipe, stderr=quiet, text=True
            )
            assert child.stdout
            return child, child.stdout.readline().strip()

        job, _ = start("record", "-o", directory, "--", program, str(events))
        server, address = start("report", directory, "--serve")
        assert job.stdin and job.stdout
        direct, times = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
        try:
            for _ in range(1 + REFRESHES):
                print(file=job.stdin, flush=True)
                job.stdout.readline()
                started = time.perf_counter()
                for path in ["/index?", "/view?run=0&pool=0&"]:
                    direct.open(address.replace("/?", path)).read()
                times.append(time.perf_counter() - started)
        finally:
            server.terminate()
            server.wait()
            job.communicate()
        return times[0], statistics.median(times[1:])


def main() -> None:
    (_, short_s), (first_s, long_s) = serving_s(EVENTS // 20), serving_s(EVENTS)
    report("The first view of a served run", f"{first_s:.2f} s")
    measured = (
        f"{long_s * 1000:.0f} ms, {long_s / short_s:.1f} times that of a run a twentieth as long"
    )
    report("A refresh of it", measured, "3 times", long_s < 3 * short_s)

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
