"""The mark that a rollback leaves on a Node, so that no policy undoes it once its Operation is gone."""

from typing import Self

from pydantic import ValidationError

from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotate, annotations_of
from slipway_operator.core.versions import Version, VersionText

MARK = "slipway.dev/rolled-back"


class RollbackMark(Model):
    operation: str
    """The uid of the rollback."""
    kubelet: VersionText
    """The version that was put back."""
    cluster: VersionText
    """What the control plane ran, and so what an upgrade would have brought back."""

    @classmethod
    def on(cls, node: Json) -> Self | None:
        text = annotations_of(node).get(MARK)
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            return None

    def patch(self) -> Json:
        return annotate({MARK: self.model_dump_json()})

    def applies_to(self, node: Json) -> bool:
        """It no longer does once someone has upgraded the node again."""
        return kubelet_version(node) == Version.parse(self.kubelet)
