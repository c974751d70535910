{{- if not .Values.observeOnly -}}
{{- $placement := list . "placement" -}}
# A scheduler is known by what it may do, not by its name: a tenant can name a service account anything.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpuherd.metadata" $placement | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - name: changes-a-placement
      expression: >-
        ['gpuherd.io/placement', 'gas-container-cards', 'gas-container-tiles', 'gas-ts'].exists(key,
          object.metadata.?annotations[?key].orValue('') !=
          (oldObject == null ? '' : oldObject.metadata.?annotations[?key].orValue('')))
  validations:
    - expression: authorizer.group('').resource('pods').subresource('binding').check('create').allowed()
      message: >-
        only a scheduler may set or change the annotations gpuherd.io/placement, gas-container-cards,
        gas-container-tiles and gas-ts
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpuherd.metadata" $placement | nindent 2 }}
spec:
  policyName: gpuherd-placement
  validationActions: [Deny]
{{- end }}
