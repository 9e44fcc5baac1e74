"""Performs a visit's steps: downloading at agreed versions, finding what is due, installing, and confirming a boot."""

from collections.abc import Awaitable, Callable
from functools import partial

from slipway_operator.activities.rollout.node.records import Record
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.activities.rollout.node.tasks import run_on_node, task_for
from slipway_operator.activities.rollout.visit.actions import BOOT_ID, REQUIRED, CheckReboot, Reboot
from slipway_operator.activities.rollout.visit.models import (
    DONE_ALREADY,
    INSTALL_FAILED,
    INSTALLED,
    PENDING,
    PackageNote,
)
from slipway_operator.activities.rollout.visit.pins import PinStore, joined
from slipway_operator.activities.rollout.visit.plan import (
    Part,
    download_stage,
    has_part,
    has_work_in_drain,
    part_of,
    spared_steps,
    visiting_stage,
)
from slipway_operator.activities.rollout.visit.report import doubts
from slipway_operator.core.health import node_obstacle
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.packages import (
    CheckPackages,
    FetchPackages,
    InstallPackages,
    PackageUpdates,
    Pins,
    RestoreRuntime,
)
from slipway_operator.core.plan import Stage
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import ApiStep, OnNode
from slipway_operator.core.text import some
from slipway_operator.kube.waits import changes_to

_MOST_DOWNLOADS = 3
_RESTORING = "restore"


async def in_worker(run: NodeRun, step: ApiStep) -> Outcome:
    """Performs a visit's step, and has the API's driver perform any other."""
    if (part := part_of(step)) != "own":
        return await (_check_what_is_due if part == "check" else _confirm_boot)(run)
    outcome = await run.engine.driver(run.plan.owner).perform(run, step)
    following = run.stage.steps[run.node_state.step + 1 :][:1]
    if outcome.result not in ("done", "needless") or list(map(part_of, following)) != ["check"]:
        return outcome
    # The API's work may be needless, but the visit's check decides whether the whole stage is.
    why = outcome.message or "nothing to do" if outcome.result == "needless" else ""
    return outcome.but(result="done", output=outcome.output or why, data=outcome.data | {DONE_ALREADY: why})


async def within_visit(run: NodeRun, step: OnNode, perform: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """`perform` has the agent do the step as it was planned."""
    if step.action == FetchPackages.name:
        return await _download(run, FetchPackages.model_validate(step.arguments))
    if step.action == InstallPackages.name:
        outcome = await _install(run, perform)
        return outcome.but(data={INSTALL_FAILED: True}) if outcome.result == "failed" else outcome
    outcome = await perform()
    return _noting(PENDING, outcome) if step.action == CheckPackages.name else outcome


def _noting(key: str, outcome: Outcome) -> Outcome:
    """An agent's answer can list thousands of packages, which belong neither in a history nor on a record."""
    if outcome.result != "done":
        return outcome.but(data={})
    updates = PackageUpdates.model_validate(outcome.data)
    lines = [f"{each.name} {each.old or '(new)'} -> {each.new}" for each in updates.changes]
    lines += [f"Kept back: {some(updates.kept_back, 20)}"] if updates.kept_back else []
    return outcome.but(data={key: PackageNote.of(updates).wire()}, output="\n".join(lines))


async def _download(run: NodeRun, action: FetchPackages) -> Outcome:
    """Nodes download side by side. One that finds that another has pinned a different version downloads again."""
    store = PinStore(run.engine.context, run.plan.owner)
    stored = await store.read()
    if stored is None and await _has_pinned(run):
        return Outcome.failure(
            f"the ConfigMap {store.ref.namespace}/{store.ref.name} is gone, and with it the versions that the first "
            "nodes got.\nRestore it, or cancel this and start again."
        )
    pins = joined(action.pins, stored or {})
    for number in range(_MOST_DOWNLOADS):
        outcome = await run_on_node(run, OnNode.doing(action.but(pins=pins)), purpose=str(number))
        if outcome.result != "done":
            return _noting(PENDING, outcome)
        updates = PackageUpdates.model_validate(outcome.data)
        pins = await store.add(partial(_offer, action.pins, updates))
        if not (strays := _strays(pins, updates)):
            return _noting(PENDING, outcome)
    return Outcome.failure(f"the node does not get the versions that the first nodes got: {some(strays)}")


async def _has_pinned(run: NodeRun) -> bool:
    leaders = run.stage.waves[0].nodes
    return run.node not in leaders and PENDING in (await _data_of(run, run.stage, leaders[0]) or {})


def _offer(planned: Pins, updates: PackageUpdates, stored: Pins) -> Pins:
    """A node's versions depend on one another, so it pins either all that are still open or none."""
    own = updates.unchanged | {each.name: each.new for each in updates.changes}
    return planned if _strays(joined(stored, planned), updates) else joined(planned, {updates.system: own})


def _strays(pins: Pins, updates: PackageUpdates) -> list[str]:
    pinned = pins.get(updates.system, {})
    return [
        f"{each.name} {each.new} instead of {pinned[each.name]}"
        for each in updates.changes
        if pinned.get(each.name, each.new) != each.new
    ]


async def _data_of(run: NodeRun, stage: Stage, node: str) -> Json | None:
    progress = await Record(run.engine.driver(run.plan.owner), run.plan, stage, node).progress()
    return progress.data if progress else None


async def _check_what_is_due(run: NodeRun) -> Outcome:
    """Spares the node the steps that it does not need, and with them the drain if nothing is left to do in it."""
    stage = run.stage
    done_already = (await _data_of(run, stage, run.node) or {}).get(DONE_ALREADY)
    due: set[Part] = set() if done_already else {"own"}
    reasons = [done_already] if done_already else []
    answer: Json = {}
    is_its_visit = visiting_stage(run.plan, run.node) is stage
    if is_its_visit and has_part(stage, "install"):
        if await _has_downloads(run):
            due.add("install")
        else:
            reasons.append("nothing to install")
    if is_its_visit and (reboot := _reboot_in(stage)):
        # Work in the drain may make a reboot necessary, so then the reboot's own step asks, afterwards.
        asks_now = reboot.if_required and "install" not in due and (done_already or not has_work_in_drain(stage))
        if asks_now:
            if (asked := await run_on_node(run, OnNode.doing(CheckReboot()))).result != "done":
                return asked
            answer = asked.data
        if not asks_now or answer.get(REQUIRED):
            due.add("reboot")
        else:
            reasons.append(" ".join(doubts({run.node: answer})) or "no reboot was required")
    if (spared := spared_steps(stage, run.node_state.step, due)) is None:
        return Outcome(result="needless", message="; ".join(reasons), data=answer)
    return Outcome(output="; ".join(reasons), data=answer, spares=spared)


async def _has_downloads(run: NodeRun) -> bool:
    """If the download's record is lost, the node is drained, and its agent knows what there is to install."""
    stage = download_stage(run.plan)
    if (data := await _data_of(run, stage, run.node) if stage else None) is None:
        return True
    note = PackageNote.under(PENDING, data)
    return bool(note and note.count)


def _reboot_in(stage: Stage) -> Reboot | None:
    steps = (step for step in stage.steps if isinstance(step, OnNode) and step.action == Reboot.name)
    return next((Reboot.model_validate(step.arguments) for step in steps), None)


async def _install(run: NodeRun, perform: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """The wait and the way back belong to this step, so that a retry installs the new runtime again.

    A stop waits for both, since it would otherwise uncordon a node whose runtime does not work.
    """
    outcome = _noting(INSTALLED, await perform())
    note = PackageNote.under(INSTALLED, outcome.data)
    if not (note and note.runtime):
        return outcome
    restore = OnNode.doing(RestoreRuntime(patience=run.policy.ready_timeout))
    # An earlier try at this activity may have given up on the runtime already.
    awaited = Outcome.failure(f"the node did not become Ready with {note.runtime}")
    if not await (await task_for(run, restore, _RESTORING)).read():
        awaited = await _await_runtime(run, note.runtime)
    if awaited.result != "failed" or await run.read_node() is None:
        return outcome if awaited.result == "done" else awaited.but(data=outcome.data)
    run.node_state = run.node_state.but(since=now())
    restored = await run_on_node(run, restore, purpose=_RESTORING, mends=True)
    if restored.result == "done":
        return awaited.adding(". The old container runtime was put back").but(output=restored.output)
    return restored.but(message=f"{awaited.message}\nThe old runtime could not be put back: {restored.message}")


async def _await_runtime(run: NodeRun, runtime: str) -> Outcome:
    async def observe() -> WaitReason | Outcome:
        if (node := await run.read_node()) is None:
            return run.gone()
        if (reported := dig(node, "status", "nodeInfo", "containerRuntimeVersion")) != runtime:
            return WaitReason(f"the kubelet to report {runtime} (it reports {reported})")
        return WaitReason(obstacle) if (obstacle := node_obstacle(node)) else Outcome()

    run.node_state = run.node_state.but(since=now())
    return await run.wait(
        observe, changes_to(run.node_ref), limit=lambda policy: policy.ready_timeout, interruptible=False
    )


async def _confirm_boot(run: NodeRun) -> Outcome:
    """Until its kubelet has reported since the boot, a Node's Ready condition is from before it."""
    boot_id = (await _data_of(run, run.stage, run.node) or {}).get(BOOT_ID)

    async def observe() -> WaitReason | Outcome:
        if (node := await run.read_node()) is None:
            return run.gone()
        reported = dig(node, "status", "nodeInfo", "bootID")
        fresh = boot_id in (None, reported)
        return Outcome() if fresh else WaitReason(f"the kubelet to report boot {boot_id} (it reports {reported})")

    return await run.wait(observe, changes_to(run.node_ref), limit=lambda policy: policy.ready_timeout)
