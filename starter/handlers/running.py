"""Runs a command's coroutine, so that a cluster that says no reads as a message rather than a traceback."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.core.errors import BadInput
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.views.printing import warn
from slipway_operator.worker.connections import open_context
from slipway_operator.worker.settings import Settings

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(work)
    except KubeError as error:
        advice = "\nCheck that the cluster is up, and --kubeconfig, --context or KUBECONFIG." if not error.code else ""
        raise BadInput(f"{error}{advice}") from None
    except NotYet as error:
        raise BadInput(str(error)) from None


def with_cluster(
    kubeconfig: str | None, context: str | None, work: Callable[[Context], Awaitable[T]], *, announce: bool
) -> T:
    async def connected() -> T:
        opened = open_context(Settings.load(kubeconfig=kubeconfig, context=context))
        if announce:
            warn(f"Cluster {opened.kube.credentials.choice}")
        try:
            return await work(opened)
        finally:
            await opened.close()

    return run(connected())
