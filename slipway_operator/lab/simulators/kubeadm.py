"""`kubeadm version`, `kubeadm upgrade` and the dry runs of its files, with the refusals of the real one."""

import asyncio
import json

import yaml

from slipway_operator.core.kinds import CONFIG_MAP, NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.machines.flags import Flags, parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Machine
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.simulators import _kubeadm_output as output
from slipway_operator.lab.simulators import _real_programs as real
from slipway_operator.lab.simulators import certificates, etcd, images, kubelet, static_pods
from slipway_operator.lab.simulators.utilities import ENVIRONMENT
from slipway_operator.lab.versions import Version, parse_version

ORDER = 2  # After the kubelet, whose flags it writes.
_CLEANED_IN = {"--container-runtime-endpoint": 34, "--pod-infra-container-image": 35}
_COMMON = ("--config", "--kubeconfig", "--v", "-v")
_UPGRADE_OPTIONS = (*_COMMON, "--ignore-preflight-errors", "--patches", "--skip-phases")
_UPGRADE_SWITCHES = ("--dry-run", "--certificate-renewal", "--etcd-upgrade")
_APPLY_SWITCHES = (
    "--yes",
    "-y",
    "--force",
    "-f",
    "--print-config",
    "--allow-experimental-upgrades",
    "--allow-release-candidate-upgrades",
)
_NODE_PHASES = {
    "preflight",
    "control-plane",
    "kubelet-config",
    "addon",
    "addon/coredns",
    "addon/kube-proxy",
    "post-upgrade",
}
_NOT_WITH_CONFIG = {"-f": "force"} | {
    f"--{name}": name for name in ("certificate-renewal", "etcd-upgrade", "force", "patches")
}
_APPLY_PHASES = _NODE_PHASES | {"upload-config", "upload-config/kubeadm", "upload-config/kubelet", "bootstrap-token"}
_ADDON_CONFIGS = {"kube-proxy": "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"}


def register(registry: Registry) -> None:
    registry.programs["kubeadm"] = _kubeadm
    registry.probes += ["kubeadm version", "kubeadm init phase .* --dry-run"]
    registry.probes += ["kubeadm upgrade (plan|node phase preflight)"]
    registry.probes += ["kubeadm config validate", "kubeadm init phase certs"]
    registry.files.append(_write_files)
    registry.on_populate.append(_initialise)
    registry.fault_kinds["addons-fail"] = "kubeadm upgrade fails at the addons, after it has uploaded its configuration"
    registry.fault_kinds["kubeadm-warns"] = "kubeadm's checks of a node pass, but warn with --output"
    registry.actions["external_etcd"] = external_etcd


def _write_files(machine: Machine) -> None:
    version = machine.first_version
    flags = ["--container-runtime-endpoint=unix:///run/containerd/containerd.sock"]
    flags += [f"--pod-infra-container-image={output.images_of(version)['pause']}"]
    _write_flags(machine, [flag for flag in flags if version.minor < _CLEANED_IN[flag.partition("=")[0]]])
    for component, text in output.manifests(machine, version, {}).items():
        machine.write(f"{static_pods.MANIFESTS}/{component}.yaml", text, 0o600)


def _write_flags(machine: Machine, flags: list[str]) -> None:
    machine.write(kubelet.FLAGS, f'KUBELET_KUBEADM_ARGS="{" ".join(flags)}"\n')


async def _initialise(world: World) -> None:
    if not world.machines:
        return
    version, first = parse_version(world.fleet.version), next(iter(world.machines.values()))
    await asyncio.gather(
        _upload(world, "kubeadm-config", "ClusterConfiguration", output.cluster_configuration({}, version)),
        _upload(world, "kubelet-config", "kubelet", first.path(kubelet.CONFIG).read_text()),
        *(_install_addon(world, name, version) for name in output.ADDONS),
    )


async def set_version(machine: Machine, version: Version) -> None:
    """As if somebody had upgraded this control plane by hand."""
    world = machine.world
    cluster = await _cluster(world)
    await static_pods.move_to(machine, output.manifests(machine, version, cluster))
    versions = set(map(static_pods.version_of, world.control_planes))
    await _upload(world, "kubeadm-config", "ClusterConfiguration", output.cluster_configuration(cluster, max(versions)))
    for name in output.ADDONS:
        await _install_addon(world, name, min(versions))


async def external_etcd(world: World) -> None:
    """As if etcd had been installed under systemd on the control planes. It still goes down with its machine."""
    version, endpoints = parse_version(world.fleet.version), list(map(etcd.url_of, world.control_planes))
    cluster = await _cluster(world) | {"etcd": {"external": {"endpoints": endpoints}}}
    await _upload(world, "kubeadm-config", "ClusterConfiguration", output.cluster_configuration(cluster, version))
    for machine in world.control_planes:
        machine.path(f"{static_pods.MANIFESTS}/etcd.yaml").unlink()
        await static_pods.move_to(machine, output.manifests(machine, version, cluster))


async def _upload(world: World, name: str, key: str, text: str) -> None:
    config_map = CONFIG_MAP.new(name, "kube-system") | {"data": {key: text}}
    await world.persist(lambda: world.kube.apply(CONFIG_MAP, config_map, manager="kubeadm"))


async def _download(world: World, name: str) -> Json | None:
    found = await world.persist(lambda: world.kube.get(CONFIG_MAP, name, "kube-system"))
    return found and found["data"]


async def _install_addon(world: World, name: str, version: Version) -> None:
    key = "config.conf" if name == "kube-proxy" else "config"
    await _upload(world, name, key, dig(await _download(world, name), key) or _ADDON_CONFIGS.get(name, ""))
    kind, workload = output.addon(name, version)
    await world.persist(lambda: world.kube.apply(kind, workload, manager="kubeadm"))


async def _cluster(world: World) -> Json:
    found = await _download(world, "kubeadm-config")
    if found is None:
        raise Exit('error: unable to fetch the kubeadm-config ConfigMap: configmaps "kubeadm-config" not found')
    return dict(yaml.safe_load(found["ClusterConfiguration"]))


async def _configured_version(call: Call) -> Version:
    return parse_version((await _cluster(call.world))["kubernetesVersion"])


async def _kubeadm(call: Call) -> None:
    match call.args:
        case ["version", *rest]:
            style = parse_flags(rest, options=["-o", "--output"]).value("-o", "--output")
            shown = {
                "short": str(call.version),
                "json": json.dumps({"clientVersion": {"gitVersion": str(call.version)}}),
            }
            call.print(shown.get(style, f'kubeadm version: &version.Info{{GitVersion:"{call.version}"}}'))
        case ["upgrade", "apply", *rest]:
            await _apply(
                call, parse_flags(rest, switches=_UPGRADE_SWITCHES + _APPLY_SWITCHES, options=_UPGRADE_OPTIONS)
            )
        case ["upgrade", "node", "phase", "addon", "kube-proxy", *rest]:
            flags = parse_flags(rest, switches=["--dry-run"], options=_COMMON)
            _check_inputs(call, flags, set())
            if not flags.on("--dry-run"):
                await _upgrade_addon(call, "kube-proxy", await _configured_version(call))
        case ["upgrade", "node", "phase", "preflight", *rest]:
            _check_inputs(call, parse_flags(rest, options=[*_COMMON, "--ignore-preflight-errors"]), set())
            if fault := call.world.faults.take("kubeadm-warns", call.machine.name):
                call.print(f"\t[WARNING SystemVerification]: {fault.output}")
        case ["upgrade", "plan", *rest]:
            flags = parse_flags(rest, options=[*_COMMON, "--ignore-preflight-errors"])
            await _check_health(call, flags)
        case ["init", "phase", "control-plane" | "etcd" as phase, "all" | "local", "--dry-run", *rest]:
            await _render(call, parse_flags(rest, options=_COMMON), of_etcd=phase == "etcd")
        case ["init", "phase", "kubelet-start", "--dry-run", *rest]:
            await _render_kubelet(call, parse_flags(rest, options=_COMMON))
        case ["init", "phase", "certs", which, *rest]:
            cluster = _document(call, parse_flags(rest, options=_COMMON), "ClusterConfiguration")
            certificates.kubeadm_init(call.machine, which, cluster)
        case ["config", "validate", *rest]:
            refusal = await real.validate(call.machine, _documents(call, parse_flags(rest, options=_COMMON)))
            raise Exit(refusal or "ok", 1 if refusal else 0)
        case ["upgrade", "node", *rest]:
            await _node(call, parse_flags(rest, switches=_UPGRADE_SWITCHES, options=_UPGRADE_OPTIONS))
        case ["config", "images", "list" | "pull" as verb, *rest]:
            flags = parse_flags(rest, options=_COMMON)
            _check_inputs(call, flags, set())
            images.kubeadm_images(call, verb, _document(call, flags, "ClusterConfiguration"))
        case ["certs", *rest]:
            await certificates.kubeadm_certs(call, rest)
        case _:
            raise Exit(f'error: unknown command "{" ".join(call.args)}" for "kubeadm"')


def _documents(call: Call, flags: Flags) -> list[Json]:
    text = call.machine.path(flags.value("--config")).read_text() if flags.value("--config") else ""
    return list(yaml.safe_load_all(text))


def _document(call: Call, flags: Flags, kind: str) -> Json:
    return next((each for each in _documents(call, flags) if dig(each, "kind") == kind), {})


async def _render(call: Call, flags: Flags, *, of_etcd: bool) -> None:
    cluster = _document(call, flags, "ClusterConfiguration")
    for component, text in output.manifests(call.machine, parse_version(cluster["kubernetesVersion"]), cluster).items():
        if (component == "etcd") == of_etcd:
            await _write_dry(call, flags, component, text, f"{component}.yaml")


async def _render_kubelet(call: Call, flags: Flags) -> None:
    text = yaml.safe_dump(_document(call, flags, "KubeletConfiguration"))
    await _write_dry(call, flags, "kubeletconfiguration", text, "config.yaml")


async def _write_dry(call: Call, flags: Flags, target: str, text: str, file: str) -> None:
    folder = ENVIRONMENT.get({}).get("KUBEADM_INIT_DRYRUN_DIR", "/etc/kubernetes/tmp")
    patches = dig(_document(call, flags, "InitConfiguration"), "patches", "directory", default="")
    call.machine.write(f"{folder}/{file}", await real.patched(call.machine, target, text, patches))


async def _check_health(call: Call, flags: Flags) -> None:
    ignored = {check.lower() for check in flags.items("--ignore-preflight-errors")}
    if not ignored & {"all", "createjob"} and not await _has_schedulable_node(call.world):
        raise Exit(
            '[ERROR CreateJob]: Job "upgrade-health-check" in the namespace "kube-system" did not complete in 15s'
        )


def _check_inputs(call: Call, flags: Flags, phases: set[str]) -> None:
    mixed = sorted({name for flag, name in _NOT_WITH_CONFIG.items() if flag in flags.given})
    if mixed and "--config" in flags.given:
        raise Exit(f"error: can not mix '--config' with arguments [{' '.join(mixed)}]")
    for phase in set(flags.items("--skip-phases")) - phases:
        raise Exit(f"error: invalid phase name: {phase}")
    if (config := flags.value("--config")) and not call.machine.path(config).is_file():
        raise Exit(f'error: unable to load config from file "{config}": no such file or directory')
    if (patches := flags.value("--patches")) and not call.machine.path(patches).is_dir():
        raise Exit(f'error: could not list patch files for path "{patches}": no such file or directory')


async def _apply(call: Call, flags: Flags) -> None:
    _check_inputs(call, flags, _APPLY_PHASES)
    if len(flags.words) != 1:
        raise Exit("error: missing one or more required arguments. Required arguments: [version]")
    try:
        target = parse_version(flags.words[0])
    except ValueError:
        raise Exit(f'error: could not parse "{flags.words[0]}" as version') from None
    if not call.machine.control_plane:
        raise Exit("error: failed to load admin kubeconfig: open /etc/kubernetes/admin.conf: no such file or directory")
    call.print("[upgrade/preflight] Running preflight checks")
    await _check_health(call, flags)
    _check_skew(call, await _configured_version(call), target, force=flags.on("--force", "-f"))
    if not flags.on("--yes", "-y", "--force", "-f", "--dry-run"):
        raise Exit("[upgrade] Are you sure you want to proceed? [y/N]: error: won't proceed; the user didn't answer")
    await call.world.pause()
    await _upgrade(call, flags, target, upload=True)
    if not flags.on("--dry-run"):
        call.print(f'[upgrade] SUCCESS! A control plane node of your cluster was upgraded to "{target}".')


def _check_skew(call: Call, current: Version, target: Version, *, force: bool) -> None:
    own, refusal = call.version or current, "error: the version argument is invalid: Specified version to upgrade to"
    if target.minor > current.minor + 1:
        raise Exit(f'{refusal} "{target}" is too high; kubeadm can upgrade only 1 minor version at a time')
    if target.minor < current.minor - 1:
        raise Exit(f'{refusal} "{target}" is too low; kubeadm can downgrade only 1 minor version at a time')
    if target.minor > own.minor or (target > own and not force):
        raise Exit(f'{refusal} "{target}" is higher than the kubeadm version "{own}". Upgrade kubeadm first')
    if own.minor > target.minor and not force:
        raise Exit(f"error: Kubeadm version {own} can only be used to upgrade to Kubernetes version 1.{own.minor}")


async def _has_schedulable_node(world: World) -> bool:
    query = {"fieldSelector": "spec.unschedulable=false", "limit": "1"}
    return bool(
        dig(await world.persist(lambda: world.kube.request("GET", f"/api/v1/{NODE.plural}", params=query)), "items")
    )


async def _node(call: Call, flags: Flags) -> None:
    _check_inputs(call, flags, _NODE_PHASES)
    if flags.words:
        raise Exit(f'error: unknown command "{flags.words[0]}" for "kubeadm upgrade node"')
    call.print('[upgrade] Reading configuration from the "kubeadm-config" ConfigMap in namespace "kube-system"...')
    target = await _configured_version(call)
    own = call.version or target
    if target.minor < own.minor - 1:
        raise Exit(f"error: this version of kubeadm only supports clusters with control plane >= 1.{own.minor - 1}.0")
    if own.minor < target.minor:
        raise Exit(f"error: kubeadm {own} is older than the cluster's version {target}. Upgrade kubeadm first")
    await _upgrade(call, flags, target, upload=False)


async def _upgrade(call: Call, flags: Flags, target: Version, *, upload: bool) -> None:
    machine, cluster = call.machine, await _cluster(call.world)
    configured = dig(_document(call, flags, "UpgradeConfiguration"), "apply" if upload else "node", default={})
    skipped = set(flags.items("--skip-phases") or configured.get("skipPhases", []))
    patches = flags.value("--patches") or dig(configured, "patches", "directory", default="")
    await call.world.pause()
    if flags.on("--dry-run"):
        call.print("[upgrade/successful] Finished dryrunning successfully!")
        return
    if machine.control_plane and "control-plane" not in skipped:
        call.print(f'[upgrade/control-plane] Upgrading your static Pod-hosted control plane to version "{target}"')
        if not machine.kubelet_up.is_set() and kubelet.service_of(machine).state != "active":
            raise Exit("error: static Pod hash for component kube-apiserver did not change after 5m0s")
        if flags.value("--certificate-renewal") != "false" and configured.get("certificateRenewal", True):
            certificates.renew(machine, certificates.NAMES)
        manifests = output.manifests(machine, target, cluster)
        if not configured.get("etcdUpgrade", True):
            manifests.pop("etcd", None)
        manifests = {name: await real.patched(machine, name, text, patches) for name, text in manifests.items()}
        await static_pods.move_to(machine, manifests)
    if upload and not skipped & {"upload-config", "upload-config/kubeadm"}:
        await _upload(
            call.world, "kubeadm-config", "ClusterConfiguration", output.cluster_configuration(cluster, target)
        )
    if "kubelet-config" not in skipped:
        shared = dig(await _download(call.world, "kubelet-config"), "kubelet")
        shared = await real.patched(machine, "kubeletconfiguration", shared, patches)
        machine.write(kubelet.CONFIG, f"{shared}# Written by kubeadm {call.version}\n")
        call.print("[upgrade/kubelet-config] The kubelet configuration for this node was successfully upgraded!")
    for name in output.ADDONS:
        if not skipped & {"addon", f"addon/{name}"}:
            await _upgrade_addon(call, name, target)
    _clean_flags(machine, call.version or target)


def _clean_flags(machine: Machine, own: Version) -> None:
    flags = machine.path(kubelet.FLAGS).read_text().partition("=")[2].strip().strip('"').split()
    if own == (1, 35, 0) and not flags:
        raise Exit(f'error: error execution phase post-upgrade: no flags found in file "{kubelet.FLAGS}"')
    kept = [flag for flag in flags if _CLEANED_IN.get(flag.partition("=")[0]) != own.minor]
    if kept != flags:
        _write_flags(machine, kept)


async def _upgrade_addon(call: Call, name: str, target: Version) -> None:
    world, skipping = call.world, f"[upgrade/addon] Skipping the addon/{name} phase."
    if not call.machine.control_plane:
        call.print(f"{skipping} Not a control plane node.")
        return
    disabled = dig(await _cluster(world), output.ADDONS[name], "disabled") or not await _download(world, name)
    if disabled and call.version != (1, 32, 0):
        call.print(f"{skipping} The addon is disabled.")
    elif any(static_pods.version_of(each) != target for each in world.control_planes):
        call.print("[upgrade/addon] Skipping upgrade of addons because control plane instances have not been upgraded")
    elif world.faults.take("addons-fail", call.machine.name, [name]):
        raise Exit(f"error: error execution phase addon/{name}: the server was unable to return a response in time")
    else:
        await _install_addon(world, name, target)
        call.print(f"[addons] Applied essential addon: {name}")
