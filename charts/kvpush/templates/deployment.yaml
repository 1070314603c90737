apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvpush.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvpush.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvpush.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "kvpush.name" . }}
      enableServiceLinks: false
      containers:
        - name: operator
          image: {{ include "kvpush.image" . | quote }}
          command: [kvpush, operator]
          args:
            - {{ printf "--image=%s" (include "kvpush.image" .) | quote }}
            - --port=8080
            - {{ printf "--log-level=%s" .Values.logLevel | quote }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
