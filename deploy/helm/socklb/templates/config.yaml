apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "socklb.metadata" (list . dict) | nindent 2 }}
data:
  config.yaml: |
    {{- include "socklb.config" . | nindent 4 }}
