"""What holds a package at a version: apt's pins and dnf's version locks.

One that is left at the old version has the next routine upgrade put that back, or stops holding at all. So each moves
with its package, in either direction, and stays as wide as it was.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple


class Move(NamedTuple):
    package: str
    old: str
    new: str


class Held(NamedTuple):
    text: str
    """A file's text after the moves."""
    stuck: list[str]
    """The rules in it that speak of a moving package's version, and cannot be moved."""


def move_pins(text: str, moves: Sequence[Move]) -> Held:
    stuck = []

    def move_stanza(stanza: str) -> str:
        fields = {name.lower(): value.strip() for name, value in re.findall(r"(?m)^([\w-]+):(.*)$", stanza)}
        names = [name.removeprefix("src:").partition(":")[0] for name in fields.get("package", "").split()]
        pin = fields.get("pin", "")
        ours = _covered(names, moves)
        kind, _, pattern = " ".join(pin.split()).partition(" ")
        if kind != "version":
            is_stuck = bool(ours and re.search(r"v1\.\d+", pattern))
        elif fields.get("pin-priority", "").startswith("-"):
            is_stuck = any(_admits(pattern, move.new) and not _admits(pattern, move.old) for move in ours)
        else:
            moved = _moved(pattern, names, moves)
            return re.sub(r"(?mi)^Pin:.*", lambda line: line[0].replace(pattern, moved), stanza)
        stuck.extend([f"Pin: {pin}"] if is_stuck else [])
        return stanza

    return Held("".join(map(move_stanza, re.split(r"(\n\s*\n)", text))), stuck)


def move_lock_list(text: str, moves: Sequence[Move]) -> Held:
    """dnf 4's file has a package on each line, as `kubelet-0:1.33.5-1.*`. A line that begins with ! forbids one."""
    stuck = []

    def move_line(line: re.Match[str]) -> str:
        names = [line["name"]]
        pattern = line["version"]
        if not line["forbids"]:
            return line["start"] + _moved(pattern, names, moves) + line["end"]
        stuck.extend([line[0]] if any(_admits(pattern, move.new) for move in _covered(names, moves)) else [])
        return line[0]

    start = r"(?P<start>(?P<forbids>!?)(\d+:)?(?P<name>[^\s#]+?)-(\d+:)?)"
    return Held(re.sub(rf"(?m)^{start}(?P<version>\d\S*?)(?P<end>(\.(\*|[a-z]\w+))?)$", move_line, text), stuck)


def move_lock_table(text: str, moves: Sequence[Move]) -> Held:
    """dnf 5's file is TOML. Only a lock on one version moves, since a range does not say what the next should be."""
    import tomlkit  # Compiling it would slow the start of every other agent.

    stuck = []
    try:
        document = tomlkit.parse(text)
    except ValueError as error:
        return Held(text, [f"a file that is not TOML ({error})"])
    for package in document.get("packages", []):
        names = [package.get("name", "")]
        for condition in package.get("conditions", []):
            if condition.get("key") != "evr" or not _covered(names, moves):
                continue
            comparator = condition.get("comparator")
            value = condition.get("value", "")
            epoch, colon, pattern = value.rpartition(":")
            if comparator == "=":
                condition["value"] = epoch + colon + _moved(pattern, names, moves)
            elif comparator != "!=" or any(_admits(pattern, move.new) for move in _covered(names, moves)):
                stuck.append(f"{names[0]} {comparator} {value}")
    return Held(tomlkit.dumps(document), stuck)


def keep_excludes(text: str, moves: Sequence[Move]) -> Held:
    """An exclude that names only packages goes on holding them. One that names versions is the user's to rewrite."""
    lists = re.findall(r"(?m)^(?:exclude|excludepkgs|includepkgs)\s*=(.*(?:\n[ \t].*)*)", text)
    rules = re.findall(r"(([^\s,]+?)-\d[^\s,]*)", " ".join(lists))
    return Held(text, [rule for rule, name in rules if _covered([name], moves)])


def _moved(pattern: str, names: Sequence[str], moves: Sequence[Move]) -> str:
    for move in _covered(names, moves):
        # kubeadm goes first. A hold that it shares with the kubelet must not offer a new kubelet before the drain.
        waits = move.package == "kubeadm" and any(_matches(name, "kubelet") for name in names)
        if not waits and _admits(pattern, move.old) and not _admits(pattern, move.new):
            start = re.split(r"(?<=\d)(?!\.?\d)", pattern)[0]
            numbers = re.findall(r"\d+", move.new)[: start.count(".") + 1]
            alike = ".".join(numbers) + pattern.removeprefix(start)
            return alike if pattern[0].isdigit() and _admits(alike, move.new) else move.new
    return pattern


def _covered(names: Sequence[str], moves: Sequence[Move]) -> list[Move]:
    return [move for move in moves if any(_matches(name, move.package) for name in names)]


def _admits(pattern: str, version: str) -> bool:
    return _matches(pattern, version) or _matches(f"{pattern}[-.]*", version)


def _matches(pattern: str, text: str) -> bool:
    """apt also takes a regular expression between slashes."""
    try:
        return bool(re.search(pattern[1:-1], text)) if re.fullmatch("/.+/", pattern) else fnmatchcase(text, pattern)
    except re.error:
        return False
