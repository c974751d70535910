{{- $agent := list . "agent" -}}
# RBAC cannot say "its own node's", so this does. Kustomize does not rewrite CEL: the agent is known by a part
# of its account's name, in any namespace and under any prefix or suffix.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpuherd.metadata" $agent | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gpuherd.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [herdnodes, herdnodes/status]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*gpuherd-agent')
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: slices
      expression: >-
        request.resource.resource == 'resourceslices' ? [dyn(object), dyn(oldObject)].filter(s, s != null) : []
    # A name of another node's would block that node's slices. The agent shortens names of over 200 characters.
    - name: long
      expression: size(variables.node) > 200
  validations:
    - expression: variables.node != ''
      message: a gpuherd agent needs a token that is bound to its pod or its node
      reason: Forbidden
    - expression: request.resource.resource != 'herdnodes' || request.name == variables.node
      messageExpression: "'the gpuherd agent of node ' + variables.node + ' may write only its own HerdNode'"
      reason: Forbidden
    - expression: >-
        variables.slices.all(s,
          s.spec.driver in ['gpu.gpuherd.io', 'cpu.gpuherd.io'] &&
          s.spec.?nodeName.orValue('') == variables.node &&
          s.spec.pool.name == variables.node &&
          s.metadata.name.startsWith(
            variables.long ? variables.node.substring(0, 150) : variables.node + '-' + s.spec.driver + '-'))
      messageExpression: >-
        'the gpuherd agent of node ' + variables.node + ' may write only its own ResourceSlices'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpuherd.metadata" $agent | nindent 2 }}
spec:
  policyName: gpuherd-agent
  validationActions: [Deny]
