"""A changed setting as people read it. The text reaches records, Events and Temporal, so it holds no secret."""

import json

from slipway_operator.core.secrecy import may_be_secret

_LONGEST = 400


def change_text(setting: str, before: object, after: object, *, secret: bool = False) -> str:
    """None stands for a setting that is absent."""

    def shown(value: object) -> str:
        if value is None:
            return "(not set)"
        if secret or may_be_secret(setting, value):
            return "(hidden)"
        text = value if value and isinstance(value, str) else json.dumps(value, default=str)
        return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."

    return f"{setting}: {shown(before)} -> {shown(after)}"
