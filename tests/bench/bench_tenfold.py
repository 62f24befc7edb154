"""Each command on a usual input, and on one ten times as large: do its costs keep pace?"""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path

from bench_import import write_snapshot
from harness import MIB, POOLSCOPE, REPOSITORY, WORK, report, run

# Ten would be linear. A sort, and caches that the larger input overflows, add some.
MOST_TIME_RATIO = 20
# Below this, a time is mostly that of starting.
LEAST_S = 0.05
COMMANDS = {
    "heap": [
        "summary --lifetimes {0}",
        "plot {0} -o {out}.png",
        "table {0}",
        "top {0}",
        "blocks {0}",
        "why {0}",
        "trend {0}",
        "diff {0} {0}",
        "check {0} --max-peak 1TiB",
        "report {0} -o {out}.html",
        "export {0} --format parquet -o {out}",
        "export {0} --format perfetto -o {out}.pftrace",
        "export {0} --format pprof --allocations -o {out}.pb.gz",
        "convert {0} --size 1K.. -o -",
    ],
    "snapshot": ["why {0}", "replay {0}", "blocks {0} -o {out}.png", "report {0} -o {out}.html"],
    "series": ["trend {0}", "plot {0} -o {out}.png"],
    "run": ["summary {0}", "plot {0} --ranks -o {out}.png", "report {0} -o {out}.html"],
}
USUAL = {
    "heap": "3 million events",
    "snapshot": "a 10 MB snapshot",
    "series": "20,000 values",
    "run": "64 traces",
}


def make_inputs(folder: Path, scale: int) -> None:
    folder.mkdir()
    churn = folder / "churn"
    source = REPOSITORY / "samples/c/churn.c"
    subprocess.run(["cc", "-O2", "-g", "-pthread", source, "-o", churn], check=True)
    run([POOLSCOPE, "record", "-o", folder / "heap", "--", churn, str(3_000_000 * scale)])
    run([POOLSCOPE, "record", "-o", folder / "run", "--", churn, "30000"])
    (first,) = (folder / "run").glob("*.pscope")
    for number in range(1, 64 * scale):
        shutil.copy(first, folder / "run" / f"{number}.pscope")
    write_snapshot(folder / "snapshot", 10**7 * scale)
    rows = (f"{n},{10**9 + n * 1000 + n * n % 99991 * 50}\n" for n in range(20_000 * scale))
    (folder / "series").write_text("step,peak_rss_bytes\n" + "".join(rows))


def main(scratch: Path) -> None:
    folders = [scratch / "usual", scratch / "tenfold"]
    for folder, scale in zip(folders, [1, 10], strict=True):
        make_inputs(folder, scale)
    for name, lines in COMMANDS.items():
        for line in lines:
            usual, tenfold = (
                run([POOLSCOPE, *(w.format(at / name, out=at / "out") for w in line.split())])
                for at in folders
            )
            shown = line.split(" -o ")[0].replace(" {0}", "")
            report(
                f"`{shown}`: {USUAL[name]}, then ten times that",
                f"{usual.cpu_s:.2f} s and {usual.peak_rss_bytes / MIB:.0f} MiB, "
                f"then {tenfold.cpu_s:.2f} s and {tenfold.peak_rss_bytes / MIB:.0f} MiB",
                f"at most {MOST_TIME_RATIO} times the CPU time",
                tenfold.cpu_s <= MOST_TIME_RATIO * max(usual.cpu_s, LEAST_S),
            )


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        main(Path(name))
