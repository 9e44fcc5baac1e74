"""Renders the chart with the real helm."""

import subprocess
from pathlib import Path

import yaml

from slipway_operator.core.objects import name_of

ROOT = Path(__file__).parents[2]
TOOLS = ["kubernetes-helm=4.2.0", "docker-compose=5.5.1"]
OWN_TEMPORAL = ("image=slipway:1", "temporal.server.enabled=true")


def render(tools, *values, namespace="slipway-system", flags=(), chart=ROOT / "deploy/chart"):
    argv = [tools / "helm", "template", "slipway", chart, "-n", namespace, "--kube-version", "1.34.3", *flags]
    return subprocess.run([*argv, *(f"--set={value}" for value in values)], capture_output=True, text=True)


def documents(result):
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def pods(result):
    return {name_of(each): each["spec"]["template"] for each in documents(result) if "template" in each.get("spec", {})}


def env_of(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0].get("env", [])}
