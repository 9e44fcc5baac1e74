"""The agent's own actions, with the real package managers in a scratch root."""

import fcntl
import re
import shutil
import struct
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest

from slipway_operator.activities.kubeadm.actions import (
    InstallKubeadm,
    Preflight,
    RestoreKubeadm,
    RestoreKubelet,
    UpgradeKubelet,
)
from slipway_operator.activities.kubeadm.cluster import Images
from slipway_operator.agent.checks.installation import check_installation
from slipway_operator.agent.handlers import perform
from slipway_operator.agent.packages import manager, signing_keys
from slipway_operator.core.node_task import NodeTaskSpec
from tests.kubeadm.package_repositories import DROP_IN, LOOPBACK, README, SETTINGS, TAP, UNIT, Debs, Rpms
from tests.kubeadm.scratch_node import Mirror, ScratchNode, why_no_scratch_node

pytestmark = pytest.mark.e2e

OLD, NEW = "1.33.5", "1.34.3"
OWNER = uuid.uuid4()
SOURCE = {"follow_systemd": True, "use_packages": True, "release_url": "http://127.0.0.1:1"}


class Exported(NamedTuple):
    binary: bytes
    armoured: bytes


class Keys(NamedTuple):
    home: str
    fingerprint: str
    expired: Exported
    """The key that signs the repositories, as it was before its life was extended."""
    stranger: Exported


@pytest.fixture(scope="module")
def keys():
    if why := why_no_scratch_node() or ("" if shutil.which("gpg") else "gpg is not installed"):
        pytest.skip(why)
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too long for the agent's socket.

        def gpg(*arguments):
            argv = ["gpg", f"--homedir={home}", "--batch", "--yes", "--passphrase=", *arguments]
            return subprocess.run(argv, check=True, capture_output=True).stdout

        def make(name, *life):
            gpg("--faked-system-time=20240101T000000", "--quick-generate-key", name, "rsa2048", "sign", *life)
            fingerprint = re.search(rb"fpr:+(\w+)", gpg("--list-keys", "--with-colons", name))[1].decode()
            return fingerprint, Exported(gpg("--export", name), gpg("--export", "--armor", name))

        other, stranger = make("stranger", "never")
        gpg("--delete-secret-and-public-key", other)
        fingerprint, expired = make("packages", "1y")
        gpg("--faked-system-time=20240601T000000", "--quick-set-expire", fingerprint, "never")
        yield Keys(home, fingerprint, expired, stranger)
        subprocess.run(["gpgconf", f"--homedir={home}", "--kill", "gpg-agent"], check=True)


@pytest.fixture(scope="module", params=[Debs, Rpms], ids=["apt", "dnf"])
def packages(request, keys, tmp_path_factory):
    if missing := [name for name in request.param.programs if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    return request.param(tmp_path_factory.mktemp("packages"), keys.home)


@pytest.fixture
def mirror(packages):
    mirror = Mirror(packages.folder)
    yield mirror
    mirror.close()


@pytest.fixture
def node(packages, mirror, tmp_path):
    node = ScratchNode(tmp_path)
    try:
        packages.install_on(node, mirror.url)
        node.host.path("/var/log/scripts-called-systemctl").unlink()
        node.host.write("/var/lib/kubelet/config.yaml", f"healthzPort: {mirror.port}".encode())
        node.host.write("/etc/default/kubelet", b"KUBELET_EXTRA_ARGS=--v=2\n")
        yield node
    finally:
        node.close()


async def do(node, action, attempt=1, tell=lambda _: None):
    step = f"{OWNER}-{action.name}"
    spec = NodeTaskSpec(node_name="n", action=action.name, arguments=action.wire(), step=step, attempt=attempt)
    return await perform(node.host, spec, tell)


def findings(status):
    assert status.message == "", status.output
    return {(each["subject"], each.get("blocking", True)): each["text"] for each in status.result["findings"]}


@contextmanager
def locked(node, file):
    with node.host.path(file).open("a") as lock:
        fcntl.fcntl(lock, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        yield lock


def preflight(**source):
    return Preflight(**SOURCE | source, node="n", versions=[f"v{NEW}"], images=Images.of({}, ""))


only_apt = pytest.mark.parametrize("packages", [Debs], ids=["apt"], indirect=True)


async def test_an_upgrade_a_revert_a_retry_and_a_rollback_need_no_network_and_keep_the_holds(packages, mirror, node):
    sources = node.host.path(packages.source_file)
    before = sources.read_text()
    staged = await do(node, preflight())
    assert (staged.message, staged.result) == ("", {"findings": []}), staged.output
    assert (packages.versions(node), sources.read_text()) == ([OLD] * 3, before)
    mirror.server.is_down = True

    assert (await do(node, InstallKubeadm(**SOURCE, version=f"v{NEW}"))).message == ""
    assert (packages.versions(node), node.restarts) == ([NEW, OLD, OLD], [])

    node.broken_kubelet, upgrade = f"v{NEW}", UpgradeKubelet(**SOURCE, version=f"v{NEW}")
    reverted = await do(node, upgrade)
    assert reverted.message.endswith(f"v{OLD} was put back with its files, and is running"), reverted.output
    assert (packages.versions(node), sources.read_text()) == ([NEW, OLD, OLD], before)

    node.broken_kubelet = None
    assert (await do(node, upgrade, attempt=2)).message == ""
    assert (packages.versions(node), sources.read_text()) == ([NEW] * 3, before.replace("v1.33", "v1.34"))
    assert node.host.path("/etc/default/kubelet").read_text() == "KUBELET_EXTRA_ARGS=--v=2\n"
    mirror.server.is_down = False
    packages.assert_held(node)

    mirror.server.is_down = True
    assert (await do(node, RestoreKubelet(follow_systemd=True, version=f"v{OLD}"))).message == ""
    assert packages.versions(node) == [NEW, OLD, OLD]
    assert node.restarts == [f"v{NEW}", f"v{OLD}"] * 2
    assert not node.host.path("/var/log/scripts-called-systemctl").exists()


async def test_the_way_back_returns_kubeadms_package_and_its_source(packages, mirror, node):
    sources = node.host.path(packages.source_file)
    before = sources.read_text()
    assert (await do(node, preflight())).message == ""
    node.host.write("/etc/kubernetes/manifests/kube-apiserver.yaml", b"{}")
    mirror.server.is_down = True
    assert (await do(node, InstallKubeadm(**SOURCE, version=f"v{NEW}"))).message == ""
    restored = await do(node, RestoreKubeadm(follow_systemd=True, version=f"v{OLD}"))
    assert (restored.message, packages.versions(node), sources.read_text()) == ("", [OLD] * 3, before), restored.output
    mirror.server.is_down = False
    packages.assert_held(node)


async def test_a_mirror_is_used_a_new_key_is_refused_and_plain_binaries_draw_a_warning(packages, keys, mirror, node):
    sources = node.host.path(packages.source_file)
    sources.write_text(sources.read_text().replace(mirror.url, f"{mirror.url}/gone"))
    refused = await do(node, preflight())
    assert f"cannot get v{NEW} from {mirror.url}/gone/core:/stable:/v1.34/" in refused.message
    assert "slipway.dev/package-repository" in refused.message

    ours = preflight(package_repository=mirror.url + "/core:/stable:/{minor}/{format}")
    assert (await do(node, ours)).result == {"findings": []}

    shutil.rmtree(node.host.path("/var/lib/slipway/releases"))
    keyring = packages.trust_only(node, keys.stranger)
    refused = await do(node, ours)
    assert f"missing from {keyring}" in refused.message, refused.output
    assert f"{mirror.url}{packages.key_path('v1.34')}" in refused.message.partition("run on the node: ")[2]

    (warning,) = (await do(node, Preflight(node="n"))).result["findings"]
    assert warning["text"].startswith("The package kubelet owns /usr/bin/kubelet on n")
    assert (warning["blocking"], packages.versions(node)) == (False, [OLD] * 3)


async def test_a_node_as_people_keep_it_is_upgraded_with_no_hand_work_and_loses_nothing(packages, keys, mirror, node):
    """Its key has expired, it has only a proxy, its packages are pinned and edited, and their lock is taken."""
    host, told = node.host, []
    keyring = packages.trust_only(node, keys.expired)
    mirror.server.instead[packages.key_path("v1.33")] = keys.expired.armoured
    mirror.server.instead[packages.key_path("v1.34")] = keys.expired.armoured
    mirror.server.instead[packages.key_path("v1.36")] = keys.stranger.armoured + served_key(packages)
    mirror.server.proxy_login = "me:s3cret"
    proxy = f"http://me:s3cret@127.0.0.1:{mirror.port}"
    host.write("/etc/environment", f'export HTTP_PROXY="{proxy}"\n'.encode())
    packages.pin(node)
    for file in (DROP_IN, LOOPBACK, TAP):
        host.write(file, b"mine\n", 0o700)
    host.path(README).unlink()
    host.path(UNIT).chmod(0o600)
    sources = host.path(packages.source_file).read_text()

    def assert_edits_kept(version):
        assert [host.path(file).read_text() for file in (DROP_IN, SETTINGS, UNIT)] == [
            "mine\n",
            "KUBELET_EXTRA_ARGS=--v=2\n",
            f"# {version}\n",
        ]
        assert (host.path(README).exists(), host.path(UNIT).stat().st_mode & 0o777) == (False, 0o600)

    async def do_while_locked(action):
        def release(text):
            told.append(text)
            if "lock" in text:
                lock.close()

        with locked(node, packages.lock_file(node)) as lock:
            return await do(node, action, tell=release)

    found = findings(await do_while_locked(preflight()))
    assert found.keys() == {("n/edits", False), ("n/programs", False), ("n/key", False)}
    assert f"changed or removed {DROP_IN} on n" in found["n/edits", False]
    assert f"replace {LOOPBACK}, {TAP} on n" in found["n/programs", False]
    assert f"{keys.fingerprint} in {keyring}" in found["n/key", False]
    assert (host.path(packages.source_file).read_text(), packages.holds(node)) == (sources, packages.pins(OLD, "1.6"))

    installed = await do_while_locked(InstallKubeadm(**SOURCE, version=f"v{NEW}"))
    assert f"Renewed the signing key {keys.fingerprint}" in installed.output, installed
    assert told.count(f"another program to release the lock {packages.lock_file(node)}") == 2
    assert (await do(node, UpgradeKubelet(**SOURCE, version=f"v{NEW}"))).message == ""
    assert (packages.versions(node), packages.holds(node)) == ([NEW] * 3, packages.pins(NEW, "1.7"))
    assert_edits_kept(NEW)
    assert host.path(LOOPBACK).read_text() == "# 1.7.1\n"
    stored = [file.read_bytes() for file in host.path("/var/lib/slipway").rglob("*") if file.is_file()]
    assert "s3cret" not in f"{node.commands} {stored}"
    mirror.server.proxy_login, mirror.server.instead = "", {}
    packages.assert_works_and_is_pinned(node)

    assert (await do(node, RestoreKubelet(follow_systemd=True, version=f"v{OLD}"))).message == ""
    assert (packages.holds(node), host.path(packages.source_file).read_text()) == (packages.pins(OLD, "1.7"), sources)
    assert_edits_kept(OLD)
    assert [host.path(file).read_text() for file in (LOOPBACK, TAP)] == ["mine\n"] * 2


def served_key(packages):
    return (packages.folder / packages.key_path("v1.34")[1:]).read_bytes()


@only_apt
async def test_an_expired_key_is_renewed_in_whichever_form_apt_has_it(packages, keys, mirror, node):
    host, url = node.host, f"{mirror.url}/core:/stable:/v1.33/deb/"
    inline = "".join(f" {line or '.'}\n" for line in keys.expired.armoured.decode().splitlines())
    stanza = f"Types: deb\nURIs: {url}\nSuites: /\nSigned-By:"
    forms = [
        {"sources.list.d/k8s.sources": f"{stanza}\n{inline}".encode()},
        {"sources.list.d/k8s.sources": f"{stanza} /etc/apt/k.asc\n".encode(), "k.asc": keys.expired.armoured},
        {"sources.list.d/k8s.list": f"deb {url} /\n".encode(), "trusted.gpg.d/k.gpg": keys.expired.binary},
    ]
    host.path(packages.source_file).unlink()
    for attempt, files in enumerate(forms, 1):
        for name, content in files.items():
            host.write(f"/etc/apt/{name}", content, 0o644)
        shutil.rmtree(host.path("/var/lib/slipway/releases"), ignore_errors=True)
        shutil.rmtree(host.path("/var/lib/apt/lists"))
        assert (await do(node, InstallKubeadm(**SOURCE, version=f"v{NEW}"), attempt)).message == ""
        node.run("apt-get", "update", "--error-on=any")
        for name in files:
            host.path(f"/etc/apt/{name}").unlink()


@only_apt
async def test_only_a_newer_copy_of_the_same_key_enters_a_keyring(packages, keys):
    (old,), (new,), (stranger,) = map(
        signing_keys.keys_in, (keys.expired.binary, served_key(packages), keys.stranger.binary)
    )
    assert old.fingerprint == new.fingerprint == keys.fingerprint
    assert signing_keys.renewed(stranger.packets + old.packets, [new]) == stranger.packets + new.packets
    assert signing_keys.renewed(new.packets, [old, stranger]) == new.packets
    revocation = Path(keys.home, "openpgp-revocs.d", f"{keys.fingerprint}.rev").read_bytes().replace(b":---", b"---")
    packet = subprocess.run(
        ["gpg", f"--homedir={keys.home}", "--dearmor"], input=revocation, capture_output=True
    ).stdout
    assert signing_keys.renewed(old.packets + packet, [new]) == old.packets + packet
    assert [signing_keys.keys_in(each) for each in (b"", b"<html>", old.packets[:-1])] == [[]] * 3


@only_apt
async def test_what_cannot_be_kept_or_written_is_named_before_any_change(packages, node, monkeypatch):
    host = node.host
    node.run("dpkg-divert", "--no-rename", "--add", "/usr/bin/kubeadm")
    node.run("cp", "/usr/bin/kubeadm", "/usr/bin/kubeadm.distrib")
    host.write("/usr/bin/kubelet", host.path("/usr/bin/kubelet").read_bytes() + b"# Patched.\n", 0o755)
    host.write("/usr/local/bin/kubectl", b"", 0o755)
    host.write(packages.hold_file, f"Package: kube*\nPin: version {NEW}*\nPin-Priority: -1\n".encode(), 0o644)
    node.mount_read_only("/opt/cni")
    found = findings(await do(node, preflight()))
    expected = {
        ("n/path", False): "leads to /usr/local/bin/kubectl",
        ("n/writable", True): f"/opt/cni/bin, {LOOPBACK} on n, which is on a read-only file system",
        ("n/programs", True): "replace /usr/bin/kubelet on n",
        ("n/diversions", True): "goes to /usr/bin/kubeadm.distrib",
        ("n/holds", False): f"`Pin: version {NEW}*` in {packages.hold_file}",
    }
    assert {key: expected.get(key, "?") in text for key, text in found.items()} == dict.fromkeys(expected, True), found

    monkeypatch.setattr(manager, "LOCK_PATIENCE", timedelta())
    with locked(node, "/var/cache/apt/archives/lock"):
        assert "still holds the lock /var/cache/apt/archives/lock" in (await do(node, preflight())).message

    host.path("/usr/bin/apt-get").unlink()  # As on a node that has only zypper or yum.
    assert ("n/package", True) in findings(await do(node, Preflight(**SOURCE, node="n")))

    host.path("/etc/kubernetes/manifests").mkdir(parents=True)
    node.mount_read_only("/usr/bin")
    node.mount_read_only("/etc/kubernetes/manifests")
    (stuck,) = unwritable(await check_installation(preflight().but(control_plane=True), host))
    assert "must write /etc/kubernetes/manifests, /usr/bin, /usr/bin/kubeadm, /usr/bin/kubectl" in stuck
    assert unwritable(await check_installation(Preflight(node="n"), host)) == []

    flagged = host.path("/var/lib/kubelet/config.yaml")
    subprocess.run(["chattr", "+i", flagged], check=True)
    try:
        (stuck,) = unwritable(await check_installation(Preflight(node="n"), host))
    finally:
        subprocess.run(["chattr", "-i", flagged], check=True)
    assert "/var/lib/kubelet/config.yaml on n, which is immutable" in stuck

    node.mount_read_only("/var/lib/slipway")
    assert "must write /var/lib/slipway on n" in findings(await do(node, preflight()))["n/writable", True]


def unwritable(found):
    return [each.text for each in found if each.name == "install/n/writable"]
