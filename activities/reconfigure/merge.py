"""Merges a part of a configuration into the cluster's own, and lists the settings in which two differ.

What the part does not name stays. The API server and kubectl drop nulls, so a removal is spelt as in a strategic merge
patch: `$patch: delete`, or `$patch: replace` for all that is not named.
"""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from slipway_operator.activities.reconfigure.fields import ARGS, ENVS, VOLUMES, MapOf, Named, Shape
from slipway_operator.activities.reconfigure.showing import change_text
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig

DIRECTIVE = "$patch"
HEADER = ("apiVersion", "kind")
Path = tuple[str, ...]
_V1BETA3 = "kubeadm.k8s.io/v1beta3"
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)(ms|us|µs|ns|h|m|s)"
_KINDS_OF_VALUE: dict[Shape, str] = {
    str: "text, in quotes",
    bool: "true or false, without quotes",
    int: "a whole number, without quotes",
    float: "a number, without quotes",
    list: "a list",
    timedelta: "a duration, such as 90s or 1h30m",
}


class Difference(NamedTuple):
    path: Path
    before: Any
    after: Any
    """None where the setting is absent."""

    def __str__(self) -> str:
        return change_text(".".join(self.path), self.before, self.after, secret="extraEnvs" in self.path)


class Merger:
    def __init__(self, own: Json) -> None:
        self._own = own
        self._is_v1beta3 = own.get("apiVersion") == _V1BETA3
        self.absent: list[str] = []
        """What was to be removed, and is not there."""

    def merge(self, part: Json, shape: Shape, at: str) -> Json:
        """The result keeps the cluster's apiVersion, whichever the part was written in."""
        header = {key: self._own[key] for key in HEADER if key in self._own}
        given = {key: value for key, value in part.items() if key not in HEADER}
        return (self._mapping(self._own, given, shape, at) or {}) | header

    def _value(self, old: Any, new: Any, shape: Shape, at: str) -> Any:
        """None means that the setting is to be absent."""
        if _directive(new, at) == "delete":
            self.absent += [at] if old is None else []
            return None
        if new is None or (new == [] and shape is not list):
            if old:
                raise BadInput(f"{at}: this is empty. To remove the cluster's, write {{{DIRECTIVE}: delete}} here.")
            return old
        if isinstance(shape, Named):
            return self._named(old, new, shape, at)
        if shape is set:
            return self._names(old, new, at)
        if isinstance(shape, dict | MapOf) or (shape is object and isinstance(new, dict)):
            return self._mapping(old, new, shape, at)
        return _plain(old, new, shape, at)

    def _mapping(self, old: Any, new: Any, shape: Shape, at: str) -> Json | None:
        if not isinstance(new, dict):
            raise BadInput(f"{at}: should be a mapping of fields.")
        had = old if isinstance(old, dict) else {}
        result = {} if _directive(new, at) == "replace" else dict(had)
        for key, value in new.items():
            if key == DIRECTIVE:
                continue
            if isinstance(shape, dict) and key not in shape and key not in had:
                hint = did_you_mean(key, shape) or " If it is newer than Slipway, edit the ConfigMap, and give no file."
                raise BadInput(f"{at}.{key}: unknown field.{hint}")
            merged = self._value(result.get(key), value, _shape_of(shape, key), f"{at}.{key}")
            if merged is not None:
                result[key] = merged
            elif result.get(key) is not None:
                del result[key]
        return result if result or old is not None else None

    def _names(self, old: Any, new: Any, at: str) -> list[str] | None:
        entries, replaces = _entries(new, at)
        names = [] if replaces else list(old or [])
        for entry in entries:
            if _directive(entry, at) == "delete" and isinstance(entry.get("name"), str):
                self.absent += [] if entry["name"] in names else [f"{at}.{entry['name']}"]
                names = [name for name in names if name != entry["name"]]
            elif not isinstance(entry, str) or not re.fullmatch(r"[\w*:.-]+", entry):
                raise BadInput(
                    f"{at}: each entry should be one name or address, or {{name: NAME, {DIRECTIVE}: delete}}."
                )
            elif entry not in names:
                names.append(entry)
        return names or None

    def _named(self, old: Any, new: Any, shape: Named, at: str) -> list[Json] | Json | None:
        """The entries that the part gives for a name take the place of all that the cluster has of that name."""
        if shape is ARGS and isinstance(new, dict):
            new = as_list(new)
        given, replaces = _entries(new, at)
        result = [] if replaces else as_list(old)
        for name in dict.fromkeys(_name_of(entry, shape, at) for entry in given):
            place = f"{at}.{name}"
            had = [entry for entry in result if entry.get("name") == name]
            wanted = [entry for entry in given if entry["name"] == name]
            if len(wanted) > 1 and (shape is not ARGS or any(DIRECTIVE in entry for entry in wanted)):
                raise BadInput(f"{place}: this name appears twice. Keep one.")
            if _directive(wanted[0], place) == "delete":
                self.absent += [] if had else [place]
                wanted = []
            # A volume may be given in part. A variable may not, since its value and valueFrom exclude each other.
            base = had[0] if had and shape is VOLUMES else {}
            entries = [self._mapping(base, entry, shape.entry, place) or {} for entry in wanted]
            for field in (field for entry in entries for field in shape.required if field not in entry):
                raise BadInput(f"{place}: it has no {field}. Add one, or remove the entry with {DIRECTIVE}: delete.")
            index = result.index(had[0]) if had else len(result)
            result = [*result[:index], *entries, *(entry for entry in result[index:] if entry not in had)]
        if result == as_list(old):
            return old  # type: ignore[no-any-return]
        return (_in_v1beta3(result, shape, at) if self._is_v1beta3 else result) or None


def _shape_of(parent: Shape, key: str) -> Shape:
    return (
        parent.values if isinstance(parent, MapOf) else parent.get(key, object) if isinstance(parent, dict) else object
    )


def _directive(value: Any, at: str) -> str:
    directive = dig(value, DIRECTIVE, default="")
    if directive not in ("", "delete", "replace"):
        raise BadInput(f"{at}.{DIRECTIVE}: should be delete or replace.")
    return str(directive)


def _entries(new: Any, at: str) -> tuple[list[Any], bool]:
    """A list's entries, and whether they replace the cluster's."""
    if not isinstance(new, list):
        raise BadInput(f"{at}: should be a list.")
    entries = [entry for entry in new if entry != {DIRECTIVE: "replace"}]
    return entries, len(entries) < len(new)


def _name_of(entry: Any, shape: Named, at: str) -> str:
    name = dig(entry, "name")
    if not name or not isinstance(name, str):
        raise BadInput(f"{at}: each entry should be a mapping with a name.")
    if shape is ARGS and not re.fullmatch(r"\w[\w.-]*", name):
        raise BadInput(f"{at}: give each flag's name alone, without dashes before it or a value after it.")
    return name


def as_list(entries: Any) -> list[Json]:
    """v1beta3 holds extraArgs as a mapping, and v1beta4 as a list."""
    if not isinstance(entries, dict):
        return [entry for entry in entries or [] if isinstance(entry, dict)]
    return [
        {DIRECTIVE: value}
        if name == DIRECTIVE
        else {"name": name} | (value if dig(value, DIRECTIVE) else {"value": value})
        for name, value in entries.items()
    ]


def _in_v1beta3(entries: list[Json], shape: Named, at: str) -> list[Json] | Json:
    flags = {entry["name"]: entry.get("value") for entry in entries}
    if entries and (shape is ENVS or len(flags) < len(entries)):
        lack = "variables" if shape is ENVS else "repeated flags"
        raise BadInput(f"{at}: the cluster keeps its configuration as v1beta3, which has no {lack}. Use a patch.")
    return flags if shape is ARGS else entries


def _plain(old: Any, new: Any, shape: Shape, at: str) -> Any:
    if shape is str and isinstance(new, int):  # A fraction is refused, since YAML reads 1.30 as 1.3.
        return str(new).lower()
    if shape is timedelta and (length := _seconds(new)) is not None:
        return old if _seconds(old) == length else str(new)
    if shape is object or type(new) is shape or (shape is float and type(new) is int):
        return old if new == [] and not old else new
    raise BadInput(f"{at}: should be {_KINDS_OF_VALUE[shape]}.")


def _seconds(text: object) -> float | None:
    """Of a duration as Go reads it."""
    if str(text) != "0" and not re.fullmatch(f"(?:{_TERM})+", str(text)):
        return None
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_TERM, str(text)))


def settings(configuration: Any, shape: Shape, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each setting with its value. An entry of a list that is merged by name counts as one."""
    if isinstance(shape, Named):
        entries = as_list(configuration)
        for name in dict.fromkeys(str(entry["name"]) for entry in entries if "name" in entry):
            same = [{key: each[key] for key in each if key != "name"} for each in entries if each.get("name") == name]
            values = [each["value"] if each.keys() == {"value"} else each for each in same]
            yield (*path, name), values[0] if len(values) == 1 else values
    elif shape is set and isinstance(configuration, list):
        yield from (((*path, str(dig(name, "name", default=name))), "listed") for name in configuration)
    elif isinstance(configuration, dict) and dig(configuration, DIRECTIVE) != "delete":
        for key, value in configuration.items():
            if path or key not in HEADER:
                yield from settings(value, _shape_of(shape, key), (*path, key))
    elif configuration is not None:
        yield path, configuration


def differences(old: Json, new: Json, shape: Shape) -> list[Difference]:
    before = dict(settings(old, shape))
    after = dict(settings(new, shape))
    return [
        Difference(path, before.get(path), after.get(path))
        for path in sorted(before | after)
        if before.get(path) != after.get(path)
    ]


def unknown_fields(configuration: Any, shape: Shape, path: Path = ()) -> Iterator[tuple[str, str]]:
    """Each with a guess at what was meant."""
    for key, value in configuration.items() if isinstance(configuration, dict) and isinstance(shape, dict) else ():
        if isinstance(shape, dict) and key in shape:
            yield from unknown_fields(value, shape[key], (*path, key))
        elif isinstance(shape, dict) and key not in HEADER:
            yield ".".join((*path, str(key))), did_you_mean(str(key), shape)
