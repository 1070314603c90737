apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvpush.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kvpush.name" . }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
rules:
  - apiGroups: [kvpush.io]
    resources: [disaggregatedinferences]
    verbs: [list, watch]
  - apiGroups: [kvpush.io]
    resources: [disaggregatedinferences/status]
    verbs: [patch]
  # The children. Changing an owner reference needs delete.
  - apiGroups: [apps]
    resources: [statefulsets, deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services, serviceaccounts, configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To tell each engine its node's topology.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # For the routers: the operator may grant only what it holds.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "kvpush.name" . }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "kvpush.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvpush.name" . }}
    namespace: {{ .Release.Namespace | quote }}
