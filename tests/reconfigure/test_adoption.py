"""Hand edits are adopted in a scratch root, and two releases of the real kubeadm write the node's files from that."""

import json
import random
from copy import deepcopy
from difflib import unified_diff

import pytest
import yaml

from labs.driver.releases import install_release
from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.adopted import ADOPTED_FOLDER
from slipway_operator.activities.kubeadm.certificates import MANIFESTS
from slipway_operator.activities.reconfigure.actions import Configuration
from slipway_operator.activities.reconfigure.edits import Adopted, AdoptEdits, FindEdits, Survey, with_offers
from slipway_operator.agent import adopted, kubelet
from slipway_operator.agent.actions.adoption import adopt_edits, find_edits
from slipway_operator.agent.actions.kubeadm import patches_in_force
from slipway_operator.agent.checks.hand_edits import check_hand_edits
from slipway_operator.agent.checks.release import check_settings
from slipway_operator.agent.rendering import Renderer
from slipway_operator.agent.work import Work
from slipway_operator.core.objects import patched
from slipway_operator.lab.install import install
from tests.kubeadm.scratch_node import ScratchNode, why_no_scratch_node

pytestmark = pytest.mark.e2e

OLD, NEW = "v1.33.4", "v1.34.3"
API, MANAGER, SCHEDULER, ETCD = PODS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "etcd")
SECRET = "hunter2"
STOCK = Configuration(
    cluster={
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "scheduler": {"extraArgs": [{"name": "v", "value": "3"}]},
    },
    kubelet={"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "maxPods": 100},
)


class ControlPlane:
    def __init__(self, node):
        self.host = node.host
        self.work = Work(node.host, "step", 1)

    async def start(self):
        """As after `kubeadm init`, which uploads the kubelet's configuration with its defaults."""
        self.install(OLD)
        self.configuration = STOCK
        files = await self.written()
        self.configuration = STOCK.but(kubelet=files["kubelet"])
        self.run(files)

    def install(self, version):
        self.version = version
        self.host.write("/usr/bin/kubeadm", (install() if version == NEW else install_release(OLD)) / "kubeadm", 0o755)

    async def written(self, configuration=None, patches=None):
        """What this kubeadm writes for its own release, with the patches that an upgrade would give it."""
        given = configuration or self.configuration
        if patches is None:
            patches = patches_in_force(Preflight(patches=given.patches), self.host, "node")
        endpoint = {"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": "192.0.2.7:6443"}
        pod = {"metadata": {"annotations": endpoint}, "spec": {"containers": [{"image": f"{API}:{self.version}"}]}}
        renderer = Renderer(self.work, "/usr/bin/kubeadm", "cp", given.cluster, patches)
        pods = await renderer.manifests(dict.fromkeys(PODS, pod))
        return {name: pods[name] for name in PODS} | {"kubelet": await renderer.kubelet_config(given.kubelet)}

    def run(self, files):
        self.files = files
        for name, content in files.items():
            file = kubelet.CONFIG if name == "kubelet" else f"{MANIFESTS}/{name}.yaml"
            self.host.write(file, yaml.safe_dump(content).encode())

    def edit(self, *changes):
        self.run(edited(self.files, changes))

    async def preflight(self):
        given = self.configuration
        action = Preflight(node="cp", control_plane=True, cluster_config=given.cluster, kubelet_config=given.kubelet)
        action = action.but(patches=patches_in_force(action.but(patches=given.patches), self.host, "node"))
        return await check_hand_edits(action, self.work)

    async def survey(self, **options):
        action = FindEdits(node="cp", control_plane=True, configuration=self.configuration, **options)
        return Survey.model_validate(await find_edits(action, self.work))

    async def adopt(self, is_shared=lambda offer: True):
        """`is_shared` stands for the other nodes."""
        running = self.running()
        survey = await self.survey()
        self.configuration = with_offers(self.configuration, filter(is_shared, survey.offers))
        action = AdoptEdits(node="cp", control_plane=True, configuration=self.configuration)
        result = Adopted.model_validate(await adopt_edits(action, self.work))
        assert SECRET not in json.dumps([survey.wire(), result.wire(), self.configuration.wire()])
        assert self.running() == running
        assert [file for file in self.host.path("/var/lib/slipway").rglob("*") if file.is_file()] == []
        return survey, result

    def running(self):
        files = [*self.host.path(MANIFESTS).iterdir(), self.host.path(kubelet.CONFIG)]
        return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


@pytest.fixture
async def plane(tmp_path):
    if why := why_no_scratch_node():
        pytest.skip(why)
    node = ScratchNode(tmp_path)
    try:
        plane = ControlPlane(node)
        await plane.start()
        yield plane
    finally:
        node.close()


def edited(files, changes):
    files = deepcopy(files)
    for component, change in changes:
        files[component] = change(files[component]) or files[component]
    return files


def own(pod):
    return pod["spec"]["containers"][0]


def flag(name, *words):
    def change(pod):
        command = own(pod)["command"]
        own(pod)["command"] = [*(word for word in command if word.partition("=")[0] != name), *words]

    return change


def variables(**values):
    def change(pod):
        others = [each for each in own(pod).get("env", []) if each["name"] not in values]
        own(pod)["env"] = others + [{"name": name, "value": value} for name, value in values.items()]

    return change


def volume(name, source=None, **mount):
    def change(pod):
        for holder, key in ((pod["spec"], "volumes"), (own(pod), "volumeMounts")):
            holder[key] = [each for each in holder[key] if each["name"] != name]
        if source:
            pod["spec"]["volumes"].append({"name": name, **source})
            own(pod)["volumeMounts"].append({"name": name, **mount})

    return change


def container(**fields):
    def change(pod):
        pod["spec"]["containers"][0] = patched(own(pod), fields)

    return change


def fields(**values):
    return lambda document: patched(document, values)


def sidecar(pod):
    if len(pod["spec"]["containers"]) == 1:
        pod["spec"]["containers"].append({"name": "a-proxy", "image": "proxy:1", "args": [SECRET], "resources": {}})


def repository(place):
    def change(pod):
        own(pod)["image"] = f"{place}/{own(pod)['image'].rpartition('/')[2]}"

    return change


def random_edits(choose):
    number = choose.randrange(1, 9)
    anywhere = [
        flag("--log-level", f"--log-level={number}"),
        flag("--quiet", "--quiet"),
        flag("--client-secret", f"--client-secret={SECRET}{number}"),
        flag("--webhook", f"--webhook=https://me:{SECRET}@example.com/{number}"),
        flag("--issuer", "--issuer=z", f"--issuer={number}", "--issuer=a"),
        variables(Z_TOKEN=f"{SECRET}{number}", A_URL="$(Z_TOKEN)", ANSWER="y"),
        volume("audit", {"hostPath": {"path": f"/audit{number}", "type": "Directory"}}, mountPath=f"/a{number}"),
        volume("scratch", {"emptyDir": {}}, mountPath="/scratch", subPath=f"s{number}"),
        container(resources={"limits": {"memory": f"{number}Gi"}, "requests": {"cpu": None}}),
        container(livenessProbe={"failureThreshold": 20 + number}),
        container(securityContext={"allowPrivilegeEscalation": False}),
        container(startupProbe=None),
        fields(metadata={"labels": {"team": f"t{number}", "tier": None}, "annotations": {"a.b/c": SECRET}}),
        fields(spec={"securityContext": None, "hostAliases": [{"ip": f"192.0.2.{number}", "hostnames": ["idp"]}]}),
        sidecar,
    ]
    particular = [
        (API, flag("--enable-admission-plugins", f"--enable-admission-plugins=Plugin{number},NodeRestriction")),
        (API, flag("--authorization-mode", "--authorization-mode=Webhook,Nonsense")),
        (API, flag("--allow-privileged")),
        (API, volume("k8s-certs", {"hostPath": {"path": "/pki", "type": "Directory"}}, mountPath=f"/pki{number}")),
        (MANAGER, flag("--leader-elect")),
        (MANAGER, volume("ca-certs")),
        (SCHEDULER, flag("--v", f"--v=1{number}")),
        (ETCD, flag("--snapshot-count", f"--snapshot-count={number}000")),
        (
            ETCD,
            volume("etcd-data", {"hostPath": {"path": "/restored", "type": "Directory"}}, mountPath="/var/lib/etcd"),
        ),
        (ETCD, repository(f"etcd{number}.example.com")),
        ("kubelet", fields(maxPods=200 + number)),
        ("kubelet", fields(rotateCertificates=False, failSwapOn=False)),
        ("kubelet", fields(clusterDNS=None)),
        ("kubelet", fields(evictionHard={"memory.available": f"{number}%"}, logging={"verbosity": number})),
        ("kubelet", fields(staticPodURLHeader={"Authorization": [SECRET]}, syncFrequency=f"{number}m0s")),
    ]
    chosen = [(pod, change) for pod in PODS for change in anywhere] + particular
    return [each for each in chosen if choose.random() < 0.4]


def meaning(files):
    """Leaves out the order of flags and of volumes, but not that of one flag's values or of variables."""
    files = deepcopy(files)
    for pod in (files[name] for name in PODS):
        own(pod)["command"].sort(key=lambda word: word.partition("=")[0])
        own(pod)["volumeMounts"] = {each["name"]: each for each in own(pod)["volumeMounts"]}
        pod["spec"]["volumes"] = {each["name"]: each for each in pod["spec"]["volumes"]}
        own(pod)["resources"] = {key: value for key, value in own(pod)["resources"].items() if value}
    return json.dumps(files, indent=1, sort_keys=True).splitlines()


def differences(one, other):
    return "\n".join(unified_diff(meaning(one), meaning(other)))


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 9))])
async def test_random_edits_are_kept_by_this_kubeadm_and_the_next_and_more_go_on_top(plane, seed):
    choose = random.Random(seed)
    stock = plane.configuration

    def is_shared(offer):
        return offer.name == "the image" or choose.random() < 0.5

    first = random_edits(choose)
    plane.edit(*first)
    assert any(each.blocking for each in await plane.preflight())
    survey, result = await plane.adopt(is_shared)
    assert survey.findings == result.findings == []
    assert not differences(await plane.written(), plane.files)

    plane.install(NEW)
    upgraded = await plane.written()
    assert not differences(upgraded, edited(await plane.written(stock, {}), first))
    plane.run(upgraded)
    assert await plane.preflight() == []

    plane.edit(*random_edits(choose))
    survey, result = await plane.adopt(is_shared)
    assert survey.findings == result.findings == []
    assert not differences(await plane.written(), plane.files)
    assert await plane.preflight() == []


async def test_edits_as_people_spell_them_beside_a_users_patches(plane):
    theirs = [{"op": "add", "path": "/spec/containers/0/command/-", "value": "--theirs=1"}]
    plane.edit(
        (API, flag("--theirs", "--theirs=1")),
        (API, flag("--audit-log-path", "--audit-log-path", "/log/audit")),
        (API, flag("--feature-gates", "--feature-gates=SidecarContainers=true")),
        (API, volume("audit", {"hostPath": {"path": "/log"}}, mountPath="/log", readOnly=False)),
        (SCHEDULER, container(resources={"limits": {"cpu": 0.5, "memory": "1024Mi"}}, misspelt=True)),
        (SCHEDULER, container(ports=[{"name": "metrics", "containerPort": 10259}])),
        ("kubelet", fields(streamingConnectionIdleTimeout="5m", readOnlyPort=0)),
        *((name, repository("mirror.example.com")) for name in (API, MANAGER, SCHEDULER)),
    )
    _, result = await plane.adopt(lambda offer: offer.name not in ("--theirs", "--feature-gates"))
    assert result == Adopted(
        edits=[f"{API}/--feature-gates", f"{API}/--theirs", f"{SCHEDULER}/ports", f"{SCHEDULER}/resources"]
    )
    cluster = plane.configuration.cluster
    assert cluster["apiServer"] == {
        "extraArgs": [{"name": "audit-log-path", "value": "/log/audit"}],
        "extraVolumes": [{"name": "audit", "hostPath": "/log", "mountPath": "/log"}],
    }
    assert cluster["imageRepository"] == "mirror.example.com"
    assert cluster["etcd"] == {"local": {"imageRepository": "registry.k8s.io"}}
    assert plane.configuration.kubelet["streamingConnectionIdleTimeout"] == "5m"
    folder = plane.host.path(ADOPTED_FOLDER)
    assert {file.stat().st_mode & 0o77 for file in (folder, *folder.iterdir())} == {0}

    # A crash has left one file of the patches. The same command mends that.
    whole = adopted.read(plane.host)
    next(folder.glob("*flags*")).unlink()
    action = AdoptEdits(node="cp", control_plane=True, configuration=plane.configuration)
    assert Adopted.model_validate(await adopt_edits(action, plane.work)) == result
    assert adopted.read(plane.host) == whole

    refusing = Preflight(node="cp", control_plane=True, versions=["v1.37.0"], patches=whole)
    (refused,) = check_settings(refusing, plane.host, {})
    assert refused.name == f"removed-settings/{API}/SidecarContainers"

    cpu = f"spec: {{containers: [{{name: {SCHEDULER}, resources: {{limits: {{cpu: 2}}}}}}]}}"
    patches = {f"{API}+json.json": json.dumps(theirs), f"{SCHEDULER}zz.yaml": cpu}
    plane.configuration = plane.configuration.but(patches=patches)
    assert [(each.name, each.blocking) for each in await plane.preflight()] == [
        (f"adopted-edits/cp/{SCHEDULER}/resources", False)
    ]

    plane.install(NEW)
    upgraded = await plane.written()
    assert own(upgraded[API])["command"].count("--theirs=1") == 1
    assert own(upgraded[API])["image"] == f"mirror.example.com/{API}:{NEW}"
    scheduler = own(upgraded[SCHEDULER])
    assert scheduler["livenessProbe"]["httpGet"]["port"] in {10259, *(port["name"] for port in scheduler["ports"])}


async def test_a_users_new_patch_makes_no_hand_edit_of_kubeadms_own_value(plane):
    cpu = f"spec: {{containers: [{{name: {SCHEDULER}, resources: {{requests: {{cpu: 2}}}}}}]}}"
    plane.configuration = plane.configuration.but(patches={f"{SCHEDULER}.yaml": cpu})
    assert [(each.name, each.blocking) for each in await plane.preflight()] == [(f"hand-edits/cp/{SCHEDULER}", False)]
    plane.edit((SCHEDULER, container(resources={"requests": {"cpu": "1"}})))
    assert [(each.name, each.blocking) for each in await plane.preflight()] == [(f"hand-edits/cp/{SCHEDULER}", True)]


async def test_what_cannot_be_adopted_is_named_and_a_change_that_no_node_took_is_undone(plane):
    stock, files = plane.configuration, plane.files
    plane.edit(
        (API, flag("--service-cluster-ip-range", "--service-cluster-ip-range=10.0.0.0/8")),
        (MANAGER, repository("mirror.example.com")),
        (SCHEDULER, lambda pod: own(pod)["command"].insert(0, "wrapper")),
    )
    plane.host.copy(f"{MANIFESTS}/etcd.yaml", f"{MANIFESTS}/etcd.yaml.bak")
    survey = await plane.survey()
    assert survey.offers == []
    assert {each.name for each in survey.findings} == {
        "manifests/cp",
        *(f"hand-edits/cp/{name}" for name in (API, MANAGER, SCHEDULER)),
    }

    plane.run(files)
    flags = [{"name": "v", "value": "bad"}, {"name": "nonsense", "value": "1"}]
    bad = {"scheduler": {"extraArgs": flags, "extraEnvs": [{"name": "A", "value": "b"}]}}
    plane.configuration = stock.but(cluster=stock.cluster | bad, kubelet=stock.kubelet | {"maxPods": -1, "port": 1})
    assert with_offers(plane.configuration, (await plane.survey(to_undo=True)).offers) == stock
