# Generated from deploy/chart by `make generate`.
# Older kustomize would rename the policy, but not in its binding.
nameReference:
- group: admissionregistration.k8s.io
  kind: ValidatingAdmissionPolicy
  fieldSpecs:
  - group: admissionregistration.k8s.io
    kind: ValidatingAdmissionPolicyBinding
    path: spec/policyName
