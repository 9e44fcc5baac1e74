"""The user's UpgradeConfiguration and patches, as files on the node."""

from pathlib import PurePosixPath

import yaml

from slipway_operator.activities.kubeadm.actions import WithKubeadmOptions
from slipway_operator.activities.kubeadm.cluster import upgrade_configuration
from slipway_operator.agent.host import Host
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig


def write(action: WithKubeadmOptions, host: Host, folder: str, *, renewal: bool = True) -> tuple[str, str]:
    """Returns the config file and the patches folder. An earlier attempt may have had other patches."""
    config_file, patches_dir = f"{folder}/config.yaml", f"{folder}/patches"
    names = {PurePosixPath(name).name: text for name, text in action.patches.items()}
    for file in host.path(patches_dir).glob("*"):
        if file.name not in names:
            file.unlink()
    for name, text in names.items():
        host.write(f"{patches_dir}/{name}", text.encode())
    if action.config:
        settings: Json = {} if renewal else {"certificateRenewal": False}
        settings |= {"patches": {"directory": patches_dir}} if action.patches else {}
        config = _with_settings(action.config, settings) if settings else action.config
        host.write(config_file, config.encode())
    return config_file, patches_dir


def patches_in_force(action: WithKubeadmOptions, host: Host, command: str) -> dict[str, str]:
    """The Operation's, or else those in a folder on the node that the config names for `apply` or `node`."""
    folder = dig(upgrade_configuration(action.config), command, "patches", "directory")
    if action.patches or not folder:
        return action.patches
    files = (host.path(f"{folder}/{each.name}") for each in host.path(folder).glob("*"))
    return {file.name: file.read_text() for file in files if file.suffix in (".json", ".yaml")}


def _with_settings(config: str, settings: Json) -> str:
    documents = [document for document in yaml.safe_load_all(config) if document]
    for document in documents:
        if document.get("kind") == "UpgradeConfiguration":
            for command in ("apply", "node"):
                document[command] = (document.get(command) or {}) | settings
    return yaml.safe_dump_all(documents)
