"""The scenario. A check is a function in CHECKS; it believes the guests and the API server, not Slipway's report."""

import json
import signal
import ssl
from collections.abc import Callable
from secrets import token_hex

import yaml
from cryptography import x509

from labs.driver.commands import expect, wait_for
from labs.guest import kubeadm, packages, workload
from labs.guest.cluster import Cluster
from labs.guest.command import run_slipway, slipway
from labs.guest.kubeadm import NEW_VERSION, OLD_VERSION
from labs.guest.machine import WORKER, Guest, Node
from slipway_operator.activities.bundles import own_bundle
from slipway_operator.agent.host import STATE
from slipway_operator.core.agent_pods import FILE, FOLDER, AgentSettings, agent_daemon_set
from slipway_operator.core.kinds import POD
from slipway_operator.lab.settings import NAMESPACE

AWKWARD_ARGUMENTS = [
    "$HOME",
    "${HOME}",
    "$$",
    "$",
    "%h",
    "%%",
    "100%",
    "it's",
    '"a b"',
    " two  spaces ",
    "",
    "\\n",
    ";",
]
RUN_A_UNIT = f"""\
import asyncio, pathlib, sys
sys.path.insert(0, "{FOLDER}/{FILE}")
from slipway_operator.agent.host import Host, enter_host
from slipway_operator.agent.work import Unit
print(asyncio.run(Unit(Host(pathlib.Path("/host"), enter_host), sys.argv[1]).start(sys.argv[2:])))
"""


def presented_certificate(cluster: Cluster) -> x509.Certificate:
    pem = ssl.get_server_certificate(("127.0.0.1", cluster.home.settings.ports.api), timeout=60)
    return x509.load_pem_x509_certificate(pem.encode())


def api_server_is_away(cluster: Cluster) -> bool:
    try:
        presented_certificate(cluster)
    except OSError as error:
        return not isinstance(error, TimeoutError)  # Slow is not away.
    return False


def units_started(guest: Guest, words: str) -> int:
    """How often the guest's systemd started one of Slipway's units whose command line has these words."""
    messages = guest.run("journalctl", "--output=cat", "_PID=1", "JOB_TYPE=start").splitlines()
    return sum(line.startswith("Starting slipway-") and words in line for line in messages)


def upgrade_command(cluster: Cluster) -> list[str]:
    """Its options are what kubeadm needs under emulation. Their ConfigMaps go in Slipway's namespace."""
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    return [
        *("upgrade", "--to", NEW_VERSION, "--yes"),
        *("--kubeadm-config", cluster.config_map("upgrade-config", {"config.yaml": kubeadm.UPGRADE_CONFIG})),
        *("--kubeadm-patches", cluster.config_map("upgrade-patches", kubeadm.PATCHES)),
        *("--ignore-preflight-errors", ",".join(kubeadm.IGNORED_PREFLIGHT_ERRORS)),
    ]


def version_and_cordon(cluster: Cluster, node: Node) -> tuple[str, bool]:
    found = cluster.get(f"node/{node.name}")
    return found["status"]["nodeInfo"]["kubeletVersion"], found["spec"].get("unschedulable", False)


def arguments(cluster: Cluster) -> None:
    """The agent's code, in the agent's kind of pod, passes awkward arguments through systemd unchanged."""
    name = f"arguments-{token_hex(3)}"
    argv = ["python3", "-I", "-S", "-c", RUN_A_UNIT, name, "/usr/bin/printf", r"%s\n", *AWKWARD_ARGUMENTS]
    agents = agent_daemon_set(name, name, AgentSettings(namespace="default"), own_bundle())
    spec = agents["spec"]["template"]["spec"] | {"restartPolicy": "Never", "nodeSelector": {}, "nodeName": WORKER.name}
    del spec["serviceAccountName"], spec["priorityClassName"]  # So that it runs with Slipway installed or not.
    # The kubelet expands $(NAME) and $$ in a container's command.
    spec["containers"][0] |= {"command": [word.replace("$", "$$") for word in argv], "args": []}
    cluster.apply(own_bundle().config_map(name, "default"), POD.new(name, "default") | {"spec": spec})
    pod = (f"pod/{name}", "--namespace=default")
    wait_for("the pod to end", lambda: cluster.get(*pod)["status"]["phase"] in ("Succeeded", "Failed"))
    expect("complaints from systemd-run", cluster.kubectl("logs", *pod).strip(), "")
    printed = cluster.guests[WORKER].run("cat", f"{STATE}/logs/{name}.log")
    expect("arguments that the program received", printed.splitlines(), AWKWARD_ARGUMENTS)
    cluster.kubectl("delete", *pod)


def slipways_objects(cluster: Cluster) -> list[str]:
    names = (each["metadata"]["name"] for each in cluster.get("crds,serviceaccounts", "--all-namespaces")["items"])
    return [name for name in names if "slipway" in name or "kubeadm" in name]


def expect_packages(guest: Guest, **versions: str) -> None:
    """They are still held, and apt's entry is for the kubelet's minor."""
    held = {name: f"hold installed {version[1:]}-{packages.REVISION}" for name, version in versions.items()}
    expect(f"dpkg on {guest.node.name}", packages.installed(guest), held)
    expect("apt's entry", guest.run("cat", packages.SOURCE_LIST), packages.source_entry(versions["kubelet"]))


def upgrade(cluster: Cluster) -> None:
    """One command upgrades both nodes, though it is killed while `kubeadm upgrade apply` has the API server away."""
    command = upgrade_command(cluster)

    def api_server_is_being_replaced() -> bool:
        away = api_server_is_away
        return away(cluster) and units_started(cluster.control_plane, "upgrade apply") > 0 and away(cluster)

    if cluster.is_new("upgrade-begun"):
        expect("CRDs and ServiceAccounts of Slipway", slipways_objects(cluster), [])
        cluster.note("upgrade-begun")
    if cluster.is_new("upgrade-killed"):
        code = run_slipway(cluster, *command, kill_when=api_server_is_being_replaced)
        expect("the end of the first command", code, -signal.SIGKILL)
        cluster.note("upgrade-killed")
        wait_for("the API server to be back", lambda: cluster.kubectl("get", "--raw=/readyz"), every=10)
    slipway(cluster, *command)
    print(cluster.kubectl("get", "nodes"), cluster.kubectl("version"), sep="", flush=True)
    versions = json.loads(cluster.kubectl("version", "--output=json"))
    expect("the API server's version", versions["serverVersion"]["gitVersion"], NEW_VERSION)
    for node, guest in cluster.guests.items():
        expect(f"version and cordon of {node.name}", version_and_cordon(cluster, node), (NEW_VERSION, False))
        expect_packages(guest, **dict.fromkeys(kubeadm.NODE_PROGRAMS, NEW_VERSION))
        runs = {words: units_started(guest, f"kubeadm upgrade {words}") for words in ("apply", "node")}
        first = guest is cluster.control_plane
        expect(f"kubeadm upgrade in the journal of {node.name}", runs, {"apply": int(first), "node": int(not first)})
    manifest = yaml.safe_load(cluster.control_plane.run("cat", "/etc/kubernetes/manifests/kube-apiserver.yaml"))
    threshold = manifest["spec"]["containers"][0]["livenessProbe"]["failureThreshold"]
    expect("the patched failureThreshold", threshold, kubeadm.PATIENT_PROBE["failureThreshold"])
    expect("both replicas were moved", budget_held(cluster) >= 2, True)


def budget_held(cluster: Cluster) -> int:
    """Returns how many replicas have been stopped so far."""
    workload.wait_until_available(cluster)
    counts = workload.serving_after_each_stop(workload.notes(cluster))
    expect(f"stops, of {len(counts)}, that left no replica serving", counts.count(0), 0)
    return len(counts)


def control_plane_processes(cluster: Cluster) -> set[str]:
    return {cluster.control_plane.run("pidof", program).strip() for program in kubeadm.STATIC_PODS}


def renew_certs(cluster: Cluster) -> None:
    """The API server presents the certificate that the renewal wrote, and the control plane has restarted."""
    before, processes = presented_certificate(cluster), control_plane_processes(cluster)
    slipway(cluster, "renew-certs", "--yes")
    after = presented_certificate(cluster)
    written = x509.load_pem_x509_certificate(
        cluster.control_plane.run("cat", "/etc/kubernetes/pki/apiserver.crt").encode()
    )
    expect("the presented certificate expires later", after.not_valid_after_utc > before.not_valid_after_utc, True)
    expect("the presented certificate's serial", after.serial_number, written.serial_number)
    expect("processes that still hold the old certificates", processes & control_plane_processes(cluster), set())


def kubelet_revert(cluster: Cluster) -> None:
    """After `upgrade`: a new kubelet that keeps crashing is put back by the agent, and a retry finishes the job."""
    guest, name = cluster.guests[WORKER], f"revert-{token_hex(3)}"
    drop_in = "/etc/systemd/system/kubelet.service.d/20-refuse.conf"
    guest.write("/root/refuse", f'"$1" --version | grep {NEW_VERSION} && exit 1\nexec "$@"\n')
    guest.write(drop_in, packages.KUBEADM_DROP_IN.replace("=/usr/bin/", "=/bin/sh /root/refuse /usr/bin/"))
    packages.downgrade_kubelet(guest, OLD_VERSION)
    wait_for("the worker to be behind again", lambda: version_and_cordon(cluster, WORKER)[0] == OLD_VERSION)

    slipway(cluster, *upgrade_command(cluster), "--name", name, exits=1)
    expect("the installed kubelet", guest.run("kubelet", "--version").split()[-1], OLD_VERSION)
    expect("its health", guest.run("busybox", "wget", "-q", "-O-", "http://127.0.0.1:10248/healthz"), "ok")
    expect("version and cordon of the worker", version_and_cordon(cluster, WORKER), (OLD_VERSION, True))
    expect_packages(guest, kubeadm=NEW_VERSION, kubelet=OLD_VERSION, kubectl=OLD_VERSION)

    guest.run("rm", drop_in)
    slipway(cluster, "retry", f"operation/{name}", "--wait")
    expect("version and cordon of the worker", version_and_cordon(cluster, WORKER), (NEW_VERSION, False))
    expect_packages(guest, **dict.fromkeys(kubeadm.NODE_PROGRAMS, NEW_VERSION))
    budget_held(cluster)


def reboot(cluster: Cluster) -> None:
    """The worker node reboots once, though its agent dies with it, and returns to service."""
    guest = cluster.guests[WORKER]

    def boots() -> int:
        return len(json.loads(guest.run("journalctl", "--list-boots", "--output=json")))

    before, (version, _) = boots(), version_and_cordon(cluster, WORKER)
    slipway(cluster, "reboot", "--selector", f"kubernetes.io/hostname={WORKER.name}", "--yes")
    expect("new boots in the worker's journal", boots() - before, 1)
    reported = cluster.get(f"node/{WORKER.name}")["status"]["nodeInfo"]["bootID"]
    expect("the Node's boot id", reported, guest.run("cat", "/proc/sys/kernel/random/boot_id").strip())
    expect("version and cordon of the worker", version_and_cordon(cluster, WORKER), (version, False))
    budget_held(cluster)


CHECKS: dict[str, Callable[[Cluster], None]] = {
    "upgrade": upgrade,
    "renew-certs": renew_certs,
    "reboot": reboot,
    "kubelet-revert": kubelet_revert,
    "arguments": arguments,
}
