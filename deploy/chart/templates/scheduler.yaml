{{- if .Values.scheduler.enabled -}}
{{- $scheduler := list . "scheduler" -}}
{{- $config := include "gpuherd.schedulerConfig" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuherd.namespacedMetadata" $scheduler | nindent 2 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
# The controller fills it. Until it has, the scheduler's pods wait for their volume.
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpuherd.namespacedMetadata" (list . "certificates") | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuherd.namespacedMetadata" $scheduler | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels:
      {{- include "gpuherd.selector" $scheduler | nindent 6 }}
  template:
    metadata:
      {{- $metadata := include "gpuherd.podMetadata" $scheduler | fromYaml }}
      {{- merge $metadata (dict "annotations" (dict "gpuherd.io/config" (sha256sum $config))) | toYaml | nindent 6 }}
    spec:
      {{- include "gpuherd.pod" $scheduler | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift }}
        runAsUser: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: {{ required "scheduler.image must name a kube-scheduler image" .Values.scheduler.image | quote }}
          command: [kube-scheduler, --config=/etc/gpuherd/config/config.yaml, --authentication-skip-lookup]
          terminationMessagePolicy: FallbackToLogsOnError
          readinessProbe: {httpGet: {scheme: HTTPS, port: 10259, path: /readyz}, periodSeconds: 5}
          livenessProbe: {httpGet: {scheme: HTTPS, port: 10259, path: /livez}, periodSeconds: 30}
          resources:
            {{- .Values.scheduler.resources | default dict | toYaml | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuherd/config}
            - {name: tls, mountPath: /etc/gpuherd/tls}
      volumes:
        - {name: config, configMap: {name: gpuherd-scheduler}}
        - name: tls
          secret:
            secretName: gpuherd-certificates
            items:
              {{- range list "ca.crt" "scheduler.crt" "scheduler.key" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuherd.namespacedMetadata" $scheduler | nindent 2 }}
{{- range $role := list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuherd-{{ $role }}
  labels:
    {{- include "gpuherd.selector" $scheduler | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ $role }}"}
subjects:
  - {kind: ServiceAccount, name: gpuherd-scheduler, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuherd.namespacedMetadata" $scheduler | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuherd-scheduler], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuherd.namespacedMetadata" $scheduler | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuherd-scheduler}
subjects:
  - {kind: ServiceAccount, name: gpuherd-scheduler, namespace: {{ quote .Release.Namespace }}}
{{- if or .Values.scheduler.namespaces .Values.scheduler.hami }}
---
# It fails open: a pod that misses it goes to the cluster's scheduler, and is fitted on its node.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "gpuherd.metadata" $scheduler | nindent 2 }}
webhooks:
  {{- with .Values.scheduler.namespaces }}
  - name: scheduler.gpuherd.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    reinvocationPolicy: IfNeeded  # another webhook may add a container with a GPU
    clientConfig:
      service: {namespace: {{ quote $.Release.Namespace }}, name: gpuherd-controller, port: 9443, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    matchConditions:
      - name: may-ask-for-a-gpu
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(name, name.matches('^({{ ($.Files.Get "vendors.yaml" | fromYaml).resourceDomain }})/')))
  {{- end }}
  {{- if .Values.scheduler.hami }}
  - name: hami.gpuherd.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {namespace: {{ quote $.Release.Namespace }}, name: gpuherd-controller, port: 9443, path: /mutate-hami}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    {{- range list "namespaceSelector" "objectSelector" }}
    {{ . }}:
      matchExpressions:
        - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
    {{- end }}
    matchConditions:
      - name: may-ask-for-a-gpu
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(name, name.matches('^(nvidia|amd)[.]com/gpu')))
  {{- end }}
{{- end }}
{{- end }}
