"""A signing key that has expired, and enough of OpenPGP (RFC 4880) to renew it on a node that may have no gpg.

No signature is verified here. The package manager does that, and believes only what the primary key has signed.
"""

import base64
import hashlib
import math
import re
import textwrap
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from slipway_operator.agent.host import RELEASES, Host
from slipway_operator.agent.packages.config import Source
from slipway_operator.agent.work import ActionFailed

_SIGNATURE, _PRIMARY_KEY, _USER_ID, _SUBKEY, _USER_ATTRIBUTE = 2, 6, 13, 14, 17
_REVOKES_KEY = b"\x20"
_CREATION_TIME = 2
_BEGIN = "-----BEGIN PGP PUBLIC KEY BLOCK-----"
_END = "-----END PGP PUBLIC KEY BLOCK-----"
_ARMOUR = re.compile(rf"{_BEGIN}(?P<body>.*?)\n(?P<indent>[ \t]*){_END}".encode(), re.DOTALL)
KEY_TROUBLE = re.compile(
    r"(EXPKEYSIG|NO_PUBKEY|Missing key) \w+|Expired on \S+|Failed to parse keyring|key (ID|fingerprint):? \w+: NO\w+"
    r"|Bad (GPG|PGP|OpenPGP) signature|Signing key not found"
)
"""As apt 2, apt 3, rpm and dnf put it."""
_PROVEN = f"{RELEASES}/renewed-keys"
_MOST_MINORS = 20
_MISSING_MINORS = 3


class Key(NamedTuple):
    fingerprint: str
    """The primary key's fingerprint."""
    signed: float
    """When its newest signature was made. For a revoked key this is infinity, so that no copy replaces it."""
    packets: bytes


def keys_in(content: bytes) -> list[Key]:
    """From a binary keyring, or from the armoured blocks in a text. Content that is damaged holds none."""
    try:
        blocks = [_decoded(match["body"]) for match in _ARMOUR.finditer(content)]
        return [key for block in blocks or [content] for key in _keys(block)]
    except (ValueError, IndexError):
        return []


def newest(own: Key, copies: Iterable[Key]) -> Key:
    return max([own, *(copy for copy in copies if copy.fingerprint == own.fingerprint)], key=lambda key: key.signed)


def renewed(content: bytes, copies: list[Key]) -> bytes:
    """The content in the form that it had, with the newest copy of each key that it holds and with no other key."""

    def renew(part: bytes, indent: str | None) -> bytes:
        own = keys_in(part)
        keys = [newest(key, copies) for key in own]
        if keys == own:
            return part
        return b"".join(key.packets for key in keys) if indent is None else armoured(keys, indent).encode()

    if not _ARMOUR.search(content):
        return renew(content, None)
    return _ARMOUR.sub(lambda match: renew(match[0], match["indent"].decode()), content)


def armoured(keys: Iterable[Key], indent: str = "") -> str:
    """An indented block is a field of an apt .sources file, where a dot stands for an empty line."""
    data = b"".join(key.packets for key in keys)
    lines = textwrap.wrap(base64.b64encode(data).decode(), 64)
    checksum = base64.b64encode(_crc24(data).to_bytes(3)).decode()
    return f"\n{indent}".join([_BEGIN, "." if indent else "", *lines, f"={checksum}", _END])


def _decoded(body: bytes) -> bytes:
    """Headers, the checksum and the empty line do not have the shape of these lines."""
    return base64.b64decode(b"".join(re.findall(rb"(?m)^[ \t]*([A-Za-z0-9+/]+=*)\s*$", body)))


def _crc24(data: bytes) -> int:
    crc = 0xB704CE
    for byte in data:
        crc ^= byte << 16
        for _ in range(8):
            crc = (crc << 1) ^ (0x1864CFB if crc & 0x800000 else 0)
    return crc


def _keys(data: bytes) -> list[Key]:
    """Other packets are dropped, such as those in which gpg notes that it has verified a signature already."""
    keys: list[Key] = []
    for tag, body, packet in _packets(data):
        if tag == _PRIMARY_KEY:
            fingerprint = hashlib.sha1(b"\x99" + (len(body) & 0xFFFF).to_bytes(2) + body).hexdigest().upper()
            keys.append(Key(fingerprint, 0, packet))
        elif tag in (_SIGNATURE, _USER_ID, _SUBKEY, _USER_ATTRIBUTE):
            last = keys.pop()
            signed = max(last.signed, _made(body) if tag == _SIGNATURE else 0)
            keys.append(Key(last.fingerprint, signed, last.packets + packet))
    return keys


def _packets(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each packet's tag, its body, and the whole of it."""
    while data:
        if data[0] >= 0xC0 and not 224 <= data[1] < 255:
            tag = data[0] & 0x3F
            (size, length) = _length(data[1:6])
        elif 0x80 <= data[0] < 0xC0 and data[0] & 3 != 3:
            tag = data[0] >> 2 & 0xF
            size = 1 << (data[0] & 3)
            length = int.from_bytes(data[1 : 1 + size])
        else:
            raise ValueError("a key's packets have definite lengths")
        end = 1 + size + length
        if end > len(data):
            raise ValueError("the packet is cut short")
        yield tag, data[1 + size : end], data[:end]
        data = data[end:]


def _length(data: bytes) -> tuple[int, int]:
    """How many bytes spell the length, and the length."""
    if data[0] == 255:
        return 5, int.from_bytes(data[1:5])
    return (1, data[0]) if data[0] < 192 else (2, (data[0] - 192 << 8) + data[1] + 192)


def _made(signature: bytes) -> float:
    if signature[0] != 4:
        return 0
    if signature[1:2] == _REVOKES_KEY:
        return math.inf
    subpackets = signature[6 : 6 + int.from_bytes(signature[4:6])]
    while subpackets:
        size, length = _length(subpackets)
        if subpackets[size] & 0x7F == _CREATION_TIME:
            return int.from_bytes(subpackets[size + 1 : size + length])
        subpackets = subpackets[size + length :]
    return 0


class KeyRefused(ActionFailed):
    """The package manager does not trust the repository's signature."""


def proven(host: Host) -> list[Key]:
    """The renewals with which a download has succeeded. They wait for the first install to enter a keyring."""
    return keys_in(host.read(_PROVEN) or b"")


def save_proven(host: Host, keys: list[Key]) -> None:
    host.write(_PROVEN, b"".join(key.packets for key in keys))


def of_keyrings(keyrings: Mapping[str, bytes], copies: list[Key]) -> dict[str, list[Key]]:
    """For each keyring, those of the copies that renew a key in it."""
    found: dict[str, list[Key]] = {}
    for name, content in keyrings.items():
        for own in keys_in(content):
            if (copy := newest(own, copies)) != own:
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
            if url not in served and (keys := keys_in(content)):
                served[url] = keys
                last_seen = minor
    return served
