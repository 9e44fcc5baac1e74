"""A package manager's configuration: its repositories, its files and its proxy variables."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple, Self

from slipway_operator.agent.downloads import proxy_variables
from slipway_operator.agent.host import Host
from slipway_operator.core.versions import Version

_URL = re.compile(r"https?://\S+")
_MINOR = re.compile(r"v1\.\d+(?![.\d])")
_WITH_VARIABLES = ("sh", "-c", '. "$0" && exec "$@"')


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
    return Version.parse(version).minor_text


def matching(host: Host, patterns: Iterable[str]) -> list[str]:
    """Each pattern stays within one folder."""
    split = (pattern.rpartition("/") for pattern in patterns)
    found = [f"{folder}/{each.name}" for folder, _, name in split for each in sorted(host.path(folder).glob(name))]
    return [file for file in found if host.path(file).is_file()]


def read(host: Host, file: str) -> str:
    return host.path(file).read_bytes().decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def through_proxy(host: Host, scratch: str) -> list[str]:
    """The start of a command. The variables go in a private file, since every account can read a command line."""
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in proxy_variables(host).items()]
    if not lines:
        return []
    host.write(f"{scratch}/proxies", "".join(lines).encode())
    return [*_WITH_VARIABLES, f"{scratch}/proxies"]


def without_logins(host: Host, text: str) -> str:
    """A program that cannot parse a proxy's address quotes it whole, so the known ones are looked for as they are."""
    for value in proxy_variables(host).values():
        if login := value.split("://", 1)[-1].rpartition("@")[0]:
            text = text.replace(f"{login}@", "")
    return re.sub(r"//[^/\s]*@", "//", text)
