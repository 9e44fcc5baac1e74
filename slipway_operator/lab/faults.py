"""Faults that wait for their moment. Simulators declare the kinds and decide what each does."""

import asyncio
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from slipway_operator.lab.records import has_words


class Fault(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: str
    node: str | None = None
    # Words that a command line, download or request must contain, in this order.
    step: str = ""
    # How many times it strikes. 0 means until it is cleared.
    count: int = Field(default=1, ge=0)
    seconds: float = Field(default=0, ge=0)
    output: str = ""
    exit_code: int = Field(default=1, ge=1, le=255)
    status: int = Field(default=500, ge=400, le=599)
    forbidden_for: float = Field(default=0, ge=0)
    # Whether it strikes probes instead of the commands that do the work.
    probe: bool = False
    struck: int = 0

    _cleared: asyncio.Event = PrivateAttr(default_factory=asyncio.Event)

    @property
    def cleared(self) -> asyncio.Event:
        return self._cleared


class Faults:
    def __init__(self) -> None:
        self.all: list[Fault] = []

    def take(self, kind: str, node: str | None, words: Sequence[str] = (), *, probe: bool = False) -> Fault | None:
        """The first fault that is due, which this call counts as having struck."""
        for fault in self.all:
            fits = (fault.kind, fault.probe) == (kind, probe) and fault.node in (None, node)
            if fits and has_words(words, fault.step) and not 0 < fault.count <= fault.struck:
                fault.struck += 1
                return fault
        return None

    def clear(self, kind: str | None = None, node: str | None = None) -> None:
        for fault in self.all:
            if kind in (None, fault.kind) and node in (None, fault.node):
                fault.cleared.set()
        self.all = [fault for fault in self.all if not fault.cleared.is_set()]
