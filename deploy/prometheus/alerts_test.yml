# promtool test rules alerts_test.yml
# Each case has one series that must fire, and others that must not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="app-supervisor", instance="a"}', values: 1 0x5}
      - {series: 'up{job="app-supervisor", instance="b"}', values: 1 1 1 0 1 1}
    alert_rule_test:
      - alertname: SupervisorDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: app-supervisor, instance: a}
            exp_annotations: {summary: a does not answer scrapes.}

  - interval: 1m
    input_series:
      - {series: 'supervisor_app_up{app="broken"}', values: 1 0x5}
      - {series: 'supervisor_app_up{app="recovering"}', values: 1 1 1 0 1 1}
    alert_rule_test:
      - alertname: AppDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, app: broken}
            exp_annotations: {summary: "broken has no healthy worker. Run: supervisor status broken"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_app_problem{app="sick", kind="stalled"}', values: 1 1 stale}
      - {series: 'supervisor_app_problem{app="sick", kind="dependency"}', values: _ _ 1x3}
      - {series: 'supervisor_app_problem{app="recovered", kind="replaced"}', values: 1x5}
      - {series: 'supervisor_app_problem{app="reverted", kind="rolled_back"}', values: 1x5}
      - {series: 'supervisor_app_problem{app="well", kind="none"}', values: 0x5}
    alert_rule_test:
      - alertname: AppHasAProblem
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, app: sick}
            exp_annotations: {summary: "sick has a problem. Run: supervisor status sick"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_restarts_total{app="sick", reason="crashed"}', values: 0x5 2x10}
      - {series: 'supervisor_restarts_total{app="sick", reason="stranded"}', values: 0x5 1x10}
      - {series: 'supervisor_restarts_total{app="once", reason="crashed"}', values: 0x5 1x10}
      - {series: 'supervisor_restarts_total{app="deployed", reason="operator"}', values: 0+1x15}
      - {series: 'supervisor_restarts_total{app="leaky", reason="recycled"}', values: 0+1x15}
    alert_rule_test:
      - alertname: AppKeepsBeingReplaced
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, app: sick}
            exp_annotations: {summary: "sick keeps falling sick. Run: supervisor incidents sick"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_offload_threads{app="shop", pool="db"}', values: 8x5}
      - {series: 'supervisor_offload_stranded_threads{app="shop", pool="db"}', values: 4x5}
      - {series: 'supervisor_offload_threads{app="shop", pool="default"}', values: 8x5}
      - {series: 'supervisor_offload_stranded_threads{app="shop", pool="default"}', values: 3x5}
      - {series: 'supervisor_offload_threads{app="idle", pool="default"}', values: 0x5}
      - {series: 'supervisor_offload_stranded_threads{app="idle", pool="default"}', values: 0x5}
    alert_rule_test:
      - alertname: PoolHalfStranded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, app: shop, pool: db}
            exp_annotations: {summary: "Strands hold half of pool db. Run: supervisor stacks shop"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_calls_total{app="slow", handler="get", code="ok"}', values: 0+90x10}
      - {series: 'supervisor_calls_total{app="slow", handler="get", code="deadline_exceeded"}', values: 0+10x10}
      - {series: 'supervisor_calls_total{app="strict", handler="get", code="ok"}', values: 0+50x10}
      - {series: 'supervisor_calls_total{app="strict", handler="get", code="app_error"}', values: 0+50x10}
    alert_rule_test:
      - alertname: CallsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, app: slow}
            exp_annotations: {summary: "Over 5% of calls to slow fail. Run: supervisor logs slow"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_calls_total{app="shop", handler="GET /", code="ok"}', values: 0+1000x10}
      - {series: 'supervisor_calls_total{app="shop", handler="POST /pay", code="server_error"}', values: 0+5x10}
      - {series: 'supervisor_calls_total{app="shop", handler="(unknown)", code="unknown_handler"}', values: 0+5x10}
    alert_rule_test:
      - alertname: RouteFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, app: shop, handler: POST /pay}
            exp_annotations: {summary: "Most calls to POST /pay fail. Run: supervisor logs shop"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_route_problem{app="shop", handler="GET /search", kind="slow"}', values: 1x5}
      - {series: 'supervisor_route_problem{app="shop", handler="POST /pay", kind="failing"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: RouteHasAProblem
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, app: shop, handler: GET /search, kind: slow}
            exp_annotations: {summary: "GET /search: slow. Run: supervisor status shop"}

  - interval: 1m
    input_series:
      - {series: 'supervisor_app_problem{app="nightly", kind="job_failed"}', values: _ _ 1x3}
      - {series: 'supervisor_app_problem{app="mended", kind="job_failed"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: JobFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, app: nightly, kind: job_failed}
            exp_annotations: {summary: "Runs of nightly fail. Run: supervisor incidents nightly"}

  - interval: 4m
    input_series:
      - {series: 'supervisor_app_problem{app="forgotten", kind="rolled_back"}', values: 1x400}
      - {series: 'supervisor_app_problem{app="recent", kind="rolled_back"}', values: _x300 1x100}
    alert_rule_test:
      - alertname: RollbackNotFollowedByADeploy
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: warning, app: forgotten, kind: rolled_back}
            exp_annotations: {summary: A full restart would load the release that forgotten was rolled back from.}
