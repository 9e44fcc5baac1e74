"""Scenarios that change what the nodes are set to run, and the faults of values and of people who edit beside them."""

from contextlib import suppress
from random import Random

import yaml
from cryptography import x509

from benchmarks.chaos import scenarios
from benchmarks.chaos.evidence import Facts
from benchmarks.chaos.mixtures import nodes_of
from benchmarks.chaos.rounds import SMALL, Round
from benchmarks.chaos.rules.configuration import CONFIG_MAPS
from benchmarks.harness import await_true
from slipway_operator.activities.reconfigure.kube_proxy import is_rolled_out
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET, RECONFIGURATION, Part
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, merged, name_of
from slipway_operator.lab.admin import Rejected
from slipway_operator.lab.demo import deploy_shop
from slipway_operator.lab.handle import Lab

_SYSTEM = "kube-system"
_KUBELET_FILE = "var/lib/kubelet/config.yaml"
_API_SERVER, _SCHEDULER = "kube-apiserver", "kube-scheduler"
_FLAGS = {_API_SERVER: ("event-ttl", "enable-admission-plugins"), _SCHEDULER: ("v", "kube-api-burst")}
_FIELDS = ("containerLogMaxFiles", "podPidsLimit", "evictionHard", "eventBurst", "maxPods")
_NAME, _MODE = f"{_API_SERVER}/certSANs", "kube-proxy/mode"
_FLAWS: dict[str, Json] = {
    f"{_API_SERVER}/enable-admission-plugins": {
        CLUSTER.field: {"apiServer": {"extraArgs": {"enable-admission-plugins": "NoSuchPlugin"}}}
    },
    "kubelet/evictionHard": {KUBELET.field: {"evictionHard": {"no-such-signal": "1Mi"}}},
}
"""Each passes the check, and then cannot start."""


def _manifest_file(component: str) -> str:
    return f"etc/kubernetes/manifests/{component}.yaml"


def _stored(lab: Lab, part: Part) -> Json:
    return dict(yaml.safe_load(lab.get("ConfigMap", part.config_map, _SYSTEM)["data"][part.key]))


def _facts(kubelet: Json, flags: dict[str, Json], names: list[str]) -> dict[str, str]:
    facts = {f"kubelet/{field}": str(kubelet.get(field)) for field in _FIELDS}
    facts |= {
        f"{component}/{flag}": str(flags[component].get(flag)) for component in flags for flag in _FLAGS[component]
    }
    return facts | ({_NAME: " ".join(sorted(each for each in names if each.endswith(".invalid")))} if flags else {})


def _settings_of(lab: Lab, node: str) -> dict[str, str]:
    if node == CONFIG_MAPS:
        cluster = _stored(lab, CLUSTER)
        flags = {
            component: {each["name"]: each["value"] for each in dig(cluster, section, "extraArgs", default=[])}
            for component, section in ((_API_SERVER, "apiServer"), (_SCHEDULER, "scheduler"))
        }
        return _facts(_stored(lab, KUBELET), flags, dig(cluster, "apiServer", "certSANs", default=[]))
    root, flags, names = lab.root(node), {}, []
    if node in lab.fleet.control_plane_names:
        for component in _FLAGS:
            (container,) = yaml.safe_load((root / _manifest_file(component)).read_text())["spec"]["containers"]
            flags[component] = dict(word.removeprefix("--").partition("=")[::2] for word in container["command"])
        certificate = x509.load_pem_x509_certificate((root / "etc/kubernetes/pki/apiserver.crt").read_bytes())
        names = [
            each.value for each in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        ]
    return _facts(yaml.safe_load((root / _KUBELET_FILE).read_text()), flags, names)


class Reconfigurations(scenarios.Single):
    """A flag, a certificate's name and a kubelet's setting. Every other time, that setting needs a drain."""

    fleet = SMALL.model_copy(update={"control_planes": 3, "workers": 2, "pace": 0.1})
    share = 12
    has_agents = is_rollout = True
    command = "restart kubelet"
    record_kind = "RolloutRecord"
    surveyed = (CONFIG_MAPS,)

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.flaw = ""
        """That of the next round's change."""
        deploy_shop(lab)

    def wanted(self, number: int) -> dict[str, str]:
        field = "podPidsLimit" if number % 2 else "containerLogMaxFiles"
        names = " ".join(sorted(f"api-{each + 1}.invalid" for each in range(number)))
        return {f"{_API_SERVER}/event-ttl": f"{number}h", _NAME: names, f"kubelet/{field}": str(1000 + number)}

    def set_the_scene(self, current: Round) -> None:
        for fact, value in (self.wanted(self.number) | ({self.flaw: "flawed"} if self.flaw else {})).items():
            current.note("asks for", detail=f"{fact}={value}")
        if not self.number % 2:
            current.note("asks for no drain")

    def manifest(self, number: int) -> Json:
        wanted = self.wanted(number)
        api_server = {"extraArgs": {"event-ttl": f"{number}h"}, "certSANs": wanted[_NAME].split()}
        kubelet = {field: int(wanted[f"kubelet/{field}"]) for field in _FIELDS if f"kubelet/{field}" in wanted}
        spec = {CLUSTER.field: {"apiServer": api_server}, KUBELET.field: kubelet}
        spec |= {KUBE_PROXY.field: {"mode": wanted[_MODE]}} if _MODE in wanted else {}
        spec, self.flaw = merged(spec, _FLAWS.get(self.flaw, {})), ""
        return RECONFIGURATION.new("change", annotations=scenarios.PACING) | {"spec": spec}

    def survey(self, node: str) -> Facts:
        return _settings_of(self.lab, node)

    def undone(self, number: int, since: float) -> list[str]:
        found = {node: self.survey(node) for node in (*nodes_of(self.lab), CONFIG_MAPS)}
        return [
            f"{node} has {fact} at {facts[fact]}"
            for node, facts in found.items()
            for fact, value in self.wanted(number).items()
            if facts.get(fact, value) != value
        ]


class OneControlPlane(Reconfigurations):
    """The API goes away with its only server. This one changes kube-proxy too, which runs on one node."""

    fleet = Reconfigurations.fleet.model_copy(update={"control_planes": 1})
    share = 8
    _PROXIED = "cp-1"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.patch("Node", self._PROXIED, {"metadata": {"labels": {"lab.slipway.dev/kube-proxy": "true"}}})
        anywhere = {"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}}
        lab.patch("DaemonSet", "kube-proxy", anywhere, _SYSTEM)

    def wanted(self, number: int) -> dict[str, str]:
        return super().wanted(number) | {_MODE: "nftables" if number % 2 else "iptables"}

    def survey(self, node: str) -> Facts:
        facts = _settings_of(self.lab, node)
        if node == CONFIG_MAPS:
            facts[_MODE] = str(_stored(self.lab, KUBE_PROXY).get("mode"))
        elif node == self._PROXIED:
            await_true("kube-proxy's pod", self._has_a_proxy)
            (pod,) = self.lab.list("Pod", _SYSTEM, labels="k8s-app=kube-proxy")
            facts[_MODE] = self.lab.kubectl("logs", "-n", _SYSTEM, name_of(pod)).stdout.split()[-1].strip("'")
        return facts

    def _has_a_proxy(self) -> bool:
        found = self.lab.get("DaemonSet", "kube-proxy", _SYSTEM)
        return is_rolled_out(found) and dig(found, "status", "numberReady") == 1


class Adoption(scenarios.Kubeadm):
    """Rounds take turns: one adopts fresh hand edits, and the next is an upgrade that must keep them."""

    fleet = scenarios.Kubeadm.fleet.model_copy(update={"workers": 2})
    share = 6

    def set_the_scene(self, current: Round) -> None:
        """What all control planes share goes into a ConfigMap, and the others become patches."""
        value = 100 + (self.number + 1) // 2
        edits = [(node, _SCHEDULER, "kube-api-burst") for node in self.lab.fleet.control_plane_names]
        for node, component, name in [*edits, ("cp-2", _SCHEDULER, "v"), ("worker-1", "kubelet", "maxPods")]:
            if self.number % 2:
                self._edit(node, component, name, value)
            current.note("edited", node, detail=f"{component}/{name}={value}")

    def _edit(self, node: str, component: str, name: str, value: int) -> None:
        file = self.lab.root(node) / (_KUBELET_FILE if component == "kubelet" else _manifest_file(component))
        content = yaml.safe_load(file.read_text())
        if component == "kubelet":
            content[name] = value
        else:
            (container,) = content["spec"]["containers"]
            others = [word for word in container["command"] if not word.startswith(f"--{name}=")]
            container["command"] = [*others, f"--{name}={value}"]
        (draft := file.with_name(".draft")).write_text(yaml.safe_dump(content))
        draft.replace(file)

    def manifest(self, number: int) -> Json:
        if number % 2:
            return RECONFIGURATION.new("adopt") | {"spec": {"adoptEdits": True}}
        return super().manifest(number)

    def survey(self, node: str) -> Facts:
        return _settings_of(self.lab, node)

    def undone(self, number: int, since: float) -> list[str]:
        if number % 2:
            return [f"adopting ran `{run.command}`" for run in self.lab.ledger() if run.start > since]
        return super().undone(number, since)


def ask_for_what_cannot_start(current: Round, chance: Random) -> bool:
    """Other faults strike while it is put back. The person tries once more, and then cancels."""
    scenario = current.scenario
    assert isinstance(scenario, Reconfigurations)
    scenario.flaw = flaw = chance.choice(sorted(_FLAWS))
    scenario.keep_busy(current, chance)
    current.note("planted a flaw", detail=flaw)
    current.person.excuses += 1

    def give_up() -> None:
        current.subject.beyond_repair = True

    def has_failed() -> bool:
        downs = (each for each in current.lab.timeline("down") if each.time > current.began)
        return any(flaw.startswith(f"{each.name}/") for each in downs) or bool(current.failures())

    current.once_put_back(lambda: current.once_put_back(give_up))
    return current.until("the value to fail", has_failed)


def edit_a_config_map(current: Round, chance: Random) -> bool:
    """The person cancels if that makes a step fail, and takes the edit back after the round."""
    lab = current.lab

    def edit(**fields: int | None) -> None:
        found = lab.get("ConfigMap", KUBELET.config_map, _SYSTEM)
        text = yaml.safe_dump(merged(yaml.safe_load(found["data"][KUBELET.key]), fields))
        unchanged = {"resourceVersion": found["metadata"]["resourceVersion"]}
        lab.patch("ConfigMap", KUBELET.config_map, {"metadata": unchanged, "data": {KUBELET.key: text}}, _SYSTEM)

    if current.until("its plan", lambda: current.subject.summary.stages):
        with suppress(Rejected):
            edit(eventBurst=(burst := chance.randint(5, 50)))
            current.note("edited", CONFIG_MAPS, detail=f"kubelet/eventBurst={burst}")
            current.subject.beyond_repair = True
            current.afterwards.callback(edit, eventBurst=None)
            return True
    return False
