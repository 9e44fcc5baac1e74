"""A file from a mirror, and the checksum that is published beside it."""

import asyncio
import base64
import hashlib
import os
import re
import ssl
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from slipway_operator.activities.kubeadm.actions import trusting
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.errors import BadInput
from slipway_operator.kube.in_pod import UNREACHABLE, cause_of, in_thread
from slipway_operator.kube.proxies import proxy_from_environment

_TRIES = 4
_SILENCE = 120
_ENVIRONMENT = "/etc/environment"
_ASSIGNMENT = re.compile(r"""^\s*(?:export\s+)?(\w+)=(?:"([^"\n]*)|'([^'\n]*)|(\S*))""", re.MULTILINE)
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


def proxy_for(url: str, host: Host) -> str:
    try:
        return proxy_from_environment(url, proxy_variables(host))
    except BadInput as error:
        raise ActionFailed(f"{_ENVIRONMENT}: {error}") from None


async def read(url: str, ca: str, proxy: str) -> bytes:
    """Downloads a small file that has no checksum, with no retry."""
    mirror = _Mirror(url, "", ca, proxy)
    try:
        return await in_thread(mirror.read)
    except (HTTPError, *UNREACHABLE) as error:
        raise ActionFailed(f"cannot download {mirror.url}: {cause_of(error)}") from None


async def download(url: str, into: Path, algorithm: str, ca: str, proxy: str) -> None:
    """Fails unless the file matches `url.<algorithm>`."""
    mirror = _Mirror(url, algorithm, ca, proxy)
    for attempt in range(_TRIES):
        try:
            return await in_thread(partial(mirror.fetch, into))
        except HTTPError as error:
            error.close()
            problem = f"{error.url}: HTTP {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except UNREACHABLE as error:
            cause = error.reason if isinstance(error, URLError) else error
            problem = f"{mirror.url}: {cause_of(cause)}"
            if isinstance(cause, ssl.SSLCertVerificationError):
                problem += ". A private CA goes in slipway.dev/release-ca"
                break
        await asyncio.sleep(2**attempt)
    raise ActionFailed(f"cannot download {problem}")


class _Mirror:
    def __init__(self, url: str, algorithm: str, ca: str, proxy: str) -> None:
        parts = urlsplit(url)
        self._login, _, address = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=address, path=quote(parts.path, safe="/%+:@=,")).geturl()
        self._algorithm = algorithm
        tls = trusting(ca)
        # Not build_opener, which also opens file: and ftp: addresses.
        self._opener = request.OpenerDirector()
        self._opener.addheaders = [("User-Agent", "slipway")]
        for handler in (
            request.ProxyHandler({"http": proxy, "https": proxy} if proxy else {}),
            request.HTTPHandler(),
            request.HTTPSHandler(context=None if isinstance(tls, bool) else tls),
            request.UnknownHandler(),
            request.HTTPRedirectHandler(),
            request.HTTPDefaultErrorHandler(),
            request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def read(self) -> bytes:
        with self._open(self.url) as response:
            return response.read(1 << 20)

    def fetch(self, into: Path) -> None:
        expected = self._published()
        checksum = hashlib.new(self._algorithm)
        with self._open(self.url) as response, into.open("wb") as file:
            while chunk := response.read(1 << 20):
                checksum.update(chunk)
                file.write(chunk)
            if response.length:
                raise ConnectionError("the connection was closed")
        if (actual := checksum.hexdigest()) != expected:
            raise ActionFailed(f"{self.url} has the checksum {actual}, but its .{self._algorithm} says {expected}")

    def _published(self) -> str:
        url = f"{self.url}.{self._algorithm}"
        digits = hashlib.new(self._algorithm).digest_size * 2
        with self._open(url) as response:
            match = re.match(rb"\s*([0-9a-fA-F]{%d})\b" % digits, response.read())
        if not match:
            raise ActionFailed(f"{url} does not hold a checksum")
        return match[1].decode().lower()

    def _open(self, url: str) -> HTTPResponse:
        asked = request.Request(url)
        if self._login:
            asked.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(unquote(self._login).encode()).decode()}"
            )
        response: HTTPResponse = self._opener.open(asked, timeout=_SILENCE)
        return response


def node_variables(host: Host) -> dict[str, str]:
    file = host.path(_ENVIRONMENT)
    text = file.read_text(errors="replace") if file.is_file() else ""
    return {name: "".join(value) for name, *value in _ASSIGNMENT.findall(text)}


def proxy_variables(host: Host) -> dict[str, str]:
    """The pod's proxy variables, or else the node's. The names are in lower case, which is all that apt reads."""
    variables = node_variables(host) | dict(os.environ)
    found = {name: variables.get(name.upper()) or variables.get(name, "") for name in _PROXY_VARIABLES}
    return {name: value for name, value in found.items() if value}


async def fetch_verified(work: Work, url: str, kept: str, algorithm: str = "sha256", *, ca: str = "") -> Path:
    """A file gets its final name only once it matches `url.<algorithm>`, so one that is there needs no network."""
    if work.host.path(kept).exists():
        return work.host.path(kept)
    partial = work.host.path(f"{kept}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        await download(url, partial, algorithm, ca, proxy_for(url, work.host))
        await asyncio.to_thread(work.host.write, kept, partial, 0o755)
    finally:
        partial.unlink(missing_ok=True)
    return work.host.path(kept)
