{{- if .Values.labels.installCRDs }}
{{- /* The kinds of node-feature-discovery. They have none of gpuherd's labels, so that nothing takes them for gpuherd's to remove. */}}
{{- range $kind, $short := dict "NodeFeature" "nf" "NodeFeatureGroup" "nfg" "NodeFeatureRule" "nfr" }}
{{- $list := get (dict "nfg" "featureGroupRules" "nfr" "rules") $short }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ lower $kind }}s.nfd.k8s-sigs.io
  annotations:
    {{- include "gpuherd.keep" $ | nindent 4 }}
spec:
  group: nfd.k8s-sigs.io
  scope: {{ eq $short "nfr" | ternary "Cluster" "Namespaced" }}
  names: {kind: {{ $kind }}, plural: {{ lower $kind }}s, shortNames: [{{ $short }}]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      {{- if eq $short "nfg" }}
      subresources: {status: {}}
      {{- end }}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              {{- if $list }}
              required: [{{ $list }}]
              properties:
                {{ $list }}:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
              {{- else }}
              properties:
                labels: {type: object, additionalProperties: {type: string}}
                {{- $texts := dict "type" "object" "additionalProperties" (dict "type" "string") }}
                {{- $flags := dict "type" "object" "additionalProperties" (dict "type" "object") }}
                {{- $instances := dict "type" "array" "items" (dict "type" "object" "properties" (dict "attributes" $texts)) }}
                features:
                  type: object
                  properties:
                    {{- range $name, $elements := dict "flags" $flags "attributes" $texts "instances" $instances }}
                    {{ $name }}:
                      type: object
                      additionalProperties: {type: object, properties: {elements: {{ toJson $elements }}}}
                    {{- end }}
              {{- end }}
{{- end }}
{{- end }}
