{{- /* `helm upgrade --reuse-values` leaves out the defaults of newer values, so any of them may be missing. */}}
{{- $main := pick .Values "replicas" "nodeSelector" "podLabels" "podAnnotations" "dnsPolicy" "dnsConfig" "volumes" "volumeMounts" }}
{{- $main = merge (dict "name" "slipway-worker" "queue" "main") $main }}
{{- $ansible := merge (dict "name" "slipway-ansible" "queue" "ansible") .Values.ansible }}
{{- range ternary (list $main $ansible) (list $main) (gt (int .Values.ansible.replicas) 0) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
  labels: {app.kubernetes.io/name: {{ .name }}}
spec:
  replicas: {{ int .replicas }}
  # Every old worker is gone before a new one starts, or it would take up workflows that have been migrated.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .name }}}
  template:
    metadata:
      {{- $labels := dict "app.kubernetes.io/name" .name }}
      {{- if and $.Values.apis.gardener (eq .queue "main") }}
      {{- $labels = merge $labels (include "slipway.seedLabels" $ | fromYaml) }}
      {{- end }}
      labels:
        {{- range $key, $value := merge $labels (.podLabels | default dict) }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
      annotations:
        {{- range $key, $value := mergeOverwrite (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090") (.podAnnotations | default dict) }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
    spec:
      serviceAccountName: slipway-worker
      priorityClassName: {{ $.Values.priorityClassName | default "slipway-worker" | quote }}
      imagePullSecrets: {{ $.Values.imagePullSecrets | default list | toJson }}
      {{- with .dnsPolicy }}
      dnsPolicy: {{ quote . }}
      {{- end }}
      {{- with .dnsConfig }}
      dnsConfig: {{ toJson . }}
      {{- end }}
      securityContext: {{- include "slipway.podSecurity" $ | nindent 8 }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ .name }}}
      containers:
        - name: worker
          image: {{ .image | default (include "slipway.image" $) | quote }}
          command: [slipway, worker]
          securityContext: {{- include "slipway.containerSecurity" $ | nindent 12 }}
          resources: {{ toJson $.Values.resources }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 5
          env:
            # Not an emptyDir, which would block the drain of the worker's own node.
            - {name: TMPDIR, value: /dev/shm}
            - {name: SLIPWAY_APIS, value: {{ include "slipway.apis" $ | quote }}}
            - {name: SLIPWAY_QUEUES, value: {{ .queue }}}
            - {name: SLIPWAY_SYSTEM_NAMESPACE, value: {{ $.Release.Namespace | quote }}}
            {{- with $.Values.pythonImage }}
            - {name: SLIPWAY_PYTHON_IMAGE, value: {{ quote . }}}
            {{- else }}
            - {name: SLIPWAY_AGENT_IMAGE, value: {{ include "slipway.image" $ | quote }}}
            {{- end }}
            - {name: SLIPWAY_WAIT_FOR_CLUSTER, value: "true"}
            - {name: SLIPWAY_HEALTH_ADDRESS, value: "0.0.0.0:8080"}
            - {name: SLIPWAY_METRICS_ADDRESS, value: "0.0.0.0:9090"}
            {{- with include "slipway.defaultOptions" $ }}
            - {name: SLIPWAY_DEFAULT_OPTIONS, value: {{ quote . }}}
            {{- end }}
            {{- if include "slipway.arbitraryUid" $ }}
            # The image knows no home for that uid, and Ansible writes there.
            - {name: HOME, value: /dev/shm}
            {{- end }}
            {{- include "slipway.proxyEnv" $ | trim | nindent 12 }}
            - {name: SLIPWAY_TASK_QUEUE, value: {{ include "slipway.taskQueue" $ | quote }}}
            {{- with $.Values.temporal }}
            - {name: TEMPORAL_ADDRESS, value: {{ include "slipway.temporalAddress" $ | quote }}}
            - {name: TEMPORAL_NAMESPACE, value: {{ quote .namespace }}}
            {{- if (.server).enabled }}
            - {name: SLIPWAY_RETENTION, value: 90d}
            {{- end }}
            {{- if or .tls .publicCa }}
            - {name: TEMPORAL_TLS, value: "true"}
            {{- end }}
            {{- if .apiKeySecret }}
            - name: TEMPORAL_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote .apiKeySecret }}, key: api-key}
            {{- end }}
            {{- if .tlsSecret }}
            {{- if not .publicCa }}
            - {name: TEMPORAL_TLS_SERVER_CA_CERT_PATH, value: /temporal/ca.crt}
            {{- end }}
            {{- if .clientCertificate }}
            - {name: TEMPORAL_TLS_CLIENT_CERT_PATH, value: /temporal/tls.crt}
            - {name: TEMPORAL_TLS_CLIENT_KEY_PATH, value: /temporal/tls.key}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- range concat $.Values.env (.env | default list) }}
            - {{ toJson . }}
            {{- end }}
          {{- $volumes := .volumes | default list }}
          {{- $mounts := .volumeMounts | default list }}
          {{- with $.Values.temporal.tlsSecret }}
          {{- $volumes = append $volumes (dict "name" "temporal" "secret" (dict "secretName" .)) }}
          {{- $mounts = append $mounts (dict "name" "temporal" "mountPath" "/temporal" "readOnly" true) }}
          {{- end }}
          volumeMounts: {{ toJson $mounts }}
      volumes: {{ toJson $volumes }}
{{- end }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: slipway-worker
value: 1000000000
preemptionPolicy: Never
description: Slipway's workers go first in the scheduler's queue, and push no other pod out.
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slipway-worker
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: slipway-worker}
