"""The resource, and the two OpenShift objects that are made for it."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from slipway_operator.activities.node_observability.pools import MACHINE_CONFIG, POOL, ROLE, WORKER
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import OWNER_UID, dig
from slipway_operator.core.status import PREFIX, user_annotations
from slipway_operator.core.text import Duration

PROFILING = Kind(
    api_version="nodeobservability.olm.openshift.io/v1alpha2",
    name="NodeObservabilityMachineConfig",
    plural="nodeobservabilitymachineconfigs",
    namespaced=False,
)
FINALIZER = "NodeObservabilityMachineConfig"
POOL_NAME = "nodeobservability"
CONFIG_NAME = "10-crio-nodeobservability"
NODE_LABEL = f"node-role.kubernetes.io/{POOL_NAME}"
INHERITED = f"{PREFIX}inherited-generation"
"""Label on a resource that upstream's controller has served: the generation that it had when Slipway took over."""
_SWITCH = "ENABLE_PROFILE_UNIX_SOCKET=true"


class Debug(Model):
    enable_crio_profiling: bool = Field(default=False, description="Serve CRI-O's profiles on its Unix socket.")


class Spec(Model):
    node_selector: dict[str, str] = Field(description="The labels that a node must have. Empty selects every node.")
    debug: Debug = Debug()


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int = 0


class Status(Model):
    conditions: list[Condition] = []
    last_reconcile: datetime | None = Field(json_schema_extra={"nullable": True})


class Options(Model):
    stall_timeout: Duration = Field(default=timedelta(minutes=30), alias=f"{PREFIX}stall-timeout")
    retry: str = Field(default="", alias=f"{PREFIX}retry")
    """A new value takes up a request that was cancelled."""


def spec_of(obj: Json) -> Spec:
    return parse(Spec, obj.get("spec", {}), at="spec")


def options_of(obj: Json) -> Options:
    given = {PREFIX + key: value for key, value in user_annotations(obj).items()}
    return parse(Options, given, at="metadata.annotations", exact=True)


def validate(obj: Json) -> None:
    spec_of(obj)
    options_of(obj)


def crd() -> Json:
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        Column("Profiling", ".spec.debug.enableCrioProfiling", "boolean"),
        Column("Ready", f"{ready}.status"),
        Column("Reason", f"{ready}.reason"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(PROFILING, Spec, Status, columns=columns, names={"shortNames": ["nobmc"]})


def ownership(owner: Ref, worker_pool: Json) -> Json:
    """Metadata for the MachineConfig and the pool.

    With the resource as their only owner, a foreground deletion or a removed finalizer would let the garbage collector
    take the pool, and with it the rendered config that nodes still run. The worker pool, as a second owner, stops that.
    """
    anchor = Ref.to(POOL, worker_pool).as_owner() | {"controller": False}
    return {"labels": {ROLE: POOL_NAME, OWNER_UID: owner.uid}, "ownerReferences": [owner.as_owner(), anchor]}


def machine_config(metadata: Json) -> Json:
    drop_in = {
        "name": "10-mco-profile-unix-socket.conf",
        "contents": f'[Service]\nEnvironment="{_SWITCH}"',
    }
    config = {"ignition": {"version": "3.2.0"}, "systemd": {"units": [{"name": "crio.service", "dropins": [drop_in]}]}}
    return MACHINE_CONFIG.new(CONFIG_NAME, **metadata) | {"spec": {"config": config}}


def enables_profiling(config: Json | None) -> bool:
    units = dig(config, "spec", "config", "systemd", "units", default=[])
    drop_ins = [each for unit in units if unit.get("name") == "crio.service" for each in unit.get("dropins") or []]
    return any(_SWITCH in (each.get("contents") or "") for each in drop_ins)


def pool(metadata: Json) -> Json:
    source = {"apiVersion": MACHINE_CONFIG.api_version, "kind": MACHINE_CONFIG.name, "name": CONFIG_NAME}
    roles = {"key": ROLE, "operator": "In", "values": [WORKER, POOL_NAME]}
    return POOL.new(POOL_NAME, **metadata) | {
        "spec": {
            "nodeSelector": {"matchLabels": {NODE_LABEL: ""}},
            "machineConfigSelector": {"matchExpressions": [roles]},
            "configuration": {"source": [source]},
        }
    }
