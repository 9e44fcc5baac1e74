# Written by deploy/generate.py.
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-node-rollout}
kind: ClusterRole
rules:
- apiGroups: ['']
  resources: [events]
  verbs: [create]
- apiGroups: ['']
  resources: [namespaces]
  verbs: [get]
  resourceNames: [kube-system]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, patch, create]
  resourceNames: [slipway-workers]
- apiGroups: [slipway.dev]
  resources: [rolloutrecords]
  verbs: [get, list, watch, patch, create, delete]
- apiGroups: [slipway.dev]
  resources: [rolloutrecords/status]
  verbs: [patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies]
  verbs: [get]
  resourceNames: [slipway-node-commands]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicybindings]
  verbs: [get]
  resourceNames: [slipway-node-commands]
- apiGroups: [slipway.dev]
  resources: [noderollouts]
  verbs: [get, list, watch, patch]
- apiGroups: [slipway.dev]
  resources: [noderollouts/status]
  verbs: [patch]
- apiGroups: ['']
  resources: [nodes]
  verbs: [get, list, watch, patch]
- apiGroups: ['']
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: ['']
  resources: [pods/eviction]
  verbs: [create]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch]
- apiGroups: [slipway.dev]
  resources: [healthchecks]
  verbs: [list]
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [get, list, watch]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch]
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [get, list, watch]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch]
- apiGroups: [slipway.dev]
  resources: [nodehooks]
  verbs: [list]
- apiGroups: ['']
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: ['']
  resources: [persistentvolumes]
  verbs: [get]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [list, watch]
  resourceNames: [noderollouts.slipway.dev]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-node-rollout}
kind: ClusterRoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-worker-node-rollout}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-node-rollout, namespace: slipway-system}
kind: Role
rules:
- apiGroups: ['']
  resources: [namespaces]
  verbs: [get]
- apiGroups: ['']
  resources: [events]
  verbs: [list]
- apiGroups: ['']
  resources: [configmaps]
  verbs: [get, list, create, patch, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, delete, patch]
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [create, delete]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, create, delete]
- apiGroups: [slipway.dev]
  resources: [nodetasks]
  verbs: [get, list, watch, create, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-node-rollout, namespace: slipway-system}
kind: RoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slipway-worker-node-rollout}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
