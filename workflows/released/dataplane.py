"""The data plane's workflows as 0.1.0 ran them. Do not change what they ask of Temporal, or in which order.

A run that began with this code continues as new at the first answer from today's activities. Its progress is on the
resource, so today's workflow takes it up from there.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError, is_cancelled_exception

from slipway_operator.activities.dataplane.deploys import DeployActivities, Following
from slipway_operator.activities.dataplane.launch import ANSIBLE_QUEUE, LaunchActivities
from slipway_operator.activities.dataplane.observation import Observation, Playbook, Query
from slipway_operator.activities.dataplane.planes import PlaneActivities
from slipway_operator.core.status import Summary
from slipway_operator.workflows.base import ObjectWorkflow, Start, history_is_long
from slipway_operator.workflows.calls import Method, run_activity

_USUAL_LAUNCH = timedelta(seconds=5)


class Released:
    def __init__(self, shell: ObjectWorkflow) -> None:
        self._shell, self._owner = shell, shell.owner

    async def direct(self) -> None:
        seen = await self._observe(PlaneActivities.direct_roles, "Sync the Roles and Nodes")
        while not seen.summary.settled:
            self._keep_history_short()
            seen = await self._observe(PlaneActivities.direct_roles, "Follow the Roles")

    async def deploy(self) -> None:
        playbook = None
        while (seen := await self._prepare()).playbook:
            playbook = seen.playbook
            try:
                if seen.launched or await self._launch(playbook, seen.summary):
                    await self._follow(playbook)
            except (asyncio.CancelledError, ActivityError) as error:
                if is_cancelled_exception(error):
                    await self._follow(playbook, stop=True)
                    await self._prepare()
                raise
        if playbook and not seen.fingerprint:
            await self._follow(playbook, stop=True)

    async def _prepare(self) -> Observation:
        while True:
            self._keep_history_short()
            self._shell.changed = False
            seen = await self._observe(DeployActivities.prepare, "Set up, and find the next service")
            if seen.playbook or seen.summary.settled:
                return seen

    async def _launch(self, playbook: Playbook, summary: Summary) -> bool:
        queue = f"{workflow.info().task_queue}-{ANSIBLE_QUEUE}"
        launching = asyncio.create_task(
            run_activity(LaunchActivities.launch, playbook, playbook.service, task_queue=queue)
        )
        try:
            await workflow.wait_condition(launching.done, timeout=_USUAL_LAUNCH)
        except TimeoutError:
            waiting_for = f"an Ansible worker (slipway worker --queues {ANSIBLE_QUEUE}) and idle hosts"
            await self._shell.publish(summary.but(waiting_for=waiting_for))
            await workflow.wait_condition(lambda: launching.done() or self._shell.changed)
        finally:
            interrupted = launching.cancel()
        if not interrupted:
            await launching
            return True
        with suppress(ActivityError, asyncio.CancelledError):
            await launching
        return False

    async def _follow(self, playbook: Playbook, *, stop: bool = False) -> None:
        following = Following(owner=self._owner, playbook=playbook, stop=stop)
        while (seen := await run_activity(DeployActivities.follow, following, playbook.service)).playbook:
            await self._show(seen)
            if seen.fingerprint and not stop:
                self._keep_history_short()

    async def _observe(self, method: Method[Query, Observation], title: str) -> Observation:
        seen = await run_activity(method, Query(owner=self._owner), title)
        await self._show(seen)
        return seen

    async def _show(self, seen: Observation) -> None:
        if "outcome" in seen.model_fields_set:
            workflow.continue_as_new(Start(owner=self._owner, continued=True))
        self._shell.observed = seen.fingerprint
        await self._shell.publish(seen.summary)

    def _keep_history_short(self) -> None:
        if history_is_long():
            workflow.continue_as_new(Start(owner=self._owner, continued=True))
