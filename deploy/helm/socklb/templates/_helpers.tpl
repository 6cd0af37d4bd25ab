{{- define "socklb.name" -}}
{{ .Values.nameOverride | default "socklb" }}
{{- end }}

{{- define "socklb.fullname" -}}
{{ .Values.fullnameOverride | default (include "socklb.name" .) }}
{{- end }}

{{/*
An earlier chart put every release in kube-system, and `helm template` cannot tell an upgrade from an
install. So no namespace is ever guessed. `default` cannot be told from no choice at all.
*/}}
{{- define "socklb.namespace" -}}
{{- $asked := .Release.Namespace -}}
{{- if not (or .Values.namespaceOverride .Release.IsUpgrade (has $asked (list "kube-system" "default"))) -}}
{{- fail (printf "socklb runs in kube-system, not in the release's namespace; set namespaceOverride=kube-system to leave it so, as for any earlier install, or set namespaceOverride=%s to run it there" $asked) -}}
{{- end -}}
{{- /* An upgrade that leaves the value out moves nothing. */ -}}
{{- $isThere := and .Release.IsUpgrade (lookup "apps/v1" "DaemonSet" $asked (include "socklb.fullname" .)) | empty | not -}}
{{ .Values.namespaceOverride | default (ternary $asked "kube-system" $isThere) }}
{{- end }}

{{/* With the chart's context, a suffix for the name, and further labels. */}}
{{- define "socklb.labels" -}}
{{- $chart := index . 0 -}}
{{- $own := dict "app.kubernetes.io/name" (print (include "socklb.name" $chart) (index . 1)) -}}
{{ merge $own (index . 2 | default dict) ($chart.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "socklb.clusterMetadata" -}}
name: {{ include "socklb.fullname" . }}
labels: {{- include "socklb.labels" (list . "" dict) | nindent 2 }}
{{- end }}

{{/* With the chart's context and further labels. */}}
{{- define "socklb.metadata" -}}
name: {{ include "socklb.fullname" (first .) }}
namespace: {{ include "socklb.namespace" (first .) }}
labels: {{- include "socklb.labels" (list (first .) "" (index . 1)) | nindent 2 }}
{{- end }}

{{- define "socklb.image" -}}
{{- $tagged := printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $tagged .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "socklb.master" -}}
{{- $missing := "set apiServers to the API servers' own addresses, such as --set 'apiServers={10.0.0.1:6443}'; `kubectl cluster-info` shows one" -}}
{{ printf "--master=%s" (join "," .Values.apiServers | required $missing) | quote }}
{{- end }}

{{- define "socklb.platform" -}}
kubernetes.io/os: linux
{{- with get (.Values.nodeSelector | default dict) "kubernetes.io/arch" | default .Values.architecture }}
kubernetes.io/arch: {{ . }}
{{- end }}
{{- end }}

{{/* With the chart's context and an affinity. A node needs to match only one term, so each gets the requirements. */}}
{{- define "socklb.affinity" -}}
{{- $affinity := deepCopy (index . 1 | default dict) -}}
{{- with (first .).Values.nodeRequirements -}}
{{- $requirements := . -}}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $terms := dig "nodeAffinity" $key "nodeSelectorTerms" nil $affinity | default (list dict) -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $requirements) -}}
{{- end -}}
{{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $key (dict "nodeSelectorTerms" $terms)) -}}
{{- end -}}
{{ toYaml $affinity }}
{{- end }}

{{/* With the chart's context and tolerations. */}}
{{- define "socklb.tolerations" -}}
{{ append (index . 1 | default list) (dict "key" (first .).Values.taintKey "operator" "Exists") | toYaml }}
{{- end }}

{{/* A pod that works while no Service does. */}}
{{- define "socklb.selfReliant" -}}
hostNetwork: true
# The node's resolver, since the cluster's is behind a Service.
dnsPolicy: Default
enableServiceLinks: false
{{- /* `helm upgrade --reuse-values` leaves out the values that the last chart lacked. */}}
priorityClassName: {{ hasKey .Values "priorityClassName" | ternary .Values.priorityClassName "system-node-critical" | quote }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "socklb.securityContext" -}}
runAsUser: 0
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
  add:
    - BPF # makes maps and loads programs
    - PERFMON # lets the verifier accept their pointer arithmetic
    - NET_ADMIN # attaches them
    - NET_BROADCAST # hears of changes to pods' routes and rules
    - SYS_RESOURCE # lifts RLIMIT_MEMLOCK, which maps count against before Linux 5.11
    - SYS_PTRACE # borrows a connected UDP socket, to move it, and tells pods apart
    - DAC_READ_SEARCH # finds that socket in another user's /proc/PID/fd
seccompProfile: {{- .Values.seccompProfile | default (dict "type" "RuntimeDefault") | toYaml | nindent 2 }}
# The runtimes' own profile and type forbid pins, and any access to other processes.
appArmorProfile: {type: Unconfined}
seLinuxOptions: {type: {{ .Values.seLinuxType }}, level: s0}
{{- end }}

{{- define "socklb.metricsPort" -}}
{{- $address := (.Values.config | default dict).metricsBindAddress | default "" -}}
{{ regexFind "^([^:]*|.*\\]):[0-9]+$" $address | regexFind "[0-9]+$" | default "10249" }}
{{- end }}

{{- define "socklb.config" -}}
{{- $own := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" -}}
{{- $config := merge (omit (.Values.config | default dict) "clientConnection" "hostnameOverride" "healthzBindAddress") $own -}}
{{- if (.Values.podMonitor | default dict).enabled -}}
{{- $_ := set $config "metricsBindAddress" (print "0.0.0.0:" (include "socklb.metricsPort" .)) -}}
{{- end -}}
{{ toYaml $config }}
{{- end }}

{{- define "socklb.flags" -}}
- {{ include "socklb.master" . }}
- --config=/etc/socklb/config.yaml
- --hostname-override=$(NODE_NAME)
- --healthz-bind-address=0.0.0.0:{{ .Values.healthPort }}
{{- end }}

{{- define "socklb.envAndMounts" -}}
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- with .Values.extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
volumeMounts:
  - {name: bpf, mountPath: /sys/fs/bpf}
  - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
  - {name: config, mountPath: /etc/socklb, readOnly: true}
  {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "socklb.agentPod" -}}
{{ include "socklb.selfReliant" . }}
# To find the connected UDP sockets that must follow their Services.
hostPID: true
serviceAccountName: {{ include "socklb.fullname" . }}
volumes:
  # The pins, which must outlive the pod.
  - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
  # The node's cgroups, in place of the container's own.
  - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
  - {name: config, configMap: {name: {{ include "socklb.fullname" . }}}}
  {{- with .Values.extraVolumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* With the chart's context and the hook's weight. */}}
{{- define "socklb.cleanupMetadata" -}}
name: {{ include "socklb.fullname" (first .) }}-cleanup
labels: {{- include "socklb.labels" (list (first .) "-cleanup" dict) | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
