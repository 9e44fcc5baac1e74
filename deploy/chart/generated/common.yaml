# Written by deploy/generate.py.
apiVersion: v1
kind: ServiceAccount
metadata: {name: slipway-worker, namespace: slipway-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: slipway-agent, namespace: slipway-system}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: slipway-agent}
value: 1000000000
preemptionPolicy: Never
description: 'Slipway''s agents: last to be evicted, and never the cause of an eviction.'
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-agent, namespace: slipway-system}
kind: Role
rules:
- apiGroups: [slipway.dev]
  resources: [nodetasks]
  verbs: [get, list, watch]
- apiGroups: [slipway.dev]
  resources: [nodetasks/status]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-agent, namespace: slipway-system}
kind: RoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slipway-agent}
subjects:
- {kind: ServiceAccount, name: slipway-agent, namespace: slipway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-signing-key, namespace: slipway-system}
kind: Role
rules:
- apiGroups: ['']
  resources: [secrets]
  verbs: [get, patch, create]
  resourceNames: [slipway-signing-key]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-signing-key, namespace: slipway-system}
kind: RoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slipway-signing-key}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: slipway-node-commands}
rules:
- apiGroups: [slipway.dev]
  resources: [nodecommands]
  verbs: [run]
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-health-checks}
kind: ClusterRole
aggregationRule:
  clusterRoleSelectors:
  - matchLabels: {slipway.dev/aggregate-to-health-checks: 'true'}
---
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: slipway-health-checks}
kind: ClusterRoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-health-checks}
subjects:
- {kind: ServiceAccount, name: slipway-worker, namespace: slipway-system}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: slipway-node-commands}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [noderollouts]
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [nodehooks]
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [reconfigurations]
    - apiGroups: [operator.kubeadm.x-k8s.io]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [operations]
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [maintenancepolicies]
  validations:
  - {expression: 'request.kind.kind != ''NodeRollout'' || !(object.?spec.?steps.orValue([]).size() > 0 && ((oldObject == null
      || object.?spec.?steps != oldObject.?spec.?steps) || (oldObject == null || object.?spec.?nodeSelector != oldObject.?spec.?nodeSelector)))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'spec.steps chooses
      what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole slipway-node-commands.',
    reason: Forbidden}
  - {expression: 'request.kind.kind != ''NodeHook'' || !((oldObject == null || object.?spec != oldObject.?spec)) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'spec chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound
      to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Reconfiguration'' || !((oldObject == null || object.?spec.?clusterConfiguration !=
      oldObject.?spec.?clusterConfiguration) || (oldObject == null || object.?spec.?kubeletConfiguration != oldObject.?spec.?kubeletConfiguration)
      || (oldObject == null || object.?spec.?kubeProxyConfiguration != oldObject.?spec.?kubeProxyConfiguration) || (oldObject
      == null || object.?spec.?adoptEdits != oldObject.?spec.?adoptEdits) || (oldObject == null || object.?spec.?dropEdits
      != oldObject.?spec.?dropEdits) || (oldObject == null || object.?spec.?checkOnly != oldObject.?spec.?checkOnly) || (oldObject
      == null || object.?spec.?drain != oldObject.?spec.?drain)) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'spec chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound
      to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Reconfiguration'' || !(object.metadata.?annotations[?''slipway.dev/binary-dir''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/binary-dir''] != oldObject.metadata.?annotations[?''slipway.dev/binary-dir'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/binary-dir
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Reconfiguration'' || !(object.metadata.?annotations[?''slipway.dev/kubeadm-patches''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/kubeadm-patches''] != oldObject.metadata.?annotations[?''slipway.dev/kubeadm-patches'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/kubeadm-patches
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/release-url''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/release-url''] != oldObject.metadata.?annotations[?''slipway.dev/release-url'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/release-url
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/release-url''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/release-url''] != oldObject.metadata.?annotations[?''slipway.dev/release-url'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/release-url
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/release-ca''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/release-ca''] != oldObject.metadata.?annotations[?''slipway.dev/release-ca'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/release-ca
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/release-ca''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/release-ca''] != oldObject.metadata.?annotations[?''slipway.dev/release-ca'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/release-ca
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/binary-dir''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/binary-dir''] != oldObject.metadata.?annotations[?''slipway.dev/binary-dir'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/binary-dir
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/binary-dir''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/binary-dir''] != oldObject.metadata.?annotations[?''slipway.dev/binary-dir'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/binary-dir
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/backup-copy-dir''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/backup-copy-dir''] != oldObject.metadata.?annotations[?''slipway.dev/backup-copy-dir'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/backup-copy-dir
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/backup-copy-dir''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/backup-copy-dir''] != oldObject.metadata.?annotations[?''slipway.dev/backup-copy-dir'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/backup-copy-dir
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/package-repository''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/package-repository''] != oldObject.metadata.?annotations[?''slipway.dev/package-repository'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/package-repository
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/package-repository''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/package-repository''] != oldObject.metadata.?annotations[?''slipway.dev/package-repository'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/package-repository
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''NodeRollout'' || !(object.?spec.?packages.orValue([]).exists(word, !(word.trim()
      in ['''', ''all'', ''security''])) && ((oldObject == null || object.?spec.?packages != oldObject.?spec.?packages) ||
      (oldObject == null || object.?spec.?nodeSelector != oldObject.?spec.?nodeSelector))) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'A name in spec.packages chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev.
      Ask to be bound to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.?spec.?packages.orValue([]).exists(word, !(word.trim()
      in ['''', ''all'', ''security''])) && ((oldObject == null || object.?spec.?packages != oldObject.?spec.?packages) ||
      (oldObject == null || object.?spec.?nodeSelector != oldObject.?spec.?nodeSelector))) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'A name in spec.packages chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev.
      Ask to be bound to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/packages''].orValue('''').split('','').exists(word,
      !(word.trim() in ['''', ''all'', ''security''])) && ((oldObject == null || object.metadata.?annotations[?''slipway.dev/packages'']
      != oldObject.metadata.?annotations[?''slipway.dev/packages'']) || (oldObject == null || object.metadata.?annotations[?''slipway.dev/selector'']
      != oldObject.metadata.?annotations[?''slipway.dev/selector'']))) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'A name in slipway.dev/packages chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev.
      Ask to be bound to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/packages''].orValue('''').split('','').exists(word,
      !(word.trim() in ['''', ''all'', ''security''])) && ((oldObject == null || object.metadata.?annotations[?''slipway.dev/packages'']
      != oldObject.metadata.?annotations[?''slipway.dev/packages'']) || (oldObject == null || object.metadata.?annotations[?''slipway.dev/selector'']
      != oldObject.metadata.?annotations[?''slipway.dev/selector'']))) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'A name in slipway.dev/packages chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev.
      Ask to be bound to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''Operation'' || !(object.metadata.?annotations[?''slipway.dev/package-pins''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/package-pins''] != oldObject.metadata.?annotations[?''slipway.dev/package-pins'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/package-pins
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''NodeRollout'' || !(object.metadata.?annotations[?''slipway.dev/package-pins''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/package-pins''] != oldObject.metadata.?annotations[?''slipway.dev/package-pins'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/package-pins
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
  - {expression: 'request.kind.kind != ''MaintenancePolicy'' || !(object.metadata.?annotations[?''slipway.dev/package-pins''].hasValue()
      && (oldObject == null || object.metadata.?annotations[?''slipway.dev/package-pins''] != oldObject.metadata.?annotations[?''slipway.dev/package-pins'']))
      || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()', message: 'slipway.dev/package-pins
      chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to be bound to the ClusterRole
      slipway-node-commands.', reason: Forbidden}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: slipway-node-commands}
spec:
  policyName: slipway-node-commands
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: slipway-agent-own-node.slipway-system}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE, DELETE]
      resources: [nodetasks, nodetasks/status]
  validations:
  - {expression: '(object == null || object.spec.nodeName in request.userInfo.?extra[?''authentication.kubernetes.io/node-name''].orValue([]))
      && (oldObject == null || oldObject.spec.nodeName in request.userInfo.?extra[?''authentication.kubernetes.io/node-name''].orValue([]))',
    message: an agent may write only the tasks of the node that its pod runs on, reason: Forbidden}
  matchConditions:
  - {name: is-agent, expression: 'request.userInfo.username == ''system:serviceaccount:slipway-system:slipway-agent'''}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: slipway-agent-own-node.slipway-system}
spec:
  policyName: slipway-agent-own-node.slipway-system
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: slipway-health-check-targets}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [healthchecks]
  validations:
  - {expression: '!has(object.spec) || !(oldObject == null || object.?spec != oldObject.?spec) || authorizer.group(object.spec.target.apiVersion.contains(''/'')
      ? object.spec.target.apiVersion.split(''/'')[0] : '''').resource(object.spec.target.resource).namespace(object.spec.target.?namespace.orValue('''')).name(object.spec.target.?name.orValue('''').contains(''$'')
      ? '''' : object.spec.target.?name.orValue('''')).check(object.spec.target.?name.orValue('''') == '''' ? ''list'' : ''get'').allowed()',
    message: 'spec.target names objects that you may not read. Ask for the right to get the named one, or to list them.',
    reason: Forbidden}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: slipway-health-check-targets}
spec:
  policyName: slipway-health-check-targets
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: slipway-fleet-rollouts}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [slipway.dev]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [fleetrollouts]
  validations:
  - {expression: object.spec.template.kind != 'Operation' || authorizer.group('operator.kubeadm.x-k8s.io').resource('operations').check('create').allowed(),
    message: 'spec.template makes Operations, which takes the verb create on operations.operator.kubeadm.x-k8s.io in this
      cluster.', reason: Forbidden}
  - {expression: object.spec.template.kind != 'NodeRollout' || authorizer.group('slipway.dev').resource('noderollouts').check('create').allowed(),
    message: 'spec.template makes NodeRollouts, which takes the verb create on noderollouts.slipway.dev in this cluster.',
    reason: Forbidden}
  - {expression: object.spec.template.kind != 'Reconfiguration' || authorizer.group('slipway.dev').resource('reconfigurations').check('create').allowed(),
    message: 'spec.template makes Reconfigurations, which takes the verb create on reconfigurations.slipway.dev in this cluster.',
    reason: Forbidden}
  - {expression: '!(object.spec.template.kind == ''Reconfiguration'' || object.spec.template.spec.?steps.orValue([]).size()
      > 0 || [''release-url'', ''release-ca'', ''binary-dir'', ''backup-copy-dir'', ''package-repository''].exists(name, object.spec.template.?options[?name].hasValue())
      || object.spec.template.spec.?packages.orValue([]).exists(word, !(word.trim() in ['''', ''all'', ''security''])) ||
      string(object.spec.template.?options[?''packages''].orValue('''')).split('','').exists(word, !(word.trim() in ['''',
      ''all'', ''security'']))) || authorizer.group(''slipway.dev'').resource(''nodecommands'').check(''run'').allowed()',
    message: 'spec.template chooses what root does on nodes, which takes the verb run on nodecommands.slipway.dev. Ask to
      be bound to the ClusterRole slipway-node-commands.', reason: Forbidden}
  - {expression: 'oldObject == null || !oldObject.?status.?clusters.hasValue() || (object.spec.template.kind == oldObject.spec.template.kind
      && object.spec.template.spec == oldObject.spec.template.spec && object.spec.stages.map(s, s.name) == oldObject.spec.stages.map(s,
      s.name) && object.spec.stages.map(s, s.?clusters.orValue([])) == oldObject.spec.stages.map(s, s.?clusters.orValue([]))
      && object.spec.stages.map(s, s.?clusterSelector.orValue({})) == oldObject.spec.stages.map(s, s.?clusterSelector.orValue({}))
      && [''backup-copy-dir'', ''binary-dir'', ''canary'', ''canary-nodes'', ''control-plane-only'', ''drain-once'', ''exclude'',
      ''exclude-selector'', ''keep-backups'', ''one-zone-at-a-time'', ''package-pins'', ''packages'', ''purpose'', ''reboot'',
      ''release-ca'', ''release-url'', ''reversible'', ''selector'', ''soft-taint'', ''trial'', ''via'', ''zone-label''].all(name,
      object.spec.template.?options[?name] == oldObject.spec.template.?options[?name]))', message: 'it has begun, so its template
      and its stages'' clusters are fixed. Only a stage''s pacing and the options that no plan freezes may change. Create
      another FleetRollout.', reason: Forbidden}
  matchConditions:
  - {name: sets-spec, expression: 'oldObject == null || object.?spec != oldObject.?spec'}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: slipway-fleet-rollouts}
spec:
  policyName: slipway-fleet-rollouts
  validationActions: [Deny]
