"""What an agent does for a kubeadm Operation, and the kubeadm command lines that this takes."""

import ssl
from datetime import timedelta
from typing import Annotated, ClassVar

from slipway_operator.activities.kubeadm.certificates import DEFAULT_FOLDER, DEFAULT_HOURS
from slipway_operator.activities.kubeadm.cluster import Images, upgrade_configuration
from slipway_operator.activities.kubeadm.rules import Trait, has
from slipway_operator.core.model import Json, stored_as
from slipway_operator.core.node_task import Action
from slipway_operator.core.objects import dig
from slipway_operator.core.text import Duration
from slipway_operator.core.versions import Version

RELEASED = ("kubeadm", "kubelet", "kubectl")
UPSTREAM_RELEASES = "https://dl.k8s.io/release"


class WithBinaries(Action):
    binary_dir: str = "/usr/bin"
    follow_systemd: bool = False
    """Nobody named the folder, so it is the one from which systemd runs this node's kubelet."""

    def binary(self, name: str) -> str:
        return f"{self.binary_dir}/{name}"


class FromMirror(WithBinaries):
    release_url: str = ""
    """Empty when the binaries are on the node already."""
    release_ca: str = ""
    use_packages: bool = False
    """Where apt or dnf installed the kubelet, it installs the new one too."""
    package_repository: str = ""


class WithCertificates(WithBinaries):
    certificates_dir: str = DEFAULT_FOLDER
    validity_hours: int = DEFAULT_HOURS

    @property
    def validity(self) -> timedelta:
        """How long kubeadm makes a certificate last."""
        return timedelta(hours=self.validity_hours)

    def renewal(self, certificate: str) -> list[str]:
        elsewhere = [] if self.certificates_dir == DEFAULT_FOLDER else [f"--cert-dir={self.certificates_dir}"]
        return [self.binary("kubeadm"), "certs", "renew", certificate, *elsewhere]


class WithKubeadmOptions(WithBinaries):
    config: str = ""
    patches: dict[str, str] = {}
    ignore_preflight_errors: list[str] = []

    def configured(self, command: str, field: str) -> list[str]:
        """A list in the UpgradeConfiguration's section for `apply` or `node`."""
        return list(dig(upgrade_configuration(self.config), command, field, default=[]))


class Preflight(FromMirror, WithKubeadmOptions):
    name: ClassVar[str] = "preflight"

    versions: list[str] = []
    """The releases to fetch and check."""
    images: Images = Images()
    certificates_dir: str = DEFAULT_FOLDER
    node: str = ""
    control_plane: bool = False
    ignored: list[str] = []
    planned_steps: Annotated[list[str], stored_as("itinerary")] = []
    """The steps that the plan has for this node's agent."""
    next_version: str = ""
    """The release that the stages after this preflight install. The plans of 0.1.0 name none."""
    etcd_patches: dict[str, str] = {}
    """For each release, the tag to which the plan brings etcd just before that release."""
    applies: bool = False
    """This node will run `kubeadm upgrade apply`."""
    cluster_config: Json = {}
    kubelet_config: Json = {}
    """What kubeadm's two ConfigMaps hold. They are read for each attempt, and never stored in a plan."""

    def describe(self) -> str:
        return "preflight"

    @property
    def ignored_errors(self) -> set[str]:
        """Until `apply` has run, kubeadm pulls images for the old release, which the upgrade has no use for."""
        configured = self.configured("apply" if self.applies else "node", "ignorePreflightErrors")
        names = {*self.ignore_preflight_errors, *configured}
        return {"all"} if "all" in map(str.lower, names) else names | {"ImagePull"}

    def kubeadm_checks(self, kubeadm: str, config_file: str) -> list[list[str]]:
        """Commands that run only the checks with which an upgrade begins. `plan` leaves out the node's checks."""
        commands = [["plan", self.next_version]] if self.applies else []
        if has(Version.parse(self.next_version), Trait.VERIFIES_SYSTEM):
            commands.append(["node", "phase", "preflight", *([f"--config={config_file}"] if self.config else [])])
        ignoring = f"--ignore-preflight-errors={','.join(sorted(self.ignored_errors))}"
        return [[kubeadm, "upgrade", *words, ignoring] for words in commands]


class BackUp(Action):
    name: ClassVar[str] = "back-up"

    version: str
    etcd: bool = False
    certificates_dir: str = DEFAULT_FOLDER
    copy_to: str = ""
    keep: int = 0
    """How many backups the node keeps. The plans and the agents of earlier releases know none of the rest."""
    folder: str = ""
    """Its name, which the backups of all control planes share."""
    snapshot_on: str = ""
    """The node that takes the snapshot which belongs to it."""

    def describe(self) -> str:
        return f"back up {'etcd, ' if self.etcd else ''}the PKI and the manifests"


class UpgradeEtcd(Action):
    name: ClassVar[str] = "upgrade-etcd"

    tag: str
    certificates_dir: str = DEFAULT_FOLDER
    pull: bool = True
    patience: Duration = timedelta(minutes=5)
    """How long the new member may take to come up before the old one is put back. kubeadm waits as long."""
    excused: list[str] = []
    """The members that a person has agreed to do without."""
    without_image: bool = False
    """A person has agreed that the image need not be on the node beforehand."""

    def describe(self) -> str:
        return f"upgrade etcd to {self.tag}"


class SwitchControlPlane(Action):
    name: ClassVar[str] = "switch-control-plane"

    version: str
    on_trial: bool = False
    """Without it, this goes back."""
    node: str = ""
    pull: bool = True
    patience: Duration = timedelta(minutes=5)
    """How long each component may take to come up before all are put back."""
    without_images: bool = False
    """A person has agreed that the images need not be on the node beforehand."""

    def describe(self) -> str:
        if self.on_trial:
            return f"put the control plane on trial at {self.version}"
        return f"put the control plane back to {self.version}"


class RestoreKubeadm(WithBinaries):
    name: ClassVar[str] = "restore-kubeadm"

    version: str
    """A kubeadm that is no newer than this stays."""

    def describe(self) -> str:
        return "put back the kept kubeadm"


class Install(FromMirror):
    version: str


class InstallKubeadm(Install):
    name: ClassVar[str] = "install-kubeadm"

    def describe(self) -> str:
        return f"{'install' if self.release_url else 'check for'} kubeadm {self.version}".rstrip()


class UpgradeKubelet(Install):
    name: ClassVar[str] = "upgrade-kubelet"

    patience: Duration = timedelta(minutes=15)
    """How long the new kubelet may take to come up before the old one is put back."""

    def describe(self) -> str:
        return f"upgrade kubelet and kubectl to {self.version}"


class FindKeptKubelet(Action):
    name: ClassVar[str] = "find-kept-kubelet"

    version: str

    def describe(self) -> str:
        return f"look for the kept kubelet {self.version}"


class RestoreKubelet(WithBinaries):
    name: ClassVar[str] = "restore-kubelet"

    version: str
    patience: Duration = timedelta(minutes=15)

    def describe(self) -> str:
        return f"put back the kept kubelet {self.version}"


class KubeadmUpgrade(WithKubeadmOptions, WithCertificates):
    name: ClassVar[str] = "kubeadm-upgrade"

    apply: str = ""
    """The version for `upgrade apply`. Without it, this is `upgrade node`."""
    only_kube_proxy: bool = False
    skip_kube_proxy: bool = False
    skip_phases: list[str] = []
    """The phases of the addons that this cluster does without."""
    dry_run: bool = False

    @property
    def section(self) -> str:
        """The section of the UpgradeConfiguration that this command reads."""
        return "apply" if self.apply else "node"

    @property
    def renews(self) -> bool:
        return dig(upgrade_configuration(self.config), self.section, "certificateRenewal") is not False

    def words(self) -> list[str]:
        if self.only_kube_proxy:
            return ["upgrade", "node", "phase", "addon", "kube-proxy"]
        return ["upgrade", "apply", self.apply] if self.apply else ["upgrade", "node"]

    def describe(self) -> str:
        return " ".join(["kubeadm", *self.words()])

    def argv(self, config_file: str, patches_dir: str, *, renewal: bool = True) -> list[str]:
        """kubeadm refuses --patches and --certificate-renewal beside --config, so a config must say those itself."""
        whole = not self.only_kube_proxy
        ours = [*self.skip_phases, *(["addon/kube-proxy"] if self.skip_kube_proxy else [])]
        # The flag replaces the config's list.
        skipped = dict.fromkeys([*self.configured(self.section, "skipPhases"), *ours])
        flags = {
            "--yes": self.apply,
            "--dry-run": self.dry_run,
            f"--skip-phases={','.join(skipped)}": ours,
            f"--config={config_file}": self.config,
            "--certificate-renewal=false": not renewal and not self.config,
            f"--patches={patches_dir}": whole and self.patches and not self.config,
            f"--ignore-preflight-errors={','.join(self.ignore_preflight_errors)}": whole
            and self.ignore_preflight_errors,
        }
        return [self.binary("kubeadm"), *self.words(), *(flag for flag, wanted in flags.items() if wanted)]


class RenewCertificate(WithCertificates):
    name: ClassVar[str] = "renew-certificates"

    certificates: list[str]

    def describe(self) -> str:
        return f"kubeadm certs renew {', '.join(self.certificates)}"


class ReadCertificates(Action):
    name: ClassVar[str] = "read-certificates"

    certificates_dir: str = DEFAULT_FOLDER

    def describe(self) -> str:
        return "read the certificates"


class CheckKubeadm(WithBinaries):
    name: ClassVar[str] = "check-kubeadm"

    def describe(self) -> str:
        return "kubeadm version"


class Rehearse(Action):
    """Upstream's pass, fail and wait commands, for trying out a custom workflow."""

    name: ClassVar[str] = "rehearse"

    seconds: int = 0
    fail: bool = False

    def describe(self) -> str:
        return "fail" if self.fail else f"wait {self.seconds}s" if self.seconds else "pass"


def trusting(ca: str) -> ssl.SSLContext | bool:
    """For aiohttp's `ssl`. From 3.13, Python refuses a CA without a keyUsage, as openssl makes by default."""
    if not ca:
        return True
    context = ssl.create_default_context(cadata=ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
