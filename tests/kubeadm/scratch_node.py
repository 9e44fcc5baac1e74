"""A node for the real apt, dpkg, dnf and rpm: a scratch root in a mount namespace, and repositories on loopback.

Its /usr is an overlay on this machine's, which supplies the programs. Everything else starts empty. Its kubeadm,
kubelet and kubectl are scripts that know their version, and this file answers for systemd.

SLIPWAY_TEST_NODE_USR names another distribution's /usr to take the programs from, such as one that has dnf 5.
"""

import asyncio
import base64
import http.server
import os
import subprocess
import threading
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from slipway_operator.agent.host import Finished, Host

_MOUNT = """
set -e
mkdir -p upper work root/usr root/etc root/var/log root/tmp root/run root/dev root/root
mount -t overlay overlay -o lowerdir="${SLIPWAY_TEST_NODE_USR:-/usr}",upperdir=upper,workdir=work root/usr
for name in bin sbin lib lib64; do ln -s usr/$name root/$name; done
for name in null urandom; do touch root/dev/$name; mount --bind /dev/$name root/dev/$name; done
cp -a /etc/alternatives /etc/passwd /etc/group /etc/ld.so.cache root/etc
chmod 1777 root/tmp
echo mounted
exec cat
"""
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LC_ALL": "C"}
_SYSTEMCTL = '#!/bin/sh\n[ "$SYSTEMD_OFFLINE" = 1 ] || echo "$@" >>/var/log/scripts-called-systemctl\n'


def why_no_scratch_node():
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "a scratch root needs root and mount namespaces"
    return ""


def program(name, version):
    says = {"kubeadm": f"v{version}", "kubelet": f"Kubernetes v{version}"}.get(name, version)
    return f'#!/bin/sh\ncase "$1" in version | --version) echo "{says}" ;; esac\n'


class ScratchNode:
    def __init__(self, folder):
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", _MOUNT], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"mounted\n"
        self._root, self._inside = folder / "root", ["nsenter", f"--target={self._holder.pid}", "--mount"]
        self._enter = [*self._inside, "chroot", str(self._root)]
        self.host = Host(Path(f"/proc/{self._holder.pid}/root{folder}/root"), self._execute)
        self.host.write("/proc/sys/kernel/random/boot_id", b"boot")
        self.host.write("/usr/bin/systemctl", _SYSTEMCTL.encode(), 0o755)
        self.broken_kubelet, self.restarts, self.commands = None, [], []
        self._exit_codes = {}

    def close(self):
        self._holder.communicate()

    def mount_read_only(self, folder):
        subprocess.run([*self._inside, "mount", "--bind", "-o", "ro", *[f"{self._root}{folder}"] * 2], check=True)

    def run(self, *argv):
        code, output = self._run(argv)
        assert code == 0, output
        return output

    def _run(self, argv):
        merged = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([*self._enter, *argv], env=_ENVIRONMENT, text=True, timeout=300, **merged)
        return Finished(done.returncode, done.stdout)

    async def _execute(self, argv):
        self.commands.append(" ".join(argv))
        match list(argv):
            case ["systemd-run", unit, *rest]:
                name = unit.removeprefix("--unit=")
                self._exit_codes[name], output = await self._execute(rest[rest.index("--") + 1 :])
                self.host.write(f"/var/lib/slipway/logs/{name}.log", output.encode())
            case ["systemctl", "restart", "kubelet"]:
                self.restarts.append(self.run("kubelet", "--version").split()[1])
            case ["systemctl", "show", "kubelet", _]:
                state = "failed" if self.restarts[-1:] == [self.broken_kubelet] else "active"
                return Finished(0, f"ExecStart={{ path=/usr/bin/kubelet ; }}\nActiveState={state}\n")
            case ["systemctl", "show", unit, _]:
                return Finished(
                    0, f"SubState=exited\nActiveState=\nExecMainCode=1\nExecMainStatus={self._exit_codes[unit]}"
                )
            case ["systemctl" | "journalctl" | "crictl", *_]:
                pass
            case _:
                return await asyncio.to_thread(self._run, argv)
        return Finished(0, "")


class Mirror:
    """Serves a folder. It also answers for the kubelet's health, and can insist on being asked as a proxy."""

    class _Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.path, login = urlsplit(self.path).path, self.server.proxy_login
            proxied = self.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}"
            # The agent fetches dnf's key itself, and uses no proxy for loopback.
            needs_proxy = login and self.headers["User-Agent"] != "slipway"
            if self.path != "/healthz" and self.server.is_down:
                self.send_error(403)
            elif self.path != "/healthz" and needs_proxy and not proxied:
                self.send_response(407)
                self.send_header("Proxy-Authenticate", 'Basic realm="proxy"')
                self.send_header("Content-Length", "0")
                self.end_headers()
            elif (content := self.server.instead.get(unquote(self.path))) is not None:
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)
            else:
                super().do_GET()

    def __init__(self, folder):
        (folder / "healthz").write_text("ok")
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(self._Handler, directory=folder))
        self.server.is_down = False
        self.server.proxy_login = ""
        self.server.instead = {}
        self.port = self.server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()
