groups:
  - name: app-supervisor
    rules:
      - alert: SupervisorDown
        expr: up{job="app-supervisor"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: AppDown
        expr: supervisor_app_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.app }} has no healthy worker. Run: supervisor status {{ $labels.app }}"

      # What `status` and the status page say. One recovery that worked needs nobody at once.
      # Rollbacks and jobs have rules of their own.
      - alert: AppHasAProblem
        expr: max without (kind) (supervisor_app_problem{kind!~"replaced|rolled_back|job_failed"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} has a problem. Run: supervisor status {{ $labels.app }}"

      - alert: AppKeepsBeingReplaced
        expr: sum without (reason) (increase(supervisor_restarts_total{reason!~"operator|config|recycled"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} keeps falling sick. Run: supervisor incidents {{ $labels.app }}"

      - alert: PoolHalfStranded
        expr: supervisor_offload_stranded_threads >= (supervisor_offload_threads > 0) / 2
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Strands hold half of pool {{ $labels.pool }}. Run: supervisor stacks {{ $labels.app }}"

      # What is the caller's own doing, or the app's considered answer, is not counted.
      - alert: CallsFailing
        expr: >
          sum without (handler, code) (rate(supervisor_calls_total{
            code!~"ok|cancelled|app_error|invalid_request|unknown_handler|too_large|interrupted"}[5m]))
          / sum without (handler, code) (rate(supervisor_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of calls to {{ $labels.app }} fail. Run: supervisor logs {{ $labels.app }}"

      # A broken route can hide among an app's healthy ones.
      - alert: RouteFailing
        expr: >
          sum without (code) (rate(supervisor_calls_total{
            code!~"ok|cancelled|app_error|invalid_request|unknown_handler|too_large|interrupted"}[5m]))
          / sum without (code) (rate(supervisor_calls_total[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Most calls to {{ $labels.handler }} fail. Run: supervisor logs {{ $labels.app }}"

      # The supervisor judges each route against its own usual rate, so these suit quiet routes and busy ones.
      - alert: RouteHasAProblem
        expr: supervisor_route_problem == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.handler }}: {{ $labels.kind }}. Run: supervisor status {{ $labels.app }}"

      - alert: JobFailed
        expr: supervisor_app_problem{kind="job_failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.app }} fail. Run: supervisor incidents {{ $labels.app }}"

      - alert: RollbackNotFollowedByADeploy
        expr: supervisor_app_problem{kind="rolled_back"} == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "A full restart would load the release that {{ $labels.app }} was rolled back from."
