"""What a resource's summary is worth telling people, and posting that to a webhook.

A webhook's URL is a secret, so no input, result or error here may hold any part of one.
"""

from collections.abc import Mapping
from typing import Literal

import aiohttp
from pydantic import SecretStr
from temporalio import activity
from temporalio.exceptions import ApplicationError

from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import digest
from slipway_operator.core.status import Phase, Summary

Format = Literal["json", "slack"]
Occasion = Literal["failed", "blocked", "awaiting-approval", "done"]
_HEADLINES = {"failed": "failed", "blocked": "is blocked", "awaiting-approval": "awaits approval", "done": "is done"}
_SLACK_LIMIT = 2800
_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Notification(Model):
    id: str
    """The same whichever worker notices it, and on every attempt to send it."""
    event: Occasion
    kind: str
    namespace: str
    name: str
    phase: Phase
    waiting_for: str
    message: str
    done: int
    total: int
    workflow_id: str
    member: str = ""
    """The cluster that has the resource, when that is one of a hub's members."""

    def body(self, format: Format) -> Json:
        if format == "json":
            return self.model_dump(mode="json")
        waiting = f"Waiting for {self.waiting_for}\n" if self.waiting_for else ""
        headline = f"{self.kind} {f'{self.namespace}/{self.name}'.lstrip('/')} {_HEADLINES[self.event]}"
        headline += f" in {self.member}" if self.member else ""
        # Plain text, so that nothing which a node printed becomes a mention or a link.
        parts = [{"type": "mrkdwn", "text": f"*{headline}*"}]
        parts += [{"type": "plain_text", "text": text[:_SLACK_LIMIT]} for text in [waiting + self.message] if text]
        return {"text": headline, "blocks": [{"type": "section", "text": part} for part in parts]}


def standstill(summary: Summary) -> object:
    """Stays the same for as long as a resource gets no further. None when it has ended, or waits for a person."""
    asks = summary.questions and (summary.phase == Phase.FAILED or summary.questions[0].answer == "approve")
    resting = asks or summary.phase in (Phase.PAUSED, Phase.SUCCEEDED, Phase.FAILED, Phase.CANCELLED)
    if resting and not summary.retrying:
        return None
    return summary.phase, summary.done, summary.waiting_for, bool(summary.retrying)


def notifications(ref: Ref, summary: Summary, *, blocked: bool) -> list[Notification]:
    """Each failure of a node and each approval has a token of its own, so a second failure is told again."""
    due: list[tuple[Occasion, object]] = [
        ("failed" if question.answer == "retry" else "awaiting-approval", question.token)
        for question in summary.questions
    ]
    # A rollout whose failure was answered while it is paused still reads Failed, and has been told of already.
    if summary.phase == Phase.FAILED and not summary.questions and summary.waiting_for != "resume":
        due.append(("failed", summary.observed))
    if summary.phase == Phase.SUCCEEDED:
        due.append(("done", summary.observed))
    if blocked:
        due.append(("blocked", standstill(summary)))
    return [
        Notification(
            id=digest([ref.uid, event, which], 16),
            event=event,
            kind=ref.kind.name,
            namespace=ref.namespace,
            name=ref.name,
            message="\n".join(filter(None, (summary.message, summary.retrying))),
            **summary.model_dump(include={"phase", "waiting_for", "done", "total", "workflow_id"}, by_alias=False),
        )
        for event, which in due
    ]


class Delivery(Model):
    format: Format
    notification: Notification


class NotificationActivities:
    def __init__(self, urls: Mapping[Format, SecretStr]) -> None:
        self._urls = urls

    @activity.defn(name="post-webhook")
    async def post(self, delivery: Delivery) -> None:
        if delivery.format not in self._urls:
            raise _failure(delivery, "is not set on this worker")
        url = self._urls[delivery.format].get_secret_value()
        body = delivery.notification.body(delivery.format)
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session,
                session.post(url, json=body, allow_redirects=False) as response,
            ):
                status = response.status
        except Exception as error:  # Whatever it is, its text may quote the URL.
            raise _failure(delivery, f"did not answer ({type(error).__name__})") from None
        if status >= 300:
            raise _failure(delivery, f"answered HTTP {status}", final=status < 500 and status not in (408, 429))


def _failure(delivery: Delivery, what: str, *, final: bool = False) -> ApplicationError:
    return ApplicationError(f"the {delivery.format} webhook {what}", type="WebhookError", non_retryable=final)
