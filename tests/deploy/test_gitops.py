"""The health rules for Argo CD and Flux, run by a real Lua 5.1 and a real CEL, and kstatus's conditions beside them."""

from pathlib import Path

import pytest
import yaml
from cel_expr_python import cel
from lupa.lua51 import LuaRuntime

from slipway_operator.core.status import Phase, Summary, kstatus_conditions
from slipway_operator.worker.registry import all_apis, served_by

FOLDER = Path(__file__).parents[2] / "deploy" / "gitops"
ARGO = yaml.safe_load((FOLDER / "argocd-cm.yaml").read_text())["data"]
FLUX = yaml.safe_load((FOLDER / "flux.yaml").read_text())["spec"]["healthCheckExprs"]
KINDS = [served.kind for served in served_by(all_apis())]
DECOY = 'a node printed {"phase":"Failed","edited":true,"generation":7,"waitingFor":"x"}'
AS_FLUX = {"Healthy": "Current", "Degraded": "Failed", "Progressing": "InProgress", "Suspended": "InProgress"}


def summary(phase, **fields):
    return Summary(**{"phase": phase, "workflow_id": "kind/-/name/uid-1", "message": DECOY} | fields)


CASES = [
    (None, "Progressing"),
    (summary(Phase.PENDING, waiting_for="a Secret", settled=True), "Progressing"),
    (summary(Phase.PENDING, settled=True), "Healthy"),
    (summary(Phase.RUNNING), "Progressing"),
    (summary(Phase.PAUSED), "Suspended"),
    (summary(Phase.CANCELLING), "Progressing"),
    (summary(Phase.FAILED), "Degraded"),
    (summary(Phase.CANCELLED, finished=True, generation=12), "Degraded"),
    (summary(Phase.SUCCEEDED, settled=True), "Healthy"),
    (summary(Phase.SUCCEEDED, finished=True, generation=12, left_out=["worker-1"]), "Healthy"),
    (summary(Phase.SUCCEEDED, finished=True, generation=12, edited=True), "Degraded"),
    (summary(Phase.SUCCEEDED, finished=True, generation=1), "Progressing"),
    (summary(Phase.SUCCEEDED, workflow_id="kind/-/name/another-uid"), "Progressing"),
]


def resource(shown, **more):
    return {"metadata": {"uid": "uid-1", "generation": 12} | (shown.patch()["metadata"] if shown else {}), **more}


def argo_health(kind, obj):
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(obj, recursive=True)
    assert ARGO[f"resource.customizations.useOpenLibs.{kind.group}_{kind.name}"] == "true"
    return lua.execute(ARGO[f"resource.customizations.health.{kind.group}_{kind.name}"]).status


def flux_health(kind, obj):
    (rule,) = [each for each in FLUX if (each["apiVersion"], each["kind"]) == (kind.api_version, kind.name)]
    environment = cel.NewEnv(variables={"metadata": cel.Type.DYN})
    for key, health in (("inProgress", "InProgress"), ("failed", "Failed"), ("current", "Current")):
        result = environment.compile(rule[key]).eval(data=obj).value()
        assert isinstance(result, bool), result
        if result:
            return health
    return "InProgress"


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_served_kind_is_judged_rightly(kind):
    assert [argo_health(kind, resource(shown)) for shown, _ in CASES] == [health for _, health in CASES]
    if kind.group != "slipway.dev":
        assert [flux_health(kind, resource(shown)) for shown, _ in CASES] == [AS_FLUX[health] for _, health in CASES]


@pytest.mark.parametrize(
    "status", [{"observedGeneration": 11}, {"conditions": [{"type": "Ready", "observedGeneration": 11}]}]
)
def test_argo_waits_for_an_edit_to_be_seen(status):
    assert argo_health(KINDS[0], resource(summary(Phase.SUCCEEDED), status=status)) == "Progressing"


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("edited", [False, True])
def test_exactly_one_of_kstatuss_conditions_is_true(phase, edited):
    true = [each["type"] for each in kstatus_conditions(summary(phase, edited=edited), 1) if each["status"] == "True"]
    ends = {Phase.SUCCEEDED: "Ready", Phase.FAILED: "Stalled", Phase.CANCELLED: "Stalled"}
    assert true == ["Stalled" if edited else ends.get(phase, "Reconciling")]
