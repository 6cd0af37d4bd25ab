{{- /* Only Helm itself keeps a hook for later. Whatever applies a plain render would start it at once. */}}
{{- $hasRelease := lookup "v1" "ServiceAccount" .Release.Namespace "" | empty | not }}
{{- $isHook := and .Values.cleanup.enabled (or $hasRelease .Values.cleanup.withoutRelease) }}
{{- if or $isHook (and .Values.cleanup.nodes (not $hasRelease)) }}
{{- $name := print (include "socklb.fullname" .) "-cleanup" }}
{{- $namespace := include "socklb.namespace" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "socklb.cleanupMetadata" (list . 0) | nindent 2 }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "socklb.cleanupMetadata" (list . 0) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To leave alone the nodes that agents are meant to serve.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "socklb.cleanupMetadata" (list . 0) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "socklb.cleanupMetadata" (list . 0) | nindent 2 }}
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "socklb.cleanupMetadata" (list . 0) | nindent 2 }}
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
# The Job runs this pod on each node.
apiVersion: v1
kind: PodTemplate
metadata:
  {{- include "socklb.cleanupMetadata" (list . 0) | nindent 2 }}
  namespace: {{ $namespace }}
template:
  metadata:
    labels: {{- include "socklb.labels" (list . "-cleanup" dict) | nindent 6 }}
  spec:
    {{- include "socklb.selfReliant" . | nindent 4 }}
    # To hand connected UDP sockets over to the next proxy.
    hostPID: true
    automountServiceAccountToken: false
    restartPolicy: Never
    tolerations:
      - operator: Exists
    nodeSelector: {{- include "socklb.platform" . | nindent 6 }}
    containers:
      - name: cleanup
        {{- include "socklb.image" . | nindent 8 }}
        args: [cleanup, --drain={{ .Values.cleanup.drain }}]
        securityContext: {{- include "socklb.securityContext" . | nindent 10 }}
        volumeMounts:
          - {name: bpf, mountPath: /sys/fs/bpf}
    volumes:
      - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "socklb.cleanupMetadata" (list . 1) | nindent 2 }}
  namespace: {{ $namespace }}
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {{- include "socklb.labels" (list . "-cleanup" dict) | nindent 8 }}
    spec:
      {{- include "socklb.selfReliant" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      tolerations:
        {{- include "socklb.tolerations" (list . .Values.cleanup.tolerations) | nindent 8 }}
      nodeSelector: {{- include "socklb.platform" . | nindent 8 }}
      affinity: {{- include "socklb.affinity" (list . dict) | nindent 8 }}
      containers:
        - name: uninstall
          {{- include "socklb.image" . | nindent 10 }}
          args:
            - uninstall
            - {{ include "socklb.master" . }}
            - --taint-key={{ .Values.taintKey }}
            - --pod-template={{ $name }}
            {{- range .Values.cleanup.nodes }}
            - --node={{ . }}
            {{- end }}
          securityContext:
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
