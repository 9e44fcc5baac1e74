"""What another version of containerd would do with a node's configuration, judged from the dumps of both.

For a dump, containerd reads the imports and converts an old format, and fails only if it cannot. It passes over the
settings that it no longer has, and over some that will stop it, or every pod, once it runs.
"""

from slipway_operator.agent.containerd import flattened
from slipway_operator.core.model import Json, Model
from slipway_operator.core.text import some

_CRI = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime", "io.containerd.cri.v1.images")
_GONE_IN_2 = ("io.containerd.runtime.v1.linux", "io.containerd.runc.v1")
_INSTEAD = {
    "tls": "hosts.toml under registry.config_path",
    "untrusted_workload_runtime": "a runtime named untrusted",
    "default_runtime": "default_runtime_name",
    "systemd_cgroup": "SystemdCgroup in the runtime's options",
    "runtime_root": "Root in the runtime's options",
    "runtime_engine": "BinaryName in the runtime's options",
}
_OTHERWISE = "remove what it no longer has; it converts the rest only from a file with version = 2 and a runtimes table"
_Key = tuple[str, ...]


class Reading(Model):
    """What one version of a runtime says of itself. Only containerd gives the two dumps."""

    version: str
    dump: Json = {}
    defaults: Json = {}


def objections(old: Reading, new: Reading) -> list[str]:
    """Each names a setting and its fix, but no value that could be a registry's password."""
    return sorted(_faults(new) - _faults(old)) + _dropped(old, new)


def _settings(dump: Json) -> dict[_Key, object]:
    """The CRI's settings. containerd 2 spreads them over three plugins, and takes some out of the table containerd."""
    found = (each for plugin in _CRI for each in flattened(dump.get("plugins", {}).get(plugin, {})))
    return {key[1:] if key[0] == "containerd" else key: value for key, value in found}


def _faults(reading: Reading) -> set[str]:
    settings = _settings(reading.dump)
    found = set()
    for key, value in settings.items() if not reading.version.startswith("1.") else ():
        if key[-1] == "runtime_type" and value in _GONE_IN_2:
            instead = "io.containerd.runc.v2, or io.containerd.runsc.v1 for gVisor"
            found.add(f"{'.'.join(key)} is {value}, which it no longer has (use {instead})")
        elif key[-1] == "snapshotter" and value == "aufs":
            found.add(f"{'.'.join(key)} is aufs, which it no longer has (use overlayfs)")
    if ("registry", "config_path") in settings and any(key[:2] == ("registry", "mirrors") for key in settings):
        found.add("it refuses registry.mirrors beside registry.config_path (move the mirrors to hosts.toml)")
    default = settings.get(("default_runtime_name",))
    if default and not any(key[:2] == ("runtimes", default) for key in settings):
        found.add(f"default_runtime_name is {default}, and it finds no such runtime (add it)")
    return found


def _dropped(old: Reading, new: Reading) -> list[str]:
    """Only what differs from the old default counts. A text that turns up under another key was renamed."""
    defaults = _settings(old.defaults)
    after = _settings(new.dump)
    everything = [item for value in after.values() for item in (value if isinstance(value, list) else [value])]
    lost: dict[str, list[str]] = {}
    for key, value in _settings(old.dump).items():
        is_renamed = isinstance(value, str) and value in everything and not _INSTEAD.keys() & set(key)
        if value not in (defaults.get(key), after.get(key)) and not is_renamed:
            fix = next((f"use {_INSTEAD[part]}" for part in key if part in _INSTEAD), _OTHERWISE)
            lost.setdefault(fix, []).append(".".join(key))
    return [f"it would ignore {some(keys)} ({fix})" for fix, keys in lost.items()]
