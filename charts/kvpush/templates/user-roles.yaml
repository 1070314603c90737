{{- if .Values.rbac.aggregate }}
{{- $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $allowed := $verbs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kvpush.clusterName" $ }}.{{ $role }}
  labels:
    {{- include "kvpush.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [kvpush.io]
    resources: [disaggregatedinferences, inferenceroles, inferenceroles/scale]
    verbs: {{ toJson $allowed }}
{{- end }}
{{- end }}
