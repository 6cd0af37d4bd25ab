{{- if (.Values.podMonitor | default dict).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "socklb.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ include "socklb.name" . }}}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval | default "30s" }}
      # What the alerts and the dashboard go by.
      relabelings:
        - {targetLabel: job, replacement: socklb}
        - {targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if (.Values.prometheusRule | default dict).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "socklb.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if (.Values.dashboard | default dict).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "socklb.fullname" . }}-dashboard
  namespace: {{ include "socklb.namespace" . }}
  labels: {{- include "socklb.labels" (list . "" (.Values.dashboard.labels | default (dict "grafana_dashboard" "1"))) | nindent 4 }}
data:
  socklb.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
