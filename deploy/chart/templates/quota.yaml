{{- $classes := list }}
{{- range list "system-node-critical" "system-cluster-critical" }}
{{- if has . (list $.Values.agent.priorityClassName $.Values.controller.priorityClassName (and $.Values.scheduler.enabled $.Values.scheduler.priorityClassName)) }}
{{- $classes = append $classes . }}
{{- end }}
{{- end }}
{{- if and .Values.criticalPodQuota $classes (ne .Release.Namespace "kube-system") -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpuherd-critical-pods
  namespace: {{ quote .Release.Namespace }}
  labels:
    app.kubernetes.io/name: gpuherd
    gpuherd.io/chart: "true"
spec:
  hard: {pods: 1G}  # it only has to exist
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
