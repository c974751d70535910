# Generated from src/gpuherd/apis/gpuherd/rbac.py by `make generate`.
agent:
- kind: ClusterRole
  when: [always]
  why: Read its node's settings.
  rule:
    apiGroups: [gpuherd.io]
    resources: [herdnodes]
    verbs: [list, watch]
- kind: ClusterRole
  when: [always]
  why: Report its node's GPUs and conditions.
  rule:
    apiGroups: [gpuherd.io]
    resources: [herdnodes/status]
    verbs: [patch]
- kind: ClusterRole
  when: [always]
  why: Compare its node's ResourceSlices with the hardware, and withdraw them.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, delete]
- kind: ClusterRole
  when: [serve]
  why: Offer its node's GPUs to the scheduler.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [create, patch]
- kind: ClusterRole
  when: [serve]
  why: Learn which GPUs a claim got, when the kubelet prepares it.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
- kind: ClusterRole
  when: [serve]
  why: Read a pod that has several GPU requests, or that the kubelet does not list.
  rule:
    apiGroups: ['']
    resources: [pods]
    verbs: [get]
- kind: ClusterRole
  when: [serve]
  why: Read a pod from the kubelet, in a fractional pool.
  rule:
    apiGroups: ['']
    resources: [nodes/pods]
    verbs: [get]
- kind: ClusterRole
  when: [serve, profiles]
  why: Read the kubelet's settings.
  rule:
    apiGroups: ['']
    resources: [nodes/configz]
    verbs: [get]
controller:
- kind: ClusterRole
  when: [always]
  why: Match pools to nodes, and notice another device plugin.
  rule:
    apiGroups: ['']
    resources: [nodes]
    verbs: [list, watch]
- kind: ClusterRole
  when: [always]
  why: Read the pools' settings.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpupools]
    verbs: [list, watch]
- kind: ClusterRole
  when: [always]
  why: Write each pool's status.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpupools/status]
    verbs: [patch]
- kind: ClusterRole
  when: [always]
  why: Give each node its settings, and read its report.
  rule:
    apiGroups: [gpuherd.io]
    resources: [herdnodes]
    verbs: [list, watch, create, patch]
- kind: ClusterRole
  when: [always]
  why: Mark a node whose agent is silent.
  rule:
    apiGroups: [gpuherd.io]
    resources: [herdnodes/status]
    verbs: [patch]
- kind: Role
  when: [always]
  why: Notice that an agent's pod is not running.
  rule:
    apiGroups: ['']
    resources: [pods]
    verbs: [list, watch]
- kind: ClusterRole
  when: [always]
  why: Notice another DRA driver or a silent agent, and read taints.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
- kind: Role
  when: [always]
  why: Create the Lease for leader election. RBAC cannot limit a create to one name.
  rule:
    apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
- kind: Role
  when: [always]
  why: Hold the leader's Lease, or wait for it.
  rule:
    apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, patch]
    resourceNames: [gpuherd-controller]
- kind: ClusterRole
  when: [serve]
  why: Watch gpuherd's DeviceClasses, and see what a waiting pod asks for.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve]
  why: Create gpuherd's DeviceClasses, once the cluster has DRA.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [create]
- kind: ClusterRole
  when: [serve]
  why: Keep the DeviceClasses for extended resources up to date.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [patch, delete]
- kind: ClusterRole
  when: [serve]
  why: Set the Nodes' labels, annotations, extended resources and conditions.
  rule:
    apiGroups: ['']
    resources: [nodes/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve]
  why: Count what pods hold in fractional pools, and find a GPU's pods.
  rule:
    apiGroups: ['']
    resources: [pods]
    verbs: [get, list, watch]
- kind: ClusterRole
  when: [serve]
  why: Bind a pod to a node, and record which GPUs it gets.
  rule:
    apiGroups: ['']
    resources: [pods/binding]
    verbs: [create]
- kind: ClusterRole
  when: [serve]
  why: Annotate and label a GPU pod.
  rule:
    apiGroups: ['']
    resources: [pods/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve]
  why: Evict pods for a fault, a drain, a repair, over-use or a profile, or to make room.
  rule:
    apiGroups: ['']
    resources: [pods/eviction]
    verbs: [create]
- kind: ClusterRole
  when: [serve]
  why: Report faults, evictions and why a pod waits.
  rule:
    apiGroups: ['']
    resources: [events]
    verbs: [create]
- kind: ClusterRole
  when: [serve]
  why: Find a GPU's pods, and their tolerations.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve]
  why: Keep new pods from joining a shared claim while its pods are evicted. Mark a leaked claim.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [patch]
- kind: ClusterRole
  when: [serve]
  why: Check that all the pods of a shared claim may be evicted.
  rule:
    apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
- kind: ClusterRole
  when: [serve]
  why: Apply the rules' taints where Kubernetes does not, as in mode DevicePlugin.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve]
  why: See what a waiting pod asks for.
  rule:
    apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve]
  why: Keep a node's mode while a volume is provisioned for a pod on that node.
  rule:
    apiGroups: ['']
    resources: [persistentvolumeclaims]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, preemption]
  why: Record whom to evict for a waiting pod, and keep the room for it.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpupreemptions]
    verbs: [list, watch, create, delete]
- kind: ClusterRole
  when: [serve, preemption]
  why: Store each preemption's phase.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpupreemptions/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve, preemption]
  why: Choose victims that budgets let go.
  rule:
    apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [watch]
- kind: ClusterRole
  when: [serve, preemption]
  why: Check that a pod which `defrag` moves will be replaced.
  rule:
    apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
- kind: ClusterRole
  when: [serve, preemption]
  why: Check that a pod which `defrag` moves will be replaced.
  rule:
    apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get]
- kind: ClusterRole
  when: [serve, preemption]
  why: Check that a pod which `defrag` moves will be replaced.
  rule:
    apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
- kind: ClusterRole
  when: [serve, idle]
  why: Find the namespaces whose idle pods may be evicted.
  rule:
    apiGroups: ['']
    resources: [namespaces]
    verbs: [list, watch]
- kind: ClusterRole
  when: [labels]
  why: Read the rules for labelling nodes.
  rule:
    apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturerules]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, labels]
  why: Read the features and labels that other programs publish.
  rule:
    apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeatures]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, labels]
  why: Read each group's rules.
  rule:
    apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturegroups]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, labels]
  why: Write the list of each group's nodes.
  rule:
    apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturegroups/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve, taints]
  why: Set the node taints that NodeFeatureRules ask for.
  rule:
    apiGroups: ['']
    resources: [nodes]
    verbs: [patch]
- kind: ClusterRole
  when: [serve, namespaces]
  why: Find the namespaces whose NodeFeatures are accepted.
  rule:
    apiGroups: ['']
    resources: [namespaces]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, profiles]
  why: Read the profiles to apply.
  rule:
    apiGroups: [performance.openshift.io]
    resources: [performanceprofiles]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, profiles]
  why: Report each node's progress with a profile.
  rule:
    apiGroups: [performance.openshift.io]
    resources: [performanceprofiles/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve, profiles]
  why: Cordon a Node while a profile is applied to it.
  rule:
    apiGroups: ['']
    resources: [nodes]
    verbs: [patch]
- kind: ClusterRole
  when: [serve]
  why: Read the cordons and drains to carry out.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpucordons]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve]
  why: Take a card out of service to change its partitions.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpucordons]
    verbs: [create, delete]
- kind: ClusterRole
  when: [serve]
  why: Report the progress of cordons and drains.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpucordons/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve]
  why: Begin repairs, and delete old ones.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpurepairs]
    verbs: [list, watch, create, delete]
- kind: ClusterRole
  when: [serve]
  why: Store each repair's stage.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpurepairs/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve]
  why: Record each card's faults.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpuhistories]
    verbs: [get, create, patch]
- kind: Role
  when: [serve, testPods]
  why: Read a pool's test pod.
  rule:
    apiGroups: ['']
    resources: [podtemplates]
    verbs: [get]
- kind: Role
  when: [serve, testPods]
  why: Run a test pod on a repaired card.
  rule:
    apiGroups: ['']
    resources: [pods]
    verbs: [create, delete]
- kind: ClusterRole
  when: [serve, drainNodes]
  why: Cordon a Node that needs a reboot or a new card.
  rule:
    apiGroups: ['']
    resources: [nodes]
    verbs: [patch]
- kind: ClusterRole
  when: [serve, startupTaint]
  why: Lift a new node's startup taint.
  rule:
    apiGroups: ['']
    resources: [nodes]
    verbs: [patch]
- kind: Role
  when: [serve, scaleUpPods]
  why: Ask cluster-autoscaler for a node.
  rule:
    apiGroups: ['']
    resources: [pods]
    verbs: [create, delete]
- kind: ClusterRole
  when: [serve]
  why: Create the circuit breaker.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpubreakers]
    verbs: [create]
- kind: ClusterRole
  when: [serve]
  why: Read the circuit breaker's limits and state.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpubreakers]
    verbs: [list, watch]
    resourceNames: [default]
- kind: ClusterRole
  when: [serve]
  why: Store the circuit breaker's state.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpubreakers/status]
    verbs: [patch]
    resourceNames: [default]
- kind: ClusterRole
  when: [extender]
  why: Hold pods to the quotas on HAMi's resources.
  rule:
    apiGroups: ['']
    resources: [resourcequotas]
    verbs: [list, watch]
- kind: Role
  when: [scheduler]
  why: Store and read the certificates of the extender, the webhook and the chart's scheduler.
  rule:
    apiGroups: ['']
    resources: [secrets]
    verbs: [list, watch, patch]
    resourceNames: [gpuherd-certificates]
- kind: ClusterRole
  when: [webhook]
  why: Write the webhook's CA into its configuration.
  rule:
    apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list, watch, patch]
    resourceNames: [gpuherd-scheduler]
- kind: ClusterRole
  when: [serve, quotas]
  why: Read the namespaces' quotas.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpuquotas]
    verbs: [list, watch]
- kind: ClusterRole
  when: [serve, quotas]
  why: Record each quota's use.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpuquotas/status]
    verbs: [patch]
- kind: ClusterRole
  when: [serve, quotas]
  why: Lift the scheduling gate of a pod that fits its quotas.
  rule:
    apiGroups: ['']
    resources: [pods]
    verbs: [patch]
- kind: Role
  when: [serve, quotas]
  why: Store and read the certificate of the quotas' webhooks.
  rule:
    apiGroups: ['']
    resources: [secrets]
    verbs: [list, watch, patch]
    resourceNames: [gpuherd-quotas]
- kind: ClusterRole
  when: [serve, quotas]
  why: Point the quotas' webhooks at the namespaces that have a quota.
  rule:
    apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list, watch, patch]
    resourceNames: [gpuherd-quotas]
- kind: ClusterRole
  when: [serve, quotas]
  why: Point the quotas' webhooks at the namespaces that have a quota.
  rule:
    apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    verbs: [list, watch, patch]
    resourceNames: [gpuherd-quotas]
- kind: ClusterRole
  when: [gpuDevicePlugins]
  why: Read Intel's GpuDevicePlugin objects.
  rule:
    apiGroups: [deviceplugin.intel.com]
    resources: [gpudeviceplugins]
    verbs: [list, watch]
- kind: ClusterRole
  when: [gpuDevicePlugins]
  why: Maintain a pool for each GpuDevicePlugin.
  rule:
    apiGroups: [gpuherd.io]
    resources: [gpupools]
    verbs: [create, patch]
- kind: ClusterRole
  when: [serve, gpuDevicePlugins]
  why: Write each GpuDevicePlugin's status.
  rule:
    apiGroups: [deviceplugin.intel.com]
    resources: [gpudeviceplugins/status]
    verbs: [patch]
