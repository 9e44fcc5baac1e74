"""`core.model` on the standard library alone. In the agent's bundle, this file takes that one's place.

The models are written once and run on either. This knows only the types that the agent's models use, and coerces
nothing, since it reads only what Slipway wrote. tests/agent/test_plain_model.py holds the two to the same JSON.
"""

import json
from collections.abc import Callable
from copy import copy, deepcopy
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args, get_origin, get_type_hints

from slipway_operator.core.errors import BadInput

Json = dict[str, Any]
_REQUIRED = object()


class BeforeValidator(NamedTuple):
    read: Callable[[Any], Any]


class AfterValidator(NamedTuple):
    check: Callable[[Any], Any]


class PlainSerializer(NamedTuple):
    write: Callable[[Any], Any]
    return_type: type


class WithJsonSchema(NamedTuple):
    schema: Json


class Field(NamedTuple):
    default_factory: Callable[[], Any]


class _StoredAs(NamedTuple):
    name: str


def stored_as(name: str) -> Any:
    return _StoredAs(name)


class _Slot(NamedTuple):
    name: str
    key: str
    hint: Any
    default: Any


class Model:
    def __init__(self, /, **given: object) -> None:
        vars(self).update(_read_fields(type(self), {_key_of(type(self), name): given[name] for name in given}, ""))

    @classmethod
    def model_validate(cls, data: object) -> Self:
        model: Self = _read(cls, data, "")
        return model

    @classmethod
    def model_validate_json(cls, text: str | bytes) -> Self:
        return cls.model_validate(json.loads(text))

    def model_dump_json(self) -> str:
        return json.dumps(_write(self, defaults=True), separators=(",", ":"), ensure_ascii=False)

    def wire(self) -> Json:
        written: Json = _write(self, defaults=False)
        return written

    def but(self, **changes: object) -> Self:
        changed = copy(self)
        vars(changed).update(changes)
        return changed

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


M = TypeVar("M", bound=Model)


def parse(model: type[M], data: object, *, at: str = "", exact: bool = False) -> M:
    try:
        parsed: M = _read(model, data, at, exact)
    except ValueError as error:
        raise BadInput(str(error).lstrip(".")) from None
    return parsed


@cache
def _slots(model: type) -> list[_Slot]:
    slots = []
    for name, hint in get_type_hints(model, include_extras=True).items():
        if get_origin(hint) is not ClassVar:
            first, *rest = name.split("_")
            stored = _mark(hint, _StoredAs)
            key = stored.name if stored else first + "".join(map(str.capitalize, rest))
            slots.append(_Slot(name, key, hint, getattr(model, name, _REQUIRED)))
    return slots


def _key_of(model: type, name: str) -> str:
    return next((slot.key for slot in _slots(model) if slot.name == name), name)


def _mark(hint: Any, kind: type) -> Any:
    return next((mark for mark in getattr(hint, "__metadata__", ()) if isinstance(mark, kind)), None)


def _read_fields(model: type, given: Json, at: str, exact: bool = False) -> Json:
    if exact and (unknown := given.keys() - {slot.key for slot in _slots(model)}):
        raise ValueError(f"{at}.{min(unknown)}: unknown field. Remove it.")
    values = {}
    for name, key, hint, default in _slots(model):
        if key in given:
            values[name] = _read(hint, given[key], f"{at}.{key}", exact)
        elif default is _REQUIRED:
            raise ValueError(f"{at}.{key}: this field is required. Add it.")
        else:
            values[name] = default.default_factory() if isinstance(default, Field) else deepcopy(default)
    return values


def _read(hint: Any, value: Any, at: str, exact: bool = False) -> Any:
    origin = get_origin(hint)
    parts = get_args(hint)
    if origin is Annotated:
        before = _mark(hint, BeforeValidator)
        after = _mark(hint, AfterValidator)
        value = _read(parts[0], _applied(before.read, value, at) if before else value, at, exact)
        return _applied(after.check, value, at) if after else value
    if origin is UnionType and parts[1:] == (NoneType,):
        return None if value is None else _read(parts[0], value, at, exact)
    if hint is Any or type(value) is hint or (origin is Literal and value in parts):
        return value
    if origin is list and isinstance(value, list):
        return [_read(parts[0], item, f"{at}[{index}]", exact) for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _read(parts[1], item, f"{at}.{key}", exact) for key, item in value.items()}
    if hint is datetime and isinstance(value, str):
        return _applied(datetime.fromisoformat, value, at)
    if origin is None and issubclass(hint, Model) and isinstance(value, dict):
        model = object.__new__(hint)
        vars(model).update(_read_fields(hint, value, at, exact))
        return model
    raise ValueError(f"{at}: should be a valid {hint if origin else hint.__name__}.")


def _applied(function: Callable[[Any], Any], value: object, at: str) -> Any:
    try:
        return function(value)
    except ValueError as error:
        raise ValueError(f"{at}: {error}.") from None


def _write(value: Any, hint: Any = None, *, defaults: bool) -> Any:
    if serializer := _mark(hint, PlainSerializer):
        return serializer.write(value)
    if isinstance(value, Model):
        model: type = type(value)
        fields = ((slot, getattr(value, slot.name)) for slot in _slots(model))
        kept = ((slot, item) for slot, item in fields if defaults or item != slot.default)
        return {slot.key: _write(item, slot.hint, defaults=defaults) for slot, item in kept}
    if isinstance(value, list):
        return [_write(item, defaults=defaults) for item in value]
    if isinstance(value, dict):
        return {key: _write(item, defaults=defaults) for key, item in value.items()}
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, datetime) else value
