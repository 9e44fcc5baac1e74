"""A workflow's own page in the Temporal UI: the tab User Metadata."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import quote

from temporalio import workflow

from slipway_operator.core.kinds import Ref
from slipway_operator.core.markdown import as_markdown

_ANSWERS = ("slipway retry", "slipway skip")


class UiPage:
    def __init__(self, owner: Ref) -> None:
        self._owner = owner
        self._ending: tuple[str, str, Mapping[str, str]] | None = None

    def show(self, headline: str, text: str = "", links: Mapping[str, str] = {}, *, is_final: bool = False) -> None:
        """`links` has each label's workflow id. Only what `is_final` still holds once the run has closed."""
        self._ending = (headline, text, links) if is_final else None
        place = f"/namespaces/{quote(workflow.info().namespace, safe='')}/workflows/"
        targets = {label: place + quote(workflow_id, safe="") for label, workflow_id in links.items()}
        workflow.set_current_details(as_markdown(headline, text, targets))

    @contextmanager
    def closing(self) -> Iterator[None]:
        """A closed run's page never changes again, so it must neither claim to be at work nor ask for an answer."""
        try:
            yield
            self._ending = self._ending or ("Ended", "", {})
        except workflow.ContinueAsNewError:
            self._ending = "Continued in a new run", "", {}
            raise
        finally:
            headline, text, links = self._ending or ("Stopped", "", {})
            lines = [line for line in text.splitlines() if not any(answer in line for answer in _ANSWERS)]
            if workflow.info().parent or not text or len(lines) < len(text.splitlines()):
                links = {**links, f"How {self._owner} stands now": self._owner.workflow_id}
            self.show(headline, "\n".join(lines), links)
