"""The mark that a rollback leaves on a Node, so that no policy undoes it once its Operation is gone."""

from typing import Annotated, Self

from pydantic import ValidationError

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.core.model import Json, Model, stored_as
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotate, annotations_of, name_of
from slipway_operator.core.versions import Version, VersionText

MARK = "slipway.dev/rolled-back"


class RollbackMark(Model):
    operation: str
    """The uid of the rollback."""
    version: Annotated[VersionText, stored_as("kubelet")]
    """The version that was put back."""
    cluster: VersionText
    """What the control plane ran, and so what an upgrade would have brought back."""
    control_plane: bool = False
    """It was the node's control plane that went back, and not its kubelet."""

    @classmethod
    def on(cls, node: Json) -> Self | None:
        text = annotations_of(node).get(MARK)
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            return None

    def patch(self) -> Json:
        return annotate({MARK: self.model_dump_json()})

    def applies_to(self, node: Json, plane: ControlPlane) -> bool:
        """It no longer does once someone has upgraded the node again."""
        running = plane.version_on(name_of(node)) if self.control_plane else kubelet_version(node)
        return running == Version.parse(self.version)
