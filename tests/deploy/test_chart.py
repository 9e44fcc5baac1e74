"""The Helm chart and the compose file, through the real helm and docker-compose."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from deploy.generate import FOLDER, generated
from slipway_operator.activities.rollout.plan import stranded_pods
from slipway_operator.core.objects import name_of
from slipway_operator.lab.install import install
from slipway_operator.worker.built_in_temporal import VERSION, database_options
from slipway_operator.worker.install import crds, manifests
from slipway_operator.worker.registry import all_apis
from slipway_operator.worker.settings import Settings
from tests.deploy.helm import OWN_TEMPORAL, ROOT, TOOLS, documents, env_of, pods, render

REQUIRED = ("image=slipway:1", "temporal.address=temporal:7233")
EVERY_API = tuple(f"apis.{api.name}=true" for api in all_apis())


@pytest.fixture(scope="module")
def tools():
    return install(TOOLS)


def test_the_generated_files_are_current():
    assert {file.name: file.read_text() for file in FOLDER.iterdir()} == generated(), "run: python -m deploy.generate"


@pytest.mark.e2e
def test_the_chart_grants_exactly_what_the_tests_run_under(tools):
    rendered = documents(render(tools, *REQUIRED, *EVERY_API, "installCrds=false", "priorityClassName=own"))
    access = [each for each in rendered if each["kind"] not in ("Deployment", "PodDisruptionBudget")]
    in_the_lab = [each for each in manifests() if each["kind"] != "Namespace"]
    assert sorted(json.dumps(each, sort_keys=True) for each in access) == sorted(
        json.dumps(each, sort_keys=True) for each in in_the_lab
    )


@pytest.mark.e2e
def test_an_api_that_is_off_brings_no_permissions_and_any_namespace_will_do(tools):
    result = render(
        tools, *REQUIRED, "apis.node-rollout=false,apis.reconfigure=false", "installCrds=false", namespace="ops"
    )
    assert {name_of(each) for each in documents(result) if "RoleBinding" in each["kind"]} == {
        "slipway-agent",
        "slipway-health-checks",
        "slipway-signing-key",
        "slipway-worker-kubeadm",
    }
    rules = [(each["kind"], rule) for each in documents(result) for rule in each.get("rules", [])]
    secrets = [(kind, rule.get("resourceNames")) for kind, rule in rules if "secrets" in rule.get("resources", [])]
    assert secrets == [("Role", ["slipway-signing-key"])]
    assert "slipway-system" not in result.stdout


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (REQUIRED[:1], "temporal.address"),
        ((*REQUIRED, "apis.kubadm=true"), "no such API"),
        ((*REQUIRED, "temporal.server.enabled=true"), "takes no address"),
    ],
)
@pytest.mark.e2e
def test_a_missing_or_wrong_value_is_named(tools, values, words):
    result = render(tools, *values)
    assert result.returncode and words in result.stderr


@pytest.mark.e2e
def test_each_kind_of_worker_gets_its_own_pod_settings_and_the_selector_stays(tools):
    def settings(name):
        return {
            "podLabels": {"team": name, "tier": 1, "app.kubernetes.io/name": "other"},
            "podAnnotations": {"k8s.v1.cni.cncf.io/networks": name, "prometheus.io/scrape": "false"},
            "dnsPolicy": "None",
            "env": [{"name": name, "value": "set"}],
            "dnsConfig": {"searches": [name]},
            "volumes": [{"name": name, "configMap": {"name": name}}],
            "volumeMounts": [{"name": name, "mountPath": "/extra"}],
        }

    values = settings("slipway-worker") | {"ansible": settings("slipway-ansible") | {"replicas": 1}}
    flags = [f"--set-json={key}={json.dumps(value)}" for key, value in values.items()]
    result = render(tools, *REQUIRED, "temporal.tlsSecret=tls", "installCrds=false", flags=flags)
    assert pods(result).keys() == {"slipway-worker", "slipway-ansible"}
    for name, pod in pods(result).items():
        # No slipway.dev/temporal either: it would make a rollout refuse a cluster of one node.
        assert pod["metadata"]["labels"] == {"app.kubernetes.io/name": name, "team": name, "tier": "1"}
        assert pod["metadata"]["annotations"] == settings(name)["podAnnotations"] | {"prometheus.io/port": "9090"}
        assert (pod["spec"]["dnsPolicy"], pod["spec"]["dnsConfig"]) == ("None", {"searches": [name]})
        assert {variable for variable, value in env_of(pod).items() if value == "set"} == {"slipway-worker", name}
        for listed in (pod["spec"]["volumes"], pod["spec"]["containers"][0]["volumeMounts"]):
            assert [each["name"] for each in listed] == [name, "temporal"]
    selectors = {name_of(each): each["spec"]["selector"] for each in documents(result) if each["kind"] == "Deployment"}
    assert selectors == {name: {"matchLabels": {"app.kubernetes.io/name": name}} for name in pods(result)}


@pytest.mark.e2e
def test_every_pod_can_pull_from_a_private_registry_and_work_behind_a_proxy(tools):
    proxy = ("proxy.https=http://proxy.example.com:3128", "proxy.noProxy=temporal")
    result = render(tools, *REQUIRED, *proxy, "ansible.replicas=1", "imagePullSecrets[0].name=registry")
    assert pods(result).keys() == {"slipway-worker", "slipway-ansible", "slipway-crds"}
    for pod in pods(result).values():
        assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
        assert env_of(pod)["HTTPS_PROXY"] == "http://proxy.example.com:3128"
        assert env_of(pod)["NO_PROXY"] == "$(KUBERNETES_SERVICE_HOST),.svc,.cluster.local,temporal"
    accounts = {name_of(each): each for each in documents(result) if each["kind"] == "ServiceAccount"}
    assert accounts["slipway-agent"]["imagePullSecrets"] == [{"name": "registry"}]


@pytest.mark.parametrize("flag", ["--api-versions=security.openshift.io/v1", "--set=arbitraryUid=true"])
@pytest.mark.e2e
def test_on_openshift_no_pod_names_its_uid(tools, flag):
    rendered = pods(render(tools, *REQUIRED, "ansible.replicas=1", flags=[flag]))
    restricted = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert [pod["spec"]["securityContext"] for pod in rendered.values()] == [restricted] * 3
    assert env_of(rendered["slipway-ansible"])["HOME"] == "/dev/shm"


@pytest.mark.e2e
def test_default_options_reach_the_workers_as_they_were_written(tools):
    options = {"drain": False, "max-unavailable": 2, "wait-for-pods": "app in (a, b),owner!=o'neil"}
    result = render(tools, *REQUIRED, flags=[f"--set-json=defaultOptions={json.dumps(options)}"])
    assert env_of(pods(result)["slipway-worker"])["SLIPWAY_DEFAULT_OPTIONS"].splitlines() == [
        "drain=false",
        "max-unavailable=2",
        f"wait-for-pods={options['wait-for-pods']}",
    ]


@pytest.mark.e2e
def test_agents_run_the_workers_image_unless_a_python_image_is_named(tools):
    for values, images in (((), {"AGENT": "slipway:1"}), (("pythonImage=python:3",), {"PYTHON": "python:3"})):
        env = env_of(pods(render(tools, *REQUIRED, *values))["slipway-worker"])
        assert {name.split("_")[1]: value for name, value in env.items() if name.endswith("_IMAGE")} == images


@pytest.mark.e2e
def test_the_charts_own_temporal_is_pinned_open_to_workers_alone_and_known_as_temporal(tools):
    result = render(tools, *OWN_TEMPORAL, "ansible.replicas=1", namespace="ops")
    own = {each["kind"]: each["spec"] for each in documents(result) if name_of(each) == "slipway-temporal"}
    server = pods(result)["slipway-temporal"]
    labels, (container,) = server["metadata"]["labels"], server["spec"]["containers"]
    assert labels[stranded_pods.LABEL] == "true"
    assert container["image"].endswith(f":{VERSION}")
    tuned = database_options(Path(f"/data/temporal-{VERSION}.db"), synchronous="FULL")
    assert {"--ui-ip=127.0.0.1", *tuned} <= set(container["args"])
    assert own["Service"]["selector"] == own["NetworkPolicy"]["podSelector"]["matchLabels"]
    assert own["Service"]["selector"].items() <= labels.items()

    ((clients,),) = [rule["from"] for rule in own["NetworkPolicy"]["ingress"]]
    assert clients.keys() == {"podSelector"}
    (allowed,) = clients["podSelector"]["matchExpressions"]
    labelled = [pod for pod in pods(result).values() if "metadata" in pod]
    let_in = [pod for pod in labelled if pod["metadata"]["labels"][allowed["key"]] in allowed["values"]]
    assert [env_of(pod)["TEMPORAL_ADDRESS"] for pod in let_in] == ["slipway-temporal.ops.svc:7233"] * 2
    assert env_of(let_in[0])["SLIPWAY_RETENTION"] == "90d"
    assert "SLIPWAY_RETENTION" not in env_of(pods(render(tools, *REQUIRED))["slipway-worker"])


@pytest.mark.e2e
def test_a_client_certificate_needs_no_ca_beside_it(tools):
    tls = ("temporal.tlsSecret=tls", "temporal.clientCertificate=true", "temporal.publicCa=true")
    env = env_of(pods(render(tools, *REQUIRED, *tls))["slipway-worker"])
    assert {name.removeprefix("TEMPORAL_") for name in env if "TLS" in name} == {
        "TLS",
        "TLS_CLIENT_CERT_PATH",
        "TLS_CLIENT_KEY_PATH",
    }


@pytest.mark.e2e
def test_an_upgrade_that_reuses_the_values_of_0_1_0_renders_the_same(tools, tmp_path):
    values = yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())
    old = ("image", "apis", "installCrds", "temporal", "replicas", "env", "resources", "nodeSelector", "tolerations")
    reused = {key: values[key] for key in old} | {"ansible": {"replicas": 0, "image": "", "nodeSelector": {}}}
    del reused["temporal"]["publicCa"], reused["temporal"]["server"]
    chart = shutil.copytree(ROOT / "deploy/chart", tmp_path / "chart")
    (chart / "values.yaml").write_text(yaml.safe_dump(reused))
    given = (*REQUIRED, "ansible.replicas=1", "temporal.tlsSecret=tls")
    assert documents(render(tools, *given, chart=chart)) == documents(render(tools, *given))
    assert pods(render(tools, *given))["slipway-worker"]["spec"]["securityContext"]["runAsUser"] == 65532


@pytest.mark.e2e
def test_gardeners_registration_gives_each_seed_a_worker_that_its_network_policies_let_out(tools):
    (extension,) = yaml.safe_load_all((ROOT / "deploy/gardener/extension.yaml").read_text())
    deployment, registration = yaml.safe_load_all((ROOT / "deploy/gardener/controller-registration.yaml").read_text())
    assert (
        extension["spec"]["resources"]
        == registration["spec"]["resources"]
        == [{"kind": "ContainerRuntime", "type": "gvisor"}]
    )
    assert registration["spec"]["deployment"]["deploymentRefs"] == [{"name": name_of(deployment)}]
    values = extension["spec"]["deployment"]["extension"]["values"]
    assert values == deployment["helm"]["values"]

    flags = [f"--set-json={key}={json.dumps(value)}" for key, value in values.items()]
    result = render(tools, "gardener.seed.name=eu-1", namespace="extension-runtime-gvisor-x", flags=flags)
    (worker,) = pods(result).values()  # No hook: gardenlet would drop it.
    assert (env_of(worker)["SLIPWAY_APIS"], env_of(worker)["SLIPWAY_TASK_QUEUE"]) == ("gardener", "slipway-eu-1")
    assert {key.partition("/")[2] for key, value in worker["metadata"]["labels"].items() if value == "allowed"} == {
        "to-dns",
        "to-runtime-apiserver",
        "to-all-shoots-kube-apiserver-tcp-443",
        "to-private-networks",
        "to-public-networks",
    }


def test_the_api_server_accepts_the_chart_and_its_hook_may_install_the_crds(tools, make_lab, monkeypatch):
    lab = make_lab()
    options = (
        "temporal.tlsSecret=tls",
        "temporal.clientCertificate=true",
        "temporal.apiKeySecret=key",
        "ansible.replicas=1",
        "imagePullSecrets[0].name=registry",
        "dnsConfig.searches[0]=example.com",
    )
    result = render(tools, *REQUIRED, *EVERY_API, *options)
    workers = [each for each in documents(result) if each["kind"] == "Deployment"]
    lab.kubectl("apply", "--server-side", "--force-conflicts", "--validate=strict", "-f", "-", input=result.stdout)
    own = render(tools, *OWN_TEMPORAL, flags=["--show-only=templates/temporal.yaml"])
    lab.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", input=own.stdout)

    assert [(each["spec"]["replicas"], each["spec"]["strategy"]["type"]) for each in workers] == [
        (2, "Recreate"),
        (1, "Recreate"),
    ]
    pod = workers[0]["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] |= {"name": "worker", "namespace": "slipway-system"}
    admitted = lab.request("POST", "/api/v1/namespaces/slipway-system/pods?dryRun=All", pod)
    assert admitted["spec"]["preemptionPolicy"] == "Never"
    lab.delete("PriorityClass", "slipway-worker")
    for variable in workers[0]["spec"]["template"]["spec"]["containers"][0]["env"]:
        if variable["name"] != "TMPDIR":
            monkeypatch.setenv(variable["name"], variable.get("value", "secret"))
    settings = Settings.load()
    assert (settings.temporal_address, settings.temporal_tls_key) == ("temporal:7233", Path("/temporal/tls.key"))
    assert set(settings.apis) == {api.name for api in all_apis()}
    monkeypatch.undo()

    as_hook = ("--as", "system:serviceaccount:slipway-system:slipway-crds")
    lab.kubectl("delete", "crd", name_of(crds()[1]))
    lab.kubectl("apply", "--server-side", *as_hook, "-f", "-", input=json.dumps(crds()[1]))
    assert lab.kubectl("auth", "can-i", "patch", "crd/others.example.com", *as_hook, check=False).exit_code == 1


@pytest.mark.e2e
def test_the_compose_file_is_valid_pinned_and_on_loopback(tools):
    env = {"PATH": os.defpath, "HOME": "/home/user", "POSTGRES_PASSWORD": "x"}
    done = subprocess.run([tools / "docker-compose", "config", "--format=json"], cwd=ROOT, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    assert all(service["image"].partition(":")[2][:1].isdigit() for service in services if "build" not in service)
