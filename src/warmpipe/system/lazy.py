"""An attribute that is worked out when it is first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class lazy(Generic[Value]):
    """Like `cached_property`, which in Python 3.11 takes one lock for all of a class's objects.

    A remote that stalls would then hold up the others, and a forked child would hang.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, owner: object, _: object = None) -> Value:
        value = vars(owner)[self._compute.__name__] = self._compute(owner)
        return value
