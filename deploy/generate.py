"""Writes the chart's service accounts, RBAC and admission policies from the grants that the code declares, and the
generated pages of the reference.

Run `python -m deploy.generate` after changing a grant, a flag, a field or a setting. A test fails until you do.
"""

import json
from pathlib import Path

import yaml

from deploy import reference
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.worker.install import crds, manifests
from slipway_operator.worker.registry import all_apis

FOLDER = Path(__file__).parent / "chart" / "generated"


def generated() -> dict[str, str]:
    by_api = {api.name: manifests(apis=[api]) for api in all_apis()}
    common = [each for each in manifests() if all(each in own for own in by_api.values())]
    files = {f"{name}.yaml": _dump([each for each in own if each not in common]) for name, own in by_api.items()}
    files["common.yaml"] = _dump([each for each in common if each["kind"] != "Namespace"])
    files["crd-names.json"] = json.dumps(sorted(map(name_of, crds()))) + "\n"
    return files


def _dump(documents: list[Json]) -> str:
    plain = json.loads(json.dumps(documents))  # Shared parts would otherwise come out as YAML anchors.
    body = yaml.safe_dump_all(plain, default_flow_style=None, sort_keys=False, width=120)
    return f"# Written by deploy/generate.py.\n{body}"


if __name__ == "__main__":
    for file, text in generated().items():
        (FOLDER / file).write_text(text)
    for file, text in reference.pages().items():
        (reference.FOLDER / file).write_text(text)
