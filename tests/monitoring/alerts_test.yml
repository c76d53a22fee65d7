# For `promtool test rules`. In each case "sick" must fire, and its healthy look-alikes must not.
rule_files:
  - ../../monitoring/alerts.yml
evaluation_interval: 15s

tests:
  - name: cache nearly full
    interval: 15s
    input_series:
      - series: lockstep_kv_cache_usage_perc{instance="sick"}
        values: 0.95x14 0.8 0.95x40
      - series: lockstep_kv_cache_usage_perc{instance="burst"}
        values: 0.5x30 1x10 0.5x20
      - series: lockstep_kv_cache_usage_perc{instance="busy"}
        values: 0.85x60
    alert_rule_test:
      - { eval_time: 4m, alertname: LockstepCacheNearlyFull, exp_alerts: [] }
      - eval_time: 8m
        alertname: LockstepCacheNearlyFull
        exp_alerts: &full
          - exp_labels: { instance: sick, severity: warning }
            exp_annotations:
              summary: Requests hold 95% of the cache on sick.
              action: Enlarge the pool, lower --max-num-seqs, or add a replica.
      - { eval_time: 10m, alertname: LockstepCacheNearlyFull, exp_alerts: *full }

  - name: queue growing
    interval: 15s
    input_series:
      - series: lockstep_num_requests_waiting{instance="sick"}
        values: 0+2x40
      - series: lockstep_num_requests_waiting{instance="steady"}
        values: 50x40
      - series: lockstep_num_requests_waiting{instance="draining"}
        values: 500-5x40
    alert_rule_test:
      - { eval_time: 4m, alertname: LockstepQueueGrowing, exp_alerts: [] }
      - eval_time: 10m
        alertname: LockstepQueueGrowing
        exp_alerts:
          - exp_labels: { instance: sick, severity: warning }
            exp_annotations:
              summary: The queue on sick has grown to 80 requests.
              action: Add a replica, or lower --max-queued-requests to refuse the excess sooner.

  - name: preemption storm
    interval: 15s
    input_series:
      - series: lockstep_num_preemptions_total{instance="sick"}
        values: 0+5x60
      - series: lockstep_request_success_total{instance="sick",finished_reason="stop"}
        values: 0+10x60
      - series: lockstep_num_preemptions_total{instance="large"}
        values: 0+5x60
      - series: lockstep_request_success_total{instance="large",finished_reason="stop"}
        values: 0+20x60
      - series: lockstep_request_success_total{instance="large",finished_reason="length"}
        values: 0+20x60
      - series: lockstep_num_preemptions_total{instance="once"}
        values: 0x36 1x24
      - series: lockstep_request_success_total{instance="once",finished_reason="stop"}
        values: 0x60
    alert_rule_test:
      - { eval_time: 4m, alertname: LockstepPreemptionStorm, exp_alerts: [] }
      - eval_time: 14m
        alertname: LockstepPreemptionStorm
        exp_alerts:
          - exp_labels: { instance: sick, severity: warning }
            exp_annotations:
              summary: sick preempts 20 requests a minute.
              action: Enlarge the pool, or lower --max-num-seqs.

  - name: one slow rank
    interval: 15s
    input_series:
      - { series: 'lockstep_rank_compute_seconds_total{instance="sick",rank="0"}', values: 0+5x60 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="sick",rank="1"}', values: 0+12x60 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="sick",rank="2"}', values: 0+7x60 }
      # Nine heads on two ranks.
      - { series: 'lockstep_rank_compute_seconds_total{instance="odd",rank="0"}', values: 0+10x60 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="odd",rank="1"}', values: 0+8x60 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="quiet",rank="0"}', values: 0+1x60 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="quiet",rank="1"}', values: 0+0.1x60 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="alone",rank="0"}', values: 0+14x60 }
    alert_rule_test:
      - { eval_time: 4m, alertname: LockstepSlowRank, exp_alerts: [] }
      - eval_time: 14m
        alertname: LockstepSlowRank
        exp_alerts:
          - exp_labels: { instance: sick, rank: 1, severity: warning }
            exp_annotations:
              summary: Rank 1 of sick computes for 2.0 times as long as the others.
              action: Look for another process on its cores or GPU, throttling, or an uneven share of heads.

  - name: stalled engine
    interval: 15s
    input_series:
      - { series: 'lockstep_num_requests_running{instance="sick"}', values: 3x40 }
      - { series: 'lockstep_num_requests_waiting{instance="sick"}', values: 2x40 }
      - series: lockstep_rank_compute_seconds_total{instance="sick",rank="0"}
        values: 0+10x20 200x20
      - { series: 'lockstep_num_requests_running{instance="idle"}', values: 0x40 }
      - { series: 'lockstep_num_requests_waiting{instance="idle"}', values: 0x40 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="idle",rank="0"}', values: 50x40 }
      - { series: 'lockstep_num_requests_running{instance="asleep"}', values: 0x40 }
      - { series: 'lockstep_num_requests_waiting{instance="asleep"}', values: 3x40 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="asleep",rank="0"}', values: 50x40 }
      - { series: 'lockstep_engine_sleep_state{instance="asleep",sleep_state="awake"}', values: 0x40 }
      # In the first step after a long rest.
      - { series: 'lockstep_num_requests_running{instance="waking"}', values: 0x38 1 1 }
      - { series: 'lockstep_num_requests_waiting{instance="waking"}', values: 0x40 }
      - { series: 'lockstep_rank_compute_seconds_total{instance="waking",rank="0"}', values: 50x40 }
    alert_rule_test:
      - { eval_time: 7m, alertname: LockstepEngineStalled, exp_alerts: [] }
      - eval_time: 10m
        alertname: LockstepEngineStalled
        exp_alerts:
          - exp_labels: { instance: sick, severity: critical }
            exp_annotations:
              summary: sick has 5 requests and finishes no step.
              action: Look for a hung rank or link, then restart the job.

  - name: down
    interval: 15s
    input_series:
      - { series: 'up{job="lockstep",instance="sick"}', values: 1x4 0x10 }
      - { series: 'up{job="lockstep",instance="blip"}', values: 1x10 0x4 }
      - { series: 'up{job="other",instance="other"}', values: 0x14 }
    alert_rule_test:
      - eval_time: 3m
        alertname: LockstepDown
        exp_alerts:
          - exp_labels: { job: lockstep, instance: sick, severity: critical }
            exp_annotations:
              summary: sick does not answer scrapes.
              action: Read the job's log, which names the rank that failed and the cause.
