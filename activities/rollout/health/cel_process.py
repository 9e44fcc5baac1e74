"""The program that runs CEL for `health_checks`: one JSON request to a line, and one answer.

CEL limits iterations, but a short expression can still double a string until memory runs out. So it runs here, where
the kernel ends it, and the worker only loses an answer.
"""

import json
import re
import resource
import signal
import sys
from datetime import UTC, datetime
from typing import Any

from cel_expr_python import cel

CPU_SECONDS = 2
MEMORY = 384 * 2**20

_ENVIRONMENT = cel.NewEnv(
    config=cel.NewEnvConfigFromYaml("extensions: [{name: optional}]"),
    variables={
        "object": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
        "nodeName": cel.Type.STRING,
        "now": cel.Type.TIMESTAMP,
    },
)


def answer(expression: str, objects: list[dict[str, Any]], node: str) -> dict[str, object]:
    try:
        program = _ENVIRONMENT.compile(expression)
    except RuntimeError as error:
        return {"refusal": re.sub(r"^[A-Z_]+: (ERROR: )?|<input>:| \[[A-Z_]+\]$", "", str(error))[:500]}
    if program.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        return {"refusal": f"gives {program.return_type().name().lower()}, and should give true or false"}
    given = {"nodeName": node, "now": datetime.now(UTC)}
    return {"faults": [_fault(program, expression, given | {"object": obj}) for obj in objects]}


def _fault(program: cel.Expression, expression: str, variables: dict[str, Any]) -> str:
    """CEL's own errors quote the object's values, so none is passed on."""
    try:
        result = program.eval(data=variables)
    except RuntimeError:
        return "takes too many iterations"
    if result.type() == cel.Type.BOOL:
        return "" if result.value() else "is false"
    if result.type() != cel.Type.ERROR:
        return "gives neither true nor false"
    key = re.fullmatch(r'NOT_FOUND: Key not found in map : "(\w+)"', result.value())
    if key and key[1] in re.findall(r"\w+", expression):
        return f"finds no field {key[1]}"
    return "meets a missing key or a value of the wrong type"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        print(json.dumps(answer(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
