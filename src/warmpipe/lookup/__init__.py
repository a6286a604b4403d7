"""Finds a request's entry in memory, in the cache or on a remote, or builds it under a lock."""

from warmpipe.lookup.caches import Caches
from warmpipe.lookup.lookup import Loaded, Lookup, Miss, refusal

__all__ = ["Caches", "Loaded", "Lookup", "Miss", "refusal"]
