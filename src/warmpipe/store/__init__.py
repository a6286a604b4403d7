"""The cache folder. cache_schema/FORMAT.md describes what it holds and the rules for writers."""

from warmpipe.store.bounded import BoundedStore
from warmpipe.store.locks.leases import LockTimeout
from warmpipe.store.store import Store
from warmpipe.store.watchdog import CacheHung

__all__ = ["BoundedStore", "CacheHung", "LockTimeout", "Store"]
