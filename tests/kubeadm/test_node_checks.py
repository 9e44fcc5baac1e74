"""What the agent makes of nodes that the lab has none of."""

import http.server
import os
import random
import ssl
import subprocess
import threading
from functools import partial

import pytest

from labs.driver.releases import install_release
from slipway_operator.activities.kubeadm.actions import CheckKubeadm, Preflight
from slipway_operator.activities.kubeadm.discovery import latest_patches
from slipway_operator.agent import kubelet
from slipway_operator.agent.actions.preflight import stage_images
from slipway_operator.agent.checks.release import check_cgroups, check_flags
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.releases import located
from slipway_operator.agent.work import Work
from slipway_operator.core.versions import Version


def host_saying(root, code, output):
    async def execute(_):
        return Finished(code, output)

    return Host(root, execute)


@pytest.mark.parametrize(
    ("exec_start", "folder"),
    [
        ("path=/opt/bin/kubelet ; argv[]=/opt/bin/kubelet $KUBELET_ARGS ;", "/opt/bin"),
        ("path=/bin/sh ; argv[]=/bin/sh -c exec /opt/bin/kubelet --root-dir /var/lib/kubelet ;", "/opt/bin"),
        ("path=/opt/run-kubelet ; argv[]=/opt/run-kubelet --root-dir /var/lib/kubelet ;", "/usr/bin"),
    ],
)
async def test_the_binaries_are_where_systemd_runs_the_kubelet_unless_a_folder_is_named(tmp_path, exec_start, folder):
    host = host_saying(tmp_path, 0, f"ExecStart={{ {exec_start} }}\n")
    for file in ("/opt/bin/kubelet", "/var/lib/kubelet/config.yaml"):
        host.write(file, b"")
    assert (await located(CheckKubeadm(follow_systemd=True), host)).binary_dir == folder
    assert (await located(CheckKubeadm(), host)).binary_dir == "/usr/bin"


@pytest.mark.parametrize(
    ("file", "last", "settings", "blocks"),
    [
        ("memory/tasks", "v1.35.1", {}, True),
        ("memory/tasks", "v1.34.3", {}, False),
        ("cgroup.controllers", "v1.35.1", {}, False),
        ("memory/tasks", "v1.35.1", {"kubelet_config": {"failCgroupV1": False}}, False),
        ("memory/tasks", "v1.35.1", {"patches": {"kubeletconfiguration.yaml": "failCgroupV1: false"}}, False),
    ],
)
def test_cgroup_v1_blocks_from_1_35(tmp_path, file, last, settings, blocks):
    host = Host(tmp_path, None)
    host.write(f"/sys/fs/cgroup/{file}", b"")
    found = check_cgroups(Preflight(node="n", versions=["v1.33.7", last], **settings), host)
    assert [each.name for each in found] == ["cgroups/n"] * blocks


@pytest.mark.parametrize(
    ("file", "versions", "names"),
    [
        (kubelet.KUBEADM_FLAGS, ["v1.35.0"], []),
        (kubelet.KUBEADM_FLAGS, ["v1.35.1", "v1.36.1"], []),
        (kubelet.KUBEADM_FLAGS, ["v1.36.1"], ["kubelet-flags/n"]),
        ("/etc/default/kubelet", ["v1.35.1"], ["kubelet-flags/n"]),
        ("/etc/default/kubelet", ["v1.35.0"], ["release/v1.35.0/n", "kubelet-flags/n"]),
    ],
)
async def test_a_flag_blocks_unless_a_kubeadm_on_the_way_removes_it(tmp_path, file, versions, names):
    host = host_saying(tmp_path, 1, "unknown flag: --pod-infra-container-image")
    host.write(file, b'KUBELET_ARGS="--pod-infra-container-image=pause"\n')
    found = await check_flags(Preflight(node="n", versions=versions), host, "kubelet", versions[-1])
    assert [each.name for each in found] == names


UNIT = "/usr/lib/systemd/system/kubelet.service"
PACKAGED, OWN = f"{UNIT}.d/10-kubeadm.conf", "/etc/systemd/system/kubelet.service.d/20-own.conf"
DEFAULTS = "/etc/default/kubelet"
STOCK = {
    UNIT: "[Service]\nExecStart=/usr/bin/kubelet\n",
    PACKAGED: f"""[Service]
Environment="KUBELET_CONFIG_ARGS=--config={kubelet.CONFIG}"
EnvironmentFile=-{kubelet.KUBEADM_FLAGS}
EnvironmentFile=-{DEFAULTS}
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
""",
}
CONFIGURED = {PACKAGED: [f"--config={kubelet.CONFIG}"]}


def stock_host(root, files, execute=None):
    host = Host(root, execute) if execute else host_saying(root, 0, "Kubernetes v1.37.0")
    for file, text in (STOCK | files).items():
        host.write(file, text.encode())
    return host


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, CONFIGURED),
        ({OWN: 'Environment=A=1 "KUBELET_EXTRA_ARGS=--a \\\n# --b\n--c=1"'}, CONFIGURED | {OWN: ["--a", "--c=1"]}),
        # An EnvironmentFile overrules Environment, whatever their order.
        ({OWN: "Environment=KUBELET_EXTRA_ARGS=--a", DEFAULTS: "KUBELET_EXTRA_ARGS="}, CONFIGURED),
        ({DEFAULTS: "UNUSED_ARGS=--a\n#KUBELET_EXTRA_ARGS=--b"}, CONFIGURED),
        ({DEFAULTS: "KUBELET_EXTRA_ARGS=--a='b c' --d"}, CONFIGURED | {DEFAULTS: ["--a=b c", "--d"]}),
        ({"/etc/systemd/system/kubelet.service.d/10-kubeadm.conf": ""}, {}),
        (
            {
                OWN: "EnvironmentFile=/k.env\nExecStart=\nExecStart=/opt/kubelet \\\n $MORE --ip $IP --n=${IP}",
                "/k.env": 'IP=192.0.2.1\nMORE="--a=1 \\\n--b\n"',
            },
            {"/k.env": ["--a=1", "--b"], OWN: ["--ip", "192.0.2.1", "--n=192.0.2.1"]},
        ),
        (
            {OWN: "ExecStart=\nExecStart=/opt/run --dir /var/lib/kubelet --a", DEFAULTS: "KUBELET_EXTRA_ARGS=--b"},
            CONFIGURED | {DEFAULTS: ["--b"]},
        ),
    ],
)
def test_the_kubelets_flags_are_those_that_systemd_would_pass(tmp_path, files, expected):
    assert kubelet.flags_by_file(stock_host(tmp_path, files)) == expected


def test_flags_survive_any_layout_of_their_file_and_no_text_crashes_the_reading(tmp_path):
    chance, host = random.Random(1), stock_host(tmp_path, {OWN: "", DEFAULTS: ""})
    pieces = [*"\"'\\\n#= $\0\xff", "\nExecStart=", "\nEnvironment=", "\nEnvironmentFile=", "kubelet ", "${A}", "--a"]
    for _ in range(100):
        words = [f"--f{n}={chance.choice(['', 'a=b,c<5%', '#;'])}" for n in range(chance.randint(1, 4))]
        quote, gap = chance.choice(["", '"', "'"]), chance.choice([" ", " \t", " \\\n  "])
        host.path(OWN).write_text("")
        host.path(DEFAULTS).write_text(f"# it's\nKUBELET_EXTRA_ARGS={quote}{gap.join(words)}{quote}\nB=--b\n")
        assert kubelet.flags_by_file(host)[DEFAULTS] == words
        for file in (OWN, DEFAULTS):
            host.path(file).write_text("".join(chance.choices(pieces, k=20)), encoding="latin-1")
        kubelet.flags_by_file(host)


async def test_a_refused_gate_is_found_once_wherever_the_new_kubelet_would_read_it(tmp_path):
    files = {
        OWN: 'Environment="KUBELET_EXTRA_ARGS=--feature-gates SidecarContainers=true --config-dir=/etc/k.d/"',
        "/etc/k.d/site/10.conf": "featureGates: {NodeSwap: false, ImageVolume: true}",
        "/etc/k.d/20.conf": "{broken",
        "/etc/k.d/30.conf.bak": "featureGates: {KMSv2: true}",
        kubelet.CONFIG: "featureGates: {AppArmor: true}",  # kubeadm replaces this file first.
        "/own.yaml": "featureGates: {CPUManager: true}",
    }
    patches = {"kubeletconfiguration.yaml": "featureGates: {WinDSR: false}"}
    patches["etcd.yaml"] = "spec: {containers: [args: [--experimental-a]]}"
    action = Preflight(node="n", versions=["v1.36.1", "v1.37.0"], patches=patches)

    async def found(action, files):
        host = stock_host(tmp_path, files)
        return {f.subject: f.text for each in action.versions for f in await check_flags(action, host, "kubelet", each)}

    texts = await found(action, files)
    assert list(texts) == ["kubelet/WinDSR", "n/SidecarContainers", "n/NodeSwap"]
    assert texts["n/SidecarContainers"] == (
        f"kubelet v1.37.0 does not start with the feature gate SidecarContainers in {OWN} on n. Remove it there."
    )
    assert "/etc/k.d/site/10.conf" in texts["n/NodeSwap"]
    texts = await found(action.but(control_plane=True), {DEFAULTS: "KUBELET_EXTRA_ARGS=--config=/own.yaml"})
    assert list(texts) == ["etcd/experimental-a", "kubelet/WinDSR", "n/CPUManager"]


@pytest.mark.e2e
async def test_the_real_kubelet_rejects_flags_in_a_drop_in_and_no_value_is_told(tmp_path):
    async def execute(argv):
        assert argv[1] == "--version"
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return Finished(done.returncode, done.stdout)

    drop_in = 'Environment="KUBELET_EXTRA_ARGS=--cloud-config=/secret --max-pods=secret --v=2"'
    host, program = stock_host(tmp_path, {OWN: drop_in}, execute), install_release("v1.34.3") / "kubelet"
    found = await check_flags(Preflight(node="n", versions=["v1.34.3"]), host, str(program), "v1.34.3")
    assert [each.text for each in found] == [
        f"The kubelet v1.34.3 rejects {flag} in {OWN} on n. Correct that file."
        for flag in ("--cloud-config", "--max-pods")
    ]


@pytest.mark.parametrize(
    ("cause", "fields", "blocks"),
    [
        ("401 Unauthorized", {}, False),
        ("not found", {}, True),
        ("401 Unauthorized", {"control_plane": True}, True),
        ("401 Unauthorized", {"control_plane": True, "ignore_preflight_errors": ["ImagePull"]}, False),
    ],
)
async def test_an_image_behind_a_login_is_left_to_the_kubelet_unless_kubeadm_would_stop(
    tmp_path, cause, fields, blocks
):
    work = Work(host_saying(tmp_path, 1, cause), "step", 1)
    (found,) = await stage_images(Preflight(node="n", **fields), work, "kubeadm", "v1.34.3", ["private/kube-proxy:v1"])
    assert found.blocking == blocks


def test_a_replaced_file_keeps_its_selinux_label(tmp_path):
    host, label = Host(tmp_path, None), b"system_u:object_r:kubelet_exec_t:s0\0"
    host.write("/usr/bin/kubelet", b"old")
    try:
        os.setxattr(host.path("/usr/bin/kubelet"), "security.selinux", label)
    except OSError as error:
        pytest.skip(f"cannot label a file here: {error}")
    host.write("/usr/bin/kubelet", b"new")
    assert os.getxattr(host.path("/usr/bin/kubelet"), "security.selinux") == label


async def test_a_crashing_kubelet_is_told_with_its_error(tmp_path):
    restarts, told = iter(range(9)), []

    async def execute(argv):
        state = f"ActiveState=activating\nNRestarts={next(restarts)}" if argv[0] == "systemctl" else ""
        return Finished(0, state or '"command failed" err="no cgroup v2"\nkubelet.service: Failed')

    assert not await kubelet.comes_up(Host(tmp_path, execute), 3600, told.append)
    assert told[::2] == ["the kubelet to come up", 'the kubelet to come up; it has crashed 2 times ("no cgroup v2")']


async def test_a_mirror_with_a_plain_openssl_ca_names_the_latest_patches_under_strict_defaults(tmp_path, monkeypatch):
    def issue(name, *words):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        argv = ["openssl", "req", "-x509", *key, "-out", f"{name}.crt", "-subj", f"/CN={name}", *words]
        subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True)

    def as_in_python_3_13(default=ssl.create_default_context, **options):
        context = default(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    issue("ca")
    issue("mirror", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    for minor, text in {31: "v1.31.14\n", 32: "<html>", 33: "v1.34.1", 35: "v1.35.0-rc.1"}.items():
        (tmp_path / f"stable-1.{minor}.txt").write_text(text)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "mirror.crt", tmp_path / "mirror.key")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ask = partial(latest_patches, f"https://127.0.0.1:{server.server_port}", minors=range(31, 36))
        answers = await ask((tmp_path / "ca.crt").read_text()), await ask("")
        server.shutdown()
    assert answers == ({31: Version(1, 31, 14)}, {})
