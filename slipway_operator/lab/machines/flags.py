"""Command lines, read as strictly as the real programs read them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from slipway_operator.lab.machines.machine import Exit


@dataclass
class Flags:
    words: list[str] = field(default_factory=list)
    given: dict[str, list[str]] = field(default_factory=dict)

    def on(self, *names: str) -> bool:
        return self.value(*names) == "true"

    def value(self, *names: str) -> str:
        return next((self.given[name][-1] for name in names if name in self.given), "")

    def items(self, *names: str) -> list[str]:
        """The comma-separated values of every occurrence."""
        return [item for name in names for value in self.given.get(name, ()) for item in value.split(",") if item]


def parse_flags(args: Sequence[str], *, switches: Collection[str] = (), options: Collection[str] = ()) -> Flags:
    """`switches` stand alone and `options` take a value. Any other flag ends the program."""
    flags, remaining = Flags(), iter(args)
    for arg in remaining:
        name, equals, value = arg.partition("=")
        if arg == "--":
            flags.words += remaining
        elif not arg.startswith("-"):
            flags.words.append(arg)
        elif name in switches:
            if equals and value not in ("true", "false"):
                raise Exit(f'error: invalid argument "{value}" for "{name}" flag')
            flags.given.setdefault(name, []).append(value or "true")
        elif name in options:
            taken = value if equals else next(remaining, None)
            if taken is None:
                raise Exit(f"error: flag needs an argument: {name}")
            flags.given.setdefault(name, []).append(taken)
        else:
            raise Exit(f"error: unknown flag: {name}")
    return flags
