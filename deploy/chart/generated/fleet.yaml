# Written by deploy/generate.py.
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-fleet}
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
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies]
  verbs: [get]
  resourceNames: [slipway-fleet-rollouts]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicybindings]
  verbs: [get]
  resourceNames: [slipway-fleet-rollouts]
- apiGroups: [slipway.dev]
  resources: [fleetrollouts]
  verbs: [get, list, watch, patch]
- apiGroups: [slipway.dev]
  resources: [fleetrollouts/status]
  verbs: [patch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [list, watch]
  resourceNames: [fleetrollouts.slipway.dev]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-fleet}
kind: ClusterRoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-worker-fleet}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-fleet, namespace: slipway-system}
kind: Role
rules:
- apiGroups: ['']
  resources: [secrets]
  verbs: [get, list, watch, patch]
- apiGroups: ['']
  resources: [configmaps]
  verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-fleet, namespace: slipway-system}
kind: RoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slipway-worker-fleet}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: slipway-member-secrets.slipway-system}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: ['']
      apiVersions: ['*']
      operations: [UPDATE]
      resources: [secrets]
  validations:
  - {expression: 'oldObject.metadata.?labels[?''fleet.slipway.dev/member''].hasValue()', message: a hub may change only its
      members' Secrets, reason: Forbidden}
  matchConditions:
  - {name: is-hub, expression: 'request.userInfo.username == ''system:serviceaccount:slipway-system:slipway-worker'''}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: slipway-member-secrets.slipway-system}
spec:
  policyName: slipway-member-secrets.slipway-system
  validationActions: [Deny]
