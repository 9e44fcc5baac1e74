"""Amounts as Kubernetes writes them, such as 250m or 1.5Gi."""

import re
from decimal import Decimal

_SUFFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_SUFFIXES |= {letter: 1000.0**power for power, letter in enumerate("kMGTPE", 1)}
_SUFFIXES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)}


def quantity(text: object) -> float:
    match = re.fullmatch(r"(.*?\d\.?)([A-Za-z]*)", str(text))
    return float(Decimal(match[1])) * _SUFFIXES[match[2]] if match else 0.0
