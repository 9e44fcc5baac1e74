"""A certificate report. It is a custom Operation, so RBAC, locks and audit apply."""

import secrets
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

import typer

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm.certificates import Certificate
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.kubeadm.options import REPORT_CERTIFICATES
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.progress import State
from slipway_operator.core.status import PREFIX, Phase
from slipway_operator.kube.waits import changes_to
from slipway_operator.starter.handlers.hosting import host_for
from slipway_operator.starter.input.options import Format
from slipway_operator.starter.targets import find
from slipway_operator.starter.views.printing import say, say_json, table, warn

_REPORT_PATIENCE = timedelta(minutes=5)


def _custom(selector: Json, *commands: Json) -> Json:
    group = {"nodeSelector": selector, "template": {"spec": {"commands": list(commands)}}}
    return {"custom": {"workflow": [{"spec": group}]}}


async def report_certificates(context: Context, output: Format, *, yes: bool) -> None:
    """Exit 1 when a control plane could not be read. The others are still shown."""
    host = await host_for(context, [OPERATION])
    async with host.starting([], is_new=False, yes=yes) if host else nullcontext():
        await _report_certificates(context, output)


async def _report_certificates(context: Context, output: Format) -> None:
    selector = {"matchExpressions": [{"key": CONTROL_PLANE_LABEL, "operator": "Exists"}]}
    options = {f"{PREFIX}purpose": REPORT_CERTIFICATES, f"{PREFIX}agent-timeout": "3m"}
    manifest = OPERATION.new(f"certs-{secrets.token_hex(3)}", annotations=options)
    created = await context.kube.create(OPERATION, manifest | {"spec": _custom(selector, {"preflight": {}})})
    ref = Ref.to(OPERATION, created)

    async def ended() -> bool:
        target = await find(context, str(ref), None)
        if target.summary.phase not in (Phase.SUCCEEDED, Phase.FAILED):
            return False
        return all([progress.state != State.RUNNING async for progress in target.records()])

    try:
        await context.home.waits.until(ended, changes_to(ref), deadline=datetime.now(UTC) + _REPORT_PATIENCE)
        target = await find(context, str(ref), None)
        nodes = {progress.node: progress.data.get("certificates", []) async for progress in target.records()}
    finally:
        await context.kube.delete(ref)
    found = [(node, Certificate.model_validate(each)) for node in sorted(nodes) for each in nodes[node]]
    if output == Format.JSON:
        say_json([{"node": node, **each.model_dump(mode="json")} for node, each in found])
    elif found:
        say(*table([("NODE", "CERTIFICATE", "EXPIRES", "LEFT", "CA"), *(_row(*each) for each in found)]))
    if target.summary.phase != Phase.SUCCEEDED:
        warn(target.summary.message.partition("\nFix the cause")[0] or "No worker answered. Run: slipway doctor")
        raise typer.Exit(1)


def _row(node: str, certificate: Certificate) -> tuple[str, ...]:
    days = (certificate.expires - datetime.now(UTC)).days
    authority = certificate.authority + (" (external)" if certificate.external else "")
    return node, certificate.name, f"{certificate.expires:%Y-%m-%d}", "expired" if days < 0 else f"{days}d", authority
