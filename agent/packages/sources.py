"""A repository as a node's configuration names it, and the same for another minor."""

import re
from typing import NamedTuple, Self

from resources.versions import Version

_URL = re.compile(r"https?://\S+")
_MINOR = re.compile(r"v1\.\d+(?![.\d])")


class Source(NamedTuple):
    file: str
    entry: str
    url: str
    minor: str
    """Empty for a repository that holds every minor."""

    @classmethod
    def of(cls, file: str, entry: str) -> Self | None:
        """None unless it is for Kubernetes. CRI-O's repositories are laid out in the same way, and are not ours."""
        urls = _URL.findall(re.sub(r"(?m)#.*|^gpgkey\s*=.*", "", entry))
        url = next(filter(_MINOR.search, urls), urls[0] if urls else "")
        if not url or not re.search("k8s|kubernetes", file + entry) or re.search("cri-?o", url):
            return None
        return cls(file, entry, url.rstrip("/"), minor[0] if (minor := _MINOR.search(url)) else "")

    def at(self, minor: str, url: str = "") -> "Source":
        """Only URLs change. A keyring may be named after the minor too, and is still the one to use."""

        def moved(text: str) -> str:
            return _MINOR.sub(lambda found: minor if found[0] == self.minor else found[0], text)

        entry = _URL.sub(lambda found: moved(found[0]), self.entry)
        url = url or moved(self.url)
        return Source(self.file, entry.replace(moved(self.url), url), url, minor)


def minor_of(version: str) -> str:
    return str(Version.parse(version)).rpartition(".")[0]
