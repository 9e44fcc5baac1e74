"""The Operations and NodeRollouts that a policy creates: their manifests, and how it reads and steers them."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, Self

from slipway_operator.activities.kubeadm.models import OPERATION, REPORT_CERTIFICATES, KubeadmOptions
from slipway_operator.activities.kubeadm.plan import certificate_report_spec
from slipway_operator.activities.kubeadm.rolled_back import RollbackMark
from slipway_operator.activities.maintenance.models import EXTRAS, Intent, Work
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.controls import Controls, hand_down
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import (
    annotate,
    annotations_of,
    dig,
    digest,
    fit,
    is_deleting,
    labels_of,
    name_of,
)
from slipway_operator.core.policy import WIDEST
from slipway_operator.core.selectors import LabelSelector, Requirement
from slipway_operator.core.status import PREFIX, ROUTINE, Question, Summary, summary_of
from slipway_operator.core.versions import Version

POLICY_LABEL = "slipway.dev/policy"
CHILD_KINDS = (OPERATION, NODE_ROLLOUT)
_WORK = "policy.slipway.dev/work"
_NUMBER = "policy.slipway.dev/number"
_GENERATION = "policy.slipway.dev/generation"
_HANDED = "policy.slipway.dev/options"
_PLANNED_FOR = "policy.slipway.dev/planned-for"
_ROLLBACKS = "policy.slipway.dev/rollbacks"
_PARTIAL = "policy.slipway.dev/partial"
_SEEN = "policy.slipway.dev/seen"
_ENDING = "policy.slipway.dev/ending"
_ENDED = "policy.slipway.dev/ended"
_HOSTNAME = "kubernetes.io/hostname"
_FROZEN = frozenset(name.replace("_", "-") for name in KubeadmOptions.PLANNED)


def kind_for(work: Work) -> Kind:
    return OPERATION if work in (Work.UPGRADE, Work.RENEW, Work.CHECK_CERTIFICATES) else NODE_ROLLOUT


def label_for(policy: Ref) -> str:
    return fit(policy.name, 63)


@dataclass(frozen=True)
class Child:
    ref: Ref
    work: Work
    number: int
    generation: int
    """The policy's generation when the child was made."""
    created: datetime
    summary: Summary
    controls: Controls = field(default_factory=Controls)
    deleting: bool = False
    version: str = ""
    packages: str = ""
    extras: Sequence[Work] = ()
    """What it does besides its work, in the same drains."""
    is_partial: bool = False
    """It leaves the nodes that must not have its extras to the next rollout."""
    planned_for: str = ""
    """A digest of all that the policy said which is frozen with the plan."""
    rollbacks: Collection[str] = ()
    """Those that the policy knew of when it made the child."""
    seen: str = ""
    """The fingerprint of the last request of the policy that was passed on to it."""
    ending: str = ""
    """Why the policy lets it change no further node."""
    ended: str = ""
    """Set if the policy cancelled it, and not a person. See `Orders.cancel`."""
    is_held_by_a_person: bool = False
    """It was paused, but not by the policy, or has come back with a restored etcd."""

    @property
    def works(self) -> list[Work]:
        return [self.work, *self.extras]

    @property
    def open_failures(self) -> list[Question]:
        failures = (each for each in self.summary.questions if each.answer == "retry")
        return [each for each in failures if not self.controls.answer_to(each)]

    @classmethod
    def of(cls, obj: Json) -> Self | None:
        """None if someone has removed the annotations that say which work the child is."""
        marks = annotations_of(obj)
        try:
            work = Work(marks[_WORK])
            number = int(marks[_NUMBER])
            generation = int(marks[_GENERATION])
        except (KeyError, ValueError):
            return None
        controls = Controls.of(obj)
        is_handed_pause = '"paused"' in marks.get(_HANDED, "") and not dig(obj, "spec", "paused")
        spec = obj["spec"]
        packages = ",".join(spec.get("packages", [])) or marks.get(f"{PREFIX}packages", "")
        asked = {
            Work.PACKAGES: packages,
            Work.REBOOT: spec.get("reboot") == "IfRequired" or marks.get(f"{PREFIX}reboot"),
        }
        return cls(
            ref=Ref.to(kind_for(work), obj),
            work=work,
            number=number,
            generation=generation,
            created=datetime.fromisoformat(obj["metadata"]["creationTimestamp"]),
            summary=summary_of(obj),
            controls=controls,
            deleting=is_deleting(obj),
            version=spec.get("upgrade", {}).get("kubernetesVersion", ""),
            packages=packages,
            extras=[each for each in EXTRAS if asked[each] and each != work and not work.is_check],
            is_partial=_PARTIAL in marks,
            planned_for=marks.get(_PLANNED_FOR, ""),
            rollbacks=marks.get(_ROLLBACKS, "").split(),
            seen=marks.get(_SEEN, ""),
            ending=marks.get(_ENDING, ""),
            ended=marks.get(_ENDED, ""),
            is_held_by_a_person=(controls.paused and not is_handed_pause) or f"{PREFIX}restored" in marks,
        )


@dataclass(frozen=True)
class Drafts:
    """Makes the manifest of a policy's next child."""

    policy: Ref
    generation: int
    fingerprint: str
    number: int
    intent: Intent
    nodes: Sequence[Json]
    """All of the cluster's nodes."""

    def upgrade(
        self, target: Version, running: Version, left_out: set[str], extras: Collection[Work], *, is_partial: bool
    ) -> Json:
        """An Operation takes in every node, but without extras it passes over the workers that are up to date.

        A control plane that is up to date may still be given work, such as an addon's upgrade.
        """
        between = [(text, Version.find(text)) for text in self.intent.options.via]
        via = [text for text, version in between if version and running.minor <= version.minor < target.minor]
        own = {"via": ",".join(via), "drain-once": self.intent.given.get("drain-once", "true")}
        if extras:
            selector = self.intent.spec.node_selector
            busy = [node for node in self.nodes if selector.matches(labels_of(node))]
            own["selector"] = str(selector)
            own["packages"] = self.intent.goal(Work.PACKAGES) if Work.PACKAGES in extras else ""
            own["reboot"] = "if-required" if Work.REBOOT in extras else ""
        else:
            busy = [n for n in self.nodes if is_control_plane(n) or (kubelet_version(n) or target) < target]
        spec = {"upgrade": {"kubernetesVersion": str(target)}}
        manifest = self._manifest(Work.UPGRADE, spec, self.nodes, self._others(busy) | left_out, own)
        known = {mark.operation for mark in map(RollbackMark.on, self.nodes) if mark}
        marks = {_ROLLBACKS: " ".join(sorted(known)), _PARTIAL: "true" if is_partial else ""}
        manifest["metadata"]["annotations"] |= {key: value for key, value in marks.items() if value}
        return manifest

    def renewal(self, certificates: Sequence[str]) -> Json:
        planes = [node for node in self.nodes if is_control_plane(node)]
        spec = {"renewCertificates": {"commands": list(certificates) or ["all"]}}
        return self._manifest(Work.RENEW, spec, planes, self._others(planes), {})

    def certificate_check(self, wanted: Sequence[Json]) -> Json:
        planes = [node for node in self.nodes if is_control_plane(node)]
        spec = certificate_report_spec()
        others = _names(planes) - _names(wanted)
        return self._manifest(Work.CHECK_CERTIFICATES, spec, planes, others, {"purpose": REPORT_CERTIFICATES})

    def node_check(self, check: Work, wanted: Sequence[Json]) -> Json:
        spec = {"reboot": "Report"} | self._packages(check == Work.CHECK_PACKAGES)
        return self._node_rollout(check, spec, self.intent.spec.node_selector, wanted)

    def visit(self, work: Work, extras: Collection[Work], wanted: Sequence[Json]) -> Json:
        """Packages, reboots or both."""
        selector = self.intent.spec.node_selector
        hosts = {labels_of(node).get(_HOSTNAME, "") for node in wanted}
        # It names either its nodes or the others, whichever are fewer.
        if all(hosts) and 2 * len(hosts) <= sum(selector.matches(labels_of(node)) for node in self.nodes):
            only = Requirement(key=_HOSTNAME, operator="In", values=sorted(hosts))
            selector = selector.but(match_expressions=[*selector.match_expressions, only])
        works = {work, *extras}
        spec = {"reboot": "IfRequired" if Work.REBOOT in works else "Never"} | self._packages(Work.PACKAGES in works)
        return self._node_rollout(work, spec, selector, wanted)

    def _packages(self, is_wanted: bool) -> Json:
        return {"packages": self.intent.spec.packages} if is_wanted else {}

    def _node_rollout(self, work: Work, spec: Json, selector: LabelSelector, wanted: Sequence[Json]) -> Json:
        matching = [node for node in self.nodes if selector.matches(labels_of(node))]
        spec = spec | {"nodeSelector": selector.wire()}
        return self._manifest(work, spec, matching, _names(matching) - _names(wanted), {})

    def _others(self, nodes: Sequence[Json]) -> set[str]:
        return {name_of(node) for node in nodes if not self.intent.claims(node)}

    def _manifest(self, work: Work, spec: Json, among: Sequence[Json], exclude: set[str], own: dict[str, str]) -> Json:
        """A rollout refuses a name that is not among its nodes, so the policy's lists are cut down to those."""
        canaries = [] if work.is_check else sorted(set(self.intent.options.canary_nodes) & _names(among) - exclude)
        options = self.intent.options_for(work) | own
        options |= {"exclude": ",".join(sorted(exclude)), "canary-nodes": ",".join(canaries)}
        marks = {_WORK: work.value, _NUMBER: str(self.number), _GENERATION: str(self.generation)}
        marks[_HANDED] = json.dumps(live_options(work, self.intent), sort_keys=True)
        marks |= {_PLANNED_FOR: planned_digest(work, self.intent), _SEEN: self.fingerprint}
        # The digest keeps the name clear of what an earlier policy of the same name has left.
        name = f"{fit(self.policy.name, 30)}-{work}-{self.number}-{digest(self.policy.uid, 4)}"
        manifest = kind_for(work).new(
            name,
            labels={POLICY_LABEL: label_for(self.policy)} | ({ROUTINE: "true"} if work.is_check else {}),
            annotations={PREFIX + key: value for key, value in options.items() if value} | marks,
            ownerReferences=[self.policy.as_owner()],
        )
        return manifest | {"spec": spec}


def _names(nodes: Sequence[Json]) -> set[str]:
    return set(map(name_of, nodes))


def live_options(work: Work, intent: Intent) -> dict[str, str]:
    """The options that a running rollout takes up. None of them chooses a program that it was not planned with."""
    return {name: value for name, value in intent.options_for(work).items() if name not in _FROZEN}


def planned_digest(work: Work, intent: Intent) -> str:
    frozen = {name: value for name, value in intent.options_for(work).items() if name in _FROZEN}
    version = intent.goal(work) if work == Work.UPGRADE else ""
    planned = [version, intent.spec.node_selector.wire(), intent.options.exclude, frozen]
    # Rollouts from before a policy had packages must keep their digests.
    has_extras = intent.spec.packages and work in (Work.UPGRADE, *EXTRAS)
    return digest([*planned, *(map(intent.goal, EXTRAS) if has_extras else ())], 8)


def steering(child: Json, options: dict[str, str] | None, controls: Controls) -> Json:
    """The patch that passes the policy's options, pause and cancel on to a child."""
    cancellation = {f"{PREFIX}cancel": "true"} if controls.cancel else {}
    return annotate(hand_down(child, _HANDED, options, paused=controls.paused) | cancellation)


class Orders(Model):
    """What the policy has decided for the child in hand, beyond its options."""

    skip: list[str] = []
    """The tokens of the failed nodes to leave out."""
    ending: str = ""
    cancel: Literal["", "unused", "used"] = ""
    """One that is unused has changed no node, and is not kept in the history."""

    def patch(self, obj: Json, fingerprint: str) -> Json:
        """A person's answer or cancel that came first stands. `fingerprint` is of the request that was judged."""
        controls = Controls.of(obj)
        marks: dict[str, str | None] = {_SEEN: fingerprint}
        if self.ending:
            marks[_ENDING] = self.ending
        if self.cancel and not controls.stop:
            marks |= {f"{PREFIX}cancel": "true", _ENDED: self.cancel}
        if fresh := [each for each in self.skip if not controls.answer_to(Question(answer="retry", token=each))]:
            marks[f"{PREFIX}skip-node"] = ",".join([*controls.skip_node, *fresh][-2 * WIDEST :])
        return annotate(marks)
