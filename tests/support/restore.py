"""Runs a backup's script on a node's scratch root, in namespaces where nothing else can be written or seen."""

import os
import subprocess

import pytest

from labs.real import launch, sandbox
from slipway_operator.lab.install import install

needs_namespaces = pytest.mark.skipif(bool(launch.obstacle()), reason=launch.obstacle())


def run_script(root, data, script, *words):
    """`data` is mounted as etcd's folder. The node's etcdutl is the lab's etcdctl, and its systemctl does nothing."""
    argv = [install(["bubblewrap=0.11"]) / "bwrap", "--unshare-pid", "--unshare-net", "--bind", root, "/"]
    argv += ["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev", "--bind", data, "/var/lib/etcd"]
    for folder in filter(os.path.exists, ("/lib", "/lib64", "/bin", "/etc/alternatives")):
        argv += ["--ro-bind", folder, folder]
    argv += ["--ro-bind", install() / "etcdctl", "/tools/etcdutl", "--ro-bind", "/usr/bin/true", "/tools/systemctl"]
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([*argv, "sh", script, *words], env={"PATH": f"/tools:{sandbox.PATH}"}, text=True, **merged)
