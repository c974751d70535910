{{- if .Values.usage.enabled }}
{{- /* For `gpuherd top`. It is bound to nobody. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuherd.namespacedMetadata" (list . "usage-reader") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
{{- end }}
