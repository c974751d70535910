{{- if not .Values.observeOnly -}}
{{- $claims := list . "claims" -}}
# The scheduler lets a new pod join an allocated claim whatever has become of its GPU. An evicted pod's successor
# would then keep the claim there, and be evicted in its turn.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpuherd.metadata" $claims | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [resourceclaims/status]
  matchConditions:
    - name: closed-on-its-present-gpu
      expression: >-
        oldObject.metadata.?annotations[?'gpuherd.io/closed'].hasValue() &&
        oldObject.?status.?allocation.?devices.?results.orValue([]).exists(result,
          result.pool + '/' + result.device == oldObject.metadata.annotations['gpuherd.io/closed'])
  validations:
    - expression: >-
        object.status.?reservedFor.orValue([]).all(pod,
          oldObject.status.?reservedFor.orValue([]).exists(earlier, earlier.uid == pod.uid))
      message: the claim's GPU is being emptied; the claim gets another once its last pod has left
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpuherd.metadata" $claims | nindent 2 }}
spec:
  policyName: gpuherd-claims
  validationActions: [Deny]
{{- end }}
