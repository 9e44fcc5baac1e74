"""Upgrades that put each minor on trial, and the two faults that only a trial can have."""

from random import Random

from benchmarks.chaos import scenarios
from benchmarks.chaos.evidence import Facts
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.rules.trials import EMULATES
from slipway_operator.activities.kubeadm import rolled_back
from slipway_operator.agent.static_pods import manifest_of
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, merged
from slipway_operator.core.status import PREFIX, Phase, Question
from slipway_operator.core.trial import COMPONENTS
from slipway_operator.lab.handle import Lab


class Trials(scenarios.Kubeadm):
    """Each round goes to the next minor. One that is stopped leaves its trial, or half of it, to the next."""

    fleet = scenarios.Kubeadm.fleet.model_copy(update={"workers": 2, "version": "v1.32.0"})
    share = 10
    faults_in_a_round = 5

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self._plain: dict[str, Facts] = {}
        """Each control plane's manifests, when they were last seen off trial."""

    def version(self, number: int) -> str:
        return f"v1.{32 + number}.1"

    def manifest(self, number: int) -> Json:
        return merged(super().manifest(number), annotate({f"{PREFIX}reversible": "true"}))

    def set_the_scene(self, current: Round) -> None:
        version = self.version(self.number)
        if not self.lab.ledger(f"upgrade apply {version}"):
            current.note("expects a trial", detail=version)
        for node in self.lab.fleet.control_plane_names:
            if not self.is_on_trial(node):
                self._plain[node] = self.survey(node)
            current.saw("before the trial", node, self._plain[node])

    def survey(self, node: str) -> Facts:
        files = {name: self.lab.root(node) / manifest_of(name).lstrip("/") for name in COMPONENTS}
        return {name: file.read_text() for name, file in files.items() if file.exists()}

    def is_on_trial(self, node: str) -> bool:
        return any(EMULATES in manifest for manifest in self.survey(node).values())

    def tend(self, current: Round) -> None:
        for question in _commit_questions(current):
            if not any(act.detail == question.token for act in current.person.notes):
                current.note("was asked to commit", detail=question.token)

    def accept(self, current: Round) -> list[str]:
        if not current.subject.is_gone:
            current.person.read_status(current.subject)
        elif any(map(self.is_on_trial, self.lab.fleet.control_plane_names)):
            plan = current.person.type(self.lab, "renew-certs", "--plan")
            current.note("read the status", detail=plan.output)
        return super().accept(current)


def _commit_questions(current: Round) -> list[Question]:
    return [each for own in current.own for each in own.summary.questions if "/commit-" in each.token]


def take_back(current: Round, chance: Random) -> bool:
    """With one, two or all of the control planes on trial."""
    scenario, lab, upgrade = current.scenario, current.lab, current.subject
    assert isinstance(scenario, Trials)
    masters = lab.fleet.control_plane_names
    node = chance.choice(masters)
    if not current.until("a trial", lambda: scenario.is_on_trial(node)):
        return False
    current.note("meant to cancel", about=upgrade)
    typed = current.person.type(lab, "rollback", str(upgrade), "--control-plane", "--cancel", "--yes")
    if typed.exit_code:
        return False
    current.note("cancelled", about=upgrade)
    current.look()
    way_back = current.own[-1]
    current.note("approved", about=way_back, at=current.began)  # It has no gate.
    current.go_on("the way back to end", lambda: way_back.summary.finished)
    if way_back.summary.phase == Phase.SUCCEEDED:
        current.note("saw it go back")
    for each in masters:
        lab.patch("Node", each, annotate({rolled_back.MARK: None}))
    return True


def spoil(current: Round, chance: Random) -> bool:
    """A component goes down while the commit waits for its approval, and comes back once the trial has failed."""
    lab, upgrade = current.lab, current.subject
    if not current.until("the question of the commit", lambda: _commit_questions(current)):
        return False
    with current.leaving([upgrade]):
        current.go_on("the trial to settle", lambda: "approval of the commit" in upgrade.summary.waiting_for)
        lab.fault("static-pod-down", chance.choice(lab.fleet.control_plane_names), chance.choice(COMPONENTS))
        current.go_on("the trial to fail", lambda: current.person.failures(upgrade))
        lab.clear_faults("static-pod-down")
    return True
