"""The base of every model, and validation whose errors read as advice.

The agent's bundle has no pydantic, and holds `plain_model` in this file's place. So whatever the agent imports takes
pydantic's few markers from here.
"""

from typing import Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from slipway_operator.core.errors import BadInput, did_you_mean

__all__ = [
    "AfterValidator",
    "BeforeValidator",
    "Field",
    "Json",
    "Model",
    "PlainSerializer",
    "WithJsonSchema",
    "advice_for",
    "parse",
    "stored_as",
]

Json = dict[str, Any]


class Model(BaseModel):
    """snake_case in Python, camelCase on the wire."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True, defer_build=True
    )

    def wire(self) -> Json:
        """JSON without the fields that hold their default."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def but(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        return self.model_copy(update=changes)


def stored_as(name: str) -> Any:
    """For `Annotated`: a field whose released wire name is not its Python name."""
    return Field(validation_alias=name, serialization_alias=name)


M = TypeVar("M", bound=BaseModel)


def parse(model: type[M], data: object, *, at: str = "", exact: bool = False) -> M:
    """Validate what a user wrote. `exact` also refuses unknown fields; `at` is the path shown before each field."""
    try:
        return model.model_validate(data, extra="forbid" if exact else None, by_name=False)
    except ValidationError as error:
        problems = [_explain(model, problem, at) for problem in error.errors()]
        raise BadInput("\n".join(problems[:10])) from None


def _explain(model: type[BaseModel], problem: ErrorDetails, at: str) -> str:
    path = at + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        advice = "unknown field." + (did_you_mean(str(problem["loc"][-1]), _field_names(model)) or " Remove it.")
    elif problem["type"] == "missing":
        advice = "this field is required. Add it."
    elif problem["type"] == "model_type":
        advice = "should be a mapping of fields."
    else:
        advice = advice_for(problem)
    return f"{path.lstrip('.')}: {advice}" if path else advice


def advice_for(problem: ErrorDetails) -> str:
    advice = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    return advice if advice.endswith("?") else f"{advice}."


def _field_names(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema()
    return {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", {})}
