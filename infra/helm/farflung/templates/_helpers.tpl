{{/* This and the next take a list: the root, and the name of a component. */}}
{{- define "farflung.selector" -}}
app.kubernetes.io/name: farflung
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "farflung.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels:
  {{- include "farflung.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Ends with the list of volumes, so that a caller can add to it. */}}
{{- define "farflung.pod" -}}
serviceAccountName: {{ .Release.Name | quote }}
automountServiceAccountToken: false
enableServiceLinks: false
# The pod's own init is then process 1, so that a SIGTERM during start-up is not lost, whatever the image.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
volumes:
  - name: scratch
    emptyDir: {}
  {{- with .Values.secrets.files }}
  - name: files
    secret: {secretName: {{ quote . }}}
  {{- end }}
  {{- if .Values.identity.awsRoleArn }}
  - name: identity
    projected:
      sources:
        - serviceAccountToken: {audience: sts.amazonaws.com, expirationSeconds: 3600, path: token}
  {{- end }}
{{- end }}

{{- define "farflung.mounts" -}}
- {name: scratch, mountPath: /tmp}
{{- if .Values.secrets.files }}
- {name: files, mountPath: /etc/farflung, readOnly: true}
{{- end }}
{{- if .Values.identity.awsRoleArn }}
- {name: identity, mountPath: /var/run/secrets/farflung, readOnly: true}
{{- end }}
{{- end }}

{{/* Ends with the list of variables, so that a caller can add to it. */}}
{{- define "farflung.container" -}}
image: {{ quote .Values.image }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- with .Values.secrets.store }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
env:
  - {name: HOME, value: /tmp}
  - {name: FARFLUNG_STORE, value: {{ quote .Values.store }}}
  - name: FARFLUNG_REDIS
    valueFrom:
      secretKeyRef: {name: {{ quote .Values.secrets.redis }}, key: url}
  {{- with .Values.identity.awsRoleArn }}
  - {name: AWS_ROLE_ARN, value: {{ quote . }}}
  - {name: AWS_WEB_IDENTITY_TOKEN_FILE, value: /var/run/secrets/farflung/token}
  {{- end }}
  {{- range $name, $value := .Values.env }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
{{- end }}

{{/* Creating a run again is harmless, so each home pod does it and none has to start first. */}}
{{- define "farflung.init" -}}
- name: init
  command:
    - farflung
    - init
    {{- range $key, $value := .Values.settings }}
    - {{ printf "--set=%s=%s" $key (toJson $value | trimAll "\"") | quote }}
    {{- end }}
  resources: {{ toJson .Values.admin.resources }}
  volumeMounts:
    {{- include "farflung.mounts" . | nindent 4 }}
  {{- include "farflung.container" . | nindent 2 }}
{{- end }}

{{/* Takes the path that tells readiness. /healthz does not fail in an outage, which a restart would not cure. */}}
{{- define "farflung.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: {{ . }}, port: http}
  timeoutSeconds: 5
{{- end }}
