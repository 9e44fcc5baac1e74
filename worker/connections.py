"""From settings to clients, with failures that say which setting to look at."""

import asyncio
from dataclasses import replace
from typing import Any

from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfigTLS
from temporalio.runtime import Runtime
from temporalio.service import TLSConfig

from slipway_operator.activities.context import Cluster, Context
from slipway_operator.core.agent_pods import AgentSettings
from slipway_operator.core.errors import BadInput
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.signing.key import StoredKey


def open_context(settings: Settings) -> Context:
    kube = Kube(from_environment(settings.kubeconfig, settings.context), silence=settings.watch_silence)
    agents = AgentSettings(
        namespace=settings.system_namespace,
        image=settings.agent_image,
        python_image=settings.python_image,
        api_server=settings.agent_api_server,
    )
    return Context(Cluster(kube), agents, settings.release_url, default_options=settings.default_options)


async def connect_temporal(
    settings: Settings, runtime: Runtime | None = None, *, identity: str | None = None
) -> Client:
    key = settings.temporal_api_key.get_secret_value() if settings.temporal_api_key else None
    try:
        async with asyncio.timeout(15):
            return await Client.connect(
                settings.temporal_address,
                namespace=settings.temporal_namespace,
                api_key=key,
                tls=_tls(settings),
                rpc_metadata=settings.profile.grpc_meta,
                data_converter=pydantic_data_converter,
                runtime=runtime,
                identity=identity,
            )
    except (RuntimeError, TimeoutError, ValueError) as error:
        raise BadInput(
            f"Cannot reach Temporal at {settings.temporal_address}. Check that it runs, and TEMPORAL_ADDRESS "
            f"(or --temporal-address) and the TLS settings.\n  {str(error)[:300] or 'It did not answer.'}"
        ) from None


async def open_key(context: Context) -> StoredKey:
    key = StoredKey(context.kube, context.namespace)
    try:
        await key.refresh()
    except KubeError as error:
        if error.code not in (403, 404):
            raise
        fix = f"slipway rbac --system-namespace {context.namespace} | kubectl apply -f -"
        raise KubeError(error.code, f"cannot keep the worker's signing key: {error}. Run: {fix}") from None
    return key


def _tls(settings: Settings) -> TLSConfig | bool | None:
    if bool(settings.temporal_tls_cert) != bool(settings.temporal_tls_key):
        raise BadInput("--temporal-tls-cert and --temporal-tls-key go together. Give both or neither.")
    flags = {
        "server_root_ca_cert": settings.temporal_tls_ca,
        "client_cert": settings.temporal_tls_cert,
        "client_private_key": settings.temporal_tls_key,
        "server_name": settings.temporal_tls_server_name,
    }
    given: dict[str, Any] = {field: value for field, value in flags.items() if value}
    if not given and (settings.temporal_tls is False or not settings.profile.tls):
        return settings.temporal_tls
    given |= {"disabled": False} if given or settings.temporal_tls else {}
    try:
        return replace(settings.profile.tls or ClientConfigTLS(), **given).to_connect_tls_config()
    except OSError as error:
        raise BadInput(f"Cannot read the Temporal TLS file {error.filename}: {error.strerror}.") from None
