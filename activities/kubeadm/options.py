"""The annotations that an Operation takes beyond those of every rollout."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from slipway_operator.activities.kubeadm.etcd import check_tags
from slipway_operator.activities.kubeadm.findings import CHECKS
from slipway_operator.activities.kubeadm.models import one_of
from slipway_operator.core.errors import did_you_mean
from slipway_operator.core.policy import Flag, Options, Url
from slipway_operator.core.selectors import SelectorText
from slipway_operator.core.text import Names

ROLL_BACK, REPORT_CERTIFICATES = "roll-back", "report-certificates"


def _findings(names: list[str]) -> list[str]:
    for check in (name.partition("/")[0] for name in names):
        if check not in CHECKS:
            raise ValueError(f"{check!r} is not one of {', '.join(CHECKS)}.{did_you_mean(check, CHECKS)}")
    return names


class KubeadmOptions(Options):
    PLANNED: ClassVar[frozenset[str]] = Options.PLANNED | {
        "via",
        "release_url",
        "binary_dir",
        "purpose",
        "release_ca",
        "backup_copy_dir",
        "drain_once",
        "control_plane_only",
        "selector",
    }
    ONCE_PLANNED: ClassVar[frozenset[str]] = frozenset({"kubeadm_config", "kubeadm_patches", "ignore_preflight_errors"})

    drain_once: Annotated[
        bool, Flag("Across several minors, drain each worker as seldom as the skew policy allows.")
    ] = False
    control_plane_only: Annotated[bool, Flag("Leave the workers for later.")] = False
    selector: Annotated[SelectorText, Flag("Only the nodes with these labels.", "SELECTOR", "-l")] = ""
    via: Annotated[Names, Flag("The releases for the minors in between. Default: the latest.", "VERSION,...")] = []
    release_url: Annotated[Url, Flag("Where binaries come from. Default: the worker's setting.", "URL")] = ""
    package_repository: Annotated[Url, Flag("A mirror of pkgs.k8s.io, with {minor} and {format} in it.", "URL")] = ""
    binary_dir: Annotated[
        str, Flag("Where nodes keep the binaries. Default: where systemd runs the kubelet.", "PATH")
    ] = Field(default="/usr/bin", pattern=r"^(/[\w.-]+)+$")
    kubeadm_config: Annotated[str, Flag("Holds an UpgradeConfiguration; in Slipway's namespace.", "CONFIGMAP")] = ""
    kubeadm_patches: Annotated[str, Flag("Holds kubeadm's patch files; in Slipway's namespace.", "CONFIGMAP")] = ""
    etcd_tag: Annotated[
        Names,
        AfterValidator(check_tags),
        Flag("The patch of etcd to use before its next minor, such as 3.5.32-0.", "TAG,..."),
    ] = []
    ignore_preflight_errors: Annotated[Names, Flag("Passed to kubeadm.", "CHECK,...")] = []
    ignore_findings: Annotated[
        Names, AfterValidator(_findings), Flag("Findings of Slipway's preflight to accept.", "NAME,...")
    ] = []
    release_ca: Annotated[str, Flag("Holds the mirror's CA; in Slipway's namespace.", "CONFIGMAP")] = ""
    backup_copy_dir: Annotated[str, Flag("A folder on the control planes that gets a copy of each backup.", "PATH")] = (
        Field(default="", pattern=r"^(/[\w.-]+)*$")
    )

    taking_snapshot: str = ""
    restored: bool = False
    """These two are Slipway's own marks, by which it tells that etcd was restored."""
    purpose: Annotated[str, one_of(ROLL_BACK, REPORT_CERTIFICATES)] = ""
    """Gives a custom workflow's command a meaning for which upstream's schema has no field."""
