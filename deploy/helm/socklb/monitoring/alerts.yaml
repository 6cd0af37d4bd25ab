# Prometheus alerts for socklb. docs/health.md says what to do about each.
#
# They expect the scrape job to be called socklb and to carry a `node` label, and
# kube-state-metrics for kube_node_info.
groups:
  - name: socklb
    rules:
      - alert: SocklbAgentMissing
        expr: |
          max by (node) (kube_node_info{os_image!~"Windows.*"})
            unless on (node) (up{job="socklb"} == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No socklb agent answers on {{ $labels.node }}, so its Services are not kept up to date."

      - alert: SocklbDatapathFailing
        expr: socklb_check_ok{check=~"tasks|generation|attach|tables|canary"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "socklb on {{ $labels.node }} fails its {{ $labels.check }} check."

      - alert: SocklbNotFollowingCluster
        expr: socklb_check_ok{check=~"api|synced"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "socklb on {{ $labels.node }} fails its {{ $labels.check }} check, and may serve old Services."

      # The median is the majority's digest. While there is no majority, this has no samples.
      - record: node:has_majority_digest:bool
        expr: |
          ((socklb_cluster_digest != 0) == bool scalar(quantile(0.5, socklb_cluster_digest != 0)))
            and on () (
              2 * count(socklb_cluster_digest == scalar(quantile(0.5, socklb_cluster_digest != 0)))
                > count(socklb_cluster_digest != 0)
            )

      # For a quiet cluster, a busy one, and one that changes between any two scrapes.
      - alert: SocklbNodeOutOfSync
        expr: |
          (node:has_majority_digest:bool == 0)
          or (
            (max_over_time(node:has_majority_digest:bool[30m]) == 0)
              and (count_over_time(node:has_majority_digest:bool[30m]) >= 10)
              and socklb_cluster_digest
          ) or (
            (socklb_cluster_digest != 0) and (changes(socklb_cluster_digest[5m]) == 0)
              and on () (quantile(0.5, changes(socklb_cluster_digest[5m])) > 1)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "socklb on {{ $labels.node }} sees other Services or endpoints than the rest of the fleet."

      # Each restart makes the checks above start again.
      - alert: SocklbRestarting
        expr: changes(process_start_time_seconds{job="socklb"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "socklb on {{ $labels.node }} keeps restarting."

      - alert: SocklbPinsLost
        expr: socklb_pinned == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Services on {{ $labels.node }} will stop if socklb restarts. Make its BPF file system writable."

      - alert: SocklbRepeatedRepairs
        expr: increase(socklb_repairs_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.node }} keeps damaging socklb's datapath ({{ $labels.kind }})."

      - alert: SocklbObjectsSkipped
        expr: max by (reason) (socklb_skipped_objects) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some Services are not served in full ({{ $labels.reason }}). Their Events say which."

      - alert: SocklbNearLimit
        expr: max by (table) (socklb_limit_used_ratio{table!="flows"}) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cluster uses over 80% of socklb's limit on {{ $labels.table }}."

      # No wait: established flows come fast, and at 100% new ones are dropped.
      - alert: SocklbFlowsNearLimit
        expr: socklb_limit_used_ratio{table="flows"} > 0.7
        labels: {severity: warning}
        annotations:
          summary: "Established flows on {{ $labels.node }} use over 70% of --max-flows. Raise it, and restart the agent."

      - alert: SocklbDroppingConnections
        expr: increase(socklb_datapath_decisions_total{outcome=~"flows_full|ports_exhausted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "socklb on {{ $labels.node }} drops new connections for lack of room ({{ $labels.outcome }})."

      - alert: SocklbNodeReachesNothing
        expr: socklb_check_ok{check="reach"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Clients on {{ $labels.node }} reach no backend. Its ServiceProxyUnavailable condition has the likely cause."

      # One alert however many nodes see it. Kubernetes drops a dead node's pods well within this time.
      - alert: SocklbBackendsNotAnswering
        expr: count by (state) (socklb_outliers > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Ready backends are {{ $labels.state }} on {{ $value }} nodes. `socklb status` there names them."

      - alert: SocklbBackendsFlapping
        expr: max by (node) (changes(socklb_ejections_total{event="returned"}[30m])) >= 10
        labels: {severity: warning}
        annotations:
          summary: "socklb on {{ $labels.node }} keeps ejecting backends that come back. Its log names them."
