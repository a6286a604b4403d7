"""Frees what a trace leaves, without a full garbage collection, which stops every thread."""

import contextlib
import ctypes
import gc
import weakref
from collections.abc import Iterable, Iterator

_NEVER = 1 << 30


class Leftovers:
    """Tells whether one piece of work has left garbage that only a full collection would free."""

    def __init__(self, watched: Iterable[object]) -> None:
        """`watched` are objects that should be freed when the work ends."""
        self._watched = [*map(weakref.ref, watched)]
        self.have_aged = False
        """Whether a collection by other code has moved objects to the oldest generation."""

    @contextlib.contextmanager
    def kept_young(self) -> Iterator[None]:
        """Keeps objects out of the oldest generation, and collects the younger two at the end."""
        before, collections = gc.get_threshold(), _older_collections()
        gc.set_threshold(before[0], _NEVER)
        try:
            yield
        finally:
            self.have_aged |= _older_collections() != collections
            gc.collect(1)
            if gc.get_threshold()[1] == _NEVER:
                gc.set_threshold(gc.get_threshold()[0], before[1])

    def remain(self) -> bool:
        gc.collect(1)
        return self.have_aged or any(each() is not None for each in self._watched)


def return_free_memory() -> None:
    """Hands what the C library keeps of freed tensors back to the system. Only glibc can."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _older_collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()[1:]]
