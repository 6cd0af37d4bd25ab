# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: a node that never had an agent
    interval: 1m
    input_series:
      - {series: 'kube_node_info{node="a"}', values: 1x30}
      - {series: 'kube_node_info{node="b"}', values: 1x30}
      - {series: 'kube_node_info{node="c",os_image="Windows Server"}', values: 1x30}
      - {series: 'up{job="socklb",node="a"}', values: 1x30}
    alert_rule_test:
      - eval_time: 9m
        alertname: SocklbAgentMissing
        exp_alerts: []
      - eval_time: 11m
        alertname: SocklbAgentMissing
        exp_alerts:
          - exp_labels: {severity: critical, node: b}
            exp_annotations:
              summary: "No socklb agent answers on b, so its Services are not kept up to date."

  - name: an agent that stops answering
    interval: 1m
    input_series:
      - {series: 'kube_node_info{node="a"}', values: 1x30}
      - {series: 'up{job="socklb",node="a"}', values: 1x10 0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: SocklbAgentMissing
        exp_alerts: []
      - eval_time: 25m
        alertname: SocklbAgentMissing
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: "No socklb agent answers on a, so its Services are not kept up to date."

  - name: a lasting failure pages, and a blip, a drain or an API outage does not
    interval: 1m
    input_series:
      - {series: 'socklb_check_ok{node="a",check="attach"}', values: 1 0 1 1 0x10}
      - {series: 'socklb_check_ok{node="a",check="node"}', values: 0x15}
      - {series: 'socklb_check_ok{node="a",check="api"}', values: 0x15}
    alert_rule_test:
      - eval_time: 3m
        alertname: SocklbDatapathFailing
        exp_alerts: []
      - eval_time: 3m
        alertname: SocklbNotFollowingCluster
        exp_alerts: []
      - eval_time: 7m
        alertname: SocklbDatapathFailing
        exp_alerts:
          - exp_labels: {severity: critical, node: a, check: attach}
            exp_annotations:
              summary: "socklb on a fails its attach check."
      - eval_time: 7m
        alertname: SocklbNotFollowingCluster
        exp_alerts:
          - exp_labels: {severity: warning, node: a, check: api}
            exp_annotations:
              summary: "socklb on a fails its api check, and may serve old Services."

  - name: a restart loop, but not one upgrade
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="socklb",node="a"}', values: 0+60x20}
      - {series: 'process_start_time_seconds{job="socklb",node="b"}', values: 0x10 600x10}
    alert_rule_test:
      - eval_time: 15m
        alertname: SocklbRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: socklb, node: a}
            exp_annotations:
              summary: "socklb on a keeps restarting."

  - name: many repairs, but not one
    interval: 1m
    input_series:
      - {series: 'socklb_repairs_total{node="a",kind="hooks"}', values: 0+1x30}
      - {series: 'socklb_repairs_total{node="b",kind="hooks"}', values: 0x10 1x20}
    alert_rule_test:
      - eval_time: 30m
        alertname: SocklbRepeatedRepairs
        exp_alerts:
          - exp_labels: {severity: warning, node: a, kind: hooks}
            exp_annotations:
              summary: "Something on a keeps damaging socklb's datapath (hooks)."

  - name: what every node shares is one alert
    interval: 1m
    input_series:
      - {series: 'socklb_skipped_objects{node="a",reason="TooLarge"}', values: 1x20}
      - {series: 'socklb_skipped_objects{node="b",reason="TooLarge"}', values: 1x20}
      - {series: 'socklb_skipped_objects{node="b",reason="Undecodable"}', values: 0x20}
      - {series: 'socklb_limit_used_ratio{node="a",table="backends"}', values: 0.9x20}
      - {series: 'socklb_limit_used_ratio{node="a",table="frontends"}', values: 0.7x20}
      - {series: 'socklb_limit_used_ratio{node="a",table="flows"}', values: 0.9x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: SocklbObjectsSkipped
        exp_alerts:
          - exp_labels: {severity: warning, reason: TooLarge}
            exp_annotations:
              summary: "Some Services are not served in full (TooLarge). Their Events say which."
      - eval_time: 16m
        alertname: SocklbNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, table: backends}
            exp_annotations:
              summary: "The cluster uses over 80% of socklb's limit on backends."

  - name: flows that near their limit
    interval: 1m
    input_series:
      - {series: 'socklb_limit_used_ratio{node="a",table="flows"}', values: 0.1 0.75}
      - {series: 'socklb_limit_used_ratio{node="b",table="flows"}', values: 0.1 0.6}
    alert_rule_test:
      - eval_time: 1m
        alertname: SocklbFlowsNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: a, table: flows}
            exp_annotations:
              summary: "Established flows on a use over 70% of --max-flows. Raise it, and restart the agent."

  - name: pins that stay lost
    interval: 1m
    input_series:
      - {series: 'socklb_pinned{node="a"}', values: 1 0x5}
      - {series: 'socklb_pinned{node="b"}', values: 1 0 1x4}
    alert_rule_test:
      - eval_time: 4m
        alertname: SocklbPinsLost
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: "Services on a will stop if socklb restarts. Make its BPF file system writable."

  - name: no room for new connections, and ordinary drops that are no alert
    interval: 1m
    input_series:
      - {series: 'socklb_datapath_decisions_total{node="a",outcome="flows_full"}', values: 0 0 5}
      - {series: 'socklb_datapath_decisions_total{node="a",outcome="dropped"}', values: 0 0 5}
    alert_rule_test:
      - eval_time: 2m
        alertname: SocklbDroppingConnections
        exp_alerts:
          - exp_labels: {severity: warning, node: a, outcome: flows_full}
            exp_annotations:
              summary: "socklb on a drops new connections for lack of room (flows_full)."

  - name: a node that is cut off, and backends that stay dead or flap
    interval: 1m
    input_series:
      - {series: 'socklb_check_ok{node="a",check="reach"}', values: 1 0x20}
      - {series: 'socklb_outliers{node="a",state="ejected"}', values: 1x20}
      - {series: 'socklb_outliers{node="b",state="ejected"}', values: 3x20}
      - {series: 'socklb_outliers{node="b",state="failing"}', values: 2 2 0x18}
      - {series: 'socklb_ejections_total{node="a",event="returned"}', values: 0+1x20}
      - {series: 'socklb_ejections_total{node="b",event="returned"}', values: 0 200x19}
    alert_rule_test:
      - eval_time: 3m
        alertname: SocklbNodeReachesNothing
        exp_alerts:
          - exp_labels: {severity: critical, node: a, check: reach}
            exp_annotations:
              summary: "Clients on a reach no backend. Its ServiceProxyUnavailable condition has the likely cause."
      - eval_time: 11m
        alertname: SocklbBackendsNotAnswering
        exp_alerts:
          - exp_labels: {severity: warning, state: ejected}
            exp_annotations:
              summary: "Ready backends are ejected on 2 nodes. `socklb status` there names them."
      - eval_time: 11m
        alertname: SocklbBackendsFlapping
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: "socklb on a keeps ejecting backends that come back. Its log names them."

  - name: a node stays apart in a quiet cluster, while another lags a moment and one is starting
    interval: 1m
    input_series:
      - {series: 'socklb_cluster_digest{node="a"}', values: 7 7 9x18}
      - {series: 'socklb_cluster_digest{node="b"}', values: 7 7 7 9x17}
      - {series: 'socklb_cluster_digest{node="c"}', values: 7x20}
      - {series: 'socklb_cluster_digest{node="d"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: SocklbNodeOutOfSync}
      - eval_time: 10m
        alertname: SocklbNodeOutOfSync
        exp_alerts:
          - exp_labels: {severity: warning, node: c}
            exp_annotations:
              summary: "socklb on c sees other Services or endpoints than the rest of the fleet."

  - name: a node stands still in a cluster that never does
    interval: 1m
    input_series:
      - {series: 'socklb_cluster_digest{node="a"}', values: 100+3x20}
      - {series: 'socklb_cluster_digest{node="b"}', values: 200+3x20}
      - {series: 'socklb_cluster_digest{node="c"}', values: 150x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: SocklbNodeOutOfSync
        exp_alerts:
          - exp_labels: {severity: warning, node: c}
            exp_annotations:
              summary: "socklb on c sees other Services or endpoints than the rest of the fleet."

  - name: a node follows a busy cluster, and never agrees when the others do
    interval: 1m
    input_series:
      - {series: 'socklb_cluster_digest{node="a"}', values: 100+1x30}
      - {series: 'socklb_cluster_digest{node="b"}', values: 100 1 102 1 104 1 106 1 108 1 110 1 112 1 114 1 116 1 118 1 120 1 122 1 124 1 126 1}
      - {series: 'socklb_cluster_digest{node="c"}', values: 500+1x30}
    alert_rule_test:
      - eval_time: 27m
        alertname: SocklbNodeOutOfSync
        exp_alerts:
          - exp_labels: {severity: warning, node: c}
            exp_annotations:
              summary: "socklb on c sees other Services or endpoints than the rest of the fleet."
