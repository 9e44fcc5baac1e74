"""Small caches that forget their oldest entry."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def keep(cache: dict[Key, Value], key: Key, value: Value, *, most: int = 128) -> Value:
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
