"""Every model that the agent imports reads and writes the same JSON in the bundle as it does on pydantic."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from random import Random
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import pytest

from slipway_operator.activities.bundles import own_bundle
from slipway_operator.agent.journal import Entry
from slipway_operator.core import model, plain_model
from slipway_operator.core.errors import BadInput

_IN_THE_BUNDLE = """
import importlib, json, sys
sys.path.insert(0, sys.argv[1])
from slipway_operator.agent import handlers, main
for action in handlers.ACTIONS.values():
    assert issubclass(action, [*handlers.handler_of(action).__annotations__.values()][0])
from slipway_operator.core.model import Model, parse
def below(cls):
    return [each for child in cls.__subclasses__() for each in (child, *below(child))]
known = {f"{cls.__module__}:{cls.__name__}": cls for cls in below(Model)}
print(json.dumps(sorted(known)), flush=True)
for line in sys.stdin:
    name, text = json.loads(line)
    read = parse(known[name], json.loads(text), exact=True)
    assert read == known[name].model_validate_json(text) == known[name](**vars(read))
    print(json.dumps([read.model_dump_json(), json.dumps(read.wire())]), flush=True)
"""


def some_value(hint, random):
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return random.choice(parts)
    if origin is UnionType:
        return some_value(random.choice(parts), random)
    if origin is list:
        return [some_value(parts[0], random) for _ in range(random.randrange(3))]
    if origin is dict:
        return {some_value(str, random): some_value(parts[1], random) for _ in range(random.randrange(3))}
    if hint is Any:
        return some_value(random.choice([str, int, bool, type(None), list[str], dict[str, Any]]), random)
    if issubclass(hint, model.Model):
        fields = hint.model_fields.items()
        chosen = {name: each for name, each in fields if each.is_required() or random.random() < 0.6}
        values = {name: some_value(each.annotation, random) for name, each in chosen.items()}
        if "wanted" in values:  # A request for packages takes only certain words.
            values["wanted"] = random.sample(["all", "security", "curl", "runc=1:1.2~rc1-3"], random.randrange(4))
        return hint(**values)
    return {
        str: "".join(random.choices('ab_ "\\/\n\t\x00\x1f\x7fé\u2028😀', k=random.randrange(4))),
        int: random.choice([0, 1, -9, 2**40]),
        bool: random.random() < 0.5,
        type(None): None,
        datetime: datetime(2026, 1, 2, 3, 4, 5, random.choice([0, 1, 120000, 654321]), UTC),
        timedelta: timedelta(seconds=random.choice([0, 0.25, 900, 90061])),
    }[hint]


def test_random_values_and_released_journals_come_back_byte_for_byte(tmp_path):
    (tmp_path / "agent.zip").write_bytes(own_bundle().content)
    argv = [sys.executable, "-I", "-S", "-c", _IN_THE_BUNDLE, tmp_path / "agent.zip"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bundle:

        def in_the_bundle(name, text):
            print(json.dumps([name, text]), file=bundle.stdin, flush=True)
            return json.loads(bundle.stdout.readline())

        names, random = json.loads(bundle.stdout.readline()), Random(1)
        assert {"slipway_operator.agent.journal:Entry", "slipway_operator.activities.kubeadm.actions:Preflight"} < set(
            names
        )
        for name in names * 30:
            module, _, attribute = name.partition(":")
            if name == "slipway_operator.core.kinds:ClusterRef":  # It only shares a file with what the agent uses.
                continue
            value = some_value(getattr(import_module(module), attribute), random)
            expected = [value.model_dump_json(), json.dumps(value.wire())]
            assert in_the_bundle(name, expected[0]) == expected
            assert in_the_bundle(name, expected[1]) == expected
        journals = Path(__file__).with_name("journals").glob("*/journal/*.jsonl")
        for line in (line for file in journals for line in file.read_text().splitlines()):
            assert (
                in_the_bundle("slipway_operator.agent.journal:Entry", line)[0]
                == line
                == Entry.model_validate_json(line).model_dump_json()
            )


@pytest.mark.parametrize(
    ("given", "start"),
    [
        ({}, "arguments.exitCode: this field is required. Add it."),
        ({"exitCode": 1, "later": True}, "arguments.later: unknown field."),
        ({"exitCode": "many"}, "arguments.exitCode: should be"),
        ({"exitCode": None, "words": ["a", 2]}, "arguments.words[1]: should be"),
        ({"exitCode": None, "format": 2}, "arguments.format: should be"),
        ([], "arguments: should be"),
    ],
)
@pytest.mark.parametrize("base", [model, plain_model])
def test_both_refuse_the_same_and_name_the_field(base, given, start):
    class Sample(base.Model):
        exit_code: int | None
        words: list[str] = []
        format: Literal[1] = 1

    with pytest.raises(BadInput) as refusal:
        base.parse(Sample, given, at="arguments", exact=True)
    assert str(refusal.value).startswith(start)
