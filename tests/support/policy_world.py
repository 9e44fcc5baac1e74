"""A small model of a cluster, in which policies' real decisions steer rollouts that have real plans and records."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import pytest

from slipway_operator.activities.kubeadm import actions, models
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.plan import plan_operation
from slipway_operator.activities.kubeadm.rollback import rollback_spec
from slipway_operator.activities.kubeadm.rolled_back import RollbackMark
from slipway_operator.activities.kubeadm.steps import KubeadmEnvironment
from slipway_operator.activities.maintenance.children import Child, live_options, steering
from slipway_operator.activities.maintenance.decisions import (
    decide_from_children,
    heading_for,
    is_ready,
    policy_status,
)
from slipway_operator.activities.maintenance.following import may_change, needs_records
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, Intent, memory_of
from slipway_operator.activities.maintenance.plan import Survey, decide_from_cluster
from slipway_operator.activities.maintenance.rollbacks import nodes_rolling_back
from slipway_operator.activities.maintenance.situation import Situation
from slipway_operator.activities.maintenance.standing import Standing
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT, options_of, spec_of
from slipway_operator.activities.node_rollout.plan import plan_rollout
from slipway_operator.activities.rollout.visit.models import INSTALL_FAILED, INSTALLED, PENDING, PackageNote
from slipway_operator.activities.rollout.visit.plan import (
    has_part,
    has_work_in_drain,
    part_of,
    spared_steps,
    visiting_stage,
)
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL, kubelet_version
from slipway_operator.core.objects import annotate, is_controlled_by, merged, name_of, timestamp
from slipway_operator.core.packages import CheckPackages, FetchPackages, InstallPackages, PackageChange, PackageUpdates
from slipway_operator.core.plan import Plan
from slipway_operator.core.policy import Policy, window_state
from slipway_operator.core.progress import Decision, NodeProgress, Outcome, State
from slipway_operator.core.schedule import failure_token
from slipway_operator.core.status import Phase, Question, Summary, fingerprint, summary_of
from slipway_operator.core.steps import Drain, OnNode
from slipway_operator.core.trial import COMPONENTS
from slipway_operator.core.versions import Version

LATEST = {33: Version(1, 33, 7), 34: Version(1, 34, 3), 35: Version(1, 35, 1)}


def remembered(read):
    """Reading an object again and again would take most of a test's time."""
    by_text = lru_cache(maxsize=256)(lambda text: read(json.loads(text)))
    return lambda obj: by_text(json.dumps(obj))


def request_of(policy):
    return {key: policy[key] for key in ("metadata", "spec")}


def _intent(policy):
    try:
        return Intent.of(policy, {})
    except BadInput:
        return None


child_of, controls_of, intent_of = map(remembered, (Child.of, Controls.of, _intent))


def patch(obj, change):
    for key, value in change.items():
        if value is None:
            obj.pop(key, None)
        elif isinstance(value, dict):
            patch(obj.setdefault(key, {}), value)
        else:
            obj[key] = value


@dataclass
class Run:
    obj: dict
    plan: Plan | None = None
    records: dict = field(default_factory=dict)

    @property
    def ref(self):
        return Ref.to(models.OPERATION if self.obj["kind"] == "Operation" else NODE_ROLLOUT, self.obj)

    @property
    def summary(self):
        return summary_of(self.obj)

    def show(self, phase, **fields):
        patch(self.obj, Summary(phase=phase, workflow_id=self.ref.workflow_id, **fields).patch())

    def set(self, name, value):
        patch(self.obj, annotate({f"slipway.dev/{name}": value}))


class World:
    """`ailments` holds pairs of a node and one of these:

    budget, preflight, agent, kubelet, sticky (it always asks for a reboot), reverts (its kubelet goes back), mirror
    (it reaches no packages), download (it reaches only their index), runtime (a new one does not come up) and undoes
    (it never keeps a new openssl).
    """

    def __init__(self, **spec):
        self.now = datetime(2026, 1, 5, tzinfo=UTC)
        self.nodes = {}
        self.policies = {}
        self.runs = []
        self.shown = {}
        self.events = []
        self.started = []
        self.done = Counter()
        """How often each node has had each step, and a `boot`."""
        self.sentinels = set()
        self.offered = {}
        """The version of each package on the mirror."""
        self.installed = defaultdict(dict)
        self.downloads = {}
        self.doubts = {}
        self.ailments = set()
        self.rolled_back = {}
        """The nodes that must stay as they are, each with the versions that the policies named at the time."""
        self.latest = dict(LATEST)
        self.components = self.configured = Version(1, 33, 5)
        self.life = timedelta(days=365)
        self.expiry = self.now + timedelta(days=100)
        self._uids = 0
        self.join("cp", **{CONTROL_PLANE_LABEL: ""})
        self.join("a")
        self.join("b")
        self.now += timedelta(minutes=1)
        self.create("cluster", **spec)

    def _stored(self, obj):
        self._uids += 1
        stamp = {"uid": f"uid-{self._uids:04}", "creationTimestamp": timestamp(self.now), "generation": 1}
        return merged(obj, {"metadata": stamp})

    def join(self, name, version="v1.33.5", **labels):
        metadata = {"name": name, "labels": labels | {"kubernetes.io/hostname": name}}
        status = {"nodeInfo": {"kubeletVersion": version}, "conditions": [{"type": "Ready", "status": "True"}]}
        self.nodes[name] = self._stored({"metadata": metadata, "status": status})

    def kubelet(self, node):
        return str(kubelet_version(self.nodes[node]))

    def set_kubelet(self, node, version):
        self.nodes[node]["status"]["nodeInfo"]["kubeletVersion"] = version

    def publish(self, *packages):
        self.offered |= {name: self.offered.get(name, 0) + 1 for name in packages}

    def pending(self, node):
        return {name: version for name, version in self.offered.items() if self.installed[node].get(name) != version}

    def create(self, name, **spec):
        if old := self.policies.get(name):
            self.runs = [run for run in self.runs if not is_controlled_by(run.obj, old["metadata"]["uid"])]
        self.policies[name] = self._stored(MAINTENANCE_POLICY.new(name) | {"spec": spec})

    def edit(self, name="cluster", **spec):
        policy = self.policies[name]
        policy["spec"] = {key: value for key, value in (policy["spec"] | spec).items() if value is not None}
        policy["metadata"]["generation"] += 1

    def retry(self, name="cluster"):
        policy = self.policies[name]
        questions = self.shown[name].summary.questions if name in self.shown else []
        tokens = [*controls_of(request_of(policy)).retry, *(each.token for each in questions)]
        patch(policy, annotate({"slipway.dev/retry": ",".join(tokens)}))
        if any(each.token.startswith("RolledBack") for each in questions):
            self.rolled_back.clear()

    def intent(self, name="cluster"):
        return intent_of(request_of(self.policies[name]))

    def add(self, manifest):
        self.runs.append(Run(self._stored(manifest)))
        return self.runs[-1]

    def roll_back(self, node, to="v1.33.5"):
        spec = rollback_spec({node: Version.parse(to)}, list(self.nodes.values()), [])
        marks = {"slipway.dev/purpose": models.ROLL_BACK}
        return self.add(models.OPERATION.new(f"rollback-{self._uids}", annotations=marks) | {"spec": spec})

    @property
    def open_runs(self):
        return [run for run in self.runs if not run.summary.finished]

    def holder(self, node):
        return next((r for r in self.open_runs for p in r.records.values() if p.node == node and p.holding), None)

    def _plane(self):
        return ControlPlane({"cp": dict.fromkeys(COMPONENTS, (self.components, True))}, self.configured)

    def think(self, name="cluster", *, lost=False):
        """Until the workflow would wait. A workflow that is `lost` writes its status and does nothing more."""
        policy = self.policies[name]
        for _ in range(10):
            verdict = self._assess(name)
            patch(policy, policy_status(policy, verdict, self.now))
            self.events += verdict.events
            if summary := verdict.summary:
                self.shown[name] = verdict
                assert not summary.questions or f"slipway retry maintenancepolicy/{name}" in summary.message
            if lost:
                return verdict
            self.runs = [run for run in self.runs if run.ref not in verdict.discard]
            if verdict.action == "start":
                intent = self.intent(name)
                assert not [run for run in self.open_runs if is_controlled_by(run.obj, policy["metadata"]["uid"])]
                assert not intent.spec.suspend and window_state(intent.options.window, "UTC", self.now)[0]
                self.started.append(child_of(self.add(verdict.manifest).obj).work)
            elif verdict.action != "conclude":
                assert verdict.action != "sleep" or verdict.until > self.now
                for run in (run for run in self.open_runs if run.ref == verdict.child):
                    options = (intent := self.intent(name)) and live_options(child_of(run.obj).work, intent)
                    orders = verdict.orders.patch(run.obj, fingerprint(policy))
                    patch(run.obj, merged(steering(run.obj, options, controls_of(request_of(policy))), orders))
                return verdict
        pytest.fail("it never waits")

    def _assess(self, name):
        policy = self.policies[name]
        ref = Ref.to(MAINTENANCE_POLICY, policy)
        nodes = list(self.nodes.values())
        intent = self.intent(name)
        at = Situation(
            ref,
            policy["metadata"]["generation"],
            self.now,
            intent,
            problem="" if intent else "It is invalid.",
            memory=memory_of(policy),
            children=[child_of(run.obj) for run in self.runs if is_controlled_by(run.obj, ref.uid)],
            nodes=nodes,
            rolling_back=nodes_rolling_back([run.obj for run in self.runs], nodes),
            controls=controls_of(request_of(policy)),
            was_ready=is_ready(policy),
        )
        for run in (run for run in self.runs if at.in_hand and run.ref == at.in_hand.ref):
            at = replace(at, standing=Standing.of(run.plan))
            if needs_records(at, at.in_hand):
                at = replace(at, standing=Standing.of(run.plan, [(i, p) for (i, _), p in run.records.items()]))
        if verdict := decide_from_children(at):
            return verdict
        rivals = {other: self.intent(other) for other in self.policies if other != name and self.intent(other)}
        latest = self.latest.get(int((intent.spec.kubernetes_version or "v1.0").split(".")[1]))
        headings = {other: heading_for(self.policies[other]) for other in rivals}
        return decide_from_cluster(at, intent, Survey(nodes, self._plane(), latest, rivals, {}, headings))

    def tick(self, run, pick=min):
        """Takes the rollout one step further, as the engine would. Says whether anything happened."""
        before = run.summary, dict(run.records)
        self.now += timedelta(seconds=1)
        controls = child.controls if (child := child_of(run.obj)) else controls_of(run.obj)
        if controls.stop:
            for key, progress in run.records.items():
                if not progress.over and progress.state != State.FAILED:
                    run.records[key] = progress.waiting("").but(state=State.CANCELLED, holding=False)
            run.show(Phase.CANCELLED, finished=True)
        elif controls.paused:
            run.show(Phase.PAUSED)
        elif run.plan:
            self._advance(run, controls, pick)
        else:
            self._plan(run)
        return before != (run.summary, run.records)

    def _plan(self, run):
        nodes = list(self.nodes.values())
        try:
            if run.ref.kind == NODE_ROLLOUT:
                blueprint = plan_rollout(spec_of(run.obj, exact=True), options_of(run.obj), nodes)
            else:
                environment = KubeadmEnvironment(models.KubeadmOptions.of(run.obj), "http://mirror", latest=LATEST)
                blueprint = plan_operation(models.spec_of(run.obj, exact=True), environment, nodes, self._plane())
        except BadInput as error:
            return run.show(Phase.FAILED, message=str(error), settled=True)
        run.plan = Plan(**dict(blueprint), owner=run.ref, signature="", policy=Policy())
        return run.show(Phase.RUNNING, stage=1)

    def _advance(self, run, controls, pick):
        waves = [(index, wave) for index, stage in enumerate(run.plan.stages) for wave in stage.waves]
        for index, wave in waves:
            if left := [n for n in wave.nodes if (index, n) not in run.records or not run.records[index, n].over]:
                break
        else:
            left_out = sorted({each.node for each in run.records.values() if each.state == State.SKIPPED})
            return run.show(Phase.SUCCEEDED, finished=True, left_out=left_out)
        stage = run.plan.stages[index]

        def questions():
            failed = [each for each in run.records.values() if each.state == State.FAILED]
            return {
                p.node: Question(answer="retry", token=failure_token(run.ref, stage.name, p), node=p.node)
                for p in failed
            }

        begun = [node for node in left if (index, node) in run.records]
        for node in pick([left[:1], left[1:2] or left[:1]]) if not (wave.serial or questions()) else begun or left[:1]:
            progress = run.records.get((index, node))
            if progress and progress.state == State.FAILED:
                if verb := controls.answer_to(questions()[node]):
                    run.records[index, node] = progress.decided(Decision(verb=verb, attempt=progress.attempt), self.now)
            elif progress or stage.non_disruptive or not self.holder(node):
                progress = progress or NodeProgress(node=node, stage=stage.name, titles=[s.title for s in stage.steps])
                progress = progress.admitted(self.now) if progress.state == State.WAITING else progress
                run.records[index, node] = self._step(run, stage, progress)
        asked = list(questions().values())
        message = next((each.message for each in run.records.values() if each.state == State.FAILED), "")
        return run.show(Phase.FAILED if asked else Phase.RUNNING, stage=index + 1, questions=asked, message=message)

    def _step(self, run, stage, progress):
        if progress.step == len(stage.steps):
            return progress.released(self.now)
        node = self.nodes[progress.node]
        if (child := child_of(run.obj)) and progress.step <= stage.decisive_step(progress.skipped):
            name = run.obj["metadata"]["ownerReferences"][0]["name"]
            intent = self.intent(name)
            if not (intent and may_change(child, intent, fingerprint(self.policies[name]), node)):
                return progress.waiting(f"maintenancepolicy/{name} to let it go on", held=True)
            self._assert_wanted(name, child, stage.steps[progress.step], node)
        step = stage.steps[progress.step]
        if child and part_of(step) == "reboot":
            spec = self.policies[run.obj["metadata"]["ownerReferences"][0]["name"]]["spec"]
            if spec.get("reboot") != "IfRequired":
                return progress.after(Outcome(result="skipped"), self.now)
        if part_of(step) == "check":
            return progress.after(self._check_visit(run, stage, progress), self.now)
        return progress.after(self._perform(run, stage, step, progress.node), self.now)

    def _check_visit(self, run, stage, progress):
        node = progress.node
        if (node, "agent") in self.ailments and not has_part(stage, "own"):
            return Outcome.failure(f"{node}: check-reboot failed: it is blocked.")
        due = {"own"}
        if visiting_stage(run.plan, node) is stage:
            due |= {"install"} if self.downloads.get((run.ref.uid, node)) else set()
            due |= {"reboot"} if node in self.sentinels or "install" in due or has_work_in_drain(stage) else set()
        spared = spared_steps(stage, progress.step, due)
        return Outcome(result="needless") if spared is None else Outcome(spares=spared)

    def _update(self, run, what, node, ails):
        def noting(key, versions):
            changes = [PackageChange(name=name, new=str(version)) for name, version in versions.items()]
            updates = PackageUpdates(changes=changes, kept_back=["kubelet", "held-one"])
            return Outcome(data={key: PackageNote.of(updates).wire()})

        if what != InstallPackages.name:
            if "mirror" in ails or ("download" in ails and what == FetchPackages.name):
                return Outcome.failure(f"{node}: {what} failed: the mirror is down.")
            self.downloads[run.ref.uid, node] = self.pending(node)
            return noting(PENDING, self.pending(node))
        new = self.downloads[run.ref.uid, node]
        if "runtime" in ails and "containerd" in new:
            return Outcome.failure(f"{node}: the old runtime was put back.").but(data={INSTALL_FAILED: True})
        self.installed[node] |= {name: new[name] for name in new if (name, True) != ("openssl", "undoes" in ails)}
        self.sentinels |= {node} if "kernel" in new else set()
        return noting(INSTALLED, new)

    def _assert_wanted(self, name, child, step, node):
        """S12, judged by the policy's spec as it stands and by what people have done."""
        spec = self.policies[name]["spec"]
        assert self.intent(name).claims(node) and not spec.get("suspend")
        assert child.packages in ("", ",".join(sorted(spec.get("packages", []))))
        assert spec.get("reboot") == "IfRequired" or not {"reboot", "check-reboots"} & {*child.works}
        if child.work in ("renew", "check-certs"):
            assert spec.get("renewCertificatesWithin")
        elif child.work == "upgrade":
            assert child.version == spec["kubernetesVersion"] or child.version.startswith(
                spec["kubernetesVersion"] + "."
            )
            if isinstance(step, OnNode) and (then := self.rolled_back.get(name_of(node))):
                assert (
                    spec["kubernetesVersion"] != then["named"].get(name)
                    and Version.parse(child.version) > then["cluster"]
                )

    def _perform(self, run, stage, step, node):
        what = step.action if isinstance(step, OnNode) else getattr(step, "name", step.type)
        self.done[node, what] += 1
        ails = {ailment for each, ailment in self.ailments if each == node}
        if isinstance(step, Drain) and "budget" in ails:
            lines = [f"{node}: drain failed: timed out, waiting for 1 pod to leave:", f"  shop/db-{node} is held."]
            return Outcome.failure("\n".join([*lines, f"{node} is still cordoned."]))
        if (what, True) in (("preflight", "preflight" in ails), ("check-reboot", "agent" in ails)):
            return Outcome.failure(f"{node}: {what} failed: it is blocked.")
        match what:
            case "check-reboot":
                data = (
                    {"rebootDoubt": self.doubts[node]}
                    if node in self.doubts
                    else {"rebootRequired": node in self.sentinels}
                )
                return Outcome(data=data)
            case "reboot" if node in self.sentinels or not step.arguments.get("ifRequired"):
                self.done[node, "boot"] += 1
                if "sticky" in ails:
                    return Outcome(data={"bootId": "new", "rebootInVain": "the sentinel exists"})
                self.sentinels.discard(node)
                return Outcome(data={"bootId": "new"})
            case CheckPackages.name | FetchPackages.name | InstallPackages.name:
                return self._update(run, what, node, ails)
            case actions.ReadCertificates.name:
                certificate = {"name": "apiserver", "expires": self.expiry, "serial": "1", "authority": "ca"}
                return Outcome(data={"certificates": [certificate]})
            case actions.RenewCertificate.name:
                self.expiry = self.now + self.life
            case actions.KubeadmUpgrade.name if node == "cp":
                self.components = self.configured = max(self.components, Version.find(stage.name))
            case actions.UpgradeKubelet.name if "kubelet" in ails:
                return Outcome.failure(f"{node}: the kubelet did not come up.")
            case actions.UpgradeKubelet.name if "reverts" not in ails:
                self.set_kubelet(node, step.arguments["version"])
                self.rolled_back.pop(node, None)
            case actions.RestoreKubelet.name:
                to = step.arguments["version"]
                patch(
                    self.nodes[node],
                    RollbackMark(operation=run.ref.uid, kubelet=to, cluster=str(self.components)).patch(),
                )
                self.set_kubelet(node, to)
                named = {name: each["spec"].get("kubernetesVersion") for name, each in self.policies.items()}
                seen = {name: v for name, v in named.items() if v == memory_of(self.policies[name]).named_version}
                self.rolled_back[node] = {"named": seen, "cluster": self.components}
        return Outcome()

    def settle(self, *, until=lambda: False):
        """Runs everything until nothing moves. Returns what the first policy shows."""
        for _ in range(2000):
            for name in self.policies:
                self.think(name)
            shown = [run.summary for run in self.open_runs]
            has_moved = False
            # As in a cluster, a policy hears of a rollout only when that has something new to say.
            while not until() and sum(map(self.tick, self.open_runs)):
                has_moved = True
                if shown != [run.summary for run in self.open_runs]:
                    break
            if until() or not has_moved:
                return self.shown["cluster"]
        pytest.fail("it never settles")

    def checks_pass(self, hours):
        for _ in range(hours):
            self.now += timedelta(hours=1)
            self.settle()
        return self.shown["cluster"]
