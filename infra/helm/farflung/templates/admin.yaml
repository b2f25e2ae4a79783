{{- if eq .Values.role "home" }}
{{- $it := list . "admin" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "farflung.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "farflung.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "farflung.selector" $it | nindent 8 }}
    spec:
      {{- include "farflung.pod" . | nindent 6 }}
      initContainers:
        {{- include "farflung.init" . | nindent 8 }}
      containers:
        - name: admin
          command: [farflung, admin, --log-json, --host, 0.0.0.0, --port, "8470"]
          ports:
            - {name: http, containerPort: 8470}
          resources: {{ toJson .Values.admin.resources }}
          {{- /* Not /readyz: the dashboard and the metrics are needed most while the store or Redis is down. */}}
          {{- include "farflung.probes" "/healthz" | nindent 10 }}
          volumeMounts:
            {{- include "farflung.mounts" . | nindent 12 }}
          {{- include "farflung.container" . | nindent 10 }}
            - name: FARFLUNG_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secrets.tokens }}, key: admin}
            - name: FARFLUNG_VIEWER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secrets.tokens }}, key: viewer, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "farflung.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "farflung.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: 8470, targetPort: http}
{{- end }}
