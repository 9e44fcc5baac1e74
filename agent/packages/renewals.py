"""A signing key that has expired, and the search for a copy of the same key with a longer life."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from agent.host import RELEASES, Host
from agent.packages import openpgp
from agent.packages.openpgp import Key
from agent.packages.sources import Source
from agent.work import ActionFailed

KEY_TROUBLE = re.compile(
    r"(EXPKEYSIG|NO_PUBKEY|Missing key) \w+|Expired on \S+|Failed to parse keyring|key (ID|fingerprint):? \w+: NO\w+"
    r"|Bad (GPG|PGP|OpenPGP) signature|Signing key not found"
)
"""As apt 2, apt 3, rpm and dnf put it."""
_PROVEN = f"{RELEASES}/renewed-keys"
_MOST_MINORS = 20
_MISSING_MINORS = 3


class KeyRefused(ActionFailed):
    pass


def proven(host: Host) -> list[Key]:
    """The renewals with which a download has succeeded. They wait for the first install to enter a keyring."""
    file = host.path(_PROVEN)
    return openpgp.keys_in(file.read_bytes()) if file.exists() else []


def save_proven(host: Host, keys: list[Key]) -> None:
    host.write(_PROVEN, b"".join(key.packets for key in keys))


def of_keyrings(keyrings: Mapping[str, bytes], copies: list[Key]) -> dict[str, list[Key]]:
    """For each keyring, those of the copies that renew a key in it."""
    found: dict[str, list[Key]] = {}
    for name, content in keyrings.items():
        for own in openpgp.keys_in(content):
            if (copy := openpgp.newest(own, copies)) != own:
                found.setdefault(name, []).append(copy)
    return found


async def search(source: Source, fetch: Callable[[Source], Awaitable[tuple[str, bytes]]]) -> dict[str, list[Key]]:
    """The keys at each address, from this minor upward: only those still maintained may have been given the renewal."""
    served: dict[str, list[Key]] = {}
    first = last_seen = int(source.minor[3:])
    for minor in range(first, first + _MOST_MINORS):
        if minor > last_seen + _MISSING_MINORS:
            break
        with suppress(ActionFailed):
            url, content = await fetch(source.at(f"v1.{minor}"))
            if url not in served and (keys := openpgp.keys_in(content)):
                served[url] = keys
                last_seen = minor
    return served
