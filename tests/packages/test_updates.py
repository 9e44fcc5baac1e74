"""The agent's updates of the operating system, with the real apt and dnf in a scratch root.

dnf takes half a second to start, so what rests on the rules that both share runs with it only among the slow tests.
"""

import asyncio
import shutil
import uuid
from functools import partial

import pytest

from slipway_operator.agent.packages.store import UPDATES
from tests.kubeadm.scratch_node import Mirror
from tests.kubeadm.test_packages import keys  # noqa: F401
from tests.packages.distributions import (
    CUT_POWER,
    FIRST,
    RUNTIME_CONFIG,
    RUNTIME_UNIT,
    SSL_CONFIG,
    Debian,
    Node,
    RedHat,
)

pytestmark = pytest.mark.e2e

OLD = {f"{name}-1" for name in FIRST}
NEW = {f"{name.replace('linux1', 'linux2')}-2" for name in FIRST}
CHECK, FETCH, INSTALL, RESTORE = "check-packages", "fetch-packages", "install-packages", "restore-runtime"
APT, DNF = pytest.param(Debian, id="apt"), pytest.param(RedHat, id="dnf")
both = pytest.mark.parametrize("system", [APT, DNF], indirect=True)
mostly_apt = pytest.mark.parametrize(
    "system", [APT, pytest.param(RedHat, id="dnf", marks=pytest.mark.slow)], indirect=True
)
only_apt = pytest.mark.parametrize("system", [APT], indirect=True)


@pytest.fixture(scope="module")
def built():
    return {}


@pytest.fixture
def system(request, built, keys, tmp_path_factory):  # noqa: F811
    if missing := [name for name in request.param.programs if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if request.param not in built:
        built[request.param] = request.param(tmp_path_factory.mktemp("packages"), keys.home)
    return built[request.param]


@pytest.fixture
def mirror(system, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    mirror = Mirror(folder)
    mirror.folder = folder
    mirror.publish = partial(system.publish, folder)
    mirror.publish(OLD)
    yield mirror
    mirror.close()


@pytest.fixture
def node(system, mirror, tmp_path):
    """Its repository for Kubernetes is broken, as those with an expired key are."""
    node = Node(tmp_path)
    try:
        system.set_up(node, mirror.url)
        node.host.path("/var/log/scripts-called-systemctl").unlink()
        yield node
    finally:
        node.close()


def changes(result):
    return {f"{each['name']}-{each['new'].partition('-')[0]}" for each in result.get("changes", [])}


def text(node, file):
    return node.host.path(file).read_text()


def downloads(node):
    return sorted(file.name[:7] for file in node.host.path(UPDATES).glob("*/downloads/*"))


@both
async def test_all_is_installed_offline_but_for_what_is_held_or_would_remove_or_move_kubernetes(system, mirror, node):
    system.hold(node, "nano")
    node.host.write(SSL_CONFIG, b"ours")
    node.host.path(RUNTIME_CONFIG).unlink()
    mirror.publish(NEW)
    fetched = await node.succeed(FETCH, wanted=["all"])
    left = {"kubelet", "nano", "plugin", "rival"}
    assert changes(fetched) == NEW - {f"{name}-2" for name in left}
    assert fetched["keptBack"] == sorted(left)
    assert (fetched["runtime"], fetched["system"][:5]) == ("containerd://2.0.0", "os-1-")
    assert (system.listed(node), node.restarts) == (OLD, [])

    mirror.server.is_down = True
    if system.format == "rpm":  # A transaction of somebody else's has dnf clear away what it has downloaded.
        node.run("dnf", "--assumeyes", "--disablerepo=*", "reinstall", f"/tmp/curl-{system.full('1')}.noarch.rpm")
        node.host.path("/var/log/scripts-called-systemctl").unlink()
    node.dies_after = "install --yes" if system.format == "deb" else "--assumeyes"
    with pytest.raises(asyncio.CancelledError):
        await node.do(INSTALL)
    installed = await node.succeed(INSTALL)
    assert installed == {key: value for key, value in fetched.items() if key != "unchanged"}
    assert await node.succeed(INSTALL) == installed
    kernels = {"linux1-1"} | ({"kernel-1"} if system.format == "rpm" else set())
    assert system.listed(node) == changes(fetched) | {f"{name}-1" for name in left} | kernels
    assert (text(node, SSL_CONFIG), node.host.path(RUNTIME_CONFIG).exists()) == ("ours", False)
    assert node.restarts == ["2.0.0"] and not node.host.path("/var/log/scripts-called-systemctl").exists()
    assert node.host.path("/run/reboot-required").exists(), "sshd still runs its old files"
    assert downloads(node) == ["contain"]
    if system.format == "deb":
        assert node.run("apt-mark", "showauto").split() == ["linux2"]


@both
async def test_security_updates_are_told_from_others_or_the_node_says_that_it_cannot(system, mirror, node):
    mirror.publish(["curl-2", "openssl-2"])
    assert "cannot tell security updates from others" in (await node.do(CHECK, wanted=["security"])).message
    mirror.publish(["curl-2", "openssl-3"], security=["openssl-2", "kubelet-2", "nano-1"])
    checked = await node.succeed(CHECK, wanted=["security"])
    assert (changes(checked), checked["keptBack"], downloads(node)) == ({"openssl-3"}, ["kubelet"], [])
    mirror.server.is_down = True
    assert "cannot refresh its indexes" in (await node.do(CHECK, wanted=["security"])).message


@mostly_apt
async def test_a_named_version_goes_past_a_hold_which_stays_and_nothing_else_does(system, mirror, node):
    system.hold(node, "curl")
    mirror.publish(OLD | NEW | {"curl-3"})
    refusals = {
        "curl": f"name the version: curl={system.full('3')}",
        "cur.": "not a package's name",
        "c.rl": "has a package named c.rl",
        "curl=4": "has curl 4. They have 3-",
        "plugin=2": "kubelet",
        "rival=2": "nano",
    }
    for word, refusal in refusals.items():
        assert refusal in (await node.do(FETCH, wanted=[word])).message
    assert "are gone" in (await node.do(INSTALL)).message

    system.by_hand(node, "install", "openssl-2")
    fetched = await node.succeed(FETCH, wanted=["curl=2", f"openssl={system.full('1')}", "linux2"])
    assert changes(await node.succeed(INSTALL)) == changes(fetched) == {"curl-2", "openssl-1", "linux2-2"}
    assert system.listed(node) == OLD - {"curl-1"} | changes(fetched)
    assert system.is_held(node, "curl", "2")
    assert (node.restarts, downloads(node), node.host.path("/run/reboot-required").exists()) == ([], [], False)


@both
async def test_a_node_gets_the_first_nodes_versions_and_keeps_what_has_happened_to_it_since(system, mirror, node):
    mirror.publish(OLD | {"openssl-2", "openssl-3", "curl-2", "curl-3", "nano-2", "sshd-2", "linux-2", "linux2-2"})
    pins = {name: system.full("2") for name in ("openssl", "curl", "sshd", "linux")} | {"nano": system.full("1")}
    name = (
        f"os-1-{node.run(*(('dpkg', '--print-architecture') if system.format == 'deb' else ('uname', '-m'))).strip()}"
    )
    fetched = await node.succeed(FETCH, wanted=["all"], pins={name: pins, "other": {"curl": system.full("3")}})
    assert changes(fetched) == {"openssl-2", "curl-2", "sshd-2", "linux-2", "linux2-2"}
    assert sorted(fetched["unchanged"]) == ["containerd", "kernel", "linux1", "plugin", "rival"]

    system.by_hand(node, "install", "curl-3")
    system.by_hand(node, "remove", "sshd")
    system.forget_indexes(node)
    assert changes(await node.succeed(INSTALL)) == {"openssl-2", "linux-2", "linux2-2"}
    assert system.listed(node) ^ OLD == {"curl-1", "curl-3", "sshd-1", "openssl-1", "openssl-2"} | {
        "linux-1",
        "linux-2",
        "linux2-2",
    }

    mirror.publish(OLD | {"nano-2"})
    lost = await node.do(FETCH, wanted=["all"], pins={name: {"nano": "1.5-1"}})
    assert "the first node got nano 1.5-1, which no repository of this node has" in lost.message


@both
async def test_a_runtime_that_fails_comes_back_though_the_mirror_has_lost_it(system, mirror, node):
    mirror.publish(["containerd-2", "curl-2"])
    setting = '[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "{}"\n'
    ours = {RUNTIME_CONFIG: setting.format("wrong"), RUNTIME_UNIT: "# ours\n"}
    for file, content in ours.items():
        node.host.write(file, content.encode())
    await node.succeed(FETCH, wanted=["all"])
    mirror.server.is_down = True
    node.broken_runtime = "2.0.0"
    node.dies_after = "restart containerd"
    with pytest.raises(asyncio.CancelledError):
        await node.do(INSTALL)
    failed = await node.do(INSTALL)
    back = f"containerd 2.0.0 did not come up. containerd {system.full('1')} was put back, and containerd is running"
    assert failed.message.startswith(back), failed.output
    assert node.restarts == ["2.0.0", "1.0.0"] and "curl-2" in system.listed(node)
    # rpm cannot make a package again.
    assert ("containerd-1" in system.listed(node)) == (system.format == "deb") == (failed.message == back)

    node.broken_runtime = ""
    ours[RUNTIME_CONFIG] = setting.format("mended")
    node.host.write(RUNTIME_CONFIG, ours[RUNTIME_CONFIG].encode())
    assert (await node.succeed(INSTALL, 2))["runtime"] == "containerd://2.0.0"
    await node.succeed(RESTORE, 2)
    assert changes(await node.succeed(INSTALL, 3)) == {"containerd-2", "curl-2"}
    assert node.restarts[2:] == ["2.0.0", "1.0.0", "2.0.0"]
    assert {file: text(node, file) for file in ours} == ours


@mostly_apt
async def test_a_runtime_reads_the_configuration_before_and_after_its_install(system, mirror, node):
    mirror.publish(OLD | {"containerd-2"})
    node.forbid_programs_in("/var/lib/slipway")
    node.host.write(RUNTIME_CONFIG, b"removed = true\n")
    assert (
        "cannot run on this node: removed = true. Nothing was" in (await node.do(FETCH, wanted=["containerd"])).message
    )
    node.host.write(RUNTIME_CONFIG, b"")
    await node.succeed(FETCH, 2, wanted=["containerd"])
    mirror.server.is_down = True
    node.host.write(RUNTIME_CONFIG, b"removed = true\n")
    assert (await node.do(INSTALL)).message.endswith("was put back, and containerd is running")
    assert (system.listed(node), node.restarts) == (OLD, ["1.0.0"])

    mirror.server.is_down = False
    if system.format == "deb":
        system.by_hand(node, "install", "containerd-2")
        assert text(node, RUNTIME_CONFIG) == "removed = true\n", "dpkg has forgotten that the file was edited"


@mostly_apt
async def test_the_way_back_leads_to_a_runtime_that_came_after_the_download(system, mirror, node):
    mirror.publish(["containerd-2", "containerd-3"])
    await node.succeed(FETCH, wanted=["containerd"])
    system.by_hand(node, "install", "containerd-2")
    node.broken_runtime = "3.0.0"
    assert f"containerd {system.full('2')} was put back" in (await node.do(INSTALL)).message
    assert node.restarts == ["3.0.0", "2.0.0"]


@both
async def test_an_install_that_lost_its_power_is_finished_after_the_boot(system, mirror, node):
    mirror.publish(["openssl-2", "sshd-2", "curl-2", "kernel-2"])
    node.host.write(SSL_CONFIG, b"ours")
    await node.succeed(FETCH, wanted=["all"])
    node.host.write(CUT_POWER, b"")
    node.dies_after = "install --yes" if system.format == "deb" else "--assumeyes"
    with pytest.raises(asyncio.CancelledError):
        await node.do(INSTALL)
    assert not node.host.path(CUT_POWER).exists() and not node.host.path("/tmp/ssl-2-set-up").exists()
    node.host.write("/proc/sys/kernel/random/boot_id", b"another")
    await node.succeed(INSTALL)
    assert system.listed(node) - OLD == {"openssl-2", "sshd-2", "curl-2", "kernel-2"}
    assert OLD - system.listed(node) == {"openssl-1", "sshd-1", "curl-1"} | (
        {"kernel-1"} if system.format == "deb" else set()
    )
    assert node.host.path("/tmp/ssl-2-set-up").exists() and text(node, SSL_CONFIG) == "ours"


@only_apt
async def test_downloads_need_room_and_do_not_pile_up(system, mirror, node, monkeypatch):
    mirror.publish(["curl-2"])
    for _ in range(5):
        node.host.write(f"{UPDATES}/{uuid.uuid4()}/downloads/left", b"")
    await node.succeed(FETCH, wanted=["curl"])
    assert len(downloads(node)) == 4
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 1))
    assert "1 are free" in (await node.do(FETCH, wanted=["curl"])).message


@pytest.mark.parametrize("system", [DNF], indirect=True)
async def test_a_package_that_a_stranger_signed_is_refused(system, mirror, node, keys):  # noqa: F811
    mirror.publish(["curl-2"])
    node.host.write("/etc/pki/KEY-x", keys.stranger.armoured)
    assert "curl is not signed by a key that this node trusts" in (await node.do(FETCH, wanted=["curl"])).message
