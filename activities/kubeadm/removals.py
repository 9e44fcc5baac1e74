"""The settings that each minor of Kubernetes and of etcd refuses. docs/release-rules.md gives their sources."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.images import Images
from slipway_operator.activities.kubeadm.rules import MINORS, rules_of
from slipway_operator.activities.kubeadm.settings import API, FLAG, GATE, PLUGIN, Setting
from slipway_operator.core.model import Json
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version


class Refused(NamedTuple):
    """Each field holds names, with spaces between them. The kubelet's flags are absent: the new kubelet is asked."""

    gates: str = ""
    locked_on: str = ""
    """Feature gates that can no longer be turned off."""
    locked_off: str = ""
    api_server_flags: str = ""
    controller_manager_flags: str = ""
    plugins: str = ""
    """Admission plugins. The API server refuses them even in the list of those to disable."""
    apis: str = ""
    """The API server refuses these in --runtime-config, on or off. It accepts one that it has only ceased to serve."""


REFUSED = {
    29: Refused(
        gates="CSIMigrationvSphere CronJobTimeZone DownwardAPIHugePages GRPCContainerProbe "
        "JobMutableNodeSchedulingDirectives JobTrackingWithFinalizers LegacyServiceAccountTokenNoAutoGeneration "
        "MultiCIDRRangeAllocator OpenAPIV3 ProbeTerminationGracePeriod RetroactiveDefaultStorageClass SeccompDefault "
        "TopologyManager",
        locked_on="APIListChunking APIPriorityAndFairness CSINodeExpandSecret CustomResourceValidationExpressions "
        "JobReadyPods KMSv2 KMSv2KDF ReadWriteOncePod RemainingItemCount ServiceNodePortStaticSubrange",
        apis="flowcontrol.apiserver.k8s.io/v1alpha1",
    ),
    30: Refused(
        gates="APISelfSubjectReview CSIMigrationAzureFile ExpandedDNSConfig ExperimentalHostUserNamespaceDefaulting "
        "IPTablesOwnershipCleanup KubeletPodResources KubeletPodResourcesGetAllocatable "
        "LegacyServiceAccountTokenTracking MinimizeIPTablesRestore ProxyTerminatingEndpoints RemoveSelfLink "
        "SecurityContextDeny",
        locked_on="AdmissionWebhookMatchConditions AggregatedDiscoveryEndpoint CloudDualStackNodeIPs "
        "ConsistentHTTPGetHandlers HPAContainerMetrics LegacyServiceAccountTokenCleanUp MinDomainsInPodTopologySpread "
        "NewVolumeManagerReconstruction PodHostIPs PodSchedulingReadiness StableLoadBalancerNodeSet "
        "ValidatingAdmissionPolicy ZeroLimitedNominalConcurrencyShares",
        plugins="SecurityContextDeny",
    ),
    31: Refused(
        gates="APIPriorityAndFairness CSIMigrationRBD CSINodeExpandSecret ConsistentHTTPGetHandlers "
        "CustomResourceValidationExpressions DefaultHostNetworkHostPortsInPodTemplates InTreePluginAWSUnregister "
        "InTreePluginAzureDiskUnregister InTreePluginAzureFileUnregister InTreePluginGCEUnregister "
        "InTreePluginOpenStackUnregister InTreePluginRBDUnregister InTreePluginvSphereUnregister JobReadyPods "
        "ReadWriteOncePod ServiceNodePortStaticSubrange SkipReadOnlyValidationGCE",
        locked_on="AppArmor AppArmorFields DevicePluginCDIDevices DisableCloudProviders "
        "DisableKubeletCloudCredentialProviders ElasticIndexedJob JobPodFailurePolicy "
        "KubeProxyDrainingTerminatingNodes LogarithmicScaleDown PDBUnhealthyPodEvictionPolicy "
        "PersistentVolumeLastPhaseTransitionTime PodDisruptionConditions StatefulSetStartOrdinal",
        api_server_flags="cloud-provider-gce-l7lb-src-cidrs cloud-provider-gce-lb-src-cidrs",
        controller_manager_flags="cloud-provider-gce-lb-src-cidrs horizontal-pod-autoscaler-downscale-delay "
        "horizontal-pod-autoscaler-upscale-delay volume-host-allow-local-loopback volume-host-cidr-denylist",
        plugins="PersistentVolumeLabel",
        apis="resource.k8s.io/v1alpha2",
    ),
    32: Refused(
        gates="CloudDualStackNodeIPs DRAControlPlaneController HPAContainerMetrics KMSv2 KMSv2KDF "
        "LegacyServiceAccountTokenCleanUp MinDomainsInPodTopologySpread NewVolumeManagerReconstruction "
        "NodeOutOfServiceVolumeDetach PodHostIPs ServerSideApply ServerSideFieldValidation StableLoadBalancerNodeSet "
        "ValidatingAdmissionPolicy ZeroLimitedNominalConcurrencyShares",
        locked_on="ComponentSLIs CronJobsScheduledAnnotation CustomResourceFieldSelectors LoadBalancerIPMode "
        "MemoryManager PodIndexLabel RetryGenerateName ServiceAccountTokenJTI ServiceAccountTokenNodeBindingValidation "
        "ServiceAccountTokenPodNodeInfo SizeMemoryBackedVolumes StatefulSetAutoDeletePVC StrictCostEnforcementForVAP "
        "StrictCostEnforcementForWebhooks StructuredAuthorizationConfiguration",
        locked_off="AllowServiceLBStatusOnNonLB",
        apis="coordination.k8s.io/v1alpha1",
    ),
    33: Refused(
        gates="APIListChunking AdmissionWebhookMatchConditions AggregatedDiscoveryEndpoint AppArmor AppArmorFields "
        "CPUManager DisableCloudProviders DisableKubeletCloudCredentialProviders EfficientWatchResumption "
        "JobPodFailurePolicy KubeProxyDrainingTerminatingNodes PDBUnhealthyPodEvictionPolicy "
        "PersistentVolumeLastPhaseTransitionTime RemainingItemCount VolumeCapacityPriority WatchBookmark",
        locked_on="AnyVolumeDataSource BtreeWatchCache CPUManagerPolicyOptions CRDValidationRatcheting "
        "CSIMigrationPortworx HonorPVReclaimPolicy JobBackoffLimitPerIndex JobSuccessPolicy "
        "MatchLabelKeysInPodAffinity NFTablesProxyMode NodeInclusionPolicyInPodTopologySpread RecursiveReadOnlyMounts "
        "ServiceAccountTokenNodeBinding ServiceTrafficDistribution SidecarContainers TopologyAwareHints",
        locked_off="WatchFromStorageWithoutResourceVersion",
        api_server_flags="cloud-config cloud-provider",
    ),
    34: Refused(
        gates="DevicePluginCDIDevices ElasticIndexedJob LegacySidecarContainers PodDisruptionConditions "
        "StatefulSetStartOrdinal",
        locked_on="APIServerTracing AnonymousAuthConfigurableEndpoints AuthorizeNodeWithSelectors "
        "AuthorizeWithSelectors ConsistentListFromCache JobPodReplacementPolicy KubeletCgroupDriverFromCRI "
        "KubeletTracing MultiCIDRServiceAllocator NodeSwap OrderedNamespaceDeletion PodLifecycleSleepAction "
        "PodLifecycleSleepActionAllowZero ProbeHostPodSecurityStandards RecoverVolumeExpansionFailure "
        "RelaxedDNSSearchValidation RelaxedEnvironmentVariableValidation ResilientWatchCacheInitialization "
        "SchedulerQueueingHints SeparateTaintEvictionController StreamingCollectionEncodingToJSON "
        "StreamingCollectionEncodingToProtobuf StructuredAuthenticationConfiguration WinDSR WinOverlay",
        apis="networking.k8s.io/v1alpha1",
    ),
    35: Refused(
        gates="AllowServiceLBStatusOnNonLB ComponentSLIs CronJobsScheduledAnnotation LoadBalancerIPMode PodIndexLabel "
        "ProbeHostPodSecurityStandards SizeMemoryBackedVolumes StatefulSetAutoDeletePVC StrictCostEnforcementForVAP "
        "StrictCostEnforcementForWebhooks UserNamespacesPodSecurityStandards",
        locked_on="AggregatedDiscoveryRemoveBetaType DisableAllocatorDualWrite DynamicResourceAllocation "
        "ExecProbeTimeout ImageMaximumGCAge InPlacePodVerticalScaling JobManagedBy PodObservedGenerationTracking "
        "PreferSameTrafficDistribution SupplementalGroupsPolicy SystemdWatchdog",
        locked_off="AllowOverwriteTerminationGracePeriodSeconds",
        apis="storagemigration.k8s.io/v1alpha1",
    ),
    36: Refused(
        gates="CSIMigrationPortworx HonorPVReclaimPolicy InPlacePodVerticalScalingAllocatedStatus "
        "InTreePluginPortworxUnregister MemoryManager ServiceTrafficDistribution StructuredAuthorizationConfiguration "
        "TopologyAwareHints WatchFromStorageWithoutResourceVersion",
        locked_on="CSIServiceAccountTokenSecrets DRAAdminAccess DeclarativeValidation DisableNodeKubeProxyVersion "
        "ExternalServiceAccountTokenSigner ImageVolume InOrderInformers KubeletFineGrainedAuthz KubeletPSI "
        "KubeletPodResourcesDynamicResources KubeletPodResourcesGet MutableCSINodeAllocatableCount NodeLogQuery "
        "ProcMountType SELinuxChangePolicy SELinuxMountReadWriteOncePod TopologyManagerPolicyOptions "
        "UserNamespacesSupport VolumeAttributesClass",
        locked_off="GitRepoVolumeDriver SeparateCacheWatchRPC",
        apis="autoscaling/v2beta1 autoscaling/v2beta2 scheduling.k8s.io/v1alpha1",
    ),
    37: Refused(
        gates="APIServerTracing AnonymousAuthConfigurableEndpoints AnyVolumeDataSource AuthorizeNodeWithSelectors "
        "AuthorizeWithSelectors BtreeWatchCache ConsistentListFromCache GangScheduling JobBackoffLimitPerIndex "
        "JobPodReplacementPolicy JobSuccessPolicy LogarithmicScaleDown OrderedNamespaceDeletion "
        "PodLifecycleSleepAction PodLifecycleSleepActionAllowZero PreventStaticPodAPIReferences "
        "RelaxedDNSSearchValidation ResilientWatchCacheInitialization RetryGenerateName SchedulerQueueingHints "
        "SidecarContainers StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf "
        "StructuredAuthenticationConfiguration WorkloadAwarePreemption",
        locked_on="DRAExtendedResource DRAPrioritizedList DRAResourceClaimDeviceStatus "
        "DisableCPUQuotaWithExclusiveCPUs HPAConfigurableTolerance HostnameOverride "
        "InPlacePodVerticalScalingInitContainers NodeDeclaredFeatures PLEGOnDemandRelist "
        "PodReadyToStartContainersCondition RelaxedServiceNameValidation WatchCacheInitializationPostStartHook",
        locked_off="DeclarativeValidationTakeover",
        controller_manager_flags="concurrent-service-syncs",
        plugins="JobValidation PodGroupWorkloadExists",
        apis="scheduling.k8s.io/v1alpha2",
    ),
}

ETCD_FLAGS = {
    (3, 6): "enable-v2 experimental-enable-v2v3 proxy proxy-dial-timeout proxy-failure-wait proxy-read-timeout "
    "proxy-refresh-interval proxy-write-timeout "
    # etcd 3.6 still knows these two, but not beside their successors, which kubeadm passes.
    "experimental-initial-corrupt-check experimental-watch-progress-notify-interval",
    (3, 7): "discovery discovery-proxy experimental-*",
}


def check_releases(hops: Sequence[Version], cluster: Json) -> list[Finding]:
    """`cluster` is the ClusterConfiguration."""
    found, gates = [], cluster.get("featureGates")
    for hop in hops:
        for gate in rules_of(hop.minor).removed_gates:
            if isinstance(gates, dict) and gate in gates:
                text = (
                    f"kubeadm {hop} refuses the feature gate {gate}. "
                    "Remove it from featureGates in the ConfigMap kube-system/kubeadm-config."
                )
                found.append(Finding(check="kubeadm", subject=gate, text=text))
    if hops[-1].minor > max(MINORS):
        text = (
            f"This Slipway knows the rules of releases up to v1.{max(MINORS)}, so it cannot tell what {hops[-1]} "
            "refuses. Use a newer Slipway, or read the later release notes and accept this finding."
        )
        found.append(Finding(check="release", subject=str(hops[-1]), text=text))
    return found


def check_settings(
    settings: Iterable[Setting], hops: Sequence[Version], images: Images, *, node: str = ""
) -> list[Finding]:
    """`hops` are the releases still to come. `node` is given for settings that are in that node's own files."""
    places: dict[tuple[Setting, Version], set[str]] = {}
    for setting in settings:
        if hop := next((hop for hop in hops if _refuses(hop, setting, images)), None):
            places.setdefault((setting._replace(place="", on=None), hop), set()).add(setting.place)
    found = []
    for (setting, hop), where in places.items():
        is_etcd = setting.component == "etcd"
        program = f"The etcd that {hop} brings" if is_etcd else f"{setting.component} {hop}"
        name = f"--{setting.name}" if setting.kind == FLAG else setting.name
        text = f"{program} does not start with the {setting.kind} {name} in {some(where)}."
        if not _refuses(hop, setting, images):  # The setting has no value here, so a gate that is only locked passes.
            text += " That release locks the gate to the other value."
        # An etcd flag may stay until its own hop, since an earlier etcd may not know its successor.
        blocking = not is_etcd or hop == hops[0]
        text += " Remove or replace it" if is_etcd else " Remove it"
        text += " there." if blocking else f" there when the upgrade stops for it, before {hop}."
        subject = f"{node or setting.component}/{setting.name}"
        found.append(Finding(check="removed-settings", subject=subject, text=text, blocking=blocking))
    return found


def is_refused(hops: Sequence[Version], images: Images, setting: Setting) -> bool:
    return any(_refuses(hop, setting, images) for hop in hops)


def _refuses(release: Version, setting: Setting, images: Images) -> bool:
    if setting.component == "etcd":
        etcd = images.etcd_of(release)
        lists = [names for line, names in ETCD_FLAGS.items() if etcd and etcd[:2] >= line and setting.kind == FLAG]
    else:
        lists = [_names(refused, setting) for minor, refused in REFUSED.items() if minor <= release.minor]
    return any(fnmatchcase(setting.name, name) for names in lists for name in names.split())


def _names(refused: Refused, setting: Setting) -> str:
    if setting.kind == GATE:
        locked = {True: refused.locked_off, False: refused.locked_on, None: ""}[setting.on]
        return f"{refused.gates} {locked}"
    return {
        ("kube-apiserver", FLAG): refused.api_server_flags,
        ("kube-apiserver", PLUGIN): refused.plugins,
        ("kube-apiserver", API): refused.apis,
        ("kube-controller-manager", FLAG): refused.controller_manager_flags,
    }.get((setting.component, setting.kind), "")
