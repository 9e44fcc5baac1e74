"""Programs quote their input when they complain, and a failure reaches the status and Temporal."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slipway_operator.activities.kubeadm.removals import patches_in
from slipway_operator.activities.reconfigure.actions import OnConfiguration
from slipway_operator.activities.reconfigure.showing import change_text
from slipway_operator.agent import adopted, static_pods
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.secrecy import may_be_secret

_SHORTEST_SECRET = 4
"""A shorter value, such as 1, would be found all over a message."""
_PROGRESS = re.compile(r"\[[\w/-]+\] |[IW]\d{4} |To see the stack|\s*$")


def kubeadms_complaint(output: str) -> str:
    """Its error, without the patch that it quotes between the first line and the cause."""
    first, *rest = [line for line in output.splitlines() if not _PROGRESS.match(line)] or [""]
    cause = [line.removeprefix(": ") for line in rest if line.startswith(": ")]
    return " ".join([first.removeprefix("error: "), *cause[-1:]])[:800]


@contextmanager
def hiding_secrets(action: OnConfiguration, host: Host) -> Iterator[None]:
    try:
        yield
    except ActionFailed as error:
        patches = {*action.old.patches.values(), *action.new.patches.values(), *adopted.read(host).values()}
        documents = [action.old.wire(), action.new.wire(), *map(patches_in, patches), static_pods.read_all(host)]
        message = str(error)
        output = error.output
        for secret in sorted(set(_secrets(documents)), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET and secret not in ("true", "false"):
                message = message.replace(secret, "(hidden)")
                output = output.replace(secret, "(hidden)")
        raise ActionFailed(message, exit_code=error.exit_code, output=output) from None


def _secrets(document: Any, within: str = "") -> Iterator[str]:
    """The values that a list of differences would not show either."""
    if isinstance(document, list):
        for each in document:
            yield from _secrets(each, within)
    elif isinstance(document, dict):
        if "name" in document and isinstance(value := document.get("value"), str):
            yield from _secrets(f"--{document['name']}={value}") if within == "extraArgs" else [value]
        else:
            for key, each in document.items():
                is_flag = within == "extraArgs"  # v1beta3 has a map of them.
                yield from _secrets(f"--{key}={each}" if is_flag else each, str(key))
    elif isinstance(document, str) and document.startswith("--"):
        name, _, value = document.partition("=")
        if may_be_secret(name, value) or "(hidden)" in change_text(name, None, value):
            yield value
