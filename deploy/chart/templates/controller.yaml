{{- $controller := list . "controller" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuherd.namespacedMetadata" $controller | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "gpuherd.selector" $controller | nindent 6 }}
  template:
    metadata:
      {{- include "gpuherd.podMetadata" $controller | nindent 6 }}
    spec:
      {{- include "gpuherd.pod" $controller | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "gpuherd.selector" $controller | nindent 14 }}
      securityContext:
        runAsNonRoot: true  # the image's user, or the one that OpenShift assigns
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "gpuherd.container" $controller | indent 10 | trim }}
          args:
            {{- include "gpuherd.args" $controller | nindent 12 }}
            {{- if .Values.gpuDevicePlugins.enabled }}
            - --gpu-device-plugins={{ .Values.gpuDevicePlugins.mode }}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
