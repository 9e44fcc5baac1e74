"""What a kubelet does to start a container: it projects the volumes, and expands the command line."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig


def environment_of(pod: Json, container: Json) -> dict[str, str]:
    found = {}
    for variable in container.get("env", ()):
        field = dig(variable, "valueFrom", "fieldRef", "fieldPath")
        found[variable["name"]] = dig(pod, *field.split(".")) if field else variable.get("value", "")
    return found


def command_of(container: Json, environment: Mapping[str, str]) -> list[str]:
    words = (*container["command"], *container.get("args", ()))
    return [re.sub(r"\$\((\w+)\)", lambda match: environment.get(match[1], match[0]), word) for word in words]


def project_account(folder: Path, namespace: str, token: str, authority: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "token").write_text(token)
    (folder / "namespace").write_text(namespace)
    (folder / "ca.crt").write_text(authority.read_text())


def project_config_map(folder: Path, config_map: Json) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for key, text in config_map.get("data", {}).items():
        (folder / key).write_text(text)
    for key, encoded in config_map.get("binaryData", {}).items():
        (folder / key).write_bytes(base64.b64decode(encoded))
