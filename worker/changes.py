"""Picks out of a watch's events the changes that matter."""

from collections.abc import Callable

from resources.model import Json


class ChangeTracker:
    """Calls `changed` for each object that is new, has another mark, or is gone, even if it went between watches."""

    def __init__(self, mark: Callable[[Json], object], changed: Callable[[Json, bool], None]) -> None:
        self._mark, self._changed = mark, changed
        self._seen: dict[str, tuple[object, Json]] = {}
        self._unlisted: set[str] = set()

    def see(self, event: str, obj: Json) -> None:
        if event == "LISTING":
            self._unlisted = set(self._seen)
        elif event == "LISTED":
            for uid in self._unlisted:
                self._changed(self._seen.pop(uid)[1], True)
        elif event == "DELETED":
            self._seen.pop(obj["metadata"]["uid"], None)
            self._changed(obj, True)
        elif event != "BROKEN":
            uid, value = obj["metadata"]["uid"], self._mark(obj)
            self._unlisted.discard(uid)
            before, self._seen[uid] = self._seen.get(uid), (value, _remains(obj))
            if before is None or before[0] != value:
                self._changed(obj, False)


def _remains(obj: Json) -> Json:
    """What is kept of an object, in case it is deleted while the watch is down. Thousands of Nodes must stay small."""
    metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
    return {"metadata": metadata, "spec": obj.get("spec", {})}
