# Made from deploy/helm/socklb. Replace <API-SERVER>, and the image's name if you have pushed it.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: socklb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: socklb
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: socklb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: socklb
data:
  config.yaml: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: socklb
  labels:
    app.kubernetes.io/name: socklb
rules:
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # Packets for unused ClusterIPs are stopped.
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  # The annotations of its own node's Pods, which decide their paths.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # Its own Node's zone, addresses and drain.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # The taint and the condition.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: socklb
  labels:
    app.kubernetes.io/name: socklb
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: socklb}
subjects:
  - {kind: ServiceAccount, name: socklb, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: socklb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: socklb
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: socklb}
  minReadySeconds: 45
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: socklb
      annotations:
        kubectl.kubernetes.io/default-container: socklb
        checksum/config: a4d1116195cd2039b40c00e284a3c80f6d223700a07a9200452718751b53f83c
    spec:
      hostNetwork: true
      # The node's resolver, since the cluster's is behind a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      # To find the connected UDP sockets that must follow their Services.
      hostPID: true
      serviceAccountName: socklb
      volumes:
        # The pins, which must outlive the pod.
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        # The node's cgroups, in place of the container's own.
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: config, configMap: {name: socklb}}
      # There is nothing to finish, and a hung agent waits this long for its restart.
      terminationGracePeriodSeconds: 5
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      tolerations:
        - operator: Exists
        - key: socklb/unavailable
          operator: Exists
      initContainers:
        - name: prepare
          image: "localhost/socklb:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [prepare, --config=/etc/socklb/config.yaml]
          resources:
            requests:
              cpu: 100m
              memory: 192Mi
          securityContext:
            # Nothing less may mount on the host, or write its sysctls.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: config, mountPath: /etc/socklb, readOnly: true}
      containers:
        - name: socklb
          image: "localhost/socklb:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - run
            - "--master=<API-SERVER>"
            - --config=/etc/socklb/config.yaml
            - --hostname-override=$(NODE_NAME)
            - --healthz-bind-address=0.0.0.0:10256
            - --taint-key=socklb/unavailable
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: config, mountPath: /etc/socklb, readOnly: true}
          ports:
            - {name: metrics, containerPort: 10249}
          startupProbe:
            httpGet: {path: /livez, port: 10256}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: 10256}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          resources:
            requests:
              cpu: 100m
              memory: 192Mi
          securityContext:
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
            seccompProfile:
              type: RuntimeDefault
            # The runtimes' own profile and type forbid pins, and any access to other processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t, level: s0}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: socklb
  labels:
    app.kubernetes.io/name: socklb
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-socklb
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:socklb'
  variables:
    - {name: both, expression: "[dyn(object), dyn(oldObject)]"}
    - name: otherTaints
      expression: >-
        variables.both.map(node, node.?spec.?taints.orValue([]).filter(taint,
          taint.key != 'socklb/unavailable' || taint.effect != 'NoSchedule'))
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
    - message: socklb may change nothing else in a Node's metadata
      expression: >-
        variables.both.all(one, variables.both.all(other, one.metadata.all(field,
          field == 'managedFields' || (field in other.metadata && one.metadata[field] == other.metadata[field]))))
    - message: socklb may change nothing else in a Node's spec
      expression: >-
        variables.both.all(one, variables.both.all(other, one.spec.all(field,
          field == 'taints' || (field in other.spec && one.spec[field] == other.spec[field]))))
    - message: socklb may change nothing else in a Node's status
      expression: >-
        variables.both.all(one, variables.both.all(other, one.status.all(field,
          field == 'conditions' || (field in other.status && one.status[field] == other.status[field]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: socklb
  labels:
    app.kubernetes.io/name: socklb
spec:
  policyName: socklb
  validationActions: [Deny]
