# Prometheus alerting rules. Add this file to `rule_files`, and scrape every replica's /metrics
# under the job name `nextitem`. docs/operations.md says what to do about each.
groups:
  - name: nextitem
    rules:
      - alert: NextitemReplicaDown
        expr: up{job="nextitem"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.

      - alert: NextitemRedisUnavailable
        expr: nextitem_health_problem{code="redis_unavailable"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis: it refuses events, and its lists are not personal."

      - alert: NextitemWritesRefused
        expr: nextitem_health_problem{code="writes_refused"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot store events. /readyz gives the cause."

      - alert: NextitemEventRequestsFailing
        expr: increase(nextitem_refused_event_requests_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} answered event requests with a 5xx status in the last 5 minutes."

      - alert: NextitemDataLost
        expr: nextitem_health_problem{code="data_lost"} == 1
        labels: { severity: critical }
        annotations:
          summary: Redis has lost the data that it held when {{ $labels.instance }} started.

      - alert: NextitemStaleCopy
        expr: nextitem_health_problem{code="stale_copy"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves an outdated catalogue, counts or model."

      - alert: NextitemRedisMemoryHigh
        expr: max by (job) (nextitem_redis_memory_used_ratio) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Redis uses {{ $value | humanizePercentage }} of maxmemory. At 100%, events are refused.
