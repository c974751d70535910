# The service accounts that the lab runs gpuherd under, with all the permissions that it needs.
apiVersion: v1
kind: Namespace
metadata: {name: gpuherd}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuherd-agent, namespace: gpuherd}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuherd-agent}
rules:
  - {apiGroups: [gpuherd.io], resources: [herdnodes], verbs: [list, watch]}
  - {apiGroups: [gpuherd.io], resources: [herdnodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  # Only for a pod with several requests, to learn which containers use which.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuherd-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuherd-agent}
subjects: [{kind: ServiceAccount, name: gpuherd-agent, namespace: gpuherd}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuherd-controller, namespace: gpuherd}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuherd-controller}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [gpuherd.io], resources: [gpupools], verbs: [list, watch]}
  - {apiGroups: [gpuherd.io], resources: [gpupools/status], verbs: [patch]}
  - {apiGroups: [gpuherd.io], resources: [herdnodes], verbs: [list, watch, create, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuherd-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuherd-controller}
subjects: [{kind: ServiceAccount, name: gpuherd-controller, namespace: gpuherd}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuherd-controller, namespace: gpuherd}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuherd-controller, namespace: gpuherd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuherd-controller}
subjects: [{kind: ServiceAccount, name: gpuherd-controller, namespace: gpuherd}]
