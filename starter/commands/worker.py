"""`slipway worker`."""

from pathlib import Path
from typing import Annotated

import typer

from slipway_operator.starter.flags import Apis, Kubeconfig, KubeContext, TemporalAddress, TemporalNamespace


def register(app: typer.Typer) -> None:
    app.command()(worker)


def worker(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    wait_for_cluster: Annotated[bool | None, typer.Option(help="Start even while the API server is away.")] = None,
    apis: Apis = None,
    queues: Annotated[str | None, typer.Option(help="Task queues to serve: main, ansible. Default: main.")] = None,
    temporal_address: TemporalAddress = None,
    temporal_namespace: TemporalNamespace = None,
    temporal_api_key: Annotated[str | None, typer.Option(help="Prefer TEMPORAL_API_KEY: flags show in ps.")] = None,
    temporal_tls: Annotated[bool | None, typer.Option(help="Implied by an API key or a TLS file.")] = None,
    temporal_tls_ca: Annotated[Path | None, typer.Option(help="The CA that signed Temporal's certificate.")] = None,
    temporal_tls_cert: Annotated[Path | None, typer.Option(help="A client certificate.")] = None,
    temporal_tls_key: Annotated[Path | None, typer.Option(help="The client certificate's key.")] = None,
    temporal_tls_server_name: Annotated[str | None, typer.Option(help="The name to expect of Temporal.")] = None,
    task_queue: Annotated[str | None, typer.Option(help="One for each cluster. Default: slipway.")] = None,
    system_namespace: Annotated[str | None, typer.Option(help="For plans, locks and agents.")] = None,
    agent_image: Annotated[str | None, typer.Option(help="An image with Slipway in it, for agents.")] = None,
    python_image: Annotated[str | None, typer.Option(help="Without that, the Python image for agents.")] = None,
    agent_api_server: Annotated[str | None, typer.Option(help="https://host:port for agents to use.")] = None,
    release_url: Annotated[str | None, typer.Option(help="Where Kubernetes binaries come from.")] = None,
    health_address: Annotated[str | None, typer.Option(help="host:port for /healthz and /readyz.")] = None,
    metrics_address: Annotated[str | None, typer.Option(help="ip:port for Prometheus metrics.")] = None,
    resync: Annotated[float | None, typer.Option(help="Seconds between looks for lost workflows.")] = None,
    watch_silence: Annotated[float | None, typer.Option(help="Seconds until a silent connection is dropped.")] = None,
    workflow_cache: Annotated[int | None, typer.Option(help="Workflows kept in memory.")] = None,
) -> None:
    """Run the Temporal worker and the watcher. Each option is also a variable, such as SLIPWAY_AGENT_IMAGE."""
    flags = dict(locals())

    from slipway_operator.starter.resources import run
    from slipway_operator.starter.views.json_logs import log_as_json
    from slipway_operator.worker.serve import run_worker
    from slipway_operator.worker.settings import Settings

    log_as_json()
    run(run_worker(Settings.load(**flags).with_profile()))
