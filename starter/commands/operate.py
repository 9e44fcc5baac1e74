"""Commands that look after an installation."""

from typing import Annotated

import typer

from slipway_operator.starter.flags import (
    Apis,
    Format,
    Kubeconfig,
    KubeContext,
    Output,
    Scope,
    TemporalAddress,
    TemporalNamespace,
    Yes,
)

SystemNamespace = Annotated[
    str | None, typer.Option("--system-namespace", "--namespace", "-n", help="Slipway's own. Default: slipway-system.")
]


def register(app: typer.Typer) -> None:
    for command in (doctor, crds, rbac, replay, uninstall):
        app.command()(command)


def crds(
    install: Annotated[bool, typer.Option("--install", help="Install them. Others' CRDs are left alone.")] = False,
    apis: Apis = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Print Slipway's CRDs, or install them."""
    from slipway_operator.starter.views.text import say, say_yaml, table
    from slipway_operator.worker import install as installer
    from slipway_operator.worker.registry import select_apis
    from slipway_operator.worker.settings import Settings

    chosen = select_apis(Settings.load(apis=apis).apis)
    if install:
        outcomes = Scope(kubeconfig, context).run(lambda opened: installer.install_crds(opened.kube, chosen))
        say(*table(list(outcomes.items())))
    else:
        say_yaml(installer.crds(chosen))


def uninstall(yes: Yes = False, kubeconfig: Kubeconfig = None, context: KubeContext = None) -> None:
    """Remove what commands installed on a cluster without a worker."""
    from slipway_operator.starter import operate

    Scope(kubeconfig, context).run(lambda opened: operate.uninstall(opened, yes=yes))


def replay(
    sources: Annotated[
        list[str], typer.Argument(metavar="FILE|WORKFLOW_ID...", help="A history as JSON, a folder of them, or an id.")
    ],
    temporal_address: TemporalAddress = None,
    temporal_namespace: TemporalNamespace = None,
) -> None:
    """Check that this version can take over workflows. Exit 1 if it cannot."""
    from slipway_operator.starter.replay import replay_sources
    from slipway_operator.starter.resources import run
    from slipway_operator.worker.settings import Settings

    settings = Settings.load(temporal_address=temporal_address, temporal_namespace=temporal_namespace).with_profile()
    if not run(replay_sources(sources, settings)):
        raise typer.Exit(1)


def rbac(apis: Apis = None, system_namespace: SystemNamespace = None) -> None:
    """Print Slipway's namespace, accounts, roles and admission policies."""
    from slipway_operator.starter.views.text import say_yaml
    from slipway_operator.worker.install import manifests
    from slipway_operator.worker.registry import select_apis
    from slipway_operator.worker.settings import Settings

    settings = Settings.load(apis=apis, system_namespace=system_namespace)
    say_yaml(manifests(settings.system_namespace, select_apis(settings.apis)))


def doctor(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    system_namespace: SystemNamespace = None,
    apis: Apis = None,
    temporal_address: TemporalAddress = None,
    temporal_namespace: TemporalNamespace = None,
    task_queue: Annotated[str | None, typer.Option(help="The worker's. Default: slipway.")] = None,
    worker_user: Annotated[str | None, typer.Option(help="Who the worker is. Default: its service account.")] = None,
    output: Output = Format.TEXT,
) -> None:
    """Check the installation, and say how to fix it. Exit 1 if a check fails."""
    flags = {name: value for name, value in locals().items() if name not in ("worker_user", "output")}

    from slipway_operator.starter.doctor import Doctor
    from slipway_operator.starter.resources import run
    from slipway_operator.starter.views.text import say, say_json
    from slipway_operator.worker.settings import Settings

    async def examine() -> bool:
        findings = []
        async for finding in Doctor(Settings.load(**flags).with_profile(), worker_user).examine():
            findings.append(finding)
            if output == Format.TEXT:
                say(finding.text())
        if output == Format.JSON:
            say_json([finding.model_dump() for finding in findings])
        return all(finding.result != "failed" for finding in findings)

    if not run(examine()):
        raise typer.Exit(1)
