"""Kubernetes Events, named after their content so that a repeated call records one."""

from datetime import UTC, datetime

import structlog

from slipway_operator.core.kinds import EVENT, Ref
from slipway_operator.core.objects import digest, fit, timestamp
from slipway_operator.core.status import Event
from slipway_operator.core.text import printable
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

log = structlog.get_logger()


async def record(kube: Kube, about: Ref, event: Event) -> None:
    """An Event that cannot be written is logged and dropped: it must not hold up the work that it describes."""
    name = fit(f"{about.name}.{digest([about.uid, event.wire()], 16)}")
    now = timestamp(datetime.now(UTC))
    involved = {"apiVersion": about.kind.api_version, "kind": about.kind.name, "name": about.name, "uid": about.uid}
    body = EVENT.new(name, about.namespace or "default") | {
        "involvedObject": involved | {"namespace": about.namespace},
        "reason": event.reason,
        "message": printable(event.message)[:1000],
        "type": "Warning" if event.warning else "Normal",
        "source": {"component": event.source},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(EVENT, body)
    except KubeError as error:
        if error.code != 409:
            log.warning("event not recorded", about=str(about), reason=event.reason, cause=str(error))
