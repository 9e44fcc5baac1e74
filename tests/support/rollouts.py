"""Starting, steering and checking rollouts the way a user with only kubectl would."""

from collections import Counter

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.nodes import is_cordoned
from slipway_operator.core.objects import dig, labels_of, name_of
from slipway_operator.core.status import summary_of
from tests.support.waiting import wait_until

TARGET = "v1.34.3"


class Rollout:
    def __init__(self, lab, obj):
        self.lab, self.kind, self.name = lab, obj["kind"], name_of(obj)
        self.namespace, self.uid = obj["metadata"].get("namespace", ""), obj["metadata"]["uid"]
        self.workflow_id = f"{self.kind.lower()}/{self.namespace or '-'}/{self.name}/{self.uid}"

    def get(self):
        return self.lab.get(self.kind, self.name, self.namespace)

    @property
    def status(self):
        return self.get().get("status", {})

    @property
    def summary(self):
        return summary_of(self.get())

    def until(self, phase=None, saying="", *, timeout=120):
        """The first summary that has the phase and the words."""

        def reached():
            summary = self.summary
            text = "\n".join([summary.waiting_for, summary.message, summary.retrying])
            return summary.workflow_id and phase in (None, summary.phase) and saying in text and summary

        return wait_until(reached, f"{self.name} to be {phase or 'anything'}, saying {saying!r}", timeout=timeout)

    def set(self, **options):
        self.patch({"metadata": {"annotations": _annotations(options)}})

    def patch(self, patch):
        self.lab.patch(self.kind, self.name, patch, self.namespace)

    def answer(self, verb, node=None):
        """Answers the open questions, and waits until they are no longer asked."""
        questions = wait_until(lambda: [each for each in self.summary.questions if node in (None, each.node)])
        self.set(**{verb: ",".join(each.token for each in questions)})
        wait_until(lambda: not set(questions) & set(self.summary.questions))
        return questions

    def delete(self, **options):
        self.lab.delete(self.kind, self.name, self.namespace, **options)

    def until_gone(self):
        wait_until(lambda: self.lab.find(self.kind, self.name, self.namespace) is None)


def _annotations(options):
    return {f"slipway.dev/{key.replace('_', '-')}": value and str(value) for key, value in options.items()}


def operation(lab, name, spec, **options):
    return Rollout(lab, lab.apply(OPERATION.new(name, annotations=_annotations(options)) | {"spec": spec}))


def upgrade(lab, to=TARGET, *, name="up", spec=None, **options):
    return operation(lab, name, {"upgrade": {"kubernetesVersion": to}} | (spec or {}), **options)


def custom(lab, *commands, name="job", selector=None, spec=None, **options):
    """One group of commands, by default on the workers."""
    workers = {"matchExpressions": [{"key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist"}]}
    listed = [{command: {}} if isinstance(command, str) else command for command in commands]
    group = {"nodeSelector": workers if selector is None else selector, "template": {"spec": {"commands": listed}}}
    return operation(lab, name, {"custom": {"workflow": [{"spec": group}]}} | (spec or {}), **options)


def kubelets(lab):
    return {name_of(node): node["status"]["nodeInfo"]["kubeletVersion"] for node in lab.list("Node")}


def cordoned(lab):
    return {name_of(node) for node in lab.list("Node") if is_cordoned(node)}


def locks(lab):
    return {name_of(lease) for lease in lab.list("Lease", "slipway-system")}


def agents(lab):
    return [name_of(daemon_set) for daemon_set in lab.list("DaemonSet", "slipway-system")]


def reasons(lab, name):
    """The reasons of an object's Events, with how often each was recorded."""
    return Counter(event["reason"] for event in lab.list("Event", fields=f"involvedObject.name={name}"))


def repeats(lab):
    counts = Counter((run.node, run.command) for run in lab.ledger())
    return {command: times for command, times in counts.items() if times > 1}


def most_down_at_once(lab):
    down, most = set(), 0
    for moment in lab.timeline("cordon", "uncordon"):
        (down.add if moment.event == "cordon" else down.discard)(moment.node)
        most = max(most, len(down))
    return most


def assert_nothing_left(lab):
    assert (cordoned(lab), locks(lab), agents(lab), lab.list("NodeTask")) == (set(), set(), [], [])
    for node in lab.list("Node"):
        keys = [*labels_of(node), *(taint["key"] for taint in dig(node, "spec", "taints", default=[]))]
        assert not [key for key in keys if "slipway.dev" in key and not key.startswith("lab.")]


def assert_budgets_kept(lab):
    """Once a budget has been met, it never falls short."""
    met = set()
    for moment in lab.timeline("budget"):
        assert moment.healthy >= moment.desired or moment.name not in met, moment
        met |= {moment.name} if moment.healthy >= moment.desired > 0 else set()
    assert met
