"""Finds the flags and feature gates that a coming release refuses.

docs/reference/release-rules.md gives the sources.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import yaml

from slipway_operator.activities.kubeadm.adopted import ADOPT, ADOPTED
from slipway_operator.activities.kubeadm.cluster import Images, flags_of
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.rules import MINORS, rules_of
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

FLAG, GATE, PLUGIN, API = "flag", "feature gate", "admission plugin", "API version"
KUBELET = "kubelet"
SECTIONS = {
    "kube-apiserver": "apiServer",
    "kube-controller-manager": "controllerManager",
    "kube-scheduler": "scheduler",
    "etcd": "etcd.local",
}
_PATCH_TARGETS = {name: name for name in SECTIONS} | {
    "kubeletconfiguration": KUBELET,
    "kubeproxydaemonset": "kube-proxy",
}
_IN_ADOPTED = "the node's adopted patches"
_SWITCH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class Setting(NamedTuple):
    """A setting's name and place. Only a gate's value is kept, since others may be secret."""

    component: str
    place: str
    kind: str
    name: str
    on: bool | None = None


def flags_in(words: Iterable[object]) -> dict[str, list[str]]:
    return flags_of({"spec": {"containers": [{"args": words}]}})


def in_words(component: str, place: str, words: Iterable[object]) -> Iterator[Setting]:
    """A command line's flags, and the gates, plugins and API versions that they list."""
    for spelling, values in flags_in(words).items():
        flag = spelling.lstrip("-").replace("_", "-")
        yield Setting(component, place, FLAG, flag)
        items = (item.partition("=") for value in values for item in value.split(","))
        # A later item overrules an earlier one of the same name.
        for name, value in {name.strip().removeprefix("kube:"): value for name, _, value in items if name}.items():
            if flag == "feature-gates":
                yield Setting(component, place, GATE, name, _SWITCH.get(value.strip().lower()))
            elif flag in ("enable-admission-plugins", "disable-admission-plugins", "admission-control"):
                yield Setting(component, place, PLUGIN, name)
            elif flag == "runtime-config":
                yield Setting(component, place, API, "/".join(name.split("/")[:2]))


def in_configuration(component: str, place: str, configuration: object) -> Iterator[Setting]:
    """The gates of a KubeletConfiguration or a KubeProxyConfiguration. In a patch, null takes a gate out."""
    gates = dig(configuration, "featureGates")
    for name, value in gates.items() if isinstance(gates, dict) else ():
        if isinstance(value, bool):
            yield Setting(component, place, GATE, str(name), value)


def in_file(component: str, place: str, text: str) -> Iterator[Setting]:
    """The gates in a file that holds a component's configuration, or patches for one."""
    for addition in _additions(text):
        yield from in_configuration(component, place, addition)


def in_cluster_configuration(cluster: Json) -> Iterator[Setting]:
    for component, section in SECTIONS.items():
        given = dig(cluster, *section.split("."), "extraArgs")
        # v1beta3 has a map, and v1beta4 a list.
        pairs = (
            given.items() if isinstance(given, dict) else [(dig(e, "name"), dig(e, "value")) for e in _as_list(given)]
        )
        place = f"{section}.extraArgs of the ConfigMap kube-system/kubeadm-config"
        yield from in_words(component, place, [f"--{name}={value}" for name, value in pairs])


def in_patches(patches: Mapping[str, str]) -> Iterator[Setting]:
    for name, text in sorted(patches.items()):
        component = next((each for target, each in _PATCH_TARGETS.items() if name.startswith(target)), "")
        place = _IN_ADOPTED if ADOPTED in name else f"the kubeadm patch {name}"
        if component == KUBELET:
            yield from in_file(component, place, text)
        elif component:
            words = [word for addition in _additions(text) for word in _words(component, addition)]
            yield from in_words(component, place, words)


def patches_in(text: str) -> list[object]:
    """Empty if the file is not YAML or JSON, which is left for kubeadm to report."""
    try:
        return list(yaml.safe_load_all(text.expandtabs()))  # JSON may be indented with tabs, and YAML may not.
    except (yaml.YAMLError, ValueError):  # The second is for what only looks like a date.
        return []


def _additions(text: str) -> Iterator[object]:
    """What a file's patches put in, each in the shape of a merge patch."""
    for document in patches_in(text):
        if isinstance(document, dict):
            yield document
        for operation in _as_list(document):
            path = str(dig(operation, "path"))
            value = dig(operation, "value")
            # kubeadm's container is the first. Any other is a sidecar, with flags of its own.
            if dig(operation, "op") in ("add", "replace") and not re.search("/containers/[1-9]", path):
                for key in reversed(path.split("/")[1:]):
                    value = [value] if key == "-" or key.isdigit() else {key: value}
                yield value


def _words(component: str, addition: object) -> list[object]:
    pod = dig(addition, "spec", "template", default=addition)
    ours = [each for each in _as_list(dig(pod, "spec", "containers")) if dig(each, "name") in (None, component)]
    return [word for each in ours for field in ("command", "args") for word in _as_list(dig(each, field))]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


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
    found = []
    gates = cluster.get("featureGates")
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
        if _IN_ADOPTED in where:
            text += f" Use slipway reconfigure --drop-edits, or edit the node's file and run {ADOPT}."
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
