"""Signed repositories laid out as pkgs.k8s.io is, and nodes installed from them as Kubernetes' manual says."""

import hashlib
import os
import subprocess
from email.utils import formatdate
from typing import NamedTuple

from tests.kubeadm.scratch_node import program

NAMES = ("kubeadm", "kubelet", "kubectl")
RELEASES = {"v1.33": ["1.33.5"], "v1.34": ["1.34.3", "1.34.30"]}
UNIT, DROP_IN = "/usr/lib/systemd/system/kubelet.service", "/usr/lib/kubeadm/10-kubeadm.conf"
SETTINGS, README = "/etc/default/kubelet", "/usr/share/doc/kubelet/README"
LOOPBACK, TAP = "/opt/cni/bin/loopback", "/opt/cni/bin/tap"
_RESTARTS = "systemctl restart kubelet"


class Package(NamedTuple):
    name: str
    version: str
    files: dict
    configuration: tuple = ()
    needs: tuple = ()
    """A name, a comparison and a version."""
    conflicts: str = ""
    script: str = _RESTARTS
    is_kernel: bool = False


def _packages(minor):
    """The new kubelet needs a newer CNI package than the node has."""
    cni = {"v1.33": "1.6.0", "v1.34": "1.7.1"}[minor]
    of_kubelet = {"configuration": (SETTINGS,), "needs": ("kubernetes-cni", ">=", cni)}
    ours = [*((name, version) for version in RELEASES[minor] for name in NAMES), ("kubernetes-cni", cni)]
    return [Package(*each, _files(*each), **of_kubelet if each[0] == "kubelet" else {}) for each in ours]


def _files(name, version):
    """Every file differs from one version to the next. Only the newer CNI package has the plugin tap."""
    others = {
        "kubeadm": [DROP_IN],
        "kubelet": [UNIT, SETTINGS, README],
        "kubernetes-cni": [LOOPBACK] if version == "1.6.0" else [LOOPBACK, TAP],
    }
    return {f"/usr/bin/{name}": program(name, version)} | dict.fromkeys(others.get(name, ()), f"# {version}\n")


def _write(tree, files):
    for path, text in files.items():
        file = tree / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)


class _Repositories:
    def __init__(self, folder, gnupg):
        self.folder, self._home = folder, {"GNUPGHOME": str(gnupg), "HOME": str(folder), "PATH": os.environ["PATH"]}
        self._fill()

    def _fill(self):
        for minor in RELEASES:
            served = self.folder / "core:/stable:" / minor / self.format
            served.mkdir(parents=True)
            self._build(_packages(minor), served)
            self._index(served)
            (served / self.key_file).write_bytes(self._run("gpg", "--export", "--armor"))

    def key_path(self, minor):
        return f"/core:/stable:/{minor}/{self.format}/{self.key_file}"

    def _run(self, *argv, cwd=None):
        return subprocess.run(argv, cwd=cwd, env=self._home, check=True, capture_output=True).stdout


class Debs(_Repositories):
    format, programs = "deb", ("apt-get", "dpkg-scanpackages", "gpg")
    revision = "1.1"
    source_file = "/etc/apt/sources.list.d/kubernetes.list"
    key_file, hold_file = "Release.key", "/etc/apt/preferences.d/kubernetes"

    def _build(self, packages, served):
        for each in packages:
            tree = self.folder / "build" / f"{each.name}-{each.version}"
            control = f"Package: {each.name}\nVersion: {each.version}-{self.revision}\nArchitecture: all\n"
            control += "Maintainer: -\nDescription: -\n"
            control += "Depends: {} ({} {})\n".format(*each.needs) if each.needs else ""
            control += f"Conflicts: {each.conflicts}\n" if each.conflicts else ""
            files = {"DEBIAN/control": control, "DEBIAN/postinst": f"#!/bin/sh\n{each.script}\n", **each.files}
            if each.configuration:
                files["DEBIAN/conffiles"] = "".join(f"{file}\n" for file in each.configuration)
            _write(tree, files)
            self._run("dpkg-deb", "-Zgzip", "--build", tree, served)

    def _index(self, served, heading=""):
        index = self._run("dpkg-scanpackages", "--multiversion", ".", cwd=served)
        (served / "Packages").write_bytes(index)
        checksum = f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} Packages\n"
        (served / "Release").write_text(f"{heading}Date: {formatdate(usegmt=True)}\n{checksum}")
        self._run("gpg", "--yes", "--clearsign", "--output", "InRelease", "Release", cwd=served)

    def _furnish(self, node):
        for folder in (
            "etc/apt/apt.conf.d",
            "etc/apt/preferences.d",
            "var/cache/apt",
            "var/lib/apt/lists",
            "var/log/apt",
        ):
            node.host.path(folder).mkdir(parents=True)
        node.host.write("/var/lib/dpkg/status", b"", 0o644)
        node.host.write("/etc/apt/keyrings/kubernetes.gpg", self._run("gpg", "--export"), 0o644)

    def install_on(self, node, url):
        self._furnish(node)
        entry = f"deb [signed-by=/etc/apt/keyrings/kubernetes.gpg] {url}/core:/stable:/v1.33/deb/ /\n"
        node.host.write(self.source_file, entry.encode(), 0o644)
        node.run("apt-get", "update")
        node.run("apt-get", "install", "--yes", *NAMES)
        node.run("apt-mark", "hold", *NAMES, "kubernetes-cni")

    def versions(self, node):
        return node.run("dpkg-query", "--show", "--showformat=${source:Upstream-Version} ", *sorted(NAMES)).split()

    def assert_held(self, node):
        assert node.run("apt-mark", "showhold").split() == [*sorted(NAMES), "kubernetes-cni"]
        node.run("apt-get", "update")
        assert "0 upgraded" in node.run("apt-get", "upgrade", "--simulate")

    def trust_only(self, node, key):
        """In a keyring that is named after the minor, as many install scripts name it."""
        keyring, sources = "/etc/apt/keyrings/kubernetes-v1.33.gpg", node.host.path(self.source_file)
        node.host.write(keyring, key.binary, 0o644)
        sources.write_text(sources.read_text().replace("/etc/apt/keyrings/kubernetes.gpg", keyring))
        return keyring

    def pin(self, node):
        node.run("apt-mark", "unhold", *NAMES, "kubernetes-cni")
        node.host.write(self.hold_file, self.pins("1.33.5", "1.6").encode(), 0o644)

    def pins(self, version, cni):
        stanzas = [(" ".join(NAMES), f"{version}-*"), ("kubernetes-cni", f"{cni}.*")]
        return "\n".join(f"Package: {names}\nPin: version {pin}\nPin-Priority: 1000\n" for names, pin in stanzas)

    def holds(self, node):
        return node.host.path(self.hold_file).read_text()

    def assert_works_and_is_pinned(self, node):
        node.run("apt-get", "update", "--error-on=any")
        assert "Inst " not in node.run("apt-get", "dist-upgrade", "--simulate")

    def lock_file(self, node):
        return "/var/lib/dpkg/lock-frontend"


class Rpms(_Repositories):
    format, programs = "rpm", ("dnf", "rpmbuild", "rpmsign", "createrepo_c", "gpg")
    revision = "150500.1.1"
    source_file = "/etc/yum.repos.d/kubernetes.repo"
    key_file = "repodata/repomd.xml.key"
    _LOCKS, _LOCKS_OF_DNF5 = "/etc/dnf/plugins/versionlock.list", "/etc/dnf/versionlock.toml"

    def _build(self, packages, served):
        shared = [f"Release: {self.revision}", "Summary: -", "License: MIT", "BuildArch: noarch", "AutoReqProv: no"]
        specs = []
        for each in packages:
            tree = self.folder / "build" / f"{each.name}-{each.version}"
            _write(tree, each.files)
            spec = [f"Name: {each.name}", f"Version: {each.version}", *shared]
            spec += [f"Requires: {' '.join(each.needs)}"] if each.needs else []
            spec += [f"Conflicts: {each.conflicts}"] if each.conflicts else []
            spec += ["Provides: installonlypkg(kernel)"] if each.is_kernel else []
            spec += ["%description", "%install", f"cp -a {tree}/. %{{buildroot}}"]
            spec += ["%post -p <lua>", f'os.execute("{each.script}")', "%files"]
            spec += [f"%config {path}" if path in each.configuration else path for path in each.files]
            specs.append(self.folder / f"{tree.name}.spec")
            specs[-1].write_text("\n".join(spec))
        self._run("rpmbuild", "-bb", f"--define=_rpmdir {served}", "--define=__os_install_post %nil", *specs)
        self._run(
            "rpmsign", "--addsign", "--define=_gpg_name packages", "--define=__gpg /usr/bin/gpg", *served.rglob("*.rpm")
        )

    def _index(self, served):
        self._run("createrepo_c", "--no-database", served)
        self._run("gpg", "--yes", "--detach-sign", "--armor", served / "repodata/repomd.xml")

    def _furnish(self, node):
        node.host.write("/etc/dnf/dnf.conf", b"[main]\n", 0o644)
        node.host.write("/etc/rpm/macros", b"%_dbpath /var/lib/rpm\n", 0o644)  # Debian's is in the home folder.
        node.host.write("/etc/dnf/plugins/versionlock.conf", f"[main]\nenabled=1\nlocklist={self._LOCKS}\n".encode())
        node.host.write(self._LOCKS, b"")

    def install_on(self, node, url):
        base = f"{url}/core:/stable:/v1.33/rpm/"
        entry = f"[kubernetes]\nname=Kubernetes\nbaseurl={base}\nenabled=1\ngpgcheck=1\n"
        entry += f"gpgkey={base}repodata/repomd.xml.key\nexclude=kubelet kubeadm kubectl cri-tools kubernetes-cni\n"
        node.host.write(self.source_file, entry.encode(), 0o644)
        self._furnish(node)
        node.run("dnf", "--assumeyes", "install", "--setopt=disable_excludes=kubernetes", *NAMES)
        node.host.write(self._LOCKS, b"kubelet-0:1.33.5-150500.1.1.*\nother-0:1-1.*\n", 0o644)

    def versions(self, node):
        return node.run("rpm", "--query", "--queryformat=%{VERSION} ", *sorted(NAMES)).split()

    def assert_held(self, node):
        locked = f"kubelet-0:{self.versions(node)[2]}-150500.1.1.*\nother-0:1-1.*\n"
        assert node.host.path(self._LOCKS).read_text() == locked
        assert "Nothing to do" in node.run("dnf", "--assumeno", "upgrade")

    def trust_only(self, node, key):
        """An older rpm takes no notice of a key's expiry, but dnf does when it checks the repository's index."""
        node.host.write("/tmp/key", key.armoured)
        node.run("rpm", "--erase", "gpg-pubkey")
        node.run("rpm", "--import", "/tmp/key")
        with node.host.path(self.source_file).open("a") as file:
            file.write("repo_gpgcheck=1\n")
        return "rpm's"

    def pin(self, node):
        node.host.write(self._LOCKS_OF_DNF5, self.pins("1.33.5", "").partition("other-0:1-1.*\n")[2].encode(), 0o644)

    def pins(self, version, cni):
        condition = f'key = "evr"\ncomparator = "="\nvalue = "{version}-150500.1.1"\n'
        table = f'version = "1.0"\n[[packages]]\nname = "kubelet" # Ours.\n[[packages.conditions]]\n{condition}'
        return f"kubelet-0:{version}-150500.1.1.*\nother-0:1-1.*\n{table}"

    def holds(self, node):
        return node.host.path(self._LOCKS).read_text() + node.host.path(self._LOCKS_OF_DNF5).read_text()

    def assert_works_and_is_pinned(self, node):
        assert "Nothing to do" in node.run("dnf", "--assumeyes", "upgrade")
        node.run("dnf", "--assumeyes", "--setopt=disable_excludes=kubernetes", "reinstall", "kubectl")

    def lock_file(self, node):
        return "/var/lib/rpm/.rpm.lock"
