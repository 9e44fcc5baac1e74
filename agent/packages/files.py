"""A package manager's own configuration files, which keep their mode and every byte that is not meant to change."""

from collections.abc import Iterable

from agent.host import Host


def matching(host: Host, patterns: Iterable[str]) -> list[str]:
    """Each pattern stays within one folder."""
    split = (pattern.rpartition("/") for pattern in patterns)
    found = [f"{folder}/{each.name}" for folder, _, name in split for each in sorted(host.path(folder).glob(name))]
    return [file for file in found if host.path(file).is_file()]


def read(host: Host, file: str) -> str:
    return host.path(file).read_bytes().decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def replace(host: Host, file: str, text: str) -> None:
    if text != read(host, file):
        host.write(file, encoded(text), host.path(file).stat().st_mode & 0o777)
