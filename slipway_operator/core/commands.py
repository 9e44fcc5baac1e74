"""Commands that people write, in a NodeRollout's steps or a NodeHook."""

from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from slipway_operator.core.model import Json, Model
from slipway_operator.core.node_task import RunCommand
from slipway_operator.core.objects import digest
from slipway_operator.core.steps import HookMark, OnNode, RunJob, Step

NODE_NAME = "$(NODE_NAME)"
_ONLY_ON = "onlyOn"


def _argv(words: list[str]) -> list[str]:
    if not words[0] or (len(words) == 1 and " " in words[0]):
        raise ValueError("should be a program and its arguments, each as one item, such as [apt-get, update]")
    if "/" in words[0] and not words[0].startswith("/"):
        raise ValueError(f"{words[0]!r} is a relative path. Give an absolute one, or a name on the node's PATH")
    if any("\0" in word for word in words):
        raise ValueError("cannot hold a NUL character")
    return words


class Command(Model):
    """A program that runs as root on the node, with no shell."""

    name: str = Field(min_length=1, max_length=80, description="Shown in plans and status.")
    command: Annotated[list[str], AfterValidator(_argv)] = Field(
        min_length=1, description="The program and its arguments. $(NODE_NAME) stands for the node's name."
    )

    def step(self, prefix: str = "", only_on: Collection[str] | None = None) -> OnNode:
        step = OnNode.doing(RunCommand(title=prefix + self.name, argv=self.command))
        limit = {} if only_on is None else {_ONLY_ON: sorted(only_on)}
        return step.but(arguments=step.arguments | limit)


class JobTemplate(Model):
    """Runs the command as a Job in Slipway's namespace, and not on the node."""

    image: str = Field(min_length=1)
    service_account_name: str = ""
    env: list[Json] = Field(default=[], description="As in a container.")
    volumes: list[Json] = Field(default=[], description="As in a pod.")
    volume_mounts: list[Json] = Field(default=[], description="As in a container.")


class HookCommand(Command):
    """A program that runs with no shell: as root on the node, or in a Job."""

    job: JobTemplate | None = None

    def marked(self, mark: HookMark, only_on: Collection[str] | None) -> OnNode | RunJob:
        prefix = f"hook {mark.name}: "
        if self.job is None:
            return self.step(prefix, only_on).but(hook=mark)
        nodes = None if only_on is None else sorted(only_on)
        return RunJob(title=prefix + self.name, command=self.wire(), only_on=nodes, hook=mark)


class OnceHook(Model):
    """A hook that runs once for a whole rollout. Its `before` and its `after` are each a stage of one node."""

    name: str
    stage: int
    """The API's stage that its `before` comes ahead of."""
    node: str
    """Where its commands run, but for Jobs."""
    stand_ins: list[str] = []
    """More of the plan's nodes that it selects, for when that one has gone or is not Ready."""
    before: list[HookCommand] = []
    after: list[HookCommand] = []
    undo: list[HookCommand] = []


def hook_steps(
    name: str,
    commands: Sequence[HookCommand],
    only_on: Collection[str] | None = None,
    *,
    undo: Sequence[HookCommand] | None = None,
    drained: bool = False,
) -> list[Step]:
    """A hook's `before` or `whileDrained`, given with the `undo` that takes it back, or else its `after`."""
    if undo is not None:
        opens = HookMark(name=name, undo=[command.wire() for command in undo], drained=drained)
        return [command.marked(opens, only_on) for command in commands]
    return [command.marked(HookMark(name=name, closes=command is commands[-1]), only_on) for command in commands]


def written_in(step: Step) -> list[Json]:
    """The command that a person wrote for a step, if any, and then those that undo it."""
    if isinstance(step, RunJob):
        own = step.command
    elif isinstance(step, OnNode) and step.action == RunCommand.name:
        own = {"command": step.arguments["argv"]}
    else:
        return []
    return [own, *((step.hook and step.hook.undo) or [])]


def undo_sha256(undo: Sequence[HookCommand]) -> str:
    return digest([command.wire() for command in undo], 64)


def hook_step(owner_uid: str, key: object) -> str:
    """What the node's journal calls a hook's command that is no step of the API's own stages."""
    return f"{owner_uid}-{digest(key, 10)}-hook"


def nodes_for(step: OnNode, nodes: list[str]) -> list[str]:
    """Those of a stage's nodes that the step has work on."""
    return list(step.arguments.get(_ONLY_ON, nodes)) if step.action == RunCommand.name else nodes


def on_node(step: OnNode, node: str) -> OnNode | None:
    """The step as one node's agent gets it. None: it is not for that node."""
    if step.action != RunCommand.name:
        return step
    if node not in nodes_for(step, [node]):
        return None
    return OnNode.doing(RunCommand(title=step.title, argv=argv_for(step.arguments["argv"], node)))


def argv_for(words: list[str], node: str) -> list[str]:
    return [word.replace(NODE_NAME, node) for word in words]
