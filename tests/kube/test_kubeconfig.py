"""The real kubectl and Slipway get the same files, and the real API server says who each of them is."""

import asyncio
import base64
import json
import os
import shutil
from contextlib import aclosing

import pytest

from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.kube import credentials, kubeconfig
from slipway_operator.kube.calls import path_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import Credentials, Handover, from_environment, from_text
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.proxies import proxy_from_environment
from slipway_operator.kube.watch import watch_objects
from tests.kube.relays import relay

V1 = "client.authentication.k8s.io/v1"
WHO = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
ADMIN, CERTIFIED, WORKER = "lab-admin", "slipway-lab-client", "system:serviceaccount:slipway-system:slipway-worker"
PLUGIN = """#!/bin/sh
cd "$(dirname "$0")"
printf '{"args": "%s", "env": "%s", "info": %s}\\n' "$*" "$COLOUR" "$(echo $KUBERNETES_EXEC_INFO)" >> calls
cat "$1"
"""


class Files:
    """A folder of kubeconfigs, keys and tokens for the lab."""

    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        self.admin = lab.home.settings.admin_token
        self.worker = json.loads(lab.home.kubeconfig("worker").read_text())["users"][0]["user"]["token"]
        for name in ("ca.crt", "client.crt", "client.key", "server.key"):
            shutil.copy(lab.home.pki / name, folder)
        self.write("token", self.worker + "\n")
        self.write("plugin", PLUGIN).chmod(0o700)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def text(self, name):
        return (self.folder / name).read_text()

    def data(self, name):
        return base64.b64encode(self.text(name).encode()).decode()

    def config(self, user=None, cluster=None, name="a", **context):
        place = {"server": self.lab.home.api_url(), "certificate-authority": "ca.crt"} | (cluster or {})
        return {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name} | context}],
            "clusters": [{"name": name, "cluster": place}],
            "users": [{"name": name, "user": {"token": self.admin} if user is None else user}],
        }

    def plugin(self, answer, status, version=V1, **fields):
        self.write(answer, {"apiVersion": version, "kind": "ExecCredential", "status": status})
        return {
            "exec": {"apiVersion": V1, "command": "./plugin", "args": [answer], "interactiveMode": "Never"} | fields
        }

    def calls(self):
        calls = self.folder / "calls"
        found = [json.loads(line) for line in calls.read_text().splitlines()] if calls.exists() else []
        calls.unlink(missing_ok=True)
        return found

    def kubectl(self, paths, *flags, **env):
        result = self.lab.kubectl("auth", "whoami", "-o=json", *flags, check=False, env={"KUBECONFIG": paths} | env)
        return json.loads(result.stdout)["status"]["userInfo"] if result.exit_code == 0 else result.stderr


@pytest.fixture
def files(make_lab, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    return Files(make_lab(control_planes=0, workers=0, worker=False), tmp_path)


async def who(given):
    async with Kube(given) as kube:
        return (await kube.request("POST", WHO, body=REVIEW))["status"]["userInfo"]


async def test_every_field_gives_the_user_that_kubectl_is(files):
    config, plugin, token = files.config, files.plugin, {"token": files.admin}
    certificate = {"client-certificate": "client.crt", "client-key": "client.key"}
    pair = {"clientCertificateData": files.text("client.crt"), "clientKeyData": files.text("client.key")}
    extra = {"example.com/Team name": ["a", "b"]}
    informed = {
        "tls-server-name": "localhost",
        "disable-compression": True,
        "extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": ["x"]}}],
    }
    beta = {"apiVersion": V1 + "beta1", "interactiveMode": None}
    cases = [
        (ADMIN, config(cluster={"certificate-authority": None, "certificate-authority-data": files.data("ca.crt")})),
        (ADMIN, config(cluster={"certificate-authority": "", "insecure-skip-tls-verify": True, "unknown": 1})),
        (WORKER, config({"tokenFile": "token"})),
        (WORKER, config({"tokenFile": "token"} | token)),
        (CERTIFIED, config(certificate)),
        (CERTIFIED, config({f"{field}-data": files.data(name) for field, name in certificate.items()})),
        ("jo", config(token | {"as": "jo", "as-uid": "7", "as-groups": ["g", "h"], "as-user-extra": extra})),
        (WORKER, config(plugin("a", {"token": files.worker}, env=[{"name": "COLOUR", "value": "red"}]))),
        (WORKER, config(plugin("b", {"token": files.worker}, V1 + "beta1", **beta))),
        (CERTIFIED, config(plugin("c", pair, provideClusterInfo=True, interactiveMode="IfAvailable"), informed)),
        (ADMIN, config(plugin("d", {"token": files.worker}) | token)),
        (CERTIFIED, config(plugin("e", {"token": files.worker}) | certificate)),
    ]
    for name, content in cases:
        path = str(files.write("config", content))
        theirs, their_calls = files.kubectl(path), files.calls()
        ours = await who(from_environment(path))
        assert (ours, files.calls()) == (theirs, their_calls), content["users"][0]["user"].keys()
        assert ours["username"] == name


async def test_what_kubectl_refuses_is_refused_by_name_and_nothing_is_anonymous(files):
    config, plugin, token = files.config, files.plugin, {"token": files.admin}
    twice = config() | {"users": config()["users"] * 2}
    cases = {
        "certificate-authority and its -data": config(cluster={"certificate-authority-data": files.data("ca.crt")}),
        "insecure-skip-tls-verify": config(cluster={"insecure-skip-tls-verify": True}),
        "certificate-authority: cannot read": config(cluster={"certificate-authority": "absent"}),
        "not valid for 'elsewhere'": config(cluster={"tls-server-name": "elsewhere"}),
        "proxy-url": config(cluster={"proxy-url": "ftp://127.0.0.1:1"}),
        "without its key": config({"client-certificate": "client.crt"}),
        "matching pair": config({"client-certificate": "client.crt", "client-key": "server.key"}),
        "tokenFile: cannot read": config({"tokenFile": "absent"}),
        "both a token and a username": config(token | {"username": "u", "password": "p"}),
        "as-groups": config(token | {"as-groups": ["g"]}),
        "auth-provider: gcp": config({"auth-provider": {"name": "gcp"}}),
        "system:anonymous": config({"tokenfile": "token"}),
        "no user named 'b'": config(),
        "no context named 'b'": config() | {"current-context": "b"},
        "two of its users": twice,
        "Unauthorized": config({"token": "wrong"}),
        "exit code 1": config(plugin("a", token, args=["absent"])),
        "(?s)cannot start.*brew it": config(plugin("b", token, command="no-such-plugin", installHint="brew it")),
        "of the apiVersion": config(plugin("c", token, V1 + "beta1")),
        "neither a token": config(plugin("d", {})),
        "exec.apiVersion": config(plugin("e", token, apiVersion=V1 + "alpha1")),
        "interactiveMode: this field": config(plugin("f", token, interactiveMode=None)),
        "not a terminal": config(plugin("g", token, interactiveMode="Always")),
    }
    cases["no user named 'b'"]["contexts"][0]["context"]["user"] = "b"
    for words, content in cases.items():
        path = str(files.write("config", content))
        assert isinstance(files.kubectl(path), str), words
        with pytest.raises((BadInput, KubeError), match=words) as refusal:
            await who(from_environment(path))
        assert files.admin not in str(refusal.value)


async def test_the_first_file_wins_and_each_has_its_own_folder(files):
    first = files.write("one/config", files.config({"tokenFile": "../token"}, {"certificate-authority": "../ca.crt"}))
    second = files.config(name="b", namespace="shop")
    second["users"] += [{"name": "a", "user": {"token": files.admin, "as": "merged-in"}}]
    second, empty = files.write("config", second), files.write("empty", "")
    for order, context, name, namespace in (
        ([files.folder / "absent", empty, first, "", second], None, WORKER, "default"),
        ([second, first], None, ADMIN, "shop"),
        ([second, first], "a", "merged-in", "default"),
    ):
        paths = os.pathsep.join(map(str, order))
        ours = from_environment(paths, context)
        assert await who(ours) == files.kubectl(paths, f"--context={context or ''}")
        assert ((await who(ours))["username"], (await ours.current()).namespace) == (name, namespace)


async def test_both_take_the_same_proxy(files, monkeypatch):
    port = files.lab.home.settings.ports.api
    # This address leads to the lab as well, but unlike 127.0.0.1 it is not exempt from HTTPS_PROXY.
    remote = {"server": f"https://0.0.0.0:{port}", "tls-server-name": "localhost"}
    with relay(port) as (proxy, seen):
        for cluster, env, wanted in (
            ({"proxy-url": f"http://u:p@{proxy}"}, {"NO_PROXY": "*"}, {"http u:p"}),
            (remote | {"proxy-url": f"socks5://u:p@{proxy}"}, {"HTTPS_PROXY": proxy}, {"socks5 u:p"}),
            (remote, {"HTTPS_PROXY": proxy}, {"http"}),
            (remote, {"https_proxy": f"socks5://{proxy}", "no_proxy": "0.0.0.0:1"}, {"socks5"}),
            (remote, {"HTTPS_PROXY": proxy, "NO_PROXY": "example.com, 0.0.0.0/8"}, set()),
            (remote, {"HTTP_PROXY": proxy}, set()),
            ({}, {"HTTPS_PROXY": proxy}, set()),
        ):
            path = str(files.write("config", files.config(cluster=cluster)))
            seen.clear()
            assert (files.kubectl(path, **env)["username"], seen) == (ADMIN, wanted)
            seen.clear()
            with monkeypatch.context() as patch:
                for name, value in env.items():
                    patch.setenv(name, value)
                assert ((await who(from_environment(path)))["username"], seen) == (ADMIN, wanted)
    for scheme in ("http", "socks5"):
        path = files.write("config", files.config(cluster={"proxy-url": f"{scheme}://u:secret@{proxy}"}))
        with pytest.raises(KubeError, match=f"through the proxy {proxy}") as failure:
            await who(from_environment(str(path)))
        assert "secret" not in str(failure.value)


@pytest.mark.parametrize(
    ("host", "exempt", "proxied"),
    [
        ("api.example.com", ["example.com", ".example.com", "*.example.com", "API.example.com:443"], ["ample.com", ""]),
        ("example.com", ["example.com", "*"], [".example.com", "*.example.com", "example.com:80"]),
        ("[fd00::1]:6443", ["fd00::/8", "fd00::1", "[fd00::1]:6443", "*"], ["10.0.0.0/8", "[fd00::1]:443"]),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(host, exempt, proxied):
    for entry in exempt + proxied:
        found = proxy_from_environment(f"https://{host}", {"HTTPS_PROXY": "proxy", "NO_PROXY": entry})
        assert found == ("" if entry in exempt else "http://proxy:80"), entry


async def test_a_process_and_its_children_keep_their_cluster_and_their_last_good_credentials(files, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_SECONDS", -1)
    monkeypatch.setattr(credentials, "_RETRY_SECONDS", -1)
    ours, other = files.config(), files.config({"token": files.worker}, name="b")
    both = {key: ours[key] + other[key] for key in ("contexts", "clusters", "users")}
    parent = from_environment(str(files.write("config", ours)))
    for content, problem in (
        (both | {"current-context": "b"}, ""),
        ("", "no context named 'a'"),
        ('{"clusters": [', "does not hold a kubeconfig"),
        (files.config({"token": files.worker}, {"server": files.lab.home.api_url() + "/other"}), "another cluster"),
        (files.config({"token": files.worker}, {"certificate-authority": "client.crt"}), "another cluster"),
        (files.config({"client-certificate": "client.crt", "client-key": "server.key"}), "matching pair"),
        (files.config({}), "anonymous"),
    ):
        await parent.current()
        files.write("config", content)
        child = Credentials(Handover.model_validate_json(parent.handover().model_dump_json()))
        for each in (parent, child, child):
            assert (await who(each))["username"] == ADMIN
        assert problem in parent.problem and bool(problem) == bool(child.problem)
    files.write("bundle", files.text("client.crt") + files.text("ca.crt"))
    files.write("config", files.config({"tokenFile": "token"}, {"certificate-authority": "bundle"}))
    assert ((await who(parent))["username"], parent.problem) == (WORKER, "")
    files.write("config", "")
    for token in (files.admin, ""):
        files.write("token", token)
        assert (await who(parent))["username"] == ADMIN


async def test_a_new_certificate_gets_new_connections_and_cuts_off_no_watch(files, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_SECONDS", -1)
    certified = files.config({"client-certificate": "client.crt", "client-key": "client.key"})
    async with Kube(from_environment(str(files.write("config", files.config())))) as kube:
        params = {"watch": "true", "fieldSelector": "metadata.name=after-the-renewal"}
        async with kube.open("GET", path_of(CONFIG_MAP, "default"), params=params) as watch:
            files.write("config", certified)
            assert (await kube.request("POST", WHO, body=REVIEW))["status"]["userInfo"]["username"] == CERTIFIED
            files.lab.apply(CONFIG_MAP.new("after-the-renewal", "default"))
            assert b"ADDED" in await watch.content.readline()
        files.lab.delete("ConfigMap", "after-the-renewal")
        for content, name in ((files.config(), ADMIN), (certified, CERTIFIED)):
            files.write("config", content)
            assert (await kube.request("POST", WHO, body=REVIEW))["status"]["userInfo"]["username"] == name


@pytest.mark.parametrize("is_reading", [True, False])
async def test_a_watch_goes_on_when_later_credentials_close_its_connection(files, is_reading):
    def logged_in(name):
        user = {"token": files.admin, "as": name, "as-groups": ["system:masters"]}
        inline = {"certificate-authority": None, "certificate-authority-data": files.data("ca.crt")}
        return from_text(json.dumps(files.config(user, inline)).encode(), "")

    async with Kube(logged_in("first")) as kube, aclosing(watch_objects(kube, CONFIG_MAP, labels="x")) as changes:

        async def next_of(wanted):
            return await anext(obj async for event, obj in changes if event == wanted)

        await next_of("LISTED")
        for name in ("first", "second", "third", "fourth"):
            added = asyncio.create_task(next_of("ADDED")) if is_reading else next_of("ADDED")
            assert kube.credentials.switch_to(logged_in(name))
            await kube.create(CONFIG_MAP, CONFIG_MAP.new(name, "default", labels={"x": ""}))
            assert (await asyncio.wait_for(added, 60))["metadata"]["name"] == name
        await kube.request("DELETE", path_of(CONFIG_MAP, "default"), params={"labelSelector": "x"})


async def test_a_plugin_runs_again_only_on_expiry_or_a_401_and_its_failure_is_told(files, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_SECONDS", -1)
    monkeypatch.setattr(credentials, "_RETRY_SECONDS", -1)
    expired = files.plugin("answer", {"token": files.admin, "expirationTimestamp": "2001-01-01T00:00:00Z"})
    given = from_environment(str(files.write("config", files.config(expired))))

    async def three_requests():
        return {(await who(given))["username"] for _ in range(3)}, len(files.calls())

    assert await three_requests() == ({ADMIN}, 3)
    files.write("answer", "not logged in")
    assert await three_requests() == ({ADMIN}, 3)
    files.plugin("answer", {"token": "revoked"})
    with pytest.raises(KubeError, match="Unauthorized"):
        await who(given)
    files.write("answer", "not logged in")
    with pytest.raises(KubeError, match=r"Unauthorized.*did not print an ExecCredential"):
        await who(given)
    files.calls()
    files.plugin("answer", {"token": files.worker, "expirationTimestamp": "2999-01-01T00:00:00Z"})
    assert await three_requests() == ({WORKER}, 1)


async def test_a_kubeconfig_from_a_secret_runs_nothing_and_reads_no_file(files):
    inline = {"certificate-authority": None, "certificate-authority-data": files.data("ca.crt")}

    def secret(user, cluster=inline):
        return from_text(json.dumps(files.config(user, cluster)).encode(), "Secret a/b")

    assert (await who(secret({"token": files.admin, "as": "jo"})))["username"] == "jo"
    path = str(files.folder / "token")
    plugin = files.plugin("answer", {"token": files.admin}, command=str(files.folder / "plugin"))
    for user in ({"tokenFile": path}, {"client-certificate": path}, {"client-key": path}, plugin):
        with pytest.raises(BadInput, match=f"Secret a/b: it uses {next(iter(user))}"):
            secret(user)
    with pytest.raises(BadInput, match="uses certificate-authority"):
        secret(None, {})
    with pytest.raises(BadInput, match="anonymous"):
        secret({"token_file": path})
    assert files.calls() == []


async def test_a_pod_without_a_kubeconfig_uses_its_service_account_and_no_proxy(files, monkeypatch):
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", files.write("namespace", "slipway-system").parent)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(files.folder))
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(files.lab.home.settings.ports.api))
    pod = from_environment()
    assert ((await who(pod))["username"], pod.choice.namespace, pod.choice.proxy) == (WORKER, "slipway-system", "")
    files.write("token", files.admin)
    pod.expire()
    assert (await who(pod))["username"] == ADMIN
    with pytest.raises(BadInput, match="No kubeconfig"):
        from_environment(context="elsewhere")


async def test_basic_and_oidc_credentials_are_sent_and_none_is_sent_in_the_clear(files):
    async def sent(user, **cluster):
        access = await from_environment(str(files.write("config", files.config(user, cluster)))).current()
        return access.authorization, access.headers

    assert await sent({"username": "a", "password": "b"}) == ("Basic YTpi", ())
    assert await sent({"auth-provider": {"name": "oidc", "config": {"id-token": "t"}}}) == ("Bearer t", ())
    assert await sent({"token": "t", "as": "jo"}, server="http://127.0.0.1:1") == (None, (("Impersonate-User", "jo"),))
