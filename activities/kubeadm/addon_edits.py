"""What people have changed in an addon's pod template, and the patch that keeps what was adopted of that.

The values stay where they are, in the workload. Adoption only names the fields, in an annotation there.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, dig
from slipway_operator.core.secrecy import may_be_secret

ADOPTED_EDITS = "slipway.dev/adopted-edits"
_NOT_EDITS = ("image", "kubectl.kubernetes.io/restartedAt")
_FREE_TEXT = ("args", "command", "httpHeaders")


class AddonEdit(NamedTuple):
    place: str
    """spec, labels, annotations, or containers/NAME."""
    field: str
    value: Any

    def __str__(self) -> str:
        return f"{self.place}/{self.field}"

    @property
    def may_be_secret(self) -> bool:
        """A patch for an addon travels in a task, unlike a node's own."""
        return _holds_a_secret(self.field, self.value) or (
            self.place == "annotations" and may_be_secret(self.field, self.value)
        )

    def patch(self, value: Any) -> Json:
        kind, _, name = self.place.partition("/")
        fields = {self.field: value}
        pod = {"spec": {kind: [{"name": name} | fields]} if name else fields}
        return {"spec": {"template": {"metadata": {kind: fields}} if kind in ("labels", "annotations") else pod}}


def _holds_a_secret(field: str, value: Any) -> bool:
    if field == "env":
        return any(each.get("value") for each in value)
    if field in _FREE_TEXT:
        return may_be_secret(field, value)
    if isinstance(value, dict):
        return any(_holds_a_secret(key, each) for key, each in value.items())
    return isinstance(value, list) and any(_holds_a_secret(field, each) for each in value)


def edits_in(workload: Json | None, addon: str) -> list[AddonEdit]:
    """kubeadm replaces the whole pod template, and the API server knows who else has written into it."""
    template = dig(workload, "spec", "template", default={})
    places = {"spec": template.get("spec"), **template.get("metadata", {})}
    places |= {f"containers/{each['name']}": each for each in dig(template, "spec", "containers", default=[])}
    entries = dig(workload, "metadata", "managedFields", default=[])
    written = [dig(each, "fieldsV1", "f:spec", "f:template") for each in entries if each["manager"] != "kubeadm"]
    return [
        AddonEdit(place, field, value)
        for place, field in sorted({each for fields in filter(None, written) for each in _fields_in(fields)})
        # A sidecar's image is not kubeadm's to change.
        if (field not in _NOT_EDITS or (field == "image" and place != f"containers/{addon}"))
        and (value := dig(places, place, field)) is not None
    ]


def _fields_in(template: Json) -> Iterator[tuple[str, str]]:
    spec = dict(template.get("f:spec", {}))
    containers = {key: fields for key, fields in spec.pop("f:containers", {}).items() if key.startswith("k:")}
    places = {f"containers/{json.loads(key[2:])['name']}": fields for key, fields in containers.items()}
    places |= {"spec": spec} | {key[2:]: fields for key, fields in template.get("f:metadata", {}).items()}
    for place, fields in places.items():
        yield from ((place, key[2:]) for key in fields if key.startswith("f:"))


def adopted_in(workload: Json | None, addon: str) -> list[AddonEdit]:
    names = annotations_of(workload).get(ADOPTED_EDITS, "").split(",") if workload else []
    return [each for each in edits_in(workload, addon) if str(each) in names and not each.may_be_secret]


def adopting(edits: list[AddonEdit]) -> Json:
    return annotate({ADOPTED_EDITS: ",".join(map(str, edits)) or None})


def patch_for(edits: list[AddonEdit], containers: list[str]) -> str:
    """A mapping is emptied first, so that what was taken out of it stays out. kubeadm would drop the annotation too."""
    documents = [adopting(edits)]
    documents += [each.patch(None) for each in edits if isinstance(each.value, dict)]
    documents += [each.patch(each.value) for each in edits]
    order = {"$setElementOrder/containers": [{"name": name} for name in containers]}
    documents.append({"spec": {"template": {"spec": order}}})
    return "---\n".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in documents)
