"""Packing the agent's code from the worker's own installation, and keeping it in a cluster."""

import io
import re
from collections.abc import Collection
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from slipway_operator.core.agent_pods import BUNDLE_OF, AgentSettings, Bundle
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.kube.client import Kube

_ROOT = Path(__file__).parents[2]
_LIBRARIES = ("tomlkit", "yaml")
_STAND_INS = {"slipway_operator/core/model.py": "slipway_operator/core/plain_model.py"}
_IMPORT = re.compile(r"^ *from (slipway_operator\b[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def bundle_for(settings: AgentSettings) -> Bundle | None:
    """None when the agents have an image with Slipway in it."""
    return None if settings.image else own_bundle()


@cache
def own_bundle() -> Bundle:
    """The same sources give the same bytes: the files are sorted, and have no dates, owners or bytecode."""
    packed = io.BytesIO()
    with ZipFile(packed, "w") as archive:
        for name, source in sorted((_own_sources() | _library_sources()).items()):
            entry = ZipInfo(name)
            entry.create_system = 3  # Unix, on any machine.
            archive.writestr(entry, source, ZIP_DEFLATED)
    return Bundle(packed.getvalue())


def _own_sources() -> dict[str, str]:
    """The agent's modules and what they import. The files are read, since the worker never imports node code."""
    found = {"slipway_operator/__init__.py": ""}  # The real one offers the worker's classes.
    files = (_ROOT / "slipway_operator/agent").rglob("*.py")
    wanted = [".".join(file.relative_to(_ROOT).with_suffix("").parts) for file in files if file.stem != "__init__"]
    while wanted:
        module = wanted.pop()
        stem = module.replace(".", "/")
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if name not in found and (_ROOT / name).is_file():
                found[name] = (_ROOT / _STAND_INS.get(name, name)).read_text("utf-8")
                wanted += [module.rpartition(".")[0]] if "." in module else []
                for parent, names in _IMPORT.findall(found[name]):
                    wanted += [parent, *(f"{parent}.{each}" for each in re.findall(r"\b[a-z]\w*", names))]
    return found


def _library_sources() -> dict[str, str]:
    """PyYAML does without its compiled part."""
    found: dict[str, str] = {}
    for library in _LIBRARIES:
        spec = find_spec(library)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        found |= {file.relative_to(folder.parent).as_posix(): file.read_text("utf-8") for file in folder.rglob("*.py")}
    return found


async def publish(kube: Kube, config_map: Json) -> None:
    """One of that name with other content is replaced. No pod would run it."""
    stored = await kube.ensure(CONFIG_MAP, config_map)
    if stored.get("binaryData") != config_map["binaryData"]:
        await kube.delete(Ref.to(CONFIG_MAP, stored))
        await kube.ensure(CONFIG_MAP, config_map)


async def published(kube: Kube, namespace: str, user: str) -> dict[str, Ref]:
    copies = kube.each(CONFIG_MAP, namespace, labels=f"{BUNDLE_OF}={user}", metadata_only=True)
    return {name_of(each): Ref.to(CONFIG_MAP, each) async for each in copies}


async def withdraw(kube: Kube, namespace: str, user: str, *, keep: Collection[str] = ()) -> None:
    for name, ref in (await published(kube, namespace, user)).items():
        if name not in keep:
            await kube.delete(ref)
