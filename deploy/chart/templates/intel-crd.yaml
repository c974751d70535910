{{- if .Values.gpuDevicePlugins.installCRD -}}
# Intel's kind. It has none of gpuherd's labels, so that nothing takes it for gpuherd's to remove.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpudeviceplugins.deviceplugin.intel.com
  annotations:
    {{- include "gpuherd.keep" . | nindent 4 }}
spec:
  group: deviceplugin.intel.com
  scope: Cluster
  names: {kind: GpuDevicePlugin, plural: gpudeviceplugins}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Desired, type: integer, jsonPath: .status.desiredNumberScheduled}
        - {name: Ready, type: integer, jsonPath: .status.numberReady}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                nodeSelector: {type: object, additionalProperties: {type: string}}
                sharedDevNum: {type: integer, minimum: 1}
                allowIDs: {type: string}
                denyIDs: {type: string}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
{{- end }}
