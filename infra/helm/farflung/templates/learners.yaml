{{- if eq .Values.role "learners" }}
{{- $it := list . "learner" }}
{{- $region := required "learners.region must name this site, so that its learners' names are unique" .Values.learners.region }}
# A StatefulSet for its stable names. Learners accept no connections, so it has no Service and no probes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "farflung.selector" $it | nindent 4 }}
spec:
  replicas: {{ .Values.learners.replicas }}
  serviceName: {{ quote .Release.Name }}
  podManagementPolicy: Parallel
  minReadySeconds: 60 # a rolling update gives each one time to join before it takes the next
  selector:
    matchLabels:
      {{- include "farflung.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "farflung.selector" $it | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ .Values.learners.terminationGracePeriodSeconds }}
      {{- include "farflung.pod" . | nindent 6 }}
        - name: shared-memory
          emptyDir: {medium: Memory}
        {{- with .Values.learners.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: learner
          command: {{ toJson .Values.learners.command }}
          resources: {{ toJson .Values.learners.resources }}
          volumeMounts:
            {{- include "farflung.mounts" . | nindent 12 }}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- with .Values.learners.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "farflung.container" . | nindent 10 }}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: FARFLUNG_LEARNER, value: "{{ $region }}-$(POD_NAME)"}
            - {name: FARFLUNG_REGION, value: {{ quote $region }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "farflung.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.learners.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "farflung.selector" $it | nindent 6 }}
{{- end }}
