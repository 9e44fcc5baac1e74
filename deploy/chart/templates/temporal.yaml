{{- if (.Values.temporal.server).enabled }}
{{- $server := .Values.temporal.server }}
{{- $image := required "temporal.server.image is missing. Use --reset-then-reuse-values, not --reuse-values" $server.image }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: slipway-temporal
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: slipway-temporal}
spec:
  replicas: 1
  serviceName: slipway-temporal
  selector:
    matchLabels: {app.kubernetes.io/name: slipway-temporal}
  template:
    metadata:
      # The second label has a rollout take this pod's node last, and refuse a drain that would strand the pod.
      labels: {app.kubernetes.io/name: slipway-temporal, slipway.dev/temporal: "true"}
    spec:
      automountServiceAccountToken: false
      priorityClassName: {{ .Values.priorityClassName | default "slipway-worker" | quote }}
      imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
      securityContext: {{- include "slipway.podSecurity" . | nindent 8 }}
        {{- if not (include "slipway.arbitraryUid" .) }}
        fsGroup: 65532
        {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      # Not a cordon's taint, or a drain could send the pod back to the node that it has just left.
      {{- $tolerations := list }}
      {{- range .Values.tolerations }}
      {{- if ne (.key | default "") "node.kubernetes.io/unschedulable" }}{{ $tolerations = append $tolerations . }}{{ end }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      containers:
        - name: temporal
          image: {{ quote $image }}
          args:
            - server
            - start-dev
            - --disable-config-file
            - --ip=0.0.0.0
            - --ui-ip=127.0.0.1
            - {{ printf "--namespace=%s" .Values.temporal.namespace | quote }}
            # The server never migrates its file, so each version has one of its own.
            - --db-filename=/data/temporal-{{ $image | splitList "@" | first | base | splitList ":" | last }}.db
            - --sqlite-pragma=journal_mode=WAL
            - --sqlite-pragma=synchronous=FULL
            - --dynamic-config-value=history.transferProcessorMaxPollRPS=1000
            - --dynamic-config-value=system.enableActivityEagerExecution=true
            - --dynamic-config-value=frontend.enableServerVersionCheck=false
            {{- range list "Kind" "Namespace" "Name" "Node" }}
            - --search-attribute=Slipway{{ . }}=Keyword
            {{- end }}
          env:
            # The server does not start under a uid that has no name, unless these two are set.
            - {name: USER, value: temporal}
            - {name: HOME, value: /dev/shm}
            - {name: TMPDIR, value: /dev/shm}
          securityContext: {{- include "slipway.containerSecurity" . | nindent 12 }}
          resources: {{ toJson $server.resources }}
          ports:
            - {name: grpc, containerPort: 7233}
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $server.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $server.size }}}
---
apiVersion: v1
kind: Service
metadata:
  name: slipway-temporal
  namespace: {{ .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: slipway-temporal}
  ports:
    - {name: grpc, port: 7233}
---
# The server asks nobody who they are, so whoever reaches it can read and cancel workflows.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-temporal
  namespace: {{ .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: slipway-temporal}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [slipway-worker, slipway-ansible]}
      ports:
        - {port: 7233}
{{- end }}
