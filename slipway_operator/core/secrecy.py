"""Whether a value that somebody typed into a file may be a secret."""

import re

_SECRET_NAME = re.compile(r"token|secret|passw|credential|key|auth$|urlheader", re.IGNORECASE)
_HARMLESS = re.compile(r"/[\w./-]*|true|false|(\d{1,6}(ms|[hms]))+|\d{1,3}")
"""A path, a switch, a duration or a count, which are no secret under any name."""
_SECRET_VALUE = re.compile(
    r"[@?]|\$\("  # A login or a query in a URL, and a reference to a variable.
    r"|(token|secret|passw[a-z]*|key)[=:](?!(true|false)\b)"
    r"|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}",  # A long run of letters and digits is likely to be random.
    re.IGNORECASE,
)


def may_be_secret(name: str, value: object) -> bool:
    """It errs toward yes."""
    if isinstance(value, dict):
        return any(may_be_secret(f"{name}.{key}", each) for key, each in value.items())
    if isinstance(value, list):
        return any(may_be_secret(name, each) for each in value)
    if value is None or isinstance(value, bool):
        return False
    return bool(_SECRET_VALUE.search(str(value)) or (_SECRET_NAME.search(name) and not _HARMLESS.fullmatch(str(value))))
