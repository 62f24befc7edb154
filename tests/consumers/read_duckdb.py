"""Runs the fleet's sample queries in DuckDB, sums the tables, and prints it all as JSON."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import duckdb

SAMPLES = Path(__file__).resolve().parents[2] / "samples" / "fleet"
TOTALS = """
    SELECT trace, any_value(run) AS run, any_value(host) AS host, any_value(rank) AS rank, pool,
           count(*) AS events,
           count(*) FILTER (kind = 'allocate') AS allocations,
           count(*) FILTER (kind = 'free') AS frees,
           count(*) FILTER (kind = 'failed') AS ooms,
           max(allocated_bytes) AS peak_allocated_bytes,
           max(active_bytes) AS peak_active_bytes,
           max(reserved_bytes) AS peak_reserved_bytes,
           max_by(allocated_bytes, seq) AS final_allocated_bytes,
           max_by(phase, allocated_bytes) AS peak_phase,
           max(step) AS last_step
    FROM events GROUP BY trace, pool ORDER BY run, rank
"""


def rows(query: str) -> list[dict[str, object]]:
    result = duckdb.execute(query)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


duckdb.execute("SET VARIABLE fleet = ?", [sys.argv[1]])
duckdb.execute((SAMPLES / "tables.sql").read_text())
results = {name: rows((SAMPLES / f"{name}.sql").read_text()) for name in ("runs", "top_sites")}
results["totals"] = rows(TOTALS)
results["samples"] = rows("SELECT count(*) AS samples, max(rss_bytes) AS peak_rss FROM samples")
print(json.dumps(results))
