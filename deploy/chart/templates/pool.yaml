{{- if .Values.defaultPool.enabled -}}
apiVersion: gpuherd.io/v1alpha1
kind: GpuPool
metadata:
  name: default
  labels:
    app.kubernetes.io/name: gpuherd
  annotations:
    # This also lets `helm uninstall` follow `gpuherd uninstall`: Helm fails on an object whose CRD is gone.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: SkipDryRunOnMissingResource=true
spec:
  {{- .Values.defaultPool.spec | default dict | toYaml | nindent 2 }}
{{- end }}
