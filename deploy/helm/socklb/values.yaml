# Required: the API servers' own addresses or host names, such as [10.0.0.1:6443, 10.0.0.2:6443].
# Not their ClusterIP, which socklb itself serves.
apiServers: []

image:
  # This is the name inside the archive that `cargo xtask dist` makes.
  repository: localhost/socklb
  # The chart's appVersion, if empty.
  tag: ""
  # Such as sha256:0123..., which then decides whatever the tag says.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where it runs: kube-system, if empty. Set it to install a release that is in another namespace.
namespaceOverride: ""
# The objects' name, and their app.kubernetes.io/name. Neither may change in an upgrade.
fullnameOverride: ""
nameOverride: ""
commonLabels: {}

# Only nodes of this architecture, if it is not empty. The image has amd64 and arm64.
architecture: ""
# These narrow the nodes, as for a move from kube-proxy.
nodeSelector: {}
affinity: {}
# Every node must also match these. They leave out Fargate and virtual nodes, which run no DaemonSet.
nodeRequirements:
  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
  - {key: type, operator: NotIn, values: [virtual-kubelet]}
# Whatever you set, it tolerates its own taint.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

# A KubeProxyConfiguration, which may be pasted whole. Its clientConnection, hostnameOverride and
# healthzBindAddress are left out, because the chart sets those.
config: {}
# More flags for `socklb run`, such as --socket-lb=host or --forwarding=direct.
extraArgs: []
# These three are for the agent's container.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
healthPort: 10256
taintKey: socklb/unavailable

# No limits: a throttled agent falls behind, and its maps count as its memory.
resources:
  requests:
    cpu: 100m
    memory: 192Mi
podLabels: {}
podAnnotations: {}
# super_t on Bottlerocket.
seLinuxType: spc_t
# Unconfined, where the runtime's own profile denies bpf(), as that of CRI-O 1.30 does.
seccompProfile: {type: RuntimeDefault}

rollout:
  # Rounded up, so a fleet of any size takes ten rounds at most. A bad build stops the first.
  maxUnavailable: 10%
  # Longer than --health-timeout, so that a node which fails late still halts the rollout.
  minReadySeconds: 45
# A DaemonSet's, such as {type: OnDelete}. It overrides rollout.maxUnavailable.
updateStrategy: {}

# For the Prometheus Operator. It opens the metrics port to the node's network. To change the port,
# set config.metricsBindAddress.
podMonitor:
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap with the Grafana dashboard.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Confines each agent's writes to its own Node's taint and condition.
admissionPolicy: true
# Lets the agents read Pods. Without that, pods' annotations have no effect on their paths.
watchPods: true

# Makes templates/doctor.yaml a pod that runs `socklb doctor` on this node. For `helm template`.
doctorNode: ""

cleanup:
  # Whether `helm uninstall` removes the hooks. Without that they go on serving stale Services.
  enabled: true
  # Whether `helm template` renders that hook too. Set it only for a tool that honours hooks, as Argo CD does.
  withoutRelease: false
  # All nodes, if empty. If not, `helm template` renders a Job for these, whatever the two above say.
  nodes: []
  # How long connections on the packet path may go on.
  drain: 10s
  # For the Job's own pod, which must not land on a node that is down.
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node.kubernetes.io/not-ready, operator: Exists}
    - {key: node.kubernetes.io/unschedulable, operator: Exists}
