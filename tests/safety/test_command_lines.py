"""The real kubeadm judges what Slipway builds. With --help it parses the flags and does nothing else."""

import itertools
import re
import subprocess

import pytest

from slipway_operator.activities.kubeadm.actions import KubeadmUpgrade, Preflight, RenewCertificate
from slipway_operator.activities.kubeadm.cluster import Images
from slipway_operator.activities.kubeadm.models import CERTIFICATES
from slipway_operator.lab.install import install

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def kubeadm():
    program = install() / "kubeadm"
    return lambda *words: subprocess.run([program, *words], capture_output=True, text=True, timeout=120)


def command_lines():
    """For each subcommand, every flag that it can get."""
    lines = [
        ["kubeadm", "version", "-o", "short"],
        *(Images.argv("kubeadm", verb, "/absent") for verb in ("list", "pull")),
        *(RenewCertificate(certificates=[], certificates_dir="/absent").renewal(name) for name in CERTIFICATES),
    ]
    for which, config in itertools.product([{"apply": "v1.34.3"}, {}, {"only_kube_proxy": True}], ["", "text"]):
        some = {"skip_kube_proxy": "only_kube_proxy" not in which, "config": config, **which}
        action = KubeadmUpgrade(dry_run=True, patches={"etcd.yaml": ""}, ignore_preflight_errors=["Swap"], **some)
        lines.append(action.argv("/absent", "/absent", renewal="only_kube_proxy" in which))
    for applies in (True, False):
        checks = Preflight(applies=applies, next_version="v1.34.3", config="{}", ignore_preflight_errors=["Swap"])
        lines += checks.kubeadm_checks("kubeadm", "/absent")
    return [line[1:] for line in lines]


@pytest.mark.parametrize("words", command_lines(), ids=" ".join)
def test_the_real_kubeadm_accepts(kubeadm, words):
    done = kubeadm(*words, "--help")
    assert done.returncode == 0, done.stderr
    # An unknown subcommand would show its parent's help instead.
    path = " ".join(itertools.takewhile(lambda word: not re.match(r"-|v\d", word), words))
    assert f"Usage:\n  kubeadm {path} " in done.stdout
    flags = {word.partition("=")[0] for word in words}
    assert "--config" not in flags or not flags & {"--patches", "--certificate-renewal"}


def test_help_does_not_hide_an_unknown_flag(kubeadm):
    assert "unknown flag: --no-such" in kubeadm("version", "--no-such", "--help").stderr


def test_the_real_kubeadm_lists_the_images_that_the_plan_names(kubeadm, tmp_path):
    cluster = {
        "apiVersion": "kubeadm.k8s.io/v1beta2",  # It refuses this one, as v1.37 does v1beta3.
        "imageRepository": "mirror.example/k8s",
        "dns": {"imageRepository": "dns.example", "imageTag": "v9"},
        "apiServer": {"extraArgs": [{"name": "token", "value": "secret"}]},
    }
    images = Images.of(cluster, "kind: UpgradeConfiguration\napply: {etcdUpgrade: false}")
    (tmp_path / "config").write_text(images.config_file("v1.34.3"))
    done = kubeadm(*images.argv("", "list", tmp_path / "config")[1:])
    needed = images.needed(done.stderr + done.stdout, control_plane=True)
    planned = [re.split("[ ,]", line)[0] for line in images.describe("v1.34.3")]
    assert sorted(re.sub("pause:.*", "pause", image) for image in needed) == sorted(planned)
    assert len(needed) == 6
    assert len(images.needed(done.stdout, control_plane=False)) == 2
    assert "secret" not in images.model_dump_json()
