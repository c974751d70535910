{{- if .Values.openshift -}}
{{- $agent := list . "agent" -}}
# The controller fits OpenShift's default constraint, restricted-v2. OpenShift has this role built in.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuherd-agent-scc
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "gpuherd.selector" $agent | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects:
  - {kind: ServiceAccount, name: gpuherd-agent, namespace: {{ quote .Release.Namespace }}}
{{- end }}
