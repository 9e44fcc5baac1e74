"""A chart's kubeVersion, read as Helm reads it with Masterminds/semver. Only releases are judged, never prereleases."""

import re
from itertools import takewhile

from resources.versions import Version

_PART = r"(?:\d{1,18}|[xX*])"
_TAG = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_VERSION = rf"v?({_PART}(?:\.{_PART}){{0,2}})(-{_TAG})?(?:\+{_TAG})?"
_RANGE = re.compile(rf"(?P<low>{_VERSION}) - (?P<high>{_VERSION})", re.ASCII)
_COMPARISON = re.compile(rf"(!=|>=|=>|<=|=<|~>|[=<>~^]|) ?{_VERSION}(?: ?, ?(?!$)| |$)", re.ASCII)
_LONGEST = 500


def allows(constraint: str, version: Version) -> bool:
    """Raises ValueError for what is not a constraint."""
    if len(constraint) > _LONGEST:
        raise ValueError("too long for a version constraint")
    text = _RANGE.sub(r">=\g<low> <=\g<high>", " ".join(constraint.split()))
    choices = [_comparisons(choice.strip()) for choice in text.split("||")]
    return any(all(_holds(version, *each.groups()) for each in choice) for choice in choices)


def _comparisons(text: str) -> list[re.Match[str]]:
    found = list(_COMPARISON.finditer(text))
    if not found or "".join(each[0] for each in found) != text:
        raise ValueError("not a version constraint")
    return found


def _holds(version: Version, operator: str, numbers: str, prerelease: str | None) -> bool:
    """The numbers end at the first wildcard, and those that are missing count as zero where a bound is needed."""
    given = tuple(map(int, takewhile(str.isdigit, numbers.split("."))))
    bound = (*given, 0, 0, 0)[:3]
    reached, equal = version >= bound, version == bound and not prerelease
    if len(given) in (1, 2):
        above, within = version[: len(given)] > given, version[: len(given)] == given
    else:
        above, within = reached and not equal, equal
    line = given[:2] if len(given) in (1, 2) or any(given) else ()
    near = reached and version[: len(line)] == line
    return {
        "<": not reached,
        ">=": reached,
        ">": above,
        "<=": not above,
        "!=": not within or bool(prerelease and len(given) == 2),
        "=": equal if len(given) == 3 else near,
        "~": near,
        "^": reached and version.major == bound[0],
    }[{"": "=", "=>": ">=", "=<": "<=", "~>": "~"}.get(operator, operator)]
