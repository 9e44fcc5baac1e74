"""CustomResourceDefinitions generated from the models."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from slipway_operator.core.kinds import CRD, Kind
from slipway_operator.core.model import Json

_KEPT = ("type", "format", "enum", "required", "minimum", "maximum", "minItems", "minLength", "pattern", "nullable")


class Column(NamedTuple):
    name: str
    json_path: str
    type: str = "string"


def definition(
    kind: Kind,
    spec: type[BaseModel],
    status: type[BaseModel] | None,
    *,
    columns: Sequence[Column] = (),
    names: Json | None = None,
) -> Json:
    """A field's default reaches the CRD only through `json_schema_extra={"x-default": ...}`."""
    properties = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    properties["spec"] = schema_of(spec)
    version: Json = {"name": kind.version, "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    if status:
        properties["status"] = schema_of(status)
        version["subresources"] = {"status": {}}
    if columns:
        version["additionalPrinterColumns"] = [
            {"name": c.name, "jsonPath": c.json_path, "type": c.type} for c in columns
        ]
    return CRD.new(kind.qualified) | {
        "spec": {
            "group": kind.group,
            "names": {"kind": kind.name, "plural": kind.plural, "singular": kind.name.lower(), **(names or {})},
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "versions": [version],
        }
    }


def schema_of(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _structural(schema, schema.get("$defs", {}))


def _structural(schema: Json, definitions: Json) -> Json:
    """Kubernetes takes a subset of JSON Schema: no references, no null type, no untyped node."""
    if "$ref" in schema:
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return _structural(definitions[schema["$ref"].rpartition("/")[2]] | rest, definitions)
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if option.get("type") != "null"]
        rest = {key: value for key, value in schema.items() if key != "anyOf"}
        if len(options) == 1:
            return _structural(options[0] | rest, definitions)
        if {option.get("type") for option in options} == {"integer", "string"}:
            return {"anyOf": [{"type": "integer"}, {"type": "string"}], "x-kubernetes-int-or-string": True}
    result = {key: value for key, value in schema.items() if key in (*_KEPT, "description") or key.startswith("x-kub")}
    if "x-default" in schema:
        result["default"] = schema["x-default"]
    if schema.get("properties"):
        result["properties"] = {name: _structural(part, definitions) for name, part in schema["properties"].items()}
    elif isinstance(schema.get("additionalProperties"), dict):
        result["additionalProperties"] = _structural(schema["additionalProperties"], definitions)
    elif schema.get("additionalProperties") is True or "type" not in schema:
        result["x-kubernetes-preserve-unknown-fields"] = True
    if "items" in schema:
        result["items"] = _structural(schema["items"], definitions)
    return result
