"""Updates of the operating system's packages: how people ask for them, and what an agent does and reports."""

import re
from datetime import timedelta
from typing import Annotated, ClassVar

from slipway_operator.core.model import AfterValidator, BeforeValidator, Model
from slipway_operator.core.node_task import Action
from slipway_operator.core.text import Duration, split_list

ALL = "all"
SECURITY = "security"
KUBERNETES = ("kubeadm", "kubelet", "kubectl", "cri-tools", "kubernetes-cni")

# To apt, a last - means "remove" and a last + means "install". libstdc++ is a name all the same.
_NAME = re.compile(r"[A-Za-z0-9]([\w.+-]{0,126}([A-Za-z0-9]|\+\+))?(?<!\.deb)(?<!\.rpm)", re.ASCII)
_VERSION = re.compile(r"[0-9]([\w.+~^:-]{0,126}[A-Za-z0-9~])?(?<!\.deb)(?<!\.rpm)", re.ASCII)


def belongs_to_kubernetes(package: str) -> bool:
    """Fedora and Debian have names of their own, such as kubernetes1.34-kubeadm and kubernetes-client."""
    return package in KUBERNETES or bool(re.fullmatch(r"cri-tools[\d.]+|kubernetes[\d.]*(-.+)?", package))


def named_in(wanted: list[str]) -> dict[str, str]:
    """The packages that a request names, each with its version, which is empty for the newest."""
    return dict(word.partition("=")[::2] for word in wanted if word not in (ALL, SECURITY))


def _checked(words: list[str]) -> list[str]:
    """Sorted and without repeats, so that one request has one spelling."""
    seen: dict[str, str] = {}
    for word in words:
        name, equals, version = word.partition("=")
        if name.lower() in (ALL, SECURITY) and word != name.lower():
            raise ValueError(f"{word!r} is not a package. Write {name.lower()}")
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{word!r} is not a package's name. Give all, security, NAME or NAME=VERSION, separated by commas, "
                "with no pattern, path or option"
            )
        if equals and not _VERSION.fullmatch(version):
            raise ValueError(f"{word!r} has no exact version. Give one as apt or dnf shows it, as in {name}=1.2.3-1")
        if belongs_to_kubernetes(name.lower()):
            raise ValueError(f"{name} belongs to Kubernetes. Leave it out, and move it with `slipway upgrade --to`")
        if seen.setdefault(name, word) != word:
            raise ValueError(f"{name} is named twice, as {seen[name]} and as {word}. Keep one")
    return sorted(seen.values())


Wanted = Annotated[list[str], BeforeValidator(lambda value: split_list(value)), AfterValidator(_checked)]
"""A request: `all`, `security`, NAME or NAME=VERSION, as a list or separated by commas. Empty asks for nothing."""

Pins = dict[str, dict[str, str]]
"""For each system, the version that a package gets if the request updates it. A node that is past it is left there."""


class PackageChange(Model):
    name: str
    old: str = ""
    """Empty for a package that is new to the node."""
    new: str


class PackageUpdates(Model):
    """What a request comes to on one node."""

    system: str = ""
    """The distribution, its release and the architecture. Only nodes of one system can share versions."""
    changes: list[PackageChange] = []
    kept_back: list[str] = []
    """Packages whose update is left out: they are held, belong to Kubernetes, or need another package removed."""
    unchanged: dict[str, str] = {}
    """The versions of the packages that the request covers, leaves alone and has no pin for. Only a fetch gives it."""
    runtime: str = ""
    """What the Node will report as its containerRuntimeVersion, if that changes."""


class CheckPackages(Action):
    """Refreshes the indexes, and gives PackageUpdates. It downloads no package."""

    name: ClassVar[str] = "check-packages"

    wanted: Wanted

    def describe(self) -> str:
        return "check for package updates"


class FetchPackages(Action):
    """Downloads all that InstallPackages needs, and gives PackageUpdates. It changes no installed package."""

    name: ClassVar[str] = "fetch-packages"

    wanted: Wanted
    pins: Pins = {}

    def describe(self) -> str:
        return f"download packages: {', '.join(self.wanted)}"


class InstallPackages(Action):
    """Installs what the same resource's last FetchPackages left on the node, without the network."""

    name: ClassVar[str] = "install-packages"

    patience: Duration = timedelta(minutes=15)
    """How long a new container runtime may take to come up before the old one is put back."""

    def describe(self) -> str:
        return "install the packages"


class RestoreRuntime(Action):
    """Puts back the container runtime that the same resource's InstallPackages replaced."""

    name: ClassVar[str] = "restore-runtime"

    patience: Duration = timedelta(minutes=15)

    def describe(self) -> str:
        return "put back the old container runtime"
