"""Kubernetes label selectors."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from slipway_operator.core.model import Model

_TERM = re.compile(
    r"(?P<absent>!)?\s*(?P<key>[\w./-]+)\s*"
    r"(?:(?P<sign>==?|!=)\s*(?P<value>[\w.-]*)|\s(?P<set>in|notin)\s*\((?P<values>[\w\s.,-]+)\))?"
)


class Requirement(Model):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] = []

    @model_validator(mode="after")
    def _values_fit_the_operator(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError(f"operator {self.operator} {'takes no' if self.values else 'needs'} values")
        return self

    def matches(self, labels: dict[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(Model):
    """An empty selector matches everything."""

    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    @classmethod
    def parse(cls, text: str) -> Self:
        """From the form that `kubectl -l` takes."""
        terms = re.split(r",(?![^(]*\))", text) if text.strip() else []
        return cls(match_expressions=[_requirement(term.strip()) for term in terms])

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(r.matches(labels) for r in self.match_expressions)

    def __str__(self) -> str:
        terms = [f"{key}={value}" for key, value in self.match_labels.items()]
        forms = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
        terms += [forms[r.operator].format(r.key, ",".join(r.values)) for r in self.match_expressions]
        return ",".join(terms)


def _requirement(term: str) -> Requirement:
    match = _TERM.fullmatch(term)
    if not match or (match["absent"] and (match["sign"] or match["set"])):
        raise ValueError(f"{term!r} is not a label selector. Write it as for kubectl -l, such as tier=batch")
    if not match["sign"] and not match["set"]:
        return Requirement(key=match["key"], operator="DoesNotExist" if match["absent"] else "Exists")
    values = [match["value"]] if match["sign"] else [value.strip() for value in match["values"].split(",")]
    negated = match["sign"] == "!=" or match["set"] == "notin"
    return Requirement(key=match["key"], operator="NotIn" if negated else "In", values=values)


def _selector_text(text: str) -> str:
    LabelSelector.parse(text)
    return text


SelectorText = Annotated[str, AfterValidator(_selector_text)]
