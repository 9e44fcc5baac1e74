"""Everything that a simulator module can add to the lab."""

import importlib
import pkgutil
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiohttp import web

from slipway_operator.lab import simulators
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.machine import Machine, Software
from slipway_operator.lab.machines.machine import Program as Program
from slipway_operator.lab.machines.pods import Pod
from slipway_operator.lab.machines.world import World

PodBehaviour = Callable[[Pod], Coroutine[Any, Any, None]]
Background = Callable[[World], Coroutine[Any, Any, None]]


class Registry(Software):
    def __init__(self) -> None:
        super().__init__()
        # What pods with these labels do until they are deleted. The last match wins.
        self.pods: list[tuple[dict[str, str], PodBehaviour]] = []
        # Awaited before a fleet, or a machine that has just joined, counts as ready.
        self.on_populate: list[Background] = []
        self.on_join: list[Callable[[Machine], Awaitable[None]]] = []
        # Controllers run for as long as one fleet exists; services for as long as the process does.
        self.controllers: list[Background] = []
        self.services: list[Background] = []
        # `lab.call(name, **arguments)` awaits `action(world, **arguments)` and returns its JSON result.
        self.actions: dict[str, Callable[..., Awaitable[object]]] = {}
        # Served over plain HTTP at `world.home.machines_url`.
        self.routes: list[Callable[[World], web.RouteDef]] = []
        # Kinds of fault, each with one line of help, and what to start as soon as one is injected.
        self.fault_kinds: dict[str, str] = {}
        self.on_fault: dict[str, Callable[[World, Fault], None]] = {}


def discover() -> Registry:
    """Calls `register(registry)` in each module of `lab.simulators`, by `ORDER` (100 if unset) and then by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(simulators.__path__))
    modules = [importlib.import_module(f"{simulators.__name__}.{name}") for name in names if not name.startswith("_")]
    registry = Registry()
    for module in sorted(modules, key=lambda module: getattr(module, "ORDER", 100)):
        module.register(registry)
    return registry
