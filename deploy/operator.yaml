# Generated from charts/kvpush by `make generate`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvpush-operator
  namespace: kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvpush-operator.kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
rules:
- apiGroups:
  - kvpush.io
  resources:
  - disaggregatedinferences
  verbs:
  - list
  - watch
- apiGroups:
  - kvpush.io
  resources:
  - disaggregatedinferences/status
  - inferenceroles/status
  verbs:
  - patch
- apiGroups:
  - kvpush.io
  resources:
  - inferenceroles
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - apps
  resources:
  - statefulsets
  - deployments
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - services
  - serviceaccounts
  - configmaps
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - rbac.authorization.k8s.io
  resources:
  - roles
  - rolebindings
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - networking.k8s.io
  resources:
  - networkpolicies
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - secrets
  resourceNames:
  - kvpush-internal-keys
  verbs:
  - get
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - list
  - watch
  - create
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - pods/eviction
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - persistentvolumeclaims
  verbs:
  - get
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvpush-operator.kvpush-system.nodes
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvpush-operator.kvpush-system.edit
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'
rules:
- apiGroups:
  - kvpush.io
  resources:
  - disaggregatedinferences
  - inferenceroles
  - inferenceroles/scale
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvpush-operator.kvpush-system.view
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
    rbac.authorization.k8s.io/aggregate-to-view: 'true'
rules:
- apiGroups:
  - kvpush.io
  resources:
  - disaggregatedinferences
  - inferenceroles
  - inferenceroles/scale
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kvpush-operator.kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kvpush-operator.kvpush-system
subjects:
- kind: ServiceAccount
  name: kvpush-operator
  namespace: kvpush-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kvpush-operator.kvpush-system.nodes
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kvpush-operator.kvpush-system.nodes
subjects:
- kind: ServiceAccount
  name: kvpush-operator
  namespace: kvpush-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvpush-operator.kvpush-system.lease
  namespace: kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - kvpush-operator
  verbs:
  - get
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvpush-operator.kvpush-system.see-lease
  namespace: kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - kvpush-operator
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvpush-operator.kvpush-system.lease
  namespace: kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kvpush-operator.kvpush-system.lease
subjects:
- kind: ServiceAccount
  name: kvpush-operator
  namespace: kvpush-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvpush-operator.kvpush-system.see-lease
  namespace: kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kvpush-operator.kvpush-system.see-lease
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:authenticated
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpush-operator
  namespace: kvpush-system
  labels:
    app.kubernetes.io/name: kvpush
    app.kubernetes.io/instance: kvpush
    app.kubernetes.io/version: '0.1.0'
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kvpush
      app.kubernetes.io/instance: kvpush
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: kvpush
        app.kubernetes.io/name: kvpush
        app.kubernetes.io/version: '0.1.0'
    spec:
      serviceAccountName: kvpush-operator
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/arch: amd64
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: kvpush
                  app.kubernetes.io/instance: kvpush
      containers:
      - name: operator
        image: localhost/kvpush:0.1.0
        command:
        - kvpush
        - operator
        args:
        - --port=8080
        - --log-level=info
        - --lease=kvpush-operator
        - --identity=$(POD_NAME)
        env:
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: KVPUSH_IMAGE
          value: localhost/kvpush:0.1.0
        ports:
        - name: http
          containerPort: 8080
        startupProbe:
          httpGet:
            path: /health
            port: http
          periodSeconds: 1
          failureThreshold: 300
        readinessProbe:
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        livenessProbe:
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          limits:
            memory: 1Gi
          requests:
            cpu: 100m
            memory: 192Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
