{{- if .Values.performanceProfiles.installCRD -}}
# OpenShift's kind. It has none of gpuherd's labels, so that nothing takes it for gpuherd's to remove.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: performanceprofiles.performance.openshift.io
  annotations:
    {{- include "gpuherd.keep" . | nindent 4 }}
spec:
  group: performance.openshift.io
  scope: Cluster
  names: {kind: PerformanceProfile, plural: performanceprofiles}
  versions:
    - name: v2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Available, type: string, jsonPath: '.status.conditions[?(@.type=="Available")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Available")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [cpu, nodeSelector]
              properties:
                cpu: {type: object, x-kubernetes-preserve-unknown-fields: true}
                nodeSelector: {type: object, additionalProperties: {type: string}}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
{{- end }}
