"""The cache folder. cache_schema/FORMAT.md describes what it holds and the rules for writers."""

from warmpipe.store.locks import LockTimeout
from warmpipe.store.store import Store

__all__ = ["LockTimeout", "Store"]
