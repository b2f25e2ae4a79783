{{- if eq .Values.role "home" }}
{{- $it := list . "synchronizer" }}
{{- $single := eq (toString .Values.settings.single_synchronizer) "true" }}
{{- if and $single (gt (int .Values.synchronizer.replicas) 1) }}
{{- fail "a run with single_synchronizer needs synchronizer.replicas=1" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "farflung.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.synchronizer.replicas }}
  strategy: {type: {{ ternary "Recreate" "RollingUpdate" $single }}}
  selector:
    matchLabels:
      {{- include "farflung.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "farflung.selector" $it | nindent 8 }}
    spec:
      {{- include "farflung.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "farflung.selector" $it | nindent 14 }}
      initContainers:
        {{- include "farflung.init" . | nindent 8 }}
      containers:
        - name: synchronizer
          command: [farflung, sync, --linger, --follow, --log-json, --health-host, 0.0.0.0, --health-port, "8471"]
          ports:
            - {name: http, containerPort: 8471}
          resources: {{ toJson .Values.synchronizer.resources }}
          {{- include "farflung.probes" "/readyz" | nindent 10 }}
          volumeMounts:
            {{- include "farflung.mounts" . | nindent 12 }}
          {{- include "farflung.container" . | nindent 10 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "farflung.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "farflung.selector" $it | nindent 6 }}
{{- end }}
