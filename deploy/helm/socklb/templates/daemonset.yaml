{{- if contains "--pin-dir" (join " " .Values.extraArgs) }}
{{- fail "extraArgs may not have --pin-dir, since the cleanup Job would not find the hooks; remove it" }}
{{- end }}
{{- if and (.Values.podMonitor | default dict).enabled (contains "--metrics-bind-address" (join " " .Values.extraArgs)) }}
{{- fail "extraArgs may not have --metrics-bind-address, since the PodMonitor would miss that port; set config.metricsBindAddress" }}
{{- end }}
{{- $rolling := dict "maxUnavailable" .Values.rollout.maxUnavailable "maxSurge" 0 }}
{{- $strategy := merge (deepCopy (.Values.updateStrategy | default dict)) (dict "type" "RollingUpdate") }}
{{- if eq $strategy.type "RollingUpdate" }}
{{- $_ := set $strategy "rollingUpdate" (mergeOverwrite $rolling ($strategy.rollingUpdate | default dict)) }}
{{- end }}
{{- if not (has (dig "rollingUpdate" "maxSurge" 0 $strategy | toString) (list "0" "0%")) }}
{{- fail "updateStrategy may not have a maxSurge, since a node has one agent, and its datapath serves between two; use maxUnavailable" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "socklb.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ include "socklb.name" . }}}
  minReadySeconds: {{ .Values.rollout.minReadySeconds }}
  updateStrategy: {{- toYaml $strategy | nindent 4 }}
  template:
    metadata:
      labels: {{- include "socklb.labels" (list . "" .Values.podLabels) | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: socklb
        checksum/config: {{ include "socklb.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "socklb.agentPod" . | nindent 6 }}
      # There is nothing to finish, and a hung agent waits this long for its restart.
      terminationGracePeriodSeconds: 5
      nodeSelector:
        {{- merge dict (.Values.nodeSelector | default dict) (include "socklb.platform" . | fromYaml) | toYaml | nindent 8 }}
      affinity: {{- include "socklb.affinity" (list . .Values.affinity) | nindent 8 }}
      tolerations:
        {{- $tolerations := hasKey .Values "tolerations" | ternary .Values.tolerations (list (dict "operator" "Exists")) }}
        {{- include "socklb.tolerations" (list . $tolerations) | nindent 8 }}
      initContainers:
        - name: prepare
          {{- include "socklb.image" . | nindent 10 }}
          args: [prepare, --config=/etc/socklb/config.yaml]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            # Nothing less may mount on the host, or write its sysctls.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: config, mountPath: /etc/socklb, readOnly: true}
      containers:
        - name: socklb
          {{- include "socklb.image" . | nindent 10 }}
          args:
            - run
            {{- include "socklb.flags" . | nindent 12 }}
            - --taint-key={{ .Values.taintKey }}
            {{- with .Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- include "socklb.envAndMounts" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ include "socklb.metricsPort" . }}}
          startupProbe:
            httpGet: {path: /livez, port: {{ .Values.healthPort }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: {{ .Values.healthPort }}}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: {{ .Values.healthPort }}}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "socklb.securityContext" . | nindent 12 }}
