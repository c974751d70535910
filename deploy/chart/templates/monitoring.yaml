{{- /* It takes the chart's context and one of the blocks under `monitoring`. */}}
{{- define "gpuherd.monitoringMetadata" -}}
name: gpuherd
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- $own := include "gpuherd.selector" (list (first .) "monitoring") | fromYaml }}
  {{- merge $own ((last .).labels | default dict) | toYaml | nindent 2 }}
{{- with (last .).annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpuherd.monitoringMetadata" (list $ .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuherd
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [agent, controller]}
  podMetricsEndpoints:
    - port: health
      interval: {{ .interval }}
      honorLabels: true  # or a tenant's namespace and pod would become exported_namespace and exported_pod
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
        # The controller's figures are the cluster's, whichever node it runs on.
        - action: replace
          sourceLabels: [component, __meta_kubernetes_pod_node_name]
          regex: agent;(.+)
          targetLabel: node
{{- end }}
{{- end }}

{{- with $rules := .Values.monitoring.rules }}
{{- if .enabled }}
{{- $group := first ($.Files.Get "monitoring/alerts.yaml" | fromYaml).groups }}
{{- $disabled := .disabled | default list }}
{{- $unknown := $disabled }}
{{- $kept := list }}
{{- range $group.rules }}
{{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $rules.runbookUrl .annotations.runbook_url) }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $disabled) }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
{{- with $unknown }}{{ fail (print "monitoring.rules.disabled: no alert is named " (first .)) }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuherd.monitoringMetadata" (list $ .) | nindent 2 }}
spec:
  groups:
    {{- set $group "rules" $kept | list | toYaml | nindent 4 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuherd.monitoringMetadata" (list $ .) | nindent 2 }}
data:
  gpuherd.json: |
    {{- $.Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
