"""Flags that become `slipway.dev/*` annotations of the same name: one for each field of a rollout's Policy.

They are spelt out, because importing the model would slow `--help` down. The model still judges their values.
"""

from typing import Annotated, Any

import typer

from slipway_operator.starter.input.flag_groups import FlagGroup


def text(metavar: str, meaning: str) -> Any:
    return Annotated[str | None, typer.Option(metavar=metavar, help=meaning)]


def several(metavar: str, meaning: str) -> Any:
    return Annotated[list[str] | None, typer.Option(metavar=metavar, help=meaning)]


def switch(meaning: str) -> Any:
    return Annotated[bool | None, typer.Option(help=meaning)]


def as_annotations(**given: str | bool | list[str]) -> dict[str, str]:
    def spell(name: str, value: str | bool | list[str]) -> str:
        if isinstance(value, list):
            return (";" if name == "window" else ",").join(value)
        return str(value).lower() if isinstance(value, bool) else value

    return {f"slipway.dev/{name.replace('_', '-')}": spell(name, value) for name, value in given.items()}


PLANNED = {
    "canary": text("N|N%", "Do this many workers first, one at a time."),
    "canary_nodes": several("NODE,...", "Use these nodes as the canaries."),
    "exclude": several("NODE,...", "Leave these nodes out."),
    "exclude_selector": text("SELECTOR", "Leave out the nodes with these labels."),
    "one_zone_at_a_time": switch("Finish each zone before the next begins."),
    "zone_label": text("LABEL", "The label that names a node's zone."),
    "soft_taint": switch("Steer evicted pods away from the nodes still to come. Default: on."),
}
PACING = {
    "max_unavailable": text("N|N%", "How many nodes may be down at once. Default: work on one."),
    "failure_budget": text("N|N%", "How many workers may fail before it stops."),
    "soak": text("DURATION", "How long the canaries must stay healthy, such as 10m."),
    "gates": several("GATE,...", "Wait for approval at: start, canary, zone, stage, node."),
    "window": several("WINDOW", "Start nodes only then, such as 'Mon-Fri 22:00-04:00'. Repeatable."),
    "time_zone": text("ZONE", "The windows' time zone, such as Europe/Berlin."),
    "drain_force": switch("Also evict pods that no controller manages."),
    "drain_delete_emptydir_data": switch("Also evict pods with emptyDir volumes."),
    "drain_grace_period": text("DURATION", "Replaces each pod's own grace period."),
    "ignore_do_not_evict": switch("Also evict pods that are annotated against an autoscaler's evictions."),
    "wait_for_pods": text("SELECTOR", "Let these pods finish rather than evict them."),
    "prometheus_url": text("URL", "Where to send --prometheus-query."),
    "prometheus_query": text("QUERY", "A node is healthy only when this returns something."),
    "lock_timeout": text("DURATION", "How long to wait for a node's turn."),
    "agent_timeout": text("DURATION", "How long to wait for a node's agent."),
    "command_timeout": text("DURATION", "How long to wait for a command on a node."),
    "drain_timeout": text("DURATION", "How long a drain may take."),
    "ready_timeout": text("DURATION", "How long a node may take to become healthy."),
    "detach_timeout": text("DURATION", "How long a reboot waits for the drained node's volumes to detach."),
    "override": several(
        "CHECK/NODE,...",
        "Go on despite a safety check: control-plane, agent, command, volumes, hook/NAME or health/NAME.",
    ),
}

PolicyFlags = Annotated[dict[str, str], FlagGroup(PLANNED | PACING, as_annotations)]
"""The flags that were given, as annotations. The command needs `@with_flag_groups`."""
PacingFlags = Annotated[dict[str, str], FlagGroup(PACING, as_annotations)]
"""Only those that may change while a rollout runs."""
