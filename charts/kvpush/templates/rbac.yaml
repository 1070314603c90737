{{- define "kvpush.resourceRules" }}
- apiGroups: [kvpush.io]
  resources: [disaggregatedinferences]
  verbs: [list, watch]
- apiGroups: [kvpush.io]
  resources: [disaggregatedinferences/status, inferenceroles/status]
  verbs: [patch]
# The children. Changing an owner reference needs delete.
- apiGroups: [kvpush.io]
  resources: [inferenceroles]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [statefulsets, deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services, serviceaccounts, configmaps]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
# The one Secret in which it keeps its resources' internal keys. It creates that by server-side apply, which RBAC can
# limit to a name. Changing its owners needs delete.
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [kvpush-internal-keys]
  verbs: [get, create, patch, delete]
# Only an Event says why a StatefulSet has no pod.
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch, create]
# To tell each engine its node's topology and its adapters, to remove the pods of a lost node or of a half-placed
# engine, and to check a new revision in a pod with no GPU.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, create, patch, delete]
# To restart an engine within its disruption budget.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# To stop no engine for a revision whose claim does not exist.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
# For the routers: the operator may grant only what it holds.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}

{{- define "kvpush.nodeRules" }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list]
# A node's Lease shows that its kubelet is cut off, before Kubernetes takes its routers out of their Service.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get]
{{- end }}

{{- define "kvpush.nodeEventRules" }}
# The cloud controller's Event is the proof that a deleted node's instance has gone.
- apiGroups: [""]
  resources: [events]
  verbs: [list]
{{- end }}

{{- define "kvpush.leaseRules" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "kvpush.name" . }}]
  verbs: [get, patch]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvpush.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
{{- $name := include "kvpush.clusterName" . }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "kvpush.grant" (dict "root" $ "name" $name "namespace" . "rules" (include "kvpush.resourceRules" $)) }}
{{- end }}
{{- include "kvpush.grant" (dict "root" . "name" (print $name ".nodes") "rules" (include "kvpush.nodeRules" .)) }}
{{- if and .Values.watchNamespaces (not (has "default" .Values.watchNamespaces)) }}
{{- $events := include "kvpush.nodeEventRules" . }}
{{- include "kvpush.grant" (dict "root" . "name" (print $name ".node-events") "namespace" "default" "rules" $events) }}
{{- end }}
{{- $lease := include "kvpush.leaseRules" . }}
{{- include "kvpush.grant" (dict "root" . "name" (print $name ".lease") "namespace" .Release.Namespace "rules" $lease) }}
---
# So that `kvpush status` can tell any user whether an operator is running.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}.see-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "kvpush.name" . }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}.see-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpush.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}.see-lease}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
