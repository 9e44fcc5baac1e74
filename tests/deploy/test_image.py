"""The Dockerfile, built with buildah, and run as the chart runs it. It needs root, buildah and debootstrap."""

import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
import yaml

from labs.driver.commands import run
from labs.guest.debian import SUITE, bootstrap
from labs.guest.host import Cache
from slipway_operator.lab.install import cache_dir, install
from slipway_operator.lab.ports import free_port
from tests.deploy.helm import OWN_TEMPORAL, ROOT, TOOLS, env_of, pods, render

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PYTHON_PACKAGES = "python3,python3-venv,python-is-python3,ca-certificates"
AUTHORITIES = "/etc/ssl/certs/host.crt"
AS_A_POD = """
root=$1 user=$2
shift 2
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount --bind "$root/../data" "$root/data"
mount -t proc proc "$root/proc"
mount -t tmpfs tmpfs "$root/dev"
mkdir -m 1777 "$root/dev/shm"
mknod -m 666 "$root/dev/null" c 1 3
exec setpriv --no-new-privs chroot --userspec="$user:$user" "$root" env -i "$@"
"""


@pytest.fixture
def image(tmp_path):
    """The image's files and its settings. No registry is asked: Debian with its own Python stands in for the base."""
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        pytest.skip("needs root, buildah and debootstrap")
    with (cache := Cache(cache_dir() / "image")).locked():
        debian = cache.built("base", (SUITE, PYTHON_PACKAGES), lambda entry: bootstrap(entry, PYTHON_PACKAGES, None))
    storage = (f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run", "--storage-driver=vfs")

    def buildah(*argv):
        return run("buildah", *storage, *argv).strip()

    base = buildah("from", "scratch")
    buildah("add", base, debian / "root", "/")
    buildah("add", base, ssl.get_default_verify_paths().cafile, AUTHORITIES)  # For a package index behind a private CA.
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"--env=PIP_CERT={AUTHORITIES}", base)
    buildah("commit", "--rm", base, "localhost/python")
    stand_in = "--build-arg=PYTHON_IMAGE=localhost/python"
    buildah("build", "--isolation=chroot", "--pull-never", stand_in, "--tag=slipway", ROOT)
    settings = json.loads(buildah("inspect", "--type=image", "slipway"))["OCIv1"]["config"]
    Path(buildah("mount", buildah("from", "--pull-never", "slipway"))).rename(tmp_path / "root")
    shutil.rmtree(tmp_path / "storage")
    for folder in (tmp_path / "root/data", tmp_path / "data"):
        folder.mkdir()
        folder.chmod(0o777)
    yield tmp_path / "root", settings
    shutil.rmtree(tmp_path / "root")


def test_the_images_worker_and_the_charts_temporal_upgrade_the_lab(image, make_lab):
    root, settings = image
    lab = make_lab(worker=False, control_planes=1, workers=1)
    chart = pods(render(install(TOOLS), *OWN_TEMPORAL, "pythonImage=docker.io/library/python:3.13.7-slim-trixie"))
    worker, server = chart["slipway-worker"], chart["slipway-temporal"]

    def in_pod(pod, *argv, **variables):
        assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        env = [*settings["Env"], *(f"{name}={value}" for name, value in (env_of(pod) | variables).items())]
        user = str(pod["spec"]["securityContext"]["runAsUser"])
        return ["unshare", "--mount", "sh", "-ec", AS_A_POD, "sh", str(root), user, *env, *argv]

    assert run(*in_pod(worker, "id", "--user")).strip() == settings["User"]
    assert run(*in_pod(worker, "python", "--version")).startswith("Python 3.13.")
    assert "Read-only" in subprocess.run(in_pod(worker, "touch", "/tmp/x"), capture_output=True, text=True).stderr
    (packages,) = root.glob("opt/slipway/lib/*/site-packages")
    assert (packages / "slipway_operator/agent").is_dir() and not (packages / "slipway_operator/lab").exists()
    assert "upgrade" in run(*in_pod(worker, "slipway", "--help"))
    assert "ansible-playbook" in run(*in_pod(worker, "ansible-playbook", "--version"))

    account = root / "run/secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    (account / "token").write_text(
        yaml.safe_load(lab.home.kubeconfig("worker").read_text())["users"][0]["user"]["token"]
    )
    (account / "namespace").write_text("slipway-system")
    shutil.copyfile(lab.home.pki / "ca.crt", account / "ca.crt")
    shutil.copy(lab.home.settings.programs / "temporal", root / "usr/local/bin")

    # What a pod opens to its network listens on loopback here.
    port, health = free_port(), f"127.0.0.1:{free_port()}"
    arguments = [word.replace("0.0.0.0", "127.0.0.1") for word in server["spec"]["containers"][0]["args"]]
    reaching = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": lab.home.settings.ports.api,
        "TEMPORAL_ADDRESS": f"127.0.0.1:{port}",
        "SLIPWAY_HEALTH_ADDRESS": health,
        "SLIPWAY_METRICS_ADDRESS": f"127.0.0.1:{free_port()}",
        "SLIPWAY_RELEASE_URL": lab.env()["SLIPWAY_RELEASE_URL"],
    }
    try:
        ports = (f"--port={port}", f"--ui-port={free_port()}")
        lab.processes.start("own-temporal", in_pod(server, "temporal", *arguments, *ports))
        lab.processes.wait_ready("own-temporal", lambda: "Temporal UI" in lab.logs("own-temporal"))
        lab.processes.start("worker", in_pod(worker, *worker["spec"]["containers"][0]["command"], **reaching))
        lab.processes.wait_ready("worker", lambda: lab.answers(f"http://{health}/readyz"))
        done = lab.slipway(
            "upgrade", "--to", "v1.34.3", "--yes", "--wait", env={"TEMPORAL_ADDRESS": f"127.0.0.1:{port}"}
        )
        assert done.exit_code == 0, done.output
        assert {node["status"]["nodeInfo"]["kubeletVersion"] for node in lab.list("Node")} == {"v1.34.3"}
        assert "Read-only" not in lab.logs() + lab.logs("own-temporal")
        assert list(root.parent.glob("data/temporal-*.db"))
    finally:
        for name in ("worker", "own-temporal"):
            lab.processes.stop(name)
