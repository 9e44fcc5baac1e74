"""Each playbook has a Lease, which is its lock on its hosts, its sign of life and the place for its report.

The process that runs the playbook renews it, not the worker. So any worker can follow or stop any playbook.
"""

from datetime import UTC, datetime, timedelta

from slipway_operator.activities.dataplane.playbooks import PlaybookReport
from slipway_operator.activities.dataplane.steps import Playbook
from slipway_operator.core.kinds import LEASE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID, annotate, annotations_of, dig, is_deleting, remove_finalizer
from slipway_operator.kube.client import Kube

PLAYBOOK_LABEL = "slipway.dev/playbook"
STOP = "slipway.dev/stop"
"""Asks the playbook to end after its task. Any value but "true" is the reason why it then counts as failed."""
FINALIZER = "slipway.dev/playbook"
"""Set while a process has the Lease and until its report is recorded, so that deleting the Lease frees no host."""
GIVE_UP_SECONDS = 120
"""A playbook that cannot renew for this long is killed, well before anyone else takes its Lease for expired."""
_DURATION_SECONDS = 180
_HOSTS = "slipway.dev/hosts"
_REPORT = "slipway.dev/report"
_PLAYBOOK = "slipway.dev/playbook"


def lease_ref(playbook: Playbook, namespace: str) -> Ref:
    return Ref(kind=LEASE, name=f"slipway-playbook-{playbook.token}", namespace=namespace)


def new_lease(playbook: Playbook, namespace: str, hosts: list[str], report: PlaybookReport) -> Json:
    annotations = {
        _PLAYBOOK: playbook.model_dump_json(),
        _HOSTS: " ".join(hosts),
        _REPORT: report.model_dump_json(exclude_defaults=True),
    }
    name = lease_ref(playbook, namespace).name
    labels = {PLAYBOOK_LABEL: "true", OWNER_UID: playbook.owner.uid}
    lease = LEASE.new(name, namespace, labels=labels, annotations=annotations)
    return lease | {"spec": {"leaseDurationSeconds": _DURATION_SECONDS, "renewTime": _renew_time()}}


def renewal(holder: str, report: PlaybookReport) -> Json:
    spec = {"holderIdentity": holder, "renewTime": _renew_time()}
    return annotate({_REPORT: report.model_dump_json(exclude_defaults=True)}) | {"spec": spec}


def holder_of(lease: Json) -> str:
    return str(dig(lease, "spec", "holderIdentity", default=""))


def playbook_of(lease: Json) -> Playbook:
    return Playbook.model_validate_json(annotations_of(lease)[_PLAYBOOK])


def held_by(owner: Ref) -> str:
    """The label selector for one object's Leases."""
    return f"{PLAYBOOK_LABEL},{OWNER_UID}={owner.uid}"


def hosts_of(lease: Json) -> set[str]:
    return set(annotations_of(lease)[_HOSTS].split())


def report_of(lease: Json) -> PlaybookReport:
    report = PlaybookReport.model_validate_json(annotations_of(lease)[_REPORT])
    lifetime = timedelta(seconds=lease["spec"]["leaseDurationSeconds"])
    if report.state == "running" and datetime.fromisoformat(lease["spec"]["renewTime"]) + lifetime < datetime.now(UTC):
        error = f"the playbook's process ({holder_of(lease)}) is lost, so its outcome is unknown"
        return report.but(state="failed", error=error, may_run_on=bool(holder_of(lease)))
    return report


def locks_hosts(lease: Json) -> bool:
    """An expired Lease does not prove that its hosts are idle, so it locks them until a person deletes it."""
    report = report_of(lease)
    return report.state == "running" or (report.may_run_on and not is_deleting(lease))


async def ask_to_stop(kube: Kube, ref: Ref, why: str = "true", known: Json | None = None) -> None:
    await kube.edit(ref, lambda _: annotate({STOP: why}), known=known)


async def close(kube: Kube, ref: Ref) -> None:
    """Delete the Lease of a playbook whose end has been recorded, unless it still locks its hosts."""
    lease = await kube.edit(ref, lambda current: remove_finalizer(current, FINALIZER))
    if lease and not locks_hosts(lease):
        await kube.delete(Ref.to(LEASE, lease))


def is_launched(lease: Json | None) -> bool:
    """A process has taken the Lease, or it was made only to report why none could start."""
    return lease is not None and (bool(holder_of(lease)) or not hosts_of(lease))


def _renew_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
