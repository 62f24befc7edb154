-- The table of runs: a row for each pool of each trace. DuckDB and Spark both run this.
-- `times_median` compares a rank's peak with the others of its run, which shows the outlier.
SELECT
    run,
    host,
    rank,
    pool,
    labels,
    status,
    error_type,
    failed_phase,
    peak_allocated_bytes,
    peak_active_bytes,
    peak_reserved_bytes,
    round(
        peak_allocated_bytes / nullif(median(peak_allocated_bytes) OVER (PARTITION BY run, pool), 0),
        2
    ) AS times_median,
    lost_events,
    command
FROM runs
ORDER BY run, rank NULLS LAST, host NULLS LAST, trace, pool
