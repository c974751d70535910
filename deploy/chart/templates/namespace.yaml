{{- if .Values.createNamespace -}}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Release.Namespace }}
  labels:
    # For the agent. The controller meets `restricted`.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
    pod-security.kubernetes.io/audit: privileged
    {{- if .Values.openshift }}
    security.openshift.io/scc.podSecurityLabelSync: "false"
    {{- end }}
  annotations:
    {{- include "gpuherd.keep" . | nindent 4 }}
    {{- if .Values.openshift }}
    openshift.io/node-selector: ""
    {{- end }}
{{- end }}
