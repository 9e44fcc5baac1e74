"""The fields of the three configurations, up to Kubernetes 1.36. A mapping's shape is a dict of its fields' shapes."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class MapOf:
    """A mapping whose keys are the user's own."""

    values: "Shape"


@dataclass(frozen=True)
class Named:
    """A list whose entries are merged by their names."""

    entry: "dict[str, Shape]"
    required: tuple[str, ...] = ()


Shape = type | dict[str, "Shape"] | MapOf | Named
"""A `list` is replaced whole, a `set` is a list of names that only grows, and an `object` may be anything."""


def _of(shape: Shape, names: str) -> dict[str, Shape]:
    return dict.fromkeys(names.split(), shape)


ARGS = Named(_of(str, "name value"), required=("value",))
ENVS = Named(_of(str, "name value") | _of(object, "valueFrom"))
VOLUMES = Named(_of(str, "name hostPath mountPath pathType") | _of(bool, "readOnly"), ("hostPath", "mountPath"))
_COMPONENT: dict[str, Shape] = {"extraArgs": ARGS, "extraEnvs": ENVS, "extraVolumes": VOLUMES}
_IMAGE = _of(str, "imageRepository imageTag")
_ETCD: dict[str, Shape] = {"dataDir": str, "extraArgs": ARGS, "extraEnvs": ENVS}

CLUSTER: dict[str, Shape] = {
    "apiServer": _COMPONENT | _of(set, "certSANs") | _of(timedelta, "timeoutForControlPlane"),
    "controllerManager": _COMPONENT,
    "scheduler": _COMPONENT,
    "etcd": {
        "local": _ETCD | _IMAGE | _of(set, "serverCertSANs peerCertSANs"),
        "external": _of(list, "endpoints httpEndpoints") | _of(str, "caFile certFile keyFile"),
    },
    "networking": _of(str, "serviceSubnet podSubnet dnsDomain"),
    "dns": _IMAGE | _of(bool, "disabled"),
    "proxy": _of(bool, "disabled"),
    "featureGates": MapOf(bool),
    **_of(str, "kubernetesVersion controlPlaneEndpoint certificatesDir imageRepository clusterName"),
    **_of(str, "encryptionAlgorithm"),
    **_of(timedelta, "certificateValidityPeriod caCertificateValidityPeriod"),
}

_STREAMS = _of(bool, "splitStream") | _of(object, "infoBufferSize")
_LOGGING: dict[str, Shape] = {
    "format": str,
    "flushFrequency": object,
    "verbosity": int,
    "vmodule": list,
    "options": _of(_STREAMS, "text json"),
}

KUBELET: dict[str, Shape] = {
    **_of(
        str,
        """address cgroupDriver cgroupRoot clusterDomain configMapAndSecretChangeDetectionStrategy
        containerLogMaxSize containerRuntimeEndpoint contentType cpuManagerPolicy hairpinMode healthzBindAddress
        imagePullCredentialsVerificationPolicy imageServiceEndpoint kubeReservedCgroup kubeletCgroups
        memoryManagerPolicy memoryReservationPolicy podCIDR podLogsDir providerID reservedSystemCPUs resolvConf
        showHiddenMetricsForVersion staticPodPath staticPodURL systemCgroups systemReservedCgroup tlsCertFile
        tlsMinVersion tlsPrivateKeyFile topologyManagerPolicy topologyManagerScope volumePluginDir""",
    ),
    **_of(
        bool,
        """cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler
        enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler enableSystemLogQuery
        failCgroupV1 failSwapOn kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains
        mergeDefaultEvictionSettings protectKernelDefaults registerNode rotateCertificates runOnce seccompDefault
        serializeImagePulls serverTLSBootstrap singleProcessOOMKill""",
    ),
    **_of(
        int,
        """containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS evictionMaxPodGracePeriod
        healthzPort imageGCHighThresholdPercent imageGCLowThresholdPercent iptablesDropBit iptablesMasqueradeBit
        kubeAPIBurst kubeAPIQPS maxOpenFiles maxParallelImagePulls maxPods nodeLeaseDurationSeconds
        nodeStatusMaxImages oomScoreAdj podPidsLimit podsPerCore port readOnlyPort registryBurst registryPullQPS""",
    ),
    **_of(
        timedelta,
        """containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod evictionPressureTransitionPeriod
        fileCheckFrequency httpCheckFrequency imageMaximumGCAge imageMinimumGCAge nodeStatusReportFrequency
        nodeStatusUpdateFrequency runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods
        streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod""",
    ),
    **_of(
        list,
        """allowedUnsafeSysctls clusterDNS enforceNodeAllocatable preloadedImagesVerificationAllowlist
        registerWithTaints reservedMemory shutdownGracePeriodByPodPriority tlsCipherSuites tlsCurvePreferences""",
    ),
    **_of(
        MapOf(str),
        """cpuManagerPolicyOptions evictionHard evictionMinimumReclaim evictionSoft evictionSoftGracePeriod
        kubeReserved qosReserved systemReserved topologyManagerPolicyOptions""",
    ),
    "authentication": {
        "x509": _of(str, "clientCAFile"),
        "webhook": {"enabled": bool, "cacheTTL": timedelta},
        "anonymous": _of(bool, "enabled"),
    },
    "authorization": {"mode": str, "webhook": _of(timedelta, "cacheAuthorizedTTL cacheUnauthorizedTTL")},
    "crashLoopBackOff": _of(timedelta, "maxContainerRestartPeriod"),
    "featureGates": MapOf(bool),
    "logging": _LOGGING,
    "memorySwap": _of(str, "swapBehavior"),
    "memoryThrottlingFactor": float,
    "staticPodURLHeader": MapOf(list),
    "tracing": {"endpoint": str, "samplingRatePerMillion": int},
    "userNamespaces": _of(int, "idsPerPod"),
}

_SYNCS = _of(timedelta, "syncPeriod minSyncPeriod")
_RULES = _SYNCS | _of(int, "masqueradeBit") | _of(bool, "masqueradeAll")

KUBE_PROXY: dict[str, Shape] = {
    **_of(str, "bindAddress clusterCIDR detectLocalMode healthzBindAddress hostnameOverride metricsBindAddress mode"),
    **_of(str, "portRange showHiddenMetricsForVersion"),
    **_of(bool, "bindAddressHardFail enableProfiling windowsRunAsService"),
    "clientConnection": _of(str, "kubeconfig acceptContentTypes contentType") | {"qps": float, "burst": int},
    "configSyncPeriod": timedelta,
    "conntrack": {
        **_of(int, "maxPerCore min"),
        **_of(bool, "tcpBeLiberal"),
        **_of(timedelta, "tcpEstablishedTimeout tcpCloseWaitTimeout udpTimeout udpStreamTimeout"),
    },
    "detectLocal": _of(str, "bridgeInterface interfaceNamePrefix"),
    "featureGates": MapOf(bool),
    "iptables": _RULES | _of(bool, "localhostNodePorts"),
    "ipvs": {
        **_SYNCS,
        **_of(timedelta, "tcpTimeout tcpFinTimeout udpTimeout"),
        "scheduler": str,
        "excludeCIDRs": list,
        "strictARP": bool,
    },
    "logging": _LOGGING,
    "nftables": _RULES,
    "nodePortAddresses": list,
    "oomScoreAdj": int,
    "winkernel": _of(str, "networkName sourceVip rootHnsEndpointName") | _of(bool, "enableDSR forwardHealthCheckVip"),
}
