apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote .Release.Name }}
  annotations: {{ toJson .Values.identity.annotations }}
automountServiceAccountToken: false
