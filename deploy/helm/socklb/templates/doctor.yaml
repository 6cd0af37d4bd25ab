{{- if .Values.doctorNode }}
# A preflight with the agent's own account, mounts and config, but not its extraArgs.
# It is safe beside kube-proxy.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "socklb.fullname" . }}-doctor
  namespace: {{ include "socklb.namespace" . }}
  labels: {{- include "socklb.labels" (list . "-doctor" dict) | nindent 4 }}
spec:
  {{- include "socklb.agentPod" . | nindent 2 }}
  nodeName: {{ .Values.doctorNode | quote }}
  tolerations:
    - operator: Exists
  restartPolicy: Never
  containers:
    - name: doctor
      {{- include "socklb.image" . | nindent 6 }}
      args:
        - doctor
        {{- include "socklb.flags" . | nindent 8 }}
      {{- include "socklb.envAndMounts" . | nindent 6 }}
      securityContext: {{- include "socklb.securityContext" . | nindent 8 }}
{{- end }}
