groups:
  - name: lockstep
    rules:
      - alert: LockstepCacheNearlyFull
        # Usage dips whenever a request ends, which would restart the wait without the average.
        expr: avg_over_time(lockstep_kv_cache_usage_perc[2m]) > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Requests hold {{ $value | humanizePercentage }} of the cache on {{ $labels.instance }}.
          action: Enlarge the pool, lower --max-num-seqs, or add a replica.

      - alert: LockstepQueueGrowing
        expr: |
          lockstep_num_requests_waiting > 8
            and deriv(lockstep_num_requests_waiting[5m]) * 60 > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The queue on {{ $labels.instance }} has grown to {{ $value }} requests.
          action: Add a replica, or lower --max-queued-requests to refuse the excess sooner.

      - alert: LockstepPreemptionStorm
        expr: |
          rate(lockstep_num_preemptions_total[5m]) * 60 > 1
            and rate(lockstep_num_preemptions_total[5m])
              > 0.2 * sum without (finished_reason) (rate(lockstep_request_success_total[5m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} preempts {{ $value | humanize }} requests a minute.'
          action: Enlarge the pool, or lower --max-num-seqs.

      - alert: LockstepSlowRank
        # A rank's compute time over the mean of the other ranks', while the job is busy.
        expr: |
          rate(lockstep_rank_compute_seconds_total[5m])
            * ignoring (rank) group_left ()
              (count without (rank) (lockstep_rank_compute_seconds_total) - 1)
            / (sum without (rank) (rate(lockstep_rank_compute_seconds_total[5m]))
              - ignoring (rank) group_right () rate(lockstep_rank_compute_seconds_total[5m]))
            > 1.5
            and rate(lockstep_rank_compute_seconds_total[5m]) > 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ $labels.instance }} computes for
            {{ $value | printf "%.1f" }} times as long as the others.
          action: Look for another process on its cores or GPU, throttling, or an uneven share of heads.

      - alert: LockstepEngineStalled
        # Compute time is added as each step ends.
        expr: |
          lockstep_num_requests_running + lockstep_num_requests_waiting > 0
            and sum without (rank) (rate(lockstep_rank_compute_seconds_total[1m])) == 0
            unless ignoring (sleep_state) lockstep_engine_sleep_state{sleep_state="awake"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} has {{ $value }} requests and finishes no step.'
          action: Look for a hung rank or link, then restart the job.

      - alert: LockstepDown
        expr: up{job="lockstep"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} does not answer scrapes.'
          action: Read the job's log, which names the rank that failed and the cause.
