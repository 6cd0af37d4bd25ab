# Made from deploy/helm/socklb. Replace <API-SERVER>, and the image's name if you have pushed it.
# Replace <NODE> with one node's name, or delete its line for all nodes.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To leave alone the nodes that agents are meant to serve.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: socklb-cleanup}
subjects:
  - {kind: ServiceAccount, name: socklb-cleanup, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  namespace: kube-system
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [socklb-cleanup], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: socklb-cleanup}
subjects:
  - {kind: ServiceAccount, name: socklb-cleanup, namespace: kube-system}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  namespace: kube-system
spec:
  backoffLimit: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: socklb-cleanup
    spec:
      hostNetwork: true
      # The node's resolver, since the cluster's is behind a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      serviceAccountName: socklb-cleanup
      restartPolicy: Never
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: node.kubernetes.io/not-ready
          operator: Exists
        - key: node.kubernetes.io/unschedulable
          operator: Exists
        - key: socklb/unavailable
          operator: Exists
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
      containers:
        - name: uninstall
          image: "localhost/socklb:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - uninstall
            - "--master=<API-SERVER>"
            - --taint-key=socklb/unavailable
            - --pod-template=socklb-cleanup
            - --node=<NODE>
          securityContext:
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
# The Job runs this pod on each node.
apiVersion: v1
kind: PodTemplate
metadata:
  name: socklb-cleanup
  labels:
    app.kubernetes.io/name: socklb-cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  namespace: kube-system
template:
  metadata:
    labels:
      app.kubernetes.io/name: socklb-cleanup
  spec:
    hostNetwork: true
    # The node's resolver, since the cluster's is behind a Service.
    dnsPolicy: Default
    enableServiceLinks: false
    priorityClassName: "system-node-critical"
    # To hand connected UDP sockets over to the next proxy.
    hostPID: true
    automountServiceAccountToken: false
    restartPolicy: Never
    tolerations:
      - operator: Exists
    nodeSelector:
      kubernetes.io/os: linux
    containers:
      - name: cleanup
        image: "localhost/socklb:0.1.0"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        args: [cleanup, --drain=10s]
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
        volumeMounts:
          - {name: bpf, mountPath: /sys/fs/bpf}
    volumes:
      - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
