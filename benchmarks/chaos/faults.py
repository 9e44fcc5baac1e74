"""The faults that a chaos run draws from. Each says whether it hit anything, once the lab's servers answer again."""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import Literal, NamedTuple

from benchmarks.chaos import built_in, configuration, mishaps, seams, strangers, trials, visits, whims
from benchmarks.chaos.audit import ELSEWHERE
from benchmarks.chaos.mishaps import Strike
from benchmarks.chaos.mixtures import Fleets, Mixture, Policies
from benchmarks.chaos.rounds import Round, Scenario
from benchmarks.harness import await_true

_WRITES = ("worker PATCH", "worker POST", "worker DELETE", "worker PATCH nodes", "worker PATCH status", "agent PATCH")


def _restart(name: str) -> Strike:
    def strike(current: Round, chance: Random) -> bool:
        current.lab.kill(name)
        time.sleep(chance.uniform(0, 1))
        current.lab.start(name)
        return True

    return strike


def _restart_the_worker(current: Round, chance: Random) -> bool:
    struck = current.scenario.stop_worker(current)
    time.sleep(chance.uniform(0, 1))
    current.scenario.start_worker(current)
    return struck


def _by_proxy(kind: str, *steps: str, **details: object) -> Strike:
    """If no request of one sort comes, it tries others, since a miss may cost a whole round."""

    def strike(current: Round, chance: Random) -> bool:
        lab = current.lab
        for step in chance.sample(steps, min(3, len(steps))):
            lab.fault(kind, None, step, count=chance.randint(1, 4), **details)
            with suppress(TimeoutError):
                await_true("a request to strike", lambda: lab.faults()[-1]["struck"], 3)
                return True
            lab.clear_faults(kind)
        return False

    return strike


def _terminate(current: Round, chance: Random) -> bool:
    lab = current.lab
    listed = lab.run("temporal", "workflow", "list", "--query", "ExecutionStatus='Running'", "--output", "json")
    running = sorted(each["execution"]["workflowId"] for each in json.loads(listed.stdout or "[]"))
    terminate = ("temporal", "workflow", "terminate", "--workflow-id")
    return bool(running) and lab.run(*terminate, chance.choice(running)).exit_code == 0


def _wipe(current: Round, _: Random) -> bool:
    current.lab.wipe_temporal()
    return True


def _rewrite_kubeconfig(change: Callable[[str, str], str]) -> Strike:
    """`change` takes the file's text and the server's address. A 401 makes the worker read the file again."""

    def strike(current: Round, chance: Random) -> bool:
        lab, file = current.lab, current.lab.home.kubeconfig("worker-by-proxy")
        text = file.read_text()
        file.write_text(change(text, lab.home.api_url(proxy=True)))
        struck = _by_proxy("api-error", "worker", status=401)(current, chance)
        time.sleep(2)
        file.write_text(text)
        if not lab.processes.pid("worker"):
            current.note("saw the worker exit")
            current.scenario.start_worker(current)
        return struck

    return strike


class Fault(NamedTuple):
    strike: Strike
    applies: Callable[[type[Scenario]], object] = bool
    when: Literal["before", "early", "any", "last"] = "any"
    """Before the resource exists, while the control planes are in hand, at any time, or as the end of the round."""


def _is_rollout(scenario: type[Scenario]) -> bool:
    return scenario.is_rollout


def _runs_tasks(scenario: type[Scenario]) -> bool:
    return scenario.is_rollout and scenario.has_agents


def _reboots(scenario: type[Scenario]) -> bool:
    return scenario.reboots


def _has_a_worker(scenario: type[Scenario]) -> bool:
    return scenario.has_standing_worker


def _is_built_in(scenario: type[Scenario]) -> bool:
    return not scenario.has_standing_worker


def _is_mixed(scenario: type[Scenario]) -> bool:
    return issubclass(scenario, Mixture)


def _mixes_in_one_cluster(scenario: type[Scenario]) -> bool:
    return _is_mixed(scenario) and scenario is not Fleets


def _has_policies(scenario: type[Scenario]) -> bool:
    return scenario is Policies


def _has_packages(scenario: type[Scenario]) -> bool:
    return issubclass(scenario, visits.Visits)


def _drains_first(scenario: type[Scenario]) -> bool:
    """A download comes before any drain, so a node that is too full for it needs room, and no override."""
    return _reboots(scenario) and not _has_packages(scenario)


def _rolls_out_packages(scenario: type[Scenario]) -> bool:
    return _has_packages(scenario) and scenario.is_rollout


def _has_trials(scenario: type[Scenario]) -> bool:
    return scenario is trials.Trials


def _reconfigures(scenario: type[Scenario]) -> bool:
    return issubclass(scenario, configuration.Reconfigurations)


FAULTS = {
    "worker killed": Fault(_restart_the_worker, _has_a_worker),
    "agents killed": Fault(lambda current, _: current.scenario.kill_agents(), lambda scenario: scenario.has_agents),
    "Temporal killed": Fault(_restart("temporal"), _has_a_worker),
    "API server killed": Fault(_restart("kube-apiserver")),
    "watches expired": Fault(_by_proxy("api-expire-watches", "WATCH")),
    "watches silenced": Fault(_by_proxy("api-silence", "WATCH")),
    "409": Fault(_by_proxy("api-error", *_WRITES, status=409)),
    "429": Fault(_by_proxy("api-error", *_WRITES, "worker GET", "agent GET", status=429)),
    "500": Fault(_by_proxy("api-error", *_WRITES, "worker GET", "agent GET", status=500)),
    "reply lost": Fault(_by_proxy("api-lost-reply", *_WRITES)),
    "workflow terminated": Fault(_terminate, _has_a_worker),
    "Temporal's database lost": Fault(_wipe, _has_a_worker),
    "kubeconfig emptied": Fault(_rewrite_kubeconfig(lambda text, server: ""), _has_a_worker),
    "kubeconfig switched": Fault(
        _rewrite_kubeconfig(lambda text, server: text.replace(server, server + ELSEWHERE)), _has_a_worker
    ),
    "deleted": Fault(mishaps.delete, lambda scenario: not _is_mixed(scenario), "last"),
    "cancelled": Fault(mishaps.cancel, lambda scenario: scenario.is_one_shot, "last"),
    "cancelled in Temporal": Fault(mishaps.cancel_in_temporal, _is_rollout, "last"),
    "cancelled under a command": Fault(mishaps.stop_under_a_command(mishaps.cancel), _is_rollout, "last"),
    "deleted under a command": Fault(mishaps.stop_under_a_command(mishaps.delete), _is_rollout, "last"),
    "skipped under a command": Fault(mishaps.skip_under_a_command, _runs_tasks, "last"),
    "applied again with its answers": Fault(mishaps.apply_again, _is_rollout, "last"),
    "stale answer": Fault(mishaps.answer_stale, _runs_tasks),
    "plan deleted": Fault(mishaps.remove("ConfigMap", restart=_restart_the_worker), _is_rollout, "last"),
    "record deleted": Fault(mishaps.remove(""), _runs_tasks),
    "lock deleted": Fault(mishaps.remove("Lease"), _runs_tasks),
    "task deleted": Fault(mishaps.remove("NodeTask"), _runs_tasks),
    "DaemonSet deleted": Fault(mishaps.remove("DaemonSet"), _runs_tasks),
    "uncordoned": Fault(mishaps.uncordon, _reboots),
    "control plane down": Fault(
        mishaps.control_plane_down, lambda each: _runs_tasks(each) and each.fleet.control_planes > 1, "early"
    ),
    "etcd late after a reboot": Fault(mishaps.come_back_with("static-pod-stuck"), _reboots, "early"),
    "back unwell": Fault(mishaps.come_back_with("bad-condition", "bad-taint"), _runs_tasks),
    "volume attached": Fault(mishaps.attach_a_volume, _reboots),
    "full nodes": Fault(mishaps.fill_the_nodes, _runs_tasks, "before"),
    "full node overridden": Fault(mishaps.override_a_full_node, _drains_first, "before"),
    "slow evictions": Fault(mishaps.slow_evictions, _is_rollout),
    "talkative commands": Fault(mishaps.talk, _runs_tasks, "early"),
    "mirror moved on": Fault(visits.move_the_mirror(drop_old=False), _has_packages, "before"),
    "versions dropped": Fault(visits.move_the_mirror(drop_old=True), _has_packages, "before"),
    "installation failed": Fault(visits.fail_an_installation, _has_packages),
    "runtime crashes": Fault(visits.spoil_the_runtime("crashes"), _rolls_out_packages, "before"),
    "runtime unreported": Fault(visits.spoil_the_runtime("unreported"), _rolls_out_packages, "before"),
    "value cannot start": Fault(configuration.ask_for_what_cannot_start, _reconfigures, "before"),
    "ConfigMap edited": Fault(configuration.edit_a_config_map, _reconfigures, "last"),
    "trial taken back": Fault(trials.take_back, _has_trials, "last"),
    "unhealthy trial": Fault(trials.spoil, _has_trials, "early"),
    "typed pause": Fault(whims.typing("pause"), lambda each: _is_mixed(each) or _runs_tasks(each)),
    "typed cancel": Fault(whims.typing("cancel"), _is_mixed),
    "typed delete": Fault(whims.typing("delete"), _is_mixed),
    "typed set": Fault(whims.set_pacing, _is_mixed),
    "typed approve": Fault(whims.approve_late, _mixes_in_one_cluster),
    "typed retry": Fault(whims.answer_a_failure("retry"), _mixes_in_one_cluster),
    "typed skip": Fault(whims.answer_a_failure("skip"), _mixes_in_one_cluster),
    "typed rollback": Fault(whims.roll_back, _mixes_in_one_cluster),
    "typed it again": Fault(whims.type_it_again, _is_mixed),
    "version taken back": Fault(whims.take_the_version_back, _has_policies, "early"),
    "suspended": Fault(whims.suspend, _has_policies),
    "selector narrowed": Fault(whims.narrow_the_selector, _has_policies),
    "drain blocked": Fault(seams.block_a_drain, _has_policies, "before"),
    "GPUs lost": Fault(seams.lose_the_gpus, _mixes_in_one_cluster),
    "node never back": Fault(seams.never_come_back, _mixes_in_one_cluster),
    "canary down unwatched": Fault(seams.canary_down_unwatched, lambda each: _is_mixed(each) and each is not Policies),
    "plan altered": Fault(seams.alter_the_plan, _is_mixed),
    "hook added late": Fault(seams.add_a_hook_late, _is_mixed),
    "storage degraded": Fault(seams.degrade_the_storage, _mixes_in_one_cluster, "before"),
    "new patch": Fault(seams.release_a_patch, lambda scenario: scenario is Fleets, "early"),
    "Ctrl-C": Fault(built_in.interrupt(signal.SIGINT), _is_built_in),
    "command killed": Fault(built_in.interrupt(signal.SIGKILL), _is_built_in),
    "moved to another machine": Fault(built_in.interrupt(signal.SIGINT, moves=True), _is_built_in),
    "unsigned work": Fault(
        strangers.send_unsigned_work, lambda each: _mixes_in_one_cluster(each) and _has_a_worker(each)
    ),
    "another account": Fault(strangers.try_as_another_account, lambda each: _is_built_in(each) and os.geteuid() == 0),
}
