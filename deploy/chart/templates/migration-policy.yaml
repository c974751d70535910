{{- if and .Values.labels.enabled (not .Values.observeOnly) -}}
{{- $migration := list . "migration" -}}
# node-feature-discovery cannot be told to skip a node. It removes only the keys that it has on record there,
# so it is kept from starting a record again.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpuherd.metadata" $migration | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions:
        - {key: gpuherd.io/migration, operator: Exists}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: stays-with-gpuherd
      expression: object.metadata.?labels[?'gpuherd.io/migration'].hasValue()
  validations:
    - expression: >-
        object.metadata.?annotations.orValue({}).all(key,
          !key.contains('nfd.node.kubernetes.io/') ||
          !key.matches('/(feature-labels|feature-annotations|extended-resources|taints)$') ||
          key in oldObject.metadata.?annotations.orValue({}))
      message: gpuherd has taken over this node's labels; `gpuherd migrate rollback` gives them back
      reason: Forbidden
    # It sets extended resources in a write of their own. It is known by reading its rules, and not being gpuherd.
    - expression: >-
        object.?status.?capacity == oldObject.?status.?capacity ||
        'system:nodes' in request.userInfo.groups ||
        !authorizer.group('nfd.k8s-sigs.io').resource('nodefeaturerules').check('watch').allowed() ||
        authorizer.group('gpuherd.io').resource('herdnodes').check('create').allowed()
      message: gpuherd has taken over this node's extended resources; `gpuherd migrate rollback` gives them back
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpuherd.metadata" $migration | nindent 2 }}
spec:
  policyName: gpuherd-migration
  validationActions: [Deny]
{{- end }}
