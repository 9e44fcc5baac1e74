# Health rules for Argo CD. They read the slipway.dev/status annotation, which every kind has under any CRD.
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file argocd-cm.yaml
data:
  resource.customizations.health.slipway.dev_MaintenancePolicy: &health |
    local summary = (obj.metadata.annotations or {})["slipway.dev/status"] or ""
    local status = obj.status or {}
    local function says(text) return string.find(summary, text, 1, true) ~= nil end

    -- A summary that was copied from another object, or written before the last edit, says nothing of this one.
    local observed = tonumber(string.match(summary, '"generation":(%d+)')) or status.observedGeneration
    local message = nil
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Ready" then
        observed = observed or condition.observedGeneration
        message = condition.message
      end
    end
    if not says(obj.metadata.uid .. '"') or (observed or obj.metadata.generation) ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for Slipway"}
    end

    local phase = string.match(summary, '"phase":"(%a+)"')
    local at_rest = phase == "Pending" and says('"settled":true') and not says('"waitingFor":')
    local health = "Progressing"
    if says('"edited":true') then
      return {status = "Degraded", message = "It has ended, so the edit to its spec was not applied."}
    elseif phase == "Failed" or phase == "Cancelled" then
      health = "Degraded"
    elseif phase == "Paused" then
      health = "Suspended"
    elseif phase == "Succeeded" or at_rest then
      health = "Healthy"
    end
    return {status = health, message = message or phase}
  resource.customizations.health.slipway.dev_NodeRollout: *health
  resource.customizations.health.slipway.dev_Reconfiguration: *health
  resource.customizations.health.slipway.dev_FleetRollout: *health
  resource.customizations.health.operator.kubeadm.x-k8s.io_Operation: *health
  resource.customizations.health.anywhere.eks.amazonaws.com_ControlPlaneUpgrade: *health
  resource.customizations.health.anywhere.eks.amazonaws.com_MachineDeploymentUpgrade: *health
  resource.customizations.health.anywhere.eks.amazonaws.com_NodeUpgrade: *health
  resource.customizations.health.nodeobservability.olm.openshift.io_NodeObservabilityMachineConfig: *health
  resource.customizations.health.extensions.gardener.cloud_ContainerRuntime: *health
  resource.customizations.health.dataplane.openstack.org_OpenStackDataPlane: *health
  resource.customizations.health.dataplane.openstack.org_OpenStackDataPlaneRole: *health
  resource.customizations.health.dataplane.openstack.org_OpenStackDataPlaneNode: *health
  # The rule needs Lua's string library.
  resource.customizations.useOpenLibs.slipway.dev_MaintenancePolicy: "true"
  resource.customizations.useOpenLibs.slipway.dev_NodeRollout: "true"
  resource.customizations.useOpenLibs.slipway.dev_Reconfiguration: "true"
  resource.customizations.useOpenLibs.slipway.dev_FleetRollout: "true"
  resource.customizations.useOpenLibs.operator.kubeadm.x-k8s.io_Operation: "true"
  resource.customizations.useOpenLibs.anywhere.eks.amazonaws.com_ControlPlaneUpgrade: "true"
  resource.customizations.useOpenLibs.anywhere.eks.amazonaws.com_MachineDeploymentUpgrade: "true"
  resource.customizations.useOpenLibs.anywhere.eks.amazonaws.com_NodeUpgrade: "true"
  resource.customizations.useOpenLibs.nodeobservability.olm.openshift.io_NodeObservabilityMachineConfig: "true"
  resource.customizations.useOpenLibs.extensions.gardener.cloud_ContainerRuntime: "true"
  resource.customizations.useOpenLibs.dataplane.openstack.org_OpenStackDataPlane: "true"
  resource.customizations.useOpenLibs.dataplane.openstack.org_OpenStackDataPlaneRole: "true"
  resource.customizations.useOpenLibs.dataplane.openstack.org_OpenStackDataPlaneNode: "true"
