"""What a Kubernetes call can fail with, sorted into "try again" and "stop" in one place."""

import json

from slipway_operator.core.model import Json


class KubeError(Exception):
    """The API server answered with an error, or, with code 0, did not answer."""

    def __init__(self, code: int, message: str, status: Json | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status or {}

    @property
    def is_final(self) -> bool:
        """Whether the request is at fault, so that no retry can help. A restarting server answers 403 and 404 too."""
        return self.code in (400, 413, 415, 422)

    @property
    def is_missing_object(self) -> bool:
        """A 404 that names no object means that the kind is not served, which says nothing about the object."""
        return self.code == 404 and bool((self.status.get("details") or {}).get("name"))

    @property
    def is_missing_kind(self) -> bool:
        return self.code == 404 and not self.is_missing_object


def from_response(code: int, body: bytes, path: str) -> KubeError:
    try:
        status = json.loads(body)
    except ValueError:
        status = None
    if not isinstance(status, dict):
        status = {"message": body.decode(errors="replace").strip()[:300]}
    error = KubeError(code, status.get("message") or f"HTTP {code} from {path}", status)
    if error.is_missing_kind:
        return KubeError(code, f"the cluster does not serve {path}. Install its CRD: slipway crds --install", status)
    return error
