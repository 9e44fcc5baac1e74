"""The files that this node's own kubeadm would write from a configuration. It writes them in a scratch folder."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

from slipway_operator.activities.kubeadm.certificates import DEFAULT_FOLDER
from slipway_operator.activities.kubeadm.cluster import mapping_in, yaml_of
from slipway_operator.agent import kubelet
from slipway_operator.agent.host import USUAL_PATH, Host
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.trial import pod_version
from slipway_operator.core.versions import Version

_ENDPOINT = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"
_NO_ENDPOINT = {"advertiseAddress": "192.0.2.1"}
"""Without an address kubeadm looks for a default route, which an offline node may lack. It is never used."""
_CLIENT_CA = ("authentication", "x509", "clientCAFile")
_SOCKET = "containerRuntimeEndpoint"


def certificates_dir(cluster: Json) -> str:
    return str(cluster.get("certificatesDir") or DEFAULT_FOLDER)


def write_patches(host: Host, folder: str, patches: Mapping[str, str]) -> None:
    """An earlier attempt may have left other patches in the folder."""
    names = {PurePosixPath(name).name: text for name, text in patches.items()}
    for file in host.path(folder).glob("*"):
        if file.name not in names:
            file.unlink()
    for name, text in names.items():
        # kubeadm drops a last line that has no line feed, if its length is a multiple of 4096.
        host.write(f"{folder}/{name}", text.removesuffix("\n").encode() + b"\n")


@dataclass(frozen=True)
class Renderer:
    work: Work
    kubeadm: str
    node: str
    cluster: Json
    """A ClusterConfiguration."""
    patches: Mapping[str, str]

    async def manifests(self, running: Mapping[str, Json]) -> dict[str, Json]:
        """The pods that would replace those `running`, by component, at the API server's present version."""
        api_server = running["kube-apiserver"]
        with self._scratch() as folder:
            self._configure(folder, _endpoint(api_server), self._cluster_of(running))
            for phase in (("control-plane", "all"), *([("etcd", "local")] if "etcd" in running else [])):
                await self._dry_run(folder, *phase)
            found = self._written(folder)
        if missing := running.keys() - found.keys():
            raise ActionFailed(f"kubeadm wrote no {min(missing)}.yaml")
        return found

    async def kubelet_config(self, shared: Json) -> Json:
        """What the ConfigMap's `shared` configuration comes to on this node."""
        with self._scratch() as folder:
            self._configure(folder, _NO_ENDPOINT, await self._cluster_for_kubelet(), shared)
            await self._dry_run(folder, "kubelet-start")
            found = self._written(folder).get("config")
        if not found:
            raise ActionFailed("kubeadm wrote no configuration for the kubelet")
        if dig(found, *_CLIENT_CA, default="").startswith(self.work.note_file("")):  # kubeadm's default.
            found["authentication"]["x509"]["clientCAFile"] = f"{certificates_dir(self.cluster)}/ca.crt"
        # kubeadm takes the runtime's socket from the node, and not from the configuration.
        own = mapping_in(kubelet.read_optional(self.work.host, kubelet.CONFIG))
        found.pop(_SOCKET, None)
        return found | ({_SOCKET: own[_SOCKET]} if _SOCKET in own else {})

    async def validate(self, running: Mapping[str, Json], *components: Json) -> None:
        """Unlike a dry run, this refuses unknown fields. A node with no control plane judges only the components."""
        with self._scratch() as folder:
            cluster = self._cluster_of(running) if "kube-apiserver" in running else await self._cluster_for_kubelet()
            self._configure(folder, _NO_ENDPOINT, cluster, *filter(None, components))
            await self._run("config", "validate", f"--config={folder}/init.yaml")

    async def certificates(
        self, running: Mapping[str, Json], phase: str, authority: str = ""
    ) -> dict[str, tuple[bytes, bytes]]:
        """Certificates and their keys, by stem. Unless the stem of a real `authority` is given, a throwaway signs."""
        host = self.work.host
        with self._scratch() as folder:
            out = host.path(f"{folder}/out")
            for name in (f"{authority}.crt", f"{authority}.key") if authority else ():
                (out / name).parent.mkdir(exist_ok=True)
                (out / name).symlink_to(f"{certificates_dir(self.cluster)}/{name}")
            cluster = self._cluster_of(running) | {"certificatesDir": f"{folder}/out"}
            if not authority and "encryptionAlgorithm" in cluster:
                cluster["encryptionAlgorithm"] = "ECDSA-P256"  # RSA keys take seconds to make.
            self._configure(folder, _endpoint(running["kube-apiserver"]), cluster)
            await self._run("init", "phase", "certs", phase, f"--config={folder}/init.yaml")
            return {
                str(file.relative_to(out).with_suffix("")): (file.read_bytes(), file.with_suffix(".key").read_bytes())
                for file in out.rglob("*.crt")
                if not file.is_symlink()
            }

    async def version(self) -> Version | None:
        return Version.find(await self.work.probe(self.kubeadm, "version", "-o", "short"))

    def _cluster_of(self, running: Mapping[str, Json]) -> Json:
        return self.cluster | {"kubernetesVersion": str(pod_version(running["kube-apiserver"]))}

    async def _cluster_for_kubelet(self) -> Json:
        """A worker node's kubeadm may be older than the cluster, so it gets only what a kubelet's defaults need."""
        return {key: self.cluster[key] for key in ("apiVersion", "networking") if key in self.cluster} | {
            "kind": "ClusterConfiguration",
            "kubernetesVersion": str(await self.version()),
            # kubeadm takes a worker node's lone ca.crt for an external CA, and then misses the other certificates.
            "certificatesDir": self.work.note_file("no-certificates"),
        }

    @contextmanager
    def _scratch(self) -> Iterator[str]:
        folder = self.work.note_file("render")
        shutil.rmtree(self.work.host.path(folder), ignore_errors=True)
        self.work.host.path(f"{folder}/out").mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(self.work.host.path(folder), ignore_errors=True)

    def _configure(self, folder: str, endpoint: Json, *documents: Json) -> None:
        host = self.work.host
        write_patches(host, f"{folder}/patches", self.patches)
        ours: Json = {
            "apiVersion": self.cluster["apiVersion"],
            "kind": "InitConfiguration",
            "localAPIEndpoint": endpoint,
            # Naming a socket keeps kubeadm from looking for one. No manifest mentions it.
            "nodeRegistration": {"name": self.node, "criSocket": "unix:///run/unused.sock"},
        }
        ours |= {"patches": {"directory": f"{folder}/patches"}} if self.patches else {}
        host.write(f"{folder}/init.yaml", yaml_of(ours, *documents).encode())

    async def _dry_run(self, folder: str, *phase: str) -> None:
        words = ("init", "phase", *phase, "--dry-run", f"--config={folder}/init.yaml")
        await self._run(*words, variables=[f"KUBEADM_INIT_DRYRUN_DIR={folder}/out"])

    async def _run(self, *words: str, variables: Sequence[str] = ()) -> None:
        # kubeadm copies its own *_proxy variables into manifests, and an upgrade will not have the agent's.
        await self.work.probe("env", "-i", f"PATH={USUAL_PATH}", *variables, self.kubeadm, *words)

    def _written(self, folder: str) -> dict[str, Json]:
        """Older releases write into a folder of their own in there."""
        files = self.work.host.path(f"{folder}/out").rglob("*.yaml")
        return {file.stem: mapping_in(file.read_text()) for file in files}


def _endpoint(api_server: Json) -> Json:
    """The API server's address, from the annotation in which an upgrade also finds it."""
    address, _, port = dig(api_server, "metadata", "annotations", _ENDPOINT, default="").rpartition(":")
    if not port.isdigit():
        raise ActionFailed(f"kube-apiserver.yaml lacks the annotation {_ENDPOINT}")
    return {"advertiseAddress": address.strip("[]"), "bindPort": int(port)}
