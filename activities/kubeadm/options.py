"""The annotations that an Operation takes beyond those of every rollout."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from slipway_operator.activities.kubeadm.etcd import check_tags
from slipway_operator.activities.kubeadm.findings import CHECKS
from slipway_operator.activities.kubeadm.models import one_of
from slipway_operator.core.errors import did_you_mean
from slipway_operator.core.policy import Options, Url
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

    via: Names = []
    """The patch releases to use for the minors in between."""
    drain_once: bool = False
    """Workers keep their kubelets through the minors in between, for as long as the skew policy allows."""
    control_plane_only: bool = False
    selector: SelectorText = ""
    """Only the nodes with these labels."""
    release_url: Url = ""
    binary_dir: str = Field(default="/usr/bin", pattern=r"^(/[\w.-]+)+$")
    package_repository: Url = ""
    """A mirror of pkgs.k8s.io, in which {minor} stands for v1.34 or the like, and {format} for deb or rpm."""
    kubeadm_config: str = ""
    """A ConfigMap in Slipway's namespace, whose one key holds an UpgradeConfiguration."""
    kubeadm_patches: str = ""
    """A ConfigMap in Slipway's namespace, whose keys are the files of a patches folder."""
    ignore_preflight_errors: Names = []
    release_ca: str = ""
    """A ConfigMap in Slipway's namespace, holding the certificates of the CA that signed the mirror's."""
    backup_copy_dir: str = Field(default="", pattern=r"^(/[\w.-]+)*$")
    """A folder on the control planes, such as a mounted share, that gets a copy of each backup."""
    etcd_tag: Annotated[Names, AfterValidator(check_tags)] = []
    """The image tags of the patches that etcd needs before its next minors."""
    ignore_findings: Annotated[Names, AfterValidator(_findings)] = []
    taking_snapshot: str = ""
    restored: bool = False
    """These two are Slipway's own marks, by which it tells that etcd was restored."""
    purpose: Annotated[str, one_of(ROLL_BACK, REPORT_CERTIFICATES)] = ""
    """Gives a custom workflow's command a meaning for which upstream's schema has no field."""
