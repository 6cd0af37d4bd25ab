{{- if .Values.admissionPolicy }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "socklb.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-socklb
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "socklb.namespace" . }}:{{ include "socklb.fullname" . }}'
  variables:
    - {name: both, expression: "[dyn(object), dyn(oldObject)]"}
    - name: otherTaints
      expression: >-
        variables.both.map(node, node.?spec.?taints.orValue([]).filter(taint,
          taint.key != '{{ .Values.taintKey }}' || taint.effect != 'NoSchedule'))
    - name: otherConditions
      expression: >-
        variables.both.map(node, node.?status.?conditions.orValue([]).filter(condition,
          condition.type != 'ServiceProxyUnavailable'))
  validations:
    - message: socklb may change only the Node that it runs on
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: socklb may change only its own taint
      expression: variables.otherTaints[0] == variables.otherTaints[1]
    - message: socklb may change only its own condition
      expression: variables.otherConditions[0] == variables.otherConditions[1]
    {{- range $part, $free := dict "metadata" "managedFields" "spec" "taints" "status" "conditions" }}
    - message: socklb may change nothing else in a Node's {{ $part }}
      expression: >-
        variables.both.all(one, variables.both.all(other, one.{{ $part }}.all(field,
          field == '{{ $free }}' || (field in other.{{ $part }} && one.{{ $part }}[field] == other.{{ $part }}[field]))))
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "socklb.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ include "socklb.fullname" . }}
  validationActions: [Deny]
{{- end }}
