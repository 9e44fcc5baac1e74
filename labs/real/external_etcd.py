"""etcd as Kubespray installs it by default: under systemd on each control plane, with a CA of its own."""

import os
from collections.abc import Sequence

from labs.driver.commands import run
from labs.real.hosts import Host, wait_for
from labs.real.layout import ETCD_ENVIRONMENT, ETCD_PORT, ETCD_PROGRAM, HOME
from slipway_operator.core.model import Json

FOLDER = "/etc/ssl/etcd/ssl"
_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-config", "/dev/null")


def install(hosts: Sequence[Host]) -> Json:
    """Returns the ClusterConfiguration's section for it, which names the first control plane's client certificate."""
    files = _issue(hosts)
    peers = ",".join(f"etcd{number}=https://{host.address}:2380" for number, host in enumerate(hosts, 1))
    for number, host in enumerate(hosts, 1):
        for name, text in files.items():
            host.write(f"{FOLDER}/{name}", text, 0o600)
        programs = (host.layout.old_etcd / name for name in ("etcd", "etcdctl", "etcdutl"))
        host.run("install", "-D", "--target-directory", os.path.dirname(ETCD_PROGRAM), *programs)
        host.write(ETCD_ENVIRONMENT, _environment(host, f"etcd{number}", peers))
        host.run("systemctl", "start", "etcd")
    wait_for("the external etcd", lambda: etcdctl(hosts[0], "endpoint", "health", "--cluster") is not None)
    own = f"{FOLDER}/node-{hosts[0].name}"
    endpoints = [f"https://{host.address}:{ETCD_PORT}" for host in hosts]
    client = {"caFile": f"{FOLDER}/ca.pem", "certFile": f"{own}.pem", "keyFile": f"{own}-key.pem"}
    return {"external": {"endpoints": endpoints, **client}}


def etcdctl(host: Host, *words: str) -> str:
    own = f"{FOLDER}/node-{host.name}"
    client = (f"--cacert={FOLDER}/ca.pem", f"--cert={own}.pem", f"--key={own}-key.pem")
    return host.run(host.layout.new_etcd / "etcdctl", f"--endpoints=https://127.0.0.1:{ETCD_PORT}", *client, *words)


def _issue(hosts: Sequence[Host]) -> dict[str, str]:
    folder = HOME / "etcd-pki"
    folder.mkdir()
    addresses = ",".join(f"IP:{address}" for address in ("127.0.0.1", *(host.address for host in hosts)))

    def issue(name: str, *options: str) -> None:
        files = ("-keyout", f"{folder}/{name}-key.pem", "-out", f"{folder}/{name}.pem")
        run("openssl", "req", "-x509", *_KEY, *files, "-subj", f"/CN=etcd-{name}", "-days", "36500", *options)

    issue("ca", "-addext", "basicConstraints=critical,CA:TRUE")
    signed = ("-CA", f"{folder}/ca.pem", "-CAkey", f"{folder}/ca-key.pem")
    for name in (f"{role}-{host.name}" for role in ("member", "node") for host in hosts):
        issue(
            name, *signed, "-addext", "extendedKeyUsage=clientAuth,serverAuth", "-addext", f"subjectAltName={addresses}"
        )
    return {file.name: file.read_text() for file in folder.iterdir()}


def _environment(host: Host, name: str, peers: str) -> str:
    client, peer = (f"https://{host.address}:{port}" for port in (ETCD_PORT, 2380))
    own = f"{FOLDER}/member-{host.name}"
    tls = {"TRUSTED_CA_FILE": f"{FOLDER}/ca.pem", "CERT_FILE": f"{own}.pem", "KEY_FILE": f"{own}-key.pem"}
    tls |= {"CLIENT_CERT_AUTH": "true"}
    settings = {
        "NAME": name,
        "DATA_DIR": "/var/lib/etcd",
        "ADVERTISE_CLIENT_URLS": client,
        "LISTEN_CLIENT_URLS": f"{client},https://127.0.0.1:{ETCD_PORT}",
        "INITIAL_ADVERTISE_PEER_URLS": peer,
        "LISTEN_PEER_URLS": peer,
        "INITIAL_CLUSTER": peers,
        "INITIAL_CLUSTER_STATE": "new",
        **tls,
        **{f"PEER_{key}": value for key, value in tls.items()},
    }
    return "".join(f"ETCD_{key}={value}\n" for key, value in settings.items())
