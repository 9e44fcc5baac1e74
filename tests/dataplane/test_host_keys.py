"""Host keys, with real ssh and sshd on loopback."""

import json
import os
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from slipway_operator.activities.dataplane import ssh
from slipway_operator.activities.dataplane.host_keys import HOST_KEY_LABEL, fingerprint_of, name_at, plain
from slipway_operator.lab.ssh_hosts import ANSIBLE_WORKER, KEY_SECRET, SshHosts, find_sshd
from tests.support import wait_until
from tests.support.dataplane import Objects, journal, manifest

pytestmark = pytest.mark.skipif(not find_sshd(), reason="needs sshd, from the package openssh-server")
PLAY = json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [{"raw": "echo ran >> journal; test -e fine"}]}])


def keygen(*args):
    return subprocess.run(["ssh-keygen", "-q", *args], check=True, capture_output=True, text=True).stdout


def new_key(path, kind="ed25519"):
    keygen("-t", kind, "-b", "1024" if kind == "rsa" else "256", "-N", "", "-C", "", "-f", path)
    return path.with_suffix(".pub").read_text().strip()


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_certificate_counts_as_its_key_and_fingerprints_are_sshs_own(tmp_path, kind):
    new_key(tmp_path / "ca")
    key = new_key(tmp_path / "host", kind)
    keygen("-s", tmp_path / "ca", "-h", "-I", "host", tmp_path / "host.pub")
    assert plain(" ".join((tmp_path / "host-cert.pub").read_text().split()[:2])) == plain(key) == key
    assert fingerprint_of(key) in keygen("-l", "-f", tmp_path / "host.pub").split()


@pytest.fixture
def connect(tmp_path):
    """Runs a client, whose every host is an sshd on the other end of a pipe. Returns the keys that it had judged."""
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
    keys = {kind: new_key(tmp_path / kind, kind) for kind in ("ed25519", "ecdsa")}
    (tmp_path / "server").write_text(
        "".join(f"HostKey {tmp_path / kind}\n" for kind in keys) + "AuthorizedKeysFile none\nPidFile none\n"
    )
    (tmp_path / "client").write_text(
        "Host behind\nProxyJump jump\n"
        f"Host *\nProxyCommand {find_sshd()} -i -f {tmp_path / 'server'}\nBatchMode yes\nIdentityAgent none\n"
        "PubkeyAuthentication no\nKexAlgorithms curve25519-sha256\nUserKnownHostsFile /dev/null\n"
    )

    def run(*args, program="ssh", known="", refuse=False, strict=False):
        judged = []

        def judge(host, shown):
            judged.extend([(host, shown)] if shown else [])
            return None if shown and refuse else shown or known

        folder = tmp_path / f"{len(list(tmp_path.iterdir()))}"
        with ExitStack() as cleanup:
            ssh.check_host_keys(folder, judge, cleanup, strict=strict)
            env = {"PATH": f"{folder}:{os.environ['PATH']}"}
            said = subprocess.run([program, "-F", tmp_path / "client", *args], env=env, capture_output=True, input=b"")
        # No account has a key, so a denied login shows that the host's key has passed.
        return judged, b"Permission denied" in said.stderr

    return run, keys


@pytest.mark.e2e
def test_ssh_asks_about_every_host_unless_its_user_has_chosen_otherwise(connect, tmp_path):
    run, keys = connect
    usual = keys["ed25519"]
    assert run("Host") == ([(name_at("Host:22"), usual)], True)
    assert run("host", refuse=True) == ([("host", usual)], False)
    assert run("-p2222", "host", known=keys["ecdsa"]) == ([(name_at("host:2222"), keys["ecdsa"])], True)
    assert run("behind") == ([("jump", usual)], True)
    assert run("host", program="sftp") == run("host:a", tmp_path, program="scp") == ([("host", usual)], True)

    (tmp_path / "known").write_text(f"host {usual}\n")
    own = f"-oUserKnownHostsFile={tmp_path / 'known'}"
    assert run(own, "host") == run("-oStrictHostKeyChecking=no", "host") == ([], True)
    assert run(own, "other") == run("host", strict=True) == ([], False)


def test_a_key_is_remembered_from_a_failed_playbook_and_a_change_is_refused_until_it_is_accepted(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    hosts = SshHosts(lab)
    objects = Objects(lab)
    hosts.start(["compute-0"])
    old = fingerprint_of(hosts.replace_key("compute-0"))
    hosts.start_worker()
    lab.apply(manifest("service", "work", play=PLAY))
    lab.apply(manifest("node", "compute-0", role="compute"))
    # As in upstream's samples.
    env = {"ANSIBLE_HOST_KEY_CHECKING": "false", "ANSIBLE_SSH_ARGS": "-C -o ControlMaster=auto -o ControlPersist=80s"}
    spec = {"services": ["work"], "env": [{"name": name, "value": value} for name, value in env.items()]}
    template = {"ansibleSSHPrivateKeySecret": KEY_SECRET}
    role = manifest("role", "compute", nodeTemplate=template, deployStrategy={"deploy": True}, **spec)
    lab.apply(role)
    objects.settled("role/compute", "Failed")
    assert journal(hosts, "compute-0") == ["ran"]

    lab.delete("OpenStackDataPlaneRole", "compute")
    wait_until(lambda: not lab.find("ConfigMap", "dataplanerole-compute", "default"))
    lab.kill_worker(ANSIBLE_WORKER)
    hosts.start_worker()
    (hosts.root("compute-0") / "fine").touch()
    new = fingerprint_of(hosts.replace_key("compute-0"))
    lab.apply(role)
    refused = objects.settled("role/compute", "Failed")
    assert f"the SSH host key of compute-0 changed from {old} to {new}" in refused.message.splitlines()[0]
    assert journal(hosts, "compute-0") == ["ran"]

    lab.kubectl(*shlex.split(refused.message.partition("run: kubectl")[2].splitlines()[0]))
    objects.control("role/compute", "retry", refused.questions[0].token)
    objects.settled("role/compute", "Succeeded")

    hosts.replace_key("compute-0")
    objects.edit(
        "role/compute",
        nodeTemplate={"ansibleVars": "ansible_host_key_checking: false"},
        deployStrategy={"deploy": True},
    )
    objects.settled("role/compute", "Succeeded")
    assert journal(hosts, "compute-0") == ["ran"] * 3
    (record,) = lab.list("ConfigMap", "default", labels=HOST_KEY_LABEL)
    assert record["data"]["fingerprint"] == fingerprint_of(record["data"]["key"]) == new
