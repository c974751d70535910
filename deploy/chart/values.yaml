image:
  # Build it from the Containerfile, and push it where your nodes can pull it.
  repository: gpuherd
  tag: ""  # empty: the chart's appVersion
  digest: ""  # sha256:...; it takes the tag's place
  pullPolicy: IfNotPresent
imagePullSecrets: []  # as in a pod: [{name: my-registry}]

# Report GPUs, but offer none and write no Node, whatever the pools say.
observeOnly: false

# The pool `default`. With no nodeSelector it takes the nodes that no other pool selects.
# Helm never deletes it, since that would withdraw those nodes' GPUs.
defaultPool:
  enabled: true
  spec:  # any field of a GpuPool's spec
    mode: DRA
    maxShares: 1

# Serve each of Intel's GpuDevicePlugin objects as a pool.
gpuDevicePlugins:
  enabled: false
  mode: DRA
  installCRD: false  # for a cluster that never had Intel's operator; it is never removed

# The node's own paths. docs/install.md lists them for each distribution.
kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi
runtimeSocket: ""  # empty: where containerd's usually is
nvidiaDriverRoot: ""  # empty: /run/nvidia/driver, then /
hostRoot: /  # where the node's /sys, /proc, /dev and /etc are read

# Render the Namespace too, labelled for Pod Security. For `helm template`; `helm install` needs it to exist.
createNamespace: false
# Let the agent use OpenShift's `privileged` security context constraint.
openshift: false
# Some clusters, such as GKE's, admit system-*-critical pods outside kube-system only under a quota for them.
criticalPodQuota: true

logLevel: info

agent:
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  resources:
    requests: {cpu: 10m, memory: 80Mi}
    limits: {memory: 512Mi}  # NVML and nvidia-ctk run in this container too
  seLinuxOptions: {type: spc_t}  # the kubelet's folder is closed to container_t
  maxUnavailable: 10%  # during an upgrade
  healthPort: 8081
  readinessProbe: {periodSeconds: 5, timeoutSeconds: 5}
  livenessProbe: {periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 4}
  podLabels: {}
  podAnnotations: {}

controller:
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  affinity: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  healthPort: 8081
  readinessProbe: {periodSeconds: 5, timeoutSeconds: 5}
  livenessProbe: {periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 4}
  podLabels: {}
  podAnnotations: {}
