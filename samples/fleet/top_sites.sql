-- The call sites that hold the most at their trace's peak, summed over the fleet.
-- DuckDB and Spark both run this. It follows events, so it misses blocks that are older than a
-- trace's history, and is partial where `runs.has_every_event` is false.
WITH history AS (
    SELECT
        e.run, e.trace, e.pool, e.kind, e.block_bytes, e.stack_id,
        r.stack_interval_bytes, r.has_every_event,
        row_number() OVER (PARTITION BY e.run, e.trace, e.pool, e.address ORDER BY e.seq DESC) AS age
    FROM events AS e
    JOIN runs AS r ON r.run = e.run AND r.trace = e.trace AND r.pool = e.pool
    WHERE e.kind IN ('allocate', 'free') AND e.address IS NOT NULL AND e.seq <= r.peak_seq
),

-- Where stacks are sampled, a block that has one stands for those like it that have none.
held AS (
    SELECT
        *,
        CASE
            WHEN stack_interval_bytes IS NULL THEN CAST(1 AS DOUBLE)
            ELSE 1 / (1 - exp(-greatest(block_bytes, 1) / stack_interval_bytes))
        END AS weight
    FROM history
    WHERE age = 1 AND kind = 'allocate' AND (stack_interval_bytes IS NULL OR stack_id IS NOT NULL)
)

SELECT
    h.pool,
    coalesce(s.site, '(no stack)') AS site,
    CAST(round(sum(h.block_bytes * h.weight)) AS BIGINT) AS bytes,
    CAST(round(sum(h.weight)) AS BIGINT) AS blocks,
    count(DISTINCT h.trace) AS traces,
    bool_or(h.stack_interval_bytes IS NOT NULL) AS estimated,
    NOT bool_and(h.has_every_event) AS partial
FROM held AS h
LEFT JOIN stacks AS s
    ON s.run = h.run AND s.trace = h.trace AND s.stack_id = h.stack_id AND s.is_site
GROUP BY 1, 2
ORDER BY bytes DESC, site
LIMIT 50
