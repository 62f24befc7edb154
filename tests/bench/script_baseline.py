"""The paired chart and the event table, made as a one-off script makes them.

    script_baseline.py rows EVENTS.tsv ROWS.pickle
    script_baseline.py chart|table ROWS.pickle OUTPUT

A framework hands such a script its events as a list of tuples. Here that list comes from a pickle,
which is the quickest way for Python to get one.
"""

from __future__ import annotations

import csv
import importlib
import pickle
import sys

HEADER = ["Allocator_Instance", "Is_Allocate", "Seq_ID", "Req_Size", "Cur_Alloc", "Cur_Rsrv"]

Row = tuple[str, bool, int, int, int, int]


def save_rows(table: str, path: str) -> None:
    with open(table, newline="") as lines, open(path, "wb") as out:
        cells = csv.reader(lines, delimiter="\t")
        next(cells)
        rows = [(sys.intern(row[0]), row[1] == "Allocate", *map(int, row[2:])) for row in cells]
        pickle.dump(rows, out)


def write_table(rows: list[Row], path: str) -> None:
    with open(path, "w", newline="") as out:
        writer = csv.writer(out, delimiter="\t", lineterminator="\n")
        writer.writerow(HEADER)
        for pool, is_allocate, seq, size, allocated, reserved in rows:
            kind = "Allocate" if is_allocate else "Free"
            writer.writerow([pool, kind, seq, size, allocated, reserved])


def draw_chart(rows: list[Row], path: str) -> None:
    # By name, so that the type checker does not need matplotlib.
    pyplot = importlib.import_module("matplotlib.pyplot")
    allocations = [row for row in rows if row[1]]
    seqs, sizes, allocated, reserved = ([row[n] for row in allocations] for n in (2, 3, 4, 5))
    figure, (above, below) = pyplot.subplots(
        2, 1, sharex=True, figsize=(16, 10), dpi=120, gridspec_kw={"hspace": 0}
    )
    above.plot(seqs, sizes, color="#2ca02c", alpha=0.3, linewidth=1)
    above.scatter(seqs, sizes, color="#2ca02c", s=10, label="Request size")
    for totals, color, style, label in [
        (reserved, "#d62728", "--", "Reserved"),
        (allocated, "#1f77b4", "-", "Allocated"),
    ]:
        below.plot(seqs, totals, color=color, linestyle=style, label=label)
        below.fill_between(seqs, 0, totals, color=color, alpha=0.1)
    below.invert_yaxis()
    figure.legend(loc="upper right")
    figure.savefig(path)


def main() -> None:
    job, source, output = sys.argv[1:]
    if job == "rows":
        return save_rows(source, output)
    with open(source, "rb") as pickled:
        rows = pickle.load(pickled)
    {"chart": draw_chart, "table": write_table}[job](rows, output)


if __name__ == "__main__":
    main()
