"""The search attributes that let an operator find a workflow by resource or node."""

from temporalio import workflow
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from slipway_operator.core.kinds import Ref

KIND = SearchAttributeKey.for_keyword("SlipwayKind")
NAMESPACE = SearchAttributeKey.for_keyword("SlipwayNamespace")
NAME = SearchAttributeKey.for_keyword("SlipwayName")
NODE = SearchAttributeKey.for_keyword("SlipwayNode")
KEYS = (KIND, NAMESPACE, NAME, NODE)


def attributes(owner: Ref, node: str = "") -> TypedSearchAttributes:
    values = zip(KEYS, (owner.kind.name, owner.namespace, owner.name, node), strict=True)
    return TypedSearchAttributes([SearchAttributePair(key, value) for key, value in values if value])


def for_child(owner: Ref, node: str = "") -> TypedSearchAttributes | None:
    """None if this workflow has no search attributes, which means that the namespace lacks them."""
    return attributes(owner, node) if workflow.info().typed_search_attributes.get(KIND) is not None else None
