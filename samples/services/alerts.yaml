# Prometheus rules for the metrics of `poolscope watch --prometheus`.
groups:
  - name: poolscope
    rules:
      - alert: MemoryRunsOutSoon
        expr: poolscope_time_left_seconds < 1800
        for: 5m
        annotations:
          summary: "{{ $labels.program }} reaches its memory limit in {{ $value | humanizeDuration }}"
      - alert: RanOutOfMemory
        expr: time() - poolscope_last_oom_timestamp_seconds < 900
        annotations:
          summary: "A process ran out of memory. Run: poolscope why {{ $labels.input }}"
      - alert: MemoryMetricsAreStale
        expr: time() - poolscope_updated_timestamp_seconds > 120
        annotations:
          summary: "poolscope watch has stopped following {{ $labels.input }}"
