"""Reading a cluster's HealthChecks into a plan, and judging one now. Their CEL runs in one child process."""

import asyncio
import atexit
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.health_checks import (
    HEALTH_CHECK,
    MOST_OBJECTS,
    READER_LABEL,
    HealthCheckSpec,
    PlannedCheck,
    Target,
    checks_for,
)
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.steps import AwaitHealthChecks
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError

TOO_COSTLY = "takes too much time or memory"
_PROGRAM = Path(__file__).with_name("cel_process.py")


class _Evaluator:
    def __init__(self) -> None:
        self._turns = ThreadPoolExecutor(1, "cel")
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    async def ask(self, request: Json) -> Json | None:
        """None: the request ended the process."""
        return await asyncio.get_running_loop().run_in_executor(self._turns, self._ask, request)

    def _ask(self, request: Json) -> Json | None:
        child = self._child if self._child and self._child.poll() is None else self._start()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
        if line := child.stdout.readline():
            return dict(json.loads(line))
        self._stop()
        return None

    def _start(self) -> subprocess.Popen[bytes]:
        self._stop()
        # What it prints as it dies may quote an object.
        child = self._child = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if not (child.stdout and child.stdout.readline()):
            raise RuntimeError(f"CEL does not start. To see why, run: {sys.executable} -P {_PROGRAM}")
        return child

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None


_evaluator = _Evaluator()


async def faults_of(expression: str, objects: list[Json], node: str = "") -> list[str]:
    """For each object, "" if the expression is true of it, or else words that follow "the expression".

    Raises BadInput if the expression does not compile.
    """
    answer = await _evaluator.ask({"expression": expression, "objects": objects, "node": node})
    if answer is None and objects:
        return [TOO_COSTLY] * len(objects)
    if answer is None or "refusal" in answer:
        raise BadInput(answer["refusal"] if answer else TOO_COSTLY)
    return list(answer["faults"])


class Finding(NamedTuple):
    """Why a check does not hold. It names objects, and never quotes them."""

    what: str
    fix: str
    forbidden: bool = False


async def add_health_checks(kube: Kube, plan: Plan) -> Plan:
    """Call it after the hooks are added, so that a check is judged once they have put the node back."""
    objects = await kube.list(HEALTH_CHECK) if await kube.serves(HEALTH_CHECK) else []
    disturbed = {node for stage in plan.stages if not stage.non_disruptive for node in stage.nodes}
    if not objects or not disturbed:
        return plan
    labels = {name_of(node): labels_of(node) async for node in kube.each(NODE, metadata_only=True)}
    checks = checks_for(objects, {node: labels.get(node, {}) for node in disturbed})
    if not checks:
        return plan
    failing = [warning for check in checks if (warning := await _rehearse(kube, check, min(disturbed)))]
    stages = [
        stage.inserting(len(stage.steps), [AwaitHealthChecks()])
        if not (stage.non_disruptive or stage.leaves_drained)
        and any(check.guards(node) for check in checks for node in stage.nodes)
        else stage
        for stage in plan.stages
    ]
    notes = plan.detail.get("notes", {}) | {"Health checks": [check.describe() for check in checks]}
    return plan.but(health_checks=checks, stages=stages, detail=plan.detail | {"notes": notes}).warned(blockers=failing)


async def _rehearse(kube: Kube, check: PlannedCheck, any_node: str) -> str:
    try:
        await faults_of(check.spec.expression, [])
    except BadInput as error:
        raise BadInput(f"healthcheck/{check.name}: spec.expression: {error}\nCorrect it, or delete it.") from None
    finding = await judge(kube, check.spec, check.only_on[0] if check.only_on else any_node)
    # Whoever only reviews a plan may have fewer rights than the worker.
    if finding is None or finding.forbidden:
        return ""
    return f"HealthCheck {check.name} does not hold now, and its nodes wait until it does: {finding.what}."


async def judge(kube: Kube, spec: HealthCheckSpec, node: str) -> Finding | None:
    """None: it holds."""
    target = spec.target
    try:
        return await _misaddressed(kube, target) or await _evaluate(kube, spec, node)
    except KubeError as error:
        if error.code in (0, 401):
            raise
        if error.code != 403:  # The server's own message may quote an object, as a conversion webhook's does.
            what = f"the API server answers {error.code} when asked for {target.describe(node)}"
            return Finding(what, "Ask for the same with kubectl to see why.")
        verb = "get" if target.name else "list"
        fix = f"Allow it in a ClusterRole with the label {READER_LABEL}=true."
        return Finding(f"the worker may not {verb} {target.describe(node)}", fix, forbidden=True)


async def _misaddressed(kube: Kube, target: Target) -> Finding | None:
    """Asking discovery first also keeps a check from any path that is not a resource's."""
    try:
        group = await kube.request("GET", path_of(target.kind).rpartition("/")[0])
    except KubeError as error:
        if error.code != 404:
            raise
        group = {}
    namespaced = {each["name"]: each["namespaced"] for each in group.get("resources", [])}
    correct = "Correct the HealthCheck, and start a new rollout."
    if target.resource not in namespaced:
        hint = did_you_mean(target.resource, namespaced).strip()
        what = f"the cluster does not serve {target.resource} in {target.api_version}"
        return Finding(what, f"{hint} {correct}" if hint else "Install its CRD.")
    if target.namespace and not namespaced[target.resource]:
        return Finding(f"{target.resource} have no namespace, but spec.target gives one", correct)
    if target.name and not target.namespace and namespaced[target.resource]:
        return Finding(f"{target.resource} have a namespace, but spec.target gives none", correct)
    return None


async def _evaluate(kube: Kube, spec: HealthCheckSpec, node: str) -> Finding | None:
    failing: dict[str, list[str]] = defaultdict(list)
    target = spec.target
    seen = 0
    async for page in _pages(kube, target, node):
        seen += len(page)
        if seen > MOST_OBJECTS:
            return Finding(f"there are more than {MOST_OBJECTS} {target.describe(node)}", "Narrow its selector.")
        for obj, fault in zip(page, await faults_of(spec.expression, page, node), strict=True):
            if fault:
                failing[fault].append(f"{obj['metadata'].get('namespace', '')}/{name_of(obj)}".lstrip("/"))
        if TOO_COSTLY in failing:
            break
    if not seen:
        return Finding(f"found no {target.describe(node)}", "Create what it looks for.")
    if not failing:
        return None
    causes = [f"{fault} for {target.kind.qualified} {some(names, 3)}" for fault, names in sorted(failing.items())]
    fix = "Repair that." if set(failing) == {"is false"} else "Compare the expression with the object."
    return Finding(f"the expression {', and '.join(causes)}", fix)


async def _pages(kube: Kube, target: Target, node: str) -> AsyncIterator[list[Json]]:
    if not target.name:
        async for page in kube.pages(target.kind, target.namespace, labels=target.labels_for(node)):
            yield page["items"]
    elif obj := await kube.get(target.kind, target.name_for(node), target.namespace):
        yield [obj]
