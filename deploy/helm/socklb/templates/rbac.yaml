apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "socklb.metadata" (list . dict) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "socklb.clusterMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # Packets for unused ClusterIPs are stopped.
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  {{- if .Values.watchPods }}
  # The annotations of its own node's Pods, which decide their paths.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  # Its own Node's zone, addresses and drain.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # The taint and the condition.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "socklb.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "socklb.fullname" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "socklb.fullname" . }}, namespace: {{ include "socklb.namespace" . }}}
