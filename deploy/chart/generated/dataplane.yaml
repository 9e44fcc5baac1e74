# Written by deploy/generate.py.
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-dataplane}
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
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanes/finalizers]
  verbs: [update]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplaneroles/finalizers]
  verbs: [update]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanenodes/finalizers]
  verbs: [update]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplaneroles]
  verbs: [get, list, watch, patch, create]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanenodes]
  verbs: [get, list, watch, patch, create]
- apiGroups: ['']
  resources: [configmaps]
  verbs: [get, list, watch, patch, create]
- apiGroups: [network.openstack.org]
  resources: [ipsets]
  verbs: [get, list, watch, patch, create]
- apiGroups: [network.openstack.org]
  resources: [dnsdata]
  verbs: [get, list, watch, patch, create]
- apiGroups: [baremetal.openstack.org]
  resources: [openstackbaremetalsets]
  verbs: [get, list, watch, patch, create]
- apiGroups: [nova.openstack.org]
  resources: [novaexternalcomputes]
  verbs: [get, list, watch, patch, create]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplaneservices]
  verbs: [get, list, watch, create]
- apiGroups: [k8s.cni.cncf.io]
  resources: [network-attachment-definitions]
  verbs: [list]
- apiGroups: ['']
  resources: [secrets]
  verbs: [get]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanes]
  verbs: [get, list, watch, patch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanes/status]
  verbs: [patch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplaneroles]
  verbs: [get, list, watch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanenodes]
  verbs: [get, list, watch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplaneroles]
  verbs: [get, list, watch, patch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplaneroles/status]
  verbs: [patch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanes]
  verbs: [get, list, watch]
- apiGroups: [network.openstack.org]
  resources: [netconfigs]
  verbs: [get, list, watch]
- apiGroups: [network.openstack.org]
  resources: [dnsmasqs]
  verbs: [get, list, watch]
- apiGroups: [network.openstack.org]
  resources: [ipsets]
  verbs: [get, list, watch]
- apiGroups: [network.openstack.org]
  resources: [dnsdata]
  verbs: [get, list, watch]
- apiGroups: [baremetal.openstack.org]
  resources: [openstackbaremetalsets]
  verbs: [get, list, watch]
- apiGroups: ['']
  resources: [configmaps]
  verbs: [get, list, watch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanenodes]
  verbs: [get, list, watch, patch]
- apiGroups: [dataplane.openstack.org]
  resources: [openstackdataplanenodes/status]
  verbs: [patch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [list, watch]
  resourceNames: [dnsdata.network.openstack.org, dnsmasqs.network.openstack.org, ipsets.network.openstack.org, netconfigs.network.openstack.org,
    openstackbaremetalsets.baremetal.openstack.org, openstackdataplanenodes.dataplane.openstack.org, openstackdataplaneroles.dataplane.openstack.org,
    openstackdataplanes.dataplane.openstack.org]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-dataplane}
kind: ClusterRoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-worker-dataplane}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-dataplane, namespace: slipway-system}
kind: Role
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, patch, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-worker-dataplane, namespace: slipway-system}
kind: RoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slipway-worker-dataplane}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
